"""From a config to the DataModule and the agent."""

import inspect
from collections.abc import Collection
from functools import partial
from typing import Any

import gymnasium as gym
import lightning as L
from hydra._internal.utils import _locate

from rl_data.cli.config import Config, Section, coerce, parameters_of, unknown_key
from rl_data.collect import seeds
from rl_data.collect.envs import EnvRecipe
from rl_data.collect.wrappers import ActionMask
from rl_data.datamodule import RLDataModule
from rl_data.datasets import load_minari
from rl_data.loop import pairing
from rl_data.settings import SettingError


class Builder:
    """`typed_keys` are those given on the command line."""

    def __init__(self, config: Config, typed_keys: Collection[str] = ()) -> None:
        self.config, self.typed_keys = config, typed_keys

    def make(self, name: str, section: Any, **offered: Any) -> Any:
        """Call the section's `_target_` with its keys, and with those `offered` that it takes."""
        if not isinstance(section, dict):
            return None
        if not section.get("_target_"):
            for key in section.keys() - {"_target_"}:
                if f"{name}.{key}" in self.typed_keys:
                    raise SettingError(f"{name}.{key} has no effect here: choose a {name} with {name}=<name> first")
            return None
        function = self.prepare(name, section, **offered)
        _check_arguments(name, section, function)
        try:
            return function()
        except SettingError as error:
            names_key = str(error).partition(" ")[0].partition("=")[0] in function.keywords
            raise SettingError(f"{name}.{error}" if names_key else str(error)) from None

    def prepare(self, name: str, section: Section, **offered: Any) -> "partial[Any]":
        target = locate(f"{name}._target_", section["_target_"])
        hints, takes_more = parameters_of(target)
        arguments = {key: value for key, value in offered.items() if key in hints}
        for key, value in section.items():
            if key in ("_target_", "_convert_", "_recursive_", "_partial_"):
                continue
            if key not in hints and f"{name}._target_" in self.typed_keys and f"{name}.{key}" not in self.typed_keys:
                continue  # A default meant for the class that the command line replaced.
            if key not in hints and not takes_more:
                raise SettingError(unknown_key(f"{name}.{key}", [hint for hint in hints if hint not in offered]))
            arguments[key] = coerce(f"{name}.{key}", self._nested(f"{name}.{key}", value), hints.get(key))
        if takes_more and name == "agent":
            arguments |= {key: value for key, value in offered.items() if key.endswith("_space")}
        return partial(target, **arguments)

    def several(self, name: str, sections: Section | None) -> list[Any]:
        if sections and "_target_" in sections:
            return [self.make(name, sections)]
        for key, section in (sections or {}).items():
            if section is not None and not (isinstance(section, dict) and "_target_" in section):
                raise SettingError(f"{name}.{key} needs a _target_: choose it with {name}=<name>, or give one")
        return [self.make(f"{name}.{key}", section) for key, section in (sections or {}).items() if section]

    def env(self, **more_kwargs: Any) -> EnvRecipe:
        env, frames = self.config.env, self.config.frame_stack
        kwargs, target = env.kwargs, env._target_
        if target and "env.id" in self.typed_keys:
            if "env._target_" in self.typed_keys:
                raise SettingError("env.id and env._target_ exclude each other: give one")
            # The id replaces the file's class, and the arguments that were meant for it.
            kwargs = {key: kwargs[key] for key in kwargs if {"env.kwargs", f"env.kwargs.{key}"} & {*self.typed_keys}}
            target = None
        source = locate("env._target_", target) if target else env.id
        if source is None:
            raise SettingError("env.id is missing: give a Gymnasium id, or env._target_")
        wrappers: list[Any] = []
        for number, wrapper in enumerate(env.wrappers):
            section = {"_target_": wrapper} if isinstance(wrapper, str) else wrapper
            if not isinstance(section, dict) or "_target_" not in section:
                raise SettingError(f"env.wrappers.{number} needs a _target_; got {wrapper!r}")
            wrappers.append(self.prepare(f"env.wrappers.{number}", section))
            _check_arguments(f"env.wrappers.{number}", section, wrappers[-1], "the environment")
        if frames > 1 and env.vector != "native":
            wrappers.append(partial(gym.wrappers.FrameStackObservation, stack_size=frames))
        if env.action_mask:
            if frames > 1:
                raise SettingError("env.action_mask cannot be combined with frame_stack, which stacks every key")
            wrappers.append(ActionMask)
        kwargs = {**self._nested("env.kwargs", kwargs), **more_kwargs}
        return EnvRecipe(source, kwargs, wrappers, env.vector, env.autoreset)

    def datamodule(self) -> RLDataModule:
        config = self.config
        sampler, transforms = self.make("sampler", config.sampler), self.several("transforms", config.transforms)
        buffer = self.make("buffer", config.buffer, sampler=sampler, frame_stack=config.frame_stack)
        estimator = self.make("estimator", config.estimator, gamma=config.gamma, transforms=transforms)
        if sampler is not None and getattr(buffer, "sampler", None) is not sampler:
            raise SettingError("sampler=prioritized needs a replay buffer: buffer=nstep or buffer=sequence")
        if transforms and getattr(estimator, "transforms", None) != transforms:
            raise SettingError("transforms= needs an estimator that takes them, and no estimator.transforms beside it")
        plain = ("total_steps", "num_envs", "batch_size", "collect_steps", "updates", "passes", "warmup_steps", "seed")
        data = RLDataModule(
            self.env(),
            buffer,
            estimator,
            **{name: getattr(config, name) for name in plain},
            eval_every=config.eval.every,
            eval_episodes=config.eval.episodes,
            eval_max_steps=config.eval.max_steps,
            offline_updates=config.demos.updates,
            info_keys=config.env.info_keys,
            life_key=config.env.life_key,
            background=config.background,
            save_buffer=config.checkpoint.buffer,
        )
        if config.demos.dataset:
            if buffer.on_policy:
                raise SettingError("demos.dataset needs a replay buffer: buffer=nstep or buffer=sequence")
            episodes = load_minari(config.demos.dataset)
            buffer.add_demonstrations(episodes, share=config.demos.share, bonus=config.demos.bonus)
        elif unused := {"demos.share", "demos.bonus"} & {*self.typed_keys}:
            raise SettingError(f"{min(unused)} has no effect without demos.dataset")
        return data

    def agent(self, observation_space: Any, action_space: Any) -> Any:
        spaces = {"observation_space": observation_space, "action_space": action_space}
        agent = self.make("agent", self.config.agent, **spaces, compile=self.config.compile)
        if not isinstance(agent, L.LightningModule):
            raise SettingError(f"agent._target_ must give a LightningModule; got {type(agent).__name__}")
        return agent

    def run(self) -> tuple[RLDataModule, Any]:
        data = self.datamodule()
        spaces = data.observation_space, data.action_space
        seeds.seed_globals(self.config.seed % 2**32)
        if target := self.config.agent.get("_target_"):  # First, or the agent would complain about the actions.
            pairing.check_kind(data.buffer, locate("agent._target_", target))
        agent = self.agent(*spaces)
        data.check(agent)
        return data, agent

    def _nested(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self._nested(f"{name}.{number}", item) for number, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        if "_target_" in value:
            return self.prepare(name, value) if value.get("_partial_") else self.make(name, value)
        return {key: self._nested(f"{name}.{key}", item) for key, item in value.items()}


def _check_arguments(name: str, section: Section, function: "partial[Any]", *leading: Any) -> None:
    try:
        inspect.signature(function.func).bind(*leading, **function.keywords)
    except TypeError as error:
        raise SettingError(f"{name}: {section['_target_']} is {error}; give it beside the _target_") from None


def locate(key: str, path: Any) -> Any:
    """A name that does not exist is a wrong setting. An error inside the user's module keeps its traceback."""
    try:
        return _locate(str(path))
    except (ImportError, ValueError) as error:
        cause: Any = error.__cause__
        missing = isinstance(cause, ModuleNotFoundError) and f"{path}.".startswith(f"{cause.name}.")
        if cause is None or missing or (isinstance(cause, AttributeError) and str(cause.name) in str(path).split(".")):
            raise SettingError(
                f"{key}={path} cannot be found. Write module.Name, with the module in this folder or on PYTHONPATH"
            ) from None
        raise cause from None
