"""Compiles Triton kernels for GPUs that need not be there, and inspects their PTX and machine code.

    python -m tests.compile_kernels [envs] [lanes] [games] [--seeds FIRST LAST] [--sm 90 ...]

`envs` are the built-in games' kernels, `lanes` the lane kernels, `games` those of tests/games, and `--seeds` those of
random programs. It prints one JSON line for each binary. It fails on any inexact float instruction, and on a spill in
`envs` or `lanes` for sm_90, which is the card that the default shapes are chosen for.
"""

import argparse
import gc
import json
import sys
import time
from collections import Counter
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton

from simulacrum import ReplayBuffer, legal, make
from simulacrum.backends import triton as backend
from simulacrum.backends.fused import Fusion
from simulacrum.envs import registry
from simulacrum.kernels import lanes
from simulacrum.kernels.gpu import compiling, disassembly, triton_internals
from simulacrum.kernels.lanes.on_triton import TritonProgram
from simulacrum.learn import dqn, ppo
from simulacrum.players import fusing
from simulacrum.runtime.factory import describe
from simulacrum.support.torch_internals import tree_leaves

from .games import USER_GAMES
from .games.coins import Coins
from .games.float_edges import FloatEdges
from .random_programs import random_rules

SMALL, LARGE = 4096, 2**24
# Their constants change what they do, so several builds of each are compiled.
VARIED = (
    "sample_actions",
    "policy_loss_gradient",
    "compute_gae",
    "add",
    "gather",
    "player",
    "move",
    "from_tokens",
    "to_tokens",
)
CPU_ONLY = ("pack_weights", "unpack_gradient")


class Source(NamedTuple):
    name: str
    function: Any
    arguments: tuple
    options: compiling.CompileOptions

    def compiled_for(self, capability):
        with triton_internals.absent_gpu(capability):
            return compiling.compile_binary(self.function, self.arguments, self.options)


def env_source(name, kernel, function="step"):
    arguments = backend.TritonLauncher(kernel, 1, torch.device("cpu")).usual_arguments(function)
    return Source(f"{name}: {function}", kernel.functions[function], arguments, kernel.options)


def generated(rules, n=LARGE):
    return backend.generated_kernel(Fusion(describe(rules)), n, {})


def hand_written(n, **settings):
    return backend.hand_written_kernel(describe("forager", **settings), n)


def env_sources():
    for function in ("step", "reset", "refresh"):
        yield env_source("forager, small batch", hand_written(SMALL), function)
    yield env_source("forager, large batch", hand_written(LARGE))
    three_words = hand_written(SMALL, grid=300, berries=9, step_limit=70_000, gains=[0.5], reward_step=-0.0)
    yield env_source("forager, three words", three_words)
    for name in registry.GAMES:
        yield env_source(f"{name}, generated", generated(name))
    coins = generated(Coins)
    for function in coins.functions:
        yield env_source("Coins", coins, function)
    yield env_source("FloatEdges", generated(FloatEdges, SMALL))


def use_every_lane_kernel():
    for env in ("pendulum", "leduc", "bucket_brigade", ["cartpole", "pendulum"]):
        config = ppo.PPOConfig(num_envs=16, steps=1, episodes=1, hidden=8, random_moves=0.1 * (env == "leduc"))
        ppo.train(env, config, backend="torch", max_steps=2)
    dqn.train("cartpole", dqn.DQNConfig(steps=64, warmup=0, episodes=1, prioritized=True, hidden=8), backend="torch")
    buffer, flags, frames = ReplayBuffer(99, frame_stack=True), torch.zeros(2), torch.zeros(2, 4, 84, 84).byte()
    buffer.add(frames, flags, flags, frames, flags, flags), buffer.sample(2)
    mask, seeds = torch.ones(2, 527, dtype=torch.bool), torch.arange(2)
    legal.pack_and_sample(mask, seeds), legal.first(mask), legal.from_words(legal.to_words(mask), 527)
    legal.sample_logits(mask.half(), mask, seeds)
    with mock.patch.object(fusing, "FUSE_AFTER", 0):
        for name, player in (("connect_four", "greedy"), ("leduc", "value"), ("bucket_brigade", "liar")):
            env = make(name, 2)
            env.reset(), env.scripted_actions(player), env.interface.masked and env.legal_actions()
    env = make(["cartpole", "pendulum"], 2, backend="torch")
    env.reset(), env.sample_actions()
    env = make(Coins, 2)
    env.reset(), env.restore(env.snapshot())


def lane_sources(work=use_every_lane_kernel):
    """The lane kernels that `work` prepares on the CPU, as a GPU would get them."""
    sources, builds, specialised = [], Counter(), lanes.LaneKernel.specialised

    def noting(kernel, tensors, constants):
        result, name = specialised(kernel, tensors, constants), kernel.function.__name__
        builds[name] += 1
        if name not in CPU_ONLY and builds[name] <= (5 if name in VARIED else 1):
            program = TritonProgram(*result)
            examples = [torch.empty(1, dtype=x.dtype) for x in tree_leaves(list(tensors.values())) if x is not None]
            sources.append(Source(name, program.function, (1, *examples), program.options))
        return result

    gc.unfreeze()  # The suite freezes what it imported, which would hide those kernels here.
    for kernel in gc.get_objects():
        if type(kernel) is lanes.LaneKernel:
            kernel._builds.clear()
    with mock.patch.object(lanes.LaneKernel, "specialised", noting):
        work()
    assert sources
    return sources


def inspect(source, capability):
    started = time.perf_counter()
    binary = source.compiled_for(capability)
    seconds = time.perf_counter() - started
    code, (registers, stack_bytes) = disassembly.machine_code(binary), disassembly.resource_usage(binary)
    return {
        "kernel": source.name,
        "sm": capability,
        "triton": triton.__version__,
        "inexact": disassembly.inexact_ptx(binary.asm["ptx"]) + code.inexact,
        "spilled_bytes": stack_bytes if code.spills else 0,
        "registers": registers,
        "instructions": code.instructions,
        "barriers": code.barriers,
        "seconds": round(seconds, 1),
    }


GROUPS = {
    "envs": env_sources,
    "lanes": lane_sources,
    "games": lambda: (env_source(rules.__name__, generated(rules)) for rules in USER_GAMES),
}


def problems(sources, capabilities, may_spill):
    for source in sources:
        for capability in capabilities:
            report = inspect(source, capability)
            print(json.dumps(report), flush=True)
            if report["inexact"] or (report["spilled_bytes"] and capability == 90 and not may_spill):
                yield report


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--seeds", nargs=2, type=int, metavar=("FIRST", "LAST"))
    parser.add_argument("--sm", nargs="+", type=int, default=[90])
    arguments = parser.parse_args()
    found = []
    for group in arguments.groups or ([] if arguments.seeds else ["envs", "lanes"]):
        found += problems(GROUPS[group](), arguments.sm, may_spill=group == "games")
    if arguments.seeds:
        seeds = range(arguments.seeds[0], arguments.seeds[1] + 1)
        sources = (env_source(f"random {seed}", generated(random_rules(seed))) for seed in seeds)
        found += problems(sources, arguments.sm, may_spill=True)
    return f"inexact or spilling: {found}" if found else 0


if __name__ == "__main__":
    sys.exit(main())
