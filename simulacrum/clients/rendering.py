"""Gymnasium's render modes, which the other libraries share."""

import time
from typing import Any

import numpy as np
import torch

from simulacrum.rules.canvas import Canvas
from simulacrum.rules.game import Game
from simulacrum.runtime.env import Env
from simulacrum.tools import watching

MODES = ("human", "rgb_array", "ansi")
FPS = 25
_SPARE_PIXELS = 40  # Two more lines of captions than the first frame has.


class Screen:
    """Draws rows, also in the position that a step has just ended and replaced."""

    def __init__(self, env: Env, mode: str) -> None:
        self._env, self.mode = env, mode
        self.fps = 2 if "player" in env.interface.situation else FPS
        self._before: Any = None
        self._forfeited: dict[int, Canvas] = {}
        self._size: tuple[int, int] | None = None
        self._due = 0.0

    def before_forfeit(self, rows: np.ndarray) -> None:
        self._forfeited |= {row: self._env.picture(row) for row in rows.tolist()}

    def before_step(self, actions: np.ndarray) -> None:
        self._forfeited = {}
        if self._env.savable and isinstance(self._env.interface, Game):
            self._before = self._env.snapshot(), actions.copy()

    def frame(self, row: int, obs: Any, finished: bool) -> Any:
        """`obs` is the whole batch's, and stands in for a picture if the rules paint none."""
        canvas = watching.captioned(self._ending(row) if finished else self._env.picture(row), obs, row)
        if self.mode == "rgb_array":
            return self._pixels(canvas)
        return canvas.text(coloured=False).plain if self.mode == "ansi" else self._show(canvas)

    def _ending(self, row: int) -> Canvas:
        if row in self._forfeited or self._before is None:
            return self._forfeited.get(row, Canvas())
        saved, actions = self._before
        state = self._env.state_dict() if self._env.interface.shared else {}
        return watching.final_picture(
            self._env, state | saved[row].state_dict(), torch.from_numpy(actions[row : row + 1])
        )

    def _pixels(self, canvas: Canvas) -> np.ndarray:
        image = canvas.image()
        if self._size is None:  # Video needs one size throughout, with even sides.
            height = image.height + _SPARE_PIXELS * bool(canvas.captions)
            self._size = image.width, height + height % 2
        return np.array(Canvas.padded(image, self._size))

    def _show(self, canvas: Canvas) -> None:
        from rich.console import Console

        console = Console()
        if console.is_terminal:
            time.sleep(max(0, self._due - time.monotonic()))
            self._due = time.monotonic() + 1 / self.fps
        with console:  # One write, so that the picture does not flicker.
            console.clear()
            console.print(canvas.text(coloured=console.is_terminal))
