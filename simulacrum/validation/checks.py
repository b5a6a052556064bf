"""The checks of `validate`. The torch rules play each scenario once, and all else is compared with that record."""

import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from gymnasium import Space

from simulacrum import rng
from simulacrum.backends.fused import Fusion
from simulacrum.contract.actions import as_literal
from simulacrum.errors import FusionError, HiddenState, InvariantViolation, KernelMismatch, RowsInteract
from simulacrum.players.stateless_rules import stateless
from simulacrum.rules.game import CPU
from simulacrum.runtime.env import Env
from simulacrum.runtime.factory import available_backends, check_memory, describe, make, why_unavailable
from simulacrum.support.arguments import whole_number
from simulacrum.support.devices import check_room, resolve_device
from simulacrum.support.tensors import first_difference
from simulacrum.validation import search
from simulacrum.validation.against_reference import Referee, find_reference
from simulacrum.validation.report import INJECTED, Failure, Mismatch, Report, ValidationError
from simulacrum.validation.scenarios import Policy, Scenario, mixed_policy, named_results, record, start

CHECKS = ("invariants", "reference", "backends", "independence", "resume")
_MOST_INJECTED = 3000
_LONGEST_DEFAULT_RUN = 600
_INTERPRETED_STEPS = 6
_INTERPRETED_ROWS = 64
_ROWS_RUN_ALONE = 2
_STEPS_AFTER_RESUMING = 40


def validate(
    env: Any,
    *,
    reference: Any = None,
    policies: Mapping[str, Policy] | None = None,
    seed: int = 0,
    num_envs: int = 16,
    steps: int | None = None,
    only: Sequence[str] = CHECKS,
    backends: Sequence[str] | None = None,
    action_space: Space | None = None,
    max_steps: int | None = None,
    **params: Any,
) -> Report:
    """Check an env, named as for `make`. Returns the report, or raises `ValidationError` with it.

    `reference` is a `ReferenceEnv` subclass or "file.py:Class"; by default it is looked for beside the rules.
    `policies` are scripted players by name, each from a batch of observations to actions, for goals that random
    play misses; the rules' own `scripted_policies()` are used too. `only` chooses among `CHECKS`. `backends` are by
    default all that can run here, on the GPU too if there is one.
    """
    only = [only] if isinstance(only, str) else only
    if unknown := [check for check in only if check not in CHECKS]:
        raise ValueError(f"unknown check {unknown[0]!r}: use {', '.join(CHECKS)}")
    options = {"action_space": action_space, "max_steps": max_steps, **params}
    run = _Validation(
        env, options, reference, whole_number(seed, "seed", 0), whole_number(num_envs, "num_envs", 2), backends
    )
    steps = (
        whole_number(steps, "steps", 1)
        if steps is not None
        else min(_LONGEST_DEFAULT_RUN, (run.game.max_steps or 180) + 20)
    )
    if run.attempt("invariants", lambda: run.record_scenarios(policies or {}, steps)):
        for check in (check for check in CHECKS if check in only):
            run.attempt(check, getattr(run, f"check_{check}"))
    run.add_coverage()

    command = ["simulacrum", "validate", _source_of(env), "--seed", seed, "--num-envs", num_envs, "--steps", steps]
    command += ["--reference", _source_of(reference)] if reference else []
    command += [
        x for name, value in options.items() if value is not None for x in ("--set", f"{name}={as_literal(value)}")
    ]
    for failure in run.report.failures:
        failure.command = shlex.join(map(str, [*command, "--only", failure.check]))
        if failure.scenario in (policies or {}):
            failure.command += "  # once that policy is among the rules' scripted_policies()"
    if run.report.failures:
        raise ValidationError(run.report)
    return run.report


def _source_of(named: Any) -> str:
    if isinstance(named, str):
        return named
    return f"{getattr(sys.modules.get(named.__module__), '__file__', named.__module__)}:{named.__qualname__}"


