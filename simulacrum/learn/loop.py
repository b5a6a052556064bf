"""A training run from start to score, whatever the algorithm: reports, checkpoints, interrupts and resuming."""

import gc
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from gymnasium.vector import VectorEnv

from simulacrum.errors import BadAction
from simulacrum.learn import checkpoints, evaluation
from simulacrum.learn.checkpoints import Checkpoint
from simulacrum.learn.config import Config
from simulacrum.learn.defaults import defaults_for
from simulacrum.learn.distributed import joined
from simulacrum.learn.learner import Learner
from simulacrum.learn.policy import Policy
from simulacrum.learn.runs import NEW_FOLDER, Progress, RunFolder
from simulacrum.runtime.episodes import Summary
from simulacrum.runtime.factory import make
from simulacrum.support.devices import resolve_device

__all__ = ["NEW_FOLDER", "Diverged", "Interrupted", "Progress", "Result", "train"]

REPORT_SECONDS = 0.25
SAVE_SECONDS = 5.0
_LEAST_REPORTS = 50
_MOST_TIME_SAVING = 0.03


class Result(NamedTuple):
    policy: Policy
    mean_return: float  # Of the finished policy, over fresh whole episodes.
    standard_error: float
    episodes: int
    steps: int
    steps_per_second: float
    backend: str
    details: dict[str, Any]  # Scores by seat, by opponent or by env.
    run_dir: Path | None


class Diverged(RuntimeError):
    """The weights are no longer finite."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended the run, after its checkpoint was written."""


def train(
    algorithm: type[Learner],
    env: Any,
    config: Config,
    report: Callable[[Progress], None] | None,
    *,
    run_dir: Any = None,
    resume: str | Path | None = None,
    distributed: bool = False,
    before_round: Callable[[Any, int], None] | None = None,
    **options: Any,
) -> Result:
    options["device"] = resolve_device(options.get("device", "cpu"))
    with joined(options["device"], distributed) as world, torch.inference_mode(False), torch.no_grad():
        saved = checkpoints.shared(resume, world) if resume is not None else None
        if isinstance(env, VectorEnv):
            config = config.replace(num_envs=env.num_envs * world.size)
        if saved:
            config, options = saved.continued(config), saved.options | options
        else:
            config = config.filled(defaults_for(config.algorithm, env, options))
        rows, first_row = world.share(config.num_envs), options.pop("first_row", 0)  # type: ignore[attr-defined]
        limit: dict[str, Any] = {"max_steps": steps} if (steps := getattr(config, "train_limit", 0)) else {}
        described = checkpoints.describe_options(options)  # Before the env can change them.
        with saved.explaining() if saved else nullcontext():
            batch = make(env, len(rows), first_row=first_row + rows.start, **{**options, **limit})
        with closing(batch):
            with closing(_Run(algorithm(batch, config, world), options, described, before_round)) as run:
                run.begin(saved, run_dir, resume)
                speed = run.to_the_end(report, evaluation.Monitor(env, options, run.learner))
            policy, players, steps, folder = run.learner.policy, run.learner.players(), run.learner.steps, run.folder
            del run
            gc.collect()  # The CUDA graphs must go before the process group does.
            found = evaluation.evaluate(env, options, players, config, batch, world)
    return Result(
        policy,
        *found.estimate,
        found.episodes,
        steps,
        speed,
        batch.backend,
        found.details,
        folder.path if folder else None,
    )


