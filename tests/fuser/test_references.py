"""Views of state, containers of it, and state that is kept elsewhere than in an attribute of its own name."""

import collections
import copy
import dataclasses
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import simulacrum
from simulacrum import BatchedEnv, FusionError
from simulacrum.support import cuda_graphs

from .. import random_python
from ..helpers import assert_matches_torch, make


class Body(BatchedEnv):
    """Written as Isaac Gym tasks are: one tensor, and views of its parts."""

    action_space = Discrete(3)
    max_steps = 3

    def __init__(self, n, **base):
        super().__init__(n, **base)
        self.allocate()

    def allocate(self):
        self.body = torch.zeros(self.n, 4, device=self.device)
        self.pos, self.vel = self.body[:, :2], self.body[:, 2:]

    def _reset_instances(self, mask):
        self.body.masked_fill_(mask[:, None], 0)

    def _step_impl(self, actions):
        self.vel += actions[:, None]
        self.pos += self.vel
        return self.body[:, 0], self.t < 0

    def observe(self):
        return self.pos

    def state_tensors(self):
        return {"body": self.body}


FALLING = [1, 3, 6, 1, 3]


class ListsTheParts(Body):
    def state_tensors(self):
        return {"pos": self.pos, "vel": self.vel}


class ListsASlice(Body):
    def state_tensors(self):
        return {"position": self.body[:, :2].double()}


class Lazy(Body):
    def __init__(self, n, **base):
        BatchedEnv.__init__(self, n, **base)

    def _reset_instances(self, mask):
        if not hasattr(self, "body"):
            self.allocate()
            self.parts = {"all": [self.pos, self.vel]}
        for part in self.parts["all"]:
            part.masked_fill_(mask[:, None], 0)


@dataclasses.dataclass(frozen=True, slots=True)
class Agent:
    pos: torch.Tensor


class Motion(NamedTuple):
    vel: torch.Tensor


class Nested(Body):
    """Its fields are inside other objects, which it replaces."""

    def allocate(self):
        self.agents = [Agent(torch.zeros(self.n, device=self.device))]
        self.state = {"motion": Motion(torch.zeros(self.n, device=self.device))}

    def _reset_instances(self, mask):
        self.agents[0] = Agent(torch.where(mask, 0, self.agents[0].pos))
        self.state = {"motion": Motion(torch.where(mask, 0, self.state["motion"].vel))}

    def _step_impl(self, actions):
        self.state["motion"] = Motion(self.state["motion"].vel + actions)
        self.agents = [Agent(self.agents[0].pos + self.state["motion"].vel)]
        return self.agents[0].pos, self.t < 0

    def observe(self):
        return self.agents[0].pos[:, None]

    def state_tensors(self):
        return {"pos": self.agents[0].pos, "vel": self.state["motion"].vel}


class KeepsTheClock(Body):
    def allocate(self):
        super().allocate()
        self.progress = self.t[:, None]

    def _step_impl(self, actions):
        return ((self.progress[:, 0] + 1) * (self.progress[:, 0] + 2) / 2), self.t < 0


class StartsFromAConstant(Body):
    """Two fields and a constant begin as one tensor, which nothing ever writes to."""

    def allocate(self):
        self.zero = self.x = self.v = torch.zeros(self.n, device=self.device)

    def _reset_instances(self, mask):
        self.x, self.v = torch.where(mask, self.zero, self.x), torch.where(mask, self.zero, self.v)

    def _step_impl(self, actions):
        self.v += actions
        self.x += self.v
        self.unread = self.x[:, None]
        return self.x, self.t < 0

    def observe(self):
        return self.x[:, None]

    def state_tensors(self):
        return {"x": self.x, "v": self.v}


def rewards(env, steps):
    return [env.step(torch.ones(env.num_envs, dtype=torch.int64, device=env.device)).reward[0].item() for _ in steps]


class FarInside(Body):
    """One field is a buffer in a network, and the other is in a world of teams of agents."""

    def allocate(self):
        self.net = torch.nn.Sequential(torch.nn.Module())
        self.net[0].register_buffer("v", torch.zeros(self.n, device=self.device))
        state = collections.UserDict(x=torch.zeros(self.n, device=self.device))
        self.world = SimpleNamespace(teams=[{"agents": [SimpleNamespace(state=state)]}])

    @property
    def agent(self):
        return self.world.teams[0]["agents"][0].state

    def _reset_instances(self, mask):
        self.net[0].v[mask] = 0
        self.agent["x"] = torch.where(mask, 0, self.agent["x"])

    def _step_impl(self, actions):
        self.net[0].v += actions
        self.agent["x"] = self.agent["x"] + self.net[0].v
        return self.agent["x"], self.t < 0

    def observe(self):
        return self.agent["x"][:, None]

    def state_tensors(self):
        return {"x": self.agent["x"], "v": self.net[0].v}


