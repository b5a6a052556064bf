"""A trained player: scaling, and an actor for each group of seats that share one."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from simulacrum.kernels.library import policy as kernels
from simulacrum.kernels.library import training
from simulacrum.learn.calls import Call, run
from simulacrum.learn.engines import engine_for
from simulacrum.learn.networks import CNN, MLP
from simulacrum.learn.scaling import Scaler
from simulacrum.learn.task import Task
from simulacrum.runtime.scoring import seeded_streams
from simulacrum.support.dynamo import uncompiled

FEATURE_LIMIT = 10.0


def network_for(task: Task, hidden: int, outputs: int, gain: float, generator: torch.Generator) -> nn.Module:
    if task.image:
        return CNN(task.image, hidden, outputs, gain, generator).float()
    sizes = task.features, hidden, hidden, outputs
    return MLP(sizes, gain, generator, len(task.envs), task.task_size).float()


class Policy(nn.Module):
    """Call it with what `reset` or `step` returned, as `policy(obs, info)`, for the whole batch's actions.

    It draws them, unless `greedy` is set. Seats that it was not trained for get a neutral action.
    """

    def __init__(
        self,
        task: Task,
        hidden: int,
        groups: Sequence[Sequence[int]],
        scaled: bool,
        generator: torch.Generator,
        greedy: bool = False,
    ) -> None:
        super().__init__()
        self.task, self.groups, self.greedy = task, [list(seats) for seats in groups], greedy
        self.scaled = scaled and not task.image
        self.scaler = Scaler(len(task.envs), 0 if task.image else task.width)
        self.actors = nn.ModuleList(network_for(task, hidden, task.layout.width, 0.01, generator) for _ in groups)
        self.seed(0)

    def seed(self, seed: int) -> None:
        """Start its draws again."""
        self._seed, self._batch = seed, None

    @uncompiled
    def forward(self, obs: Any, info: Mapping[str, Any] | None = None) -> Tensor:
        first = next(iter(obs.values())) if isinstance(obs, Mapping) else obs
        if not isinstance(first, Tensor):
            raise TypeError(f"obs must be the batch's tensor, or its dict of them; got {type(first).__name__}")
        if first.device != self.scaler.scale.device:
            raise ValueError(f"obs is on {first.device}, but the policy is on {self.scaler.scale.device}")
        key = first.shape, first.dtype, first.device, self.greedy, self.scaler.scale.data_ptr()
        with torch.inference_mode(False), torch.no_grad():
            if self._batch is None or self._batch.key != key:
                self._batch = _Batch(self, obs, key)  # type: ignore[assignment]
            return self._batch.act(obs, info or {})  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_batch": None}

    def encoder(self, obs: Any, sources: Tensor | None, envs: Tensor | None, features: Tensor) -> list[Call]:
        """Calls that write a network's inputs, for all agents' rows of `obs` or for the `sources` among them."""
        task, start = self.task, 0
        calls: list[Call] = []
        for part, sharing in zip(task.rows_of(obs), task.sharing, strict=True):
            width, limit = part.shape[1], FEATURE_LIMIT if self.scaled else float("inf")
            centre, scale, out = (x[:, start:] for x in (self.scaler.centre, self.scaler.scale, features))
            calls.append(
                training.encode.bind(
                    len(features),
                    part,
                    sources,
                    envs,
                    centre,
                    scale,
                    out,
                    width=width,
                    sharing=sharing,
                    one_hot=range(task.features - task.one_hot - start, task.features - start),
                    limit=limit,
                )
            )
            start += width
        if count := len(task.marks):
            tensors = part, sources, task.marks.to(part.device), features[:, start:]
            calls.append(training.indicate.bind(len(features), *tensors, count=count, sharing=sharing))
        return calls


class Actor:
    """One group of seats at work in `n` instances, with room for what it does in `steps` steps.

    Its own tensors have a row for each of its agents. `sources` has their rows among all agents, if it lacks some.
    """

    def __init__(self, policy: Policy, group: int, actions: Tensor, seed: int, first_row: int = 0) -> None:
        task, seats, device = policy.task, policy.groups[group], actions.device
        steps, n = actions.shape[:2]
        self.policy, self.task, self.engine = policy, task, engine_for(policy.actors[group])
        numbers = (torch.arange(n, device=device)[:, None] * task.agents + torch.tensor(seats, device=device)).flatten()
        self.sources, self.rows = None if len(seats) == task.agents else numbers, len(numbers)
        self.streams = seeded_streams(seed, 1, numbers + first_row * task.agents)
        self.lowest, self.scales = task.lowest.to(device), task.scales.to(device)

        def series(*shape: int, dtype: torch.dtype = torch.float32, extra: int = 0) -> Tensor:
            return torch.zeros((steps + extra, self.rows, *shape), dtype=dtype, device=device)

        self.actions = actions.view(steps, n * task.agents, -1)
        own = self.actions if self.sources is None else series(self.actions.shape[2], dtype=actions.dtype)
        self.choices = series(len(task.layout.choices), dtype=torch.int64) if task.layout.reals else own
        self.reals = own if task.layout.reals else series(0)
        self.own, self.log_prob = own, series()
        self.features = series(task.features, extra=1)
        self.masks = (
            series(sum(task.layout.choices), dtype=torch.bool) if task.masked and self.sources is not None else None
        )
        self.turns = numbers.new_zeros((steps, 2))
        self.head = self.log_prob.new_empty((self.rows, task.layout.width))

    def hold_noise(self, choices: bool, reals: bool) -> None:
        """Whether steps between two advances of the generators do draw alike."""
        for turns, held in zip(self.turns.T, (choices, reals), strict=True):
            turns.copy_(torch.arange(len(turns), device=turns.device) * (not held))

    def thinking(self, t: int, obs: Any, envs: Tensor | None) -> list[Call]:
        """Calls that fill `head` from step t's observation."""
        if self.task.image:
            return [self.engine.predictor(obs, None, self.head)]
        encode = self.policy.encoder(obs, self.sources, envs, self.features[t])
        return [*encode, self.engine.predictor(self.features[t], None, self.head)]

    def acting(self, t: int, obs: Any, info: Mapping[str, Tensor], greedy: bool = False, hold: int = 1) -> list[Call]:
        """Calls that write this group's part of step t's actions."""
        task, envs = self.task, info["env_id"] if self.task.envs else None
        calls = self.thinking(t, obs, envs)
        mask = info["legal_mask"].view(self.actions.shape[1], -1) if task.masked else None
        if self.masks is not None and mask is not None and self.sources is not None:
            calls.append(partial(torch.index_select, mask, 0, self.sources, out=self.masks[t]))
            mask = self.masks[t]
        turn = self.turns[t] if hold > 1 else None
        tensors = self.lowest, self.scales, *self.drawn(t), self.log_prob[t], turn
        calls.append(
            kernels.sample.bind(
                self.rows,
                self.head,
                self.streams,
                mask,
                envs,
                *tensors,
                layout=task.layout,
                greedy=greedy,
                advance=(t + 1) % hold == 0 or t + 1 == len(self.log_prob),
            )
        )
        if self.sources is not None:
            calls.append(partial(self.actions[t].index_copy_, 0, self.sources, self.own[t]))
        return calls

    def drawn(self, t: int | None = None) -> list[Tensor | None]:
        """The choices and the reals of one step, or of all steps end to end. None where there are none."""
        return [(x.flatten(0, 1) if t is None else x[t]) if x.numel() else None for x in (self.choices, self.reals)]


