"""Walks through the wrappers of an environment."""

from collections.abc import Iterator

import gymnasium as gym
from gymnasium.vector import VectorWrapper


def layers(env: object) -> Iterator[object]:
    """`env` and all that it wraps, from the outside in."""
    yield env
    if isinstance(env, (gym.Wrapper, VectorWrapper)):
        yield from layers(env.env)
