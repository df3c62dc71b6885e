"""Overlapped collection, the time to the first step, and Atari's steps per second."""

import statistics
import time
from functools import partial
from typing import Any

import gymnasium as gym

from benchmarks.race import interleave, print_header, print_row, python, train

OVERLAP = [  # experiment, steps, steps a round, updates a round
    ("sac_pendulum", 1024, 16, 16),
    ("sac_pendulum", 1024, 1, 1),
    ("dqn_cartpole", 4096, 256, 128),
]
ATARI = {"dqn_atari": ("total_steps=6000", "warmup_steps=100"), "ppo_atari": ("total_steps=6144",)}


class Slow(gym.Wrapper):
    def __init__(self, env: gym.Env, seconds: float) -> None:
        super().__init__(env)
        self.seconds = seconds

    def step(self, action: Any) -> Any:
        time.sleep(self.seconds)
        return self.env.step(action)


class FirstStep(gym.Wrapper):
    """Prints the time of the second step, by when the first is stored, and ends the run."""

    steps = 0

    def step(self, action: Any) -> Any:
        self.steps += 1
        if self.steps == 2:
            print(time.time())
            raise SystemExit
        return self.env.step(action)


def report(rounds: int) -> None:
    print_header("Overlap", "Experiment", "Steps a round", "Sleep a step, ms", "In turn, s", "Overlapped, s", "Gain")
    for case in OVERLAP:
        _overlap(*case, rounds)
    print_header("Warm start, s", "Importing torch and Lightning", "Reaching the first step", "Difference")
    imports = "-c", "import torch, lightning, time; print(time.time())"
    run = "train.py", "env.wrappers=[benchmarks.speed.loop.FirstStep]", "trainer.accelerator=cpu"
    bare, first = _medians([partial(_until_printed, *imports), partial(_until_printed, *run)], 3 * rounds)
    print_row(f"{bare:.2f}", f"{first:.2f}", f"{first - bare:+.2f}")


def report_atari(device: str) -> None:
    print_header(f"Atari while learning, {device}", "Experiment", "Game", "Steps per second")
    for experiment, length in ATARI.items():
        for game in "Pong", "Breakout":
            options = f"env.id=ALE/{game}-v5", f"trainer.accelerator={device}", "eval.episodes=1", "eval.max_steps=10"
            result = train(f"experiment={experiment}", *length, *options)
            print_row(experiment, game, f"{result['env_steps'] / result['seconds']:,.0f}")


def _overlap(experiment: str, steps: int, collect: int, updates: int, rounds: int) -> None:
    def seconds(*overrides: str) -> float:
        schedule = f"total_steps={steps}", f"collect_steps={collect}", f"updates={updates}", "warmup_steps=0"
        rest = "trainer.accelerator=cpu", "eval.episodes=1", "eval.max_steps=1"
        return train(f"experiment={experiment}", *schedule, *rest, *overrides)["seconds"]

    sleep = min(seconds(), seconds()) / steps
    slow = f"env.wrappers=[{{_target_:benchmarks.speed.loop.Slow,seconds:{sleep}}}]"
    in_turn, overlapped = _medians([partial(seconds, slow), partial(seconds, slow, "background=true")], rounds)
    figures = (f"{figure:.1f}" for figure in (1000 * sleep, in_turn, overlapped))
    print_row(f"`{experiment}`", str(collect), *figures, f"{in_turn / overlapped:.2f}x")


def _medians(calls: list[Any], rounds: int) -> list[float]:
    times = interleave({str(number): call for number, call in enumerate(calls)}, rounds)
    return [statistics.median(found) for found in times.values()]


def _until_printed(*arguments: str) -> float:
    started = time.time()
    return float(python(*arguments).split()[-1]) - started
