"""What `validate` found."""

from dataclasses import dataclass, field

INJECTED = "injected states"  # The name of the scenario that starts from states found by search.


@dataclass
class Failure:
    """One failed check, with enough to find the step and to run the check again."""

    check: str
    what: str  # Which two things disagree, or what else went wrong.
    scenario: str | None = None
    seed: int | None = None  # The row's instance seed.
    episode: int | None = None
    step: int | None = None  # Counted from the scenario's start. Step 0 is the start itself.
    field: str | None = None
    got: object = None
    expected: object = None
    state: dict[str, object] | None = None  # The row's state before that step, and its action.
    action: object = None
    command: str = ""

    def __str__(self) -> str:
        lines = [f"{self.check}: {self.what}"]
        if self.field is not None:
            lines.append(f"  {self.field}: got {self.got!r}, expected {self.expected!r}")
        if self.seed is not None:
            lines.append(f"  instance seed {self.seed}, episode {self.episode}, step {self.step} of {self.scenario}")
        if self.state is not None:
            lines.append(f"  from state {self.state} with action {self.action}")
        if self.scenario == INJECTED:
            lines.append("  If that state can never occur, rule it out with an @invariant.")
        return "\n".join([*lines, f"  reproduce: {self.command}"])


@dataclass
class Report:
    """What `validate` checked and found. Print it for a summary."""

    env: str
    passed: dict[str, str] = field(default_factory=dict)  # Each check that passed, with what it covered.
    failures: list[Failure] = field(default_factory=list)
    conditions: int = 0  # How many comparisons the rules make.
    never_seen: list[str] = field(default_factory=list)  # Conditions that were not both true and false.
    notes: list[str] = field(default_factory=list)  # What could not be checked.

    def __str__(self) -> str:
        lines = [f"passed  {check}: {covered}" for check, covered in self.passed.items()]
        lines += [f"FAILED  {failure}" for failure in self.failures]
        if self.conditions:
            lines.append(f"covered {self.conditions - len(self.never_seen)} of {self.conditions} conditions both ways")
        lines += [f"  {condition}" for condition in self.never_seen]
        return "\n".join([*lines, *(f"note    {note}" for note in self.notes)])


class ValidationError(AssertionError):
    """Raised by `validate` when a check fails. `report.failures` has the details."""

    def __init__(self, report: Report) -> None:
        super().__init__(f"{report.env} failed validation\n{report}")
        self.report = report


class Mismatch(Exception):
    """Ends one check."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure
