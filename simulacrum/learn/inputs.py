"""Turns observations into what a network takes.

The built-in `mlp`, `gru` and `lstm` take flat features. The `cnn` and a user's network take each part in its own shape.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from simulacrum.contract.outputs import Observation
from simulacrum.kernels.library import training
from simulacrum.learn.distributed import ProcessGroup
from simulacrum.learn.graphs import Call, do_nothing, in_turn
from simulacrum.learn.normalisation import Normaliser
from simulacrum.learn.task import ObservationPart, Task

OBSERVATION_CLIP = 10.0  # In standard deviations.


class Shaped(NamedTuple):
    obs: Observation  # float32 [B, ...], or a dict of them.
    # int64[B]: the row's env in a mixed batch, or the agent where agents share an observation. Otherwise None.
    identity: Tensor | None


NetworkInput = Tensor | Shaped


def normalised_keys(task: Task, is_flat: bool) -> list[str | None]:
    """The parts that have running statistics. In their own shape, pixels are only scaled and categories are one-hot."""
    return [key for key, part in task.obs_parts.items() if is_flat or not (part.is_image or part.categories)]


def shaped_space(task: Task, normalises: bool) -> Space:
    """The space of one row of `Shaped.obs`."""

    def box(part: ObservationPart) -> spaces.Box:
        if part.is_image or part.categories:
            return spaces.Box(0, 1, (len(part.categories),) if part.categories else part.shape, np.float32)
        bound = OBSERVATION_CLIP if normalises else math.inf
        return spaces.Box(-bound, bound, part.shape or (1,), np.float32)

    if None in task.obs_parts:
        return box(task.obs_parts[None])
    return spaces.Dict([(str(key), box(part)) for key, part in task.obs_parts.items()])


@dataclass(frozen=True)
class Encoder:
    """`rows` always pick among all agents' rows, with any leading time axis folded in. None picks them all."""

    task: Task
    normaliser: Normaliser
    indicators: Tensor  # The task's, on the device.
    is_flat: bool
    normalises: bool

    def encode(self, obs: Observation, rows: Tensor | None = None, env_ids: Tensor | None = None) -> NetworkInput:
        """In plain torch. `bind_features` is the quick way to the same flat features."""
        task = self.task
        parts = task.flat_parts(obs)
        if rows is None and max(task.shared_by) > 1:
            rows = torch.arange(len(parts[0]) * task.shared_by[0], device=parts[0].device)
        if rows is not None:
            parts = [
                x.index_select(0, rows // k if k > 1 else rows) for x, k in zip(parts, task.shared_by, strict=True)
            ]
            env_ids = None if env_ids is None else env_ids[rows]
        identity = rows % task.agents if rows is not None and max(task.shared_by) > 1 else env_ids
        raw = dict(zip(task.obs_parts, parts, strict=True))
        normalised = self._normalised(raw, env_ids)

        if self.is_flat:
            columns = list(normalised.values())
            if len(task.indicators):
                column, value = self.indicators.T
                columns.append(training.INDICATOR_VALUE * (1 - (parts[0][:, column] - value).abs()).clamp(min=0))
            if identity is not None:
                columns.append(one_hot(identity, range(task.one_hot_width)))
            return torch.cat(columns, 1).float()

        shaped = {}
        for key, part in task.obs_parts.items():
            if part.categories:
                shaped[key] = one_hot(raw[key][:, 0], part.categories)
            else:
                values = raw[key].float().mul_(1 / 255) if part.is_image else normalised[key]
                shaped[key] = values.view(-1, *part.shape or (1,))
        return Shaped(shaped.get(None, shaped), identity)

    def _normalised(self, raw: Mapping[str | None, Tensor], env_ids: Tensor | None) -> dict[str | None, Tensor]:
        mean, inverse_std = self.normaliser.mean, self.normaliser.inverse_std
        if env_ids is not None:
            mean, inverse_std = mean[env_ids], inverse_std[env_ids]
        normalised = {}
        start = 0
        for key in normalised_keys(self.task, self.is_flat):
            x = raw[key]
            columns = slice(start, start + x.shape[1])
            start = columns.stop
            if self.normalises:
                x = ((x.float() if x.dtype == torch.bool else x) - mean[:, columns]).float() * inverse_std[:, columns]
                normalised[key] = x.clamp(-OBSERVATION_CLIP, OBSERVATION_CLIP)
            else:
                normalised[key] = x.to(torch.float32, copy=True)
        return normalised

    def bind_features(
        self, obs: Observation, features: Tensor, rows: Tensor | None = None, env_ids: Tensor | None = None
    ) -> Call:
        """A call that writes flat features: the normalised observation, then the indicators, and last the identity."""
        task = self.task
        parts = task.flat_parts(obs)
        calls: list[Call] = []
        start = 0
        for part, shared_by in zip(parts, task.shared_by, strict=True):
            columns_left = task.num_features - start
            normalise = training.normalise_observations.bind(
                len(features),
                obs=part,
                agent_rows=rows,
                env_ids=env_ids,
                mean=self.normaliser.mean[:, start:],
                inverse_std=self.normaliser.inverse_std[:, start:],
                features=features[:, start:],
                width=part.shape[1],
                shared_by=shared_by,
                one_hot=range(columns_left - task.one_hot_width, columns_left),
                clip=OBSERVATION_CLIP if self.normalises else math.inf,
            )
            calls.append(normalise)
            start += part.shape[1]
        if len(task.indicators):  # Only an observation of one part has them.
            indicate = training.indicator_features.bind(
                len(features),
                obs=parts[-1],
                agent_rows=rows,
                indicators=self.indicators,
                features=features[:, start:],
                count=len(task.indicators),
                shared_by=task.shared_by[-1],
            )
            calls.append(indicate)
        return in_turn(*calls)

    def bind_normaliser_update(
        self, obs: Observation, env_ids: Tensor | None, steps: int, shuffle_key: Tensor, process_group: ProcessGroup
    ) -> Call:
        """A call that adds `steps` steps of observations to the running statistics."""
        task = self.task
        keys = normalised_keys(task, self.is_flat)
        if not (self.normalises and keys):
            return do_nothing
        parts = dict(zip(task.obs_parts, task.flat_parts(obs), strict=True))
        shared_by = dict(zip(task.obs_parts, task.shared_by, strict=True))
        return self.normaliser.bind_update(
            [parts[key] for key in keys],
            env_ids=env_ids,
            steps=steps,
            shuffle_key=shuffle_key,
            process_group=process_group,
            shared_by=[shared_by[key] for key in keys],
        )


def one_hot(values: Tensor, categories: range) -> Tensor:
    return (values[:, None] == torch.arange(categories.start, categories.stop, device=values.device)).float()


@dataclass(frozen=True)
class Unencoded:
    """Observations as the env wrote them, which are encoded whenever a network is given some of their rows."""

    encoder: Encoder
    obs: Observation
    env_ids: Tensor | None = None
    own_rows: Tensor | None = None  # If only some agents' rows count: their numbers among all agents' rows.

    def take(self, rows: Tensor | None) -> NetworkInput:
        if self.own_rows is not None:
            rows = self.own_rows if rows is None else self.own_rows[rows]
        if not self.encoder.is_flat:
            return self.encoder.encode(self.obs, rows, self.env_ids)
        task = self.encoder.task
        count = len(task.flat_parts(self.obs)[0]) * task.shared_by[0] if rows is None else len(rows)
        features = self.encoder.normaliser.mean.new_empty((count, task.num_features))
        self.encoder.bind_features(self.obs, features, rows, self.env_ids)()
        return features

    def bind_features(self, rows: Tensor | None, features: Tensor) -> Call:
        if self.own_rows is None or rows is None:
            return self.encoder.bind_features(self.obs, features, self.own_rows if rows is None else rows, self.env_ids)
        own_rows, picked = self.own_rows, torch.empty_like(rows)
        return in_turn(
            lambda: torch.index_select(own_rows, 0, rows, out=picked),
            self.encoder.bind_features(self.obs, features, picked, self.env_ids),
        )


# Rows for a network: flat features that are ready, or observations.
Inputs = Tensor | Unencoded


def take(inputs: Inputs, rows: Tensor | None) -> NetworkInput:
    if isinstance(inputs, Unencoded):
        return inputs.take(rows)
    return inputs if rows is None else inputs.index_select(0, rows)
