"""Several envs as one batch, whose observations and actions are tokens: vectors padded to sizes that all envs share.

Start at `env`. Its `backend` steps one `member` for each env, and `adapters` convert to and from tokens.
"""

from simulacrum.runtime.mixed.env import MixedEnv, Rules, mix

__all__ = ["MixedEnv", "Rules", "mix"]
