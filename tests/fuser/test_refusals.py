"""Rules that cannot be fused. Each marks with a comment the line that the error must name."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import operator
import random
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

import simulacrum
from simulacrum import BatchedEnv, FusionError
from simulacrum.fuser.tracing import trace
from simulacrum.rules.reachable import Variables

from ..helpers import assert_matches_torch

CALLS = 0
BONUSES = 0


class Plain(BatchedEnv):
    action_space = Discrete(3)
    max_steps = 4

    def __init__(self, n, **base):
        super().__init__(n, **base)
        self.x = torch.zeros(n, 2)
        self.last = torch.zeros(n)
        self.calls = 0

    def _reset_instances(self, mask):
        self.x[mask] = 0

    def _step_impl(self, actions):
        self.x += actions[:, None]
        return self.reward(actions), actions == 2

    def reward(self, actions):
        return self.x[:, 0]

    def observe(self):
        return self.x

    def state_tensors(self):
        return {"x": self.x}


CASES = {}


def refused(reason):
    def register(member):
        rules = member if isinstance(member, type) else type(member.__name__, (Plain,), {"reward": member})
        CASES[member.__name__] = rules, reason
        return member

    return register


@refused("mixes instances")
def batch_mean(self, actions):
    return self.x[:, 0] - self.x.mean()  # here


@refused("mixes instances")
def neighbour(self, actions):
    other = self.x.roll(1, 0)  # here
    return other[:, 0]


@refused("mixes instances")
def first_row(self, actions):
    leader = actions[0]  # here
    return (actions + leader).float()


@refused("mixes instances")
def missing_unsqueeze(self, actions):
    return (self.x[:, :1] * actions).sum(1)  # here


@refused("mixes instances")
def row_chosen_by_data(self, actions):
    return self.x[actions % 2, 0]  # here


@refused("row's number")
def row_number(self, actions):
    return actions + (torch.arange(self.n) // 1000).float()  # here


@refused("row's number")
def constant_by_row(self, actions):
    return actions * torch.linspace(0, 1, self.n)  # here


@refused("row's number")
class GroupsFromNumpy(Plain):
    def __init__(self, n, **base):
        super().__init__(n, **base)
        self.group = torch.from_numpy(np.arange(n) // 100)

    def reward(self, actions):
        return (actions + self.group).float()  # here


@refused("batch size")
def batch_size(self, actions):
    return actions * float(self.n)  # here


@refused("branches on data")
def branch(self, actions):
    if (actions == 1).any():  # here
        self.x += 1
    return self.x[:, 0]


@refused("branches on data")
def through_numpy(self, actions):
    return torch.from_numpy(actions.numpy() * 0.5)  # here


@refused("branches on data")
def count_picked(self, actions):
    return self.x[:, 0] + len(actions[actions == 1])  # here


@refused("'last' carries data .* missing from state_tensors")
def unlisted_state(self, actions):
    change = actions - self.last
    self.last = actions.float()  # here
    return change


@refused("'last' changes .* missing from state_tensors")
def unlisted_counter(self, actions):
    self.last += 1  # here
    return (self.last > 1000).float()


@refused("'calls' changes")
def python_counter(self, actions):
    self.calls += 1  # here
    return self.x[:, 0] * (self.calls > 1000)


@refused("'CALLS' changes")
def global_counter(self, actions):
    global CALLS
    CALLS += 1  # here
    return self.x[:, 0] * (CALLS > 10**9)


@refused("each time it is called")
def python_random(self, actions):
    return self.x[:, 0] + random.random()  # here


@refused("each time it is called")
def rare_python_chance(self, actions):
    return self.x[:, 0] + (random.random() < 1e-9)  # here


@refused("each time it is called")
def rare_numpy_chance(self, actions):
    return self.x[:, 0] + (np.random.rand() < 1e-9)  # here


@refused("'generator' changes")
class OwnGenerator(Plain):
    def __init__(self, n, **base):
        super().__init__(n, **base)
        self.generator = np.random.RandomState(0)

    def reward(self, actions):
        return self.x[:, 0] + (self.generator.rand() < 1e-9)  # here


@refused("'chances' changes")
class SamplesASpace(Plain):
    chances = Discrete(10**9)

    def reward(self, actions):
        return self.x[:, 0] + bool(self.chances.sample() == 0)  # here


@refused("torch's own random generator")
def torch_random(self, actions):
    return torch.rand(self.n)  # here


@refused("without a seed")
class UnseededTable(Plain):
    def __init__(self, n, **base):
        super().__init__(n, **base)
        self.table = torch.rand(3)

    def reward(self, actions):
        return self.table[actions]  # here


@refused("operation lgamma cannot be fused")
def unknown_operation(self, actions):
    return torch.lgamma(self.x[:, 0])  # here


@refused("float16 cannot be fused")
def half_precision(self, actions):
    return self.x[:, 0].half().float()  # here


@refused("too large to fuse.*30,000 operations")
def too_large(self, actions):
    return (self.x[:, :1] + torch.arange(300_000)).amax(1)  # here


@refused("outside its mask")
class IgnoresTheMask(Plain):
    def _reset_instances(self, mask):  # here
        self.x = torch.zeros_like(self.x)


@refused("changes self.x in rows outside its mask")
class RarelyShowsIt(IgnoresTheMask):
    def _step_impl(self, actions):
        self.x += (self.t == 3)[:, None]
        return self.x[:, 0], actions == 2


@refused("outside its mask")
class HalvesEveryRow(Plain):
    def _reset_instances(self, mask):  # here
        self.x = torch.where(mask[:, None], 0, self.x / 2)


@refused("mixes instances")
class CountsTheMask(Plain):
    def _reset_instances(self, mask):  # here
        self.x[mask] = float(mask.all())


@refused("observe.. changes the state")
class ObservingWrites(Plain):
    def observe(self):  # here
        return self.x.add_(1)


@refused("may not change self.keys")
def new_keys(self, actions):
    self.keys = self.keys + 1  # here
    return self.x[:, 0]


def bonus():
    global BONUSES
    BONUSES += 1
    return BONUSES > 10**9


def counter():
    count = 0

    def tick():
        nonlocal count
        count += 1
        return count

    return tick


def ticks():
    yield from range(10**9)


def remember(calls=[]):  # noqa: B006
    calls.append(1)
    return len(calls)


class Statistics:
    total = 0


@dataclasses.dataclass(slots=True)
class Schedule:
    calls: int = 0

    def __call__(self):
        self.calls += 1
        return self.calls


@refused("'BONUSES' changes")
def global_in_a_helper(self, actions):
    return self.x[:, 0] * bonus()  # here


@refused("'total' changes")
def variable_of_another_class(self, actions):
    Statistics.total += 1  # here
    return self.x[:, 0] * (Statistics.total > 10**9)


@refused("'remember' changes")
def default_argument(self, actions):
    return self.x[:, 0] * (remember() > 10**9)  # here


def register_clock(name, new_clock, read):
    class Clocked(Plain):
        def __init__(self, n, **base):
            super().__init__(n, **base)
            self.clock = new_clock()

        def reward(self, actions):
            return self.x[:, 0] * (read(self.clock) > 10**8)  # here

    CASES[name] = Clocked, "'clock' changes"


register_clock("closure", counter, operator.call)
register_clock("slots", Schedule, operator.call)
register_clock("count", itertools.count, next)
register_clock("cycle", lambda: itertools.cycle(range(1000)), next)
register_clock("list_iterator", lambda: iter([0] * 10**4), next)
register_clock("generator", ticks, next)
register_clock("bound_method", lambda: iter(range(10**9)).__next__, operator.call)
register_clock("nested", lambda: {"a": [({"b": [[Schedule()]]},)]}, lambda x: x["a"][0][0]["b"][0][0]())
register_clock("array", lambda: np.zeros(1), lambda x: float(np.add(x, 1, out=x)[0]))
register_clock("bytes", lambda: bytearray(1), lambda x: x.append(0) or len(x))


@refused("each time it is called")
class FlagSetByTheReset(Plain):
    def _reset_instances(self, mask):
        self.x[mask] = 0
        self.calls = 0

    def reward(self, actions):
        reward = self.x[:, 0] + self.calls  # here
        self.calls = 1
        return reward


@refused("batch of 200")
def branch_on_the_size(self, actions):
    return self.x[:, 0] * (2.0 if self.n > 150 else 1.0)  # here


@refused("batch of 200")
def late_rows(self, actions):
    reward = self.x[:, 0].clone()
    reward[128:] *= 2  # here
    return reward


@refused("batch of 200")
def early_rows(self, actions):
    reward = self.x[:, 0].clone()
    reward[:128] = 5  # here
    return reward


@refused("row's number")
def levels_from_a_list(self, actions):
    return self.x[:, 0] * torch.tensor([row // 128 for row in range(self.n)])  # here


@refused("row's number")
def rows_that_wrap(self, actions):
    return self.x[torch.from_numpy(np.arange(self.n) % 128), 0]  # here


@refused("row's number")
class RowsDifferInAContainer(Plain):
    def __init__(self, n, **base):
        super().__init__(n, **base)
        self.config = {"scale": torch.ones(2, n)}
        self.config["scale"][1, 128:] = 2

    def reward(self, actions):
        return self.x[:, 0] * self.config["scale"][1]  # here


@refused("some of the rows that a mask picked")
def first_of_those_picked(self, actions):
    self.x[(self.x[:, 0] > 50).nonzero()[:128, 0], 1] += 1  # here
    return self.x[:, 0]


@refused("some of the rows that a mask picked")
def all_but_the_first_picked(self, actions):
    self.x[(self.x[:, 0] > 50).nonzero()[1:, 0], 1] += 1  # here
    return self.x[:, 0]


@refused("branches on data")
def swallowed_branch(self, actions):
    with contextlib.suppress(Exception):
        return self.x[:, 0] * (2.0 if (self.x > 100).any() else 1.0)  # here
    return self.x[:, 0]


@refused("branches on data")
def swallowed_host_read(self, actions):
    with contextlib.suppress(BaseException):
        return self.x[:, 0] * (1 + (self.x.numpy().max() > 100))  # here
    return self.x[:, 0]


@refused("views the bits of torch.uint8 as torch.bool")
def bytes_written_into_bools(self, actions):
    flag = self.x[:, 0] > 3
    flag.view(torch.uint8).mul_(actions.to(torch.uint8))  # here
    return flag.float()


@refused("elements overlap")
def write_to_windows(self, actions):
    wide = self.x.repeat(1, 2)
    wide.unfold(1, 2, 1).add_(1)  # here
    return wide.sum(1)


@refused("varies by device")
def cast_by_the_operator_itself(self, actions):
    return torch.ops.aten._to_copy(1 / self.x[:, 0], dtype=torch.int64).float()  # here


@refused("NumPy view of the state")
class ReadsThroughNumpy(Plain):
    def __init__(self, n, **base):
        super().__init__(n, **base)
        self.array = self.x.numpy()

    def reward(self, actions):
        return torch.tensor(self.array[:, 0] > 100).float()  # here


@refused("changes self.x in rows outside its mask")
class ClampsEveryRow(Plain):
    def _reset_instances(self, mask):  # here
        self.x = torch.where(mask[:, None], 0, self.x).clamp(max=1000)


@refused("changes self.grid in rows outside its mask")
class ClampsEveryGrid(Plain):
    def _reset_instances(self, mask):  # here
        old = getattr(self, "grid", torch.zeros(self.n, 100, dtype=torch.int64))
        self.grid = torch.where(mask[:, None], 0, old).clamp(max=1000)

    def reward(self, actions):
        self.grid[torch.arange(self.n), actions] += 1
        return self.x[:, 0]

    def state_tensors(self):
        return {"grid": self.grid, "x": self.x}


@refused("'just_reset' carries data")
class KeepsTheMask(Plain):
    def _reset_instances(self, mask):
        self.x[mask] = 0
        self.just_reset = mask  # here

    def reward(self, actions):
        return self.just_reset.float()


class Marks(Plain):
    """Its reset clears a grid, and then marks one cell of it."""

    def __init__(self, n, *, cells=100, **base):
        super().__init__(n, **base)
        self.grid = torch.zeros(n, cells, dtype=torch.int64)
        self.rows = torch.arange(n)

    def _reset_instances(self, mask):
        self.grid *= ~mask[:, None]
        self.mark(mask, self.keys % self.grid.shape[1])

    def _step_impl(self, actions):
        self.grid[self.rows, actions] += 1
        return self.grid.sum(1), actions == 2

    def observe(self):
        return self.grid

    def state_tensors(self):
        return {"grid": self.grid}


@refused("changes self.grid in rows outside its mask")
class WritesBackAnotherCell(Marks):
    def _reset_instances(self, mask):  # here
        cell = self.keys % 50 + 40
        self.grid[self.rows, cell] = torch.where(mask, 1, self.grid[self.rows, cell + 1])


@refused("changes self.grid in rows outside its mask")
class WritesBackAnOlderValue(Marks):
    def _reset_instances(self, mask):  # here
        cell = self.keys % 50 + 40
        self.grid[self.rows, cell] = torch.where(mask, 1, self.grid.clamp(max=1000)[self.rows, cell])


@pytest.mark.parametrize("name", CASES)
def test_names_the_line_and_the_reason(name):
    rules, reason = CASES[name]
    with pytest.raises(FusionError, match=rf"(?s)^{__file__}:\d+: .*{reason}.*# here$"):
        simulacrum.make(rules, 200, backend="simd")


@pytest.mark.parametrize("name", ["batch_mean", "branch", "torch_random", "unknown_operation", "unlisted_state"])
def test_auto_runs_them_on_torch_with_one_warning(name):
    rules, reason = CASES[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        env = simulacrum.make(rules, 5)
        env.reset(seed=0)
        steps = [env.step(torch.ones(5, dtype=torch.int64)) for _ in range(4)]
    assert env.backend == "torch" and steps[-1].truncated.all()
    (warning,) = caught
    assert reason.split(" .*")[0] in str(warning.message) and warning.filename == __file__


def test_another_threads_draws_are_not_the_rules():
    done = threading.Event()

    def draw():
        while not done.wait(1e-4):
            random.random(), np.random.rand()

    (thread := threading.Thread(target=draw)).start()
    try:
        assert simulacrum.make(Plain, 5).backend == "simd"
    finally:
        done.set(), thread.join()


def test_hidden_state_is_not_saved_in_part():
    with pytest.warns(UserWarning):
        env = simulacrum.make(CASES["unlisted_state"][0], 5)
    env.reset(seed=0)
    with pytest.raises(RuntimeError, match=r"cannot be saved whole.*'last'"):
        env.state_dict()


def test_a_cached_kernel_does_not_excuse_an_unmasked_reset():
    simulacrum.make(Plain, 200, backend="simd")
    with pytest.raises(FusionError, match="outside its mask"):
        simulacrum.make(IgnoresTheMask, 200, backend="simd")


def test_a_reset_may_write_other_rows_with_what_they_hold():
    class Recomputes(Plain):
        def _reset_instances(self, mask):
            self.x[mask] = 0
            self.reward(None)

        def reward(self, actions):
            self.last = self.x.sum(1)
            return self.last

        def state_tensors(self):
            return {"x": self.x, "last": self.last}

    assert_matches_torch(Recomputes, "simd")


def test_masking_by_arithmetic_fuses_and_keeps_the_sign_of_zero():
    class Blends(Plain):
        max_steps = None

        def _reset_instances(self, mask):
            chosen = mask[:, None].float()
            self.x = self.x * (1 - chosen) + (self.keys[:, None] % 3).float() * chosen

        def _step_impl(self, actions):
            self.x = self.x * (actions[:, None] - 1.0)
            return self.x[:, 0], actions == 2

    assert_matches_torch(Blends, "simd")


def marks_by_where(self, mask, cell):
    for at in (cell, cell // 2):
        self.grid[self.rows, at] = torch.where(mask, 7, self.grid[self.rows, at])


def marks_by_or(self, mask, cell):
    self.grid[self.rows, cell] |= mask


def marks_by_scatter_add(self, mask, cell):
    self.grid.scatter_add_(1, cell[:, None], mask.long()[:, None])


@pytest.mark.parametrize("cells", [9, 100])
@pytest.mark.parametrize("mark", [marks_by_where, marks_by_or, marks_by_scatter_add])
def test_a_reset_may_write_a_cell_of_other_rows_back(mark, cells):
    assert_matches_torch(type("Marked", (Marks,), {"mark": mark}), "simd", cells=cells)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_what_torchscript_computes_from_the_state_is_no_constant():
    @torch.jit.script
    def doubled(x):
        x *= 2
        return x[:, 0]

    assert_matches_torch(type("Scripted", (Plain,), {"reward": lambda self, actions: doubled(self.x + 1)}), "simd")


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_helper_is_named_as_the_cause():
    doubled = torch.compile(lambda x: x[:, 0] * 2, backend="eager")
    with pytest.raises(FusionError, match="Call the plain function"):
        simulacrum.make(type("Compiled", (Plain,), {"reward": lambda self, _: doubled(self.x)}), 5, backend="simd")
    torch.compiler.reset()


def test_rules_may_assert_that_a_tensor_is_contiguous():
    def reward(self, actions):
        assert (self.x * 2).is_contiguous()
        return self.x[:, 0]

    assert simulacrum.make(type("Asserts", (Plain,), {"reward": reward}), 50).backend == "simd"


def test_the_variables_of_an_installed_package_are_not_searched():
    def reward(self, actions):
        assert actions is not None  # pytest rewrites this into calls of its own modules.
        return self.x[:, 0]

    found = Variables(type("Asserts", (Plain,), {"reward": reward})(2)).found
    assert not [x for _, _, reached in found for x in reached if isinstance(x, pytest.Config)]


def test_a_nan_that_is_stored_again_is_no_change():
    def reward(self, actions):
        self.log = {"score": float("nan")}
        return self.x[:, 0]

    assert simulacrum.make(type("Logs", (Plain,), {"reward": reward}), 5).backend == "simd"


def test_a_reset_may_clamp_what_the_step_has_clamped():
    class ClampsTwice(Plain):
        def _reset_instances(self, mask):
            self.k = torch.where(mask, 3, getattr(self, "k", self.t)).clamp(0, 5)

        def _step_impl(self, actions):
            self.k = (self.k + actions - 1).clamp(0, 5)
            return self.k.float(), self.k == 5

        def state_tensors(self):
            return {"k": self.k}

    assert_matches_torch(ClampsTwice, "simd")


TABLES = {}


@functools.cache
def cached_table(n):
    return torch.ones(n)


@pytest.mark.parametrize("n", [1, 200])
def test_ordinary_python_and_sizes_in_step_with_the_batch_still_fuse(n):
    class Ordinary(Plain):
        def __init__(self, n, **base):
            super().__init__(n, **base)
            self.offsets = torch.from_numpy(np.arange(n) * 2)
            self.scratch = torch.empty(n, 2)
            self.log = logging.getLogger("game")

        def reward(self, actions):
            self.log.debug("step")
            self.scratch[: self.n] = self.x * TABLES.setdefault(self.n, torch.ones(self.n * 2)).view(self.n, 2)
            return self.scratch.view(-1)[self.offsets] + self.x[list(range(self.n)), 1]

        def observe(self):
            return self.x * cached_table(self.n)[:, None]

    assert_matches_torch(Ordinary, "simd", n=n)


def test_rules_that_squeeze_still_run_on_one_row():
    squeezes = type("Squeezes", (Plain,), {"reward": lambda self, actions: self.x[:, :1].squeeze()})
    env = simulacrum.make(squeezes, 1, backend="simd")
    env.reset(seed=0)
    assert env.step(torch.ones(1, dtype=torch.int64)).reward.tolist() == [1]


def test_traces_on_two_threads_leave_the_recursion_limit_alone():
    before, second_is_in, first_is_out = sys.getrecursionlimit(), threading.Event(), threading.Event()

    def second():
        with trace._deep_recursion():
            second_is_in.set()
            first_is_out.wait()

    with trace._deep_recursion():
        (thread := threading.Thread(target=second)).start()
        second_is_in.wait(0.1)
    first_is_out.set()
    thread.join()
    assert sys.getrecursionlimit() == before


@pytest.mark.parametrize(
    "reward",
    [
        lambda self, a: self.x[:, 0] * (1 + (self.n > 10**6)),
        lambda self, a: self.x[:, 0] * torch.from_numpy(np.arange(self.n) < 10**6),
        lambda self, a: self.x[:, 0].clone()[10**6 :].zero_().new_zeros(self.n),
    ],
)
def test_rows_past_those_of_an_audit_are_checked_too(reward):
    with pytest.raises(FusionError, match=r"batch size|row's number"):
        simulacrum.make(type("Huge", (Plain,), {"reward": reward}), 10**6 + 1, backend="simd")


def test_the_plain_game_does_fuse():
    assert simulacrum.make(Plain, 200).backend == "simd"


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (dict(reward=lambda self, a: setattr(self, "x", self.x.double()) or a), r"self.x began as float32\[N, 2\]"),
        (dict(reward=lambda self, a: 1.0), "the reward must be a tensor"),
        (dict(observe=lambda self: self.x.T), "one row per instance"),
        (dict(_step_impl=lambda self, a: (a, a)), r"terminated must be bool\[N\]"),
        (dict(state_tensors=lambda self: {"y": torch.zeros(5)}), "'y' comes from none"),
        (dict(__init__=lambda self, n, **base: None), "must call super"),
    ],
)
def test_broken_hooks_fail_on_every_backend(backend, members, message):
    with pytest.raises((TypeError, ValueError), match=message):
        simulacrum.make(type("Broken", (Plain,), members), 5, backend="torch" if backend == "triton" else backend)
