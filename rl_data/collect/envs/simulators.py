"""What is known about an environment's class: how it resets, how it is seeded, and what its wrappers keep."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rl_data.collect.envs.layers import layers as layers
from rl_data.settings import SettingError

Vector = VectorEnv[Any, Any, Any]
Info = Mapping[str, Any]

AUTORESET = {mode.name.lower(): mode for mode in AutoresetMode}
STOCK = SyncVectorEnv, AsyncVectorEnv
# By name, so that neither package is imported.
ATARI = "ale_py.vector_env.AtariVectorEnv"
GYMNAX_VECTOR = "gymnax.wrappers.gym.GymnaxToVectorGymWrapper"
_STATISTICS = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}


def atari_last_info(before: Info, after: Info, terminated: np.ndarray) -> Info:
    """ALE resets before it reads its counters. The last step's values follow from those on both sides of it."""
    if not {"lives", "frame_number", "episode_frame_number"} <= before.keys() & after.keys():
        return after  # A wrapper has replaced them.
    frame = after["frame_number"] - after["episode_frame_number"]
    return {
        **after,
        "lives": np.maximum(before["lives"] - terminated, 0),
        "frame_number": frame,
        "episode_frame_number": before["episode_frame_number"] + frame - before["frame_number"],
    }


def seed_argument(envs: Vector, seeds: Sequence[int]) -> Any:
    """From a seed for each environment to the `seed` that `reset` takes. Most classes take only one."""
    if ATARI in class_names(envs.unwrapped):
        return np.array(seeds)
    return list(seeds) if isinstance(envs.unwrapped, STOCK) else seeds[0]


def class_names(env: object) -> list[str]:
    """The dotted names of its class and of the base classes, by which no package has to be imported."""
    return [f"{kind.__module__}.{kind.__qualname__}" for kind in type(env).__mro__]


def declared_mode(envs: Vector) -> AutoresetMode | None:
    """The autoreset mode that `envs` states, or that its class is known for."""
    inner = envs.unwrapped
    # ALE writes its mode into the metadata that all vector classes inherit, so that dict says nothing.
    in_metadata = None if envs.metadata is VectorEnv.metadata else envs.metadata.get("autoreset_mode")
    by_wrapper = None if envs.metadata is inner.metadata else in_metadata
    by_class = AutoresetMode.SAME_STEP if GYMNAX_VECTOR in class_names(inner) else None
    mode = by_wrapper or getattr(inner, "autoreset_mode", None) or in_metadata or by_class
    if mode is None or isinstance(mode, AutoresetMode):
        return mode
    for known in AutoresetMode:
        if str(mode).lower() in (known.name.lower(), known.value.lower()):
            return known
    raise SettingError(f"env declares the autoreset mode {mode!r}; expected a gymnasium.vector.AutoresetMode")


def autoreset_mode(envs: Vector, setting: str | None) -> AutoresetMode:
    """The mode to step `envs` in, given `env.autoreset`."""
    declared = declared_mode(envs)
    name = type(envs.unwrapped).__name__
    if declared is None and setting is None:
        warnings.warn(
            f"{name} declares no autoreset mode, and is taken to reset at the next step. If it does not, its "
            "episodes are stored wrongly. Set env.autoreset to next_step, same_step or disabled; `rl-data check` "
            "shows which it is.",
            stacklevel=1,
        )
    # Saved configs hold next_step whatever their environment does, so it never overrules a declaration.
    if setting is None or AUTORESET[setting] in (declared, AutoresetMode.NEXT_STEP):
        return declared or AutoresetMode.NEXT_STEP
    classes = [class_names(layer)[0] for layer in layers(envs)]
    if declared is not None and all(each.startswith(("gymnasium.", ATARI, GYMNAX_VECTOR)) for each in classes):
        message = f"env.autoreset={setting} has no effect: this {name} is known to use {declared.name.lower()}."
        warnings.warn(message, stacklevel=1)
        return declared
    return AUTORESET[setting]


def running_statistics(envs: Vector) -> list[str]:
    """The names of the wrappers that scale by statistics which they are still gathering."""
    inner = envs.unwrapped
    wrappers = list(layers(envs))
    if isinstance(inner, SyncVectorEnv):
        wrappers += layers(inner.envs[0])
    names = [type(wrapper).__name__ for wrapper in wrappers if getattr(wrapper, "update_running_mean", False)]
    if isinstance(inner, AsyncVectorEnv):
        held = [name for attribute, name in _STATISTICS.items() if all(inner.call("has_wrapper_attr", attribute))]
        can_stop = all(inner.call("has_wrapper_attr", "update_running_mean"))
        if held and can_stop and any(inner.call("update_running_mean")):
            names += held
    return names
