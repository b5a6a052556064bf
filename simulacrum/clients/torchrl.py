"""TorchRL's `EnvBase`."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from simulacrum.backends.base import by_row
from simulacrum.clients.torchrl_format import FLAGS, TensorDictFormat
from simulacrum.runtime.factory import make
from simulacrum.support.devices import resolve_device
from simulacrum.support.extras import optional

if TYPE_CHECKING:
    from torchrl.envs import EnvBase
else:
    EnvBase = optional("torchrl.envs", "torchrl").EnvBase


class _Latest:
    """What the last call left. Assigning to a module's own attributes is slow."""

    view: Any = None  # Every row's observation and situation, as the kernel now has them.
    unseen: Any = None  # bool[N, 1]: rows whose episode has begun, but has not been shown by a reset.


class TorchRLEnv(EnvBase):
    """A batch, stepped by one kernel. Keywords go to `simulacrum.make`, and `core` is what that gives.

    The kernel starts a finished row's next episode itself, so resetting that row only shows it.
    """

    def __init__(self, rules: Any, num_envs: int = 1, **options: Any) -> None:
        core = make(rules, num_envs, **options)
        super().__init__(device=core.device, batch_size=[core.num_envs])
        self.core, self._layout, self._latest = core, TensorDictFormat(core), _Latest()
        self.full_observation_spec = self._layout.observation_spec()
        self.full_action_spec = self._layout.action_spec()
        self.full_reward_spec = self._layout.reward_spec()
        self.full_done_spec = self._layout.done_spec()
        self._no_flag = torch.zeros((core.num_envs, 1), dtype=torch.bool, device=core.device)
        self._replaced = {"next", "_reset", "reward", *FLAGS, *self.full_observation_spec.keys()}
        self.is_closed = False

    def step_and_maybe_reset(self, tensordict: Any) -> tuple[Any, Any]:
        """With no reset to run, this never waits for the device. Unusual input goes the library's own way."""
        layout, given = self._layout, dict(tensordict.items())
        if "_step" in given or "next" in given or tensordict.device != layout.device:
            return super().step_and_maybe_reset(tensordict)
        after, extras = self._play(tensordict)
        tensordict._set_str("next", after, inplace=False, validated=True)

        kept = {key: _own(value) for key, value in given.items() if key not in self._replaced}
        latest = self._latest
        root = self._root(kept, {name: x.masked_fill(by_row(latest.unseen, x), 0) for name, x in extras.items()})
        if layout.grouped:
            for key, value in given["agents"].items():
                if key not in ("observation", "action_mask", "reward"):
                    root.get("agents")._set_str(key, _own(value), inplace=False, validated=True)
        latest.unseen = None
        return tensordict, root

    def to(self, device: Any) -> "TorchRLEnv":
        if resolve_device(device) != self.device:
            raise ValueError(f"this env's kernel is for {self.device}: make another with device={str(device)!r}")
        return self

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.core.close()
        self.is_closed = True

    def _set_seed(self, seed: int | None) -> None:
        """Starts episode 0 at once, as the library's `GymEnv` does. The next reset shows it."""
        if seed is not None:
            self._note(self.core.reset(seed), ~self._no_flag)

    def _reset(self, tensordict: Any = None, **kwargs: Any) -> Any:
        latest, chosen = self._latest, None if tensordict is None else tensordict.get("_reset", None)
        chosen = ~self._no_flag if chosen is None else chosen.to(self.device).reshape(-1, 1)
        unseen = self._no_flag if latest.unseen is None else latest.unseen
        due = chosen & ~unseen
        view = self.core.reset(mask=None if due.all() else due[:, 0]) if due.any() or not latest.view else latest.view
        self._note(view, unseen & ~chosen)
        rows, device = self.batch_size, self.device
        extras = self._layout.extras.items()
        return self._root({}, {k: torch.zeros((*rows, *x.shape), dtype=x.dtype, device=device) for k, x in extras})

    def _step(self, tensordict: Any) -> Any:
        stepped = tensordict.get("_step", None)
        return self._play(tensordict)[0] if stepped is None else self._play_some(tensordict, stepped.reshape(-1))

    def _play(self, tensordict: Any, actions: Tensor | None = None) -> tuple[Any, dict[str, Tensor]]:
        """What goes under "next", and the extras in it."""
        layout, before = self._layout, self._latest.view
        obs, rewards, terminated, truncated, info = self.core.step(
            self._actions(tensordict) if actions is None else actions
        )
        terminated, truncated = terminated.unsqueeze(1), truncated.unsqueeze(1)
        done = terminated | truncated
        self._note((obs, info), done)

        rest, final = {"done": done, "terminated": terminated, "truncated": truncated}, {}
        if "legal_mask" in info:  # The env keeps no final mask, so that one allows everything.
            final["legal_mask"] = info["legal_mask"] | done
        if layout.turns:
            final["player"] = info["final_player"]
        extras = {name: info.get(name, rewards) for name in layout.extras}
        if extras:
            rest["info"] = layout.tensordict(extras)
        reward = layout.reward(rewards, before[1]["player"] if layout.turns else None)
        return layout.pack(info["final_obs"], final, rest, reward), extras

    def _play_some(self, tensordict: Any, stepped: Tensor) -> Any:
        """The other rows ignore their actions, keep their state, and repeat what `tensordict` has."""
        core, held, unseen, actions = self.core, ~stepped, self._latest.unseen, self._actions(tensordict)
        harmless = core.interface.actions.to(self.device).harmless(len(held), core.situation().get("legal_mask"))
        saved = core.snapshot(held)
        after, _ = self._play(tensordict, torch.where(by_row(held, actions), harmless, actions))
        unseen = torch.where(held[:, None], self._no_flag if unseen is None else unseen, after.get("done"))
        self._note(core.restore(saved, held), unseen)
        return after.where(stepped, self._skip_tensordict(tensordict).select(*after.keys(True, True)))

    def _actions(self, tensordict: Any) -> Tensor:
        layout = self._layout
        if (actions := tensordict.get(layout.action_key, None)) is None:
            raise KeyError(f"the tensordict has no {layout.action_key!r} to play")
        return actions if layout.low is None else actions + layout.low

    def _note(self, view: tuple[Any, dict[str, Any]], unseen: Tensor) -> None:
        latest, layout = self._latest, self._layout
        latest.view, latest.unseen = view, unseen
        if "legal_mask" in view[1] and layout.mask_shape:  # So that `rand_action` is legal.
            self.full_action_spec[layout.action_key].update_mask(view[1]["legal_mask"].view(layout.mask_shape))

    def _root(self, rest: dict[str, Any], extras: dict[str, Tensor]) -> Any:
        no_flag = self._no_flag
        rest["done"], rest["terminated"], rest["truncated"] = no_flag.clone(), no_flag.clone(), no_flag.clone()
        if extras:
            rest["info"] = self._layout.tensordict(extras)
        obs, situation = self._latest.view
        return self._layout.pack(obs, situation, rest)


def _own(value: Any) -> Any:
    """Tensors are shared between steps, but not the tensordicts that hold them."""
    return value if isinstance(value, Tensor) else value.copy()
