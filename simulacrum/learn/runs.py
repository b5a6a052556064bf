"""A run's folder: its settings, its checkpoint, its log, and a picture of that."""

import csv
import enum
import io
import json
import math
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

from simulacrum.learn.checkpoints import FILE_NAME, Checkpoint, file_of
from simulacrum.learn.curves import draw_curves
from simulacrum.learn.tensorboard import EventWriter
from simulacrum.support.files import exclusive, write_atomically


class NewFolder(enum.Enum):
    """As a `run_dir`: the next free number under runs/, or the folder that is being resumed."""

    NEW_FOLDER = enum.auto()


NEW_FOLDER = NewFolder.NEW_FOLDER
RunDir = str | Path | NewFolder | None
LOG = "log.csv"
CURVE = "curve.png"
CONFIG = "config.json"
_COLUMNS = ("steps", "seconds", "steps_per_second", "episodes", "mean_return", "mean_length")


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
    diagnostics: dict[
        str, float
    ]  # The learner's figures, such as "entropy", and "info/NAME" for each of the env's extras.

    def as_dict(self) -> dict[str, float]:
        """Every column of this line of `log.csv`, by name."""
        by_env = {f"mean_return {name}": value for name, value in self.by_env.items()}
        return {name: getattr(self, name) for name in _COLUMNS} | by_env | self.diagnostics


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
        self._columns: list[str] = []
        self._steps = steps
        self._events: EventWriter | None = None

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

    def write_config(self, config: Mapping[str, object]) -> None:
        write_atomically(self.path / CONFIG, (json.dumps(config, indent=2) + "\n").encode())

    def add_tensorboard(self) -> None:
        self._events = EventWriter(self.path, self._steps)

    def log(self, progress: Progress) -> None:
        """Earlier lines have empty cells in any column that they lacked."""
        row = progress.as_dict()
        if self._file is None or not row.keys() <= set(self._columns):
            self._columns = list(dict.fromkeys(name for each in (*self.rows, row) for name in each))
            if self._file:
                self._file.close()
            write_atomically(self.path / LOG, _as_csv([self._columns, *self._cells(self.rows)]))
            self._file = (self.path / LOG).open("ab", buffering=0)
        self.rows.append(row)
        self._file.write(_as_csv(self._cells([row])))
        if self._events:
            self._events.write(row)

    def close(self) -> None:
        if self._events:
            self._events.close()
        if self._file:
            self._file.close()
            write_atomically(self.path / CURVE, draw_curves(self.rows, self.name))
        self._lock.close()

    def _cells(self, rows: list[dict[str, float]]) -> list[list[str]]:
        return [[_cell(row.get(name, math.nan)) for name in self._columns] for row in rows]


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
