"""`rl-data report`: a table and curves of many runs, grouped by what differs between them."""

import argparse
import json
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from rl_data.cli.config import flatten
from rl_data.cli.curves import curve, new_axes, read_metrics
from rl_data.settings import SettingError

RESAMPLES = 2000
_IGNORED = ("seed", "resume", "weights", "checkpoint", "logger")


@dataclass
class Run:
    settings: dict[str, str]  # resolved
    typed: dict[str, str]  # as given on the command line
    score: float
    rows: list[dict[str, float]]


def report_command(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("rl-data report", description=__doc__.partition(": ")[2] if __doc__ else None)
    parser.add_argument("folder", type=Path, help="holds run folders, at any depth")
    parser.add_argument("--output", type=Path, metavar="FILE", help="the plot (default: report.png in the folder)")
    args = parser.parse_args(argv)
    groups = group(find_runs(args.folder.expanduser()))
    width = max(map(len, [*groups, "settings"]))
    print(f"{'settings':<{width}}  runs  final return (IQM)  95% interval")
    for label, runs in groups.items():
        middle, low, high = summarise(np.array([[run.score] for run in runs]))[:, 0]
        interval = f"{low:.1f} to {high:.1f}" if len(runs) > 1 else "needs 2 seeds"
        print(f"{label:<{width}}  {len(runs):>4}  {middle:>18.1f}  {interval}")
    output = args.output or args.folder.expanduser() / "report.png"
    plot(groups, output)
    print(f"Curves: {output}")


def find_runs(folder: Path) -> list[Run]:
    runs = []
    for path in sorted(path.parent for path in folder.rglob("metrics.csv") if (path.parent / "config.yaml").is_file()):
        try:
            score = json.loads((path / "result.json").read_bytes())["eval_return"]
            settings = flatten(yaml.safe_load((path / "config.yaml").read_bytes()))
            overrides = path / ".hydra/overrides.yaml"
            typed = yaml.safe_load(overrides.read_bytes()) if overrides.is_file() else []
            pairs = [text.lstrip("+").partition("=")[::2] for text in typed]
            runs.append(Run(_relevant(settings.items()), _relevant(pairs), score, read_metrics(path)))
        except (FileNotFoundError, ValueError, KeyError, yaml.YAMLError) as error:
            reason = (
                "it has not finished" if isinstance(error, FileNotFoundError) else f"its files are damaged: {error}"
            )
            print(f"Left out {path}: {reason}", file=sys.stderr)
    if not runs:
        raise SettingError(f"{folder} holds no finished run")
    return runs


def group(runs: list[Run]) -> dict[str, list[Run]]:
    """Runs belong together if their resolved settings agree. Labels use what was typed, if that tells them apart."""
    by_settings = defaultdict(list)
    for run in runs:
        by_settings[tuple(sorted(run.settings.items()))].append(run)
    groups = list(by_settings.values())
    labels = _differences([members[0].typed for members in groups])
    if len(set(labels)) < len(groups):
        labels = _differences([members[0].settings for members in groups])
    return dict(sorted(zip(labels, groups, strict=True), key=lambda pair: pair[0]))


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Over axis -2, without the lowest and highest quarter (rounded down) of the runs."""
    trimmed = values.shape[-2] // 4
    return np.sort(values, -2)[..., trimmed : values.shape[-2] - trimmed, :].mean(-2)


def summarise(values: np.ndarray) -> np.ndarray:
    """From `[runs, points]` to `[3, points]`: the interquartile mean, and its 95% percentile bootstrap interval."""
    resampled = values[np.random.default_rng(0).integers(len(values), size=(RESAMPLES, len(values)))]
    return np.vstack([interquartile_mean(values), np.percentile(interquartile_mean(resampled), [2.5, 97.5], axis=0)])


def plot(groups: dict[str, list[Run]], output: Path) -> None:
    runs = [run for members in groups.values() for run in members]
    key = "eval/return" if all(len(curve(run.rows, "eval/return")[1]) > 1 for run in runs) else "train/return"
    axes = new_axes(curve(runs[0].rows, key)[0], f"{key} (IQM, 95% interval)")
    for label, members in groups.items():
        curves = [found for run in members if len((found := curve(run.rows, key)[1:])[0])]
        if curves:
            steps = np.linspace(max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves), 100)
            middle, low, high = summarise(np.array([np.interp(steps, *found) for found in curves]))
            (line,) = axes.plot(steps, middle, label=label.replace("$", r"\$"))
            axes.fill_between(steps, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    if axes.lines:
        axes.legend(frameon=False, fontsize="small")
    output.parent.mkdir(parents=True, exist_ok=True)
    axes.figure.savefig(output)


def _relevant(pairs: Any) -> dict[str, str]:
    def text(value: Any) -> str:
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)

    return {key: text(value) for key, value in pairs if key.partition(".")[0] not in _IGNORED}


def _differences(settings: list[dict[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    differing = [key for key in keys if len({each.get(key) for each in settings}) > 1]
    fallback = "all runs" if len(settings) == 1 else "defaults"
    return [" ".join(f"{key}={each[key]}" for key in differing if key in each) or fallback for each in settings]
