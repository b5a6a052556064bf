"""Compiles Triton kernels for GPUs that need not be there. Run it with TRITON_INTERPRET unset.

It prints one JSON line for each binary, and fails on any spill or inexact float instruction.
With --all it also builds the games in tests/games, which takes minutes.
"""

import json
import sys
import time

import torch
import triton

from simulacrum import registry
from simulacrum.backends import triton as backend
from simulacrum.backends.fused import Fusion
from simulacrum.factory import describe
from simulacrum.kernels import offline

from .games import USER_GAMES
from .games.coins import Coins

SMALL, LARGE = 4096, 2**24


def kernels(everything):
    """Each with its name, the compute capabilities to build it for, and the functions to build."""
    forager = describe("forager")
    yield (
        "forager, small batch",
        backend.hand_written_kernel(forager, SMALL),
        (80, 90),
        ("step", "reset", "refresh"),
    )
    yield "forager, large batch", backend.hand_written_kernel(forager, LARGE), (80, 90), ("step",)
    wide = describe("forager", params=dict(grid=300, berries=9, step_limit=70_000, gains=[0.5], reward_step=-0.0))
    yield "forager, three words", backend.hand_written_kernel(wide, SMALL), (90,), ("step",)
    yield "forager, generated", backend.generated_kernel(Fusion(forager), LARGE, {}), (90,), ("step",)
    for name in list(registry.GAMES)[1:]:
        yield name, backend.generated_kernel(Fusion(describe(name)), LARGE, {}), (90,), ("step",)
    for rules in (Coins, *USER_GAMES) if everything else (Coins,):
        yield rules.__name__, backend.generated_kernel(Fusion(describe(rules)), LARGE, {}), (90,), ("step", "reset")


def main():
    failed = False
    for name, kernel, capabilities, functions in kernels("--all" in sys.argv):
        launcher = backend.TritonLauncher(kernel, 1, torch.device("cpu"))
        for capability in capabilities:
            for function in functions:
                started = time.perf_counter()
                with offline.absent_gpu(capability):
                    report = offline.report(launcher.compile(function, launcher.usual_arguments(function)))
                seconds = round(time.perf_counter() - started, 1)
                what = {"kernel": name, "function": function, "sm": capability, "triton": triton.__version__}
                print(json.dumps({**what, **report._asdict(), "seconds": seconds}), flush=True)
                failed |= bool(report.spilled_bytes or report.inexact)
    return failed


if __name__ == "__main__":
    sys.exit(main())
