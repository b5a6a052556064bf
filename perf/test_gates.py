"""The speed gates: `pytest --benchmark`."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from . import audits
from .comparisons import COMPARISONS, Comparison, Unavailable
from .comparisons.base import Pair


@contextmanager
def _prepared(comparison: Comparison) -> Iterator[Pair]:
    try:
        with comparison.prepared() as calls:
            yield calls
    except Unavailable as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize("comparison", COMPARISONS, ids=lambda comparison: comparison.name)
def test_speed(gate: Any, comparison: Comparison) -> None:
    with _prepared(comparison) as (ours, baseline):
        gate(ours, baseline, at_least=comparison.at_least, device=comparison.device)


def test_forager_at_half_speed_fails_its_gate(gate: Any) -> None:
    with _prepared(COMPARISONS[0]) as (ours, baseline), pytest.raises(AssertionError, match="too slow"):
        gate(lambda: (ours(), ours()), baseline, at_least=COMPARISONS[0].at_least)


@pytest.mark.parametrize("n", audits.SIZES)
def test_forager_spends_little_time_in_audits(gate: Any, n: int) -> None:
    assert 0 < audits.share("forager", n) < audits.MAX_SHARE


_GROWTH = """
import sys, simulacrum
from perf import memory

def play(n):
    env = simulacrum.make(sys.argv[1], n)
    env.reset(seed=0)
    for _ in range(3):
        env.step(env.sample_actions())
    return env.bytes_per_step

play(1)
memory.forget_peak()
before, n = memory.peak_bytes(), int(sys.argv[2])
bytes_per_step = play(n)
print((memory.peak_bytes() - before) / n / bytes_per_step)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("name", ["forager", "bucket_brigade", "connect_four"])
def test_memory_grows_with_the_batch_and_no_faster(gate: Any, name: str) -> None:
    """Peak memory for each row, over the bytes that its step moves. Less than half would be a faulty measurement."""
    commands = ([sys.executable, "-c", _GROWTH, name, str(n)] for n in (2**19, 2**21))
    small, large = (float(subprocess.check_output(command, cwd=Path(__file__).parents[1])) for command in commands)
    assert 0.5 < large < min(3, 1.25 * small)
