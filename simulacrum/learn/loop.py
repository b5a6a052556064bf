"""A training run from start to score, whatever the algorithm: reports, checkpoints, interrupts and resuming."""

import gc
import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch

from simulacrum.envs import registry
from simulacrum.errors import BadAction
from simulacrum.learn import checkpoints, evaluation
from simulacrum.learn.checkpoints import Checkpoint
from simulacrum.learn.config import Config, PPOConfig
from simulacrum.learn.defaults import defaults_for
from simulacrum.learn.diagnostics import mean
from simulacrum.learn.distributed import join_process_group
from simulacrum.learn.evaluation import ScoreDetails
from simulacrum.learn.interrupts import deferred_signals
from simulacrum.learn.keywords import split_keywords, suggesting_names, take_own_keyword, vector_env_of
from simulacrum.learn.learner import Learner
from simulacrum.learn.network_choice import as_saved, is_recurrent, loaded
from simulacrum.learn.origin import Origin
from simulacrum.learn.policy import Policy
from simulacrum.learn.rollout import check_has_legal_actions
from simulacrum.learn.runs import NEW_FOLDER, Progress, RunDir, RunFolder
from simulacrum.learn.seats import check_agents, check_rewards_do_not_cancel
from simulacrum.learn.tensorboard import can_continue_events, check_tensorboard
from simulacrum.runtime.env import Env
from simulacrum.runtime.episodes import Summary
from simulacrum.runtime.factory import EnvSource, make
from simulacrum.support.devices import resolve_device

__all__ = ["NEW_FOLDER", "Diverged", "Interrupted", "Progress", "Result", "train"]

CHECK_SECONDS = 0.25  # Between looks at the signals, the clock and the weights.
SAVE_SECONDS = 5.0
_MIN_LINES = 50
_MAX_STEPS_BETWEEN_LINES = 2**20
_MAX_SAVING_FRACTION = 0.03  # Of the run's time.


class Result(NamedTuple):
    """What `train` returns."""

    policy: Policy
    mean_return: float  # Of the finished policy, over whole episodes that it was not trained on.
    standard_error: float
    episodes: int  # How many of those were played.
    steps: int  # Env steps of training.
    steps_per_second: float
    backend: str
    details: ScoreDetails  # Scores by seat, by opponent or by env, and whether episodes were cut or scoring failed.
    run_dir: Path | None


class Diverged(RuntimeError):
    """The weights have become infinite or NaN."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended the run, after its checkpoint was written."""


def train(
    algorithm: Callable[..., Learner],
    env: EnvSource,
    config: Config,
    report: Callable[[Progress], None] | None,
    *,
    run_dir: RunDir = None,
    resume: str | Path | None = None,
    allow_changed: str | Collection[str] = (),
    distributed: bool = False,
    before_round: Callable[[Env, int], None] | None = None,
    **options: Any,
) -> Result:
    """Trains any algorithm. `ppo.train` describes the arguments."""
    if isinstance(resume, bool):
        raise TypeError(f"resume is the folder of the run to continue, or None for a new run; got {resume}")
    env = registry.pinned(env)  # Editing the rules' file during a run must not change the game that is scored.
    code = {name: take_own_keyword(env, options, name) for name in ("network", "loss")}
    code["network"] = loaded(code["network"])
    if code["loss"] is not None and config.algorithm != "ppo":
        raise TypeError("loss is for PPO; DQN's own cannot be replaced")
    tensorboard = bool(take_own_keyword(env, options, "tensorboard"))
    if tensorboard:
        check_tensorboard(has_folder=run_dir is not None or resume is not None)
    config, options = split_keywords(env, config, options)
    device = options["device"] = resolve_device(options.get("device", "cpu"))
    with join_process_group(device, distributed) as process_group, torch.inference_mode(False), torch.no_grad():
        saved = checkpoints.read_on_all_ranks(resume, process_group) if resume is not None else None
        if (vector_env := vector_env_of(env, options)) is not None:
            config = _with_num_envs(config, vector_env.num_envs * process_group.size)
        if saved:
            filled = saved.resumed_config(config)
            options = saved.options | options
            code["network"] = as_saved(saved.network, code["network"])
        else:
            with suggesting_names(env, config, options):
                recurrent = is_recurrent(code["network"])
                filled = config.filled(defaults_for(config.algorithm, env, options, config.num_envs, recurrent))
            if isinstance(config, PPOConfig) and isinstance(filled, PPOConfig) and config.minibatches is None:
                # A default must fit the sizes that the user chose. A recurrent network takes whole rows.
                most = filled.num_envs // process_group.size * (1 if recurrent else filled.horizon)
                filled = filled.replace(minibatches=max(1, min(filled.minibatches, most)))

        rows = process_group.rows_of(filled.num_envs)
        first_row = options.pop("first_row", 0) + rows.start
        origin = Origin(env, options, {**code, "before_round": before_round})
        training_options = dict(options)
        if isinstance(filled, PPOConfig) and filled.train_limit:
            training_options["max_steps"] = filled.train_limit
        with saved.explaining_saved_options() if saved else nullcontext(), suggesting_names(env, config, options):
            batch = make(env, len(rows), first_row=first_row, **training_options)

        with closing(batch):
            if not saved:  # A resumed run goes on with the agents that it has.
                check_agents(batch.interface)
            given_code = {name: value for name, value in code.items() if value is not None}
            with closing(_Run(algorithm(batch, filled, process_group, **given_code), origin, before_round)) as run:
                if saved:
                    run.load(saved, [allow_changed] if isinstance(allow_changed, str) else allow_changed)
                else:
                    run.start()
                run.open_folder(run_dir, resume, tensorboard)
                steps_per_second = run.train(report, evaluation.Monitor(env, options, run.learner))
            policy = run.learner.policy
            players = run.learner.players()
            steps = run.learner.steps
            folder = run.folder
            del run
            gc.collect()  # The learner's CUDA graphs must go before the process group does.
            evaluated = evaluation.evaluate(env, options, players, filled, batch, process_group)
    return Result(
        policy=policy,
        mean_return=evaluated.estimate.mean,
        standard_error=evaluated.estimate.standard_error,
        episodes=evaluated.episodes,
        steps=steps,
        steps_per_second=steps_per_second,
        backend=batch.backend,
        details=evaluated.details,
        run_dir=folder.path if folder else None,
    )


