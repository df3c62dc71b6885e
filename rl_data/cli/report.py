"""`rl-data report`: a table and curves of many runs, grouped by what differs between them."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from rl_data.cli import curves
from rl_data.cli.arguments import default_config
from rl_data.cli.config import PER_COMMAND_KEYS, affects_learning, flatten, is_under
from rl_data.cli.curves import Floats
from rl_data.lightning.run.folder import CHANGES, EARLIER, RESULT, read_result
from rl_data.lightning.run.table import Row, read_metrics, to_csv
from rl_data.settings import SettingError, suggestion

RESAMPLES = 2000
MIN_RUNS_FOR_INTERVAL = 5  # A bootstrap over fewer runs is far too narrow, so their range is shown.
_IGNORED = ("seed", "checkpoint", "logger", "env.legacy_defaults", "hydra", *PER_COMMAND_KEYS)


@dataclass
class Run:
    """What a finished run's folder says."""

    folder: Path
    settings: dict[str, str]  # resolved
    typed: dict[str, str]  # as given on the command line
    final_return: float | None  # None: the run had no environment
    rows: list[Row]

    def score(self, metric: str | None) -> float | None:
        """The last value of `metric`; by default, the final return."""
        if metric is None:
            return self.final_return
        return next((row[metric] for row in reversed(self.rows) if metric in row), None)


class Line(NamedTuple):
    """A group's line in the table. `low` and `high` are of the kind that `spread_name` gives; None for one run."""

    settings: str
    runs: int
    iqm: float
    low: float | None
    high: float | None


def report_command(args: argparse.Namespace) -> None:
    """Print the table, and write it and the plot to files."""
    runs = find_runs(args.folder.expanduser())
    if args.metric or any(run.final_return is None for run in runs):
        runs = _having(runs, args.metric or "eval/final_return")
    if args.x == "time":
        runs = _having(runs, curves.AXES["time"][0])
    groups = group(runs)
    lines = [_line(label, members, args.metric) for label, members in groups.items()]
    _print_table(lines, args.metric)
    if args.each:
        _print_runs(groups, args.metric)
    output = (args.output or curves.unlinked(args.folder.expanduser() / "report.png")).expanduser()
    plot(groups, args.metric, args.x or curves.default_axis(runs[0].rows), output, args.each)
    table = (args.table or curves.unlinked(output.with_suffix(".csv"))).expanduser()
    table.parent.mkdir(parents=True, exist_ok=True)
    metric = args.metric or "eval/final_return"
    cells = [[*line, metric, spread_name(line.runs) if line.runs > 1 else None] for line in lines]
    table.write_bytes(to_csv([[*Line._fields, "metric", "spread"], *cells]))
    print(f"Curves: {output}\nTable: {table}")