class History(Body):
    """The last two positions, which begin as one tensor."""

    def allocate(self):
        self.past = collections.deque([torch.zeros(self.n, device=self.device)] * 2, maxlen=2)

    def _reset_instances(self, mask):
        if not hasattr(self, "is_started"):  # The first reset leaves them as one.
            self.is_started = True
            return
        for at in range(2):
            self.past[at] = torch.where(mask, 0, self.past[at])

    def _step_impl(self, actions):
        self.past.append(2 * self.past[1] - self.past[0] + actions)
        return self.past[1], self.t < 0

    def observe(self):
        return self.past[1][:, None]

    def state_tensors(self):
        return {"before": self.past[0], "now": self.past[1]}


@pytest.mark.parametrize(
    "rules", [Body, ListsTheParts, ListsASlice, Lazy, Nested, KeepsTheClock, StartsFromAConstant, FarInside, History]
)
def test_they_play_save_and_restart_as_in_plain_torch(rules, backend, no_first_use_check):
    env, resumed = make(rules, 5, backend), make(rules, 5, "torch")
    for _ in range(2):
        env.reset(seed=0)
        assert rewards(env, range(2)) == FALLING[:2]
        resumed.load_state_dict(env.state_dict())
        assert rewards(env, range(3)) == rewards(resumed, range(3)) == FALLING[2:]


@pytest.mark.gpu
@pytest.mark.parametrize("rules", [Body, Lazy, Nested])
def test_a_graph_of_the_torch_backend_keeps_them_across_a_restart(rules):
    env = simulacrum.make(rules, 5, backend="torch", device="cuda")
    env.reset(seed=0)
    actions, out = torch.ones(5, dtype=torch.int64, device=env.device), env.buffers()
    (graph,) = cuda_graphs.capture([lambda: env.step(actions, out=out)], env.device)
    for _ in range(2):
        env.reset(seed=0)
        assert [graph.replay() or out.step.reward[0].item() for _ in FALLING] == FALLING


def test_tunables_are_seen_through_containers_and_views(backend):
    class Tuned(Body):
        def allocate(self):
            super().allocate()
            self.weights = {"cost": torch.ones((), device=self.device), "mass": torch.ones(self.n, device=self.device)}
            self.column = self.weights["mass"][:, None]

        def tunable_tensors(self):
            return self.weights

        def _step_impl(self, actions):
            return self.weights["cost"] * self.column[:, 0], self.t < 0

        def scripted_policies(self):
            return {"heavy": lambda obs: (self.column[:, 0] > 1).long()}

    env = make(Tuned, 5, backend)
    env.tune(cost=5.0, mass=2.0)
    env.reset(seed=0)
    assert rewards(env, range(1)) == [10] and env.scripted_actions("heavy").tolist() == [1] * 5


def test_a_player_cannot_read_state_through_a_view():
    class Peeks(Body):
        def scripted_policies(self):
            return {"peek": lambda obs: (self.vel[:, 0] > 0).long()}

    env = simulacrum.make(Peeks, 5)
    env.reset(seed=0)
    with pytest.raises(RuntimeError, match=r"reads self\.body, which is state"):
        env.scripted_actions("peek")


class RebindsInTheStep(Body):
    def _step_impl(self, actions):
        self.body = self.body + actions[:, None]
        return self.pos[:, 0], self.t < 0


class RebindsInTheReset(Body):
    def _reset_instances(self, mask):
        self.body = torch.where(mask[:, None], 0, self.body)


class ListsBoth(Body):
    def state_tensors(self):
        return {"body": self.body, "pos": self.pos}


class ForgetsToClone(StartsFromAConstant):
    def _step_impl(self, actions):
        self.x += actions
        moved = self.x - self.v
        self.v = self.x
        return moved, self.t < 0


@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (RebindsInTheStep, r"assigns a new tensor to self\.body, but self\.pos still refers"),
        (RebindsInTheReset, r"assigns a new tensor to self\.body, but self\.pos still refers"),
        (ListsBoth, r"'(body|pos)' shares memory with the field '(pos|body)'"),
        (ForgetsToClone, r"'v' shares memory with the field 'x'.*clone"),
    ],
)
def test_what_cannot_work_is_refused_on_every_backend(rules, message, backend):
    with pytest.raises(FusionError, match=message):
        simulacrum.make(rules, 5, backend=backend)


def test_an_assignment_that_make_never_came_to_is_refused_when_it_comes():
    class Late(Body):
        max_steps = None

        def _step_impl(self, actions):
            if (self.t == 20).any():
                self.body = self.body + 1
            return self.pos[:, 0], self.t < 0

    env = make(Late, 5, "torch")
    env.reset(seed=0)
    rewards(env, range(20))
    with pytest.raises(FusionError, match=r"assigns a new tensor to self\.body"):
        rewards(env, range(1))


