"""`simulacrum watch`."""

import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from simulacrum.cli.common import AsJson, EnvNames, Settings, make_options, one_or_mixed, positive_count, print_json
from simulacrum.learn.config import LEARNER

if TYPE_CHECKING:
    from simulacrum.learn.checkpoints import Checkpoint
    from simulacrum.learn.policy import Policy
    from simulacrum.runtime.env import Env
    from simulacrum.tools.watching import Frame

_MAX_GIF_FRAMES = 5000
_END_PAUSE_SECONDS = 1.0
_TURN_BASED_FPS = 1.5
_SLOW_FPS = 6
_FPS = 25
_DEFAULT_FPS_HELP = f"{_TURN_BASED_FPS} for turn-based games, {_SLOW_FPS} for teams, forager and weiss, else {_FPS}"


def watch(
    envs: EnvNames,
    checkpoint: Annotated[
        Path | None, typer.Option(help="The run folder or checkpoint file of a trained policy to play.")
    ] = None,
    team: Annotated[
        str | None,
        typer.Option(
            help=f"Comma-separated player for each seat: '{LEARNER}' (the trained policy) or a scripted player.",
            show_default="the checkpoint's team, or without one, uniform random play",
        ),
    ] = None,
    gif: Annotated[Path | None, typer.Option(help="Write the frames to this GIF file instead of the terminal.")] = None,
    episodes: Annotated[
        int, typer.Option(parser=positive_count, metavar="<int>", help="Number of episodes to show of each game.")
    ] = 1,
    steps: Annotated[
        int,
        typer.Option(parser=positive_count, metavar="<int>", help="Maximum number of steps to show of each game."),
    ] = 500,
    fps: Annotated[
        float | None,
        typer.Option(min=0.1, max=1000, help="Frames per second.", show_default=_DEFAULT_FPS_HELP),
    ] = None,
    seed: Annotated[int, typer.Option(help="Random seed for the env and the players.")] = 0,
    greedy: Annotated[
        bool, typer.Option("--greedy", help="Take the policy's most probable action instead of sampling.")
    ] = False,
    network: Annotated[
        str | None, typer.Option(help="As file.py:Class, the network of your own that the run was trained with.")
    ] = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Play a trained policy, scripted players or random actions, in the terminal or into a GIF."""
    options = make_options(settings, one_or_mixed(envs))
    if gif and gif.suffix.lower() != ".gif":
        raise ValueError(f"--gif must name a .gif file, got {gif}")
    if gif and steps > _MAX_GIF_FRAMES:
        raise ValueError(f"a GIF holds at most {_MAX_GIF_FRAMES:,} steps")
    from simulacrum.learn.checkpoints import Checkpoint
    from simulacrum.learn.loading import load_policy
    from simulacrum.tools import watching

    saved = Checkpoint.read(checkpoint) if checkpoint else None
    if saved:
        team = team or saved.settings.get("team", LEARNER)
    env = _as_trained(saved, envs, options) if saved else _whole_games(one_or_mixed(envs), len(envs), options)
    policy = load_policy(saved, env, network) if saved else None
    names = [name.strip() for name in (team or "uniform").split(",")]
    if policy:
        policy.greedy |= greedy
        _check_seats(policy, names)
    elif LEARNER in names:
        raise ValueError(f"the player {LEARNER!r} needs --checkpoint")

    players = [policy if policy and name == LEARNER else name for name in names]
    returns: list[float | list[float]] = []
    frames = watching.frames(env, players, seed, episodes, steps, returns)
    fps = fps or _default_fps(env, envs)
    shown = watching.write_gif(list(frames), gif, fps, _END_PAUSE_SECONDS) if gif else _play(frames, fps)
    env.close()
    if gif:
        print(f"wrote {shown} frames to {gif}")
    if as_json:
        print_json({"env": " ".join(envs), "frames": shown, "returns": returns, "gif": str(gif) if gif else None})


def _whole_games(source: str | list[str], rows: int, options: dict[str, Any]) -> "Env":
    from simulacrum import make
    from simulacrum.learn.evaluation_env import for_whole_games

    return make(source, rows, **for_whole_games(source, options))


def _as_trained(saved: "Checkpoint", envs: list[str], given: dict[str, Any]) -> "Env":
    """The env with the run's options, apart from those `given`. If none are, it is also tuned as the run last was."""
    left_out = saved.members.keys() - {name.rpartition(":")[2] for name in envs}
    options = {name: value for name, value in saved.options.items() if name not in left_out} | given
    for name, value in (saved.described or {}).items():
        if name not in options and name not in left_out:
            raise ValueError(
                f"the run was trained with {name} = {value}, which a checkpoint cannot hold. "
                f"Give it with --set {name}=..., or use load_policy from Python"
            )
    with saved.explaining_saved_options():
        env = _whole_games(envs if saved.members else one_or_mixed(envs), len(envs), options)
    if env.name == saved.env and env.savable and given.keys() <= {"max_steps"}:
        shared = {name: saved.tensors[f"env.{name}"] for name in env.interface.shared}
        env.tune(None, **shared, **{name: saved.tensors[f"env.{name}"][0] for name in env.interface.row_tunables})
    return env


def _check_seats(policy: "Policy", names: list[str]) -> None:
    trained = {seat for group in policy.seat_groups for seat in group}
    for seat in range(policy.task.agents):
        if names[seat % len(names)] == LEARNER and seat not in trained:
            raise ValueError(f"the checkpoint has no policy for seat {seat}: give that seat a scripted player")


def _default_fps(env: "Env", names: list[str]) -> float:
    if "player" in env.interface.situation and env.savable:
        return _TURN_BASED_FPS
    if env.seats > 1 or names == ["forager"]:
        return _SLOW_FPS
    return _FPS


def _play(frames: Iterable["Frame"], fps: float) -> int:
    """Shows the frames in the terminal, and returns their number."""
    from rich.console import Console
    from rich.live import Live

    shown = 0
    if not sys.stdout.isatty():
        for frame in frames:
            print(frame.canvas.text(32, coloured=False).plain, end="\n\n")
            shown += 1
        return shown
    console = Console()
    with Live(console=console, auto_refresh=False) as live:
        for frame in frames:
            pause = _END_PAUSE_SECONDS if frame.last else 0
            next_frame_time = time.monotonic() + 1 / fps + pause
            columns = min(console.width, 2 * (console.height - len(frame.canvas.captions) - 2), 64)
            live.update(frame.canvas.text(max(16, columns)), refresh=True)
            time.sleep(max(0, next_frame_time - time.monotonic()))
            shown += 1
    return shown
