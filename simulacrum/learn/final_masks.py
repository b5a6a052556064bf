"""The legal mask of the state in which an episode was truncated, which DQN needs in order to bootstrap from it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from simulacrum.backends.torch import TorchBackend
from simulacrum.contract.snapshot import PackedRows
from simulacrum.rules.game import Game
from simulacrum.runtime.env import Env
from simulacrum.support.tensors import differing


class FinalMasks:
    """A step resets its finished rows before it returns their masks, so the move is played again on the torch rules."""

    def __init__(self, env: Env) -> None:
        self.env = env
        self._rules: TorchBackend | None = None
        self._before: PackedRows | None = None
        self._rows = torch.arange(env.num_envs, device=env.device)
        self._is_told_before_steps = False

    def before_step(self) -> None:
        self._is_told_before_steps = True
        self._remember_state()

    def after_step(self, actions: Tensor, terminated: Tensor, truncated: Tensor, info: Mapping[str, Any]) -> Tensor:
        """bool[N, actions]: what is legal in the state of `info["final_obs"]`. It waits for the device.

        A truncated row whose move cannot be played again has no legal action, so nothing is bootstrapped from it.
        """
        mask = info["legal_mask"]
        bootstraps = truncated & ~terminated
        if bootstraps.any():
            mask = torch.where(bootstraps[:, None], self._replayed_mask(actions, info), mask)
        if not self._is_told_before_steps:  # A loop that chooses its own actions never calls the agent's `act`.
            self._remember_state()
        self._is_told_before_steps = False
        return mask

    def _remember_state(self) -> None:
        self._before = self.env._backend.take_rows(self._rows) if self.env.interface.fields else None

    def _replayed_mask(self, actions: Tensor, info: Mapping[str, Any]) -> Tensor:
        env = self.env
        game = env.interface
        if self._before is None or not isinstance(game, Game):
            return torch.zeros_like(info["legal_mask"])
        with torch.inference_mode(False), torch.no_grad():
            self._rules = rules = self._rules or TorchBackend(game, env.num_envs, env.device)
            rules.write(self._before.fields() | env._backend.read(list(game.shared)))
            rules.runner.play(actions.to(game.actions.dtype))
            mask = rules.runner.legal_mask()
            assert mask is not None
            # The replay ends elsewhere after a reset in between, or if the rules have state that they do not list.
            for key, part in rules.runner.observe().items():
                final_part = info["final_obs"] if key is None else info["final_obs"][key]
                mask = mask & ~differing(part, final_part).reshape(len(mask), -1).any(1, keepdim=True)
            return mask
