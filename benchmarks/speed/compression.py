"""`compress=True` on real Atari frames, from random play: the bytes held, and what adding and drawing cost (Linux)."""

import multiprocessing
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import ale_py
import gymnasium as gym
import numpy as np
import torch

from benchmarks.race import Race, interleave, microseconds, print_header, print_row
from benchmarks.speed.memory import status
from benchmarks.speed.workload import ENVS, adder
from rl_data import NStep, NStepBuffer

GAMES = "Pong", "Breakout", "MsPacman"
PLAYED, CAPACITY = 8_000, 100_000
WAYS = {"raw": {}, "ram": {"compress": True}, "memmap": {"compress": True, "storage": "memmap"}}


def report(rounds: int) -> None:
    print_header("Compression", "Game", "Storage", "Bytes each", "Add 8, µs", "Draw 32, µs")
    for game in GAMES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for row in pool.submit(_measure, game, rounds).result():
                print_row(game, *row)


def _measure(game: str, rounds: int) -> list[list[str]]:
    torch.set_num_threads(1)
    steps, estimator = _random_play(game), NStep(n=3, gamma=0.99)
    NStepBuffer(80, frame_stack=4, compress=True).add(*steps[0])  # Loads the code, which is no part of a buffer's size.
    adds, draws, sizes = {}, {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name in reversed(WAYS):
            before = status("RssAnon") + shutil.disk_usage(folder).used * (name == "memmap")
            buffer = NStepBuffer(CAPACITY, frame_stack=4, directory=folder, **WAYS[name])
            adds[name] = adder(buffer.add, steps)
            for _ in range(2 * CAPACITY // ENVS):  # Twice round the ring, so that any waste shows.
                adds[name]()
            after = status("RssAnon") + shutil.disk_usage(folder).used * (name == "memmap")
            sizes[name] = (after - before) / CAPACITY
            draws[name] = partial(buffer.sample, 32, estimator)
        timed = [{name: microseconds(call) for name, call in calls.items()} for calls in (adds, draws)]
        races = [Race(game, "µs", interleave(entrants, rounds)) for entrants in timed]
    return [[name, f"{sizes[name]:,.0f}", *(race.cell(name) for race in races)] for name in WAYS]


def _random_play(game: str) -> list[tuple[np.ndarray, ...]]:
    """Steps as arguments of `buffer.add`. Repeating them does not flatter the ratio: frames are compressed singly."""
    gym.register_envs(ale_py)
    envs = gym.make_vec(f"ALE/{game}-v5", ENVS, autoreset_mode="SameStep", repeat_action_probability=0.0)
    envs.action_space.seed(0)
    obs, _ = envs.reset(seed=0)
    steps = []
    for _ in range(PLAYED // ENVS):
        action = envs.action_space.sample()
        later, reward, terminated, truncated, info = envs.step(action)
        next_obs = np.where((terminated | truncated)[:, None, None, None], info.get("final_obs", later), later)
        steps.append((obs, action, reward.astype(np.float32), next_obs, terminated, truncated))
        obs = later
    envs.close()
    return steps
