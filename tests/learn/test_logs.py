"""What a run writes down about itself."""

import csv
import json
import math

import pytest
import torch

from simulacrum.learn import dqn, loop, ppo
from simulacrum.learn.config import DQNConfig, PPOConfig

from .games import TINY, Clock, variant
from .test_networks import learner_for, sharpened

FIGURES = ["policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "explained_variance", "learning_rate"]


def log_of(folder):
    with (folder / "log.csv").open() as file:
        return [{name: float(cell or "nan") for name, cell in row.items()} for row in csv.DictReader(file)]


@pytest.mark.parametrize("game", ["continuous", "self-play", "mixed", "idle steps"])
def test_each_figure_is_its_definition(game):
    batches = []

    def keep(batch, config):
        log_ratio = batch.distribution.log_prob(batch.actions) - batch.old_log_prob
        columns = log_ratio, batch.distribution.entropy(), batch.advantages, batch.values, batch.old_values
        batches.append([x.detach() for x in (*columns, batch.value_targets, batch.on_policy, batch.valid)])
        return ppo.ppo_loss(batch, config), {"two": 2, "size": torch.tensor(float(len(batches)))}

    learner = sharpened(learner_for(game, "mlp", keep, epochs=2, learning_rate=0.03, steps=10**4))
    learner.advance()
    log_ratio, entropy, advantages, values, old_values, targets, on_policy, valid = map(
        torch.cat, zip(*batches[2:], strict=True)
    )
    ratio = log_ratio.exp()
    surrogate = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    expected = {
        "policy_loss": -surrogate[on_policy].mean(),
        "value_loss": 0.5 * (values - targets)[valid].square().sum(1).mean(),
        "entropy": entropy[on_policy].mean(),
        "approx_kl": (ratio - 1 - log_ratio)[on_policy].mean(),
        "clip_fraction": ((ratio - 1).abs() > 0.2)[on_policy].float().mean(),
        "explained_variance": 1 - (targets - old_values)[valid, 0].var() / targets[valid, 0].var(),
        "loss/two": 2,
        "loss/size": 3.5,
        "learning_rate": 0.03,
    }
    assert learner.diagnostics() == pytest.approx({name: float(x) for name, x in expected.items()}, rel=1e-3, abs=1e-6)


def test_the_first_line_is_of_the_first_update_and_the_folder_has_every_setting(tmp_path):
    ppo.train(Clock, TINY.replace(steps=32 * 400, minibatches=1), run_dir=tmp_path, backend="torch", max_steps=3)
    first, *_, last = log = log_of(tmp_path)
    assert list(first)[6:] == FIGURES and [row["steps"] for row in log[:3]] == [32, 8 * 32, 16 * 32]
    assert first["entropy"] == pytest.approx(math.log(2), abs=1e-3) and first["approx_kl"] < 1e-7
    assert first["learning_rate"] == 3e-3 and last["learning_rate"] == pytest.approx(3e-3 / 400)
    assert sum(row["episodes"] for row in log) == 8 * ((4 * 401) // 3 - 1)

    config = json.loads((tmp_path / "config.json").read_text())
    assert config.keys() >= set(PPOConfig.names()) and None not in config.values()
    assert (config["network"], config["env_options"], config["gamma"]) == ("mlp", {"max_steps": 3}, 0.99)


def without_the_clock(log):
    return [{name: str(x) for name, x in row.items() if "second" not in name} for row in log]


@pytest.mark.parametrize("env", ["cartpole", "leduc"])
def test_the_log_is_the_same_whatever_the_clock_says_and_wherever_a_run_is_stopped(env, tmp_path, monkeypatch):
    config = TINY.replace(steps=32 * 12, log_every=100)
    ppo.train(env, config, run_dir=tmp_path / "whole", backend="torch")

    def stop_between_two_lines(run, rounds):
        if run.learner.steps == 32 * 6:
            raise KeyboardInterrupt
        run_rounds(run, rounds)

    run_rounds = loop._Run._run_rounds
    for name, value in {"CHECK_SECONDS": 0, "SAVE_SECONDS": 0, "_MAX_SAVING_FRACTION": 1e9}.items():
        monkeypatch.setattr(loop, name, value)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop._Run, "_run_rounds", stop_between_two_lines)
        ppo.train(env, config, run_dir=tmp_path / "parts", backend="torch")
    ppo.train(env, resume=tmp_path / "parts", backend="torch")
    whole = log_of(tmp_path / "whole")
    assert [row["steps"] for row in whole] == [32, 128, 256, 384]
    assert without_the_clock(log_of(tmp_path / "parts")) == without_the_clock(whole)


@pytest.mark.parametrize(
    ("algorithm", "config"), [(ppo, TINY), (dqn, DQNConfig(steps=64, num_envs=8, horizon=4, warmup=8))]
)
def test_the_envs_extras_are_averaged(algorithm, config, tmp_path):
    def step(self, actions):
        extras = {"time": self.t, "=a,b": (self.t == 3)[:, None].expand(-1, 2), "wide": torch.zeros(self.n, 65)}
        return actions.float(), self.t < 0, None, extras | {"at the end": torch.where(self.t == 3, 7, math.nan)}

    algorithm.train(variant(_step_impl=step), config, episodes=8, run_dir=tmp_path, backend="torch")
    for row in log_of(tmp_path):
        means = {name: value for name, value in row.items() if name.startswith("info/")}
        assert means == {"info/time": 1.5, "info/=a,b": 0.25, "info/at the end": 7} and row["value_loss"] > 0


def test_a_log_without_the_figures_keeps_its_lines(tmp_path):
    ppo.train(Clock, TINY, run_dir=tmp_path, backend="torch")
    old = "steps,seconds,steps_per_second,episodes,mean_return,mean_length\n32,1,32,8,1.5,4\n64,2,32,8,2.5,4\n"
    (tmp_path / "log.csv").write_text(old)
    ppo.train(Clock, resume=tmp_path, steps=96, backend="torch")
    log = log_of(tmp_path)
    assert [row["mean_return"] for row in log[:2]] == [1.5, 2.5]
    assert [math.isnan(row["entropy"]) for row in log] == [True, True, False]


def test_tensorboard_gets_the_log(tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    reports = []
    ppo.train(Clock, TINY, reports.append, run_dir=tmp_path, tensorboard=True, backend="torch")
    events = accumulator.EventAccumulator(str(tmp_path)).Reload()
    assert set(events.Tags()["scalars"]) == reports[0].as_dict().keys() - {"steps"}
    expected = [(x.steps, pytest.approx(x.diagnostics["entropy"])) for x in reports]
    assert [(event.step, event.value) for event in events.Scalars("entropy")] == expected
    ppo.train(Clock, resume=tmp_path, steps=96, backend="torch")
    assert [event.step for event in events.Reload().Scalars("entropy")] == [32, 64, 96]
    with pytest.raises(ValueError, match="needs run_dir"):
        ppo.train(Clock, TINY, tensorboard=True)


def test_an_own_loss_is_what_is_minimised():
    def prefers_nothing(batch, config):
        return -batch.distribution.log_prob(torch.zeros_like(batch.actions)).mean() + 0 * batch.obs.sum()

    def shrinks(batch, config):
        return sum(x.square().sum() for x in batch.networks[1].parameters())

    config = TINY.replace(steps=3200, learning_rate=0.05)
    assert ppo.train(Clock, config, loss=prefers_nothing, backend="torch").mean_return == 0
    critic = ppo.train(Clock, config, loss=shrinks, backend="torch").policy.critics[0]
    assert max(x.abs().max() for x in critic.parameters()) < 0.01
    with pytest.raises(TypeError, match="one number that has a gradient"):
        ppo.train(Clock, TINY, loss=lambda batch, config: batch.values, backend="torch")
