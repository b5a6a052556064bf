"""Runs a hook on observations, such as a scripted player: in torch at first, and fused once it is much used."""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from simulacrum.errors import FusionError
from simulacrum.fuser.ir.builder import Builder
from simulacrum.fuser.ir.nodes import KINDS, LOOPS, MAX_SCALAR_FIELD, walk
from simulacrum.fuser.passes import rewrites
from simulacrum.fuser.passes.plan import Target, make_plan
from simulacrum.fuser.tracing.trace import trace
from simulacrum.kernels import lanes
from simulacrum.kernels.library import players as kernels
from simulacrum.players.stateless_rules import with_tables
from simulacrum.rules.batched import BatchedEnv
from simulacrum.rules.game import Game
from simulacrum.rules.runner import running_rules
from simulacrum.support import cuda_graphs
from simulacrum.support.tensors import first_difference, map_tensors

ObservationFunction = Callable[[Any, Tensor], Tensor]  # From observations and seeds to a result for each row.

# In rows, with each call counting for some more. By then torch has spent about what compiling takes.
FUSE_AFTER = 500_000
_ROWS_A_CALL = 2000
_MOST_CELLS = _MOST_OPERATIONS = 4096
_TARGET = Target(8, (rewrites.remainder_in_limbs, rewrites.comparison_off_zero), holds_bad_rows=False)


class FusingFunction:
    """`find` gives the hook of some rules. `tunables` gives the env's own; where it has any, torch keeps the work."""

    def __init__(
        self,
        game: Game,
        rules: Any,
        find: Callable[[Any], ObservationFunction],
        fuse: bool,
        tunables: Callable[[], dict[str, Tensor]],
    ) -> None:
        self._game, self._rules, self._find, self._tunables = game, rules, find, tunables
        with running_rules(rules.device):
            self._hook = find(rules)
        self._may_fuse, self._rows_asked = fuse and not (game.shared or game.row_tunables), 0
        self.fused: _Fused | None = None

    def __call__(self, obs: Any, seeds: Tensor) -> Tensor:
        if self.fused:
            return self.fused(obs, seeds)
        self._rows_asked += len(seeds) + _ROWS_A_CALL
        due = self._may_fuse and self._rows_asked >= FUSE_AFTER
        if due and not cuda_graphs.is_capturing(seeds.device):
            self._may_fuse, self.fused = False, self._checked(obs, seeds)
        return self.fused(obs, seeds) if self.fused else self._in_pieces(obs, seeds)

    def _checked(self, obs: Any, seeds: Tensor) -> "_Fused | None":
        try:
            with torch.inference_mode(False), _generators_kept():
                fused = _Fused(self._game, self._find, seeds.device)
        except (RuntimeError, IndexError, TypeError, ValueError):  # If torch fails too, it says why.
            return None
        obs, seeds = map_tensors(obs, lambda x: x[: self._rules.n].clone()), seeds[: self._rules.n]
        torch_calls = lanes.torch_calls()
        result = fused(obs, seeds)
        if lanes.torch_calls() > torch_calls:  # No kernel runs here, and the fallback is slower than the player itself.
            return None
        if difference := first_difference(["result"], [result], [self._in_pieces(obs, seeds)]):
            warnings.warn(
                f"a player or context of {self._game.name} stays unfused, since its kernel differed: {difference}",
                stacklevel=2,
            )
        return None if difference else fused

    def _in_pieces(self, obs: Any, seeds: Tensor) -> Tensor:
        """Eager torch is several times slower once it leaves the cache. The last piece overlaps the one before."""
        n, size, tunables, results = len(seeds), self._rules.n, self._tunables(), None
        for start in range(0, n, size):
            piece = itemgetter(rows := slice(at := min(start, n - size), at + size))
            given = map_tensors(obs, piece), piece(seeds)
            with running_rules(self._rules.device):
                for name, value in tunables.items():  # In place, since a player may hold the tensor itself.
                    getattr(self._rules, name).copy_(value if name in self._game.shared else piece(value))
                result = self._hook(*given)
            results = result.new_empty((n, *result.shape[1:])) if results is None else results
            results[rows] = result
        assert results is not None
        return results


@contextmanager
def _generators_kept() -> Iterator[None]:
    """Tracing runs a hook several times, which must not show in a seeded program."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class _Fused:
    def __init__(self, game: Game, find: Callable[[Any], ObservationFunction], device: torch.device) -> None:
        parts = list(game.observation.values())
        if sum(part.size for part in parts) > _MOST_CELLS or any(part.dtype not in KINDS for part in parts):
            raise FusionError("the observation is too large, or has a dtype that no kernel takes")
        # In runs that are short enough to be held as scalars.
        places = {
            f"part{at}_{start}": (at, start)
            for at, part in enumerate(parts)
            for start in range(0, part.size, MAX_SCALAR_FIELD)
        }
        asking, build = Game(_asking_rules(game, find, places), {}), Builder()
        plan = make_plan(asking, trace(asking, build), build, _TARGET, {})
        view = plan.sweeps["reset"].view
        nodes = [node for node in walk(view.roots()) if not node.is_const]
        if view.faults or len(nodes) > _MOST_OPERATIONS or any(x.varying or x.op in LOOPS for x in nodes):
            raise FusionError("it may raise, or is too large")
        self._keys, self._result = list(game.observation), asking.observation[None]
        self._tables = [table.to(device) for table in plan.table_tensors().values()]
        self._kernel = kernels.hook_kernel(plan, places | {"seeds": (len(parts), 0)})

    def __call__(self, obs: Any, seeds: Tensor) -> Tensor:
        n, (shape, dtype) = seeds.shape[0], self._result
        inputs = [x.contiguous().view(n, -1) for x in (*(obs if k is None else obs[k] for k in self._keys), seeds)]
        out = seeds.new_empty((n, *shape), dtype=dtype)
        self._kernel(n, out.view(n, -1), *self._tables, *inputs)
        return out


def _asking_rules(
    game: Game, find: Callable[[Any], ObservationFunction], places: dict[str, tuple[int, int]]
) -> type[BatchedEnv]:
    """A game in which nothing happens, whose tunables hold an observation, and which observes the answer."""
    parts = list(game.observation.values())

    class Asking(BatchedEnv):
        action_space = spaces.Discrete(1)

        def __init__(self, n: int, **base: Any) -> None:
            super().__init__(n, **base)
            self.rules = with_tables(game, n)
            self.hook = find(self.rules)
            for name, (at, start) in places.items():
                width = min(MAX_SCALAR_FIELD, parts[at].size - start)
                setattr(self, name, torch.zeros(n, width, dtype=parts[at].dtype, device="cpu"))

        def _reset_instances(self, mask: Tensor) -> None:
            pass

        def _step_impl(self, actions: Tensor) -> tuple[Tensor, Tensor]:
            return torch.zeros(self.n, device="cpu"), torch.zeros(self.n, dtype=torch.bool, device="cpu")

        def observe(self) -> Tensor:
            obs = {
                key: torch.cat([getattr(self, name) for name, (part, _) in places.items() if part == at], 1).view(
                    self.n, *spec.shape
                )
                for at, (key, spec) in enumerate(game.observation.items())
            }
            return self.hook(obs.get(None, obs), self.seeds)

        def state_tensors(self) -> dict[str, Tensor]:
            return {}

        def tunable_tensors(self) -> dict[str, Tensor]:
            return {name: getattr(self, name) for name in places}

    return Asking
