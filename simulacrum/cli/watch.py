"""`simulacrum watch`."""

import sys
import time
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from simulacrum.cli.common import AsJson, EnvNames, Settings, make_options, one_or_mixed, print_json
from simulacrum.learn.config import LEARNER

_MOST_FRAMES_IN_A_GIF = 5000
_PAUSE_AT_THE_END = 1.0


def watch(
    envs: EnvNames,
    checkpoint: Annotated[
        Path | None, typer.Option(help="A run's folder, or a checkpoint. Without one, play is random.")
    ] = None,
    team: Annotated[
        str | None, typer.Option(help=f"Who holds each seat, with commas between: {LEARNER}, or a scripted player.")
    ] = None,
    gif: Annotated[Path | None, typer.Option(help="Write this GIF, in place of playing in the terminal.")] = None,
    episodes: Annotated[int, typer.Option(min=1, help="Episodes to show, of each env.")] = 1,
    steps: Annotated[int, typer.Option(min=1, help="Show at most so many steps, of each env.")] = 500,
    fps: Annotated[
        float | None, typer.Option(min=0.1, max=1000, help="Frames a second; by default to suit the game.")
    ] = None,
    seed: int = 0,
    greedy: Annotated[bool, typer.Option("--greedy", help="Take the policy's likeliest action.")] = False,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Play a trained policy, scripted players or random actions, in the terminal or into a GIF."""
    options = make_options(settings)
    if gif and gif.suffix.lower() != ".gif":
        raise ValueError(f"--gif must name a .gif file, got {gif}")
    if gif and steps > _MOST_FRAMES_IN_A_GIF:
        raise ValueError(f"a GIF holds at most {_MOST_FRAMES_IN_A_GIF:,} steps")
    from simulacrum import make
    from simulacrum.learn.checkpoints import Checkpoint
    from simulacrum.learn.loading import load_policy
    from simulacrum.tools import watching

    saved = Checkpoint.read(checkpoint) if checkpoint else None
    with saved.explaining() if saved else nullcontext():
        env = make(one_or_mixed(envs), len(envs), **(saved.options if saved else {}) | options)
    policy = load_policy(saved, env) if saved else None
    names = [x.strip() for x in (team or (saved.settings.get("team", LEARNER) if saved else "uniform")).split(",")]
    if policy:
        policy.seed(seed)
        policy.greedy |= greedy
        trained = {seat for group in policy.groups for seat in group}
        for seat in range(policy.task.agents):
            if names[seat % len(names)] == LEARNER and seat not in trained:
                raise ValueError(f"the checkpoint has no policy for seat {seat}: give that seat a scripted player")
    elif LEARNER in names:
        raise ValueError(f"the player {LEARNER!r} needs --checkpoint")

    returns: list[Any] = []
    frames = watching.frames(
        env, [policy if x == LEARNER and policy else x for x in names], seed, episodes, steps, returns
    )
    fps = fps or (
        1.5
        if "player" in env.interface.situation and env.savable
        else 6
        if env.seats > 1 or envs == ["forager"]
        else 25
    )
    shown = watching.write_gif(list(frames), gif, fps, _PAUSE_AT_THE_END) if gif else _play(frames, fps)
    env.close()
    if gif:
        print(f"wrote {shown} frames to {gif}")
    if as_json:
        print_json({"env": " ".join(envs), "frames": shown, "returns": returns, "gif": gif and str(gif)})


def _play(frames: Iterable[Any], fps: float) -> int:
    from rich.console import Console
    from rich.live import Live

    console, shown = Console(), 0
    if not sys.stdout.isatty():
        for shown, frame in enumerate(frames, 1):  # noqa: B007
            print(frame.canvas.text(32, coloured=False).plain, end="\n\n")
        return shown
    with Live(console=console, auto_refresh=False) as live:
        for shown, frame in enumerate(frames, 1):  # noqa: B007
            due = time.monotonic() + 1 / fps + _PAUSE_AT_THE_END * frame.last
            room = min(console.width, 2 * (console.height - len(frame.canvas.captions) - 2), 64)
            live.update(frame.canvas.text(max(16, room)), refresh=True)
            time.sleep(max(0, due - time.monotonic()))
    return shown
