import pytest
import torch

from simulacrum.learn import ppo
from simulacrum.learn.config import PPOConfig


def test_advantages_by_hand():
    """Rows: goes on throughout, is truncated at the middle step, terminates at the middle step."""
    reward, value = torch.ones(3, 3), torch.full((3, 3), 2.0)
    final_value = torch.tensor([[2.0] * 3, [2.0, 8.0, 8.0], [4.0] * 3])
    terminated, truncated = torch.zeros(2, 3, 3, dtype=torch.bool)
    truncated[1, 1] = terminated[1, 2] = True
    result = ppo.advantages(reward, value, final_value, terminated, truncated, gamma=0.5, lam=0.5)
    assert result.tolist() == [[0.0625, 0.75, -0.25], [0.25, 3.0, -1.0], [1.0, 1.0, 1.0]]


def test_learns_forager():
    reports = []
    result = ppo.train("forager", PPOConfig(steps=500_000, num_envs=256), reports.append)
    assert result.backend == "simd" and result.episodes >= 4096
    assert reports[-1].steps == result.steps >= 500_000
    assert result.mean_return > -1.5  # Uniform play gets -2.7.


@pytest.mark.parametrize(
    "settings", [dict(steps=0), dict(gamma=1.5), dict(learning_rate=float("nan")), dict(minibatches=10**9)]
)
def test_bad_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        PPOConfig(**settings)