class Forgetful(StartsFromAConstant):
    """It has a guard, so tracing stops before it could see anything else."""

    max_steps = 50

    def allocate(self):
        super().allocate()
        self.kept, self.count = torch.zeros(self.n), 0

    def _step_impl(self, actions):
        if (actions > 5).any():
            self.v = self.v + 1
        self.x = self.x + actions
        return self.remember(actions), self.t < 0


def forgetful(remember):
    return type(remember.__name__, (Forgetful,), {"remember": remember})


def rebinds_a_tensor(self, actions):
    self.kept = self.kept + actions
    return self.x


def writes_in_place(self, actions):
    self.kept[self.t > 30] += 1
    return self.x + self.kept


def keeps_an_old_field(self, actions):
    moved = self.x - self.kept
    self.kept = self.x
    return moved


def counts_in_python(self, actions):
    self.count += 1
    return self.x


def changes_only_late(self, actions):
    if (self.t > 30).any():
        self.kept = self.kept + 1
    return self.x + self.kept


def uses_scratch(self, actions):
    self.kept[:] = actions
    self.other = self.kept * 2
    return self.other


@pytest.mark.filterwarnings("ignore:.*runs unfused")
@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize(
    "remember", [rebinds_a_tensor, writes_in_place, keeps_an_old_field, counts_in_python, changes_only_late]
)
def test_unlisted_state_steps_but_is_never_saved_in_part(remember, backend):
    env = simulacrum.make(forgetful(remember), 4, backend=backend)
    env.reset(seed=0)
    last = rewards(env, range(35))[-1]
    assert last == {writes_in_place: 39, changes_only_late: 39, keeps_an_old_field: 1}.get(remember, 35)
    assert not env.savable
    for save in (env.state_dict, env.snapshot, lambda: copy.deepcopy(env)):
        with pytest.raises(RuntimeError, match=r"cannot be saved whole.*'(kept|count)'"):
            save()


def test_scratch_tensors_are_not_state():
    env = make(forgetful(uses_scratch), 4, "torch")
    env.reset(seed=0)
    rewards(env, range(5))
    assert rewards(copy.deepcopy(env), range(1)) == [2]


def test_a_restart_leaves_an_outside_tensor_alone_and_torch_sees_it_change():
    weight = torch.ones(())

    class Weighted(Body):
        def allocate(self):
            super().allocate()
            self.weight = weight

        def _step_impl(self, actions):
            return self.weight * actions, self.t < 0

    env = make(Weighted, 4, "torch")
    env.reset(seed=0)
    weight.fill_(5)
    env.reset(seed=0)
    assert rewards(env, range(1)) == [5] and env.savable


def test_orbitopes_forms_load_unchanged():
    from simulacrum.batched import BatchedEnv as Base

    class Lamps(Base):
        def __init__(self, n, *, compile=False, emit_final_states=True, **base):
            super().__init__(n, compile=compile, emit_final_states=emit_final_states, **base)

        def _reset_instances(self, mask):
            if not hasattr(self, "lit"):
                self.lit = torch.zeros(self.n, 4, dtype=torch.bool)
                self.presses = torch.zeros(self.n, dtype=torch.int64)
            self.lit = self.lit & ~mask[:, None]

        def _step_impl(self, actions):
            self.lit = self.lit | torch.nn.functional.one_hot(actions, 4).bool()
            self.presses = self.presses + 1
            return self.lit.sum(1).float(), self.lit.all(1)

        def observe(self):
            return self.lit.float()

        def state_tensors(self):
            return {"lit": self.lit.to(torch.int64), "moves": self.presses, "step": self.t}

    env = assert_matches_torch(Lamps, "simd", action_space=Discrete(4))
    assert list(env.interface.fields) == ["seeds", "episodes", "t", "lit", "moves"]


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (Box(-9, 9, (3,)), r"gives float32\[N, 2\], which does not fit"),
        (Box(0, 9, (2,), int), r"gives float32\[N, 2\], which does not fit"),
        (Box(1, 9, (2,)), r"gives 0.0 at \[0\] in row 0, which does not fit"),
        (Dict(pos=Box(-9, 9, (2,))), r"gives one tensor, but its observation_space has the keys \['pos'\]"),
    ],
)
def test_an_observation_must_fit_its_space(space, message):
    with pytest.raises(ValueError, match=message):
        simulacrum.make(type("Misfit", (Body,), {"observation_space": space}), 4, backend="torch")


def test_debug_checks_the_bounds_at_every_step():
    env = simulacrum.make(type("Escapes", (Body,), {"observation_space": Box(0, 4, (2,))}), 4, debug=True)
    env.reset(seed=0)
    rewards(env, range(2))
    with pytest.raises(ValueError, match=r"gives 6\.0 at"):
        rewards(env, range(1))


@pytest.mark.parametrize("seed", range(24))
def test_random_python(seed):
    random_python.check(seed)
