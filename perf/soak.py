"""A billion fused steps of each game: `python -m perf.soak [--device cuda] [--steps N] [ENV ...]`.

Memory must stay flat, the invariants must hold, and sampled rows must equal the scalar reference at every step.
"""

import argparse
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import simulacrum
from simulacrum.backends.debug import check_invariants
from simulacrum.backends.torch import TorchBackend
from simulacrum.envs import registry
from simulacrum.rules.game import CPU
from simulacrum.rules.runner import optional_hook
from simulacrum.tools import timing

_ROWS_FOLLOWED = 3
_INSPECTIONS = 10
_MOST_GROWTH = 0.05


def _bytes_held(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class _Follower:
    """One row on the reference."""

    def __init__(self, name: str, seed: int, max_steps: int | None) -> None:
        self.reference = registry.load(registry.GAMES[name].reference)()
        self.seed = seed
        self.max_steps = max_steps
        self.reference.reset(seed, 0)
        self.episode = self.t = 0

    def follow(self, action: Any, obs: np.ndarray, reward: np.ndarray, ended: bool) -> None:
        state, paid, over, _ = self.reference.step(action)
        self.t += 1
        over = over or (optional_hook(self.reference, "time_elapsed", state) or self.t) == self.max_steps
        if over:
            self.episode = self.episode + 1
            self.t = 0
            state = self.reference.reset(self.seed, self.episode)
        expected = self.reference.observe(state).tobytes(), np.asarray(paid, reward.dtype).tobytes(), bool(over)
        if (obs.tobytes(), reward.tobytes(), ended) != expected:
            raise AssertionError(f"seed {self.seed}, episode {self.episode}, step {self.t} differs from the reference")


def soak(name: str, steps: int, device: torch.device, n: int) -> str:
    env = simulacrum.make(name, n, device=device)
    game: Any = env.interface
    _, info = env.reset(seed=0)
    rows = torch.linspace(0, n - 1, _ROWS_FOLLOWED, dtype=torch.float64).long().to(device)
    followers = [_Follower(name, seed, env.max_steps) for seed in env.state_dict()["seeds"][rows].tolist()]
    seeds, fixed = torch.empty(n + 1024, dtype=torch.int64, device=device).random_(), timing.random_actions(env)
    rules, calls, started = TorchBackend(game, n, CPU), -(-steps // n), time.perf_counter()
    held = grown = 0  # Counted between inspections, which take memory of their own, and from the first on.
    for call, pick in enumerate(np.random.default_rng(0).integers(1024, size=calls).tolist(), 1):
        actions = (
            simulacrum.legal.sample(info["legal_mask"], seeds[pick:][:n]) if game.masked else fixed[pick % len(fixed)]
        )
        obs, reward, terminated, truncated, info = env.step(actions)
        seen = [x[rows].cpu().numpy() for x in (actions, obs, reward, terminated, truncated)]
        for follower, action, *results, over, cut in zip(followers, *seen, strict=True):
            follower.follow(action if game.actions.continuous else action.tolist(), results[0], results[1], over or cut)
        if call % -(-calls // _INSPECTIONS) == 0 or call == calls:
            grown += _bytes_held(device) - held if held else 0
            rules.write({key: x.cpu() for key, x in env.state_dict().items() if key in game.fields})
            check_invariants(rules)
            held = _bytes_held(device)
    if (growth := grown / held) > _MOST_GROWTH:
        raise AssertionError(f"memory grew {growth:.1%}")
    episodes = sum(follower.episode for follower in followers)
    return (
        f"{name}: {calls * n:,} steps on {env.backend} in {time.perf_counter() - started:.0f} s, memory grew "
        f"{growth:.1%}, and {len(followers)} rows equalled the reference over {episodes:,} episodes"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(registry.GAMES))
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--steps", type=int, default=10**9)
    parser.add_argument("--num-envs", type=int, default=2**16 + 3)
    arguments = parser.parse_args()
    for name in arguments.envs:
        print(soak(name, arguments.steps, arguments.device, arguments.num_envs), flush=True)


if __name__ == "__main__":
    main()
