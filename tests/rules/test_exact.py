"""Inside rules, a stock call may differ from stock torch in its last bits, and in nothing else.

Hence the tolerance here. The kernels are compared with these meanings exactly.
"""

import pytest
import torch
from torch.nn import functional as F

from simulacrum.rules.exact import ExactMode

from ..fuser.test_fuser import game
from ..helpers import assert_matches_torch

GRID = torch.tensor([[0.5, -1.0, 0.25], [2.0, 0.1, -0.3]])
CALLS = {
    **{name: getattr(torch, name) for name in ("deg2rad", "rad2deg", "exp2", "sinh", "cosh", "rsqrt", "reciprocal")},
    **{name: getattr(F, name) for name in ("silu", "leaky_relu", "elu", "softplus", "hardtanh", "relu", "normalize")},
    **{
        name: lambda x, name=name: getattr(x, name)(dim=1)
        for name in ("sum", "mean", "prod", "var", "std", "nansum", "logsumexp", "softmax", "log_softmax", "cumprod")
    },
    "heaviside": lambda x: torch.heaviside(x.floor(), x),
    "fmax": lambda x: torch.fmax(x.log(), x.flip(2)) + torch.fmin(x, x.flip(2).log()),
    "median": lambda x: x.log().median(2).values + x.median(1, keepdim=True).values[:, 0],
    "aminmax": lambda x: torch.stack(list(x.aminmax(dim=2)), 1),
    "max": lambda x: torch.max(x, dim=1, keepdim=True).values + torch.min(x, x.flip(1)),
    "norms": lambda x: x.norm(dim=2) + torch.linalg.norm(x, 1, dim=1) + x.norm(p=3, dim=1) + x.norm(float("inf"), 2),
    "vecdot": lambda x: torch.linalg.vecdot(x, x.flip(1)),
    "matmul": lambda x: (x @ GRID.T + torch.baddbmm(x, x, x)[..., :2]) @ GRID[0, :2],
    "addmm": lambda x: torch.addmm(GRID[0, :2], x[:, 0], GRID.T),
    "einsum": lambda x: torch.einsum("...ij,kj->...ki", x, GRID) + torch.einsum("nii->n", x)[:, None, None],
    "distances": lambda x: (
        torch.cdist(x, x + 1) + (F.pairwise_distance(x, x * 2) + F.cosine_similarity(x, x + 1))[:, None]
    ),
    "cross": lambda x: torch.linalg.cross(x, x.flip(1)),
    "conv2d": lambda x: F.conv2d(x[:, None], GRID.view(1, 1, 2, 3), GRID[0, :1], stride=(2, 1), padding=1),
    "conv1d": lambda x: F.conv1d(x, GRID.view(2, 3, 1).repeat(1, 1, 3), padding="same"),
    "max_pool2d": lambda x: F.max_pool2d(x[:, None], 2, 1, 1),
    "searchsorted": lambda x: torch.searchsorted(x.sort().values, x + 0.5, right=True),
    "topk": lambda x: x.topk(2, 1).values,
    "in place": lambda x: x.clone().div_(3).clamp_(max=0.5).sin_().add_(x, alpha=2).pow_(2).lerp_(x, 0.3),
    "reflected": lambda x: 2 / x + 2**x + 5 % x + 5 // x + torch.addcmul(x, x, x, value=0.5).round(decimals=1),
}


@pytest.mark.parametrize("name", CALLS)
def test_agrees_with_stock_torch(name):
    x = torch.randn(5, 3, 3, generator=torch.Generator().manual_seed(0)) * 2
    with ExactMode():
        got = CALLS[name](x)
    torch.testing.assert_close(got, CALLS[name](x), rtol=1e-5, atol=1e-5, equal_nan=True)


def test_all_of_them_fuse():
    def step(self, actions):
        x = (self.x - 2.1) * 0.7
        return torch.cat([call(x).flatten(1)[:, :2].float() for call in CALLS.values()], 1)

    assert_matches_torch(game(step, shape=(3, 3)), "simd", steps=4)
