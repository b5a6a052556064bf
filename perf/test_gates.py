"""The speed gates: `pytest --benchmark`."""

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
