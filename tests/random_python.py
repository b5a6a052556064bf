"""Random ordinary Python around simple rules, to look for a game that runs differently from how it is written.

python -m tests.random_python FIRST_SEED LAST_SEED

A program reaches its state through views and containers, changes it in place or by assignment, and may do something
that tracing cannot see. It must be refused, or play as it does in plain torch, with no simulacrum in between.
"""

import collections
import itertools
import random
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import torch
from gymnasium import spaces

import simulacrum
from simulacrum import BatchedEnv, FusionError, rng

from .helpers import DEVICE_OF, assert_same

STEPS = 70
LATE = 55  # Past the check before first use.

# Each keeps a tensor somewhere, and gives the way to get it back.
HOLDERS = [
    lambda rules, name, x: setattr(rules, name, x) or (lambda: getattr(rules, name)),
    lambda rules, name, x: setattr(rules, name, [x]) or (lambda: getattr(rules, name)[0]),
    lambda rules, name, x: setattr(rules, name, {"a": (x,)}) or (lambda: getattr(rules, name)["a"][0]),
    lambda rules, name, x: setattr(rules, name, SimpleNamespace(x=x)) or (lambda: getattr(rules, name).x),
    lambda rules, name, x: lambda: x,
]
VIEWS = [lambda x: x, lambda x: x[:, :2], lambda x: x[:, 1::2], lambda x: x.view(len(x), 2, -1)[:, 1], lambda x: x.T.T]


def late(rules):
    return rules.t[:, None] > LATE


def scale_in_late_rows(rules, x):
    x[128:] *= 2
    return x


def rare_guard(rules, x):
    if late(rules).any():
        rules.b = rules.b + late(rules)
    return x


def unlisted_total(rules, x):
    rules.total = getattr(rules, "total", 0) + x
    return x + late(rules) * rules.total


def unlisted_old_field(rules, x):
    x = x + getattr(rules, "old", rules.b)[:, :1]
    rules.old = rules.b
    rules.b = rules.b + 1
    return x


def swallowed(rules, x):
    try:
        return x * (2 if late(rules).any() else 1)
    except Exception:
        return x


