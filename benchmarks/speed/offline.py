"""A draw from a dataset beside the same draw from live steps, and the bytes that further draws add."""

import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.race import interleave, print_header, print_row
from benchmarks.speed.workload import ENVS, EPISODE, Workload
from rl_data import Draw, NStep, NStepBuffer, Prioritized, ReturnToGo, RLDataModule

STEPS = 1_000_000
DRAWS = {
    "256, 3-step": Draw(256, NStep(3, 0.99)),
    "256, raw steps": Draw(256),
    "64 sequences of 20, 3-step": Draw(64, NStep(3, 0.99), length=20),
    "64 sequences of 20, returns-to-go": Draw(64, ReturnToGo(), length=20),
}
PRIORITIZED = {"256 by priority, 3-step": Draw(256, NStep(3, 0.99), sampler=Prioritized())}


def episodes(work: Workload, steps: int) -> Iterator[dict[str, np.ndarray]]:
    """The steps of `work.fill`, as a dataset."""
    obs, action, reward, next_obs, terminated, truncated = (np.stack(rows, 1) for rows in zip(*work.steps, strict=True))
    for number in range(steps // EPISODE):
        env = number % ENVS
        yield {
            "observations": np.concatenate([obs[env], next_obs[env, -1:]]),
            "actions": action[env],
            "rewards": reward[env],
            "terminations": terminated[env],
            "truncations": truncated[env],
        }


def report(rounds: int, steps: int = STEPS) -> None:
    work = Workload()
    print_header("Datasets", "Draw, µs", "Storage", "Dataset", "Live steps", "Ratio")
    for storage in ("ram", "memmap", "device"):
        live = NStepBuffer(steps, storage=storage, device="cpu")
        live.set_draws(PRIORITIZED)
        work.fill(live.add, steps)
        recorded = NStepBuffer(storage=storage, device="cpu")
        RLDataModule.offline(episodes(work, steps), PRIORITIZED, updates=1, buffer=recorded)
        for title, draw in (DRAWS | PRIORITIZED).items():
            entrants = {"dataset": _timed(partial(recorded.draw, draw)), "live": _timed(partial(live.draw, draw))}
            dataset, lived = map(statistics.median, interleave(entrants, 5 * rounds).values())
            print_row(title, storage, f"{dataset:.1f}", f"{lived:.1f}", f"{dataset / lived:.2f}x")

    print_header("Bytes held, with the dataset", "Draws", "MB", "Bytes a step beyond one draw")
    one = _bytes_held(work, steps, dict(list(DRAWS.items())[:1]))
    print_row("one", f"{one / 1e6:.1f}", "")
    for title, draws in (("the four uniform ones", DRAWS), ("those and the one by priority", DRAWS | PRIORITIZED)):
        held = _bytes_held(work, steps, draws)
        print_row(title, f"{held / 1e6:.1f}", f"{(held - one) / steps:z.2f}")


def _timed(call: Callable[[], Any], calls: int = 100) -> Callable[[], float]:
    """An entrant that gives microseconds of this process's CPU time."""
    call()

    def measure() -> float:
        started = time.process_time()
        for _ in range(calls):
            call()
        return 1e6 * (time.process_time() - started) / calls

    return measure


def _bytes_held(work: Workload, steps: int, draws: dict[str, Draw]) -> int:
    """The bytes that Python and NumPy have allocated for a DataModule after it has served each of `draws`."""
    tracemalloc.start()
    data = RLDataModule.offline(episodes(work, steps), draws, updates=1)
    assert isinstance(data.buffer, NStepBuffer)
    for draw in draws.values():
        data.buffer.draw(draw)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return held
