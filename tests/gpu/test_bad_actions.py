"""A GPU cannot raise during a step, so a bad action is reported by a later call."""

import pytest
import torch

import simulacrum

from ..games import GeneratedForager
from ..helpers import assert_same, make

pytestmark = pytest.mark.gpu
N = 40


@pytest.mark.parametrize(
    ("rules", "backend"), [("forager", "torch"), ("forager", "triton"), (GeneratedForager, "triton")]
)
def test_a_bad_row_stays_as_it_was_and_a_later_call_raises(rules, backend):
    env = simulacrum.make(rules, N, device="cuda", backend=backend, step_limit=2)
    honest = make("forager", N, "torch", step_limit=2)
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
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=f"row 35: {2**32 + 1} is out of range.*earlier step"):
        env.step(good.to(env.device))
    after = env.state_dict()
    for name in ("pos", "alive", "energy", "t", "episodes"):
        assert_same(after[name][bad], before[name][bad])
        assert_same(after[name][~bad], honest.state_dict()[name][~bad])

    env.step((good - 1).to(env.device))
    with pytest.raises(ValueError, match="row 0: -1"):
        env.state_dict()
    env.check()