class _Run:
    def __init__(self, learner: Learner, options: dict[str, Any], described: dict[str, Any], before_round: Any) -> None:
        self.learner, self.world, self.before_round = learner, learner.world, before_round
        self.options, self.described = options, described
        self.folder: RunFolder | None = None  # Only rank 0 has it.
        self.saving, self.saved_steps = False, 0
        self.last_saved, self.save_took = time.monotonic(), 0.0

    def begin(self, saved: Checkpoint | None, run_dir: Any, resume: Any) -> None:
        learner = self.learner
        if saved:
            saved.check_env(learner.env)
            if not learner.env.savable:
                saved.check_options(self.described)
            learner.load(saved.tensors, saved.steps)
        else:
            with self._watching_for_divergence():
                learner.start()
            learner.rollout.stats.take()

        def open_folder() -> bytes:
            self.folder = RunFolder.open(run_dir, resume, learner.env.name, learner.steps)
            return b"saving" if self.folder else b""

        self.saving = bool(self.world.from_leader(open_folder))
        self._save()

    def to_the_end(self, report: Callable[[Progress], None] | None, monitor: evaluation.Monitor) -> float:
        """Returns the steps per second. Between reports the host reads nothing from the device."""
        learner, burst = self.learner, 1
        total, first, started = learner.rounds * learner.steps_in_a_round, learner.steps, time.perf_counter()
        speed, earlier = self.folder.last_speed_and_seconds() if self.folder else (math.nan, 0.0)
        with _deferred_signals(self.saving) as signals:
            while learner.steps < total:
                before = time.perf_counter()
                with self._watching_for_divergence():
                    for _ in range(burst := min(burst, (total - learner.steps) // learner.steps_in_a_round)):
                        if self.before_round:
                            self.before_round(learner.env, learner.steps)
                        learner.advance()
                    learner.env.check()
                if not learner.optimizer.healthy():
                    raise self._diverged()
                due = time.monotonic() - self.last_saved > max(SAVE_SECONDS, self.save_took / _MOST_TIME_SAVING)
                # Every rank must decide alike, so the clocks and the signals are added up too.
                summary, (stop, overdue, took) = self._gather([bool(signals), due, time.perf_counter() - before])
                seconds = time.perf_counter() - started
                speed = (learner.steps - first) / seconds
                if self.world.leads:
                    progress = monitor.progress(summary, learner.steps, total, speed, earlier + seconds)
                    if self.folder:
                        self.folder.log(progress)
                    if report:
                        report(progress)
                if stop or overdue or learner.steps == total:
                    self._save()
                if stop:
                    raise Interrupted(self._where("interrupted"))
                fitting = int(burst * REPORT_SECONDS * self.world.size / took)
                burst = max(1, min(fitting, 2 * burst, learner.rounds // _LEAST_REPORTS))
        return speed

    def _gather(self, votes: list[float]) -> tuple[Summary, list[float]]:
        stats = self.learner.rollout.stats
        totals = stats.take().sum(-1)
        numbers = self.world.sum(torch.cat([totals.flatten(), totals.new_tensor(votes)])).cpu()
        sums, counted = numbers.split([totals.numel(), len(votes)])
        return Summary.of(sums.view(totals.shape).tolist(), stats.names), counted.tolist()

    def _save(self) -> None:
        started, learner = time.monotonic(), self.learner
        if self.saving:
            checkpoint = Checkpoint.of(
                learner.env, learner.config, self.options, self.described, learner.steps, learner.state()
            )
            if self.folder:
                self.folder.save(checkpoint)
        self.saved_steps, self.last_saved = learner.steps, time.monotonic()
        self.save_took = self.last_saved - started

    def _where(self, what: str) -> str:
        kept = f". The checkpoint of step {self.saved_steps:,} is in {self.folder.path}" if self.folder else ""
        return f"{what} at step {self.learner.steps:,}{kept}"

    def _diverged(self) -> Diverged:
        advice = "Lower learning_rate, or look for a NaN or an infinity in the env's observations and rewards"
        return Diverged(f"{self._where('training diverged')}. {advice}")

    @contextmanager
    def _watching_for_divergence(self) -> Iterator[None]:
        """A policy that is no longer finite draws a bad action. So does a sound one in a row with no legal action."""
        try:
            yield
        except BadAction as error:
            if self.learner.task.masked and not self.learner.env.situation()["legal_mask"].any(-1).all():
                raise
            raise self._diverged() from error

    def close(self) -> None:
        if self.folder:
            self.folder.close()


@contextmanager
def _deferred_signals(wanted: bool) -> Iterator[list[int]]:
    """Notes Ctrl-C and SIGTERM, so that the run can stop between rounds. A second Ctrl-C stops it at once."""
    noted: list[int] = []
    times: list[float] = []

    def note(number: int, frame: object) -> None:
        times.append(time.monotonic())
        if number == signal.SIGINT and times[-1] - times[0] > 0.5:  # A launcher may pass on the same keypress.
            raise KeyboardInterrupt
        noted.append(number)

    ours = (signal.SIGINT, signal.SIGTERM) if wanted and threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in ours}
    try:
        yield noted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
