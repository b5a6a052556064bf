"""Compiles Triton kernels for GPUs that need not be there. Run it with TRITON_INTERPRET unset.

It prints one JSON line for each binary, and fails on any spill or inexact float instruction.
It builds the envs' kernels, or with the argument `lanes` the others. With `games`,
or with two seeds, it builds tests/games or those random programs, which may spill.
`--brief` leaves out the counts, which need a slow disassembly.
"""

import functools
import itertools
import json
import sys
import time
from collections import Counter

import torch
import triton

from simulacrum import ReplayBuffer, hooks, legal, make, registry
from simulacrum.backends import triton as backend
from simulacrum.backends.fused import Fusion
from simulacrum.factory import describe
from simulacrum.kernels import lanes, offline
from simulacrum.learn import dqn, ppo

from .games import USER_GAMES
from .games.coins import Coins
from .games.float_edges import FloatEdges
from .random_programs import random_rules

SMALL, LARGE = 4096, 2**24
# Their constants change what they do.
VARIED = ("sample", "policy_slopes", "advantages", "add", "gather", "hook", "move", "from_tokens", "to_tokens")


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


def lane_kernels():
    """Each build that some small runs of the learners, replay and `legal` need."""
    with lanes.recording() as recorded:
        for env in ("pendulum", "leduc", "bucket_brigade", ["cartpole", "pendulum"]):
            config = ppo.PPOConfig(num_envs=16, steps=1, episodes=1, hidden=8, random_moves=0.1 * (env == "leduc"))
            ppo.train(env, config, backend="torch", max_steps=2)
        dqn.train(
            "cartpole", dqn.DQNConfig(steps=64, warmup=0, episodes=1, prioritized=True, hidden=8), backend="torch"
        )
        buffer, flags, frames = ReplayBuffer(99, frame_stack=True), torch.zeros(2), torch.zeros(2, 4, 84, 84).byte()
        buffer.add(frames, flags, flags, frames, flags, flags), buffer.sample(2)
        mask, seeds = torch.ones(2, 527, dtype=torch.bool), torch.arange(2)
        legal.pack_and_sample(mask, seeds), legal.first(mask), legal.from_words(legal.to_words(mask), 527)
        legal.sample_logits(mask.half(), mask, seeds)
        hooks.FUSE_AFTER = 0
        for name, player in (("connect_four", "greedy"), ("leduc", "value"), ("bucket_brigade", "liar")):
            env = make(name, 2)
            env.reset(), env.scripted_actions(player), env.interface.masked and env.legal_actions()
        env = make(["cartpole", "pendulum"], 2, backend="torch")
        env.reset(), env.sample_actions()
        env = make(Coins, 2)
        env.reset(), env.restore(env.snapshot())
    often = Counter()
    for name, program, tensors in recorded:
        often[name] += 1
        if name not in ("pack_weights", "unpack_gradient") and often[name] <= 1 + 4 * (name in VARIED):
            yield name, "rows", 90, functools.partial(program.compile, tensors)


def env_kernels(arguments):
    for name, kernel, capabilities, functions in kernels(arguments):
        launcher = backend.TritonLauncher(kernel, 1, torch.device("cpu"))
        for capability, function in itertools.product(capabilities, filter(kernel.functions.__contains__, functions)):
            yield (
                name,
                function,
                capability,
                functools.partial(launcher.compile, function, launcher.usual_arguments(function)),
            )


def verdict(compiled):
    return {
        "spilled_bytes": offline.spilled_bytes(compiled),
        "inexact": offline.inexact_instructions(compiled.asm["ptx"]),
    }


def main():
    failed, arguments = False, [x for x in sys.argv[1:] if x != "--brief"]
    for name, function, capability, build in lane_kernels() if arguments == ["lanes"] else env_kernels(arguments):
        started = time.perf_counter()
        with offline.absent_gpu(capability):
            report = verdict(build()) if "--brief" in sys.argv else offline.report(build())._asdict()
        seconds = round(time.perf_counter() - started, 1)
        what = {"kernel": name, "function": function, "sm": capability, "triton": triton.__version__}
        print(json.dumps({**what, **report, "seconds": seconds}), flush=True)
        failed |= bool(report["inexact"] or (report["spilled_bytes"] and arguments in ([], ["lanes"])))
    return failed


if __name__ == "__main__":
    sys.exit(main())
