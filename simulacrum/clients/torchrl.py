"""TorchRL's `EnvBase`."""

import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from simulacrum.backends.base import by_row
from simulacrum.clients.options import refuse_reset_options
from simulacrum.clients.torchrl_format import FLAGS, Entries, TensorDict, TensorDictFormat
from simulacrum.contract.outputs import Observation, Step
from simulacrum.rules.batched import BatchedEnv
from simulacrum.runtime.factory import make
from simulacrum.support.devices import resolve_device
from simulacrum.support.extras import optional

if TYPE_CHECKING:
    from torchrl.envs import EnvBase, Transform
else:
    EnvBase = optional("torchrl.envs", "torchrl").EnvBase
    Transform = optional("torchrl.envs", "torchrl").Transform


class _Latest:
    """What the latest call left. It is an object of its own because assigning to a torch module's attribute is slow."""

    def __init__(self) -> None:
        # Every row's current observation, and an info with its legal mask and player. None before the first reset.
        self.obs: Observation = None
        self.info: dict[str, Tensor] = {}
        # bool[N, 1], or None for no rows: where an episode has begun that no reset has shown yet.
        self.unshown: Tensor | None = None
        # The latest step since seeding: as the env gave it, or as it was shown if some rows sat it out.
        self.step: Step | TensorDict | None = None


class TorchRLEnv(EnvBase):
    """A TorchRL env with a batch size of `[num_envs]`, stepped by one kernel.

    Args:
        rules: A game's name, a `BatchedEnv` subclass, or "file.py:Class".
        num_envs: The number of instances.
        options: Passed to `simulacrum.make`. The env that it gives is the attribute `core`.

    The kernel starts a finished row's next episode itself, so resetting that row only shows it. Within a transform
    that takes several steps, such as `FrameSkipTransform`, a finished row waits with no reward until the last of them.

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
            self._latest.step = None

    def _reset(self, tensordict: TensorDict | None = None, **kwargs: Any) -> TensorDict:
        if not kwargs.get("set_state"):  # TorchRL may pass its default on.
            kwargs.pop("set_state", None)
        refuse_reset_options(kwargs, known=("seed",))
        requested = None if tensordict is None else tensordict.get("_reset", None)
        chosen = ~self._all_false if requested is None else requested.to(self.device).reshape(-1, 1)
        unshown = self._unshown_rows()
        to_reset = chosen & ~unshown
        if kwargs.get("seed") is not None:
            obs, info = self.core.reset(kwargs["seed"], mask=None if chosen.all() else chosen[:, 0])
        elif to_reset.any() or self._latest.obs is None:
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
        latest = self._latest.step
        if latest is not None and _may_be_repeated_step() and self._unshown_rows().any():
            playing = ~self._unshown_rows()[:, 0]
            repeated = latest if isinstance(latest, TensorDict) else self._as_next(latest, mover=None)[0]
            return self._play_some(tensordict, playing if stepped is None else playing & stepped.reshape(-1), repeated)
        if stepped is not None:
            return self._play_some(tensordict, stepped.reshape(-1), self._skip_tensordict(tensordict))
        after, _, _ = self._play(self._actions_in(tensordict))
        return after

    def _play(self, actions: Tensor) -> tuple[TensorDict, dict[str, Tensor], Tensor]:
        mover = self._latest.info.get("player") if self._format.turn_based else None
        step = self._latest.step = self.core.step(actions)
        after, extras, done = self._as_next(step, mover)
        self._remember(step.obs, step.info, unshown=done)
        return after, extras, done

    def _as_next(self, step: Step, mover: Tensor | None) -> tuple[TensorDict, dict[str, Tensor], Tensor]:
        """Returns what goes under "next", and the extras and the done flags in that."""
        format = self._format
        _, rewards, terminated, truncated, info = step
        terminated = terminated.unsqueeze(1)
        truncated = truncated.unsqueeze(1)
        done = terminated | truncated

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

    def _play_some(self, tensordict: TensorDict, stepped: Tensor, repeated: TensorDict) -> TensorDict:
        """The rows outside bool[N] `stepped` keep their state, and show `repeated` with no reward."""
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
        after = after.where(stepped, repeated.select(*keys))
        for key in (self.reward_key, ("info", "rewards")):
            if key in keys:
                after.set(key, after[key].masked_fill(by_row(held, after[key]), 0))
        self._latest.step = after.copy()  # Transforms replace its entries.
        return after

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


def _may_be_repeated_step() -> bool:
    """Whether this step may be one that a transform takes itself, with no reset after the step before.

    It is read from the call stack because TorchRL has no way to tell an env. The input looks like that of a caller
    who steps on past an episode's end, and who must get the next episode.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        name = frame.f_code.co_name
        if name in ("_step", "_inv_call") and isinstance(frame.f_locals.get("self"), Transform):
            return True
        if name.startswith("_run_worker_pipe"):  # A `ParallelEnv`'s transforms are in another process.
            return True
        frame = frame.f_back
    return False


def _unshared(value: Tensor | TensorDict) -> Tensor | TensorDict:
    """Tensors are shared between steps, but not the tensordicts that hold them."""
    return value if isinstance(value, Tensor) else value.copy()
