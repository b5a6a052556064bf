"""One env of a mixed batch, between its own tensors and its rows of the batch's tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from simulacrum.backends.base import Backend
from simulacrum.contract.outputs import as_step
from simulacrum.kernels.library import tokens
from simulacrum.runtime.mixed.adapters import Adapter


class Member:
    """With no rows its backend lies idle. A stock adapter's work is done by kernels that are set up once."""

    def __init__(self, backend: Backend, adapter: Adapter, rows: Tensor) -> None:
        self.adapter, self.rows, self.n, self.device = adapter, rows, len(rows), rows.device
        self.backend = backend = backend if self.n in (0, backend.n) else backend.resized(self.n)
        self.game, self.guide, self.outputs = backend.game, backend.guide(), backend.empty_outputs()
        self.view, self.mask = self.outputs[: len(self.game.view)], self.game.mask_in(self.outputs)
        step, spec = as_step(self.game, self.outputs), self.game.actions
        self.actions = rows.new_empty((self.n, *spec.shape), dtype=spec.dtype)
        self._decode = self._decoder() if self._stock("action") else None
        self._show = self._placer(step.obs)
        self._report = self._placer(step.info["final_obs"], step.reward, step.terminated, step.truncated)

    def take_actions(self, given: Tensor) -> None:
        if self._decode:
            self._decode(self.n, given)
        else:
            own = self.adapter.action(given.index_select(0, self.rows))
            self.actions = self.game.actions.conform(own, self.n, self.device)

    def step(self, final_obs: Tensor, reward: Tensor, terminated: Tensor, truncated: Tensor) -> None:
        self.backend.step(self.actions, self.outputs)
        self._report(self.n, final_obs, reward, terminated, truncated)

    def show(self, obs: Tensor, mask: Tensor) -> None:
        self._show(self.n, obs)
        if self.mask is not None:
            mask.index_copy_(0, self.rows, self.adapter.token_mask(self.mask, self.n, self.device))

    def draw(self, seeds: Tensor, out: Tensor) -> None:
        """Uniform actions, into its rows of zeroed tokens."""
        own = self.guide.uniform(seeds.index_select(0, self.rows), self.mask)
        if self._stock("action_token"):
            self.adapter._write_tokens(own.view(self.n, -1), self.rows, out)
        else:
            out[self.rows] = self.adapter.action_token(own)

    def _stock(self, *methods: str) -> bool:
        return all(getattr(type(self.adapter), name) is getattr(Adapter, name) for name in methods)

    def _model(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """It has the strides of any whole batch of such rows."""
        return self.rows.new_empty((1, *shape), dtype=dtype)

    def _decoder(self) -> Callable[..., Any]:
        adapter, entries = self.adapter, self.game.actions.low.numel()
        table = adapter.choices(self.device)
        fixed = self.actions.view(self.n, entries), self.rows, table
        kernel = tokens.from_tokens.prepare(
            *fixed, self._model(adapter.sizes.action), width=adapter.width, entries=entries
        )
        return kernel.given(*(x for x in fixed if x is not None))

    def _placer(self, obs: Any, *values: Tensor) -> Callable[..., Any]:
        """Gives a call that takes the row count, the batch's tokens, and its tensor for each of `values`."""
        adapter, size = self.adapter, self.adapter.sizes.observation
        zeros, stock = self._model(size)[0].zero_(), self._stock("observation_token")
        targets = [self._model(dtype=dtype) for dtype in (torch.float32, torch.bool, torch.bool)[: len(values)]]
        rows, model = self.rows, self._model(size)

        def prepared(features: Tensor) -> Callable[..., Any]:
            if features.shape[:-1] != rows.shape or features.shape[1] > size or features.device != rows.device:
                raise ValueError(
                    f"{adapter.name}'s adapter gave {list(features.shape)} on {features.device} for {len(rows)} rows"
                )
            fixed = rows, features, zeros, *values
            return tokens.place.prepare(*fixed, model, *targets, width=features.shape[1], size=size).given(*fixed)

        if self.n and self._stock("observation_token", "checked_features", "features") and isinstance(obs, Tensor):
            features = adapter.checked_features(obs)
            if features.data_ptr() == obs.data_ptr():  # A view, so it follows the observation.
                return prepared(features)
        encode = adapter.checked_features if stock else adapter.observation_token
        return lambda n, *out: prepared(encode(obs))(n, *out)
