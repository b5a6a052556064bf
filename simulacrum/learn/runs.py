"""A run's folder: its checkpoint, its log, and a picture of its learning curve."""

import csv
import enum
import io
import math
import re
import warnings
from pathlib import Path
from typing import BinaryIO, NamedTuple

from simulacrum.learn.checkpoints import FILE_NAME, Checkpoint, file_of
from simulacrum.support.files import exclusive, write_atomically


class NewFolder(enum.Enum):
    """As a `run_dir`: the next free number under runs/, or the folder that is being resumed."""

    NEW_FOLDER = enum.auto()


NEW_FOLDER = NewFolder.NEW_FOLDER
RunDir = str | Path | NewFolder | None
LOG = "log.csv"
CURVE = "curve.png"
_COLUMNS = ("steps", "seconds", "steps_per_second", "episodes", "mean_return", "mean_length")
_MAX_CURVE_POINTS = 250


class Progress(NamedTuple):
    """What `train` gives to its `report` callback."""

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
        self.path = path
        self.name = name
        self._lock = exclusive(path)
        for leftover in path.glob(".*.partial"):
            leftover.unlink()
        self.rows = _read_log(path / LOG, steps)
        self._file: BinaryIO | None = None

    @classmethod
    def open(cls, run_dir: RunDir, resume: str | Path | None, name: str, steps: int) -> "RunFolder | None":
        """The folder to write to, or None if nothing is to be saved."""
        resumed_folder = None  # A checkpoint under another name is a loose copy, and has no folder of its own.
        if resume is not None and file_of(resume).name == FILE_NAME:
            resumed_folder = file_of(resume).parent
        chosen = None if run_dir is None or isinstance(run_dir, NewFolder) else Path(run_dir).expanduser()
        if resumed_folder and (chosen is None or chosen.resolve() == resumed_folder.resolve()):
            return cls(resumed_folder, name, steps)
        if run_dir is None:
            return None
        try:
            path = chosen or _new_numbered_folder(name)
        except OSError as error:
            warnings.warn(f"nothing will be saved, since no folder can be made under runs/: {error}", stacklevel=2)
            return None
        for ancestor in (path, *path.parents):
            if ancestor.is_file():
                raise ValueError(f"a run cannot be saved in the folder {path}, since {ancestor} is a file")
        path.mkdir(parents=True, exist_ok=True)
        if any(not entry.name.startswith(".") for entry in path.iterdir()):
            raise FileExistsError(f"{path} is not empty, and a new run never overwrites: resume it, or choose another")
        folder = cls(path, name, steps)
        folder.rows = _read_log(resumed_folder / LOG, steps) if resumed_folder else []
        return folder

    def last_speed_and_seconds(self) -> tuple[float, float]:
        if not self.rows:
            return math.nan, 0.0
        return self.rows[-1]["steps_per_second"], self.rows[-1]["seconds"]

    def save(self, checkpoint: Checkpoint) -> None:
        checkpoint.write(self.path / FILE_NAME)

    def log(self, progress: Progress) -> None:
        by_env = {f"mean_return {name}": value for name, value in progress.by_env.items()}
        self.rows.append({name: getattr(progress, name) for name in _COLUMNS} | by_env)
        if self._file is None:
            header = list(self.rows[-1])
            write_atomically(self.path / LOG, _as_csv([header, *self._cells(self.rows[:-1])]))
            self._file = (self.path / LOG).open("ab", buffering=0)
        self._file.write(_as_csv(self._cells(self.rows[-1:])))

    def close(self) -> None:
        if self._file:
            self._file.close()
            write_atomically(self.path / CURVE, _draw_curve(self.rows, self.name))
        self._lock.close()

    def _cells(self, rows: list[dict[str, float]]) -> list[list[str]]:
        columns = list(self.rows[-1])
        return [[_cell(row.get(name, math.nan)) for name in columns] for row in rows]


def _cell(value: float) -> str:
    if math.isnan(value):
        return ""
    return str(int(value)) if float(value).is_integer() else f"{value:.7g}"


def _new_numbered_folder(name: str) -> Path:
    """Makes runs/NAME-NUMBER with the first free number, and the name in snake case."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    stem = re.sub(r"\W+", "_", words).lower()[:80]
    Path("runs").mkdir(exist_ok=True)
    number = 1
    while True:
        path = Path("runs", f"{stem}-{number}")
        try:
            path.mkdir()
        except FileExistsError:
            number += 1
        else:
            return path


def _as_csv(rows: list[list[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def _read_log(path: Path, steps: int) -> list[dict[str, float]]:
    """The log's rows up to `steps`. A last line that a kill cut short is past the checkpoint, and is left out."""
    try:
        lines = csv.DictReader(io.StringIO(path.read_text("utf-8-sig") if path.exists() else ""))
        whole = [row for row in lines if None not in row.values()]
        rows = [{name: float(row[name] or "nan") for name in (*_COLUMNS, *row)} for row in whole]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is no longer comma-separated numbers under the run's own header; move it away to go on"
        ) from error
    return [row for row in rows if row["steps"] <= steps]


def _draw_curve(rows: list[dict[str, float]], title: str) -> bytes:
    import numpy as np
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    names = [name for name in rows[-1] if name.startswith("mean_return ")] or ["mean_return"]
    across = min(2, len(names))
    down = -(-len(names) // across)
    figure = Figure(figsize=(3.5 + 3.5 * across, 1.5 + 2.5 * down), layout="constrained")
    for at, name in enumerate(names):
        points = [(row["steps"], row[name]) for row in rows if math.isfinite(row.get(name, math.nan))]
        # A long log is smoothed, by averaging neighbouring points.
        groups = np.array_split(np.array(points), min(_MAX_CURVE_POINTS, len(points))) if points else []
        steps, returns = np.reshape([group.mean(0) for group in groups], (-1, 2)).T
        axes = figure.add_subplot(down, across, at + 1)
        axes.plot(steps, returns, marker="." if len(points) < 20 else "")
        axes.set_title(name.partition(" ")[2] or title, parse_math=False)
        axes.set(xlabel="env steps", ylabel="mean return", xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter())
        axes.grid(alpha=0.3)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()
