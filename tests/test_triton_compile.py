import json

import pytest

from .support import needs_triton, run_python

pytestmark = needs_triton

CARELESS = """
import torch, triton, triton.language as tl
from simulacrum.kernels import offline

@triton.jit
def careless(X):
    x = tl.load(X + tl.arange(0, 32))
    tl.store(X + tl.arange(0, 32), tl.minimum(tl.sqrt(x * x + 1) / x, x))

with offline.absent_gpu(90):
    print(*offline.report(careless.warmup(torch.zeros(32), grid=(1,))).inexact)
"""


@pytest.mark.parametrize("which", [[], ["lanes"]], ids=["envs", "lanes"])
def test_kernels_compile_exactly_and_without_spills(which):
    reports = [json.loads(line) for line in run_python("-m", "tests.compile_kernels", *which).stdout.splitlines()]
    assert {report["sm"] for report in reports} >= {90} and len(reports) > 15
    for report in reports:
        assert report["instructions"] > 0 and not report["spilled_bytes"] and not report["inexact"], report


def test_the_scan_finds_inexact_instructions(tmp_path):
    (tmp_path / "careless.py").write_text(CARELESS)
    found = run_python(tmp_path / "careless.py").stdout
    assert all(name in found for name in ("fma.", "sqrt.approx", "div.full", "min.f32")), found
