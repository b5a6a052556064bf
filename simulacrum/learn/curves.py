"""The picture of a run's log: its returns, and below them each other figure."""

import io
import math
from collections.abc import Mapping, Sequence

import numpy as np

_MAX_POINTS = 250
_MAX_PANELS = 24
_NOT_DRAWN = ("steps", "seconds", "steps_per_second", "episodes")


def draw_curves(rows: Sequence[Mapping[str, float]], title: str) -> bytes:
    """As a PNG."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    returns = [name for name in rows[-1] if name.startswith("mean_return ")] or ["mean_return"]
    others = [name for name in rows[-1] if name not in _NOT_DRAWN and not name.startswith("mean_return")]
    names = [*returns, *others][:_MAX_PANELS]
    across = 3 if len(names) <= 9 else 4
    down = -(-len(names) // across)
    figure = Figure(figsize=(3.8 * across, 0.6 + 2.6 * down))
    # Fixed margins, since fitting them to the labels takes longer than a short run does.
    figure.subplots_adjust(0.07, 0.2 / down, 0.98, 1 - 0.24 / down, wspace=0.3, hspace=0.4)
    figure.suptitle(title, y=1 - 0.03 / down, parse_math=False)
    figure.supxlabel("env steps", fontsize="medium")
    for at, name in enumerate(names):
        points = [(row["steps"], row[name]) for row in rows if math.isfinite(row.get(name, math.nan))]
        # A long log is smoothed, by averaging neighbouring points.
        groups = np.array_split(np.array(points), min(_MAX_POINTS, len(points))) if points else []
        steps, values = np.reshape([group.mean(0) for group in groups], (-1, 2)).T
        axes = figure.add_subplot(down, across, at + 1)
        axes.plot(steps, values, "C0" if name in returns else "C7", marker="." if len(points) < 20 else "")
        axes.set_title(name, fontsize="medium", y=1, parse_math=False)
        axes.set_xlim(0, rows[-1]["steps"])
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.yaxis.set_major_locator(MaxNLocator(4))
        axes.xaxis.set_major_formatter(EngFormatter())
        axes.grid(alpha=0.3)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()
