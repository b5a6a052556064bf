"""Fuses a function of the observation, such as a scripted player, once it has been used enough to repay that."""

import warnings
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from simulacrum.contract.outputs import Observation
from simulacrum.errors import FusionError
from simulacrum.fuser.ir.builder import Builder
from simulacrum.fuser.ir.nodes import KINDS, LOOPS, MAX_SCALAR_FIELD, walk
from simulacrum.fuser.passes import rewrites
from simulacrum.fuser.passes.plan import Target, make_plan
from simulacrum.fuser.tracing.trace import trace
from simulacrum.kernels import lanes
from simulacrum.kernels.library.players import InputColumn, player_kernel
from simulacrum.players.stateless_rules import with_tables
from simulacrum.rules.batched import BatchedEnv
from simulacrum.rules.game import Game
from simulacrum.rules.python_state import generators_kept
from simulacrum.rules.runner import running_rules
from simulacrum.support import cuda_graphs
from simulacrum.support.tensors import first_difference, map_tensors

# A scripted player or an action context: from observations and int64[N] seeds to a result for each row.
ObservationFunction = Callable[[Observation, Tensor], Tensor]

FUSE_AFTER = 500_000  # In rows. By then torch has spent about what compiling takes.
_ROWS_A_CALL_COUNTS_AS = 2000
_MAX_CELLS = 4096
_MAX_OPERATIONS = 4096
_TARGET = Target(8, (rewrites.remainder_in_limbs, rewrites.comparison_off_zero), holds_bad_rows=False)


class FusingFunction:
    """Runs a scripted player or an action context: in torch at first, then as a kernel.

    With tunable parameters it stays in torch, because the kernel would not see them change.

    Args:
        rules: The stateless copy of the rules that it runs on in torch.
        function_of: Gives the function of any such copy.
        read_tunables: Gives the env's current tunables.
    """

    def __init__(
        self,
        game: Game,
        rules: BatchedEnv,
        function_of: Callable[[BatchedEnv], ObservationFunction],
        may_fuse: bool,
        read_tunables: Callable[[], dict[str, Tensor]],
    ) -> None:
        self._game = game
        self._rules = rules
        self._function_of = function_of
        self._read_tunables = read_tunables
        with running_rules(rules.device):
            self._function = function_of(rules)
        self._may_fuse = may_fuse and not game.shared and not game.row_tunables
        self._rows_so_far = 0
        self.fused: _FusedFunction | None = None

    def __call__(self, obs: Observation, seeds: Tensor) -> Tensor:
        if self.fused:
            return self.fused(obs, seeds)
        self._rows_so_far += len(seeds) + _ROWS_A_CALL_COUNTS_AS
        if self._may_fuse and self._rows_so_far >= FUSE_AFTER and not cuda_graphs.is_capturing(seeds.device):
            self.fused = self._fused_and_checked(obs, seeds)
            self._may_fuse = False
        return self.fused(obs, seeds) if self.fused else self._in_torch(obs, seeds)

    def _fused_and_checked(self, obs: Observation, seeds: Tensor) -> "_FusedFunction | None":
        try:
            with torch.inference_mode(False), generators_kept():
                fused = _FusedFunction(self._game, self._function_of, seeds.device)
        except (RuntimeError, IndexError, TypeError, ValueError):  # If torch fails too, it says why.
            return None
        obs = map_tensors(obs, lambda part: part[: self._rules.n].clone())
        seeds = seeds[: self._rules.n]
        torch_calls = lanes.torch_calls()
        result = fused(obs, seeds)
        if lanes.torch_calls() > torch_calls:  # No kernel runs here, and the fallback is slower than the player itself.
            return None
        if difference := first_difference(["result"], [result], [self._in_torch(obs, seeds)]):
            warnings.warn(
                f"a player or context of {self._game.name} stays unfused, since its kernel differed: {difference}",
                stacklevel=2,
            )
            return None
        return fused

    def _in_torch(self, obs: Observation, seeds: Tensor) -> Tensor:
        """In chunks, since torch is several times slower once it leaves the cache. The last two chunks overlap."""
        n, chunk_size = len(seeds), self._rules.n
        tunables = self._read_tunables()
        results = None
        for start in range(0, n, chunk_size):
            first_row = min(start, n - chunk_size)
            rows = slice(first_row, first_row + chunk_size)
            chunk = map_tensors(obs, itemgetter(rows))
            with running_rules(self._rules.device):
                for name, value in tunables.items():  # In place, since a player may hold the tensor itself.
                    tunable = self._game.places.tunables[name].get(self._rules)
                    tunable.copy_(value if name in self._game.shared else value[rows])
                result = self._function(chunk, seeds[rows])
            if results is None:
                results = result.new_empty((n, *result.shape[1:]))
            results[rows] = result
        assert results is not None
        return results


