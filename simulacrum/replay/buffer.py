"""The replay buffer that users hold."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from simulacrum import rng
from simulacrum.contract.interface import TensorSpec
from simulacrum.contract.outputs import output_source
from simulacrum.contract.snapshot import row_numbers
from simulacrum.kernels.library import replay
from simulacrum.math.primitives import signed
from simulacrum.replay.frames import FrameStore
from simulacrum.replay.host import setter
from simulacrum.replay.priorities import Priorities
from simulacrum.replay.table import OWN_NAMES, TransitionTable, check_specs, flattened
from simulacrum.support import archive, cuda_graphs
from simulacrum.support.arguments import flag, real_number, whole_number
from simulacrum.support.devices import check_room, resolve_device
from simulacrum.support.dynamo import uncompiled
from simulacrum.support.tensors import as_tensor, map_tensors

FORMAT = archive.Format("replay buffer", 1)


class Transitions(SimpleNamespace):
    """The fields that were added, by name, and `indices`, `weights` and `discount`.

    The target is `reward + discount * value(next_obs)`, without the second term where `terminated`.
    """


class ReplayBuffer:
    """A ring of transitions on one device. The first `add` decides the fields' shapes and dtypes.

    With `n_step` above 1, a sample sums rewards along one episode, by `gamma`. `frame_stack` stores each image of
    [N, frames, ...] observations once. `prioritized` draws in proportion to (|error| + 1e-8) ** `alpha`, and weighs
    by a power that rises from `beta` to 1 over `beta_updates` calls of `update_priorities`, over the largest weight in
    the "buffer" or the "batch", as `normalize` says (Schaul et al. 2016).
    """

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
        self._settings: dict[str, Any] = {
            "capacity": whole_number(capacity, "capacity", 1, 2**200),
            "seed": whole_number(seed, "seed", -(2**63), 2**64 - 1),
            "n_step": whole_number(n_step, "n_step", 1, 1024),
            "gamma": real_number(gamma, "gamma", low=0, high=1),
            "frame_stack": flag(frame_stack, "frame_stack"),
            "prioritized": flag(prioritized, "prioritized"),
            "alpha": real_number(alpha, "alpha", low=0, high=4),
            "beta": real_number(beta, "beta", low=0, high=1),
            "beta_updates": whole_number(beta_updates, "beta_updates", 1),
            "normalize": normalize,
        }
        self._capacity, self._device = self._settings["capacity"], resolve_device(device)
        self._on_gpu = self._device.type == "cuda"
        self._linked, self._streamed = n_step > 1, n_step > 1 or frame_stack
        check_room(
            self._capacity * (6 + 8 * self._linked + 12 * prioritized), self._device, f"a capacity of {capacity:,}"
        )
        with torch.inference_mode(False):
            self._counters = torch.tensor([0, 0, 0, signed(rng.episode_key(seed, -1))], device=self._device)
            self._priorities = Priorities(self._capacity, alpha, self._counters) if prioritized else None
        self._count = setter(self._counters)
        self._added = self._draws = self._updates = self._streams = 0
        self._specs: dict[str, TensorSpec] = {}
        self._usual: list[Any] = []  # The shapes and dtypes of a batch that needs no second look.
        self._frames: FrameStore | None = None

    capacity = property(lambda self: self._capacity)
    device = property(lambda self: self._device)

    @property
    def beta(self) -> float:
        first = self._settings["beta"]
        return first + (1 - first) * min(1, self._updates / self._settings["beta_updates"])

    @property
    def nbytes(self) -> int:
        """The memory that it takes when full."""
        tensors = [self._table.records, self._following] if self._specs else []
        tensors += [self._priorities.masses, *self._priorities.levels] if self._priorities else []
        return sum(x.nbytes for x in tensors + ([self._frames.pool, self._frames.floors] if self._frames else []))

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    @uncompiled
    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        streams: Any = None,
        **more: Any,
    ) -> None:
        """Store [N, ...] fields over the oldest. At an episode's end, `next_obs` is `info["final_obs"]`.

        Other keywords are stored too; over n steps, those named `next_...` come from the last. Row i follows row i of
        the batch before, unless `streams` numbers the rows, below the capacity. A refused batch changes nothing.
        """
        if self._on_gpu:
            self._refuse_capture("add")
        given = [reward, terminated, truncated, obs, next_obs, action]
        try:
            usual = self._usual == [(x.shape, x.dtype, x.is_contiguous(), x.is_cpu or x.device) for x in given]
        except AttributeError:
            usual = False
        if not usual or more or streams is not None:
            fields = dict(zip(("reward", "terminated", "truncated", "obs", "next_obs", "action"), given, strict=True))
            with torch.inference_mode(False):
                given, streams = self._checked(fields | more, streams)
            n = len(given[0])
        else:
            n = self._usual[0][0][0]
        if not n:
            return
        if n > self._capacity:
            self._added += n - self._capacity
            n, given = self._capacity, [x[-self._capacity :] for x in given]
        self._count(replay.BEGIN, self._added)
        self._count(replay.END, self._added + n)
        if self._frames:
            try:
                given[3:5] = self._frames.add(given[3], given[4], streams)
            except MemoryError:
                self._count(replay.END, self._added)
                raise
        if self._linked and streams is not None:
            self._adder(numbered=True)(n, *given, streams)
        else:
            self._add(n, *given)
        self._added += n
        if self._priorities:
            self._priorities.admit(n)

    def add_step(self, obs: Any, action: Tensor, step: Sequence[Any], **more: Any) -> None:
        """`add` for what `env.step(action)` returned. It takes the final observation, and drops idle steps."""
        _, reward, terminated, truncated, info = step
        fields = {"obs": obs, "action": action, "reward": reward, "next_obs": info["final_obs"], **more}
        fields |= {"terminated": terminated, "truncated": truncated}
        if "final_env_id" in info:
            fields["env_id"] = info["final_env_id"]
        if "valid" in info:  # From an outside engine, which runs on the host anyway.
            rows = info["valid"].nonzero()[:, 0]
            fields = map_tensors(fields, lambda x: x[rows]) | {"streams": rows}
        self.add(**fields)

    @uncompiled
    def sample(self, n: int) -> Transitions:
        """`n` independent draws. Nothing returned is overwritten while you hold it."""
        n = n if type(n) is int and n > 0 else whole_number(n, "the number of samples", 1)
        if not self._added:
            raise ValueError("the replay buffer is empty: add transitions before sampling")
        if self._on_gpu:
            self._refuse_capture("sample")
        results = self._fresh(n)
        self._count(replay.DRAWS, self._draws)
        self._draws += n
        if self._priorities:
            self._priorities.draw(self.beta, results[0], results[1])
            if self._settings["normalize"] == "batch":
                results[1] /= results[1].max()
        return self._gathered(n, results, self._sample)

    def __getitem__(self, indices: Any) -> Transitions:
        """The transitions in these slots, with weights of 1. The kth one ever added is in slot k mod capacity."""
        if not self._added:
            raise IndexError("the replay buffer is empty")
        slots = row_numbers(indices, len(self), self._device)
        results = self._fresh(len(slots))
        results[0].copy_(slots), results[1].fill_(1)
        return self._gathered(len(slots), results, self._gatherer(draw=False))

    @uncompiled
    def update_priorities(self, indices: Tensor, errors: Tensor, *, check: bool = True) -> None:
        """Report sampled transitions' errors, of either sign. Without `check`, a GPU is not waited for."""
        if not self._priorities:
            raise ValueError("this buffer draws uniformly: make it with prioritized=True")
        if self._on_gpu:
            self._refuse_capture("update_priorities")
        errors = as_tensor(errors).detach().to(self._device)
        slots = row_numbers(indices, len(self), self._device) if check else indices
        if errors.shape != slots.shape:
            raise ValueError(
                f"there are {len(slots)} indices, so errors must be [{len(slots)}], got {list(errors.shape)}"
            )
        if check and len(errors) and not (largest := float(errors.double().abs().max())) < 1e60:
            raise ValueError(f"errors must be finite and below 1e60, and one is {largest}. No priority was changed")
        with torch.inference_mode(False):
            self._priorities.update(slots, errors)
        self._updates += 1

    def save(self, path: str | Path) -> None:
        """One safetensors file, written atomically."""
        archive.write(Path(path).expanduser(), FORMAT, *self.state())

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device = "cpu") -> "ReplayBuffer":
        """The buffer that was saved, which goes on to draw what that one would have."""
        return cls.from_state(*archive.read(Path(path).expanduser(), FORMAT), device)

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """JSON data, and tensors that are not copies."""
        specs = {name: [spec.shape, str(spec.dtype).removeprefix("torch.")] for name, spec in self._specs.items()}
        header = {
            "settings": self._settings,
            "fields": list(specs.items()),
            "counts": [self._added, self._draws, self._updates],
        }
        tensors = {}
        if self._specs:
            tensors = {"records": self._table.records[: len(self)], "following": self._following[: len(self)]}
            tensors |= {
                "latest": self._latest,
                **{f"frames.{k}": x for k, x in (self._frames.state() if self._frames else {}).items()},
            }
        return header, tensors | ({"masses": self._priorities.masses[: len(self)]} if self._priorities else {})

    @classmethod
    def from_state(
        cls, header: Mapping[str, Any], tensors: Mapping[str, Tensor], device: str | torch.device = "cpu"
    ) -> "ReplayBuffer":
        buffer = cls(**header["settings"], device=device)
        with torch.inference_mode(False):
            if header["fields"]:
                buffer._allocate(
                    {name: TensorSpec(tuple(shape), getattr(torch, dtype)) for name, (shape, dtype) in header["fields"]}
                )
                buffer._widen(len(tensors["latest"]))
                if buffer._frames:
                    buffer._frames.load(
                        {k.removeprefix("frames."): x for k, x in tensors.items() if k.startswith("frames.")}
                    )
            buffer._added, buffer._draws, buffer._updates = header["counts"]
            buffer._count(replay.END, buffer._added)
            for name, target in buffer.state()[1].items():
                target.copy_(tensors[name])
            if buffer._priorities:
                buffer._priorities.rebuild()
        return buffer

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_state, (*self.state(), self._device)

    def __repr__(self) -> str:
        return f"<ReplayBuffer: {len(self):,} of {self._capacity:,} on {self._device}>"

    def _refuse_capture(self, call: str) -> None:
        if cuda_graphs.is_capturing(self._device):
            raise RuntimeError(
                f"ReplayBuffer.{call} cannot be captured in a CUDA graph: the buffer counts on the host, so every "
                "replay would repeat this very call. Call it between replays"
            )

    def _checked(self, fields: dict[str, Any], streams: Any) -> tuple[list[Tensor], Tensor | None]:
        flat = flattened(fields, self._device)
        specs, n = {name: TensorSpec.of_rows(x) for name, x in flat.items()}, len(flat.get("reward", ()))
        if self._specs and specs.keys() != self._specs.keys():
            raise ValueError(f"this buffer has the fields {', '.join(self._specs)}; got {', '.join(specs)}")
        for name, spec in self._specs.items():
            if specs[name] != spec:
                kind = ValueError if specs[name].shape != spec.shape else TypeError
                raise kind(f"{name} must be {spec}, as it was at first; got {specs[name]}")
        if self._streamed and n > self._capacity:
            raise ValueError(
                f"with n_step or frame_stack, a batch of {n:,} must fit the capacity of {self._capacity:,}"
            )
        numbers, count = None, n
        if streams is not None and self._streamed:
            numbers = row_numbers(streams, self._capacity, torch.device("cpu"), distinct=True)
            if len(numbers) != n:
                raise ValueError(f"streams must have a number for each of the {n} rows, got {len(numbers)}")
            numbers, count = numbers.to(self._device).contiguous(), int(numbers.max()) + 1 if n else 0
        if not self._specs:
            check_specs(specs, self._linked)
            self._allocate(specs)
        if self._streamed and count > self._streams:
            self._widen(count)
        given = [flat[name] for name in self._specs]
        if list(self._specs)[3:] == ["obs", "next_obs", "action"] and numbers is None:
            self._usual = [(x.shape, x.dtype, True, x.is_cpu or x.device) for x in given]
        return given, numbers

    def _allocate(self, specs: dict[str, TensorSpec]) -> None:
        stored, frames = dict(specs), None
        if self._settings["frame_stack"]:
            if "obs" not in specs:
                raise ValueError("with frame_stack, obs must be one tensor, not a dict")
            frames = FrameStore(specs["obs"], self._capacity, self._counters)
            stored["obs"] = stored["next_obs"] = TensorSpec((frames.stack,), torch.int64)
        self._table = TransitionTable(stored, self._capacity, self._device)
        self._specs, self._frames = specs, frames
        self._following = self._counters.new_empty(self._capacity * self._linked)
        self._latest = self._counters.new_empty(0)
        self._results = dict(stored)
        if self._linked and stored["reward"].dtype != torch.float64:
            self._results["reward"] = stored["reward"]._replace(dtype=torch.float32)
        self._names = [*OWN_NAMES, *specs]
        self._nested = any("." in name for name in specs)
        self._source = functools.lru_cache(4)(
            functools.partial(_source_of, self._results, specs if frames else None, self._device)
        )
        self._add, self._sample = self._adder(numbered=False), self._gatherer(draw=not self._priorities)

    def _widen(self, streams: int) -> None:
        self._latest = torch.cat([self._latest, self._latest.new_full((streams - self._streams,), -1)])
        self._streams, self._add = streams, self._adder(numbered=False)
        if self._frames:
            self._frames.widen(streams)

    def _adder(self, numbered: bool) -> Any:
        table, numbers = self._table, self._counters
        links, constants = [self._latest, self._following], {"columns": table.columns, "block": table.rows_in_a_block}
        fixed = numbers, *(links if self._linked else [None, None]), *table.fields.values()
        built = replay.add.prepare(*fixed, *table.models(), *[numbers] * numbered, capacity=self._capacity, **constants)
        return built.given(*[x for x in fixed if x is not None])

    def _gatherer(self, draw: bool) -> Any:
        table, numbers, floats = self._table, self._counters, self._counters.float()
        fixed = numbers, self._following if self._linked else None, *table.fields.values()
        constants = {
            "steps": self._settings["n_step"],
            "gamma": self._settings["gamma"],
            "block": table.rows_in_a_block,
        }
        results = numbers, floats, floats, *table.models(self._results)
        built = replay.gather.prepare(
            *fixed, *results, columns=table.columns, capacity=self._capacity, draw=draw, **constants
        )
        return built.given(*[x for x in fixed if x is not None])

    def _fresh(self, n: int) -> list[Tensor]:
        if torch.is_inference_mode_enabled():  # Inference tensors could not feed a backward pass.
            with torch.inference_mode(False):
                return self._source(n).take()
        return self._source(n).take()

    def _gathered(self, n: int, results: list[Tensor], gather: Any) -> Transitions:
        gather(n, *results[: len(self._names)])
        if self._frames:
            self._frames.fetch(results[6:8], results[-2:])
            results[6:8] = results[-2:]
        batch = Transitions(**dict(zip(self._names, results, strict=False)))
        for name in [name for name in self._names if "." in name] if self._nested else ():
            field, _, key = name.partition(".")
            vars(batch).setdefault(field, {})[key] = vars(batch).pop(name)
        return batch


def _source_of(
    results: dict[str, TensorSpec], with_frames: dict[str, TensorSpec] | None, device: torch.device, n: int
) -> Any:
    own = [TensorSpec((), torch.int64), TensorSpec((), torch.float32), TensorSpec((), torch.float32)]
    specs = [*own, *results.values(), *([with_frames["obs"]] * 2 if with_frames else [])]
    check_room(n * sum(spec.nbytes for spec in specs), device, f"a sample of {n:,}")
    return output_source(specs, n, device)
