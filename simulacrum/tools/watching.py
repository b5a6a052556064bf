"""Episodes as a series of pictures."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulacrum.backends.torch import TorchBackend
from simulacrum.contract.outputs import Observation
from simulacrum.players.action_guide import RulesActionGuide
from simulacrum.rules.canvas import Canvas
from simulacrum.rules.game import CPU, Game
from simulacrum.runtime.env import Env
from simulacrum.runtime.scoring import Lineup, Player
from simulacrum.support.files import write_atomically
from simulacrum.support.tensors import leaves


class Frame(NamedTuple):
    canvas: Canvas
    last: bool  # Whether it ends an episode.


def frames(
    env: Env, players: Sequence[Player], seed: int, episodes: int, steps: int, returns: list[float | list[float]]
) -> Iterator[Frame]:
    """Shows each row in turn, until it has played so many `episodes` or `steps`.

    The return of every episode that ends is appended to `returns`: a number, or a list with one for each seat.
    """
    for row in range(env.num_envs):
        lineup = Lineup(env, players, seed)
        with lineup.seeded(seed):
            yield from _frames_of_row(env, lineup, row, seed, episodes, steps, returns)


def _frames_of_row(
    env: Env, lineup: Lineup, row: int, seed: int, episodes: int, steps: int, returns: list[float | list[float]]
) -> Iterator[Frame]:
    can_replay = isinstance(env.interface, Game) and env.savable
    reward_shape = env.interface.outputs[env.interface.positions.reward].shape
    obs, info = env.reset(seed=seed)
    lineup.reset_all()
    episodes_ended = 0
    length = 0
    episode_return = np.zeros(reward_shape)
    yield Frame(captioned(env.picture(row), obs, row, "start"), last=False)
    for _ in range(steps):
        actions = lineup(obs, info)
        state_before = env.state_dict() if can_replay else None
        mover = f"seat {int(info['player'][row])}: " if "player" in info else ""
        move = mover + env.describe_action(actions[row], row)
        step = env.step(actions)
        lineup.reset_after(step)
        obs, reward, terminated, truncated, info = step
        length += 1
        episode_return = episode_return + reward[row].double().numpy()
        status = f"step {length}, return {' / '.join(f'{x:.6g}' for x in np.ravel(episode_return).round(6))}"
        if not (terminated[row] or truncated[row]):
            yield Frame(captioned(env.picture(row), obs, row, move, status), last=False)
            continue

        canvas = final_picture(env, state_before, actions) if state_before else Canvas()
        ending = "over" if terminated[row] else "out of time"
        yield Frame(captioned(canvas, info["final_obs"], row, move, f"{status}: {ending}"), last=True)
        returns.append(episode_return.tolist())
        episodes_ended += 1
        if episodes_ended == episodes:
            break
        length = 0
        episode_return = np.zeros(reward_shape)
        yield Frame(captioned(env.picture(row), obs, row, "start"), last=False)


def final_picture(env: Env, state: dict[str, Tensor], actions: Tensor) -> Canvas:
    """The position that one row's `actions` lead to from its `state`.

    A step has already reset its finished rows, so the last move is played again on the torch rules.
    """
    game = env.interface
    assert isinstance(game, Game)
    backend = TorchBackend(game, 1, CPU)
    backend.write({name: state[name] for name in (*game.fields, *game.shared)})
    backend.runner.play(actions.to(game.actions.dtype))
    final_state = {name: field[0].numpy()[()] for name, field in backend.runner.state().items()}
    canvas = Canvas()
    RulesActionGuide(game, 1, CPU).paint(canvas, final_state, 0)
    return canvas


def captioned(canvas: Canvas, obs: Observation, row: int, *lines: str) -> Canvas:
    """Adds these captions. If the canvas is blank, it first adds the row's observation in numbers."""
    if canvas.empty and not canvas.captions:
        values = torch.cat([part[row].flatten().double() for part in leaves(obs).values()]).numpy()
        text = np.array2string(
            values, max_line_width=10**6, precision=2, suppress_small=True, threshold=32, edgeitems=8
        )
        canvas.caption(f"obs {text}")
    canvas.captions += lines
    return canvas


def write_gif(shown: Sequence[Frame], path: Path, fps: float, pause: float) -> int:
    """An episode's last frame stays `pause` seconds longer. Returns the number of frames."""
    from PIL import Image

    pictures = [
        frame.canvas.image().quantize(64, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE) for frame in shown
    ]
    size = max(x.width for x in pictures), max(x.height for x in pictures)
    padded = (Canvas.padded(picture, size) for picture in pictures)
    seconds = [1 / fps + pause if frame.last else 1 / fps for frame in shown]
    milliseconds = [max(20, round(1000 * duration)) for duration in seconds]
    gif = io.BytesIO()
    first = next(padded)
    first.save(gif, "GIF", save_all=True, append_images=padded, duration=milliseconds, loop=0)
    write_atomically(path, gif.getvalue())
    return len(shown)
