"""What the GPU check's parts share."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import simulacrum
from simulacrum.compare import first_difference, leaves
from simulacrum.devices import resolve_device
from simulacrum.env import Env

Figures = dict[str, Any] | None


class Setting(NamedTuple):
    device: torch.device
    real: bool

    @classmethod
    def of(cls, device: str) -> "Setting":
        return cls(resolve_device(device), device != "cpu")

    def pick(self, on_gpu: Any, in_rehearsal: Any) -> Any:
        return on_gpu if self.real else in_rehearsal

    def make(self, rules: Any, n: int, backend: str, **options: Any) -> Env:
        return simulacrum.make(rules, n, device=self.device, backend=backend, **options)


def expect_same(got: Any, expected: Any, when: str) -> None:
    got, expected = leaves(got), leaves(expected)
    if difference := first_difference(expected, [got[name].cpu() for name in expected], expected.values()):
        raise AssertionError(f"{when}: {difference}")


@contextlib.contextmanager
def no_host_sync(setting: Setting) -> Iterator[None]:
    if setting.real:
        torch.cuda.set_sync_debug_mode("error")
    yield
    if setting.real:
        torch.cuda.set_sync_debug_mode("default")
