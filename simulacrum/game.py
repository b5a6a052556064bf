"""Rules with their settings, and the shapes of all that they hold and return."""

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from simulacrum.actions import ActionSpec
from simulacrum.batched import BatchedEnv
from simulacrum.runner import Runner, running_rules
from simulacrum.settings import whole_number

CPU = torch.device("cpu")


class Spec(NamedTuple):
    """The shape and dtype of one row of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of_rows(cls, tensor: Tensor) -> "Spec":
        return cls(tuple(tensor.shape[1:]), tensor.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def numpy_dtype(self) -> np.dtype:
        return torch.empty(0, dtype=self.dtype).numpy().dtype

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}[{', '.join(['N', *map(str, self.shape)])}]"


class Game:
    """What every backend is built from. Making one plays a step on a tiny batch to learn the shapes."""

    def __init__(
        self,
        rules: type[BatchedEnv],
        params: Mapping[str, Any],
        action_space: Space | None = None,
        max_steps: int | None = None,
        num_envs: int = 1,
    ) -> None:
        self.rules = rules
        self.name = rules.__name__
        self.num_envs = num_envs
        self.params = {name: _own_copy(value) for name, value in params.items()}
        try:
            self._describe(3, action_space, max_steps)
        except (RuntimeError, IndexError):  # Some rules only work at certain batch sizes.
            self._describe(num_envs, action_space, max_steps)

    @property
    def outputs(self) -> list[Spec]:
        """What a step writes, in the order that backends use: obs, reward, flags, extras, final obs."""
        return [*self.observation.values(), *self.transition, *self.observation.values()]

    @property
    def output_names(self) -> list[str]:
        parts = ["" if key is None else f"[{key!r}]" for key in self.observation]
        middle = ["reward", "terminated", "truncated", *(f"info[{name!r}]" for name in self.extras)]
        return [*(f"obs{part}" for part in parts), *middle, *(f"final_obs{part}" for part in parts)]

    def bytes_per_step(self, state_traffic: int) -> int:
        return self.actions.low.nbytes + state_traffic + sum(spec.nbytes for spec in self.outputs)

    def build(self, n: int, device: torch.device = CPU) -> BatchedEnv:
        with running_rules():
            params = {name: _own_copy(value, device) for name, value in self.params.items()}
            rules = self.rules(n, device=device, **params)
        if not hasattr(rules, "seeds"):
            raise TypeError(f"{self.name}.__init__ must call super().__init__(n, **kwargs)")
        if rules.device != device:
            raise TypeError(f"{self.name}.__init__ must pass `device` on to super().__init__")
        return rules

    def runner(self, n: int, device: torch.device = CPU) -> Runner:
        return Runner(self.build(n, device), self.actions, self.max_steps)

    def check_state(self, state: Mapping[str, Tensor]) -> None:
        """Raise if the rules have added, dropped, reshaped or retyped a field."""
        if state.keys() - self.fields.keys() or self.fields.keys() - state.keys() - self.row_tunables:
            raise TypeError(f"{self.name}.state_tensors() changed from {list(self.fields)} to {list(state)}")
        for name, tensor in state.items():
            if Spec.of_rows(tensor) != self.fields[name]:
                raise TypeError(
                    f"{self.name}: self.{name} began as {self.fields[name]} and became {Spec.of_rows(tensor)}. "
                    "State must keep its shape and dtype: cast the new value"
                )

    def _describe(self, n: int, action_space: Space | None, max_steps: int | None) -> None:
        rules = self.build(n)
        action_space = rules.action_space if action_space is None else action_space
        if action_space is None:
            raise ValueError(f"{self.name} declares no action_space: pass one, as in action_space=Discrete(4)")
        self.actions = ActionSpec.of(action_space)
        max_steps = rules.max_steps if max_steps is None else max_steps
        self.max_steps = None if max_steps is None else whole_number(max_steps, "max_steps", 1)

        runner = Runner(rules, self.actions, self.max_steps)
        tunables = runner.tunables()
        wider = self.runner(2 * n).tunables() if tunables else {}
        self.shared = {name: x.clone() for name, x in tunables.items() if wider[name].shape == x.shape}
        self.row_tunables = tunables.keys() - self.shared.keys()

        rules.episodes -= 1
        runner.start(torch.ones(n, dtype=torch.bool))
        state = runner.state() | {name: x for name, x in tunables.items() if name in self.row_tunables}
        self.fields = {name: Spec.of_rows(tensor) for name, tensor in state.items()}
        runner.bind({name: tensor.clone() for name, tensor in state.items()})
        self.observation = {key: Spec.of_rows(part) for key, part in runner.observe().items()}
        transition = runner.play(self.actions.neutral.expand(n, *self.actions.shape))
        self.check_state(runner.state())
        self.transition = [Spec.of_rows(tensor) for tensor in transition.tensors()]
        self.extras = list(transition.extras)
        self.observation_space = rules.observation_space
        if self.observation_space is None:
            parts = {key: _widest_box(spec) for key, spec in self.observation.items()}
            self.observation_space = parts.get(None) or spaces.Dict([(str(k), v) for k, v in parts.items()])


def _own_copy(value: Any, device: torch.device = CPU) -> Any:
    """A copy, so that neither the caller nor the rules can change a setting behind a kernel's back."""
    return value.detach().to(device, copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)


def _widest_box(spec: Spec) -> spaces.Box:
    if spec.dtype.is_floating_point:
        return spaces.Box(-np.inf, np.inf, spec.shape, np.float64 if spec.dtype == torch.float64 else np.float32)
    dtype: Any = spec.numpy_dtype
    low, high = (0, 1) if spec.dtype == torch.bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return spaces.Box(low, high, spec.shape, dtype)
