"""How a GPU handles bad actions, run here by giving the same code CPU tensors."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import simulacrum
from simulacrum.backends.eager import EagerBackend
from simulacrum.factory import describe

from .games import GeneratedForager
from .support import assert_same, make, needs_triton

N = 40


def deferring(kind):
    if kind == "torch":
        backend = EagerBackend(describe("forager", step_limit=2), N, torch.device("cpu"), defer_errors=True)
        return simulacrum.Env(backend, 0, None)
    env = make("forager" if kind == "hand-written" else GeneratedForager, N, "triton", step_limit=2)
    env._backend.launcher.defer_errors = True
    return env


@pytest.mark.parametrize(
    "kind", ["torch", *(pytest.param(k, marks=needs_triton) for k in ("hand-written", "generated"))]
)
def test_a_bad_row_stays_as_it_was_and_a_later_call_raises(kind):
    env, honest = deferring(kind), make("forager", N, "torch", step_limit=2)
    good = torch.arange(N) % 4
    for each in (env, honest):
        each.reset(seed=0)
        previous = each.step(good.to(each.device)).obs
    before = env.state_dict()
    bad = torch.zeros(N, dtype=torch.bool).index_fill_(0, torch.tensor([35, 38]), True)
    step, expected = env.step(torch.where(bad, 2**32 + 1, good).to(env.device)), honest.step(good)

    assert expected.terminated.all()
    for ours, theirs in zip(
        (*step[:4], step.info["final_obs"]), (*expected[:4], expected.info["final_obs"]), strict=True
    ):
        assert_same(ours[~bad], theirs[~bad])
        assert_same(ours[bad], previous[bad] if ours.dim() == 2 else torch.zeros_like(ours[bad]))
    with pytest.raises(ValueError, match=f"row 35: {2**32 + 1} is out of range.*earlier step"):
        env.step(good.to(env.device)) if env.device.type == "cpu" else env.check()
    after = env.state_dict()
    for name in ("pos", "alive", "energy", "t", "episodes"):
        assert_same(after[name][bad], before[name][bad])
        assert_same(after[name][~bad], honest.state_dict()[name][~bad])

    env.step((good - 1).to(env.device))
    with pytest.raises(ValueError, match="row 0: -1"):
        env.state_dict()
    env.check()


def test_the_torch_step_never_reads_the_device():
    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    env, actions, seen = deferring("torch"), torch.zeros(N, dtype=torch.int64), set()
    env.reset(seed=0)
    addresses = [buffer.data_ptr() for buffer in env._backend.buffers.values()]
    out = env.buffers()
    with Operations():
        env.step(actions, out=out), env.step(actions, out=out)
    assert "where" in seen
    assert not seen & {"_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh"}
    assert addresses == [buffer.data_ptr() for buffer in env._backend.buffers.values()]
