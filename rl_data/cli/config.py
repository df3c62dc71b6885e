"""The config's schema, its validation, and helpers for nested settings with dotted keys."""

import collections.abc
import dataclasses
import functools
import inspect
import math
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

from rl_data.cli import variables
from rl_data.collect.actors.options import RayOptions
from rl_data.settings import SettingError, count, suggestion, within

Section = dict[str, Any]
RESUME_OR_WEIGHTS = "resume and weights exclude each other: resume goes on with a run, weights starts a new one"
PER_COMMAND_KEYS = ("resume", "weights", "trust")  # These apply to one command, so a checkpoint does not keep them.
# Settings for a run's length, placement and logging. Every other setting affects what it learns.
_OPERATIONAL = (
    *("total_steps", "demos.updates", "trainer.max_epochs", "trainer.max_steps", "trainer.max_time"),
    *("actors", "ray", "threads", "compile", "buffer.directory", "buffer.device"),
    *("env.vector", "env.workers", "env.worker_timeout", "env.legacy_defaults"),
    *("trainer.accelerator", "trainer.enable_progress_bar", "trainer.log_every_n_steps", "trainer.profiler"),
    *("eval", "checkpoint", "logger", *PER_COMMAND_KEYS),
)
_MAY_BE_SECRET = (  # The sections that hold constructors' arguments.
    *("agent", "callbacks", "draws", "env", "estimator", "logger", "sampler", "transforms"),
    *("eval.env", "trainer.callbacks", "trainer.plugins"),
)
MAX_THREADS = 4_096
MAX_DEVICES = 4_096  # of one node
MAX_NODES = 100_000


@dataclass
class Job:
    """One run, as the command line describes it.

    Attributes:
        settings: the resolved config.
        overrides, choices, config_dir: what the config was composed from, which a later resume needs.
        folder: the run's folder.
        texts: the content of the files in `.hydra/`, by their path in the folder.
        source_folder: the folder that came with the checkpoint being resumed.
        inherited: in a new run, the dotted keys that are left over from a class which the user's own has replaced.
    """

    settings: Section
    overrides: list[str]
    choices: dict[str, str | None]
    config_dir: str | None
    folder: Path
    texts: dict[str, str] = field(default_factory=dict)
    source_folder: Path | None = None
    inherited: Collection[str] = ()


@dataclass
class EnvConfig:
    """The keys under `env`."""

    id: str | None = None
    _target_: str | None = None
    kwargs: Section = field(default_factory=dict)
    wrappers: list[Any] = field(default_factory=list)
    vector: str = "sync"
    workers: int | None = None
    worker_timeout: float = 300.0
    autoreset: str | None = None
    final_obs: bool = True
    info_keys: list[str] = field(default_factory=list)
    life_key: str | None = None
    action_mask: bool = False
    legacy_defaults: bool = False  # Set by the migration of a run of format 1 or 2.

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
    explore: bool = False
    env: Section = field(default_factory=dict)  # What differs from the top-level `env`.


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
    """Turn the errors of Hydra, OmegaConf and YAML in this block into one-line `SettingError`s."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise SettingError(_explain(error)) from None


def to_plain(composed: DictConfig) -> Section:
    """`composed` as resolved dicts and lists. `${oc.env:NAME}` in a constructor's arguments is left unresolved."""
    with explained():
        plain = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        with variables.unread():
            named = dict(leaves(OmegaConf.to_container(composed, resolve=True)))

    def hidden(key: str, text: str) -> str:
        section, *inner = key.removeprefix("eval.").split(".")
        is_ours = section == "env" and set(inner[:1]) <= EnvConfig.__annotations__.keys() - {"kwargs", "wrappers"}
        if not is_under(key, _MAY_BE_SECRET) or not inner or is_ours or inner[-1] == "_target_":
            return text
        if key not in named:  # A resolver has made a list or a dict out of a variable.
            raise SettingError(f"{key} would be saved with its variable's value: give it its own ${{oc.env:NAME}}")
        return named[key] if variables.VARIABLE.search(str(named[key])) else text

    return typing.cast(Section, map_strings(hidden, plain))


