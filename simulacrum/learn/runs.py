"""A run's folder: its checkpoint, its log, and a picture of its learning curve."""

import csv
import io
import itertools
import math
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from simulacrum.learn.checkpoints import FILE_NAME, Checkpoint, file_of
from simulacrum.support.files import exclusive, write_atomically

NEW_FOLDER = object()  # As a `run_dir`: the next free number under runs/, or the folder that is being resumed.
LOG, CURVE = "log.csv", "curve.png"
_COLUMNS = ("steps", "seconds", "steps_per_second", "episodes", "mean_return", "mean_length")
_POINTS = 250


class Progress(NamedTuple):
    steps: int
    total_steps: int
    steps_per_second: float
    mean_return: float  # Of the episodes that ended since the last report; NaN if none did.
    mean_length: float
    episodes: int
    seconds: float
    by_env: dict[str, float]  # The mean return of each env in a mixed batch.


class RunFolder:
    def __init__(self, path: Path, name: str, steps: int) -> None:
        """Drops what the log has after `steps`, since a resumed run plays that again."""
        self.path, self.name, self._lock = path, name, exclusive(path)
        for leftover in path.glob(".*.partial"):
            leftover.unlink()
        self.rows = _logged(path / LOG, steps)
        self._file: Any = None

    @classmethod
    def open(cls, run_dir: Any, resume: Any, name: str, steps: int) -> "RunFolder | None":
        own = resume is not None and file_of(resume).name == FILE_NAME and file_of(resume).parent
        if own and (run_dir in (None, NEW_FOLDER) or Path(run_dir).expanduser().resolve() == own.resolve()):
            return cls(own, name, steps)
        if run_dir is None:
            return None
        try:
            path = _numbered(name) if run_dir is NEW_FOLDER else Path(run_dir).expanduser()
        except OSError as error:
            warnings.warn(f"nothing will be saved, since no folder can be made under runs/: {error}", stacklevel=2)
            return None
        if blocking := next((x for x in (path, *path.parents) if x.is_file()), None):
            raise ValueError(f"a run cannot be saved in the folder {path}, since {blocking} is a file")
        path.mkdir(parents=True, exist_ok=True)
        if any(not entry.name.startswith(".") for entry in path.iterdir()):
            raise FileExistsError(f"{path} is not empty, and a new run never overwrites: resume it, or choose another")
        folder = cls(path, name, steps)
        folder.rows = _logged(own / LOG, steps) if own else []
        return folder

    def last_speed_and_seconds(self) -> tuple[float, float]:
        return (self.rows[-1]["steps_per_second"], self.rows[-1]["seconds"]) if self.rows else (math.nan, 0.0)

    def save(self, checkpoint: Checkpoint) -> None:
        checkpoint.write(self.path / FILE_NAME)

    def log(self, progress: Progress) -> None:
        by_env = {f"mean_return {name}": value for name, value in progress.by_env.items()}
        self.rows.append({name: getattr(progress, name) for name in _COLUMNS} | by_env)
        if self._file is None:
            write_atomically(self.path / LOG, _as_csv([list(self.rows[-1]), *self._cells(self.rows[:-1])]))
            self._file = (self.path / LOG).open("ab", buffering=0)
        self._file.write(_as_csv(self._cells(self.rows[-1:])))

    def close(self) -> None:
        if self._file:
            self._file.close()
            write_atomically(self.path / CURVE, _curve(self.rows, self.name))
        self._lock.close()

    def _cells(self, rows: list[dict[str, float]]) -> list[list[Any]]:
        values = [[row.get(name, math.nan) for name in self.rows[-1]] for row in rows]
        return [["" if x != x else int(x) if float(x).is_integer() else f"{x:.7g}" for x in row] for row in values]


def _numbered(name: str) -> Path:
    stem = re.sub(r"\W+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).lower()[:80]
    Path("runs").mkdir(exist_ok=True)
    for path in (Path("runs", f"{stem}-{number}") for number in itertools.count(1)):
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path


def _as_csv(rows: list[list[Any]]) -> bytes:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def _logged(path: Path, steps: int) -> list[dict[str, float]]:
    """A last line that a kill cut short lies past the checkpoint, and is left out with the rest of those."""
    try:
        lines = csv.DictReader(io.StringIO(path.read_text("utf-8-sig") if path.exists() else ""))
        whole = [row for row in lines if None not in row.values()]
        rows = [{name: float(row[name] or "nan") for name in (*_COLUMNS, *row)} for row in whole]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is no longer comma-separated numbers under the run's own header; move it away to go on"
        ) from error
    return [row for row in rows if row["steps"] <= steps]


def _curve(rows: list[dict[str, float]], title: str) -> bytes:
    import numpy as np
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    names = [name for name in rows[-1] if name.startswith("mean_return ")] or ["mean_return"]
    across = min(2, len(names))
    down = -(-len(names) // across)
    figure = Figure(figsize=(3.5 + 3.5 * across, 1.5 + 2.5 * down), layout="constrained")
    for at, name in enumerate(names):
        points = np.array(
            [(row["steps"], row[name]) for row in rows if math.isfinite(row.get(name, math.nan))]
        ).reshape(-1, 2)
        groups = np.array_split(points, min(_POINTS, len(points))) if len(points) else []
        axes = figure.add_subplot(down, across, at + 1)
        axes.plot(*np.reshape([group.mean(0) for group in groups], (-1, 2)).T, marker="." if len(points) < 20 else "")
        axes.set_title(name.partition(" ")[2] or title, parse_math=False)
        axes.set(xlabel="env steps", ylabel="mean return", xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter())
        axes.grid(alpha=0.3)
    figure.savefig(picture := io.BytesIO(), format="png", dpi=110)
    return picture.getvalue()
