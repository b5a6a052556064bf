"""Compiles Triton kernels for GPUs that need not be there. Run it with TRITON_INTERPRET unset.

It prints one JSON line for each binary, and fails on any spill or inexact float instruction.
With the argument `games`, or with two seeds, it builds tests/games or those random programs, which may spill.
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
from .games.float_edges import FloatEdges
from .random_programs import random_rules

SMALL, LARGE = 4096, 2**24


def generated(rules, n=LARGE):
    return backend.generated_kernel(Fusion(describe(rules)), n, {})


def standard_kernels():
    """Each with its name, the compute capabilities to build it for, and the functions to build."""
    forager = describe("forager")
    yield "forager, small batch", backend.hand_written_kernel(forager, SMALL), (80, 90), ("step", "reset", "refresh")
    yield "forager, large batch", backend.hand_written_kernel(forager, LARGE), (80, 90), ("step",)
    wide = describe("forager", grid=300, berries=9, step_limit=70_000, gains=[0.5], reward_step=-0.0)
    yield "forager, three words", backend.hand_written_kernel(wide, SMALL), (90,), ("step",)
    for name in registry.GAMES:
        yield f"{name}, generated", generated(name), (90,), ("step",)
    yield "Coins", generated(Coins), (90,), ("step", "reset", "refresh")
    yield "FloatEdges", generated(FloatEdges, SMALL), (90,), ("step",)


def kernels(arguments):
    if not arguments:
        yield from standard_kernels()
    elif arguments == ["games"]:
        yield from ((rules.__name__, generated(rules), (90,), ("step",)) for rules in USER_GAMES)
    else:
        seeds = range(int(arguments[0]), int(arguments[1]) + 1)
        yield from ((f"random {seed}", generated(random_rules(seed)), (90,), ("step",)) for seed in seeds)


def main():
    failed = False
    for name, kernel, capabilities, functions in kernels(sys.argv[1:]):
        launcher = backend.TritonLauncher(kernel, 1, torch.device("cpu"))
        for capability in capabilities:
            for function in filter(kernel.functions.__contains__, functions):
                started = time.perf_counter()
                with offline.absent_gpu(capability):
                    report = offline.report(launcher.compile(function, launcher.usual_arguments(function)))
                seconds = round(time.perf_counter() - started, 1)
                what = {"kernel": name, "function": function, "sm": capability, "triton": triton.__version__}
                print(json.dumps({**what, **report._asdict(), "seconds": seconds}), flush=True)
                failed |= bool(report.inexact or (report.spilled_bytes and not sys.argv[1:]))
    return failed


if __name__ == "__main__":
    sys.exit(main())
