"""A billion fused steps of each game: `python -m perf.soak [--device cuda] [--steps N] [ENV ...]`.

Memory must stay flat, the invariants must hold, and sampled rows must equal the scalar reference at every step.
"""

import argparse
import resource
import subprocess
import sys
import time
from typing import Any

import numpy as np
import torch

import simulacrum
from simulacrum import registry, timing
from simulacrum.backends.debug import check_invariants
from simulacrum.backends.eager import EagerBackend
from simulacrum.game import CPU
from simulacrum.runner import optional_hook

_ROWS_FOLLOWED = 3
_INSPECTIONS = 10
_MOST_GROWTH = 1.05


def _peak_bytes(device: torch.device) -> int:
    return (
        torch.cuda.max_memory_allocated(device)
        if device.type == "cuda"
        else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    )


class _Follower:
    """One row on the reference."""

    def __init__(self, name: str, seed: int, max_steps: int | None) -> None:
        self.reference, self.seed, self.max_steps = registry.load(registry.GAMES[name].reference)(), seed, max_steps
        self.reference.reset(seed, 0)
        self.episode = self.t = 0

    def follow(self, action: Any, obs: np.ndarray, reward: np.ndarray, ended: bool) -> None:
        state, paid, over, _ = self.reference.step(action)
        self.t += 1
        over = over or (optional_hook(self.reference, "time_elapsed", state) or self.t) == self.max_steps
        if over:
            self.episode, self.t = self.episode + 1, 0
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
    rules, calls, peaks, started = EagerBackend(game, n, CPU), -(-steps // n), [], time.perf_counter()
    for call, pick in enumerate(np.random.default_rng(0).integers(1024, size=calls).tolist(), 1):
        actions = (
            simulacrum.legal.sample(info["legal_mask"], seeds[pick:][:n]) if game.masked else fixed[pick % len(fixed)]
        )
        obs, reward, terminated, truncated, info = env.step(actions)
        seen = [x[rows].cpu().numpy() for x in (actions, obs, reward, terminated, truncated)]
        for follower, action, *results, over, cut in zip(followers, *seen, strict=True):
            follower.follow(action if game.actions.continuous else action.tolist(), results[0], results[1], over or cut)
        if call % -(-calls // _INSPECTIONS) == 0 or call == calls:
            rules.write({key: x.cpu() for key, x in env.state_dict().items() if key in game.fields})
            check_invariants(rules)
            peaks.append(_peak_bytes(device))
    if (growth := peaks[-1] / peaks[min(1, len(peaks) - 1)]) > _MOST_GROWTH:
        raise AssertionError(f"peak memory grew {growth:.2f} times")
    episodes = sum(follower.episode for follower in followers)
    return (
        f"{name}: {calls * n:,} steps on {env.backend} in {time.perf_counter() - started:.0f} s, peak memory grew "
        f"{growth - 1:.1%}, and {len(followers)} rows equalled the reference over {episodes:,} episodes"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(registry.GAMES))
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--steps", type=int, default=10**9)
    parser.add_argument("--num-envs", type=int, default=2**16 + 3)
    arguments = parser.parse_args()
    if len(arguments.envs) == 1:
        print(soak(arguments.envs[0], arguments.steps, arguments.device, arguments.num_envs), flush=True)
        return
    for name in arguments.envs:  # A process each, since its peak memory never falls.
        options = [f"--device={arguments.device}", f"--steps={arguments.steps}", f"--num-envs={arguments.num_envs}"]
        subprocess.run([sys.executable, "-m", "perf.soak", name, *options], check=True)


if __name__ == "__main__":
    main()
