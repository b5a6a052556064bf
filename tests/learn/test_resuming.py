"""A resumed run is the same run, or is refused."""

import argparse
import functools
import json
import logging
import shutil

import gymnasium
import pytest
import torch

import simulacrum
from simulacrum.learn import dqn, ppo
from simulacrum.learn.checkpoints import Checkpoint
from simulacrum.learn.config import DQNConfig
from simulacrum.learn.fingerprints import fingerprint
from simulacrum.learn.loading import load_policy

from ..helpers import ROOT, run_python
from .games import TINY, Clock, variant


class Shaped(Clock):
    def __init__(self, n, *, shape=abs, **base):
        super().__init__(n, **base)
        self.shape = shape

    def reward(self, actions):
        return self.shape(actions.float()[:, None])[:, 0]


def layer(weight):
    linear = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    linear.weight.fill_(weight)
    return torch.nn.Sequential(linear)


def with_global(scale):
    return eval("lambda x: SCALE * x", {"SCALE": scale})


SHAPES = {
    "code": lambda scale: (lambda x: x) if scale == 1 else (lambda x: -x),
    "closure": lambda scale: lambda x: scale * x,
    "default": lambda scale: lambda x, scale=scale: scale * x,
    "global": with_global,
    "helper": lambda scale: lambda x, inner=[with_global(scale)]: inner[0](x),  # noqa: B008
    "partial": lambda scale: functools.partial(lambda scale, x: scale * x, torch.tensor(scale)),
    "module": layer,
    "method": lambda scale: layer(scale).forward,
}


@pytest.mark.parametrize("kind", SHAPES)
def test_a_function_or_module_must_be_the_same(kind, tmp_path):
    ppo.train(Shaped, TINY, run_dir=tmp_path, shape=SHAPES[kind](1), backend="torch")
    before = (tmp_path / "checkpoint.safetensors").read_bytes()
    for options in ({"shape": SHAPES[kind](2)}, {}):
        with pytest.raises(ValueError, match="shape"):
            ppo.train(Shaped, resume=tmp_path, steps=96, backend="torch", **options)
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == before
    assert ppo.train(Shaped, resume=tmp_path, steps=96, shape=SHAPES[kind](1), backend="torch").steps == 96


def test_fingerprints_are_the_same_in_another_process():
    values = "[make(1) for make in SHAPES.values()], Shaped, lambda x: x in {'a', 'b', 'c'}"
    script = f"from tests.learn.test_resuming import *; print(json.dumps(fingerprint(({values}))))"
    assert json.loads(run_python("-c", script, PYTHONHASHSEED="1").stdout) == fingerprint(eval(values))


def test_before_round_must_be_the_same_but_may_log(tmp_path):
    def hook(level, resuming):
        arguments, log, logger = argparse.Namespace(level=level, resuming=resuming), [], logging.getLogger(__name__)

        def before_round(env, steps):
            logger.debug("level %s", arguments.level)
            log.append(steps)

        return before_round

    def resume(**options):
        return ppo.train(Clock, report=print, resume=tmp_path, steps=96, backend="torch", **options)

    ppo.train(Clock, TINY, run_dir=tmp_path, before_round=hook(1, False), backend="torch")
    with pytest.raises(ValueError, match="trained with before_round, so pass that again"):
        resume()
    with pytest.raises(ValueError, match=r"other code or values in before_round\.arguments\.level"):
        resume(before_round=hook(2, True))
    resume(before_round=hook(1, True))
    resume(allow_changed=["before_round"])
    with pytest.raises(ValueError, match="trained without this before_round"):
        resume(before_round=hook(1, True))


def test_a_curriculum_that_counts_must_go_on_from_its_count(tmp_path):
    class Curriculum:
        def __init__(self):
            self.level = 0

        def __call__(self, env, steps):
            self.level += 1

    first = Curriculum()
    ppo.train(Clock, TINY, run_dir=tmp_path, before_round=first, backend="torch")
    with pytest.raises(ValueError, match=r"before_round\.level"):
        ppo.train(Clock, resume=tmp_path, before_round=Curriculum(), backend="torch")
    ppo.train(Clock, resume=tmp_path, before_round=first, backend="torch")


def test_the_rules_and_the_time_limit_must_be_the_same(tmp_path):
    ppo.train(variant(), TINY, run_dir=tmp_path, train_limit=2, max_steps=3, backend="torch")
    with pytest.raises(ValueError, match="max_steps = 3, and cannot resume with 5"):
        ppo.train(variant(), resume=tmp_path, max_steps=5, backend="torch")
    with pytest.raises(ValueError, match="other code or values in rules"):
        ppo.train(variant(reward=lambda self, actions: -actions.float()), resume=tmp_path, backend="torch")
    ppo.train(variant(paint=lambda *_: None), resume=tmp_path, backend="torch")


def test_a_vector_envs_time_limit_and_size_must_be_the_same(tmp_path):
    def env(limit):
        return gymnasium.make_vec("CartPole-v1", 8, "sync", max_episode_steps=limit)

    with pytest.raises(ValueError, match="num_envs is 4, but the vector env gives 8"):
        ppo.train(env(3), TINY, num_envs=4)
    ppo.train(env(3), TINY, run_dir=tmp_path)
    with pytest.raises(ValueError, match="other code or values in env"):
        ppo.train(env(4), resume=tmp_path)
    assert ppo.train(env(3), resume=tmp_path, steps=96).steps == 96


def test_a_longer_dqn_run_does_not_explore_again(tmp_path):
    config = DQNConfig(steps=1280, warmup=64, episodes=8, gamma=0.0, learning_rate=0.03, final_epsilon=0.0, hidden=8)
    dqn.train(Clock, config, run_dir=tmp_path, backend="torch")
    reports = []
    dqn.train(Clock, None, reports.append, steps=8192, resume=tmp_path, backend="torch")
    assert {x.mean_return for x in reports if x.episodes} == {4}


def test_a_mixed_run_of_version_1_loads_by_name_and_resumes_as_version_2(tmp_path):
    """Release 0.2.0 wrote the file, and it must never be made again."""
    shutil.copy(ROOT / "tests/data/mixed-checkpoint-1.safetensors", tmp_path / "checkpoint.safetensors")
    env = simulacrum.make(["pendulum"], 2, observation_size=4, backend="torch")
    env.step(load_policy(tmp_path, env)(*env.reset(seed=0)))
    ppo.train(["cartpole", "pendulum"], resume=tmp_path, steps=96, backend="torch")
    saved = Checkpoint.read(tmp_path)
    assert (saved.steps, saved.planned_steps, list(saved.members)) == (96, 64, ["cartpole", "pendulum"])
