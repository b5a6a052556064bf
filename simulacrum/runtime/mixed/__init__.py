"""Several envs as one batch of tokens, with an env id for each row."""

from simulacrum.runtime.mixed.env import MixedEnv, mix

__all__ = ["MixedEnv", "mix"]
