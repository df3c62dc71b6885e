"""Writes the table and the curves of `docs/reference/scores.md` from the file of results. It runs nothing."""

import re
from statistics import mean

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks.learning import published
from benchmarks.learning.published import PUBLISHED, SB3, Result
from benchmarks.race import OURS, ROOT

PAGE = ROOT / "docs/reference/scores.md"
TABLE = re.compile(r"^\| `experiment=` .*\n(?:\|.*\n)*", re.MULTILINE)
COLOURS = {OURS: "tab:blue", SB3: "tab:orange"}


def write() -> None:
    results = published.read(published.RESULTS)
    PAGE.write_text(TABLE.sub(lambda _: table(results), PAGE.read_text()))
    draw(results).savefig(PAGE.with_suffix(".png"), dpi=90)
    print(table(results))


def table(results: list[Result]) -> str:
    """Markdown. A row is judged only once all its seeds have run."""
    rows = [["`experiment=`", "Steps", "Published", "Ours", "By seed", "SB3 here, by seed", "Reached"], ["---"] * 7]
    for name, row in PUBLISHED.items():
        ours, theirs = ([each.score for each in _runs(results, name, library)] for library in (OURS, SB3))
        source = f"{row.source} {_number(row.score)}" + (f" ± {row.spread:g}" if row.spread else "")
        if not ours:
            verdict = "not run"
        elif len(ours) < row.seeds:
            verdict = f"{len(ours)} of {row.seeds} seeds run"
        elif mean(ours) >= row.bar:
            verdict = "yes"
        elif len(theirs) == row.seeds and mean(theirs) < min(row.bar, mean(ours) + row.margin):
            verdict = "no, nor by SB3"
        else:
            verdict = "no"
        peer = f"**{_number(mean(theirs))}**: {_listed(theirs)}" if theirs else ""
        own = f"**{_number(mean(ours))}**" if ours else ""
        rows.append([f"`{name}`", f"{row.steps:,}", source, own, _listed(ours), peer, verdict])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


def draw(results: list[Result]) -> Figure:
    """A panel for each row that has a run, with every seed's training return."""
    names = [name for name in PUBLISHED if _runs(results, name, OURS)]
    lines = -(-len(names) // 3)
    figure = Figure((10, 0.3 + 2.3 * lines), layout="constrained")
    legend = {}
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(lines, 3, number)
        for library in SB3, OURS:
            for result in _runs(results, name, library):
                (legend[library],) = axes.plot(*np.array(result.curve).T, color=COLOURS[library], alpha=0.7, lw=1)
        legend["published score"] = axes.axhline(PUBLISHED[name].score, color="black", linestyle="--", lw=1)
        axes.set_title(name, fontsize=10)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("environment steps", fontsize=10)
    figure.supylabel("return while training", fontsize=10)
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=3, frameon=False)
    return figure


def _runs(results: list[Result], name: str, library: str) -> list[Result]:
    by_seed = {each.seed: each for each in results if (each.experiment, each.library) == (name, library)}
    return [by_seed[seed] for seed in sorted(by_seed)]


def _number(score: float) -> str:
    return f"{score:,.0f}"


def _listed(scores: list[float]) -> str:
    return "; ".join(map(_number, scores))


if __name__ == "__main__":
    write()
