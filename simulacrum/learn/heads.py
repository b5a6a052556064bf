"""Makes an actor-critic of a network that gives features, such as a user's own, by adding the output layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from simulacrum.learn.inputs import NetworkInput, Shaped

State = tuple[Tensor, ...]  # A recurrent network's, each [B, ...].


class WithHeads(nn.Module):
    """Its output is the action head and then the values. Where rows have an identity, each has an output layer.

    Args:
        body: From an observation to features [B, F]. With `initial_state`, from an observation and a state to both.
        example: An input, to find F with.
        widths, gains: Of each group of outputs.
    """

    def __init__(
        self,
        body: nn.Module,
        example: NetworkInput,
        widths: Sequence[int],
        gains: Sequence[float],
        identities: int,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self.body = body
        self.is_recurrent = hasattr(body, "initial_state")
        self.width = sum(widths)
        # Dropout and the like are on only in updates, and never in a part that the user has put in eval mode.
        training = {name: module for name, module in self.named_modules() if module.training}
        body.train()  # The network's own `train` may keep some parts in eval mode.
        self.trains = [name for name, module in training.items() if module.training]
        body.eval()
        with torch.no_grad():
            features = self._checked_features(example)
        self.heads = nn.Linear(features.shape[1], max(1, identities) * self.width, device="meta").to_empty(device="cpu")
        for weights in self.heads.weight.detach().split(self.width):
            for weight, gain in zip(weights.split(list(widths)), gains, strict=True):
                nn.init.orthogonal_(weight, gain, generator)
        nn.init.zeros_(self.heads.bias)

    def initial_state(self, batch: int) -> State:
        device = next(self.parameters(), torch.empty(0, device="cpu")).device
        with device:  # So that a plain `torch.zeros` is made there, which a CUDA graph can hold.
            state = self.body.initial_state(batch)  # type: ignore[operator]
        self._state_is_one_tensor = isinstance(state, Tensor)
        return tuple(part.to(device) for part in self._as_tuple(state, batch, "initial_state"))

    def forward(self, inputs: NetworkInput) -> Tensor:
        return self.outputs(self.body(_observation(inputs)), inputs)

    def step(self, inputs: NetworkInput, state: State) -> tuple[Tensor, State]:
        """One step of a recurrent network. It gives features, so that `outputs` can take many steps' at once."""
        features, new_state = self.body(_observation(inputs), state[0] if self._state_is_one_tensor else state)
        return features, (new_state,) if self._state_is_one_tensor else tuple(new_state)

    def set_updating(self, updating: bool) -> None:
        for name in self.trains:
            self.get_submodule(name).training = updating

    def outputs(self, features: Tensor, inputs: NetworkInput) -> Tensor:
        outputs = self.heads(features.float())
        if not isinstance(inputs, Shaped) or inputs.identity is None:
            return outputs
        columns = inputs.identity[:, None] * self.width + torch.arange(self.width, device=outputs.device)
        return outputs.gather(1, columns)

    def _checked_features(self, example: NetworkInput) -> Tensor:
        obs = _observation(example)
        batch = len(obs if isinstance(obs, Tensor) else next(iter(obs.values())))
        name = type(self.body).__name__
        if self.is_recurrent:
            state = self.initial_state(batch)
            result = self.body(obs, state[0] if self._state_is_one_tensor else state)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError(f"{name} has initial_state, so its forward(obs, state) must return (features, state)")
            features, new_state = result
            # The state is kept in tensors like the first, so another dtype would be rounded at every step.
            first = _described(state, self._state_is_one_tensor)
            after = _described(self._as_tuple(new_state, batch, "forward"), isinstance(new_state, Tensor))
            if after != first:
                raise TypeError(f"{name}.forward must return a state like initial_state's, {first}; got {after}")
        else:
            features = self.body(obs)
        if not isinstance(features, Tensor) or features.dim() != 2 or len(features) != batch:
            got = list(features.shape) if isinstance(features, Tensor) else f"a {type(features).__name__}"
            raise TypeError(
                f"{name} must give features [B, F], to which the action and value heads are added; "
                f"for B = {batch} it gave {got}"
            )
        return features

    def _as_tuple(self, state: object, batch: int, method: str) -> State:
        parts = tuple(state) if isinstance(state, tuple | list) else (state,)
        if not all(isinstance(part, Tensor) and part.shape[:1] == (batch,) for part in parts):
            got = [list(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
            raise TypeError(
                f"{type(self.body).__name__}.{method} must give a state that is a tensor [B, ...] or a tuple of them, "
                f"with the batch first; for B = {batch} it gave {got}"
            )
        return parts


def _described(state: State, is_one_tensor: bool) -> str:
    parts = ", ".join(f"{str(part.dtype).removeprefix('torch.')}{list(part.shape)}" for part in state)
    return parts if is_one_tensor else f"({parts})"


def _observation(inputs: NetworkInput) -> Tensor | dict[str, Tensor]:
    return inputs.obs if isinstance(inputs, Shaped) else inputs
