"""`Game`: a class of rules with its parameters, and the shapes of everything that it takes and gives."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor

from simulacrum.contract.actions import ActionSpec
from simulacrum.contract.interface import Interface, TensorSpec
from simulacrum.rules.batched import BatchedEnv
from simulacrum.rules.observation_space import check_observation
from simulacrum.rules.places import Places, listed_by, state_places, tunable_places
from simulacrum.rules.python_state import generators_kept
from simulacrum.rules.references import Outside, fields_kept_in_place
from simulacrum.rules.runner import Runner, running_rules
from simulacrum.support.arguments import whole_number
from simulacrum.support.tensor_memory import overlaps_itself

CPU = torch.device("cpu")


class Game(Interface):
    """What every backend is built from. Making one plays a step on a tiny batch to learn the shapes."""

    places: Places
    outside: Outside

    def __init__(
        self,
        rules: type[BatchedEnv],
        params: Mapping[str, Any],
        action_space: Space | None = None,
        max_steps: int | None = None,
        num_envs: int = 1,
    ) -> None:
        super().__init__(rules.__name__, {name: _own_copy(value) for name, value in params.items()})
        self.rules = rules
        self.num_envs = num_envs
        try:
            self._describe(3, action_space, max_steps)
        except (RuntimeError, IndexError):  # Some rules only work at certain batch sizes.
            self._describe(num_envs, action_space, max_steps)

    def build(self, n: int, device: torch.device = CPU) -> BatchedEnv:
        """New rules for `n` instances, with their own copy of the parameters."""
        with running_rules(device):
            params: dict[str, Any] = {name: _own_copy(value, device) for name, value in self.params.items()}
            rules = self.rules(n, device=device, **params)
        if not hasattr(rules, "seeds"):
            raise TypeError(f"{self.name}.__init__ must call super().__init__(n, **kwargs)")
        if rules.device != device:
            raise TypeError(f"{self.name}.__init__ must pass `device` on to super().__init__")
        return rules

    def runner(self, n: int, device: torch.device = CPU) -> Runner:
        return Runner(self.build(n, device), self.actions, self.max_steps, self.places)

    def check_state(self, state: Mapping[str, Tensor]) -> None:
        """Raise if the rules have reshaped or retyped a field."""
        for name, tensor in state.items():
            if TensorSpec.of_rows(tensor) != self.fields[name]:
                raise TypeError(
                    f"{self.name}: self.{name} began as {self.fields[name]} and became {TensorSpec.of_rows(tensor)}. "
                    "State must keep its shape and dtype: cast the new value"
                )

    def check_observation(self, observation: Mapping[str | None, Tensor]) -> None:
        """Raise unless it fits the observation space. It reads the device."""
        check_observation(self.name, self.observation_space, observation)

    def _describe(self, n: int, action_space: Space | None, max_steps: int | None) -> None:
        """Fill in the interface by resetting, observing and stepping a batch of `n`."""
        self.tiny_batch = n  # A size that the rules are known to work at.
        rules = self.build(n)
        action_space = rules.action_space if action_space is None else action_space
        if action_space is None:
            raise ValueError(f"{self.name} declares no action_space: pass one, as in action_space=Discrete(4)")
        self.actions = ActionSpec.of(action_space, rules.action_fields if action_space == rules.action_space else ())
        self.worst_return = rules.worst_return
        self.simultaneous_agents = rules.simultaneous_agents
        max_steps = rules.max_steps if max_steps is None else max_steps
        self.max_steps = None if max_steps is None else whole_number(max_steps, "max_steps", 1)

        self._find_fields(rules)
        runner = Runner(rules, self.actions, self.max_steps, self.places)
        state = runner.state() | {name: x for name, x in runner.tunables().items() if name in self.row_tunables}
        self.fields = {name: TensorSpec.of_rows(tensor) for name, tensor in state.items()}
        runner.assign({name: x.clone() for name, x in state.items() if x in self.outside or overlaps_itself(x)})
        first_observation = {key: part.clone() for key, part in runner.observe().items()}
        self.observation = {key: TensorSpec.of_rows(part) for key, part in first_observation.items()}
        situation = runner.situation()
        self.situation = {name: TensorSpec.of_rows(tensor) for name, tensor in situation.items()}
        transition = runner.play(self.actions.valid_actions(n, situation.get("legal_mask")))
        if "player" in situation and transition.reward.dim() != 2:
            raise ValueError(f"{self.name} has a player to move, so its reward must be [N, seats]")
        clash = situation.keys() & transition.extras.keys()
        if clash:
            raise ValueError(f"_step_impl may not return an extra named {clash.pop()!r}: the env supplies that one")
        self.check_state(runner.state())
        self.transition = [TensorSpec.of_rows(tensor) for tensor in transition.tensors()]
        self.extras = list(transition.extras)
        if "player" in situation:
            self.check_players(situation["player"])
        declared = rules.observation_space
        self.observation_space = self._widest_observation_space() if declared is None else declared
        if declared is not None:
            self.check_observation(first_observation)
            self.check_observation(runner.observe())
        with generators_kept():
            self.places = self.places._replace(in_place=fields_kept_in_place(self._runner_with, self.outside))

    def _find_fields(self, rules: BatchedEnv) -> None:
        """Gives `rules` their first reset, since they may build their state in it."""
        n = rules.n
        self.places = Places(tunables=tunable_places(rules))
        with generators_kept():
            self.outside = Outside(rules, self.build(n))
            wider = self.runner(2 * n).tunables() if self.places.tunables else {}
        runner = Runner(rules, self.actions, self.max_steps, self.places)
        # A tunable has a value for each row if it grows with the batch, and is otherwise shared by all rows.
        self.shared = {name: x.clone() for name, x in runner.tunables().items() if wider[name].shape == x.shape}
        self.row_tunables = wider.keys() - self.shared.keys()

        rules.episodes -= 1  # So that the first episode is number 0.
        built = {name for name, value in vars(rules).items() if value is not None}
        runner.start_all()
        self.builds_lazily = any(value is not None and name not in built for name, value in vars(rules).items())
        self.places = self.places._replace(state=state_places(rules), listed=tuple(listed_by(rules, "state_tensors")))

    def _runner_with(self, in_place: frozenset[str]) -> Runner:
        runner = self.runner(self.tiny_batch)
        runner.in_place = in_place
        return runner

    def _widest_observation_space(self) -> Space:
        if None in self.observation:
            return self.observation[None].widest_box()
        return spaces.Dict([(str(key), spec.widest_box()) for key, spec in self.observation.items()])


def _own_copy(value: object, device: torch.device = CPU) -> object:
    """A copy, so that neither the caller nor the rules can change a setting behind a kernel's back."""
    return value.detach().to(device, copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
