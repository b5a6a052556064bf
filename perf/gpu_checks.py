"""The checks that `perf.gpu_check` runs. Those named "speed" or "size" get the GPU to themselves."""

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import simulacrum
from simulacrum import registry, timing
from simulacrum.autotune import autotune
from simulacrum.compare import leaves
from simulacrum.devices import resolve_device
from simulacrum.env import Env
from simulacrum.errors import BadAction
from simulacrum.factory import describe
from tests import random_programs as campaign
from tests.games import USER_GAMES, GeneratedForager
from tests.games.coins import Coins
from tests.games.float_edges import FloatEdges

from . import gpu_learning
from .comparisons import COMPARISONS, Comparison, Unavailable, legal
from .gpu_setting import Figures, Setting, expect_same, no_host_sync


def versions(device: str) -> dict[str, Any]:
    libraries = {name: version(name) for name in ("torch", "triton", "llvmlite")}
    return {"hardware": timing.hardware(resolve_device(device)), "rehearsal": device == "cpu", **libraries}


def step_both(env: Env, truth: Env, steps: int, when: str) -> int:
    """The number of episodes that ended."""
    generator, ended = torch.Generator().manual_seed(steps), 0
    for step in range(steps):
        actions = truth.sample_actions(generator)
        expected = truth.step(actions)
        expect_same(env.step(actions.to(env.device)), expected, f"{when}, step {step}")
        ended += int((expected.terminated | expected.truncated).sum())
    expect_same(env.state_dict(), truth.state_dict(), when)
    return ended


def parity(rules: Any, backend: str, options: dict[str, Any], setting: Setting, large: bool = True) -> Figures:
    """Against the CPU, at the sizes where the kernel changes shape, with a ragged last block."""
    ended = {}
    sizes = ((1, 12), (1001, 100), (2**17 + 3, 12), (2**18 + 3, 12)) if large and backend == "triton" else ((1001, 60),)
    for n, steps in setting.pick(sizes, ((3, 2),)):
        limit: dict[str, Any] = {"max_steps": 90 if steps > 90 else max(2, steps - 4)}
        env = setting.make(rules, n, backend, **limit, **options)
        truth = simulacrum.make(rules, n, backend="torch" if n < 2000 else "simd", **limit, **options)
        expect_same(env.reset(seed=n), truth.reset(seed=n), f"reset of {n}")
        ended[n] = step_both(env, truth, steps, f"{n} rows")
        mask = torch.arange(n) % 3 == 0
        expect_same(env.reset(mask=mask), truth.reset(mask=mask), f"masked reset of {n}")
        truth.reset(seed=1)
        env.load_state_dict(truth.state_dict())
        step_both(env, truth, 1, f"{n} rows, after loading")
    assert all(ended.values()), "no episode ended"
    return {"episodes_ended": ended}


def graphs(rules: Any, backend: str, setting: Setting) -> Figures:
    """No sync, the caller's stream, and replays that equal steps, also after a reset, a reseed and a restore."""
    n = setting.pick(1001, 3)
    env, truth = (
        setting.make(rules, n, backend, max_steps=3),
        simulacrum.make(rules, n, backend="torch", max_steps=3),
    )
    env.reset(seed=0), truth.reset(seed=0)
    saved, actions, out = truth.state_dict(), truth.sample_actions(), env.buffers()
    on_device = actions.to(env.device)
    timing.synchronize(env.device)
    with torch.cuda.stream(torch.cuda.Stream() if setting.real else None), no_host_sync(setting):
        results = [env.step(on_device), env.step(on_device, out=out)]
    timing.synchronize(env.device)
    expect_same(results, [truth.step(actions), truth.step(actions)], "on another stream")

    replay = timing.captured(lambda: env.step(on_device, out=out), env.device)
    expect_same(env.state_dict(), truth.state_dict(), "after capture")
    changes: list[Callable[[Env], Any]] = [
        Env.check,
        Env.reset,
        lambda x: x.reset(seed=5),
        lambda x: x.load_state_dict(saved),
    ]
    for number, change in enumerate(changes):
        change(env), change(truth)
        for _ in range(setting.pick(8, 1)):
            actions = truth.sample_actions()
            on_device.copy_(actions)
            replay()
            expect_same(out.step, truth.step(actions), f"replay after change {number}")
    return None


