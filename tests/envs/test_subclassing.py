"""What a subclass of a built-in game sets takes effect, or is an error."""

import inspect

import pytest
import torch
from gymnasium import spaces

import simulacrum
from simulacrum.envs import registry

from ..helpers import assert_same, play, random_actions

N = 5
FIXED = {
    "forager": {"berries": 3, "num_berries": 3, "gains": (1.0,), "see_berries": True},
    "bucket_brigade": {"scenario": "hard", "num_agents": 2, "single_agent": True, "min_nights": 1, "p": None},
    "cartpole": {"total_mass": 2.0},
    "pendulum": {"pull": 2.0, "leverage": 2.0},
}


def numbers(name):
    """Each number that the game's constructor takes, with another value for it."""
    parameters = inspect.signature(registry.rules_named(name)).parameters.values()
    defaults = {x.name: x.default for x in parameters if type(x.default) in (int, float)}
    return {key: 2 * value or -1.0 for key, value in defaults.items() if key not in ("berries", "num_agents")}


NUMBERS = [(name, *item) for name in registry.GAMES for item in numbers(name).items()]


def setting(name, key, value, per_row=False):
    class Changed(registry.rules_named(name)):
        def __init__(self, n, **base):
            super().__init__(n, **base)
            setattr(self, key, torch.full((n,), value) if per_row else value)

        def state_tensors(self):
            return super().state_tensors() | ({key: getattr(self, key)} if per_row else {})

    return Changed


def run(rules, **options):
    env = simulacrum.make(rules, N, backend="torch", max_steps=4, debug=True, **options)
    env.reset(seed=0)
    steps = play(env, random_actions(env, 6))
    env.picture()
    return env, steps


@pytest.mark.parametrize("name", registry.GAMES)
def test_a_subclass_keeps_its_own_fields(name):
    class Counting(registry.rules_named(name)):
        def __init__(self, n, **base):
            super().__init__(n, **base)
            self.starts = torch.full((n,), 100)

        def _reset_instances(self, mask):
            self.starts = self.starts + mask
            super()._reset_instances(mask)

        def state_tensors(self):
            return {"starts": self.starts, **super().state_tensors()}

    env, steps = run(Counting)
    assert_same(steps, run(name)[1])
    state = env.state_dict()
    assert state["episodes"].all() and torch.equal(state["starts"], 101 + state["episodes"])


@pytest.mark.parametrize(("name", "key", "value"), NUMBERS)
def test_a_parameter_can_be_replaced(name, key, value):
    expected = run(name, **{key: value})[1]
    assert_same(run(setting(name, key, value))[1], expected)
    if key == "grid":
        with pytest.raises((TypeError, RuntimeError)):
            run(setting(name, key, value, per_row=True))
    else:  # A tensor is float32 from the start, so products of parameters round differently.
        torch.testing.assert_close(run(setting(name, key, value, per_row=True))[1], expected)
    with pytest.raises(TypeError, match=f"Hidden.{key} would have no effect"):
        run(type("Hidden", (registry.rules_named(name),), {key: value}))


@pytest.mark.parametrize(("name", "key"), [(name, key) for name in FIXED for key in FIXED[name]])
def test_what_cannot_take_effect_is_an_error(name, key):
    with pytest.raises((AttributeError, TypeError), match=key):
        run(setting(name, key, FIXED[name][key]))


def test_a_fixed_attribute_can_be_set_to_the_value_that_it_has():
    run(setting("bucket_brigade", "num_agents", 4))


@pytest.mark.parametrize("name", registry.GAMES)
def test_a_space_on_the_subclass_is_kept(name):
    class Clock(registry.rules_named(name)):
        observation_space = spaces.Box(0, 9, (1,))

        def observe(self):
            return self.t[:, None].float()

    assert simulacrum.make(Clock, backend="torch").single_observation_space == Clock.observation_space
