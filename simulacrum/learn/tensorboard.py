"""A run's log as TensorBoard events."""

import importlib.util
import math
from collections.abc import Mapping
from pathlib import Path

from simulacrum.support.extras import optional


def check_tensorboard(has_folder: bool) -> None:
    """Before anything is built, so that a run does not fail later."""
    if not has_folder:
        raise ValueError("tensorboard=True writes into the run's folder, so it needs run_dir")
    optional("tensorboard", "tensorboard")


def can_continue_events(folder: Path) -> bool:
    """A resumed run goes on writing the events that it began, wherever TensorBoard is installed."""
    return any(folder.glob("events.out.tfevents.*")) and importlib.util.find_spec("tensorboard") is not None


class EventWriter:
    def __init__(self, folder: Path, steps: int) -> None:
        """TensorBoard hides earlier events past `steps`, since a resumed run plays that again."""
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), purge_step=steps + 1 if steps else None, flush_secs=10)

    def write(self, line: Mapping[str, float]) -> None:
        for name, value in line.items():
            if name != "steps" and not math.isnan(value):
                self._writer.add_scalar(name, value, line["steps"])

    def close(self) -> None:
        self._writer.close()
