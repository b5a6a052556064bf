"""The checks of `validate`. The torch rules play each scenario once, and all else is compared with that record."""

import shlex
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from gymnasium import Space

from simulacrum import rng
from simulacrum.backends.fused import Fusion
from simulacrum.contract.actions import as_literal
from simulacrum.errors import FusionError, HiddenState, InvariantViolation, KernelMismatch, RowsInteract
from simulacrum.players.stateless_rules import stateless
from simulacrum.rules.batched import BatchedEnv
from simulacrum.rules.game import CPU
from simulacrum.rules.reference import ReferenceEnv
from simulacrum.runtime.env import Env
from simulacrum.runtime.factory import available_backends, check_memory, describe, make, why_unavailable
from simulacrum.support.arguments import whole_number
from simulacrum.support.devices import check_room, resolve_device
from simulacrum.support.tensors import first_difference
from simulacrum.validation import search
from simulacrum.validation.against_reference import ReferenceChecker, find_reference
from simulacrum.validation.report import INJECTED, Failure, Mismatch, Report, ValidationError
from simulacrum.validation.scenarios import Policy, Scenario, State, mixed_policy, named_results, record, start

CHECKS = ("invariants", "reference", "backends", "independence", "resume")
_MAX_INJECTED = 3000
_MAX_DEFAULT_STEPS = 600
_INTERPRETED_STEPS = 6
_INTERPRETED_ROWS = 64
_ROWS_RUN_ALONE = 2
_STEPS_AFTER_RESUMING = 40


