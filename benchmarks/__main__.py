"""Runs the benchmarks and prints their tables. Nothing else should be running."""

import argparse
import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from importlib.metadata import version

import torch

from benchmarks.race import OURS, ROOT, Race, print_header, print_row, python
from benchmarks.speed import batched_ppo, chart, compression, loop, memory, offline, overhead, pool, whole_runs

COUNTS = ("calls", "launches")  # Each has options of its own: python -m benchmarks.speed.calls --help
TIMES = ("data", "tax", "runs", "batched", "batched-learning", "offline", "gpu", "memory", "pixels", "loop", "atari")
SECTIONS = (*COUNTS, *TIMES, "pool")
MORE = ("full-runs", "full-gpu", "run-memory")
VERSIONS = ("torch", "lightning", "numba", "stable-baselines3", "rsl-rl-lib")
FOLDER = ROOT / "outputs/benchmarks"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"default: {' '.join(SECTIONS)}; slower: {' '.join(MORE)}")
    parser.add_argument("--rounds", type=int, default=3, help="of whole runs; the data path gets ten times as many")
    args = parser.parse_args()
    if args.rounds < 2 or set(args.sections) - {*SECTIONS, *MORE}:
        parser.error(f"give 2 rounds or more, and sections from: {' '.join(SECTIONS + MORE)}")
    FOLDER.mkdir(parents=True, exist_ok=True)
    gpu = torch.cuda.is_available()
    print(", ".join(f"{name} {version(name)}" for name in VERSIONS))
    for section in args.sections or SECTIONS:
        lengths = whole_runs.FULL if section.startswith("full") else whole_runs.SHORT
        if section in COUNTS:
            print(python("-m", f"benchmarks.speed.{section}"), end="")
        elif section == "data":
            _data_path(10 * args.rounds)
        elif section == "tax":
            with _one_core():
                _table(section, overhead.races(3 * args.rounds))
        elif section.endswith("gpu") and not gpu:
            print("\nThere is no GPU, so its section is skipped.")
        elif section.endswith(("runs", "gpu")):
            _table(section, whole_runs.races(lengths, "gpu" if section.endswith("gpu") else "cpu", args.rounds))
        elif section == "batched":
            (FOLDER / "batched.json").write_text(json.dumps([asdict(race) for race in batched_ppo.races(args.rounds)]))
        elif section == "batched-learning":
            batched_ppo.report_learning()
        elif section == "offline":
            with _one_core():
                offline.report(args.rounds)
        elif section == "pixels":
            compression.report(3 * args.rounds)
        elif section == "loop":
            loop.report(args.rounds)
        elif section == "pool":
            pool.report(args.rounds)
        elif section == "atari":
            loop.report_atari("gpu" if gpu else "cpu")
        else:
            memory.report() if section == "memory" else memory.report_runs()
    if saved := [path for section in SECTIONS if (path := FOLDER / f"{section}.json").exists()]:
        chart.draw([Race(**race) for path in saved for race in json.loads(path.read_text())], FOLDER / "speed.png")
        print(f"\nSamples and chart: {FOLDER}")


def _table(section: str, races: Iterable[Race]) -> None:
    print_header(section, "Work", OURS, "Peers", "Beside the fastest")
    finished = []
    for race in races:
        print_row(*race.row())
        finished.append(asdict(race))
        (FOLDER / f"{section}.json").write_text(json.dumps(finished))


def _data_path(rounds: int) -> None:
    with _one_core():
        import jax

        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        from benchmarks.speed import data_path, data_path_extras, future_goals, returns

        _table("data", (race for module in (data_path, data_path_extras, returns) for race in module.races(rounds)))
        future_goals.report(rounds)
    print_header("Agreement with rlax", "Function", "Largest difference")
    for name, difference in returns.differences_from_rlax().items():
        print_row(name, f"{difference:.0e}")
        if not difference < 1e-10:
            raise SystemExit(f"{name} disagrees with rlax")


@contextlib.contextmanager
def _one_core() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


if __name__ == "__main__":
    main()
