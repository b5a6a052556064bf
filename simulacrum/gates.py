"""A pytest plugin for speed gates. Load it with `-p simulacrum.gates`; it needs pytest-benchmark.

A test that takes the `gate` fixture runs only under `pytest --benchmark`, and no other test does.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from simulacrum.tools.timing import Spread

_ROUNDS = 15
_ROUND_SECONDS = 0.04


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--benchmark", action="store_true", help="run the speed gates, and only them")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    wanted = config.getoption("--benchmark")
    if wanted and not config.pluginmanager.hasplugin("benchmark"):
        raise pytest.UsageError("--benchmark needs pytest-benchmark: pip install pytest-benchmark")
    left_out = [item for item in items if ("gate" in getattr(item, "fixturenames", ())) != wanted]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture
def gate(request: pytest.FixtureRequest, benchmark: Any) -> Callable[..., "Spread"]:
    """`gate(ours, baseline, at_least=2)` fails unless ours is that many times as fast.

    Each is an env, which is reset and stepped with random actions, or any call. They are timed in turns, and the
    median of the rounds' ratios decides, so a busy machine slows both alike. Give `device` if both are calls on a GPU.
    """
    import torch

    from simulacrum.runtime.env import Env
    from simulacrum.tools import timing

    def compare(ours: Any, baseline: Any, *, at_least: float, device: Any = "cpu") -> "Spread":
        place = next((x.device for x in (ours, baseline) if isinstance(x, Env)), torch.device(device))
        calls = [timing.stepper(x) if isinstance(x, Env) else x for x in (ours, baseline)]
        times = timing.race({"ours": calls[0], "baseline": calls[1]}, place, _ROUNDS, _ROUND_SECONDS)
        ratio = timing.speedup(times["ours"], times["baseline"])
        seconds = [timing.Spread.of(side).median for side in times.values()]

        # pytest-benchmark stores the time of one call, for its table and --benchmark-compare.
        calls_per_round = max(1, round(_ROUND_SECONDS / seconds[0]))
        stored = timing.waiting_after(calls_per_round, calls[0], place)
        benchmark.pedantic(stored, rounds=_ROUNDS, iterations=calls_per_round)
        benchmark.extra_info.update(
            ratio=ratio._asdict(), at_least=at_least, seconds_per_call=seconds, calls_per_round=calls_per_round
        )
        spread = f"quartiles {ratio.low:.2f} to {ratio.high:.2f}"
        verdict = f"{ratio.median:.2f} times its baseline ({spread}); the gate is {at_least:.3g}"
        request.node.user_properties.append(("gate", verdict))
        assert ratio.median >= at_least, f"too slow: {verdict}"
        return ratio

    return compare


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = [report for outcome in ("passed", "failed") for report in terminalreporter.stats.get(outcome, ())]
    lines = [
        f"{r.outcome:6}  {r.head_line}: {text}" for r in reports for key, text in r.user_properties if key == "gate"
    ]
    if lines:
        terminalreporter.section("speed gates")
        terminalreporter.write_line("\n".join(lines))