def find_runs(folder: Path) -> list[Run]:
    """The finished runs under `folder`, without those that a later run has set aside."""
    runs = []
    for path in sorted(path.parent for path in folder.rglob("metrics.csv") if (path.parent / "config.yaml").is_file()):
        if EARLIER in path.relative_to(folder).parts:
            continue
        if not (path / RESULT).is_file():
            print(f"Left out {path}: it has not finished", file=sys.stderr)
            continue
        try:
            runs.append(_read_run(path))
        except (ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
            print(f"Left out {path}: its files are damaged: {error}", file=sys.stderr)
    if not runs:
        raise SettingError(f"{folder} holds no finished run")
    return runs


def group(runs: list[Run]) -> dict[str, list[Run]]:
    """Group runs with equal resolved settings. Labels show the typed overrides, if those tell the groups apart."""
    by_settings = defaultdict(list)
    for run in runs:
        by_settings[tuple(sorted(run.settings.items()))].append(run)
    groups = list(by_settings.values())
    labels = _differences([members[0].typed for members in groups])
    if len(set(labels)) < len(groups):
        labels = _differences([members[0].settings for members in groups])
    return dict(sorted(zip(labels, groups, strict=True), key=lambda pair: pair[0]))


def interquartile_mean(values: Floats) -> Floats:
    """Over axis -2, without the lowest and highest quarter (rounded down) of the runs."""
    trimmed = values.shape[-2] // 4
    middle: Floats = np.sort(values, -2)[..., trimmed : values.shape[-2] - trimmed, :].mean(-2)
    return middle


def summarise(values: Floats) -> Floats:
    """From `[runs, points]` to `[3, points]`: the interquartile mean, and the low and high end of the spread.

    The spread is a 95% percentile bootstrap interval, or for few runs their range.
    """
    if len(values) < MIN_RUNS_FOR_INTERVAL:
        return np.vstack([interquartile_mean(values), values.min(0), values.max(0)])
    resampled = values[np.random.default_rng(0).integers(len(values), size=(RESAMPLES, len(values)))]
    return np.vstack([interquartile_mean(values), np.percentile(interquartile_mean(resampled), [2.5, 97.5], axis=0)])


def spread_name(runs: int) -> str:
    """What `summarise` gives as the spread of this many runs."""
    return "range" if runs < MIN_RUNS_FOR_INTERVAL else "95% interval"


def plot(groups: dict[str, list[Run]], metric: str | None, axis: str, output: Path, each: bool = False) -> None:
    """Plot each group's curve, over the steps that all its runs cover. With `each`, also plot every run."""
    if metric is None:
        runs = [run for members in groups.values() for run in members]
        evaluated = all(sum("eval/return" in row for row in run.rows) > 1 for run in runs)
        metric = "eval/return" if evaluated else "train/return"
    axes = curves.new_axes(axis, f"{metric} (IQM)")
    for label, members in groups.items():
        found = [(x, y) for x, y in (curves.curve(run.rows, metric, axis) for run in members) if len(x)]
        if found:
            shared = np.linspace(max(x[0] for x, _ in found), min(x[-1] for x, _ in found), 100)
            middle, low, high = summarise(np.array([np.interp(shared, x, y) for x, y in found]))
            band = f"{len(found)} runs, {spread_name(len(found))}" if len(found) > 1 else "1 run"
            (line,) = axes.plot(shared, middle, label=curves.plain_text(f"{label} ({band})"))
            axes.fill_between(shared, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
            for x, y in found if each else ():
                axes.plot(x, y, color=line.get_color(), alpha=0.5, linewidth=0.5)
    curves.save(axes, output)


def _read_run(folder: Path) -> Run:
    if (result := read_result(folder)) is None:
        raise ValueError(f"{RESULT} cannot be read")
    settings = _defaults() | flatten(yaml.safe_load((folder / "config.yaml").read_bytes()))
    overrides = folder / ".hydra/overrides.yaml"
    typed = yaml.safe_load(overrides.read_bytes()) if overrides.is_file() else []
    pairs = [text.lstrip("+").partition("=")[::2] for text in typed]
    if "compile" not in dict(pairs) and not settings["compile"]:  # An earlier default, with the results of `auto`.
        settings["compile"] = "auto"
    # A run whose settings changed at a resume must not be grouped with runs that always had the new ones.
    for entry in yaml.safe_load((folder / CHANGES).read_bytes()) if (folder / CHANGES).is_file() else ():
        for key in filter(affects_learning, entry["changed"]):
            settings[f"{key}(until {entry['env_steps'] or entry['updates']})"] = entry["changed"][key]["from"]
    return Run(folder, _relevant(settings.items()), _relevant(pairs), result.eval_return, read_metrics(folder))


@cache
def _defaults() -> dict[str, object]:
    """For the settings that did not exist when a run was made."""
    return flatten(default_config())


def _having(runs: list[Run], column: str) -> list[Run]:
    known = sorted({name for run in runs for row in run.rows for name in row})
    if column not in known:
        raise SettingError(f"no run has logged {column}.{suggestion(column, known)} They have: {', '.join(known)}")
    for run in runs:
        if run.score(column) is None:
            print(f"Left out {run.folder}: it has not logged {column}", file=sys.stderr)
    return [run for run in runs if run.score(column) is not None]


def _line(label: str, runs: list[Run], metric: str | None) -> Line:
    middle, low, high = summarise(np.array([[run.score(metric)] for run in runs], np.float64))[:, 0].tolist()
    if len(runs) == 1:
        return Line(label, 1, middle, None, None)
    return Line(label, len(runs), middle, low, high)


def _print_table(lines: list[Line], metric: str | None) -> None:
    width = max(len("settings"), *(len(line.settings) for line in lines))
    heading = f"final {metric or 'return'} (IQM)"
    digits = ".4g" if metric else ".1f"
    print(f"{'settings':<{width}}  runs  {heading}  spread")
    for line in lines:
        spread = "needs 2 seeds"
        if line.low is not None:
            spread = f"{line.low:{digits}} to {line.high:{digits}} ({spread_name(line.runs)})"
        print(f"{line.settings:<{width}}  {line.runs:>4}  {line.iqm:>{len(heading)}{digits}}  {spread}")


def _print_runs(groups: dict[str, list[Run]], metric: str | None) -> None:
    for label, members in groups.items():
        print(f"\n{label}")
        for run in members:
            print(f"  {run.score(metric):>10{'.4g' if metric else '.1f'}}  {run.folder}")


def _relevant(pairs: Iterable[tuple[str, object]]) -> dict[str, str]:
    def text(value: object) -> str:
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)

    return {key: text(value) for key, value in pairs if not is_under(key, _IGNORED)}


def _differences(settings: list[dict[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    differing = [key for key in keys if len({each.get(key) for each in settings}) > 1]
    fallback = "all runs" if len(settings) == 1 else "defaults"
    return [" ".join(f"{key}={each[key]}" for key in differing if key in each) or fallback for each in settings]
