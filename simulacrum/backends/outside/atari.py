"""Atari 2600 games, on the Arcade Learning Environment's own emulator and threads."""

import difflib
import inspect
from types import ModuleType
from typing import Any

import torch

from simulacrum.backends.outside.base import check_parameters
from simulacrum.backends.outside.vector import VectorBackend, VectorGuide
from simulacrum.players.action_guide import ActionGuide
from simulacrum.rules.canvas import Canvas
from simulacrum.support.arguments import flag, real_number, whole_number
from simulacrum.support.extras import optional

# These would step only some rows, change how episodes are reset, or flag an end where there is none.
UNSUPPORTED_OPTIONS = ("batch_size", "autoreset_mode", "life_loss_info")
MIN_VALUES = {"thread_affinity_offset": -1, "num_threads": 0, "noop_max": 0}  # For other counts it is 1.


def build(n: int, device: torch.device, max_steps: int | None, game: str = "pong", **options: Any) -> "AtariBackend":
    """`options` are those of `ale_py.vector_env.AtariVectorEnv`."""
    ale = optional("ale_py", "atari")
    engine = optional("ale_py.vector_env", "atari").AtariVectorEnv
    parameters = inspect.signature(engine).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY and p.name not in UNSUPPORTED_OPTIONS}
    check_parameters("atari", options, ["game", *defaults])
    options = {name: _checked_option(name, value, defaults[name]) for name, value in options.items()}
    _check_game(ale, game)
    params = {"game": game, **options}
    return AtariBackend(engine(num_envs=n, **params), f"atari-{game}", params, n, device, max_steps, owned=True)


class AtariBackend(VectorBackend):
    name = "ale"

    def guide(self) -> ActionGuide:
        return AtariGuide(self)


class AtariGuide(VectorGuide):
    def describe(self, action: Any, row: int) -> str:
        if self.game.actions.continuous:
            return "radius {:.2f}, angle {:.2f}, fire {:.2f}".format(*action)
        env: Any = self.backend.env
        return env.ale.get_action_set()[action].name

    def paint(self, canvas: Canvas, state: dict[str, Any], row: int) -> None:
        (frame_stacks,) = self.backend.latest
        canvas.photo(frame_stacks[row, -1].copy())


def _checked_option(name: str, value: object, default: object) -> object:
    """An option must be of its default's type. The emulator checks little, and a bad size can hang it."""
    if isinstance(default, bool):
        return flag(value, name)
    if isinstance(default, int):
        return whole_number(value, name, MIN_VALUES.get(name, 1), 2**31 - 1)
    if isinstance(default, float):
        return real_number(value, name, low=0, high=1)
    return value


def _check_game(ale: ModuleType, game: str) -> None:
    games = ale.roms.get_all_rom_ids()
    if game not in games:
        near = difflib.get_close_matches(str(game).lower(), games)
        hint = f"did you mean {' or '.join(map(repr, near))}?" if near else f"there are: {', '.join(games)}"
        raise ValueError(f"unknown Atari game {game!r}; {hint}")
    if ale.ALEInterface.isSupportedROM(ale.roms.get_rom_path(game)) is None:  # Loading it would end the process.
        raise ValueError(f"the emulator has no one-player version of {game!r}")
