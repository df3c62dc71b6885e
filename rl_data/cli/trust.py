"""What a saved config may build. A checkpoint can come from anyone, and its config names things to import and call.

A name passes two checks. Before it is imported: it is in neither the standard library nor an installed package that has
nothing to do with this field. After: it is a class of the kind that belongs in its place, or a function that may make
one.
"""

import datetime
import functools
import importlib.util
import inspect
import re
import sysconfig
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, NoReturn

import gymnasium as gym
import lightning as L
import torch
from lightning.fabric.plugins import ClusterEnvironment
from lightning.pytorch import accelerators, loggers, plugins, profilers, strategies

from rl_data import Draw, Hindsight, Prioritized, Recent
from rl_data.buffers.base import Buffer
from rl_data.cli.build import locate
from rl_data.cli.config import Section, flatten
from rl_data.lightning.run.folder import folder_of
from rl_data.returns import Anneal, Info
from rl_data.returns.estimators import BuiltIn
from rl_data.returns.protocol import Composite
from rl_data.returns.transforms import Transform
from rl_data.settings import SettingError

_FRAMEWORKS = ("rl_data", "gymnasium", "lightning", "pytorch_lightning", "torch")
_FIELD = "rl_data|gymnasium|lightning|pytorch_lightning|pettingzoo"
_VALUES = ("pathlib.Path", "datetime.timedelta", "builtins.tuple")  # Of the standard library, but only data.
_LOOKUPS = ("hydra.utils.get_class", "hydra.utils.get_method", "hydra.utils.get_object")  # They give their `path`.
_ENVS = (gym.Env, gym.vector.VectorEnv)


class _Origin(Enum):
    STANDARD = auto()
    FRAMEWORK = auto()
    INSTALLED = auto()
    OWN = auto()


@dataclass(frozen=True)
class _Kind:
    """What belongs in a place. Where it is `open`, a user's class needs none of the `bases`."""

    name: str
    bases: tuple[type, ...]
    open: bool = False


