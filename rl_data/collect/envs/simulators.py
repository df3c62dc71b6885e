"""Facts about a vector environment: its library, its autoreset mode, how it is seeded, and what its wrappers keep."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rl_data.collect.envs.layers import NORMALIZERS, unscale_rewards, updating_normalizers
from rl_data.collect.envs.layers import layers as layers
from rl_data.collect.envs.pool import WorkerPool
from rl_data.conversion import DataError
from rl_data.settings import SettingError

Vector = VectorEnv[Any, Any, Any]
Info = Mapping[str, Any]

AUTORESET = {mode.name.lower(): mode for mode in AutoresetMode}
IN_WORKERS = AsyncVectorEnv, WorkerPool
STOCK = SyncVectorEnv, AsyncVectorEnv, WorkerPool
# Classes of optional libraries, for `is_instance`.
ATARI = "ale_py.vector_env.AtariVectorEnv"
GYMNAX_VECTOR = "gymnax.wrappers.gym.GymnaxToVectorGymWrapper"


class UndeclaredAutoresetError(DataError):
    """Neither the vector environment nor `env.autoreset` says how episodes are reset."""


def is_instance(value: object, *classes: str) -> bool:
    """`isinstance` for classes given by dotted name. Nothing is imported: an unloaded class has no instances."""
    paths = (name.rpartition(".") for name in classes)
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for module, _, name in paths)


def atari_last_info(before: Info, after: Info, terminated: np.ndarray) -> Info:
    """The `info` of an episode's last step, worked out from the `info` of the step before and of the autoreset.

    In the same-step mode, ALE resets before it reads its counters, so it never reports the last step's own.
    """
    if not {"lives", "frame_number", "episode_frame_number"} <= before.keys() & after.keys():
        return after  # A wrapper has replaced the counters.
    frame = after["frame_number"] - after["episode_frame_number"]
    return {
        **after,
        "lives": np.maximum(before["lives"] - terminated, 0),
        "frame_number": frame,
        "episode_frame_number": before["episode_frame_number"] + frame - before["frame_number"],
    }


def warn_of_clipped_scores(envs: Vector) -> None:
    """Warn if the user built ALE's vector environment with its default reward clipping, which cannot be undone."""
    inner = envs.unwrapped
    # Only `gymnasium.make_vec` records the arguments, so an instance without a spec is taken to have the default.
    if is_instance(inner, ATARI) and (inner.spec is None or inner.spec.kwargs.get("reward_clipping", True)):
        warnings.warn(
            "AtariVectorEnv clips rewards unless it is built with reward_clipping=False, and logged returns are then "
            "not game scores. To clip for learning only, use transforms=clip_reward.",
            stacklevel=1,
        )


def seed_argument(envs: Vector, seeds: Sequence[int]) -> Any:
    """The `seed` argument of `envs.reset`, from one seed for each environment. Most classes take only the first."""
    if is_instance(envs.unwrapped, ATARI):
        return np.array(seeds)
    return list(seeds) if isinstance(envs.unwrapped, STOCK) else seeds[0]


def declared_mode(envs: Vector) -> AutoresetMode | None:
    """The autoreset mode that `envs` declares, or that its class is known to have. None if there is neither."""
    inner = envs.unwrapped
    # ALE writes its mode into the metadata dict that all vector classes inherit, so that dict is ignored.
    in_metadata = None if envs.metadata is VectorEnv.metadata else envs.metadata.get("autoreset_mode")
    by_wrapper = None if envs.metadata is inner.metadata else in_metadata
    by_class = AutoresetMode.SAME_STEP if is_instance(inner, GYMNAX_VECTOR) else None
    mode = by_wrapper or getattr(inner, "autoreset_mode", None) or in_metadata or by_class
    if mode is None or isinstance(mode, AutoresetMode):
        return mode
    for known in AutoresetMode:
        if str(mode).lower() in (known.name.lower(), known.value.lower()):
            return known
    raise SettingError(f"env declares the autoreset mode {mode!r}; expected a gymnasium.vector.AutoresetMode")


