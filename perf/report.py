"""Measures the sections of the performance and gates pages, and writes them again:

    python -m perf.report [SECTION ...]

It needs the `rivals` extra and a quiet machine. GPU rows come from `perf/gpu-check.json`, if that exists.
"""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import simulacrum
from simulacrum.cli.common import rate
from simulacrum.envs import registry
from simulacrum.rules import canvas
from simulacrum.rules.game import CPU
from simulacrum.support.files import write_atomically
from simulacrum.tools import timing
from tests.games import USER_GAMES
from tests.games.coins import Coins

from . import audits, commands, interfaces, training
from .comparisons import COMPARISONS, Unavailable
from .comparisons.base import stepper
from .comparisons.envs import forager_rival

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "performance.md"
GATES_PAGE = PAGE.with_name("gates.md")
END = "<!-- end -->\n"
SIZES = [4**power for power in range(11)]
RIVALS = {"Numba": "numba", "JAX, scan": "jax-scan", "JAX, jit": "jax-jit"}
NOT_MEASURED = "not yet measured"
# The short table: what is timed, what against, and the gate that measures it.
HEADLINES = [
    ("forager's step", "a hand-written Numba loop", "forager-vs-numba-8192"),
    ("forager's step", "JAX under `jit` and `scan`", "forager-vs-jax-scan-8192"),
    ("forager's step", "`torch.compile`", "forager-vs-torch-compile-8192"),
    ("cartpole's step", "Gymnasium's vector env", "cartpole-vs-gymnasium-8192"),
    ("cartpole's step", "gymnax", "cartpole-vs-gymnax-8192"),
    ("connect_four's step", "Pgx", "connect_four-vs-pgx-8192"),
    ("PPO on cartpole, two cores", "a fully jitted JAX PPO", "cartpole-ppo-1-epoch-vs-jax-256"),
    ("PPO on cartpole, two cores", "Stable-Baselines3", "cartpole-ppo-1-epoch-vs-sb3-256"),
]
FIRST_STEP = """
import time, torch
start = time.perf_counter()
import simulacrum
env = simulacrum.make("forager", 8192); env.reset(seed=0); env.step(env.sample_actions())
print(time.perf_counter() - start)
"""


def table(head: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    head = list(head)
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (head, ["---"] * len(head), *rows))


def seconds(call: timing.Call) -> float:
    return timing.Quartiles.of(timing.race({"it": call}, CPU, rounds=5)["it"]).median


@functools.cache
def ratio_of(gate: str) -> dict[str, float] | None:
    """The median and the quartiles, or None if it cannot be measured here."""
    (comparison,) = (comparison for comparison in COMPARISONS if comparison.name == gate)
    if comparison.device == "cuda":
        return gpu_results().get(f"speed: {gate}", {}).get("ratio")
    try:
        return comparison.measure(rounds=7 if "ppo" in gate else 15)["ratio"]
    except Unavailable:
        return None


def headline_rows() -> Iterable[list[str]]:
    for work, rival, gate in HEADLINES:
        ratio = ratio_of(gate)
        yield [work, rival, f"**{ratio['median']:.3g}**" if ratio else NOT_MEASURED]


def gate_rows() -> Iterable[list[str]]:
    for comparison in COMPARISONS:
        ratio = ratio_of(comparison.name)
        measured = f"**{ratio['median']:.3g}** ({ratio['low']:.3g} to {ratio['high']:.3g})" if ratio else NOT_MEASURED
        print(comparison.name, measured, flush=True)
        yield [f"`{comparison.name}`", f"{comparison.at_least:.3g}", measured]


def gpu_rows(gpu: dict[str, Any]) -> Iterable[list[str]]:
    figures = gpu.get("speed: forager", {}).get("by_num_envs", {}).get("4096", {})
    for name, most in (("step", 25), ("step with out", 10), ("step in a graph", 4)):
        took = f"{figures[name]['microseconds']:.1f} µs" if name in figures else NOT_MEASURED
        yield [f"forager's {name}, 4,096 instances", f"{most} µs", took]
    speed = gpu.get("speed: training forager", {}).get("steps_per_second")
    yield [
        "training forager with the berries in view, to 7.5",
        "100 M steps/s",
        f"{rate(speed)} steps/s" if speed else NOT_MEASURED,
    ]


def game_rows() -> Iterable[list[str]]:
    torch.set_num_threads(1)
    games: list[Any] = [*registry.GAMES, Coins, *USER_GAMES]
    for rules in games:
        n = 8192 if isinstance(rules, str) else 1024
        env = simulacrum.make(rules, n, backend="simd")
        times = timing.race(
            {"simd": timing.stepper(env), "torch": stepper(rules, n, CPU, backend="torch")}, CPU, rounds=5
        )
        speed, ratio = (
            n / timing.Quartiles.of(times["simd"]).median,
            timing.speedup(times["simd"], times["torch"]).median,
        )
        yield [getattr(rules, "__name__", rules), f"{n:,}", rate(speed), f"{ratio:.0f}", f"{env.bytes_per_step:,}"]


def first_step_seconds() -> tuple[float, float]:
    runs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            command, environment = [sys.executable, "-c", FIRST_STEP], {**os.environ, "XDG_CACHE_HOME": cache}
            runs.append([float(subprocess.check_output(command, env=environment, cwd=HERE.parent)) for _ in range(2)])
    cold, warm = map(statistics.median, zip(*runs, strict=True))
    return cold, warm


