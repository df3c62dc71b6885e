"""The typed config, and the checks that turn a misspelt key or a wrong type into one clear line."""

import collections.abc
import dataclasses
import inspect
import types
import typing
from dataclasses import dataclass, field
from typing import Any

from omegaconf import OmegaConf

from rl_data.settings import SettingError, count, suggestion, within

Section = dict[str, Any]
NO_HEADER = "the very first line of an experiment file must be: # @package _global_"


@dataclass
class EnvConfig:
    id: str | None = None
    _target_: str | None = None
    kwargs: Section = field(default_factory=dict)
    wrappers: list[Any] = field(default_factory=list)
    vector: str = "sync"
    autoreset: str | None = None
    info_keys: list[str] = field(default_factory=list)
    life_key: str | None = None
    action_mask: bool = False


@dataclass
class EvalConfig:
    every: int
    episodes: int
    max_steps: int


@dataclass
class CheckpointConfig:
    seconds: float
    every: int
    buffer: bool


@dataclass
class DemosConfig:
    dataset: str | None
    share: float | None
    bonus: float
    updates: int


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


def to_plain(composed: Any) -> Any:
    return OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)


def typed(plain: Section) -> Config:
    if "experiment" in plain:  # Without the header, Hydra files it under its group.
        raise SettingError(NO_HEADER)
    env = dict(plain["env"])
    if env.get("_target_"):  # Keys beside a `_target_` are its arguments.
        own = {key: env.pop(key) for key in list(env) if key not in EnvConfig.__annotations__}
        env["kwargs"] = {**(env.get("kwargs") or {}), **own}
    config: Config = _build(Config, {**plain, "env": env}, "")
    within("gamma", config.gamma)
    count("seed", config.seed, 0)
    count("frame_stack", config.frame_stack)
    count("eval.every", config.eval.every, 0)
    count("eval.episodes", config.eval.episodes)
    count("eval.max_steps", config.eval.max_steps)
    count("demos.updates", config.demos.updates, 0)
    count("checkpoint.every", config.checkpoint.every, 0)
    count("threads", 1 if config.threads is None else config.threads)
    if config.estimator.get("gamma", config.gamma) != config.gamma:
        raise SettingError(f"set gamma={config.estimator['gamma']}, not estimator.gamma: it is set in one place")
    if (frames := config.buffer.get("frame_stack", config.frame_stack)) != config.frame_stack:
        raise SettingError(f"set frame_stack={frames}, not buffer.frame_stack: it also stacks the observations")
    if config.resume and config.weights:
        raise SettingError("resume and weights exclude each other: resume goes on with a run, weights starts a new one")
    return config


def parameters_of(target: Any) -> tuple[dict[str, Any], bool]:
    """Each argument's type hint, following `**options` up the base classes; and whether any other is taken."""
    found: dict[str, Any] = {}
    takes_more = False
    bases = target.__mro__ if inspect.isclass(target) else ()
    for function in [vars(base)["__init__"] for base in bases if "__init__" in vars(base)] or [target]:
        if function is object.__init__ or function.__module__.startswith(("lightning.pytorch.core", "torch.nn")):
            break
        parameters = inspect.signature(function).parameters.values()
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


def unknown_key(key: str, known: Any = None) -> str:
    if known is None:
        section, _, _ = key.rpartition(".")
        hint = typing.get_type_hints(Config).get(section, Config)
        known = [*hint.__annotations__, "experiment"] if hint is Config else list(getattr(hint, "__annotations__", ()))
    prefix, dot, name = key.rpartition(".")
    listing = f"The keys{f' of {prefix}' * bool(dot)} are: {', '.join(known)}"
    return f"{key} is not a setting.{suggestion(name, known)} {listing}"


def _build(kind: Any, values: Any, prefix: str) -> Any:
    if not isinstance(values, dict):
        raise SettingError(f"{prefix[:-1]} is a group of settings: set its keys, like {prefix}<key>=<value>")
    hints = typing.get_type_hints(kind)
    for key in values.keys() - hints.keys():
        raise SettingError(unknown_key(f"{prefix}{key}"))
    for wanted in dataclasses.fields(kind):
        if wanted.name not in values and wanted.default is wanted.default_factory is dataclasses.MISSING:
            raise SettingError(f"{prefix}{wanted.name} is missing")
    return kind(
        **{
            key: _build(hints[key], value, f"{key}.")
            if dataclasses.is_dataclass(hints[key])
            else coerce(f"{prefix}{key}", value, hints[key])
            for key, value in values.items()
        }
    )


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