def autoreset_mode(envs: Vector, setting: str | None) -> AutoresetMode:
    """The mode to step `envs` in: `setting`, which is `env.autoreset`, or else the declared one. Never a guess."""
    if isinstance(envs, WorkerPool):
        return envs.autoreset_mode  # For single environments, every `setting` gives the same steps.
    declared = declared_mode(envs)
    if setting is not None:
        if declared is not None and (type(envs) in STOCK or is_instance(envs, ATARI)):
            refuse_other_mode(setting, declared, type(envs).__name__)
        return AUTORESET[setting]
    if declared is None:
        raise UndeclaredAutoresetError(
            f"{type(envs.unwrapped).__name__} declares no autoreset mode, and a wrong guess would join its episodes. "
            "Set env.autoreset to next_step, same_step or disabled; `rl-data check` shows which it is"
        )
    return declared


def legacy_autoreset_mode(envs: Vector, setting: str | None) -> AutoresetMode:
    """`autoreset_mode` as in formats 1 and 2, where `next_step` was assumed and never overruled a declared mode."""
    known = (*STOCK, *(value for value in vars(wrappers.vector).values() if isinstance(value, type)))
    is_known = all(type(layer) in known or is_instance(layer, ATARI, GYMNAX_VECTOR) for layer in layers(envs))
    assumed = AUTORESET[setting or "next_step"]
    return (declared_mode(envs) or assumed) if is_known or assumed == AutoresetMode.NEXT_STEP else assumed


def refuse_other_mode(setting: str | None, known: AutoresetMode, name: str) -> None:
    """Refuse an `env.autoreset` that contradicts the `known` mode of the class `name`."""
    if setting is not None and AUTORESET[setting] != known:
        raise SettingError(
            f"env.autoreset={setting} cannot be applied: this {name} uses {known.name.lower()}. Set env.autoreset=null"
        )


def running_statistics(envs: Vector) -> set[str]:
    """Which of `NormalizeObservation` and `NormalizeReward` wrap `envs` and still update their statistics."""
    return updating_normalizers(envs).union(*_on_each_env(envs, updating_normalizers))


def refuse_observation_statistics(envs: Vector) -> None:
    """Refuse `NormalizeObservation`. Evaluation and an exported policy would not have the statistics of training."""
    if "NormalizeObservation" in running_statistics(envs):
        raise DataError(
            "NormalizeObservation keeps its statistics in the environment, so evaluation and export would scale "
            "observations differently from training. Remove it, and set agent.normalize_obs=true, or use "
            "ObservationNormalizer in your own agent"
        )


def warn_of_observation_statistics(envs: Vector) -> None:
    """In place of the refusal, for a resumed run of format 1 or 2, whose training is right."""
    try:
        refuse_observation_statistics(envs)
    except DataError:
        warnings.warn(
            "NormalizeObservation or NormalizeReward gathers its statistics afresh in evaluation, so this run's "
            "eval/return is unreliable.",
            stacklevel=1,
        )


def stop_reward_scaling(envs: Vector) -> None:
    """Make `envs` pay the rewards that enter `NormalizeReward`, so that evaluation reports unscaled returns."""
    with suppress(DataError):  # Only a run with `legacy_defaults` gets this far, and it has been warned.
        unscale_rewards(envs, any(_on_each_env(envs, unscale_rewards)))


def _on_each_env(envs: Vector, function: Callable[[object], Any]) -> Sequence[Any]:
    """The result of `function`, which looks for normalisers, for each single environment of `envs`."""
    inner = envs.unwrapped
    if isinstance(inner, WorkerPool):
        return inner.call("run_on_env", function)
    for name, statistics in NORMALIZERS.items():
        if isinstance(inner, AsyncVectorEnv) and any(inner.call("has_wrapper_attr", statistics)):
            raise DataError(
                f"{name} is inside the workers of an AsyncVectorEnv, where evaluation cannot control it. Return a "
                "single environment and set env.vector=async, or use agent.normalize_obs=true and "
                "transforms=scale_by_return"
            )
    return [function(env) for env in inner.envs] if isinstance(inner, SyncVectorEnv) else []
