"""Independent seeds for every rank, purpose and environment."""

import numpy as np

TRAIN, EVALUATION, FINAL_EVALUATION, BUFFER, EXPLORATION = range(5)


def derive(seed: int, rank: int, purpose: int, *key: int) -> int:
    """31 bits, the most that every simulator takes."""
    return int(np.random.SeedSequence(seed, spawn_key=(rank, purpose, *key)).generate_state(1)[0] >> 1)


def for_envs(num_envs: int, seed: int, rank: int, purpose: int, env_steps: int) -> list[int]:
    return [derive(seed, rank, purpose, number, env_steps) for number in range(num_envs)]
