"""Times several libraries on the same work, in turns, and prints the comparison as a table.

A race is one such comparison. Its entrants are rl_data and its peers, the other libraries.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parents[1]
OURS = "rl_data"
READY = "Warmed up."  # What an entrant prints before it waits for its turn.
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
Result = TypeVar("Result")


@dataclass
class Race:
    """The `times` that each entrant took for one piece of `work`, one for each round."""

    work: str
    unit: str
    times: dict[str, list[float]]

    def median(self, name: str) -> float:
        return statistics.median(self.times[name])

    @property
    def fastest_peer(self) -> str:
        return min((name for name in self.times if name != OURS), key=self.median)

    @property
    def ratio(self) -> float:
        return self.speedup_over(self.fastest_peer)

    def speedup_over(self, peer: str) -> float:
        """How many times faster rl_data is than `peer`: the median of the rounds' ratios, which cancels drift."""
        return statistics.median(theirs / ours for theirs, ours in zip(self.times[peer], self.times[OURS], strict=True))

    def cell(self, name: str) -> str:
        low, middle, high = statistics.quantiles(self.times[name], method="inclusive")
        digits = 0 if middle >= 100 else 1 if middle >= 10 else 2
        return f"{middle:,.{digits}f} ± {(high - low) / 2:,.{digits}f}"

    def row(self) -> list[str]:
        peers = sorted((name for name in self.times if name != OURS), key=self.median)
        listed = "; ".join(f"{name} {self.cell(name)}" for name in peers)
        return [f"{self.work}, {self.unit}", self.cell(OURS), listed, f"{self.ratio:.2f}x"]


def interleave(entrants: Mapping[str, Callable[[], Result]], rounds: int) -> dict[str, list[Result]]:
    """Each entrant measures itself once a round. The order rotates, so that none always follows the same one."""
    names = list(entrants)
    times: dict[str, list[Result]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name].append(entrants[name]())
    return times


def microseconds(call: Callable[[], Any], seconds: float = 0.04) -> Callable[[], float]:
    """An entrant that repeats `call` for about `seconds` of CPU time. Compilation happens here, before any timing."""
    for _ in range(3):
        call()

    def measure() -> float:
        calls, started = 0, time.process_time()
        while (elapsed := time.process_time() - started) < seconds:
            for _ in range(1 + calls // 4):
                call()
            calls += 1 + calls // 4
        return 1e6 * elapsed / calls

    return measure


def python(*arguments: str, timeout: float | None = None) -> str:
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=timeout)
    if done.returncode:
        raise RuntimeError(f"{' '.join(arguments)} failed:\n{done.stderr}")
    return done.stdout


def train(*overrides: str, timeout: float | None = None) -> dict[str, Any]:
    """The `result.json` of one run in a fresh process."""
    with tempfile.TemporaryDirectory() as folder:
        python("train.py", *overrides, f"hydra.run.dir={folder}", timeout=timeout)
        return json.loads((Path(folder) / "result.json").read_text())


def train_sb3(*arguments: str, timeout: float | None = None) -> dict[str, Any]:
    return json.loads(python("-m", "benchmarks.peers.sb3_run", *arguments, timeout=timeout).splitlines()[-1])


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))
