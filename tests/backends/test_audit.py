"""The guard on outside tensors, the audit of a live run, and the check before first use."""

import os
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

import simulacrum
from simulacrum import BatchedEnv, KernelMismatch, legal
from simulacrum.backends import audit, fused
from simulacrum.fuser.tracing import trace
from simulacrum.support import cuda_graphs

from ..helpers import TRITON, assert_same, make


def game(reward, start=lambda: 0):
    class Counter(BatchedEnv):
        action_space = Discrete(3)

        def __init__(self, n, **base):
            super().__init__(n, **base)
            self.x = torch.zeros(n, dtype=torch.int64, device=self.device)
            self.start = start()

        def _reset_instances(self, mask):
            self.x = torch.where(mask, self.start, self.x)

        def _step_impl(self, actions):
            self.x = self.x + actions
            return reward(self, actions).float(), self.x < 0

        def observe(self):
            return self.x[:, None].float()

        def state_tensors(self):
            return {"x": self.x}

    return Counter


def started(rules, n=5, backend="simd", **options):
    env = make(rules, n, backend, **options)
    env.reset(seed=0)
    return env


def run(env, steps):
    actions = torch.ones(env.num_envs, dtype=torch.int64, device=env.device)
    for _ in range(steps):
        result = env.step(actions)
    return result


@pytest.fixture
def scale(monkeypatch):
    """A setting that no search of Python's objects finds."""
    monkeypatch.setenv("SCALE", "1")
    return lambda: int(os.environ["SCALE"])


def test_a_difference_names_the_step_row_and_field_and_loses_nothing(scale, monkeypatch):
    env = started(game(lambda self, a: torch.where(self.seeds == 3, scale() * a, a)))
    env.reset(seed=torch.arange(5))
    run(env, 3000)
    monkeypatch.setenv("SCALE", "2")
    message = r"at step 4,096, the simd kernel .*: reward in row 3: got 1.0, expected 2.0. The likely cause"
    for _ in range(2):
        with pytest.raises(KernelMismatch, match=message):
            run(env, 7000)
        assert env.state_dict()["x"].tolist() == [4095] * 5
    monkeypatch.setenv("SCALE", "1")
    assert run(env, 1).obs[0] == 4096


def test_a_changed_setting_is_caught_even_if_no_row_has_come_to_it():
    settings = SimpleNamespace(prize=1)
    env = started(game(lambda self, a: (self.x > 10**6) * settings.prize))
    run(env, 3000)
    settings.prize = 2
    with pytest.raises(KernelMismatch, match=r"at step 4,096.*'settings' changed after `make`"):
        run(env, 7000)


def test_changes_that_the_step_does_not_see_are_let_be():
    settings = SimpleNamespace(start=0, prize=1, frames=0)
    rules = game(lambda self, a: a * settings.prize + self.start, start=lambda: settings.start)
    env = started(rules)
    for _ in range(10):
        settings.start += 1  # As before making a second env.
        settings.frames += 1
        assert run(env, 1000).reward[0] == 1


@pytest.mark.parametrize("backend", ["simd", TRITON])
@pytest.mark.parametrize("audits", [True, False])
def test_a_changed_outside_tensor_stops_the_very_next_call(backend, audits):
    weight = torch.ones(())
    env = started(game(lambda self, a: weight * a), backend=backend, audit=audits)
    run(env, 2)
    weight.fill_(5)
    for call in (lambda: run(env, 1), env.reset):
        with pytest.raises(KernelMismatch, match=r"at step 3, the tensor '\w+' has changed"):
            call()
    assert env.state_dict()["x"].tolist() == [2] * 5
    weight.fill_(1)
    assert run(env, 1).obs[0] == 3


def test_an_inference_tensor_is_left_to_the_audit():
    with torch.inference_mode():
        weight = torch.ones(())
        env = started(game(lambda self, a: weight * a))
        run(env, 2)
        weight.fill_(5)
        with pytest.raises(KernelMismatch, match="at step 128"):
            run(env, 200)


def test_audits_can_be_turned_off(scale, monkeypatch):
    env = started(game(lambda self, a: scale() * a), audit=False)
    monkeypatch.setenv("SCALE", "2")
    assert run(env, 200).reward[0] == 1


