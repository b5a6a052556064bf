"""Gymnasium's render modes, which the other libraries share."""

import time
from collections.abc import Sequence

import numpy as np
import torch

from simulacrum.contract.snapshot import Snapshot
from simulacrum.rules.canvas import Canvas
from simulacrum.rules.game import Game
from simulacrum.runtime.env import Env
from simulacrum.tools import watching

MODES = ("human", "rgb_array", "ansi")
FPS = 25
_TURN_BASED_FPS = 2
_SPARE_PIXELS = 40  # Room for two more lines of captions than the first frame has.

Rendering = np.ndarray | str | None  # What "rgb_array", "ansi" and "human" give.


class Screen:
    """Draws rows. A step has already reset its finished rows, so this keeps what it needs to draw how they ended."""

    def __init__(self, env: Env, mode: str) -> None:
        self._env = env
        self.mode = mode
        self.fps = _TURN_BASED_FPS if "player" in env.interface.situation else FPS
        self._latest_step: tuple[Snapshot, np.ndarray] | None = None  # The state before it, and its actions.
        self._forfeited: dict[int, Canvas] = {}
        self._image_size: tuple[int, int] | None = None
        self._next_frame_time = 0.0

    def before_forfeit(self, rows: np.ndarray) -> None:
        self._forfeited |= {row: self._env.picture(row) for row in rows.tolist()}

    def before_step(self, actions: np.ndarray) -> None:
        self._forfeited = {}
        if self._env.savable and isinstance(self._env.interface, Game):
            self._latest_step = self._env.snapshot(), actions.copy()

    def frame(self, row: int, obs: Sequence[np.ndarray], finished: bool) -> Rendering:
        """`obs` has the parts of the whole batch's observation, which is shown if the rules paint no picture."""
        picture = self._final_picture(row) if finished else self._env.picture(row)
        canvas = watching.captioned(picture, obs, row)
        if self.mode == "rgb_array":
            return self._pixels(canvas)
        if self.mode == "ansi":
            return canvas.text(coloured=False).plain
        self._show(canvas)
        return None

    def _final_picture(self, row: int) -> Canvas:
        if row in self._forfeited:
            return self._forfeited[row]
        if self._latest_step is None:
            return Canvas()
        saved, actions = self._latest_step
        state = self._env.state_dict() if self._env.interface.shared else {}  # A snapshot lacks shared tunables.
        state |= saved[row].state_dict()
        return watching.final_picture(self._env, state, torch.from_numpy(actions[row : row + 1]))

    def _pixels(self, canvas: Canvas) -> np.ndarray:
        image = canvas.image()
        if self._image_size is None:  # Video needs one size throughout, with even sides.
            height = image.height + (_SPARE_PIXELS if canvas.captions else 0)
            self._image_size = image.width, height + height % 2
        return np.array(Canvas.padded(image, self._image_size))

    def _show(self, canvas: Canvas) -> None:
        from rich.console import Console

        console = Console()
        if console.is_terminal:
            time.sleep(max(0, self._next_frame_time - time.monotonic()))
            self._next_frame_time = time.monotonic() + 1 / self.fps
        with console:  # One write, so that the picture does not flicker.
            console.clear()
            console.print(canvas.text(coloured=console.is_terminal))
