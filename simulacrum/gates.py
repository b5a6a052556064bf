"""A pytest plugin for speed gates. Load it with `-p simulacrum.gates`; it needs pytest-benchmark.

A test that takes the `gate` fixture runs only under `pytest --benchmark`, and no other test does.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    import torch
    from pytest_benchmark.fixture import BenchmarkFixture

    from simulacrum.runtime.env import Env
    from simulacrum.tools.timing import Call, Quartiles

_ROUNDS = 15
_ROUND_SECONDS = 0.04


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--benchmark", action="store_true", help="run the speed gates, and only them")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    benchmarking = config.getoption("--benchmark")
    if benchmarking and not config.pluginmanager.hasplugin("benchmark"):
        raise pytest.UsageError("--benchmark needs pytest-benchmark: pip install pytest-benchmark")
    config.hook.pytest_deselected(items=[item for item in items if _is_gate(item) != benchmarking])
    items[:] = [item for item in items if _is_gate(item) == benchmarking]


def _is_gate(item: pytest.Item) -> bool:
    return "gate" in getattr(item, "fixturenames", ())


@pytest.fixture
def gate(request: pytest.FixtureRequest, benchmark: "BenchmarkFixture") -> Callable[..., "Quartiles"]:
    """`gate(ours, baseline, at_least=2)` fails unless ours is that many times as fast.

    Each is an env, which is reset and stepped with random actions, or any call. They are timed in turns, and the
    median of the rounds' ratios decides, so a busy machine slows both alike. Give `device` if both are calls on a GPU.
    It returns that median with its quartiles. For example:

        def test_fusing_pays(gate):
            gate(simulacrum.make("cartpole", 1000), simulacrum.make("cartpole", 1000, backend="torch"), at_least=2)
    """
    import torch

    from simulacrum.runtime.env import Env
    from simulacrum.tools import timing

    def compare(
        ours: "Env | Call", baseline: "Env | Call", *, at_least: float, device: "str | torch.device" = "cpu"
    ) -> "Quartiles":
        envs = [side for side in (ours, baseline) if isinstance(side, Env)]
        place = envs[0].device if envs else torch.device(device)
        our_call = timing.stepper(ours) if isinstance(ours, Env) else ours
        baseline_call = timing.stepper(baseline) if isinstance(baseline, Env) else baseline
        times = timing.race({"ours": our_call, "baseline": baseline_call}, place, _ROUNDS, _ROUND_SECONDS)
        ratio = timing.speedup(times["ours"], times["baseline"])
        seconds = [timing.Quartiles.of(side).median for side in times.values()]

        # pytest-benchmark stores the time of one call, for its table and --benchmark-compare.
        calls_per_round = max(1, round(_ROUND_SECONDS / seconds[0]))
        stored = timing.waiting_after(calls_per_round, our_call, place)
        benchmark.pedantic(stored, rounds=_ROUNDS, iterations=calls_per_round)
        benchmark.extra_info.update(
            ratio=ratio._asdict(), at_least=at_least, seconds_per_call=seconds, calls_per_round=calls_per_round
        )
        quartiles = f"quartiles {ratio.low:.2f} to {ratio.high:.2f}"
        verdict = f"{ratio.median:.2f} times its baseline ({quartiles}); the gate is {at_least:.3g}"
        request.node.user_properties.append(("gate", verdict))
        assert ratio.median >= at_least, f"too slow: {verdict}"
        return ratio

    return compare


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter") -> None:
    lines = []
    for outcome in ("passed", "failed"):
        for report in terminalreporter.stats.get(outcome, ()):
            for key, verdict in report.user_properties:
                if key == "gate":
                    lines.append(f"{report.outcome:6}  {report.head_line}: {verdict}")
    if lines:
        terminalreporter.section("speed gates")
        terminalreporter.write_line("\n".join(lines))
