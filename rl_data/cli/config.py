"""The typed config, and the checks that turn a misspelt key or a wrong type into one clear line."""

import collections.abc
import dataclasses
import inspect
import math
import re
import types
import typing
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from rl_data.collect.actors.options import RayOptions
from rl_data.settings import SettingError, count, suggestion, within

Section = dict[str, Any]
NO_HEADER = "the very first line of an experiment file must be: # @package _global_"
EITHER_OR = "resume and weights exclude each other: resume goes on with a run, weights starts a new one"
ONE_START_KEYS = ("resume", "weights", "trust")  # They concern one command, so a checkpoint does not keep them.
MAX_THREADS = 4_096
MAX_DEVICES = 4_096  # of one node
MAX_NODES = 100_000


@dataclass
class Job:
    """One run, as the command line describes it.

    Attributes:
        settings: the resolved config.
        overrides, choices, config_dir: what it was composed from, for a later resume.
        folder: where it writes.
        texts: Hydra's records of the command, by their path in the folder.
    """

    settings: Section
    overrides: list[str]
    choices: dict[str, str | None]
    config_dir: str | None
    folder: Path
    texts: dict[str, str] = field(default_factory=dict)


@dataclass
class EnvConfig:
    """The keys under `env`."""

    id: str | None = None
    _target_: str | None = None
    kwargs: Section = field(default_factory=dict)
    wrappers: list[Any] = field(default_factory=list)
    vector: str = "sync"
    autoreset: str | None = None
    info_keys: list[str] = field(default_factory=list)
    life_key: str | None = None
    action_mask: bool = False

    @property
    def named(self) -> bool:
        """Whether there is an environment. A run on a dataset needs none."""
        return bool(self.id or self._target_)


@dataclass
class EvalConfig:
    """The keys under `eval`."""

    every: int
    episodes: int
    max_steps: int
    opponent: str | None = None


@dataclass
class SelfPlayConfig:
    """The keys under `self_play`."""

    pool: int = 0
    every: int = 10_000
    latest: float = 0.5


@dataclass
class CheckpointConfig:
    """The keys under `checkpoint`."""

    seconds: float
    every: int
    buffer: bool
    grace: float = 20


@dataclass
class DemosConfig:
    """The keys under `demos`."""

    dataset: str | None
    share: float | None
    bonus: float
    updates: int
    holdout: float = 0.0


@dataclass
class Config:
    """`conf/config.yaml` has the defaults and says what each key means."""

    gamma: float
    seed: int
    total_steps: int
    num_envs: int | None
    batch_size: int
    collect_steps: int
    updates: int | None
    passes: int | None
    warmup_steps: int
    frame_stack: int
    background: bool
    compile: bool | str
    threads: int | None
    resume: str | None
    weights: str | None
    env: EnvConfig
    eval: EvalConfig
    checkpoint: CheckpointConfig
    demos: DemosConfig
    buffer: Section
    estimator: Section
    agent: Section
    trainer: Section
    sampler: Section | None = None
    logger: Section | None = None
    transforms: Section | None = None
    callbacks: Section | None = None
    draws: Section | None = None
    trust: bool = False
    actors: int = 0
    ray: RayOptions = field(default_factory=RayOptions)
    groups: Section | None = None
    global_state: bool = False
    teams: bool = False
    sides: Section | None = None
    self_play: SelfPlayConfig = field(default_factory=SelfPlayConfig)


