"""Bucket Brigade, as `docs/games/bucket_brigade.md` describes it."""

from simulacrum.envs.bucket_brigade.scenarios import scenario_ids, scenario_names

__all__ = ["scenario_ids", "scenario_names"]
