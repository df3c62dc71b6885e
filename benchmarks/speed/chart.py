"""A chart of the races' ratios."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.race import Race


def draw(races: list[Race], path: Path) -> None:
    figure = Figure((8.5, 1 + 0.34 * len(races)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if race.ratio >= 1 else "tab:red" for race in races]
    bars = axes.barh([race.work for race in races], [race.ratio for race in races], color=colours)
    axes.bar_label(bars, [f"{race.ratio:.1f}x {race.fastest_peer}" for race in races], padding=3, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="speed beside the fastest peer", xlim=(0, 1.45 * max(race.ratio for race in races)))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
