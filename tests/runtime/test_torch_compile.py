"""A user's own loop under torch.compile."""

import os

import pytest
import torch

import simulacrum

from ..helpers import assert_same, make

# Inductor needs a C++ compiler, and takes many seconds to start.
COMPILER = "inductor" if os.environ.get("SIMULACRUM_INDUCTOR") else "aot_eager"


def loop(env, obs, out):
    """The first step's result is dropped, and the last two have the same input."""
    env.step((obs[:, 2] > 0).long())
    actions = (obs[:, 3] > 0).long()
    first, second = env.step(actions, out), env.step(actions)
    return second.obs, first.reward + second.reward, first.info["final_obs"] * 2, second.truncated


@pytest.mark.parametrize("backend", ["simd", "torch"])
def test_steps_compile_into_one_graph(backend):
    torch.compiler.reset()
    compiled, results = torch.compile(loop, backend=COMPILER, fullgraph=True), []
    for run in (compiled, loop, compiled):
        env, store = make("cartpole", 9, backend, max_steps=4), torch.zeros(2, 9, 4)
        (obs, _), out = env.reset(seed=0), env.buffers(obs=store[1])
        for _ in range(3):
            obs, *rest = run(env, obs, out)
        results.append([obs, rest, store, env.state_dict()])
    assert_same([results[0], results[2]], [results[1]] * 2)
    assert results[0][3]["episodes"].tolist() == [2] * 9


@pytest.mark.parametrize("form", ["dict", "tuple", "step"])
def test_every_form_of_out_compiles(form):
    torch.compiler.reset()
    env, twin, actions = make("leduc", 5, "simd"), make("leduc", 5, "simd"), torch.ones(5).long()
    env.reset(seed=0), twin.reset(seed=0)
    step = env.buffers().step
    out = {"dict": {"obs": step.obs}, "tuple": (*step[:4], step.info["final_obs"]), "step": step}[form]
    got = torch.compile(lambda x: env.step(x, out), backend=COMPILER, fullgraph=True)(actions)
    assert_same([got, step.obs], [expected := twin.step(actions), expected.obs])


def test_our_other_calls_run_between_graphs():
    def play(env, stats, buffer, obs, info):
        actions = simulacrum.legal.sample_logits(obs[:, :3] * 2, info["legal_mask"], torch.arange(5)).actions
        stats.update(step := env.step(actions))
        buffer.add_step(obs, actions, step)
        return step.obs, step.info

    results = []
    for run in (torch.compile(play, backend=COMPILER), play):
        env, buffer = make("leduc", 5, "simd"), simulacrum.ReplayBuffer(99)
        stats, seen = simulacrum.EpisodeStats(env), env.reset(seed=0)
        for _ in range(8):
            seen = run(env, stats, buffer, *seen)
        results.append([seen, stats.take(), vars(buffer[:])])
    assert_same(*results)
    with pytest.raises(ValueError, match="row 0: 7 is out of range"):
        torch.compile(lambda x: env.step(x + 7), backend=COMPILER)(torch.zeros(5).long())
