"""Derives independent seeds for each rank, purpose and environment, and saves the global random generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from rl_data.protocols import State

TRAIN, EVALUATION, FINAL_EVALUATION, BUFFER, EXPLORATION, FACTORY, OPPONENTS = range(7)


def derive(seed: int, rank: int, purpose: int, *key: int) -> int:
    """A seed that is independent for each `rank`, `purpose` and `key`. Its 31 bits suit every simulator."""
    return int(np.random.SeedSequence(seed, spawn_key=(rank, purpose, *key)).generate_state(1)[0] >> 1)


def for_envs(num_envs: int, seed: int, rank: int, purpose: int, env_steps: int) -> list[int]:
    """One seed for each environment. They depend on `env_steps`, so a restart does not repeat earlier episodes."""
    return [derive(seed, rank, purpose, number, env_steps) for number in range(num_envs)]


def seed_globals(seed: int) -> None:
    """Seed Python, NumPy and torch, on every device."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def random_state(device: torch.device) -> State:
    """The states of the generators of Python, NumPy, torch and `device`."""
    own = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "device_type": device.type,
        "device": own,
    }


def set_random_state(state: State, device: torch.device) -> None:
    """The inverse of `random_state`. A device's generator is skipped if it was saved on another type of device."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu())
    if state["device"] is not None and state["device_type"] == device.type:
        torch.get_device_module(device).set_rng_state(state["device"].cpu(), device)


@contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    """Restore the global generators after the block, so that it does not change the random numbers of training."""
    before = random_state(device)
    try:
        yield
    finally:
        set_random_state(before, device)
