"""Sorts `train`'s keywords into the learner's settings and the keywords for `make`."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from gymnasium.vector import VectorEnv

from simulacrum.backends.outside.vector import creator_of
from simulacrum.envs import registry
from simulacrum.learn.config import SETTINGS, Config, suggestion
from simulacrum.rules.batched import BatchedEnv
from simulacrum.runtime.factory import make

_TRAIN_KEYWORDS = (
    "run_dir",
    "resume",
    "allow_changed",
    "distributed",
    "before_round",
    "report",
    "config",
    "network",
    "loss",
    "tensorboard",
)


def rules_of(env: object) -> type[BatchedEnv] | None:
    """The class of rules that `make(env)` would run. An outside env and a mixed batch have none."""
    rules = registry.rules_named(env) if isinstance(env, str) and env not in registry.ENGINES else env
    return rules if isinstance(rules, type) and issubclass(rules, BatchedEnv) else None


def parameters_of(env: object, options: Mapping[str, Any]) -> dict[str, object]:
    """The parameters that the constructors of the rules or of a Gymnasium id name, with their defaults."""
    creator: Any = creator_of(options["id"]) if env == "gymnasium" and "id" in options else rules_of(env)
    is_class = isinstance(creator, type)
    constructors = [base.__init__ for base in reversed(creator.__mro__)] if is_class else filter(None, [creator])
    parameters = [x for constructor in constructors for x in inspect.signature(constructor).parameters.values()]
    return {x.name: x.default for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)}


def vector_env_of(env: object, options: Mapping[str, object]) -> VectorEnv | None:
    """The vector env that the user has built, if they pass one."""
    return next((x for x in (env, options.get("env")) if isinstance(x, VectorEnv)), None)


def take_own_keyword(env: object, options: dict[str, Any], name: str) -> Any:
    """Removes and returns one of `train`'s keywords, unless the rules take one of that name, which is then theirs."""
    return None if name in parameters_of(env, options) else options.pop(name, None)


def split_keywords(env: object, config: Config, keywords: Mapping[str, Any]) -> tuple[Config, dict[str, Any]]:
    """The config with the keywords that are settings, and the rest. A name that the rules also take is theirs."""
    taken_by_rules = parameters_of(env, keywords).keys() - {"num_envs"}
    settings = {
        name: value for name, value in keywords.items() if name in config.names() and name not in taken_by_rules
    }
    options = {name: value for name, value in keywords.items() if name not in settings}
    return config.replace(**{name: value for name, value in settings.items() if value is not None}), options


@contextmanager
def suggesting_names(env: object, config: Config, options: Mapping[str, object]) -> Iterator[None]:
    """If `make` refuses a keyword, this adds the setting or the parameter that may have been meant."""
    try:
        yield
    except (TypeError, ValueError) as error:
        known = [*config.names(), *parameters_of(env, options), *inspect.signature(make).parameters, *_TRAIN_KEYWORDS]
        for name in options:
            if name not in known and repr(name) in str(error):
                of_other_algorithm = f". It is not a setting of {config.algorithm.upper()}"
                error.args = (f"{error}{of_other_algorithm if name in SETTINGS else suggestion(name, known)}",)
                break
        raise
