"""One env of a mixed batch, and the copies between its own tensors and its rows of the batch's tokens."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from simulacrum.backends.base import Backend
from simulacrum.contract.outputs import Observation, as_step
from simulacrum.kernels.library import tokens
from simulacrum.runtime.mixed.adapters import Adapter

_RESULT_DTYPES = (torch.float32, torch.bool, torch.bool)  # Of the batch's reward and flags.


class Member:
    """With no rows its backend lies idle. Where the adapter is the stock one, kernels do its work."""

    def __init__(self, backend: Backend, adapter: Adapter, rows: Tensor) -> None:
        self.adapter = adapter
        self.rows = rows
        self.n = len(rows)
        self.device = rows.device
        self.backend = backend if self.n in (0, backend.n) else backend.resized(self.n)
        self.game = self.backend.game
        self.guide = self.backend.guide()

        self.outputs = self.backend.empty_outputs()
        self.view = self.outputs[self.game.positions.view]
        self.mask = self.game.mask_in(self.outputs)
        self.actions = rows.new_empty((self.n, *self.game.actions.shape), dtype=self.game.actions.dtype)

        step = as_step(self.game, self.outputs)
        self._decode_actions = self._action_decoder() if self._is_stock("action") else None
        self._write_obs = self._writer(step.obs, results=[])
        self._write_results = self._writer(step.info["final_obs"], [step.reward, step.terminated, step.truncated])

    def take_actions(self, action_tokens: Tensor) -> None:
        """From the whole batch's tokens."""
        if self._decode_actions:
            self._decode_actions(self.n, action_tokens)
        else:
            own = self.adapter.action(action_tokens.index_select(0, self.rows))
            self.actions = self.game.actions.conform(own, self.n, self.device)

    def step(self, final_obs: Tensor, reward: Tensor, terminated: Tensor, truncated: Tensor) -> None:
        """Writes its rows of the whole batch's results."""
        self.backend.step(self.actions, self.outputs)
        self._write_results(self.n, final_obs, reward, terminated, truncated)

    def write_view(self, obs: Tensor, mask: Tensor) -> None:
        """Writes its rows of the whole batch's observation tokens and legal mask."""
        self._write_obs(self.n, obs)
        if self.mask is not None:
            mask.index_copy_(0, self.rows, self.adapter.token_mask(self.mask, self.n, self.device))

    def write_uniform_actions(self, seeds: Tensor, action_tokens: Tensor) -> None:
        """Into its rows of the whole batch's tokens, which must be zero."""
        own = self.guide.uniform(seeds.index_select(0, self.rows), self.mask)
        if self._is_stock("action_token"):
            self.adapter._write_tokens(own.view(self.n, -1), self.rows, action_tokens)
        else:
            action_tokens[self.rows] = self.adapter.action_token(own)

    def _is_stock(self, *methods: str) -> bool:
        """Whether the adapter overrides none of these."""
        return all(getattr(type(self.adapter), name) is getattr(Adapter, name) for name in methods)

    def _example_batch(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """It has the dtype and strides of any batch of such rows, which is all that building a kernel needs."""
        return self.rows.new_empty((1, *shape), dtype=dtype)

    def _action_decoder(self) -> Callable[..., object]:
        entries = self.game.actions.low.numel()
        return tokens.from_tokens.partial(
            ["tokens"],
            actions=self.actions.view(self.n, entries),
            rows=self.rows,
            table=self.adapter.choices(self.device),
            tokens=self._example_batch(self.adapter.sizes.action),
            width=self.adapter.width,
            entries=entries,
        )

    def _writer(self, obs: Observation, results: Sequence[Tensor]) -> Callable[..., object]:
        """Gives a call that takes the row count, the batch's observation tokens, and its tensor for each result."""
        adapter, rows = self.adapter, self.rows  # Not through self, since a cycle would keep the member's memory.
        size = adapter.sizes.observation
        zeros = self._example_batch(size)[0].zero_()
        example_tokens = self._example_batch(size)
        example_results = [self._example_batch(dtype=dtype) for dtype in _RESULT_DTYPES[: len(results)]]

        def writer_of(features: Tensor) -> Callable[..., object]:
            if features.shape[:-1] != rows.shape or features.shape[1] > size or features.device != rows.device:
                raise ValueError(
                    f"{adapter.name}'s adapter gave {list(features.shape)} on {features.device} for {len(rows)} rows"
                )
            return tokens.write_rows.partial(
                ["tokens", "batch_results"],
                rows=rows,
                features=features,
                zeros=zeros,
                results=results,
                tokens=example_tokens,
                batch_results=example_results,
                width=features.shape[1],
                size=size,
            )

        if self.n and self._is_stock("observation_token", "checked_features", "features") and isinstance(obs, Tensor):
            features = adapter.checked_features(obs)
            if features.data_ptr() == obs.data_ptr():  # A view, so it follows the observation.
                return writer_of(features)
        encode = adapter.checked_features if self._is_stock("observation_token") else adapter.observation_token
        return lambda n, *out: writer_of(encode(obs))(n, *out)
