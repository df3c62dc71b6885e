"""What `Draw(future=0.99)` costs, beside the same draw without it, on the workload of `data_path`."""

from functools import partial

import numpy as np

from benchmarks.race import OURS, Race, interleave, microseconds, print_header, print_row
from benchmarks.speed.workload import BATCH, CAPACITY, ENVS, EPISODE, GAMMA, Workload
from rl_data import Draw, NStep, NStepBuffer


def report(rounds: int) -> None:
    """Short episodes are the harder case, because most rows must then search for their episode's end."""
    print_header(
        f"Future goals: a draw of {BATCH}", "Episode length", "With future, µs", "Without, µs", "Times as long"
    )
    work = Workload()
    for length in (EPISODE, 50):
        work.steps = [(*step[:5], np.full(ENVS, t % length == 0)) for t, step in enumerate(work.steps, 1)]
        buffer = NStepBuffer(CAPACITY)
        work.fill(buffer.add, CAPACITY)
        draws = {OURS: Draw(BATCH, NStep(3, GAMMA), future=GAMMA), "plain": Draw(BATCH, NStep(3, GAMMA))}
        calls = {name: microseconds(partial(buffer.draw, draw)) for name, draw in draws.items()}
        race = Race("future", "µs", interleave(calls, rounds))
        print_row(f"{length:,}", race.cell(OURS), race.cell("plain"), f"{1 / race.ratio:.2f}")