class _Validation:
    def __init__(self, env: Any, options: dict[str, Any], reference: Any, seed: int, n: int, backends: Any) -> None:
        self.game = describe(env, n, **options)
        check_memory(self.game, n, CPU)
        self.options, self.seed, self.n = options, seed, n
        self.report = Report(self.game.name)
        self.scenarios: list[Scenario] = []
        found = find_reference(self.game.rules, reference)
        self.referee = Referee(self.game, found, options["max_steps"]) if found else None
        self.refusal: FusionError | None = None
        try:
            self.fusion: Fusion | None = Fusion(self.game)
        except FusionError as error:
            self.fusion, self.refusal = None, error
            self.report.notes.append(f"no kernel and no injected states, since the rules do not fuse: {error}")

        self.devices = [CPU, *([resolve_device("cuda")] if torch.cuda.is_available() else [])]
        places = [
            (name, device)
            for device in self.devices
            for name in available_backends(device)
            if (name, device) != ("torch", CPU)
        ]
        if missing := set(backends or ()) - {"torch", *(name for name, _ in places)}:
            raise ValueError(f"backend {missing.pop()!r} cannot run here")
        self.places = [
            (name, device)
            for name, device in places
            if name in (backends or [name]) and (self.fusion or name == "torch")
        ]
        self._envs: dict[Any, Env] = {}

    def env(self, n: int, backend: str = "torch", device: torch.device = CPU, **more: Any) -> Env:
        key = (n, backend, device, *more)
        if key not in self._envs:
            self._envs[key] = make(self.game.rules, n, backend=backend, device=device, **self.options, **more)
        return self._envs[key]

    def attempt(self, check: str, run: Callable[[], str | None]) -> bool:
        try:
            covered = run()
        except Mismatch as mismatch:
            self.report.failures.append(mismatch.failure)
        except (KernelMismatch, FusionError) as error:
            self.report.failures.append(Failure(check, str(error)))
        else:
            if covered:
                self.report.passed[check] = covered
            return True
        return False

    @cached_property
    def searcher(self) -> search.Search | None:
        reference = self.referee.reference if self.referee else None
        return search.Search(self.fusion, reference, self.seed) if self.fusion else None

    def record_scenarios(self, policies: Mapping[str, Policy], steps: int) -> None:
        scripted = {**stateless(self.game, self.n).scripted_policies(), **policies}
        each_step = sum(spec.nbytes for spec in (*self.game.outputs, *self.game.fields.values()))
        check_room(each_step * self.n * steps * (1 + len(scripted)), CPU, f"recording {steps} steps of {self.n:,} rows")
        generator = torch.Generator().manual_seed(self.seed)
        every = {"random and held actions": mixed_policy(self.env(self.n, debug=True), self.game.actions, generator)}
        every |= scripted
        for number, (name, policy) in enumerate(every.items()):
            seeds = rng.instance_seed_torch(self.seed, torch.arange(self.n, device="cpu") + number * self.n)
            self._record(name, self.env(self.n, debug=True), policy, steps, seeds, None)
        if self.searcher:
            played = search.join([self.searcher.cases_of(scenario) for scenario in self.scenarios])
            most = min(_MOST_INJECTED, self.searcher.batch)
            state = self.searcher.tensors(self.searcher.explore(played, most))
            actions = state.pop(search.ACTION)
            state = self.scenarios[0].states[0] | state
            self._record(INJECTED, self.env(len(actions)), lambda obs: actions, 1, None, state)

    def _record(self, name: str, env: Env, policy: Policy, steps: int, seeds: Any, state: Any) -> None:
        scenario = None
        try:
            for scenario in record(name, env, policy, steps, seeds, state):  # noqa: B007
                pass
        except InvariantViolation as error:
            if scenario is None:
                raise Mismatch(Failure("invariants", str(error))) from error
            raise scenario.mismatch("invariants", str(error), len(scenario.actions), error.row) from error
        assert scenario is not None
        self.scenarios.append(scenario)

    def check_invariants(self) -> str:
        """They were checked while recording."""
        return f"{len(self.game.rules.invariants())} held before and after every reset"

    def check_reference(self) -> str | None:
        if not self.referee:
            self.report.notes.append("no reference was found, so nothing shows that the rules follow their spec")
            return None
        compared = [x for x in self.scenarios if x.seeds is not None or self.referee.takes_states]
        if not self.referee.takes_states:
            self.report.notes.append(
                "no states were injected into the reference: its to_json has fields that the rules lack"
            )
        for scenario in compared:
            for row in range(scenario.n):
                try:
                    self.referee.play(scenario, row)
                except (IndexError, KeyError, ArithmeticError, AssertionError, ValueError) as error:
                    if scenario.seeds is not None:
                        raise
                    raise scenario.mismatch("reference", f"the reference raised {error!r}", 1, row) from error
        ends = [
            sum(int(step[flag].sum()) for x in compared for step in x.results[1:])
            for flag in ("terminated", "truncated")
        ]
        steps = sum(x.n * len(x.actions) for x in compared)
        return f"{steps:,} steps equal, with {ends[0]:,} terminations and {ends[1]:,} truncations"

    def check_backends(self) -> str | None:
        for backend, device in self.places:
            for scenario in self.scenarios:
                self._replay(
                    "backends", f"{backend} on {device} differs from the torch rules", scenario, backend, device
                )
        if not any(name == "triton" for name, _ in self.places) and self.fusion:
            obstacle = why_unavailable("triton", self.devices[-1]) or "it was not among the backends asked for"
            self.report.notes.append(f"triton was not run: {obstacle}")
        return (
            ", ".join(f"{backend} on {device}" for backend, device in self.places) + " equal the torch rules"
            if self.places
            else None
        )

    def check_independence(self) -> str:
        scenario = self.scenarios[0]
        for row in range(self.n)[-_ROWS_RUN_ALONE:]:
            self._replay(
                "independence",
                "a row run alone differs from itself in a batch",
                scenario,
                rows=torch.tensor([row], device="cpu"),
            )
        shuffled = torch.randperm(self.n, generator=torch.Generator().manual_seed(self.seed), device="cpu")
        self._replay("independence", "a row depends on its place in the batch", scenario, rows=shuffled)
        if isinstance(self.refusal, RowsInteract):
            raise self.refusal
        return "rows are the same alone and in any order"

    def check_resume(self) -> str:
        scenario = self.scenarios[0]
        first = len(scenario.actions) // 2
        for backend, device in [("torch", CPU), *self.places]:
            self._envs.pop((self.n, backend, device), None)
            what = f"{backend} on {device} differs after loading a saved state"
            self._replay("resume", what, scenario, backend, device, first=first, most=_STEPS_AFTER_RESUMING)
        if isinstance(self.refusal, HiddenState):
            raise self.refusal
        return "a saved state resumes on every backend"

    def add_coverage(self) -> None:
        if self.searcher and self.scenarios:
            compared = [
                x for x in self.scenarios if x.seeds is not None or not self.referee or self.referee.takes_states
            ]
            self.report.conditions = len(self.searcher.conditions)
            self.report.never_seen = self.searcher.never_seen(
                search.join([self.searcher.cases_of(x) for x in compared])
            )

    def _replay(
        self,
        check: str,
        what: str,
        scenario: Scenario,
        backend: str = "torch",
        device: torch.device = CPU,
        rows: torch.Tensor | None = None,
        first: int = 0,
        most: int = sys.maxsize,
    ) -> None:
        rows = torch.arange(scenario.n, device="cpu") if rows is None else rows
        if (backend, device) == ("triton", CPU):
            rows, most = rows[:_INTERPRETED_ROWS], _INTERPRETED_STEPS
        env = self.env(len(rows), backend, device)

        def chosen(tensors: Mapping[str, torch.Tensor], by_row: Any) -> dict[str, torch.Tensor]:
            return {name: x[rows] if name in by_row else x for name, x in tensors.items()}

        seeds = None if first or scenario.seeds is None else scenario.seeds[rows]
        if seeds is not None and self.game.row_tunables:
            env.tune(None, **{name: scenario.states[0][name][rows] for name in self.game.row_tunables})
        got = start(env, seeds, chosen(scenario.states[first], self.game.fields))
        for step in range(first, min(len(scenario.actions), first + most) + 1):
            if step > first:
                got = named_results(env.step(scenario.actions[step - 1][rows].to(device)))
            state = env.state_dict()
            got |= {f"state.{name}": state[name] for name in self.game.fields}
            expected = scenario.results[step] | {f"state.{name}": x for name, x in scenario.states[step].items()}
            if difference := first_difference(got, got.values(), (expected[name][rows] for name in got)):
                raise scenario.mismatch(check, what, step, int(rows[difference.row]), difference)
