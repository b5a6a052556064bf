"""The tracer tells the rules' own comparisons and shape queries from those that simulacrum makes for them."""

import pytest
import torch

from simulacrum import FusionError, math, rng
from simulacrum.backends.fused import Fusion
from simulacrum.math.marks import marks
from simulacrum.runtime.factory import describe

from .test_fuser import game


def fusion_of(step):
    return Fusion(describe(game(step, dtype=torch.float32, max_steps=None), 4))


@pytest.mark.parametrize(
    ("compute", "conditions"),
    [
        (lambda self: self.x > 1, 1),
        (lambda self: self.x.sin() > 0, 1),
        (lambda self: math.pow(self.x, 1.3), 0),
        (lambda self: self.x.clamp(1, 2), 2),
        (lambda self: math.minimum(self.x, 2), 1),
        (lambda self: rng.draw_bernoulli_torch(self.keys[:, None], 0, 1, 0.5), 1),
        (lambda self: rng.draw_normal_torch(self.keys[:, None], 0, 1), 0),
        (lambda self: rng.draw_categorical_torch(self.keys, 0, 1, self.x + 1)[:, None], 0),
        (lambda self: rng.draw_permutation_torch(self.keys, 0, 1, 3), 0),
    ],
)
def test_only_the_rules_own_comparisons_are_conditions(compute, conditions):
    program = fusion_of(lambda self, actions: compute(self)[:, 0].float()).program
    assert len(program.conditions()) == conditions + 1  # `game` itself compares `t` with 0.


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x.mean(-1),
        lambda x: math.sum(x),
        lambda x: math.cumsum(x)[:, -1],
        lambda x: x.logsumexp(-1),
    ],
)
def test_simulacrum_may_read_the_shape_of_picked_rows(compute):
    def step(self, actions):
        picked = actions == 0
        reward = torch.zeros(self.n)
        reward[picked] = compute(self.x[picked])
        return reward

    fusion_of(step)


def test_the_rules_may_not_read_it_after_a_marked_call():
    with pytest.raises(FusionError, match="branches on data"):
        fusion_of(lambda self, actions: self.x.sum(-1) + self.x[actions == 0].mean(-1).shape[0])


def test_an_error_leaves_no_mark():
    with pytest.raises(IndexError):
        rng.draw_categorical_torch(torch.arange(2), 0, 0, torch.zeros(2))
    assert not marks.hides_comparisons
    assert not marks.may_read_shapes
