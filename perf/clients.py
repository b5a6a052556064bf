"""Calls that step each client, and each library's own env. `python -m perf.clients` times them.

Each builder takes a number of instances. The game is cartpole, or Connect Four for PettingZoo. Actions are drawn
beforehand, so that only the step is timed.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import gymnasium
import numpy as np
import torch

import simulacrum

_Actions = TypeVar("_Actions")
Call = Callable[[], object]
OURS = "simulacrum/CartPole-v0"
THEIRS = "CartPole-v1"


def _actions(n: int, convert: Callable[[np.ndarray], _Actions]) -> Iterator[_Actions]:
    """An endless cycle of batches, long enough that episodes do not fall into step with it."""
    steps = max(13, min(997, 2**20 // n))
    return itertools.cycle([convert(batch) for batch in np.random.default_rng(0).integers(0, 2, (steps, n))])


def _stepping(env: simulacrum.Env | gymnasium.vector.VectorEnv, actions: Iterator[Any]) -> Call:
    env.reset(seed=0)
    return lambda: env.step(next(actions))


def bare(n: int) -> Call:
    return _stepping(simulacrum.make("cartpole", n), _actions(n, torch.from_numpy))


def _gymnasium(id: str, n: int, **options: Any) -> Call:
    return _stepping(gymnasium.make_vec(id, n, **options), _actions(n, np.asarray))


def _gymnasium_single(id: str, n: int = 1) -> Call:
    env = gymnasium.make(id)
    actions = _actions(1, np.ndarray.item)
    env.reset(seed=0)

    def step() -> None:
        _, _, terminated, truncated, _ = env.step(next(actions))
        if terminated or truncated:
            env.reset()

    return step


def _sb3(ours: bool, n: int) -> Call:
    from stable_baselines3.common.vec_env import DummyVecEnv

    from simulacrum.clients.sb3 import SB3VecEnv

    env = SB3VecEnv("cartpole", n) if ours else DummyVecEnv([partial(gymnasium.make, THEIRS)] * n)
    actions = _actions(n, np.asarray)
    env.seed(0)
    env.reset()
    return lambda: env.step(next(actions))


def _torchrl(ours: bool, n: int) -> Call:
    from torchrl.envs import GymWrapper

    from simulacrum.clients.torchrl import TorchRLEnv

    if ours:
        env = TorchRLEnv("cartpole", n)
    else:  # Several times quicker than a SerialEnv of GymEnvs.
        same_step = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
        env = GymWrapper(gymnasium.make_vec(THEIRS, n, "sync", same_step), categorical_action_encoding=True)
    env.set_seed(0)
    root = env.reset()
    actions = _actions(n, torch.from_numpy)

    def step() -> None:
        nonlocal root
        _, root = env.step_and_maybe_reset(root.set("action", next(actions)))

    return step


def _pettingzoo(ours: bool, n: int = 1) -> Call:
    """A turn: observe, and drop in a legal column. The library's own game needs pygame."""
    if ours:
        from simulacrum.clients.pettingzoo import PettingZooAECEnv

        env = PettingZooAECEnv("connect_four")
    else:
        from pettingzoo.classic.connect_four.connect_four import env as connect_four

        env = connect_four()
    env.reset(seed=0)
    columns = itertools.cycle(np.random.default_rng(0).integers(0, 7, 997).tolist())

    def step() -> None:
        obs, _, terminated, truncated, _ = env.last()
        if terminated or truncated:
            env.reset()
            obs = env.last()[0]
        env.step(next(column for column in columns if obs["action_mask"][column]))

    return step


CLIENTS: dict[str, Callable[[int], Call]] = {
    "gymnasium": partial(_gymnasium, OURS),
    "sb3": partial(_sb3, True),
    "torchrl": partial(_torchrl, True),
}
# These have one instance, whatever number they are given.
SINGLE: dict[str, Callable[[int], Call]] = {
    "gymnasium_single": partial(_gymnasium_single, OURS),
    "pettingzoo": partial(_pettingzoo, True),
}
RIVALS: dict[str, Callable[[int], Call]] = {
    "gymnasium": partial(_gymnasium, THEIRS),
    "sb3": partial(_sb3, False),
    "torchrl": partial(_torchrl, False),
    "gymnasium_single": partial(_gymnasium_single, THEIRS),
    "pettingzoo": partial(_pettingzoo, False),
}
_MAX_ROWS_FOR_LOOPING_RIVALS = 10_000  # All but Gymnasium's step their instances one by one.


def _microseconds(build: Callable[[int], Call], n: int) -> str:
    """The best of five runs, once episodes have begun to end."""
    try:
        call = build(n)
    except ModuleNotFoundError as error:
        return f"no {error.name}"
    start = time.perf_counter()
    for _ in range(40):
        call()
    seconds_per_call = (time.perf_counter() - start) / 40
    calls = max(1, int(0.05 / seconds_per_call))
    runs = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        runs.append((time.perf_counter() - start) / calls)
    return f"{1e6 * min(runs):,.1f}"


def main() -> None:
    torch.set_num_threads(1)
    print("Microseconds a step, on one thread: ours / the library's own")
    for name, build in SINGLE.items():
        print(f"{name}: {_microseconds(build, 1)} / {_microseconds(RIVALS[name], 1)}")
    for n in (1, 100, 10_000, 1_000_000):
        print(f"{n:,} instances: bare {_microseconds(bare, n)}")
        print(f"  gymnasium, SameStep: {_microseconds(partial(_gymnasium, OURS, autoreset_mode='SameStep'), n)}")
        for name, build in CLIENTS.items():
            affordable = name == "gymnasium" or n <= _MAX_ROWS_FOR_LOOPING_RIVALS
            theirs = _microseconds(RIVALS[name], n) if affordable else "-"
            print(f"  {name}: {_microseconds(build, n)} / {theirs}", flush=True)


if __name__ == "__main__":
    main()