def typed(plain: Section) -> Config:
    """Check a plain config's keys, types and ranges, and convert it to a `Config`."""
    for key, _ in leaves(plain):
        check_key(key, plain)
    if has_target(plain.get("gamma")):
        raise SettingError("gamma must be a number: give its schedule as estimator.gamma")
    env = _with_arguments_in_kwargs(coerce("env", plain["env"], Section))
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
    if own_gamma != config.gamma and not has_target(own_gamma):
        raise SettingError(f"set gamma={own_gamma}, not estimator.gamma: it is set in one place")
    if (frames := config.buffer.get("frame_stack", config.frame_stack)) != config.frame_stack:
        raise SettingError(f"set frame_stack={frames}, not buffer.frame_stack: it also stacks the observations")
    if config.resume and config.resume != "auto" and config.weights:
        raise SettingError(RESUME_OR_WEIGHTS)
    return config


def changed_env(env: EnvConfig, changes: Section) -> EnvConfig:
    """The training `env` with the keys under `eval.env`. Its `kwargs` are kept, unless they are for another class."""
    for key in changes.keys() & {"info_keys", "life_key"}:
        raise SettingError(f"eval.env.{key} has no effect, since evaluation stores no steps: leave it out")
    if changes.get("id") and changes.get("_target_"):
        raise SettingError("eval.env.id and eval.env._target_ exclude each other: give one")
    inherited = dict(vars(env))
    if changes.get("_target_", None if changes.get("id") else env._target_) != env._target_:
        inherited |= {"id": None, "_target_": None, "kwargs": {}}
    if changes.get("vector", env.vector) != env.vector:
        del inherited["workers"], inherited["worker_timeout"]
    kwargs = inherited["kwargs"] | coerce("eval.env.kwargs", changes.get("kwargs", {}), Section)
    merged = _with_arguments_in_kwargs(inherited | changes | {"kwargs": kwargs})
    for key in merged.keys() - inherited.keys() - EnvConfig.__annotations__.keys():
        raise SettingError(unknown_key(f"eval.env.{key}", EnvConfig.__annotations__))
    changed: EnvConfig = _build(EnvConfig, merged, "eval.env.")
    if not changed.named:
        raise SettingError("eval.env names no environment: give eval.env.id, or eval.env._target_")
    return changed


def _with_arguments_in_kwargs(env: Section) -> Section:
    """Unknown keys beside a `_target_` are its arguments."""
    if not env.get("_target_"):
        return env
    known = {key: value for key, value in env.items() if key in EnvConfig.__annotations__}
    arguments = {key: value for key, value in env.items() if key not in known}
    return {**known, "kwargs": {**(env.get("kwargs") or {}), **arguments}}


def refuse_shadowed_arguments(settings: Section, typed_keys: Collection[str]) -> None:
    """Refuse a typed `env.kwargs.<name>` that would have no effect, because an `env.<name>` takes its place."""
    flat = flatten(settings)
    for section in ("env", "eval.env"):
        for key in (key for key in flat if key.startswith(f"{section}.kwargs.") and is_under(key, typed_keys)):
            name = key.split(".")[section.count(".") + 2]
            short = f"{section}.{name}"
            if name not in EnvConfig.__annotations__ and any(is_under(other, [short]) for other in flat):
                raise SettingError(f"{key} has no effect beside {short}, which is the same argument: set that one")


def has_target(setting: object) -> bool:
    """Whether a setting is an object to build, such as a schedule instead of a number."""
    return isinstance(setting, dict) and "_target_" in setting


def parameters_of(target: Callable[..., Any]) -> tuple[dict[str, Any], bool]:
    """Each argument's type hint, following `**options` up the base classes; and whether it takes any keyword."""
    from lightning import LightningModule  # Imported late, so that `--help` is quick.
    from torch import nn

    found: dict[str, Any] = {}
    takes_more = False
    bases = target.__mro__[:-1] if inspect.isclass(target) else ()
    for function in [vars(base)["__init__"] for base in bases if "__init__" in vars(base)] or [target]:
        if function in (nn.Module.__init__, LightningModule.__init__):
            break
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:  # Native code may have no signature.
            return found, True
        for parameter in parameters:
            if parameter.name != "self" and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                found.setdefault(parameter.name, parameter.annotation)
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            return found, False
        takes_more = True
    return found, takes_more


