"""The steps that every entrant stores."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

ENVS, OBS, ACTION, EPISODE = 8, 17, 6, 1000
CAPACITY, BATCH, SEQUENCES, LENGTH, GAMMA = 1_000_000, 256, 64, 80, 0.99


def adder(add: Callable[..., Any], arguments: list[Any]) -> Callable[[], Any]:
    """A function that adds the next step. Inputs are converted beforehand, so that only `add` is timed."""
    ready = itertools.cycle(arguments)
    return lambda: add(*next(ready))


class Workload:
    """One episode of each environment, repeated as often as needed. `steps` are the arguments of `buffer.add`."""

    def __init__(self, frames: int = 0) -> None:
        """With `frames`, observations are stacks of 84x84 bytes."""
        rng = np.random.default_rng(0)
        if frames:
            film = rng.integers(256, size=(ENVS, EPISODE + frames, 84, 84), dtype=np.uint8)
            obs = [film[:, t : t + frames] for t in range(EPISODE + 1)]
            actions = rng.integers(6, size=(EPISODE, ENVS))
        else:
            obs = list(rng.random((EPISODE + 1, ENVS, OBS), np.float32))
            actions = rng.random((EPISODE, ENVS, ACTION), np.float32)
        rewards, never = rng.random((EPISODE, ENVS), np.float32), np.zeros(ENVS, bool)
        self.steps = [
            (obs[t], actions[t], rewards[t], obs[t + 1], never, np.full(ENVS, t == EPISODE - 1)) for t in range(EPISODE)
        ]

    def fill(self, add: Callable[..., Any], transitions: int) -> None:
        for step in itertools.islice(itertools.cycle(self.steps), transitions // ENVS):
            add(*step)

    def named_steps(self) -> list[dict[str, np.ndarray]]:
        return [
            {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, "done": ended | cut}
            for obs, action, reward, next_obs, ended, cut in self.steps
        ]

    def columns(self, transitions: int) -> dict[str, np.ndarray]:
        """Episode after episode, for the peers that fill in bulk."""
        steps = self.named_steps()
        once = {name: np.concatenate(np.stack([step[name] for step in steps], 1)) for name in steps[0]}
        return {name: np.concatenate([array] * (transitions // len(array))) for name, array in once.items()}