def odd_inputs(rules: Any, backend: str, setting: Setting) -> Figures:
    """Other dtypes, misaligned actions and outputs, and a bad action."""
    n = setting.pick(2**18 + 1, 5)
    env, truth = setting.make(rules, n, backend), simulacrum.make(rules, n)
    env.reset(seed=0), truth.reset(seed=0)
    store = [x.new_zeros((3, *x.shape)) for x in leaves(env.buffers().step).values()]
    for dtype in (torch.int64, torch.uint8, torch.int16):
        actions = truth.sample_actions()
        shifted = torch.cat([actions[:1], actions]).to(env.device, dtype)[1:]
        expect_same(env.step(shifted, out=[x[1] for x in store]), truth.step(actions), f"{dtype} actions")
    assert not any(x[[0, 2]].any() for x in store), "a step wrote outside its buffers"

    before, obs = env.state_dict(), env.observe()
    try:
        step = env.step(
            torch.zeros(n, dtype=torch.int64, device=env.device).index_fill_(
                0, torch.tensor(n - 2, device=env.device), 9
            )
        )
        expect_same(
            [step.obs[n - 2], step.reward[n - 2]],
            [obs[n - 2].cpu(), torch.tensor(0.0).double()],
            "the bad row",
        )
        timing.synchronize(env.device)
        env.step(env.sample_actions())
    except BadAction as error:
        assert f"row {n - 2}: 9 " in str(error), error
    else:
        raise AssertionError("a bad action went unreported")
    expect_same(env.state_dict()["t"][n - 2], before["t"][n - 2].cpu(), "the bad row's state")
    return None


def beyond_int32(rules: Any, setting: Setting) -> Figures:
    """The last rows of a batch whose observation has more than 2**31 elements."""
    n, last = setting.pick(2**31 // 5 + 2**20 + 7, 40), 9
    env = setting.make(rules, n, "triton", max_steps=2)
    truth = simulacrum.make(rules, last, first_row=n - last, max_steps=2)
    env.reset(seed=0), truth.reset(seed=0)
    actions, out = torch.ones(n, dtype=torch.int64, device=env.device), env.buffers()
    for step in range(3):
        tail: dict[str, Tensor] = {name: x[-last:] for name, x in leaves(env.step(actions, out=out)).items()}
        expect_same(list(tail.values()), list(leaves(truth.step(actions[:last].cpu())).values()), f"step {step}")
    return {"num_envs": n}


def random_programs(seeds: range, setting: Setting) -> Figures:
    for seed in seeds[: setting.pick(None, 1)]:
        campaign.check(seed, ["triton"])
    return None


def speed(rules: Any, sizes: tuple[int, ...], setting: Setting) -> Figures:
    """Each way to step, beside a copy that moves as many bytes."""
    figures = {}
    for n in setting.pick(sizes, (4,)):
        env, other = (setting.make(rules, n, "triton") for _ in range(2))  # Each call follows its own env's mask.
        contenders = {"step": timing.stepper(other), "step with out": timing.stepper(env, into_buffers=True)}
        contenders["step in a graph"] = timing.captured(contenders["step with out"], env.device, setting.pick(13, 1))
        contenders["copy"] = timing.copier(n * env.bytes_per_step, env.device)
        times = timing.race(contenders, env.device, rounds=setting.pick(7, 1))
        times["step in a graph"] = [seconds / setting.pick(13, 1) for seconds in times["step in a graph"]]
        figures[n] = {
            name: {
                "microseconds": timing.Spread.of(seconds).median * 1e6,
                "steps_per_second": n / timing.Spread.of(seconds).median,
                "share_of_copy_speed": timing.speedup(seconds, times["copy"]).median,
            }
            for name, seconds in times.items()
        }
    return {"by_num_envs": figures}


def target(comparison: Comparison, setting: Setting) -> Figures:
    """Only measures: a missed target is a figure, not a failure."""
    try:
        slow_to_rehearse = not setting.real and any(word in comparison.name for word in ("compile", "jax"))
        if slow_to_rehearse:
            raise Unavailable("the CPU's own gates run this rival")
        return comparison.measure(*setting.pick((None, None, 9), (4, "cpu", 1)))
    except Unavailable as reason:
        return {"not_measured": str(reason)}


def tuning(setting: Setting) -> Figures:
    """How far the default is from the best shape. The winner is stored in a folder that is then thrown away."""
    n, seconds = setting.pick((2**24, 55), (4, 1))
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, XDG_CACHE_HOME=folder):
        outcome = autotune(describe("forager"), n, setting.device, "triton", time.monotonic() + seconds)
    trials = [{**trial._asdict(), "tuning": trial.tuning._asdict()} for trial in outcome.trials]
    return {"winner_over_default": outcome.winner.speedup, "trials": trials}


