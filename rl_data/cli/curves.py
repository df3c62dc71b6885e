"""Reads and plots learning curves."""

import csv
from pathlib import Path
from typing import Any

import numpy as np


def read_metrics(folder: Path) -> list[dict[str, float]]:
    with (folder / "metrics.csv").open(newline="", encoding="utf-8-sig") as file:
        # A kill can leave the last row short, and then it has None in it.
        rows = [row for row in csv.DictReader(file) if None not in row.values()]
    return [{key: (int if text.isdigit() else float)(text) for key, text in row.items() if text} for row in rows]


def curve(rows: list[dict[str, float]], key: str) -> tuple[str, np.ndarray, np.ndarray]:
    """The axis's name, and the points. A run that never collects is measured in updates."""
    axis = "env_steps" if any(row["env_steps"] for row in rows) else "updates"
    points = np.array([(row[axis], row[key]) for row in rows if key in row]).reshape(-1, 2)
    return {"env_steps": "environment steps"}.get(axis, axis), points[:, 0], points[:, 1]


def new_axes(xlabel: str, ylabel: str) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    axes = Figure(figsize=(7, 4), dpi=120, layout="constrained").subplots()
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def plot_run(folder: Path) -> None:
    rows = read_metrics(folder)
    axes = new_axes(curve(rows, "")[0], "episode return")
    styles = {
        "train/return": ("training (recent episodes)", "-"),
        "eval/return": ("greedy evaluation", "o-"),
        "eval/final_return": ("final evaluation", "k*"),
    }
    for key, (label, style) in styles.items():
        _, steps, values = curve(rows, key)
        if len(steps):
            axes.plot(steps, values, style, label=label, markersize=10 if "*" in style else 4)
    axes.legend(frameon=False)
    axes.figure.savefig(folder / "curve.png")
