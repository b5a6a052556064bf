"""Episodes as a series of pictures."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from simulacrum.backends.torch import TorchBackend
from simulacrum.players.action_guide import RulesActionGuide
from simulacrum.rules.canvas import Canvas
from simulacrum.rules.game import CPU, Game
from simulacrum.runtime.env import Env
from simulacrum.runtime.scoring import Lineup, Player
from simulacrum.support.files import write_atomically
from simulacrum.support.tensors import leaves


class Frame(NamedTuple):
    canvas: Canvas
    last: bool  # Of its episode.


def frames(
    env: Env, players: Sequence[Player], seed: int, episodes: int, steps: int, returns: list[Any]
) -> Iterator[Frame]:
    """Each row in turn. The return of every episode that ends is added to `returns`."""
    for row in range(env.num_envs):
        lineup, (obs, info) = Lineup(env, players, seed), env.reset(seed=seed)
        ended, t, total = 0, 0, np.zeros(env.interface.transition[0].shape)
        yield Frame(captioned(env.picture(row), obs, row, "start"), False)
        for _ in range(steps):
            actions, before = (
                lineup(obs, info),
                env.state_dict() if isinstance(env.interface, Game) and env.savable else None,
            )
            mover = f"seat {int(info['player'][row])}: " if "player" in info else ""
            move = mover + env.describe_action(actions[row], row)
            obs, reward, terminated, truncated, info = env.step(actions)
            t, total = t + 1, total + reward[row].double().numpy()
            status = f"step {t}, return {' / '.join(f'{x:.6g}' for x in np.ravel(total).round(2))}"
            if not (terminated[row] or truncated[row]):
                yield Frame(captioned(env.picture(row), obs, row, move, status), False)
                continue
            canvas = final_picture(env, before, actions) if before else Canvas()
            yield Frame(
                captioned(
                    canvas, info["final_obs"], row, move, f"{status}: {'over' if terminated[row] else 'out of time'}"
                ),
                True,
            )
            returns.append(total.tolist())
            ended, t, total = ended + 1, 0, 0 * total
            if ended == episodes:
                break
            yield Frame(captioned(env.picture(row), obs, row, "start"), False)


def final_picture(env: Env, state: dict[str, Tensor], actions: Tensor) -> Canvas:
    """A step has already reset its finished rows, so the last position is played again on the torch rules."""
    game: Any = env.interface
    rules, canvas = TorchBackend(game, 1, CPU), Canvas()
    rules.write({name: state[name] for name in (*game.fields, *game.shared)})
    rules.runner.play(actions.to(game.actions.dtype))
    RulesActionGuide(game, 1, CPU).paint(
        canvas, {name: x[0].numpy()[()] for name, x in rules.runner.state().items()}, 0
    )
    return canvas


def captioned(canvas: Canvas, obs: Any, row: int, *lines: str) -> Canvas:
    """Where there is no picture, the row's observation stands in."""
    if canvas.empty and not canvas.captions:
        values = torch.cat([x[row].flatten().double() for x in leaves(obs).values()]).numpy()
        canvas.caption(f"obs {np.array2string(values, 10**6, 2, suppress_small=True, threshold=32, edgeitems=8)}")
    canvas.captions += lines
    return canvas


def write_gif(shown: Sequence[Frame], path: Path, fps: float, pause: float) -> int:
    from PIL import Image

    pictures = [
        frame.canvas.image().quantize(64, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE) for frame in shown
    ]
    size = max(x.width for x in pictures), max(x.height for x in pictures)
    padded = (Canvas.padded(picture, size) for picture in pictures)
    durations = [max(20, round(1000 * (1 / fps + pause * frame.last))) for frame in shown]
    next(padded).save(gif := io.BytesIO(), "GIF", save_all=True, append_images=padded, duration=durations, loop=0)
    write_atomically(path, gif.getvalue())
    return len(shown)