def all_checks(rehearsal: bool = False) -> dict[str, Callable[[Setting], Figures]]:
    """In order of importance, since the last may run out of time. A rehearsal repeats a check for fewer games."""
    games: dict[str, Any] = {"forager, generated": GeneratedForager, **{name: name for name in registry.GAMES}}
    if rehearsal:
        games = {name: games[name] for name in ("forager, generated", "forager", "pendulum", "bucket_brigade", "leduc")}
    checks: dict[str, Callable[..., Figures]] = {}
    for name, rules in games.items():
        for backend in ("triton", "torch") if isinstance(rules, str) else ("triton",):
            checks[f"parity: {name} on {backend}"] = partial(parity, rules, backend, {}, large=name != "bucket_brigade")
            checks[f"graphs: {name} on {backend}"] = partial(graphs, rules, backend)
            if name.startswith("forager"):
                checks[f"inputs: {name} on {backend}"] = partial(odd_inputs, rules, backend)
    # The default gains sum exactly in any order, so they could not show a fused or reordered operation.
    awkward = {"grid": 3, "berries": 9, "gains": (1e8, 0.1, -1e8, 3e-9), "reward_scale": 1 / 3, "step_limit": 70_000}
    checks["parity: forager with awkward floats"] = partial(parity, "forager", "triton", awkward, large=False)
    checks |= gpu_learning.CHECKS
    for rules in (FloatEdges, Coins, *USER_GAMES * (not rehearsal)):
        for backend in ("triton", "torch"):
            checks[f"parity: {rules.__name__} on {backend}"] = partial(parity, rules, backend, {}, large=False)
    for first in (0, 4):
        checks[f"parity: random programs from {first}"] = partial(random_programs, range(first, first + 4))

    checks["speed: forager"] = partial(speed, "forager", (4096, 2**20, 2**24))
    checks |= gpu_learning.SPEEDS
    gpu = [comparison for comparison in COMPARISONS if comparison.device == "cuda"]
    checks |= {f"speed: {comparison.name}": partial(target, comparison) for comparison in gpu}
    checks |= {f"size: {name}": partial(beyond_int32, games[name]) for name in ("forager", "forager, generated")}
    checks["speed: autotune"] = tuning
    on_gpu = (x._replace(device="cuda", n=2**18) for x in legal.COMPARISONS)
    checks |= {f"speed: {x.name.rpartition('-')[0]}-gpu-{x.n}": partial(target, x) for x in on_gpu}
    checks |= {f"speed: {name}": partial(speed, name, (2**20,)) for name in list(games)[2:]}
    checks["speed: Coins"] = partial(speed, Coins, (2**18,))
    return checks
