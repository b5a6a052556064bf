"""The replay buffer that users hold."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from simulacrum import rng
from simulacrum.contract.interface import TensorSpec
from simulacrum.contract.snapshot import RowSelection, row_numbers
from simulacrum.kernels.library import replay
from simulacrum.math.primitives import signed
from simulacrum.replay.fields import REQUIRED_FIELDS, Field, check_first_batch, check_later_batch, flattened
from simulacrum.replay.frames import FrameStore
from simulacrum.replay.host import setter
from simulacrum.replay.priorities import Priorities
from simulacrum.replay.samples import INDICES, WEIGHTS, SampleReader, Transitions
from simulacrum.replay.table import TransitionTable
from simulacrum.support import archive, cuda_graphs
from simulacrum.support.arguments import flag, real_number, whole_number
from simulacrum.support.devices import check_room, resolve_device
from simulacrum.support.dynamo import uncompiled
from simulacrum.support.tensors import as_tensor, map_tensors

FORMAT = archive.Format("replay buffer", 1)
# Where a batch's list of tensors has them, unless they are dicts.
_OBS = REQUIRED_FIELDS.index("obs")
_NEXT_OBS = REQUIRED_FIELDS.index("next_obs")


class _Settings(NamedTuple):
    """The checked arguments of a `ReplayBuffer`, which its files store under these names."""

    capacity: int
    seed: int
    n_step: int
    gamma: float
    frame_stack: bool
    prioritized: bool
    alpha: float
    beta: float
    beta_updates: int
    normalize: str


class ReplayBuffer:
    """A ring of transitions on one device. The first `add` decides the fields' shapes and dtypes.

    Args:
        capacity: How many transitions it holds. New ones replace the oldest.
        device: Where transitions are stored and samples are returned.
        seed: Seeds the draws, which leave torch's generator alone.
        n_step: Above 1, a sample's reward is the discounted sum of up to this many, within one episode.
        gamma: The discount factor.
        frame_stack: Store each image of [N, frames, ...] observations once.
        prioritized: Draw in proportion to (|error| + 1e-8) ** `alpha` (Schaul et al. 2016).
        alpha: The priority exponent.
        beta: The importance weights' exponent, which is annealed from this value to 1.
        beta_updates: How many calls of `update_priorities` that annealing takes.
        normalize: Divide the weights by the largest in the "buffer", or in the sampled "batch".

    >>> buffer = simulacrum.ReplayBuffer(1000)
    >>> obs, action, reward, done = torch.zeros(8, 4), torch.zeros(8).long(), torch.ones(8), torch.zeros(8).bool()
    >>> buffer.add(obs, action, reward, next_obs=obs + 1, terminated=done, truncated=done)
    >>> len(buffer), buffer.sample(32).next_obs.shape
    (8, torch.Size([32, 4]))
    """

    # The first `add` makes these.
    _table: TransitionTable
    _reader: SampleReader

    def __init__(
        self,
        capacity: int,
        device: str | torch.device = "cpu",
        *,
        seed: int = 0,
        n_step: int = 1,
        gamma: float = 0.99,
        frame_stack: bool = False,
        prioritized: bool = False,
        alpha: float = 0.6,
        beta: float = 0.4,
        beta_updates: int = 500_000,
        normalize: str = "buffer",
    ) -> None:
        if normalize not in ("buffer", "batch"):
            raise ValueError(f"normalize must be 'buffer' or 'batch', got {normalize!r}")
        self._settings = _Settings(
            capacity=whole_number(capacity, "capacity", 1, 2**200),
            seed=whole_number(seed, "seed", -(2**63), 2**64 - 1),
            n_step=whole_number(n_step, "n_step", 1, 1024),
            gamma=real_number(gamma, "gamma", low=0, high=1),
            frame_stack=flag(frame_stack, "frame_stack"),
            prioritized=flag(prioritized, "prioritized"),
            alpha=real_number(alpha, "alpha", low=0, high=4),
            beta=real_number(beta, "beta", low=0, high=1),
            beta_updates=whole_number(beta_updates, "beta_updates", 1),
            normalize=normalize,
        )
        self._capacity = self._settings.capacity
        self._device = resolve_device(device)
        self._on_gpu = self._device.type == "cuda"
        self._uses_streams = n_step > 1 or frame_stack

        # The fields' sizes are not known yet, but a capacity that cannot fit at all is refused at once.
        min_slot_bytes = 6 + (8 if n_step > 1 else 0) + (12 if prioritized else 0)
        check_room(self._capacity * min_slot_bytes, self._device, f"a capacity of {capacity:,}")
        with torch.inference_mode(False):
            self._counters = torch.tensor([0, 0, 0, signed(rng.episode_key(seed, -1))], device=self._device)
            self._priorities = Priorities(self._capacity, alpha, self._counters) if prioritized else None
        self._set_counter = setter(self._counters)
        self._added = self._draws = self._updates = 0
        self._specs: dict[str, TensorSpec] = {}
        self._frames: FrameStore | None = None
        # A batch whose tensors have the same signature as the latest checked one needs no checks.
        self._checked_signature: list[tuple[torch.Size, torch.dtype, bool, bool | torch.device]] = []
        self._checked_rows = 0

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def beta(self) -> float:
        """The importance weights' exponent, as far as it has been annealed."""
        start = self._settings.beta
        return start + (1 - start) * min(1, self._updates / self._settings.beta_updates)

    @property
    def nbytes(self) -> int:
        """The memory that it takes when full."""
        tensors = []
        if self._specs:
            tensors += [self._table.records, self._table.following]
        if self._priorities:
            tensors += [self._priorities.masses, *self._priorities.levels]
        if self._frames:
            tensors += [self._frames.pool, self._frames.floors]
        return sum(tensor.nbytes for tensor in tensors)

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    @uncompiled
    def add(
        self,
        obs: Field,
        action: Field,
        reward: Field,
        next_obs: Field,
        terminated: Field,
        truncated: Field,
        *,
        streams: RowSelection = None,
        **more: Field,
    ) -> None:
        """Store a batch of N transitions over the oldest. A batch that is refused changes nothing.

        Each field is an [N, ...] tensor or array of any dtype. All but the reward and the flags may be dicts of those.
        At an episode's end, `next_obs` must be `info["final_obs"]`.

        Args:
            streams: N distinct numbers below the capacity. A row continues the latest transition with the same number.
                By default, row i continues row i of the batch before.
            more: Further fields to store. Over n steps, those named `next_...` come from the last step.
        """
        if self._on_gpu:
            self._refuse_capture("add")
        # In the order of `REQUIRED_FIELDS`. Whether they are tensors is found out by trying, which is quickest.
        given: list[Any] = [reward, terminated, truncated, obs, next_obs, action]
        try:
            signature = [(x.shape, x.dtype, x.is_contiguous(), x.is_cpu or x.device) for x in given]
        except AttributeError:
            signature = None
        if signature == self._checked_signature and not more and streams is None:
            n = self._checked_rows
            stream_numbers = None
        else:
            with torch.inference_mode(False):
                given, stream_numbers = self._checked(dict(zip(REQUIRED_FIELDS, given, strict=True)) | more, streams)
            n = len(given[0])
        if not n:
            return
        if n > self._capacity:
            self._added += n - self._capacity
            n = self._capacity
            given = [x[-n:] for x in given]

        self._set_counter(replay.BEGIN, self._added)
        self._set_counter(replay.END, self._added + n)
        if self._frames:
            try:
                given[_OBS], given[_NEXT_OBS] = self._frames.add(given[_OBS], given[_NEXT_OBS], stream_numbers)
            except MemoryError:
                self._set_counter(replay.END, self._added)
                raise
        if stream_numbers is not None and self._settings.n_step > 1:
            self._table.add_to_streams(n, given, stream_numbers)
        else:
            self._table.add(n, *given)
        self._added += n
        if self._priorities:
            self._priorities.add(n)

    def add_step(
        self, obs: Field, action: Tensor, step: tuple[object, Tensor, Tensor, Tensor, Mapping[str, Any]], **more: Field
    ) -> None:
        """`add` for the `step` that `env.step(action)` returned, where `obs` is the observation before it.

        It takes `next_obs` from `info["final_obs"]`, stores a mixed batch's `env_id`, and drops idle steps.
        """
        _, reward, terminated, truncated, info = step
        fields = {"obs": obs, "action": action, "reward": reward, "next_obs": info["final_obs"], **more}
        fields |= {"terminated": terminated, "truncated": truncated}
        if "final_env_id" in info:
            fields["env_id"] = info["final_env_id"]
        if "valid" in info:  # This waits for the device, but it comes from an outside engine, which runs on the host.
            rows = info["valid"].nonzero()[:, 0]
            fields = map_tensors(fields, lambda x: x[rows]) | {"streams": rows}
        self.add(**fields)

    @uncompiled
    def sample(self, n: int) -> Transitions:
        """Draw `n` transitions with replacement. Nothing returned is overwritten while you hold it."""
        if type(n) is not int or n < 1:
            n = whole_number(n, "the number of samples", 1)
        if not self._added:
            raise ValueError("the replay buffer is empty: add transitions before sampling")
        if self._on_gpu:
            self._refuse_capture("sample")
        tensors = self._reader.allocate(n)
        self._set_counter(replay.DRAWS, self._draws)
        self._draws += n
        if not self._priorities:
            return self._reader.read(n, tensors, draw=True)
        weights = tensors[WEIGHTS]
        self._priorities.draw(n, self.beta, tensors[INDICES], weights)
        if self._settings.normalize == "batch":
            weights /= weights.max()
        return self._reader.read(n, tensors, draw=False)

    def __getitem__(self, indices: RowSelection) -> Transitions:
        """The transitions in these slots, with weights of 1. The kth one ever added is in slot k mod capacity."""
        if not self._added:
            raise IndexError("the replay buffer is empty")
        slots = row_numbers(indices, len(self), self._device)
        tensors = self._reader.allocate(len(slots))
        tensors[INDICES].copy_(slots)
        tensors[WEIGHTS].fill_(1)
        return self._reader.read(len(slots), tensors, draw=False)

    @uncompiled
    def update_priorities(self, indices: Tensor, errors: Tensor, *, check: bool = True) -> None:
        """Set priorities from a sample's int64[n] `indices` and its [n] TD `errors`, of either sign.

        Checking their values waits for a GPU, which `check=False` avoids.
        """
        if not self._priorities:
            raise ValueError("this buffer draws uniformly: make it with prioritized=True")
        if self._on_gpu:
            self._refuse_capture("update_priorities")
        errors = as_tensor(errors).detach().to(self._device)
        slots = row_numbers(indices, len(self), self._device) if check else indices
        if errors.shape != slots.shape:
            n = len(slots)
            raise ValueError(f"there are {n} indices, so errors must be [{n}], got {list(errors.shape)}")
        if check and len(errors):
            largest = float(errors.double().abs().max())
            if not largest < 1e60:  # Written this way to catch NaN too.
                raise ValueError(f"errors must be finite and below 1e60, and one is {largest}. No priority was changed")
        with torch.inference_mode(False):
            self._priorities.update(slots, errors)
        self._updates += 1

    def save(self, path: str | Path) -> None:
        """Write one safetensors file, atomically."""
        archive.write(Path(path).expanduser(), FORMAT, *self.state())

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device = "cpu") -> "ReplayBuffer":
        """Read a saved buffer onto `device`. It goes on to draw what the saved one would have."""
        header, tensors = archive.read(Path(path).expanduser(), FORMAT)
        return cls.from_state(header, tensors, device)

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """What `from_state` takes: a header of JSON data, and the buffer's own tensors, which are not copied."""
        fields = [(name, [spec.shape, str(spec.dtype).removeprefix("torch.")]) for name, spec in self._specs.items()]
        header = {
            "settings": self._settings._asdict(),
            "fields": fields,
            "counts": [self._added, self._draws, self._updates],
        }
        tensors = {}
        if self._specs:
            tensors["records"] = self._table.records[: len(self)]
            tensors["following"] = self._table.following[: len(self)]
            tensors["latest"] = self._table.latest
        if self._frames:
            tensors |= {f"frames.{name}": tensor for name, tensor in self._frames.state().items()}
        if self._priorities:
            tensors["masses"] = self._priorities.masses[: len(self)]
        return header, tensors

    @classmethod
    def from_state(
        cls, header: Mapping[str, Any], tensors: Mapping[str, Tensor], device: str | torch.device = "cpu"
    ) -> "ReplayBuffer":
        buffer = cls(**header["settings"], device=device)
        specs = {name: TensorSpec(tuple(shape), getattr(torch, dtype)) for name, (shape, dtype) in header["fields"]}
        with torch.inference_mode(False):
            if specs:
                buffer._allocate(specs)
                buffer._grow_streams(len(tensors["latest"]))
            if buffer._frames:
                names = [name for name in tensors if name.startswith("frames.")]
                buffer._frames.load({name.removeprefix("frames."): tensors[name] for name in names})
            buffer._added, buffer._draws, buffer._updates = header["counts"]
            buffer._set_counter(replay.END, buffer._added)
            _, targets = buffer.state()
            for name, target in targets.items():
                target.copy_(tensors[name])
            if buffer._priorities:
                buffer._priorities.rebuild()
        return buffer

    def __reduce__(self) -> tuple[Callable[..., "ReplayBuffer"], tuple[object, ...]]:
        return type(self).from_state, (*self.state(), self._device)

    def __repr__(self) -> str:
        return f"<ReplayBuffer: {len(self):,} of {self._capacity:,} on {self._device}>"

    def _refuse_capture(self, call: str) -> None:
        if cuda_graphs.is_capturing(self._device):
            raise RuntimeError(
                f"ReplayBuffer.{call} cannot be captured in a CUDA graph: the buffer counts on the host, so every "
                "replay would repeat this very call. Call it between replays"
            )

    def _checked(self, fields: Mapping[str, Field], streams: RowSelection) -> tuple[list[Tensor], Tensor | None]:
        """A batch's tensors in the stored order, and any stream numbers. Once all checks pass, it makes room."""
        flat = flattened(fields, self._device)
        specs = {name: TensorSpec.of_rows(tensor) for name, tensor in flat.items()}
        n = len(flat.get("reward", ()))
        if self._specs:
            check_later_batch(specs, self._specs)
        if self._uses_streams and n > self._capacity:
            raise ValueError(
                f"with n_step or frame_stack, a batch of {n:,} must fit the capacity of {self._capacity:,}"
            )
        stream_numbers = None
        stream_count = n
        if streams is not None and self._uses_streams:
            on_host = row_numbers(streams, self._capacity, torch.device("cpu"), distinct=True)
            if len(on_host) != n:
                raise ValueError(f"streams must have a number for each of the {n} rows, got {len(on_host)}")
            stream_numbers = on_host.to(self._device).contiguous()
            stream_count = int(on_host.max()) + 1 if n else 0

        if not self._specs:
            check_first_batch(specs, self._settings.n_step)
            self._allocate(specs)
        if self._uses_streams and stream_count > self._table.latest.shape[0]:
            self._grow_streams(stream_count)
        tensors = [flat[name] for name in self._specs]
        if tuple(self._specs) == REQUIRED_FIELDS and stream_numbers is None:
            self._checked_signature = [(x.shape, x.dtype, True, x.is_cpu or x.device) for x in tensors]
            self._checked_rows = n
        return tensors, stream_numbers

    def _allocate(self, specs: dict[str, TensorSpec]) -> None:
        settings = self._settings
        stored = dict(specs)
        frames = None
        if settings.frame_stack:
            if "obs" not in specs:
                raise ValueError("with frame_stack, obs must be one tensor, not a dict")
            frames = FrameStore(specs["obs"], self._capacity, self._counters)
            stored["obs"] = stored["next_obs"] = TensorSpec((frames.stack,), torch.int64)  # The frames' serials.
        self._table = TransitionTable(stored, self._capacity, self._counters, settings.n_step, settings.gamma)
        self._reader = SampleReader(self._table, frames, specs, uniform=not settings.prioritized)
        self._frames = frames
        self._specs = specs

    def _grow_streams(self, count: int) -> None:
        self._table.grow_streams(count)
        if self._frames:
            self._frames.grow_streams(count)
