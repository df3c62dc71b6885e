"""Builds the DataModule and the agent from a config. Each section is checked against its constructor first."""

import contextlib
import inspect
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, Literal, cast, get_args

import gymnasium as gym
import lightning as L
import torch

from rl_data.agents import Agent, Groups
from rl_data.buffers.base import MAX_FRAME_STACK
from rl_data.buffers.draw import Draw
from rl_data.cli import variables
from rl_data.cli.config import (
    Config,
    EnvConfig,
    Section,
    changed_env,
    coerce,
    has_target,
    parameters_of,
    unknown_key,
    without,
)
from rl_data.cli.imports import locate, offer
from rl_data.collect import placement, presets, seeds
from rl_data.collect.envs import EnvRecipe
from rl_data.collect.envs.agent_groups import AgentGroups
from rl_data.collect.multiagent.opponents import SelfPlay
from rl_data.collect.wrappers import ActionMask
from rl_data.datamodule import MAX_EVAL_EPISODES, RLDataModule
from rl_data.devices import checked_device
from rl_data.loop import pairing
from rl_data.returns import Estimator, GroupRelative
from rl_data.settings import SettingError, count


class Builder:
    """Builds the parts of a run. `typed_keys` are those given on the command line.

    Attributes:
        opponent: the evaluation's opponent. If `eval.opponent` names a run, the caller sets its agent here.
        left_out: the keys that were not passed on, being defaults for a class that the command line replaced.
        is_new: False for a saved run, which must open even if a new run would refuse one of its settings.
    """

    def __init__(self, config: Config, typed_keys: Collection[str] = ()) -> None:
        count("frame_stack", config.frame_stack, 1, MAX_FRAME_STACK)
        count("eval.episodes", config.eval.episodes, 1, MAX_EVAL_EPISODES)
        self.config = config
        self.typed_keys = set(typed_keys)
        self.left_out: set[str] = set()
        self.is_new = config.resume is None
        self.opponent: L.LightningModule | Literal["random"] | None = None
        if config.eval.opponent == "random":
            self.opponent = "random"

    def make(self, name: str, section: Section | None, **offered: Any) -> Any:
        """Call the section's `_target_` with its keys, and with each `offered` argument that it takes."""
        if not isinstance(section, dict):
            return None
        if not section.get("_target_"):
            for key in section.keys() - {"_target_"}:
                if f"{name}.{key}" in self.typed_keys:
                    raise SettingError(f"{name}.{key} has no effect here: choose a {name} with {name}=<name> first")
            return None
        function = self._partial(name, section, offered)
        try:
            return function()
        except SettingError as error:
            raise _with_section_name(error, name, function.keywords) from None

    def several(self, name: str, sections: Section | None) -> list[Any]:
        """Build the objects of a group that takes a list, such as `callbacks`."""
        return [self.make(key, section) for key, section in members(name, sections).items()]

    def listed(self, name: str, value: Section | list[Section] | None) -> list[Any]:
        """Build the objects of an argument that takes one or a list, such as `trainer.plugins`."""
        sections = [value] if isinstance(value, dict) else value or []
        return [self.make(f"{name}.{number}", section) for number, section in enumerate(sections)]

    def env(self) -> EnvRecipe:
        """How to build the training environments, with their wrappers."""
        return self._recipe("env", self._training_env(), {})

    def eval_env(self, **more_kwargs: Any) -> EnvRecipe:
        """How to build the evaluation environments: as those of training, but for the keys under `eval.env`."""
        if changes := self.config.eval.env:
            return self._recipe("eval.env", changed_env(self._training_env(), changes), more_kwargs)
        return self._recipe("env", self._training_env(), more_kwargs)

    def estimator(self, name: str, section: Section | None) -> Estimator | None:
        """An estimator, with the top-level `gamma` unless it has its own, and with new copies of the `transforms`."""
        transforms = self.several("transforms", self.config.transforms)
        estimator: Estimator | None = self.make(name, section, gamma=self.config.gamma, transforms=transforms)
        if transforms and getattr(estimator, "transforms", None) != transforms:
            raise SettingError(f"transforms= needs an estimator that takes them, and no {name}.transforms beside it")
        return estimator

    def draws(self) -> Draw | dict[str, Draw] | None:
        """One draw, several by name, or None for batches by `estimator` and `batch_size`."""
        config = self.config
        sections = draw_sections(config.draws)
        if not sections:
            return None
        draws = {key: self._draw(key, section) for key, section in sections.items()}
        estimators = [section["estimator"] for section in sections.values() if section.get("estimator")]
        typed = {key.split(".")[0] for key in self.typed_keys}
        if "estimator" in typed and config.estimator not in estimators:
            raise SettingError("estimator has no effect beside these draws: set draws.<name>.estimator")
        if "batch_size" in typed and all(draw.size != config.batch_size for draw in draws.values()):
            raise SettingError("batch_size has no effect beside these draws: set draws.<name>.size")
        if members("transforms", config.transforms) and not estimators:
            raise SettingError("transforms= has no effect beside these draws, of which none has an estimator")
        return draws.get("draws") or {key.removeprefix("draws."): draw for key, draw in draws.items()}

    def datamodule(self) -> RLDataModule:
        """The DataModule, with its buffer, estimator and demonstrations."""
        config = self.config
        sampler = self.make("sampler", config.sampler)
        frames = 1 if config.env.action_mask else config.frame_stack  # With a mask, stacks are stored whole.
        section = config.buffer | {"frame_stack": frames} if "frame_stack" in config.buffer else config.buffer
        buffer = self.make("buffer", section, sampler=sampler, frame_stack=frames)
        draws = self.draws()
        unread = ["horizon"] if buffer.on_policy and not self.is_new else []  # A new run refuses it.
        estimator = None if draws else self.estimator("estimator", without(config.estimator, unread))
        scheduled = not draws and has_target(config.estimator.get("gamma"))
        only_estimator_reads_gamma = "gamma" in self.typed_keys and not members("transforms", config.transforms)
        if scheduled and only_estimator_reads_gamma:
            raise SettingError("gamma has no effect beside the schedule in estimator.gamma: change that")
        if isinstance(estimator, GroupRelative) and only_estimator_reads_gamma and config.gamma != 1:
            raise SettingError(
                "gamma has no effect with estimator=group_relative, which does not discount: leave it out"
            )
        if sampler is not None and getattr(buffer, "sampler", None) is not sampler:
            raise SettingError("a sampler needs a replay buffer: buffer=nstep or buffer=sequence")
        plain = ("total_steps", "num_envs", "updates", "passes", "seed")
        demos = config.demos
        has_env = config.env.named or config.total_steps
        if not (has_env or (demos.dataset and demos.updates)):
            raise SettingError("a run with no environment needs demos.dataset and demos.updates")
        if not config.actors and (idle := [key for key in self.typed_keys if key.startswith("ray.")]):
            raise SettingError(f"{min(idle)} has no effect without actors: set actors=<number>")
        warms_up = not buffer.on_policy or ("warmup_steps" in self.typed_keys and self.is_new)
        counts_steps = not buffer.group_size or ("collect_steps" in self.typed_keys and self.is_new)
        data = RLDataModule(
            self.env() if has_env else None,
            buffer,
            estimator,
            draws=draws,
            **{name: getattr(config, name) for name in plain},
            batch_size=None if draws else config.batch_size,
            collect_steps=config.collect_steps if counts_steps else 1,
            warmup_steps=config.warmup_steps if warms_up else 0,
            eval_every=config.eval.every,
            eval_episodes=config.eval.episodes,
            eval_env=self.eval_env() if config.eval.env else None,
            eval_explore=config.eval.explore,
            eval_max_steps=config.eval.max_steps,
            offline_updates=config.demos.updates,
            info_keys=config.env.info_keys,
            life_key=config.env.life_key,
            background=config.background,
            actors=config.actors,
            ray=config.ray if config.actors else None,
            save_buffer=config.checkpoint.buffer,
            teams=config.teams,
            sides=config.sides,
            self_play=self._self_play(),
            eval_opponent=self.opponent,
            compile=config.compile,
        )
        if demos.dataset:
            if buffer.on_policy:
                raise SettingError("demos.dataset needs a replay buffer: buffer=nstep or buffer=sequence")
            needed = () if has_env else config.env.info_keys
            data.add_dataset(
                demos.dataset, share=demos.share, holdout=demos.holdout, info_keys=needed, bonus=demos.bonus
            )
        elif unused := {"demos.share", "demos.holdout", "demos.bonus"} & self.typed_keys:
            raise SettingError(f"{min(unused)} has no effect without demos.dataset")
        return data

    def agent(self, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> L.LightningModule:
        """The agent, initialised from the global random generators. With several groups, an `Agent` for each."""
        target = self.config.agent.get("_target_")
        kind = target and locate("agent._target_", target)
        if isinstance(action_space, gym.spaces.Dict) and inspect.isclass(kind) and issubclass(kind, Agent):
            assert isinstance(observation_space, gym.spaces.Dict)
            agents = {name: self.agent(observation_space[name], own) for name, own in action_space.items()}
            return Groups(cast(dict[str, Agent], agents))
        spaces = {"observation_space": observation_space, "action_space": action_space}
        agent = self.make("agent", self.config.agent, **spaces, compile=self.config.compile)
        if not isinstance(agent, L.LightningModule):
            raise SettingError(f"agent._target_ must give a LightningModule; got {type(agent).__name__}")
        if isinstance(agent, Agent):  # The defaults of a config file may go unused, and so may a saved run's options.
            typed = self.typed_keys if self.is_new else ()
            agent.unused_options = {key: why for key, why in agent.unused_options.items() if f"agent.{key}" in typed}
            agent.refuse_unused_options()
        return agent

    def run(self) -> tuple[RLDataModule, L.LightningModule]:
        """Build the DataModule and the agent, and check that they can work together."""
        with placement.using_devices(_device_ids(self.config.trainer)):
            data = self.datamodule()
            spaces = data.observation_space, data.action_space
        seeds.seed_globals(self.config.seed % 2**32)
        if target := self.config.agent.get("_target_"):  # Before the agent's own, less helpful, errors.
            pairing.check_kind(data.buffer, locate("agent._target_", target))
        agent = self.agent(*spaces)
        data.check(agent)
        return data, agent

    def _training_env(self) -> EnvConfig:
        env = self.config.env
        if not (env._target_ and "env.id" in self.typed_keys):
            return env
        if "env._target_" in self.typed_keys:
            raise SettingError("env.id and env._target_ exclude each other: give one")
        # A typed id replaces the file's class, and the arguments that were meant for it.
        kwargs = {key: env.kwargs[key] for key in env.kwargs if {"env.kwargs", f"env.kwargs.{key}"} & self.typed_keys}
        return replace(env, _target_=None, kwargs=kwargs)

    def _recipe(self, name: str, env: EnvConfig, more_kwargs: Section) -> EnvRecipe:
        kwargs = env.kwargs
        source = locate(f"{name}._target_", env._target_) if env._target_ else env.id
        if source is None:
            raise SettingError("env.id is missing: give a Gymnasium id, or env._target_")
        offer(str(env.id).rpartition(":")[0])
        if not self.is_new and source in (presets.envpool, presets.vmas):  # They refuse a seed, which had no effect.
            kwargs = {key: item for key, item in kwargs.items() if key not in presets.SEED_KEYS}
        hints = parameters_of(source)[0] if callable(source) and self.is_new else {}
        # Environments' type hints are often loose, so only booleans are checked: any string would count as true.
        switches = {key: hint for key, hint in hints.items() if hint in (bool, bool | None)}
        kwargs = {key: self._argument(f"{name}.kwargs.{key}", item, switches.get(key)) for key, item in kwargs.items()}
        agent_groups = AgentGroups(self.config.groups, self.config.global_state)
        recipe = EnvRecipe(
            source, kwargs | more_kwargs, self._wrappers(name, env), env.vector, env.autoreset, agent_groups
        )
        if self.is_new and env.legacy_defaults:
            raise SettingError(f"{name}.legacy_defaults is only for resuming a run of an older format: leave it out")
        recipe = replace(recipe, final_obs=env.final_obs, legacy_defaults=env.legacy_defaults)
        # A saved run may go on under another `env.vector`, to which its workers' settings do not apply.
        workers = env.workers if self.is_new or env.vector == "pool" else None
        timeout = env.worker_timeout if self.is_new or recipe.uses_workers else recipe.worker_timeout
        return replace(recipe, workers=workers, worker_timeout=timeout)

    def _self_play(self) -> SelfPlay | None:
        settings = vars(self.config.self_play)
        try:
            self_play = SelfPlay(**settings)
        except SettingError as error:
            raise _with_section_name(error, "self_play", settings) from None
        if not self_play.pool and (unused := {"self_play.every", "self_play.latest"} & self.typed_keys):
            raise SettingError(f"{min(unused)} has no effect without self_play.pool")
        return self_play if self_play.pool else None

    def _draw(self, name: str, section: Section) -> Draw:
        for key in ("estimator", "sampler"):
            if section.get(key) is not None and not has_target(section[key]):
                raise SettingError(f"{name}.{key} needs a _target_, or is ${{{key}}} for the one chosen with {key}=")
        own = {"_target_": "rl_data.Draw", "size": self.config.batch_size, **section}
        estimator = own.pop("estimator", None)
        offered = {"estimator": self.estimator(f"{name}.estimator", estimator)} if estimator else {}
        draw: Draw = self.make(name, own, **offered)
        return draw

    def _wrappers(self, name: str, env: EnvConfig) -> list[Callable[[Any], Any]]:
        frames = self.config.frame_stack
        wrappers: list[Callable[[Any], Any]] = []
        for number, wrapper in enumerate(env.wrappers):
            section = {"_target_": wrapper} if isinstance(wrapper, str) else wrapper
            if not has_target(section):
                raise SettingError(f"{name}.wrappers.{number} needs a _target_; got {wrapper!r}")
            wrappers.append(self._partial(f"{name}.wrappers.{number}", section, {}, "the environment"))
        if frames > 1 and env.vector != "native":
            wrappers.append(partial(gym.wrappers.FrameStackObservation, stack_size=frames))
        if env.action_mask:
            wrappers.append(ActionMask)
        return wrappers

    def _partial(self, name: str, section: Section, offered: Section, *later: object) -> "partial[Any]":
        """The `_target_` bound to its arguments. Checks that none is missing, but for the `later` positional ones."""
        function = self._with_arguments(name, section, offered)
        try:
            with contextlib.suppress(ValueError):  # Native code may have no signature.
                inspect.signature(function.func).bind(*function.args, *later, **function.keywords)
        except TypeError as error:
            raise SettingError(f"{name}: {section['_target_']} is {error}; give it beside the _target_") from None
        return function

    def _with_arguments(self, name: str, section: Section, offered: Section) -> "partial[Any]":
        """The `_target_` bound to the section's keys, which must be its parameters and have their types."""
        target = locate(f"{name}._target_", section["_target_"])
        if not callable(target):
            raise SettingError(f"{name}._target_={section['_target_']} is neither a class nor a function")
        hints, takes_more = parameters_of(target)
        gets_spaces = takes_more and name == "agent"
        keywords = {key: offered[key] for key in offered if key in hints or (gets_spaces and key.endswith("_space"))}
        for key, item in section.items():
            place = f"{name}.{key}"
            if key in ("_target_", "_args_", "_partial_", "_convert_", "_recursive_"):
                continue
            if key not in hints and f"{name}._target_" in self.typed_keys and place not in self.typed_keys:
                self.left_out.add(place)
                continue
            if key not in hints and not takes_more:
                message = unknown_key(place, [hint for hint in hints if hint not in offered])
                source = "" if place in self.typed_keys else f". A config file sets it: to drop it, add '~{place}'"
                raise SettingError(f"{message} (for {section['_target_']}){source}")
            keywords[key] = self._argument(place, item, hints.get(key))
        return partial(target, *self._argument(f"{name}._args_", section.get("_args_", [])), **keywords)

    def _argument(self, name: str, value: Any, hint: Any = None) -> Any:
        """An argument's value, with each nested `_target_` built and each environment variable read."""
        if has_target(value):
            return self._with_arguments(name, value, {}) if value.get("_partial_") else self.make(name, value)
        if isinstance(value, list):
            value = [self._argument(f"{name}.{number}", item) for number, item in enumerate(value)]
        elif isinstance(value, dict):
            value = {key: self._argument(f"{name}.{key}", item) for key, item in value.items()}
        value = coerce(name, value, hint)  # First, so that a refusal shows no variable's value.
        if torch.device in get_args(hint) and value not in (None, "auto") and "${" not in str(value):
            checked_device(name, value)
        return variables.read(name, value) if isinstance(value, str) else value


def members(name: str, sections: Section | None) -> dict[str, Section]:
    """The sections of a group that takes a list, by their dotted keys."""
    if sections and "_target_" in sections:
        return {name: sections}
    found = {f"{name}.{key}": section for key, section in (sections or {}).items() if section is not None}
    for key, section in found.items():
        if not has_target(section):
            raise SettingError(f"{key} needs a _target_: choose it with {name}=<name>, or give one")
    return found


def draw_sections(draws: Section | None) -> dict[str, Section]:
    """Each draw's section, by its dotted key. `draws` is itself the only one if it holds a draw's settings."""
    # Only these arguments can be groups of settings. A group named `future`, say, is a draw with that name.
    objects = "estimator", "sampler", "share"
    keys = {key for key, value in (draws or {}).items() if key in objects or not isinstance(value, dict)}
    if draws and keys & {"_target_", *Draw.__annotations__}:
        return {"draws": draws}
    found = {f"draws.{name}": section for name, section in (draws or {}).items() if section is not None}
    for key, section in found.items():
        if not isinstance(section, dict):
            raise SettingError(f"{key} must be a group of settings, such as {key}.size=256; got {section!r}")
    return found


def _device_ids(trainer: Section) -> list[int]:
    """The GPUs that the Trainer will use, so that a simulator is built on the right one at once. Empty: any."""
    devices = None if trainer.get("accelerator") == "cpu" else trainer.get("devices")
    return devices if isinstance(devices, list) else list(range(devices)) if isinstance(devices, int) else []


def _with_section_name(error: SettingError, name: str, keys: Collection[str]) -> SettingError:
    """Prefix the section's `name` to a constructor's error that begins with one of its argument names."""
    beginnings = tuple(f"{key}{after}" for key in keys for after in " =")
    return SettingError(f"{name}.{error}") if str(error).startswith(beginnings) else error