# Each changes the [N, 1] reward.
UNSEEN = [
    lambda rules, x: x * (1 + (rules.n > 100)),
    lambda rules, x: x + (rules.n == 1),
    lambda rules, x: x * torch.from_numpy(np.arange(rules.n) // 128 + 1)[:, None].to(x.device),
    lambda rules, x: x * (1 + (next(rules.clock) > LATE)),
    scale_in_late_rows,
    rare_guard,
    unlisted_total,
    unlisted_old_field,
    swallowed,
]


def random_rules(seed):
    """The rules, and whether they must fuse."""
    choose = random.Random(seed)
    width = choose.choice([4, 4, 70])
    origin = choose.choice(["apart", "apart", "one buffer", "one tensor"])
    is_lazy = choose.random() < 0.25
    references = [(choose.choice("ab"), choose.choice(VIEWS), choose.choice(HOLDERS)) for _ in range(3)]
    only_in_place = choose.random() < 0.5
    kinds = ["through a reference", "in place"] + ([] if only_in_place else ["assign", "assign", "alias"])
    updates = [(choose.choice(kinds), choose.choice("ab"), choose.randrange(3)) for _ in range(3)]
    resets = {name: "in place" if only_in_place else choose.choice(["in place", "assign"]) for name in "ab"}
    unseen = choose.choice(UNSEEN) if choose.random() < 0.4 else None
    clamps_every_row = choose.random() < 0.1

    class Random(BatchedEnv):
        action_space = spaces.Discrete(3)

        def __init__(self, n, **base):
            super().__init__(n, **base)
            self.clock = itertools.count()
            if not is_lazy:
                self.allocate()

        def allocate(self):
            both = self.t.new_zeros((self.n, 2 * width))
            self.a, self.b = both.split(width, 1) if origin == "one buffer" else both.view(2, self.n, width).clone()
            self.a, self.b = (self.a.clone(), self.b.clone()) if origin == "apart" else (self.a, self.b)
            self.b = self.a if origin == "one tensor" else self.b
            self.get = [hold(self, f"r{at}", view(getattr(self, x))) for at, (x, view, hold) in enumerate(references)]

        def _reset_instances(self, mask):
            if not hasattr(self, "a"):
                self.allocate()
            for slot, (name, style) in enumerate(resets.items()):
                start = rng.draw_randint_torch(self.keys, 0, slot, 5)[:, None]
                new = torch.where(mask[:, None], start, getattr(self, name))
                new = new.clamp(max=2 * LATE) if clamps_every_row else new
                getattr(self, name).copy_(new) if style == "in place" else setattr(self, name, new)

        def _step_impl(self, actions):
            for kind, name, at in updates:
                change = actions[:, None] + self.get[at - 1]()[:, :1] % 3
                if kind == "through a reference":
                    self.get[at]().add_(change)
                elif kind == "in place":
                    getattr(self, name).add_(change)
                else:
                    setattr(self, name, getattr(self, name) + change if kind == "assign" else self.a)
            reward = sum(get().sum(1, keepdim=True) for get in self.get)
            reward = unseen(self, reward) if unseen else reward
            return reward[:, 0], rng.draw_bernoulli_torch(self.keys, self.t, 2, 0.01)

        def observe(self):
            return torch.cat([self.a, self.b, self.get[0]()], 1)

        def state_tensors(self):
            return {"a": self.a, "b": self.b}

    return Random, only_in_place and origin != "one tensor" and unseen is None and not clamps_every_row


def plain_run(rules_class, seeds, all_actions):
    """The contract, on one object that nothing else touches. Gives each step's observation and reward."""
    rules = rules_class(len(seeds))
    rules.seeds, rules.episodes = seeds, torch.full_like(seeds, -1)

    def start(mask):
        rules.episodes = rules.episodes + mask
        rules.keys = rng.episode_key_torch(rules.seeds, rules.episodes)
        rules.t = rules.t.masked_fill(mask, 0)
        rules._reset_instances(mask)

    start(torch.ones_like(seeds, dtype=torch.bool))
    results = []
    for actions in all_actions:
        reward, done = rules._step_impl(actions)
        rules.t = rules.t + 1
        if done.any():
            start(done)
        results.append((rules.observe(), reward))
    return results


def check(seed, backend="simd"):
    """Returns what became of the program. Audits are off, so that `make` alone must get it right."""
    rules, must_fuse = random_rules(seed)
    n = random.Random(seed).choice([1, 9, 150, 150])
    options = {"device": DEVICE_OF[backend], "audit": False}
    try:
        with warnings.catch_warnings(action="ignore"):
            env = simulacrum.make(rules, n, **options)
    except FusionError:
        assert not must_fuse, f"seed {seed} was refused"
        return "refused"
    assert env.backend == backend or not must_fuse, f"seed {seed} did not fuse"
    if env.backend == "torch" and backend != "simd":  # A GPU resets at every step, which such rules can tell.
        return "torch"

    seeds = torch.arange(n) + seed
    all_actions = torch.randint(3, (STEPS, n), generator=torch.Generator().manual_seed(seed))
    expected = plain_run(rules, seeds, all_actions)
    try:
        compare(rules, env, options, seeds, all_actions, expected, seed)
    except FusionError:  # An assignment in a branch that `make` did not come to.
        assert env.backend == "torch"
        return "refused"
    return env.backend


def compare(rules, env, options, seeds, all_actions, expected, seed):
    n = env.num_envs
    for each in (env, simulacrum.make(rules, n, backend="torch", **options)):
        each.reset(seed=seeds)
        each.step(all_actions[0].to(each.device))
        if each.savable:  # A seeded reset starts from new rules, but cannot rewind an iterator.
            each.reset(seed=seeds)
            assert_plays(each, all_actions, expected, range(STEPS // 2), seed)
            resumed = simulacrum.make(rules, n, backend="torch", **options)
            resumed.load_state_dict(each.state_dict())
            assert_plays(resumed, all_actions, expected, range(STEPS // 2, STEPS), seed)
        assert_plays(each, all_actions, expected, range(STEPS // 2 if each.savable else 1, STEPS), seed)


def assert_plays(env, all_actions, expected, steps, seed):
    for t in steps:
        assert_same(env.step(all_actions[t].to(env.device))[:2], expected[t], f"seed {seed}, {env.backend}, step {t}")


def main(first_seed, last_seed):
    torch.set_num_threads(1)
    outcomes = collections.Counter()
    for seed in range(int(first_seed), int(last_seed) + 1):
        try:
            outcomes[check(seed)] += 1
        except Exception as error:
            outcomes["failed"] += 1
            print(f"{seed}: {type(error).__name__}: {str(error)[:300]}", flush=True)
    print(dict(outcomes))
    return outcomes["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
