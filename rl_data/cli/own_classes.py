"""Keeps the settings of a built-in class from reaching the user's class that replaces it.

Hydra merges `agent._target_=mine.Agent` into the chosen `conf/agent` file, so that file's other keys stay behind. A new
run drops them from its settings. A saved run keeps the settings that it was trained with.
"""

import inspect
from collections.abc import Collection, Sequence

from omegaconf import DictConfig

from rl_data.cli.arguments import CONF, Compose, key_of, unresolved
from rl_data.cli.config import Section, flatten, parameters_of, without
from rl_data.cli.imports import locate

_GROUPS = ("agent", "estimator")


def inherited_keys(compose: Compose, overrides: Sequence[str], config: DictConfig) -> set[str]:
    """The dotted keys that only a built-in option's file sets, in each group whose `_target_` is the user's own.

    `config` was composed from `overrides`, and has Hydra's own settings.
    """
    settings = unresolved(config)
    flat = flatten(settings)
    replaces_id = flat.get("env._target_") and "env.id" not in map(key_of, overrides)
    inherited = {"env.id"} if replaces_id else set()
    choices = config.hydra.runtime.choices
    no_schedule = [
        f"{name}=none" for name in choices if name.startswith("schedule")
    ]  # They are named after the groups.
    for group in _GROUPS:
        is_own = not str(flat.get(f"{group}._target_") or "rl_data.").startswith("rl_data.")
        if is_own and (CONF / group / f"{choices.get(group)}.yaml").is_file():
            others = [text for text in overrides if key_of(text) != group and not text.startswith(f"~{group}.")]
            written = unresolved(compose([*others, f"~{group}", *no_schedule])).get(group, {})
            inherited |= {f"{group}.{key}" for key in settings[group].keys() - written.keys()}
    return inherited


def without_inherited(settings: Section, inherited: Collection[str]) -> Section:
    """`settings` without those of the `inherited` keys that are not meant for the user's classes."""
    dropped = {key for key in inherited if key == "env.id" or not _is_meant_for_class(key, settings)}
    return without(settings, dropped)


def _is_meant_for_class(dotted: str, settings: Section) -> bool:
    """A subclass or a copy of a built-in class gets every key that it takes. Any other keeps its own defaults."""
    from rl_data.agents import Agent  # Imported late, so that `--help` is quick.
    from rl_data.returns.estimators import BuiltIn

    group, _, key = dotted.partition(".")
    target = locate(f"{group}._target_", settings[group]["_target_"])
    if not callable(target) or key not in parameters_of(target)[0]:
        return False
    if inspect.isclass(target) and issubclass(target, (Agent, BuiltIn)):
        return True
    parameter = inspect.signature(target).parameters.get(key)
    return parameter is not None and parameter.default is parameter.empty