def plot(path: Path) -> None:
    from matplotlib.figure import Figure

    def ours(threads: int, backend: str) -> Callable[[int], float]:
        def speed(n: int) -> float:
            torch.set_num_threads(threads)
            return n / seconds(stepper("forager", n, CPU, backend=backend))

        return speed

    def rival(tool: str) -> Callable[[int], float]:
        def speed(n: int) -> float:
            torch.set_num_threads(1)
            call, steps = forager_rival(tool, n, CPU)
            return n * steps / seconds(call)

        return speed

    curves: dict[str, tuple[Callable[[int], float], list[int]]] = {
        "simulacrum, 2 threads": (ours(2, "simd"), SIZES),
        "simulacrum": (ours(1, "simd"), SIZES),
        **{name: (rival(tool), SIZES if tool == "numba" else SIZES[:9:2]) for name, tool in RIVALS.items()},
        "the same rules in eager torch": (ours(1, "torch"), SIZES[:9]),
    }
    figure = Figure(figsize=(7.5, 4.4), layout="constrained")
    axes = figure.subplots()
    for name, (speed, sizes) in curves.items():
        print(name, flush=True)
        axes.loglog(
            sizes,
            list(map(speed, sizes)),
            marker="o",
            markersize=3,
            linewidth=2.5 if "simulacrum" in name else 1.2,
            label=name,
        )
    axes.set(xlabel="instances", ylabel="steps per second", title="Forager on a CPU, one thread unless stated")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def gpu_results() -> dict[str, Any]:
    saved = HERE / "gpu-check.json"
    if not saved.exists():
        return {}
    report = json.loads(saved.read_bytes())
    return {"hardware": report["hardware"], **{check["check"]: check for check in report["checks"]}}


def setup() -> str:
    names = "torch llvmlite numba jax gymnax pgx gymnasium envpool stable-baselines3 torchrl pettingzoo"
    libraries = ", ".join(f"{name} {version(name)}" for name in names.split())
    return f"CPU: {timing.hardware(CPU)}. GPU: {gpu_results().get('hardware', 'none yet')}. Libraries: {libraries}.\n"


def picture() -> str:
    draw_games(PAGE.with_name("games.png"))
    plot(PAGE.with_suffix(".png"))
    return "![Steps per second against batch size](performance.png)\n"


def draw_games(path: Path) -> None:
    """The README's picture: each game after some random play."""
    from PIL import Image

    side, sheet = 220, Image.new("RGB", (4 * 240, 2 * 240), canvas.BACKGROUND)
    for at, name in enumerate(registry.GAMES):
        fiery: dict[str, Any] = {"prob_house_catches_fire": 0.15} if name == "bucket_brigade" else {}
        env = simulacrum.make(name, backend="torch", **fiery)
        env.reset(seed=4)
        for step in range({"bucket_brigade": 2, "leduc": 2}.get(name, 13)):
            env.step(env.scripted_actions("raiser" if name == "leduc" else "uniform", seeds=torch.tensor([step])))
        image = env.picture().image(side, captions=False)
        sheet.paste(image, (at % 4 * 240 + 10, at // 4 * 240 + (240 - image.height) // 2))
    sheet.save(path, optimize=True)


def start_up() -> str:
    cold, warm = first_step_seconds()
    return (
        f"From `import simulacrum` to forager's first step: {cold:.1f} s cold, {warm:.1f} s with the kernel cached.\n"
    )


def learning() -> str:
    runs = table(("`simulacrum train`", "Target", "Mean return, by seed", "Seconds", "Steps/s"), training.rows())
    return (
        runs
        + "\n"
        + table(("PPO on cartpole", "Seconds to 475, by seed", "Seconds to start"), training.seconds_to_475())
    )


SECTIONS: dict[str, Callable[[], str]] = {
    "setup": setup,
    "picture": picture,
    "headline": lambda: table(("Work", "Against", "Times as fast"), headline_rows()),
    "gates": lambda: table(("Gate", "Target", "Measured ratio (quartiles)"), gate_rows()),
    "gpu": lambda: table(("On a GPU", "Target", "Measured"), gpu_rows(gpu_results())),
    "games": lambda: table(("Game", "Instances", "Steps/s", "Times its torch rules", "Bytes a step"), game_rows()),
    "start-up": start_up,
    "audits": lambda: table(("Time in audits, by `num_envs`", *(f"{n:,}" for n in audits.SIZES)), audits.rows()),
    "training": learning,
    "features": lambda: table(
        ("Microseconds a call, by `num_envs`", *(f"{n:,}" for n in interfaces.SIZES)), interfaces.rows()
    ),
    "commands": lambda: table(("Command, by `--num-envs`", *(f"{n:,}" for n in commands.SIZES)), commands.rows()),
}


def write_section(name: str, measured: str) -> None:
    """Replaces the text between the section's marks, on the page that has them."""
    mark = f"<!-- measured: {name} -->\n"
    (path,) = (path for path in (PAGE, GATES_PAGE) if mark in path.read_text("utf-8"))
    before, _, rest = path.read_text("utf-8").partition(mark)
    write_atomically(path, (before + mark + measured + rest[rest.index(END) :]).encode())


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache  # The page shows untuned defaults.
        for name in sys.argv[1:] or SECTIONS:
            write_section(name, SECTIONS[name]())


if __name__ == "__main__":
    main()
