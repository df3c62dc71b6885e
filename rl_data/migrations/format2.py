"""Brings runs of format 2 up to format 3.

Format 3 is stricter about environments, and has other defaults for them. Whether that affects a run shows only once its
environment is built, so every older run gets `legacy_defaults`. Buffers need no change: their new keys are optional.
"""

from rl_data.formats import VERSION_KEY
from rl_data.protocols import State

LEGACY_DEFAULTS = "legacy_defaults"


def has_legacy_defaults(state: State) -> bool:
    """Whether the run of a DataModule's `state` began in format 1 or 2."""
    return bool(state[VERSION_KEY] < 3 or state[LEGACY_DEFAULTS])


def has_scaled_scores(run: State) -> bool:
    """Whether the evaluations in the record of a run were paid through `NormalizeReward`, as they no longer are."""
    return bool(run["format"] < 3 and "NormalizeReward" in str(run["config"]["env"].get("wrappers")))


def upgrade_config(run: State) -> State:
    """The record of a run from the command line."""
    if run["format"] > 2:
        return run
    config = run["config"]
    return {**run, "config": {**config, "env": _env(config["env"]), "buffer": _buffer(config["buffer"])}}


def _env(env: State) -> State:
    if not (env.get("id") or env.get("_target_")):
        return env
    # These were arguments of the `_target_`, and have become settings.
    arguments = {key: env[key] for key in ("workers", "worker_timeout", "final_obs") if key in env}
    if env.get("_target_") == "rl_data.collect.hover.Hover":
        arguments.pop("final_obs", None)  # The setting gives the same steps.
    settings = {key: env[key] for key in env if key not in arguments}
    return {**settings, "kwargs": {**(env.get("kwargs") or {}), **arguments}, LEGACY_DEFAULTS: True}


def _buffer(buffer: State) -> State:
    """A `device` did not move the steps there without `storage=device`."""
    is_ours = str(buffer.get("_target_")).startswith("rl_data.")
    is_unused = is_ours and buffer.get("device") and buffer.get("storage") != "device"
    return {**buffer, "device": None} if is_unused else buffer