@contextmanager
def explained() -> Iterator[None]:
    """Around composition: Hydra's error becomes a `SettingError`, without its search path and with a way out."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise SettingError(_explain(error)) from None


def to_plain(composed: DictConfig) -> Section:
    """Dicts and lists, with every interpolation resolved."""
    with explained():
        return typing.cast(Section, OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))


def typed(plain: Section) -> Config:
    """The config, once its keys, types and ranges have been checked."""
    if "experiment" in plain:  # Without the header, Hydra files it under its group.
        raise SettingError(NO_HEADER)
    if is_schedule(plain.get("gamma")):
        raise SettingError("gamma must be a number: give its schedule as estimator.gamma")
    env = dict(plain["env"])
    if env.get("_target_"):  # Keys beside a `_target_` are its arguments.
        own = {key: env.pop(key) for key in list(env) if key not in EnvConfig.__annotations__}
        env["kwargs"] = {**(env.get("kwargs") or {}), **own}
    config: Config = _build(Config, {**plain, "env": env}, "")
    within("gamma", config.gamma)
    count("seed", config.seed, 0)
    count("eval.every", config.eval.every, 0)
    count("eval.max_steps", config.eval.max_steps)
    count("demos.updates", config.demos.updates, 0)
    within("demos.holdout", config.demos.holdout)
    count("checkpoint.every", config.checkpoint.every, 0)
    within("checkpoint.seconds", config.checkpoint.seconds, 0, math.inf)
    within("checkpoint.grace", config.checkpoint.grace, 0, math.inf)
    count("threads", 1 if config.threads is None else config.threads, 1, MAX_THREADS)
    for key, limit in (("devices", MAX_DEVICES), ("num_nodes", MAX_NODES)):
        if type(config.trainer.get(key)) in (int, float):
            count(f"trainer.{key}", config.trainer[key], -1, limit)
    own_gamma = config.estimator.get("gamma", config.gamma)
    if own_gamma != config.gamma and not is_schedule(own_gamma):
        raise SettingError(f"set gamma={own_gamma}, not estimator.gamma: it is set in one place")
    if (frames := config.buffer.get("frame_stack", config.frame_stack)) != config.frame_stack:
        raise SettingError(f"set frame_stack={frames}, not buffer.frame_stack: it also stacks the observations")
    if config.resume and config.resume != "auto" and config.weights:
        raise SettingError(EITHER_OR)
    return config


def is_schedule(setting: object) -> bool:
    """Whether a setting is an object to build, in the place of a number."""
    return isinstance(setting, dict) and "_target_" in setting


def parameters_of(target: Callable[..., Any]) -> tuple[dict[str, Any], bool]:
    """Each argument's type hint, following `**options` up the base classes; and whether any other is taken."""
    from lightning import LightningModule  # Not above, as `--help` must not wait for it.
    from torch import nn

    found: dict[str, Any] = {}
    takes_more = False
    bases = target.__mro__ if inspect.isclass(target) else ()
    for function in [vars(base)["__init__"] for base in bases if "__init__" in vars(base)] or [target]:
        if function in (object.__init__, nn.Module.__init__, LightningModule.__init__):
            break
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:  # Native code need not say what it takes.
            return found, True
        for parameter in parameters:
            if parameter.name != "self" and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                found.setdefault(parameter.name, parameter.annotation)
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            return found, False
        takes_more = True
    return found, takes_more


def coerce(key: str, value: Any, hint: Any) -> Any:
    """`value` as the hinted type. Hints other than numbers, text and lists of them let anything through."""
    options = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    number = isinstance(value, (int, float)) and not isinstance(value, bool)
    for option in options:
        if typing.get_origin(option) in (list, collections.abc.Sequence) and value is not None:
            if isinstance(value, list):
                return [coerce(key, item, typing.get_args(option)[0]) for item in value]
            if len(options) == 1:
                return [coerce(key, value, typing.get_args(option)[0])]
        elif typing.get_origin(option) is dict and isinstance(value, dict):
            return value
    if type(value) in options or (number and float in options):
        return value
    if number and int in options and float(value).is_integer():
        return int(value)
    if value in (0, 1) and bool in options:
        return bool(value)
    names = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}
    names[Section] = "a group of settings"
    if all(option in names for option in options):
        raise SettingError(f"{key} must be {' or '.join(names[option] for option in options)}; got {value!r}")
    return value


def unknown_key(key: str, known: Collection[str] | None = None) -> str:
    """The message for a key that is not among the `known`; by default, those of its section."""
    if known is None:
        section, _, _ = key.rpartition(".")
        hint = typing.get_type_hints(Config).get(section, Config)
        known = [*hint.__annotations__, "experiment"] if hint is Config else list(getattr(hint, "__annotations__", ()))
    prefix, dot, name = key.rpartition(".")
    listing = f"The keys{f' of {prefix}' * bool(dot)} are: {', '.join(known)}"
    return f"{key} is not a setting.{suggestion(name, known)} {listing}"


def _explain(error: Exception) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={name} does not exist.{suggestion(name, error.options)} Choices: {', '.join(error.options)}"
    if re.match(r"In 'experiment/.*Could not override '\w+@experiment\.", str(error)):
        return NO_HEADER
    if found := re.match(r"Could not override '([^']*)'", str(error)):
        if found[1].startswith("draws."):
            return f"the config has no {found[1]}: to add it, write +{found[1]}=<value>"
        return unknown_key(found[1])
    return str(error).partition("\nConfig search path")[0].strip()


def _build(kind: Any, values: Any, prefix: str) -> Any:
    if not isinstance(values, dict):
        raise SettingError(f"{prefix[:-1]} is a group of settings: set its keys, like {prefix}<key>=<value>")
    hints = typing.get_type_hints(kind)
    for key in values.keys() - hints.keys():
        raise SettingError(unknown_key(f"{prefix}{key}"))
    for wanted in dataclasses.fields(kind):
        if wanted.name not in values and wanted.default is wanted.default_factory is dataclasses.MISSING:
            raise SettingError(f"{prefix}{wanted.name} is missing")
    checked = {}
    for key, value in values.items():
        if dataclasses.is_dataclass(hints[key]):
            checked[key] = _build(hints[key], value, f"{key}.")
        else:
            checked[key] = coerce(f"{prefix}{key}", value, hints[key])
    return kind(**checked)


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Each value under its dotted key. A list is one value."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