def _with_num_envs(config: Config, num_envs: int) -> Config:
    if config.num_envs not in (None, num_envs):
        raise ValueError(f"num_envs is {config.num_envs}, but the vector env gives {num_envs}; leave num_envs unset")
    return config.replace(num_envs=num_envs)


class _Status(NamedTuple):
    """What all ranks together have noticed since they last looked."""

    interrupted: bool
    save_is_due: bool
    mean_seconds: float


class _Run:
    def __init__(self, learner: Learner, origin: Origin, before_round: Callable[[Env, int], None] | None) -> None:
        self.learner = learner
        self.process_group = learner.process_group
        self.origin = origin
        self.before_round = before_round
        self.folder: RunFolder | None = None  # Only rank 0 has it.
        self.saves_checkpoints = False
        self.saved_steps = 0
        self.last_save_time = time.monotonic()
        self.last_save_seconds = 0.0

    def start(self) -> None:
        learner = self.learner
        with self._watching_for_divergence():
            learner.start()
        learner.rollout.stats.take()  # The warm-up is not logged.
        learner.rollout.take_extra_totals()
        check_rewards_do_not_cancel(learner.env.interface, learner.rollout.reward)

    def load(self, saved: Checkpoint, allow_changed: Collection[str]) -> None:
        def on_leader() -> bytes:  # The checkpoint describes rank 0's functions, and others' may hold their own rank.
            saved.check_same_run(self.learner, self.origin, allow_changed)
            return b""

        self.process_group.broadcast_from_leader(on_leader)
        self.learner.load(saved.tensors, saved.steps, saved.planned_steps)

    def open_folder(self, run_dir: RunDir, resume: str | Path | None, tensorboard: bool) -> None:
        def on_leader() -> bytes:
            self.folder = RunFolder.open(run_dir, resume, self.learner.env.name, self.learner.steps)
            if self.folder:
                self.folder.write_config(self._resolved_config())
                if tensorboard or can_continue_events(self.folder.path):
                    self.folder.add_tensorboard()
            return b"saving" if self.folder else b""

        self.saves_checkpoints = bool(self.process_group.broadcast_from_leader(on_leader))
        self._save()

    def _resolved_config(self) -> dict[str, object]:
        learner = self.learner
        return {
            "algorithm": learner.config.algorithm,
            "env": learner.env.name,
            "env_options": self.origin.described,
            "network": learner.policy.network_name,
            **self.origin.function_names,
            **learner.config.given(),
            "device": str(learner.env.device),
            "backend": learner.env.backend,
            "processes": self.process_group.size,
        }

    def train(self, report: Callable[[Progress], None] | None, monitor: evaluation.Monitor) -> float:
        """Runs the remaining rounds, and returns the steps per second. Between checks nothing waits for the device."""
        learner = self.learner
        total_steps = learner.rounds * learner.steps_per_round
        first_step = learner.steps
        started = time.perf_counter()
        speed, earlier_seconds = self.folder.last_speed_and_seconds() if self.folder else (math.nan, 0.0)
        rounds_between_checks = 1
        with deferred_signals(self.saves_checkpoints) as signals:
            while learner.steps < total_steps:
                line_step = self._next_line_step()
                rounds = min(rounds_between_checks, (line_step - learner.steps) // learner.steps_per_round)
                rounds_started = time.perf_counter()
                self._run_rounds(rounds)
                status = self._gather_status(bool(signals), time.perf_counter() - rounds_started)

                seconds = time.perf_counter() - started
                speed = (learner.steps - first_step) / seconds
                if learner.steps == line_step:
                    episodes, diagnostics = self._gather_line()
                    if self.process_group.is_leader:
                        progress = monitor.progress(
                            episodes, diagnostics, total_steps, speed, earlier_seconds + seconds
                        )
                        if self.folder:
                            self.folder.log(progress)
                        if report:
                            report(progress)
                if status.interrupted or status.save_is_due or learner.steps == total_steps:
                    self._save()
                if status.interrupted:
                    raise Interrupted(self._stop_message("interrupted"))

                rounds_that_fit = int(rounds * CHECK_SECONDS / status.mean_seconds)
                rounds_between_checks = max(1, min(rounds_that_fit, 2 * rounds_between_checks))
        return speed

    def _next_line_step(self) -> int:
        """The log has a line after the first round, after the last, and at even gaps, whatever the clock says."""
        learner = self.learner
        size = learner.steps_per_round
        gap = -(-learner.config.log_every // size)
        if not gap:  # From the run's first length, so that lengthening it does not move the lines.
            gap = max(1, min(learner.planned_steps // _MIN_LINES, _MAX_STEPS_BETWEEN_LINES) // size)
        done = learner.steps // size
        return size * min(learner.rounds, (done // gap + 1) * gap if done else 1)

    def _gather_line(self) -> tuple[Summary, dict[str, float]]:
        """The episodes since the last line, the latest round's figures and the extras' means, over all ranks."""
        rollout = self.learner.rollout
        totals = rollout.stats.take().sum(-1)
        summed = self.process_group.all_reduce(torch.cat([totals.flatten(), rollout.take_extra_totals()])).cpu()
        episodes = Summary.of(summed[: totals.numel()].view(totals.shape).tolist(), rollout.stats.names)
        extras = summed[totals.numel() :].view(-1, 2).tolist()
        means = {f"info/{name}": mean(*pair) for name, pair in zip(rollout.logged_extras, extras, strict=True)}
        return episodes, self.learner.diagnostics() | means

    def _run_rounds(self, rounds: int) -> None:
        learner = self.learner
        with self._watching_for_divergence():
            for _ in range(rounds):
                if self.before_round:
                    self.before_round(learner.env, learner.steps)
                learner.advance()
            learner.env.check()
        if not learner.optimizer.is_finite():
            raise self._diverged()

    def _gather_status(self, interrupted: bool, seconds: float) -> _Status:
        """Every rank must decide alike, so the signals and the clocks are summed over them."""
        save_interval = max(SAVE_SECONDS, self.last_save_seconds / _MAX_SAVING_FRACTION)
        save_is_due = time.monotonic() - self.last_save_time > save_interval
        own = torch.tensor([interrupted, save_is_due, seconds], dtype=torch.float64, device=self.process_group.device)
        ranks_interrupted, ranks_due, summed_seconds = self.process_group.all_reduce(own).tolist()
        return _Status(
            interrupted=ranks_interrupted > 0,
            save_is_due=ranks_due > 0,
            mean_seconds=summed_seconds / self.process_group.size,
        )

    def _save(self) -> None:
        started = time.monotonic()
        learner = self.learner
        if self.saves_checkpoints:
            checkpoint = Checkpoint.of(learner, self.origin)
            if self.folder:
                self.folder.save(checkpoint)
        self.saved_steps = learner.steps
        self.last_save_time = time.monotonic()
        self.last_save_seconds = self.last_save_time - started

    def _stop_message(self, reason: str) -> str:
        message = f"{reason} at step {self.learner.steps:,}"
        if self.folder:
            message += f". The checkpoint of step {self.saved_steps:,} is in {self.folder.path}"
        return message

    def _diverged(self) -> Diverged:
        advice = "Lower learning_rate, or look for a NaN or an infinity in the env's observations and rewards"
        if self.learner.runs_users_code:
            advice += ", and in your own network or loss"
        return Diverged(f"{self._stop_message('training diverged')}. {advice}")

    @contextmanager
    def _watching_for_divergence(self) -> Iterator[None]:
        """A diverged policy samples an invalid action. So does a sound one in a row that has no legal action."""
        try:
            yield
        except BadAction as error:
            check_has_legal_actions(self.learner.env)
            raise self._diverged() from error

    def close(self) -> None:
        if self.folder:
            self.folder.close()