class _FusedFunction:
    """The fuser traces only games, so the function is traced as the observation of one in which nothing happens."""

    def __init__(
        self, game: Game, function_of: Callable[[BatchedEnv], ObservationFunction], device: torch.device
    ) -> None:
        parts = list(game.observation.values())
        if sum(part.size for part in parts) > _MAX_CELLS or any(part.dtype not in KINDS for part in parts):
            raise FusionError("the observation is too large, or has a dtype that no kernel takes")
        # The observation is cut into fields that are short enough to be held as scalars.
        columns = {
            f"part{number}_{start}": InputColumn(number, start)
            for number, part in enumerate(parts)
            for start in range(0, part.size, MAX_SCALAR_FIELD)
        }
        stand_in = Game(_stand_in_rules(game, function_of, columns), {})
        build = Builder()
        plan = make_plan(stand_in, trace(stand_in, build).program, build, _TARGET, {})
        view = plan.sweeps["reset"].view
        nodes = [node for node in walk(view.roots()) if not node.is_const]
        has_loops = any(node.varying or node.op in LOOPS for node in nodes)
        if view.faults or has_loops or len(nodes) > _MAX_OPERATIONS:
            raise FusionError("it may raise, or is too large")
        self._keys = list(game.observation)
        self._result = stand_in.observation[None]
        self._tables = [table.to(device) for table in plan.table_tensors().values()]
        self._kernel = player_kernel(plan, columns | {"seeds": InputColumn(len(parts), 0)})

    def __call__(self, obs: Observation, seeds: Tensor) -> Tensor:
        n = seeds.shape[0]
        parts = [obs if key is None else obs[key] for key in self._keys]
        inputs = [tensor.contiguous().view(n, -1) for tensor in (*parts, seeds)]
        out = seeds.new_empty((n, *self._result.shape), dtype=self._result.dtype)
        self._kernel(n, out=out.view(n, -1), tables=self._tables, inputs=inputs)
        return out


def _stand_in_rules(
    game: Game, function_of: Callable[[BatchedEnv], ObservationFunction], columns: dict[str, InputColumn]
) -> type[BatchedEnv]:
    """Rules whose tunables hold an observation of `game`, and whose own observation is the function's result."""
    parts = list(game.observation.values())

    class StandIn(BatchedEnv):
        action_space = spaces.Discrete(1)

        def __init__(self, n: int, **base: Any) -> None:
            super().__init__(n, **base)
            self.rules = with_tables(game, n).rules
            self.function = function_of(self.rules)
            for name, start in columns.items():
                part = parts[start.input]
                width = min(MAX_SCALAR_FIELD, part.size - start.column)
                setattr(self, name, torch.zeros(n, width, dtype=part.dtype, device="cpu"))

        def _reset_instances(self, mask: Tensor) -> None:
            pass

        def _step_impl(self, actions: Tensor) -> tuple[Tensor, Tensor]:
            return torch.zeros(self.n, device="cpu"), torch.zeros(self.n, dtype=torch.bool, device="cpu")

        def observe(self) -> Tensor:
            obs = {}
            for number, (key, spec) in enumerate(game.observation.items()):
                pieces = [getattr(self, name) for name, start in columns.items() if start.input == number]
                obs[key] = torch.cat(pieces, 1).view(self.n, *spec.shape)
            return self.function(obs.get(None, obs), self.seeds)

        def state_tensors(self) -> dict[str, Tensor]:
            return {}

        def tunable_tensors(self) -> dict[str, Tensor]:
            return {name: getattr(self, name) for name in columns}

    return StandIn
