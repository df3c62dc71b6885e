"""Walks through the wrappers of an environment, and finds the normalisers among them."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorRewardWrapper, VectorWrapper

NORMALIZERS = {"NormalizeObservation": "obs_rms", "NormalizeReward": "return_rms"}  # With their statistics.


def layers(env: object) -> Iterator[object]:
    """`env` and all that it wraps, from the outside in."""
    yield env
    if isinstance(env, (gym.Wrapper, VectorWrapper)):
        yield from layers(env.env)


def updating_normalizers(env: object) -> set[str]:
    """Which of `NORMALIZERS` wrap `env` and still update their statistics."""
    updating = [layer for layer in layers(env) if getattr(layer, "update_running_mean", False)]
    return {name for name, statistics in NORMALIZERS.items() if any(hasattr(each, statistics) for each in updating)}


def unscale_rewards(env: object, is_normalized: bool = False) -> bool:
    """Make `NormalizeReward`, and the reward wrappers around it, pass rewards on unchanged. False if there is none.

    Args:
        is_normalized: `env` is a vector whose single environments have a `NormalizeReward`.
    """
    layer: Any
    for layer in reversed(list(layers(env))):
        if hasattr(layer, "return_rms"):
            is_normalized = True
            layer.update_running_mean = False
            layer.return_rms.var, layer.epsilon = 1.0, 0.0
        elif is_normalized and isinstance(layer, (gym.RewardWrapper, VectorRewardWrapper)):
            setattr(layer, "reward" if isinstance(layer, gym.RewardWrapper) else "rewards", lambda reward: reward)
    return is_normalized