def coerce(key: str, value: Any, hint: Any) -> Any:
    """Convert `value` to the hinted type, or refuse it. Only numbers, booleans, strings and lists are checked."""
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


def check_key(key: str, config: Section) -> None:
    """Refuse a dotted `key` that `Config` lacks. The error suggests a key of `config` that may have been meant."""
    kind: Any = Config
    parts = key.split(".")
    for depth, name in enumerate(parts):
        takes_any = kind is EnvConfig and flatten(config).get("env._target_")
        if not dataclasses.is_dataclass(kind) or takes_any:
            return
        hints = _hints(kind)
        if name not in hints:
            unknown = ".".join(parts[: depth + 1])
            elsewhere = [other for other in flatten(config) if other.endswith(f".{key}")]
            if elsewhere:
                raise SettingError(f"{unknown} is not a setting. Did you mean {' or '.join(elsewhere)}?")
            raise SettingError(unknown_key(unknown, [*hints, *["experiment"] * (kind is Config)]))
        kind = hints[name]


def unknown_key(key: str, known: Collection[str]) -> str:
    """The message for a key that is not among the `known` of its section."""
    prefix, dot, name = key.rpartition(".")
    listing = f"The keys{f' of {prefix}' * bool(dot)} are: {', '.join(known)}"
    return f"{key} is not a setting.{suggestion(name, known)} {listing}"


def _explain(error: Exception) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).partition("/")
        hint = suggestion(name, error.options)
        if group == "env":
            hint += f" For a Gymnasium id, write env.id={name}."
        elif group == "hydra":
            group, _, name = str(error.missing_cfg_file).rpartition("/")
        elif "." in name:
            hint += f" For a class, write {group}._target_={name}."
        return f"{group}={name} does not exist.{hint} Choices: {', '.join(error.options)}"
    if isinstance(error, MissingConfigException):  # Its own text includes the whole search path.
        return f"the config file {error.missing_cfg_file} does not exist: give its folder with --config-dir"
    return " ".join(str(error).split())


_hints: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


def _build(kind: Any, values: Any, prefix: str) -> Any:
    if not isinstance(values, dict):
        raise SettingError(f"{prefix[:-1]} is a group of settings: set its keys, like {prefix}<key>=<value>")
    hints = _hints(kind)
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


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Like `flatten`, but each item of a list is a value, and so is an empty group."""
    if isinstance(value, (dict, list)) and value:
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{key}.{name}" if key else str(name))
    elif key:
        yield key, value


def map_strings(change: Callable[[str, str], str], value: Any, key: str = "") -> Any:
    """A copy of the nested `value`, with each string replaced by `change(dotted key, string)`."""
    prefix = f"{key}." if key else ""
    if isinstance(value, dict):
        return {name: map_strings(change, item, f"{prefix}{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [map_strings(change, item, f"{prefix}{number}") for number, item in enumerate(value)]
    return change(key, value) if isinstance(value, str) else value


def without(config: Section, keys: Collection[str], prefix: str = "") -> Section:
    """A copy of `config` that lacks these dotted `keys`."""
    kept = {name: value for name, value in config.items() if f"{prefix}{name}" not in keys}
    return {name: without(v, keys, f"{prefix}{name}.") if isinstance(v, dict) else v for name, v in kept.items()}


def is_under(key: str, names: Collection[str]) -> bool:
    """Whether a dotted key is one of the `names`, or lies within one."""
    return any(f"{key}.".startswith(f"{name}.") for name in names)


def differences(saved: Section, now: Section) -> dict[str, tuple[Any, Any]]:
    """The saved and the present value of each dotted key that has changed. A missing one is None."""
    before, after = flatten(saved), flatten(now)
    changed = (key for key in before | after if before.get(key) != after.get(key))
    return {key: (before.get(key), after.get(key)) for key in changed if key not in PER_COMMAND_KEYS}


def affects_learning(key: str) -> bool:
    """Whether another value of this setting changes what a run learns."""
    return not is_under(key, _OPERATIONAL)