def test_a_bad_action_on_an_audited_step_is_the_usual_error_and_the_audit_still_comes(scale, monkeypatch):
    env = started(game(lambda self, a: scale() * a))
    with pytest.raises(ValueError, match="bad action in row 2"):
        env.step(torch.tensor([0, 0, 7, 0, 0]))
    monkeypatch.setenv("SCALE", "2")
    with pytest.raises(KernelMismatch, match="at step 2,"):
        run(env, 2)


def test_a_large_batch_is_audited_in_turns(scale, monkeypatch):
    monkeypatch.setattr(trace, "_MAX_CHECKED_BYTES", 64 * 50)
    env = started(game(lambda self, a: torch.where(self.seeds == 140, scale() * a, a)), n=150)
    env.reset(seed=torch.arange(150))
    monkeypatch.setenv("SCALE", "2")
    with pytest.raises(KernelMismatch, match=r"at step 4,096.*row 140"):
        run(env, 5000)


def test_a_mixed_batch_is_audited_before_any_member_steps(scale, monkeypatch):
    env = simulacrum.make({"pole": "cartpole", "counter": game(lambda self, a: scale() + a)}, 6)
    env.reset(seed=0)
    before = env.state_dict()
    monkeypatch.setenv("SCALE", "2")
    with pytest.raises(KernelMismatch, match="at step 1,"):
        env.step(env.sample_actions())
    assert_same(env.state_dict(), before)


def test_an_audit_leaves_the_process_as_it_was():
    env = started("forager", 64)
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist(), torch.get_num_threads()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            run(env, 70)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (random.getstate(), np.random.get_state()[1].tolist(), torch.get_num_threads()) == before[1:]


@pytest.mark.gpu
@pytest.mark.parametrize("in_a_graph", [False, True])
def test_a_gpu_audits_where_it_waits_and_never_in_a_step(scale, monkeypatch, in_a_graph):
    env = started(game(lambda self, a: scale() + a), backend="triton")
    actions, out = torch.ones(5, dtype=torch.int64, device=env.device), env.buffers()
    monkeypatch.setenv("SCALE", "2")
    if in_a_graph:
        cuda_graphs.capture([lambda: env.step(actions, out=out)], env.device)[0].replay()
    else:
        env.step(actions)
    assert env.state_dict()["x"].tolist() == [1] * 5
    with pytest.raises(KernelMismatch, match=r"the triton kernel .*reward in row 0"):
        env.check()
    monkeypatch.setenv("SCALE", "1")
    env.check()
    assert env.state_dict()["x"].tolist() == [1] * 5


@pytest.mark.parametrize("n", [1, 1000, 10**6])
def test_the_schedule_has_an_audit_soon_after_any_early_step_and_never_ends(n):
    steps = [audit.next_audit(0, n)]
    while steps[-1] < 10**7:
        steps.append(audit.next_audit(steps[-1], n))
    assert steps[0] == 1 and len([step for step in steps if 3000 < step <= 10_000]) == 2
    assert max(np.diff(steps)) <= 2**19


def test_a_kernel_that_was_compared_on_no_step_is_not_recorded_as_checked(monkeypatch):
    def raises_in_most_rows(self, a):
        return torch.zeros(1)[(self.seeds != 0).long()]

    checks = []
    check = fused.check_against_rules
    monkeypatch.setattr(fused, "check_against_rules", lambda *args: checks.append(check(*args)) or checks[-1])
    for _ in range(2):
        make(game(raises_in_most_rows), 5, "simd")
    assert checks == [False, False]


@pytest.mark.parametrize("given", ["buffers", "dict"])
def test_autograd_notices_a_step_into_tensors_that_it_saved(backend, given):
    env = started("cartpole", 4, backend)
    out = env.buffers() if given == "buffers" else {"obs": torch.empty(4, 4, device=env.device)}
    obs = env.step(env.sample_actions(), out=out).obs
    version = obs._version
    env.step(env.sample_actions(), out=out)
    assert obs._version > version


def test_autograd_notices_a_legal_kernel_writing_into_tensors_that_it_saved():
    mask, seeds, weight = torch.ones(4, 3, dtype=torch.bool), torch.arange(4), torch.ones(4, requires_grad=True)
    out = legal.sample_logits(torch.zeros(4, 3), mask, seeds)
    for write in (
        lambda: legal.sample_logits(torch.ones(4, 3), mask, seeds, out=tuple(out)),
        lambda: legal.first(mask, out=out[0]),
    ):
        loss = (weight * out[0]).sum()
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
