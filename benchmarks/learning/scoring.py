"""Scores a run as the published sources did. Episodes are played in plain Gymnasium, without this library's code."""

from collections.abc import Callable

import gymnasium as gym
import numpy as np

AT_ONCE = 50
FIRST_SEED = 1_000_000
CURVE_POINTS = 40

Report = tuple[int, float, float]  # steps so far, and the mean return and length of the episodes since the last one


def greedy_return(policy: Callable[[np.ndarray], np.ndarray], env_id: str, episodes: int) -> float:
    """The mean return of `policy`, from `obs` `[B, ...]` to actions `[B, ...]`. All runs use the same reset seeds."""
    envs = [gym.make(env_id) for _ in range(min(AT_ONCE, episodes))]
    space = envs[0].action_space
    total = 0.0
    for first in range(0, episodes, AT_ONCE):
        playing = {env: env.reset(seed=FIRST_SEED + first + i)[0] for i, env in enumerate(envs[: episodes - first])}
        while playing:
            actions = policy(np.stack(list(playing.values())))
            if isinstance(space, gym.spaces.Box):
                actions = actions.clip(space.low, space.high)
            for env, action in zip(list(playing), actions, strict=True):
                playing[env], reward, terminated, truncated, _ = env.step(action)
                total += float(reward)
                if terminated or truncated:
                    del playing[env]
    for env in envs:
        env.close()
    return total / episodes


def training_return(reports: list[Report], episodes: int = 100) -> float:
    """The mean return of the last `episodes` of training. A report has its steps / mean length episodes."""
    steps, returns, lengths = np.array(reports).T
    counts = np.diff(steps, prepend=0) / lengths
    later = counts[::-1].cumsum()[::-1] - counts
    return float(np.average(returns, weights=(episodes - later).clip(0, counts)))


def thinned(reports: list[Report]) -> list[tuple[int, float]]:
    """The learning curve, averaged into at most `CURVE_POINTS` bins of equally many steps."""
    table = np.array(reports)
    stretch = np.ceil(table[:, 0] * CURVE_POINTS / table[-1, 0])
    stretches = [table[stretch == number] for number in np.unique(stretch)]
    return [(int(part[:, 0].mean()), float(f"{part[:, 1].mean():.4g}")) for part in stretches]