def validate(
    env: type[BatchedEnv] | str,
    *,
    reference: type[ReferenceEnv] | str | None = None,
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
    """Check that a game's torch rules, its kernels and its scalar reference agree bit for bit.

    The torch rules play random actions and each scripted policy. They also take one step from unusual states, which
    are searched for on both sides of each comparison in the rules. These checks then run on that record:

    | invariants   | Every `@invariant` holds before and after each reset. |
    | reference    | The reference gives the same states, observations, rewards and flags. |
    | backends     | So does each backend. |
    | independence | A row is the same when it runs alone, or elsewhere in the batch. |
    | resume       | A run goes on the same after `state_dict` and `load_state_dict`. |

    Args:
        env: A built-in game's name, a `BatchedEnv` subclass, or "file.py:Class".
        reference: A `ReferenceEnv` subclass, or "file.py:Class". By default it is looked for in the rules' file, and
            then in a reference.py beside it.
        policies: More scripted players by name, each from observations [N, ...] to actions [N, ...], for goals that
            random play misses. The rules' own `scripted_policies()` are always used.
        seed: Seeds the instances, the random actions and the search.
        num_envs: The number of rows that play each policy, at least 2.
        steps: How many steps they play. By default `max_steps` + 20 but at most 600, or 200 without a time limit.
        only: The checks to run.
        backends: The backends to compare. By default all that can run here, on the GPU too if there is one.
        action_space, max_steps, **params: As for `make`.

    Returns:
        A `Report` of what passed, what could not be checked, and the conditions not seen both true and false.

    Raises:
        ValidationError: If a check fails. It has the report, with a command that reproduces each failure.

    >>> report = simulacrum.validate("mountain_car", num_envs=2, steps=5, only=["reference"])
    >>> list(report.passed), report.failures
    (['reference'], [])
    """
    if isinstance(only, str):
        only = [only]
    for check in only:
        if check not in CHECKS:
            raise ValueError(f"unknown check {check!r}: use {', '.join(CHECKS)}")
    policies = policies or {}
    options = {"action_space": action_space, "max_steps": max_steps, **params}
    run = _Validation(
        env, options, reference, whole_number(seed, "seed", 0), whole_number(num_envs, "num_envs", 2), backends
    )
    if steps is None:
        steps = min(_MAX_DEFAULT_STEPS, (run.game.max_steps or 180) + 20)
    else:
        steps = whole_number(steps, "steps", 1)

    if run.attempt("invariants", partial(run.record_scenarios, policies, steps)):
        checks = {
            "invariants": run.check_invariants,
            "reference": run.check_reference,
            "backends": run.check_backends,
            "independence": run.check_independence,
            "resume": run.check_resume,
        }
        for check in CHECKS:
            if check in only:
                run.attempt(check, checks[check])
    run.add_coverage()

    command = ["simulacrum", "validate", _source_of(env), "--seed", seed, "--num-envs", num_envs, "--steps", steps]
    if reference:
        command += ["--reference", _source_of(reference)]
    for name, value in options.items():
        if value is not None:
            command += ["--set", f"{name}={as_literal(value)}"]
    for failure in run.report.failures:
        failure.command = shlex.join(map(str, [*command, "--only", failure.check]))
        if failure.scenario in policies:
            failure.command += "  # once that policy is among the rules' scripted_policies()"
    if run.report.failures:
        raise ValidationError(run.report)
    return run.report


def _source_of(named: type | str) -> str:
    """How the command line names a class."""
    if isinstance(named, str):
        return named
    return f"{getattr(sys.modules.get(named.__module__), '__file__', named.__module__)}:{named.__qualname__}"


class _Validation:
    """One run of `validate`. Each check raises `Mismatch`, or returns what it covered, or None if it could not run."""

    def __init__(
        self,
        env: type[BatchedEnv] | str,
        options: dict[str, Any],
        reference: type[ReferenceEnv] | str | None,
        seed: int,
        n: int,
        backends: Sequence[str] | None,
    ) -> None:
        self.game = describe(env, n, **options)
        check_memory(self.game, n, CPU)
        self.options = options
        self.seed = seed
        self.n = n
        self.report = Report(self.game.name)
        self.scenarios: list[Scenario] = []
        found = find_reference(self.game.rules, reference)
        self.checker = ReferenceChecker(self.game, found, options["max_steps"]) if found else None
        self.fusion: Fusion | None = None
        self.refusal: FusionError | None = None
        try:
            self.fusion = Fusion(self.game)
        except FusionError as error:
            self.refusal = error
            self.report.notes.append(f"no kernel or injected state was checked, as the rules do not fuse: {error}")

        self.devices = [CPU]
        if torch.cuda.is_available():
            self.devices.append(resolve_device("cuda"))
        self.targets = self._choose_targets(backends)
        self._envs: dict[tuple[int, str, torch.device, bool], Env] = {}

    def _choose_targets(self, backends: Sequence[str] | None) -> list[tuple[str, torch.device]]:
        """Each backend and device to compare with the record, which torch on the CPU makes."""
        targets = [(name, device) for device in self.devices for name in available_backends(device)]
        if backends:
            missing = set(backends) - {name for name, _ in targets} - {"torch"}
            if missing:
                raise ValueError(f"backend {missing.pop()!r} cannot run here")
            targets = [(name, device) for name, device in targets if name in backends]
        if self.fusion is None:
            targets = [(name, device) for name, device in targets if name == "torch"]
        return [target for target in targets if target != ("torch", CPU)]

    def env(self, n: int, backend: str = "torch", device: torch.device = CPU, debug: bool = False) -> Env:
        key = (n, backend, device, debug)
        if key not in self._envs:
            more: dict[str, Any] = {"debug": True} if debug else {}
            self._envs[key] = make(self.game.rules, n, backend=backend, device=device, **self.options, **more)
        return self._envs[key]

    def attempt(self, check: str, run: Callable[[], str | None]) -> bool:
        """Run a check and add its outcome to the report. Returns whether nothing failed."""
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
        reference = self.checker.reference if self.checker else None
        return search.Search(self.fusion, reference, self.seed) if self.fusion else None

    def record_scenarios(self, policies: Mapping[str, Policy], steps: int) -> None:
        scripted = {**stateless(self.game, self.n).scripted_policies(), **policies}
        each_step = sum(spec.nbytes for spec in (*self.game.outputs, *self.game.fields.values()))
        check_room(each_step * self.n * steps * (1 + len(scripted)), CPU, f"recording {steps} steps of {self.n:,} rows")
        generator = torch.Generator().manual_seed(self.seed)
        all_policies = {
            "random and held actions": mixed_policy(self.env(self.n, debug=True), self.game.actions, generator)
        }
        all_policies |= scripted
        for number, (name, policy) in enumerate(all_policies.items()):
            seeds = rng.instance_seed_torch(self.seed, torch.arange(self.n, device="cpu") + number * self.n)
            self._record(name, self.env(self.n, debug=True), policy, steps, seeds, None)
        if self.searcher:
            played = search.join([self.searcher.cases_of(scenario) for scenario in self.scenarios])
            max_cases = min(_MAX_INJECTED, self.searcher.batch)
            state = self.searcher.tensors(self.searcher.explore(played, max_cases))
            actions = state.pop(search.ACTION)
            state = self.scenarios[0].states[0] | state
            self._record(INJECTED, self.env(len(actions)), lambda obs: actions, 1, None, state)

    def _record(
        self, name: str, env: Env, policy: Policy, steps: int, seeds: torch.Tensor | None, state: State | None
    ) -> None:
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
        declared = len(self.game.rules.invariants())
        return f"{declared} of {declared} held before and after every reset" if declared else "the rules declare none"

    def check_reference(self) -> str | None:
        if not self.checker:
            self.report.notes.append("no reference was found, so nothing shows that the rules follow their spec")
            return None
        compared = self._compared_scenarios()
        if self.checker.fields_not_in_rules:
            missing = ", ".join(map(repr, self.checker.fields_not_in_rules))
            self.report.notes.append(
                f"no states were injected into the reference: its to_json has {missing}, which state_tensors lacks"
            )
        for scenario in compared:
            states = self.checker.listed_states(scenario)
            for row in range(scenario.n):
                try:
                    self.checker.play(scenario, states, row)
                except (IndexError, KeyError, ArithmeticError, AssertionError, ValueError) as error:
                    if scenario.seeds is not None:
                        raise
                    raise scenario.mismatch("reference", f"the reference raised {error!r}", 1, row) from error
        results = [result for scenario in compared for result in scenario.results[1:]]
        terminations = sum(int(result["terminated"].sum()) for result in results)
        truncations = sum(int(result["truncated"].sum()) for result in results)
        steps = sum(scenario.n * len(scenario.actions) for scenario in compared)
        return f"{steps:,} steps equal, with {terminations:,} terminations and {truncations:,} truncations"

    def check_backends(self) -> str | None:
        for backend, device in self.targets:
            for scenario in self.scenarios:
                self._replay(
                    "backends", f"{backend} on {device} differs from the torch rules", scenario, backend, device
                )
        if not any(name == "triton" for name, _ in self.targets) and self.fusion:
            obstacle = why_unavailable("triton", self.devices[-1]) or "it was not among the backends asked for"
            self.report.notes.append(f"triton was not run: {obstacle}")
        if not self.targets:
            return None
        return "the torch rules equal " + ", ".join(f"{backend} on {device}" for backend, device in self.targets)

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
        if isinstance(self.refusal, HiddenState):  # It names the tensor, where a replay would only find a difference.
            raise self.refusal
        scenario = self.scenarios[0]
        first = len(scenario.actions) // 2
        for backend, device in [("torch", CPU), *self.targets]:
            self._envs.pop((self.n, backend, device, False), None)
            what = f"{backend} on {device} differs after loading a saved state"
            self._replay("resume", what, scenario, backend, device, first=first, max_steps=_STEPS_AFTER_RESUMING)
        return "a saved state resumes on every backend"

    def add_coverage(self) -> None:
        if self.searcher and self.scenarios:
            cases = search.join([self.searcher.cases_of(scenario) for scenario in self._compared_scenarios()])
            self.report.conditions = len(self.searcher.conditions)
            self.report.never_seen = self.searcher.never_seen(cases)

    def _compared_scenarios(self) -> list[Scenario]:
        """All of them, less the injected states if there is a reference that cannot start from those."""
        if self.checker is None or not self.checker.fields_not_in_rules:
            return self.scenarios
        return [scenario for scenario in self.scenarios if scenario.seeds is not None]

    def _replay(
        self,
        check: str,
        what: str,
        scenario: Scenario,
        backend: str = "torch",
        device: torch.device = CPU,
        rows: torch.Tensor | None = None,
        first: int = 0,
        max_steps: int = sys.maxsize,
    ) -> None:
        """Play these rows of a scenario again from step `first`, and raise `Mismatch` at the first difference."""
        rows = torch.arange(scenario.n, device="cpu") if rows is None else rows
        if (backend, device) == ("triton", CPU):  # Triton's interpreter is very slow.
            rows = rows[:_INTERPRETED_ROWS]
            max_steps = _INTERPRETED_STEPS
        env = self.env(len(rows), backend, device)

        def chosen(tensors: Mapping[str, torch.Tensor], by_row: Collection[str]) -> dict[str, torch.Tensor]:
            return {name: x[rows] if name in by_row else x for name, x in tensors.items()}

        seeds = None if first or scenario.seeds is None else scenario.seeds[rows]
        if seeds is not None and self.game.row_tunables:
            env.tune(None, **{name: scenario.states[0][name][rows] for name in self.game.row_tunables})
        got = start(env, seeds, chosen(scenario.states[first], self.game.fields))
        for step in range(first, min(len(scenario.actions), first + max_steps) + 1):
            if step > first:
                got = named_results(env.step(scenario.actions[step - 1][rows].to(device)))
            state = env.state_dict()
            got |= {f"state.{name}": state[name] for name in self.game.fields}
            expected = scenario.results[step] | {f"state.{name}": x for name, x in scenario.states[step].items()}
            if difference := first_difference(got, got.values(), (expected[name][rows] for name in got)):
                raise scenario.mismatch(check, what, step, int(rows[difference.row]), difference)