class _Batch:
    """Fixed tensors for one batch size, so that a call is only a few copies and kernels."""

    def __init__(self, policy: Policy, obs: Any, key: tuple[Any, ...]) -> None:
        task, (n, *_), device = policy.task, key[0], key[2]
        self.key, self.task = key, task
        given = dict(obs) if isinstance(obs, Mapping) else {None: obs}
        if {name: x.shape[1:].numel() for name, x in given.items()} != {
            k: w * task.agents // shared for (k, w), shared in zip(task.parts.items(), task.sharing, strict=True)
        }:
            shapes = ", ".join(str(list(x.shape)) for x in given.values())
            raise ValueError(f"obs of shape {shapes} is not a batch of {task.name}'s observations")
        self.obs = {name: x.new_empty((n, *task.image) if task.image else x.shape) for name, x in given.items()}
        self.info = {}
        if task.masked:
            self.info["legal_mask"] = torch.empty(
                (n, task.agents * sum(task.layout.choices)), dtype=torch.bool, device=device
            )
        if task.envs:
            self.info["env_id"] = torch.empty(n, dtype=torch.int64, device=device)
        self.actions = task.actions.harmless(n, None).to(device).contiguous()[None].clone()
        actors = [Actor(policy, group, self.actions, policy._seed) for group in range(len(policy.groups))]
        self.calls: list[Call] = [actor.engine.refresh for actor in actors]
        for actor in actors:
            self.calls += actor.acting(0, self.obs.get(None, self.obs), self.info, policy.greedy)

    def act(self, obs: Any, info: Mapping[str, Any]) -> Tensor:
        for name, fixed in self.obs.items():
            fixed.copy_((obs if name is None else obs[name]).reshape(fixed.shape))
        for name, fixed in self.info.items():
            if name not in info or info[name].shape != fixed.shape:
                raise ValueError(
                    f"this policy needs info[{name!r}], of shape {list(fixed.shape)}: call policy(obs, info)"
                )
            fixed.copy_(info[name].clamp(0, len(self.task.envs) - 1) if name == "env_id" else info[name])
        run(self.calls)
        return self.actions[0].clone()
