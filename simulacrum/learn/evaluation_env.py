"""The env that a policy is evaluated on: the game as it was last tuned, without the aids that only training has."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from gymnasium.vector import VectorEnv

from simulacrum.backends.outside.vector import runs_on_ale
from simulacrum.learn.keywords import vector_env_of
from simulacrum.runtime.env import Env
from simulacrum.runtime.factory import EnvSource, make

_MAX_ROWS = 4096
_MAX_STEP_BYTES = 2**28
# Learning is easier with clipped rewards and an episode for each life, but a score is the points of a whole game.
_WHOLE_ATARI_GAMES = {"reward_clipping": False, "episodic_life": False}


def rows_for(episodes: int, trained_on: Env) -> int:
    """A batch size at which to play so many episodes, of each member if the batch is mixed."""
    interface = trained_on.interface
    max_rows = trained_on.num_envs  # An outside env's rows may be costly.
    if interface.fields:
        max_rows = min(_MAX_ROWS, _MAX_STEP_BYTES // sum(spec.nbytes for spec in interface.outputs))
    rows = (len(interface.adapters) or 1) * max(1, min(episodes, max_rows))
    if interface.row_tunables:  # The tuning of every training row must count equally.
        return trained_on.num_envs * max(1, rows // trained_on.num_envs)
    return rows


def make_for_evaluation(source: EnvSource, options: Mapping[str, Any], trained_on: Env, rows: int) -> Env:
    """It has so many `rows`, or as many as `trained_on` if the game is tied to that number."""
    n = trained_on.num_envs
    vector_env = vector_env_of(source, options)
    if vector_env is not None and runs_on_ale(vector_env):
        source, options = _rebuilt_atari(vector_env, source, options)
    options = for_whole_games(source, options)
    env = None
    if vector_env is None and not any(_has_length(value, n) for value in options.values()):
        with suppress(RuntimeError, IndexError, ValueError):  # Some rules only work at certain batch sizes.
            env = make(source, rows, **options)
    env = env or make(source, n, **options)
    copy_tunables(trained_on, env)
    return env


def for_whole_games(source: object, options: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for `make` under which an episode's return is the game's own score."""
    if isinstance(source, list | tuple | dict):
        members = source if isinstance(source, dict) else {x: x for x in source if isinstance(x, str)}
        own = {name: for_whole_games(member, options.get(name, {})) for name, member in members.items()}
        return {**options, **{name: keywords for name, keywords in own.items() if keywords}}
    uses_own_vector_env = options.get("vectorization_mode") in (None, "vector_entry_point")
    by_id = source == "gymnasium" and "id" in options and uses_own_vector_env and runs_on_ale(options["id"])
    return {**options, **_WHOLE_ATARI_GAMES} if source == "atari" or by_id else dict(options)


def copy_tunables(source: Env, target: Env) -> None:
    """Tunes `target` as `source` is now. Values that each row has are repeated over the target's rows."""
    interface = source.interface
    if not (interface.shared or interface.row_tunables):
        return
    values = source._backend.read([*interface.shared, *interface.row_tunables])
    rows = torch.arange(target.num_envs, device=source.device) % source.num_envs
    target.tune(None, **{name: x[rows] if name in interface.row_tunables else x for name, x in values.items()})


def _has_length(value: Any, n: int) -> bool:
    """Whether an option may have a value for each of `n` rows."""
    length = len(value) if isinstance(value, list | tuple) else next(iter(getattr(value, "shape", None) or ()), None)
    return length == n


def _rebuilt_atari(
    env: VectorEnv, source: EnvSource, options: Mapping[str, Any]
) -> tuple[EnvSource, Mapping[str, Any]]:
    """The user's own emulator cannot be told to stop clipping, but one from `gymnasium.make_vec` can be made again."""
    if env.spec is None or env is not env.unwrapped:
        warnings.warn(
            "this Atari env cannot be made again, so its score has any reward clipping and episodic lives that it was "
            "built with. For the game's own points, train on 'atari' with game=...",
            stacklevel=2,
        )
        return source, options
    keywords = {name: x for name, x in {**env.spec.kwargs, **options}.items() if name not in ("num_envs", "env")}
    return "gymnasium", {**keywords, "id": env.spec.id}