_KINDS = {
    "agent": _Kind("a LightningModule", (L.LightningModule,)),
    "buffer": _Kind("a buffer", (Buffer,)),
    "callbacks": _Kind("a callback", (L.Callback,)),
    "env": _Kind("an environment", _ENVS, open=True),
    "env.wrappers": _Kind("a wrapper", _ENVS),
    "estimator": _Kind("an estimator", (), open=True),
    "logger": _Kind("a logger", (loggers.Logger,)),
    "sampler": _Kind("a sampler", (Prioritized, Recent), open=True),
    "trainer": _Kind("a Trainer", (L.Trainer,)),
    "transforms": _Kind("a transform", (Transform,), open=True),
}
_ARGUMENT = _Kind(
    "a part of a network, an environment or a Trainer",
    (
        *(base for kind in _KINDS.values() for base in kind.bases),
        *(BuiltIn, Composite, Anneal, Info, Draw),
        *(Hindsight, gym.Space, torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
        *(torch.distributions.Distribution, accelerators.Accelerator, profilers.Profiler, strategies.Strategy),
        *(plugins.Precision, plugins.CheckpointIO, ClusterEnvironment, plugins.LayerSync),
    ),
    open=True,
)


def check_config(config: Section, built: Collection[str] | None = None, typed: Collection[str] = ()) -> None:
    """Refuse a saved config that names what does not belong in it.

    Args:
        config: resolved.
        built: the sections that will be built; by default, all. The others are checked without importing anything.
        typed: names that the user gave with this command.
    """
    for key, value in flatten(config).items():
        if "${" in str(value):
            refuse(f"{key}={value}", "is an interpolation")
    for key, value in flatten(config.get("env") or {}, "env.").items():
        module = str(value).rpartition(":")[0]
        if key.endswith(".id") and module and module not in typed:  # Gymnasium imports it.
            _check_name(f"{key}={value}", module)
    for section, value in config.items():
        for key, name, kind in _targets(section, value, _KINDS.get(section, _ARGUMENT)):
            if name in typed or (name in _VALUES and kind is _ARGUMENT):
                continue
            _check_name(f"{key}={name}", name)
            if (built is None or section in built) and not _belongs(locate(key, name), kind):
                refuse(f"{key}={name}", f"is not {kind.name}")


def check_cluster(config: Section, typed_address: object) -> None:
    """A learner unpickles what its cluster answers, so a checkpoint must not choose the cluster."""
    address = (config.get("ray") or {}).get("address")
    if config.get("actors") and address and address != typed_address:
        raise SettingError(
            f"the saved config has ray.address={address}, and a cluster can run any code in its learner. Give "
            "ray.address again with this command, or ray.address=null for actors on this machine"
        )


def check_config_dir(config_dir: str, checkpoint: Path) -> None:
    """Modules are imported from a saved `--config-dir`, so it must not have come with the checkpoint."""
    came_in = folder_of(checkpoint) or checkpoint.parent
    came_along = Path(config_dir).resolve().is_relative_to(came_in) and not Path.cwd().is_relative_to(came_in)
    if came_along or not Path(config_dir).is_absolute():
        refuse(f"--config-dir {config_dir}", "may hold code that came with it")


def refuse(setting: str, reason: str) -> NoReturn:
    """Raise the error that names the way out."""
    raise SettingError(
        f"the saved config has {setting}, which {reason}. It is built only with trust=true (--trust for eval, "
        "trust=True for load_agent), which lets a checkpoint run any code"
    )


def _targets(key: str, value: Any, kind: _Kind) -> Iterator[tuple[str, str, _Kind]]:
    """Each name to import under `key`, with its own key and the kind that belongs there."""
    if key == "env.wrappers" and isinstance(value, list):
        value = [{"_target_": item} if isinstance(item, str) else item for item in value]
        kind = _KINDS[key]
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return
    name = value.get("_target_")
    if name in _LOOKUPS and kind is _ARGUMENT and isinstance(value.get("path"), str) and "_args_" not in value:
        yield f"{key}.path", value["path"], kind
    elif name:
        yield f"{key}._target_", str(name), kind
    is_list = not name and key in ("callbacks", "transforms", "env.wrappers")
    for inner, item in value.items():
        yield from _targets(f"{key}.{inner}", item, kind if is_list else _ARGUMENT)


def _check_name(setting: str, name: str) -> None:
    package, *rest = name.split(".")
    if not package.isidentifier() or any(part.startswith("__") for part in rest):
        refuse(setting, "is not a public name")
    if _origin(package) is _Origin.STANDARD:
        refuse(setting, "is in the standard library")
    if _origin(package) is _Origin.INSTALLED and not _package_imports(package, f"{_FIELD}|torch"):
        refuse(setting, "is in an unrelated package")


def _belongs(target: Any, kind: _Kind) -> bool:
    """Judged by where `target` was defined: a module's names include all that it imports."""
    while isinstance(target, functools.partial):
        target = target.func
    module = str(getattr(target, "__module__", None) or "builtins")
    origin = _origin(module.partition(".")[0])
    if origin is _Origin.STANDARD:
        return kind is _ARGUMENT and target in (Path, datetime.timedelta)
    file = getattr(inspect.getmodule(target), "__file__", None)
    users = origin is _Origin.OWN or (origin is _Origin.INSTALLED and bool(file) and _imports(Path(str(file)), _FIELD))
    if inspect.isclass(target):
        return _is_of(target, kind) or (users and kind.open and (kind is _ARGUMENT or _has_methods(target, kind)))
    if origin is _Origin.FRAMEWORK:
        is_preset = module == "rl_data.collect.presets" and not target.__name__.startswith("_")
        makes_env = kind is _KINDS["env"] and (is_preset or target in (gym.make, gym.make_vec))
        return makes_env or (kind is _ARGUMENT and _only_computes(target, module))
    if not inspect.isfunction(target):
        return users
    gives = target.__annotations__.get("return", Any)
    if gives in (None, "None") or (gives in (bool, int, float, str) and kind is not _ARGUMENT):
        return users and kind is _ARGUMENT
    mentioned = [gives, *(target.__globals__.get(name) for name in target.__code__.co_names)]
    return users or any(inspect.isclass(each) and _is_of(each, kind) for each in mentioned)


def _only_computes(target: object, module: str) -> bool:
    """Whether it is one of torch's activations, losses, initialisers or dtypes."""
    # The native ones, such as gelu, are defined in another module than the one that offers them.
    native = (*filter(inspect.isbuiltin, vars(torch.nn.functional).values()), torch.relu, torch.sigmoid, torch.tanh)
    return module in ("torch.nn.functional", "torch.nn.init") or target in native or isinstance(target, torch.dtype)


def _is_of(target: type, kind: _Kind) -> bool:
    estimates = hasattr(target, "needs") and not issubclass(target, Transform)
    return issubclass(target, kind.bases) or (estimates and kind in (_KINDS["estimator"], _ARGUMENT))


def _has_methods(target: type, kind: _Kind) -> bool:
    method = {_KINDS["env"]: "step", _KINDS["sampler"]: "draw"}.get(kind, "__call__")
    return method in dir(target)


def _origin(package: str) -> _Origin:
    if package in _FRAMEWORKS:
        return _Origin.FRAMEWORK
    places = _places(package)
    if any({"site-packages", "dist-packages"} & {*place.parts} for place in places):
        return _Origin.INSTALLED
    library = Path(sysconfig.get_path("stdlib")).resolve()
    if any(str(place) in ("built-in", "frozen") or place.resolve().is_relative_to(library) for place in places):
        return _Origin.STANDARD
    return _Origin.OWN


def _places(package: str) -> list[Path]:
    """The folders or the file of a top-level module, found without importing it."""
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # A running script has no spec.
        return []
    if spec is None:
        return []
    return [Path(place) for place in spec.submodule_search_locations or [str(spec.origin)]]


def _package_imports(package: str, modules: str) -> bool:
    files = (file for place in _places(package) for file in (place.rglob("*.py") if place.is_dir() else [place]))
    return any(_imports(file, modules) for file in files)


def _imports(file: Path, modules: str) -> bool:
    return re.search(rf"(?m)^[ \t]*(from|import) (.*, *)?({modules})\b".encode(), file.read_bytes()) is not None
