"""The speed gates: `pytest --benchmark`."""

import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import pytest
import torch

from .comparisons import COMPARISONS, Comparison, Unavailable


@pytest.fixture(autouse=True)
def _restore_threads() -> Iterator[None]:
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def _calls(comparison: Comparison) -> Any:
    try:
        return comparison.calls()
    except Unavailable as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize("comparison", COMPARISONS, ids=lambda comparison: comparison.name)
def test_speed(gate: Any, comparison: Comparison) -> None:
    gate(*_calls(comparison), at_least=comparison.at_least, device=comparison.device)


def test_forager_at_half_speed_fails_its_gate(gate: Any) -> None:
    ours, baseline = _calls(COMPARISONS[0])
    with pytest.raises(AssertionError, match="too slow"):
        gate(lambda: (ours(), ours()), baseline, at_least=COMPARISONS[0].at_least)


_GROWTH = """
import resource, sys, simulacrum
def peak(n):
    env = simulacrum.make(sys.argv[1], n)
    env.reset(seed=0)
    for _ in range(3):
        env.step(env.sample_actions())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
start, n = peak(1), int(sys.argv[2])
print((peak(n) - start) / n / simulacrum.make(sys.argv[1]).bytes_per_step)
"""


@pytest.mark.parametrize("name", ["forager", "bucket_brigade", "connect_four"])
def test_memory_grows_with_the_batch_and_no_faster(gate: Any, name: str) -> None:
    """Peak memory for each row, over the bytes that its step moves."""
    small, large = (
        float(subprocess.check_output([sys.executable, "-c", _GROWTH, name, str(n)])) for n in (2**19, 2**21)
    )
    assert large < 1.25 * small and large < 3
