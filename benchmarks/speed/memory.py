"""Resident memory, and how it and the draw's time grow with the buffer. Each case runs in a fresh process (Linux)."""

import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from subprocess import DEVNULL, Popen

import torch

from benchmarks.race import ROOT, microseconds, print_header, print_row
from benchmarks.speed.workload import ACTION, OBS, Workload
from rl_data import NStep, NStepBuffer

RAW_BYTES = {0: 4 * (OBS + ACTION + 1) + 2, 4: 84 * 84 + 8 + 4 + 2}  # by frames: each observation once
CASES = [(100_000, 0), (1_000_000, 0), (10_000_000, 0), (100_000, 4), (1_000_000, 4)]
ON_DISK = ["experiment=dqn_atari", "buffer.storage=memmap", "buffer.capacity=200_000", "num_envs=8"]
ON_DISK += ["total_steps=200_000", "warmup_steps=190_000", "eval.episodes=1", "eval.max_steps=10"]
# Ten times the usual steps, with fewer updates for each.
LONG_RUNS = [
    ["buffer=nstep", "total_steps=1_500_000", "updates=1"],
    ["buffer=rollout", "total_steps=1_500_000", "passes=1"],
    ON_DISK,
]


def report() -> None:
    columns = "Observation", "Transitions", "Bytes each", "While saving", "Raw bytes", "Draw 256, µs"
    print_header("Memory of a buffer", *columns)
    for transitions, frames in CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            figures = pool.submit(_measure, transitions, frames).result()
        held, saving, draw = (f"{figure:,.0f}" for figure in figures)
        print_row(
            "84x84x4" if frames else "17 floats", f"{transitions:,}", held, saving, f"{RAW_BYTES[frames]:,}", draw
        )


def report_runs(runs: list[list[str]] = LONG_RUNS) -> None:
    print_header("Anonymous memory of a run, MB", "Run", "At 25% of its time", "At 50%", "At 90%", "Files", "Steps")
    for overrides in runs:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "train.py", *overrides, "trainer.accelerator=cpu", f"hydra.run.dir={folder}"]
            process, samples = Popen(command, cwd=ROOT, stdout=DEVNULL, stderr=DEVNULL), []
            while process.poll() is None:
                samples.append(status("RssAnon", process.pid) / 1e6)
                time.sleep(0.2)
            steps = json.loads((Path(folder) / "result.json").read_text())["env_steps"]
            files = sum(path.stat().st_size for path in Path(folder).rglob("*")) / 1e6
        sizes = [samples[int(share * len(samples))] for share in (0.25, 0.5, 0.9)] + [files]
        print_row(f"`{' '.join(overrides[:3])}`", *(f"{size:,.1f}" for size in sizes), f"{steps:,}")


def _measure(transitions: int, frames: int) -> tuple[float, float, float]:
    torch.set_num_threads(1)
    work, estimator = Workload(frames), NStep(n=3, gamma=0.99)
    with tempfile.TemporaryDirectory() as folder:
        warm = NStepBuffer(80, frame_stack=frames or 1)  # Loads the kernels, which are no part of a buffer's size.
        work.fill(warm.add, 80)
        torch.save(warm.state_dict(), f"{folder}/buffer.pt")
        before, buffer = status("VmRSS"), NStepBuffer(transitions, frame_stack=frames or 1)
        work.fill(buffer.add, transitions)
        held = status("VmRSS") - before
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        torch.save(buffer.state_dict(), f"{folder}/buffer.pt")
        saving = status("VmHWM") - before
    draw = microseconds(lambda: buffer.sample(256, estimator))
    return held / transitions, saving / transitions, statistics.median(draw() for _ in range(9))


def status(key: str, process: int | str = "self") -> int:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))
