"""Whole training runs beside Stable-Baselines3, each in a fresh process."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.race import OURS, Race, interleave, train, train_sb3

SHORT = {"ppo_cartpole": 30_000, "dqn_cartpole": 10_000, "sac_pendulum": 1_500}
FULL = {"ppo_cartpole": 100_000, "dqn_cartpole": 50_000, "sac_pendulum": 20_000}
PLAIN = "agent._target_=benchmarks.peers.plain_dqn.PlainDQN", "estimator.n=1", "+trainer.gradient_clip_val=10"


def races(lengths: dict[str, int], device: str, rounds: int) -> Iterator[Race]:
    train(f"trainer.accelerator={device}", "total_steps=1100")  # Fills numba's cache on disk.
    train(f"trainer.accelerator={device}", "experiment=ppo_cartpole", "total_steps=256")
    for experiment, plain in [*((name, False) for name in lengths), ("dqn_cartpole", True)]:
        steps = lengths[experiment]
        ours = f"experiment={experiment}", f"total_steps={steps}", f"trainer.accelerator={device}", "eval.episodes=1"
        for threads in (1, 2) if device == "cpu" and not plain else (1,):
            options = f"--device={device.replace('gpu', 'cuda')}", f"--threads={threads}"
            runs = {
                OURS: partial(train, *ours, *PLAIN * plain, f"threads={threads}"),
                "SB3": partial(train_sb3, experiment, str(steps), *options),
            }
            work: set[tuple[int, int]] = set()
            times = interleave({name: partial(_seconds, run, work) for name, run in runs.items()}, rounds)
            if len(work) != 1:
                raise RuntimeError(f"{experiment}: the entrants' steps and updates differ: {work}")
            place = f"{threads} thread{'s' * (threads > 1)}" if device == "cpu" else "GPU"
            yield Race(f"{experiment}{', a plain module' * plain}, {steps:,} steps, {place}", "s", times)


def _seconds(run: Any, work: set[tuple[int, int]]) -> float:
    result = run()
    work.add((result["env_steps"], result["updates"]))
    return result["seconds"]
