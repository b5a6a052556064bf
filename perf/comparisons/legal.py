"""`simulacrum.legal` against torch's own calls, on masks like Weiss Schwarz's, and on dense ones."""

import itertools
from functools import partial

import torch

from simulacrum import legal

from .base import Comparison, Pair, each

WIDTH = 527


def _masks(share: float, n: int, device: torch.device) -> list[torch.Tensor]:
    """Several, so that a branch predictor cannot learn them."""
    generator = torch.Generator(device).manual_seed(0)
    masks = torch.rand((4, n, WIDTH), generator=generator, device=device) < share
    masks[..., 51] = True
    return list(masks)


def _pack(share: float, n: int, device: torch.device) -> Pair:
    mask = itertools.cycle(_masks(share, n, device)).__next__
    return lambda: legal.pack(mask()), lambda: mask().nonzero()


def _sample(share: float, n: int, device: torch.device) -> Pair:
    """`multinomial` is handed floats, and ours draws its own seeds."""
    masks = _masks(share, n, device)
    mask, weights = (itertools.cycle(x).__next__ for x in (masks, [x.float() for x in masks]))
    return lambda: legal.sample(mask(), torch.randint(2**62, (n,), device=device)), lambda: torch.multinomial(
        weights(), 1
    )


def _logits(n: int, device: torch.device) -> Pair:
    mask, logits = _masks(0.013, n, device)[0], torch.randn(n, WIDTH, device=device)

    def stock() -> object:
        policy = torch.distributions.Categorical(logits=logits.masked_fill(~mask, -torch.inf), validate_args=False)
        return policy.log_prob(policy.sample()), policy.entropy()

    return lambda: legal.sample_logits(logits, mask, torch.randint(2**62, (n,), device=device)), stock


COMPARISONS: list[Comparison] = [
    *each("legal-pack-vs-nonzero", 2, partial(_pack, 0.013), (8192,)),
    *each("legal-pack-dense-vs-nonzero", 2, partial(_pack, 0.5), (8192,)),
    *each("legal-sample-vs-multinomial", 2, partial(_sample, 0.013), (8192,)),
    *each("legal-sample-logits-vs-categorical", 2, _logits, (8192,)),
]
