"""Finds states that play does not reach, on both sides of each condition in the rules.

States are arrays [N, elements] by field, with the action among them. Candidates are played states with an element
moved to or next to a constant of the rules or the reference. Only those that the inferred ranges and the
invariants allow are kept, so a disagreement on one is about the game, not about nonsense.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType

import numpy as np
import torch

from simulacrum.backends.fused import Fusion
from simulacrum.fuser.ir import interpreter
from simulacrum.fuser.ir.nodes import MAX_SCALAR_FIELD, Condition, Node, walk
from simulacrum.fuser.passes import ranges
from simulacrum.fuser.tracing import origins
from simulacrum.rules.reference import ReferenceEnv
from simulacrum.rules.runner import running_rules
from simulacrum.validation.scenarios import Scenario

ACTION = "<action>"
Cases = dict[str, np.ndarray]

_ELEMENTS_IN_A_ROUND = 400_000
_MAX_CANDIDATES = 4096
_ROUNDS = 6
_BISECTIONS = 34
_SWEPT_STEPS = 1024
_MAX_EPISODE_STEPS = 2**31


def join(parts: Sequence[Cases]) -> Cases:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def take(cases: Cases, rows: np.ndarray | slice) -> Cases:
    return {name: values[rows] for name, values in cases.items()}


def count(cases: Cases) -> int:
    return len(cases[ACTION])


class Search:
    """A coverage-guided search. It evaluates the rules' conditions on the traced IR, many candidates at a time."""

    def __init__(self, fusion: Fusion, reference: ReferenceEnv | None, seed: int) -> None:
        self.game = fusion.game
        self.program = fusion.program
        self.random = np.random.default_rng(seed)
        self.limits = ranges.infer(self.game, self.program, {}).live
        self.shared = {name: tensor.numpy().ravel() for name, tensor in self.game.shared.items()}
        self.conditions = [c for c in self.program.conditions() if not all(truth.is_const for truth in c.truths)]
        self.truths = list(dict.fromkeys(truth for c in self.conditions for truth in c.truths if not truth.is_const))
        in_rules = [node.attr for node in walk(self.truths) if node.is_const and node.kind != "bool"]
        self.constants = np.array(
            sorted({x for x in (0, 1, *in_rules, *_numbers_in(reference)) if abs(x) < 2**40}), float
        )
        self.fields = [name for name in self.game.fields if name not in ("seeds", "episodes", *self.game.row_tunables)]
        width = sum(spec.size for spec in self.game.fields.values())
        self.batch = max(64, min(_MAX_CANDIDATES, _ELEMENTS_IN_A_ROUND // width))

    def cases_of(self, scenario: Scenario) -> Cases:
        """Every row of every step, with the action that it took."""
        steps = zip(scenario.states, scenario.actions, strict=False)
        return join(
            [{**self._flat(state), ACTION: actions.reshape(scenario.n, -1).numpy()} for state, actions in steps]
        )

    def tensors(self, cases: Cases) -> dict[str, torch.Tensor]:
        shapes = {**{name: spec.shape for name, spec in self.game.fields.items()}, ACTION: self.game.actions.shape}
        return {name: torch.from_numpy(values).reshape(-1, *shapes[name]).clone() for name, values in cases.items()}

    def evaluate(self, nodes: Sequence[Node], cases: Cases) -> np.ndarray:
        """bool[N, nodes]: the truth of each node in each case."""
        chunks = (take(cases, slice(at, at + self.batch)) for at in range(0, count(cases), self.batch))
        results = [
            np.array(interpreter.run(nodes, x, self.shared, x[ACTION]), bool).reshape(len(nodes), count(x))
            for x in chunks
        ]
        return np.concatenate([np.zeros((len(nodes), 0), bool), *results], 1).T

    def explore(self, played: Cases, max_cases: int) -> Cases:
        """The cases to inject. Each round mutates states, and favours those that made a condition go a new way."""
        sampled = self._sample(played, self.batch)
        seen = _outcomes(self.evaluate(self.truths, played)).any(0)
        novel = take(played, slice(0))
        tried = [sampled]
        parents = sampled
        for _ in range(_ROUNDS):
            candidates = self._allowed(self._mutated(parents))
            outcomes = _outcomes(self.evaluate(self.truths, candidates))
            if count(candidates):
                first_to_reach = outcomes[:, outcomes.any(0) & ~seen].argmax(0)
                novel = join([novel, take(candidates, np.unique(first_to_reach))])
            seen |= outcomes.any(0)
            tried.append(candidates)
            favoured = self._sample(novel, self.batch // 4) if count(novel) else novel
            parents = self._subset(join([favoured, candidates, sampled]), self.batch)

        everything = join([*tried, novel])
        boundaries = self._allowed(self._at_boundaries(everything))
        each_t = self._allowed(self._each_t(sampled))
        others = self._subset(everything, max_cases // 2)
        return take(join([novel, boundaries, each_t, others]), slice(max_cases))  # The most useful come first.

    def never_seen(self, cases: Cases) -> list[str]:
        """A line for each way that a condition never went. A reset's are those of each state's next reset."""
        table = dict(zip(self.truths, self.evaluate(self.truths, cases).T, strict=True))
        lines = []
        for condition in self.conditions:
            for gap in _gaps(condition, table):
                if condition.line:
                    lines.append(str(origins.refusal(gap, condition.line)).replace("\n   ", ":"))
                else:  # The only comparison that the runner makes itself.
                    lines.append(f"max_steps is reached: {gap}")
        return list(dict.fromkeys(lines))

    def _sample(self, cases: Cases, size: int) -> Cases:
        """With replacement."""
        return take(cases, self.random.integers(count(cases), size=size))

    def _subset(self, cases: Cases, max_size: int) -> Cases:
        return take(cases, self.random.permutation(count(cases))[:max_size])

    def _flat(self, state: dict[str, torch.Tensor]) -> Cases:
        return {name: state[name].reshape(len(state["t"]), -1).numpy() for name in self.game.fields}

    def _mutated(self, parents: Cases) -> Cases:
        """Copies with one or two fields changed, in one element or now and then in all. Half get a new action."""
        random = self.random
        n = count(parents)
        cases = {name: values.copy() for name, values in parents.items()}
        actions = self.game.actions.sample(n, torch.Generator().manual_seed(int(random.integers(2**31))))
        fresh = random.random(n) < 0.5
        cases[ACTION][fresh] = actions.reshape(n, -1).numpy()[fresh]
        for chance in (1, 0.3):
            chosen = np.where(random.random(n) < chance, random.integers(len(self.fields), size=n), -1)
            for number, name in enumerate(self.fields):
                (rows,) = (chosen == number).nonzero()
                values = cases[name]
                columns = random.integers(values.shape[1], size=len(rows))
                new = self._new_values(name, values[rows, columns], parents, rows)
                whole = random.random(len(rows)) < 0.1
                values[rows, columns] = new
                values[rows[whole]] = new[whole, None]
        return cases

    def _new_values(self, name: str, old: np.ndarray, parents: Cases, rows: np.ndarray) -> np.ndarray:
        """Values at or near a constant or another field's value, near the old ones, or anywhere in range."""
        random = self.random
        n = len(old)
        if old.dtype == bool:
            return ~old
        other = parents[random.choice(self.fields)]
        target = np.where(
            random.random(n) < 0.7,
            random.choice(self.constants, n) * random.choice([1, 1, -1], n),
            other[rows, random.integers(other.shape[1], size=n)],  # Brings two things together.
        )
        with np.errstate(all="ignore"):
            if old.dtype.kind == "f":
                nudged = target * (1 + random.choice([0, 1e-6, 1e-3, 0.03], n) * random.normal(size=n))
                new = np.where(random.random(n) < 0.6, nudged, old * random.normal(1, 2, n) + random.normal(0, 0.01, n))
                return np.where(np.isfinite(new.astype(old.dtype)), new, old).astype(old.dtype)
            spans = [span for cell, span in self.limits.items() if cell.field == name]
            low = max(min(spans)[0], -1000)
            high = min(max(span[1] for span in spans), 1000)
            kinds = [
                target.round() + random.integers(-2, 2, n),
                random.integers(low, max(low, high) + 1, n),
                old + random.choice([-1, 1], n),
            ]
            return np.choose(random.choice(3, n, p=[0.5, 0.3, 0.2]), kinds).astype(np.int64).astype(old.dtype)

    def _each_t(self, parents: Cases) -> Cases:
        """States with `t` swept widely, since a time limit that only the reference has leaves no trace in the rules."""
        near = self.constants.astype(np.int64)[:, None] + np.arange(-2, 1)
        steps = np.concatenate([np.repeat(np.unique(near), 3), np.arange(_SWEPT_STEPS)])
        steps = steps[(steps >= 0) & (steps < _MAX_EPISODE_STEPS)]
        return {**self._sample(parents, len(steps)), "t": steps[:, None]}

    def _at_boundaries(self, cases: Cases) -> Cases:
        """Pairs of states as close as can be, with a condition true in one and false in the other."""
        table = self.evaluate(self.truths, cases)
        flipping = np.flatnonzero(table.any(0) & ~table.all(0))
        wanted = np.repeat(self.random.permutation(flipping)[:128], 2)

        def cases_where(truth: bool) -> Cases:
            rows = [self.random.choice((table[:, at] == truth).nonzero()[0]) for at in wanted]
            return take(cases, np.array(rows, int))

        inside = cases_where(True)
        outside = cases_where(False)
        if len(wanted) == 0:
            return inside
        for _ in range(_BISECTIONS):
            middle = {name: self._between(name, inside[name], outside[name]) for name in cases}
            holds = self.evaluate(self.truths, middle)[np.arange(len(wanted)), wanted, None]
            inside = {name: np.where(holds, middle[name], inside[name]) for name in cases}
            outside = {name: np.where(holds, outside[name], middle[name]) for name in cases}
        return join([inside, outside])

    def _between(self, name: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The midpoint of two values, or either of them where a midpoint makes no sense."""
        either = np.where(self.random.random((len(a), 1)) < 0.5, a, b)
        if a.dtype.kind == "f":
            return a / 2 + b / 2
        if name not in self.fields or a.dtype == bool or a.shape[1] > MAX_SCALAR_FIELD:
            return either
        return np.where(abs(a.astype(float) - b) > 1, (a >> 1) + (b >> 1) + ((a | b) & 1), either)

    def _allowed(self, cases: Cases) -> Cases:
        """The cases that lie in the inferred ranges, cause no fault and keep the invariants."""
        keep = np.ones(count(cases), bool)
        for cell, (low, high) in self.limits.items():
            values = cases[cell.field] if cell.position < 0 else cases[cell.field][:, cell.position, None]
            keep &= ((values >= low) & (values <= high)).all(1)
        keep &= cases["t"][:, 0] >= 0
        cases = take(cases, keep)
        faults = [*self.program.step.faults.values(), *self.program.observe.faults.values()]
        faulty = np.any(self.evaluate(faults, cases), axis=1)
        cases = take(cases, np.flatnonzero(~faulty))
        return take(cases, self._where_it_works(self._invariants_hold, cases))

    def _invariants_hold(self, cases: Cases) -> np.ndarray:
        """Also that the action is legal, and that the step and the observation after it raise nothing."""
        runner = self.game.runner(count(cases))
        tensors = self.tensors(cases)
        runner.start(torch.ones(count(cases), dtype=torch.bool, device="cpu"))
        actions = tensors.pop(ACTION)
        runner.bind(tensors)
        runner.start(torch.zeros(count(cases), dtype=torch.bool, device="cpu"))  # Only to set the keys.
        with running_rules(runner.rules.device):
            holds = [invariant(runner.rules).clone() for invariant in runner.rules.invariants().values()]
        holds.append(~self.game.actions.bad_values(actions, runner.legal_mask()).any(1))
        runner.play(actions)
        runner.view()
        return np.all([np.ones(count(cases), bool), *(x.numpy() for x in holds)], 0)

    def _where_it_works(self, test: Callable[[Cases], np.ndarray], cases: Cases, splits: int = 6) -> np.ndarray:
        """A batch that raises is halved, to lose as few good rows as is affordable."""
        n = count(cases)
        if n == 0:
            return np.zeros(0, bool)
        try:
            return test(cases)
        except (IndexError, RuntimeError):
            if splits == 0:
                return np.zeros(n, bool)
            halves = take(cases, slice(n // 2)), take(cases, slice(n // 2, n))
            return np.concatenate([self._where_it_works(test, half, splits - 1) for half in halves])


def _gaps(condition: Condition, table: dict[Node, np.ndarray]) -> Iterator[str]:
    """The outcomes that a condition never had, in words. `table` has each node's truth in every case."""
    if condition.large:
        any_true, all_true = (table.get(truth, np.array([truth.attr])) for truth in condition.truths)
        if not any_true.any():
            yield "never true"
        if all_true.all():
            yield "never false"
        return
    columns = [table[truth] for truth in condition.truths if truth in table]
    never = {"true": sum(not x.any() for x in columns), "false": sum(bool(x.all()) for x in columns)}
    for outcome, elements in never.items():
        if 0 < elements < len(columns):
            yield f"never {outcome} for {elements} of {len(columns)} elements"
        elif elements:
            yield f"never {outcome}"


def _outcomes(table: np.ndarray) -> np.ndarray:
    """bool[N, 2 * nodes]: whether each node is true, and then whether each is false."""
    return np.concatenate([table, ~table], 1)


def _numbers_in(reference: ReferenceEnv | None) -> Iterator[float]:
    """The reference's constants: a bound that the rules have moved or lost is among them."""

    def numbers(value: object, depth: int = 3) -> Iterator[float]:
        if isinstance(value, int | float | np.integer | np.floating):
            yield float(value)
        elif isinstance(value, CodeType):
            yield from numbers(value.co_consts, depth)
        elif inspect.isfunction(value) and depth:
            named = [value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__]
            yield from numbers([value.__code__, *named], depth)
        elif isinstance(value, list | tuple) and depth:
            for item in value[:256]:
                yield from numbers(item, depth - 1)

    if reference is not None:
        members = [x for base in type(reference).__mro__ if base.__module__ in sys.modules for x in vars(base).values()]
        yield from numbers([*vars(reference).values(), *members], 4)
