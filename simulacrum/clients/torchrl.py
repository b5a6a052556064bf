"""TorchRL's `EnvBase`."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from simulacrum.backends.base import by_row
from simulacrum.clients.torchrl_format import FLAGS, Entries, TensorDict, TensorDictFormat
from simulacrum.contract.outputs import Observation
from simulacrum.rules.batched import BatchedEnv
from simulacrum.runtime.factory import make
from simulacrum.support.devices import resolve_device
from simulacrum.support.extras import optional

if TYPE_CHECKING:
    from torchrl.envs import EnvBase
else:
    EnvBase = optional("torchrl.envs", "torchrl").EnvBase


class _Latest:
    """What the latest call left. It is an object of its own because assigning to a torch module's attribute is slow."""

    def __init__(self) -> None:
        # Every row's current observation, and an info with its legal mask and player. None before the first reset.
        self.obs: Observation = None
        self.info: dict[str, Tensor] = {}
        # bool[N, 1], or None for no rows: where an episode has begun that no reset has shown yet.
        self.unshown: Tensor | None = None


class TorchRLEnv(EnvBase):
    """A TorchRL env with a batch size of `[num_envs]`, stepped by one kernel.

    Args:
        rules: A game's name, a `BatchedEnv` subclass, or "file.py:Class".
        num_envs: The number of instances.
        options: Passed to `simulacrum.make`. The env that it gives is the attribute `core`.

    The kernel starts a finished row's next episode itself, so resetting that row only shows it.

    >>> env = TorchRLEnv("cartpole", 8)
    >>> env.rollout(3)["next", "observation"].shape
    torch.Size([8, 3, 4])
    """

    def __init__(self, rules: str | type[BatchedEnv], num_envs: int = 1, **options: Any) -> None:
        core = make(rules, num_envs, **options)
        super().__init__(device=core.device, batch_size=[core.num_envs])
        self.core = core
        self._format = TensorDictFormat(core)
        self._latest = _Latest()
        self.full_observation_spec = self._format.observation_spec()
        self.full_action_spec = self._format.action_spec()
        self.full_reward_spec = self._format.reward_spec()
        self.full_done_spec = self._format.done_spec()
        self._all_false = torch.zeros((core.num_envs, 1), dtype=torch.bool, device=core.device)
        # The caller's other keys are carried from one step's input to the next.
        self._keys_not_carried = {"next", "_reset", "reward", *FLAGS, *self.full_observation_spec.keys()}
        self.is_closed = False

    def step_and_maybe_reset(self, tensordict: TensorDict) -> tuple[TensorDict, TensorDict]:
        """There is no reset to run, so this never waits for the device. Unusual input goes to TorchRL's own method."""
        given = dict(tensordict.items())
        if "_step" in given or "next" in given or tensordict.device != self._format.device:
            return super().step_and_maybe_reset(tensordict)
        after, extras, done = self._play(self._actions_in(tensordict))
        tensordict._set_str("next", after, inplace=False, validated=True)

        carried = {key: _unshared(value) for key, value in given.items() if key not in self._keys_not_carried}
        extras = {name: extra.masked_fill(by_row(done, extra), 0) for name, extra in extras.items()}
        root = self._root(carried, extras)
        if self._format.grouped:
            for key, value in given["agents"].items():
                if key not in ("observation", "action_mask", "reward"):
                    root.get("agents")._set_str(key, _unshared(value), inplace=False, validated=True)
        self._latest.unshown = None
        return tensordict, root

    def to(self, device: str | torch.device) -> "TorchRLEnv":
        if resolve_device(device) != self.device:
            raise ValueError(f"this env's kernel is for {self.device}: make another with device={str(device)!r}")
        return self

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.core.close()
        self.is_closed = True

    def _set_seed(self, seed: int | None) -> None:
        """Starts episode 0 at once, as TorchRL's `GymEnv` does. The next reset shows it."""
        if seed is not None:
            obs, info = self.core.reset(seed)
            self._remember(obs, info, unshown=~self._all_false)

    def _reset(self, tensordict: TensorDict | None = None, **kwargs: Any) -> TensorDict:
        requested = None if tensordict is None else tensordict.get("_reset", None)
        chosen = ~self._all_false if requested is None else requested.to(self.device).reshape(-1, 1)
        unshown = self._unshown_rows()
        to_reset = chosen & ~unshown
        if to_reset.any() or self._latest.obs is None:
            obs, info = self.core.reset(mask=None if to_reset.all() else to_reset[:, 0])
        else:
            obs, info = self._latest.obs, self._latest.info
        self._remember(obs, info, unshown=unshown & ~chosen)
        extras = {
            name: torch.zeros((*self.batch_size, *spec.shape), dtype=spec.dtype, device=self.device)
            for name, spec in self._format.extras.items()
        }
        return self._root({}, extras)

    def _step(self, tensordict: TensorDict) -> TensorDict:
        stepped = tensordict.get("_step", None)
        if stepped is not None:
            return self._play_some(tensordict, stepped.reshape(-1))
        after, _, _ = self._play(self._actions_in(tensordict))
        return after

    def _play(self, actions: Tensor) -> tuple[TensorDict, dict[str, Tensor], Tensor]:
        """Returns what goes under "next", and the extras and the done flags in that."""
        format = self._format
        mover = self._latest.info.get("player") if format.turn_based else None
        obs, rewards, terminated, truncated, info = self.core.step(actions)
        terminated = terminated.unsqueeze(1)
        truncated = truncated.unsqueeze(1)
        done = terminated | truncated
        self._remember(obs, info, unshown=done)

        final_situation = {}
        if "legal_mask" in info:  # The env keeps no final mask, so that one allows everything.
            final_situation["legal_mask"] = info["legal_mask"] | done
        if format.turn_based:
            final_situation["player"] = info["final_player"]
        entries: Entries = {"done": done, "terminated": terminated, "truncated": truncated}
        extras = {name: info.get(name, rewards) for name in format.extras}  # Only "rewards" is not in `info`.
        if extras:
            entries["info"] = format.tensordict(extras)
        return format.pack(info["final_obs"], final_situation, entries, format.reward(rewards, mover)), extras, done

    def _play_some(self, tensordict: TensorDict, stepped: Tensor) -> TensorDict:
        """The rows outside bool[N] `stepped` ignore their actions, keep their state, and repeat `tensordict`."""
        core = self.core
        held = ~stepped
        unshown_before = self._unshown_rows()
        actions = self._actions_in(tensordict)
        valid_actions = core.interface.actions.to(self.device).valid_actions(
            len(held), core.situation().get("legal_mask")
        )
        saved = core.snapshot(held)
        after, _, done = self._play(torch.where(by_row(held, actions), valid_actions, actions))
        obs, info = core.restore(saved, held)
        self._remember(obs, info, unshown=torch.where(held[:, None], unshown_before, done))
        keys = after.keys(include_nested=True, leaves_only=True)
        return after.where(stepped, self._skip_tensordict(tensordict).select(*keys))

    def _actions_in(self, tensordict: TensorDict) -> Tensor:
        format = self._format
        actions = tensordict.get(format.action_key, None)
        if actions is None:
            raise KeyError(f"the tensordict has no {format.action_key!r} to play")
        return actions if format.action_offset is None else actions + format.action_offset

    def _unshown_rows(self) -> Tensor:
        return self._all_false if self._latest.unshown is None else self._latest.unshown

    def _remember(self, obs: Observation, info: dict[str, Tensor], unshown: Tensor) -> None:
        latest = self._latest
        latest.obs = obs
        latest.info = info
        latest.unshown = unshown
        if "legal_mask" in info and self._format.mask_shape:  # So that `rand_action` is legal.
            mask = info["legal_mask"].view(self._format.mask_shape)
            self.full_action_spec[self._format.action_key].update_mask(mask)

    def _root(self, entries: Entries, extras: dict[str, Tensor]) -> TensorDict:
        """The input of the next step: the current observation, cleared flags, and these."""
        for name in FLAGS:
            entries[name] = self._all_false.clone()
        if extras:
            entries["info"] = self._format.tensordict(extras)
        return self._format.pack(self._latest.obs, self._latest.info, entries)


def _unshared(value: Tensor | TensorDict) -> Tensor | TensorDict:
    """Tensors are shared between steps, but not the tensordicts that hold them."""
    return value if isinstance(value, Tensor) else value.copy()
