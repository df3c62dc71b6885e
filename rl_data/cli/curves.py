"""Plots learning curves."""

from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import NDArray

from rl_data.lightning.run.table import Row, read_metrics

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Floats = NDArray[np.float64]
# For each choice of `--x`, its column and its label.
AXES = {
    "steps": ("env_steps", "environment steps"),
    "updates": ("updates", "updates"),
    "time": ("time/seconds", "seconds"),
}
_RUN_CURVES = {
    "train/return": ("training (recent episodes)", "-"),
    "eval/return": ("greedy evaluation", "o-"),
    "eval/final_return": ("final evaluation", "k*"),
}
_LOSS_CURVES = {"train/loss": ("training", "-"), "val/loss": ("held-out episodes", "o-")}  # With no environment.


def default_axis(rows: list[Row]) -> str:
    """Steps, or updates for a run that never collects."""
    return "steps" if any(row.get("env_steps") for row in rows) else "updates"


def curve(rows: list[Row], metric: str, axis: str) -> tuple[Floats, Floats]:
    """The x and y of each point. A row without an x takes that of the row before."""
    column = AXES[axis][0]
    points = []
    x = None
    for row in rows:
        x = row.get(column, x)
        if metric in row and x is not None:
            points.append((x, row[metric]))
    table = np.array(points, np.float64).reshape(-1, 2)
    return table[:, 0], table[:, 1]


def new_axes(axis: str, ylabel: str) -> "Axes":
    """An empty plot."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    axes = Figure(figsize=(7, 4), dpi=120, layout="constrained").add_subplot()
    axes.set(xlabel=AXES[axis][1], ylabel=plain_text(ylabel))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def plain_text(label: str) -> str:
    """Escape dollar signs, which Matplotlib would read as the ends of a formula."""
    return label.replace("$", r"\$")


def save(axes: "Axes", path: Path) -> None:
    """Write the plot, with a legend if it has lines."""
    if axes.lines:
        axes.legend(frameon=False, fontsize="small")
    path.parent.mkdir(parents=True, exist_ok=True)
    cast("Figure", axes.figure).savefig(path)


def unlinked(path: Path) -> Path:
    """Remove `path` if it is a symbolic link, so that writing it cannot change a file elsewhere. Returns `path`."""
    if path.is_symlink():
        path.unlink()
    return path


def plot_run(folder: Path) -> None:
    """Write a run's `curve.png`."""
    rows = read_metrics(folder)
    axis = default_axis(rows)
    played = any(metric in row for row in rows for metric in _RUN_CURVES)
    axes = new_axes(axis, "episode return" if played else "loss")
    for metric, (label, style) in (_RUN_CURVES if played else _LOSS_CURVES).items():
        x, y = curve(rows, metric, axis)
        if len(x):
            axes.plot(x, y, style, label=label, markersize=10 if "*" in style else 4)
    save(axes, unlinked(folder / "curve.png"))
