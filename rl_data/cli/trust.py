"""Limits what an untrusted checkpoint's config may import and call.

Each `_target_` passes three checks:

1. Before it is imported, its package must not be in the run's folder, the standard library, or unrelated to RL.
2. After the import, it must be of the kind that belongs there, such as a LightningModule for `agent`.
3. Its string arguments must be harmless for the code that gets them: see `_Arguments`.
"""

import ast
import functools
import inspect
import os
import sys
import sysconfig
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, NoReturn

import gymnasium as gym
import lightning as L
import torch
from lightning.fabric.plugins import ClusterEnvironment
from lightning.pytorch import accelerators, loggers, plugins, profilers, strategies
from lightning.pytorch.callbacks import ModelCheckpoint

from rl_data import Draw, Hindsight, Prioritized, Recent
from rl_data.buffers.base import Buffer
from rl_data.cli.config import Section, leaves
from rl_data.cli.imports import locate, places_of
from rl_data.cli.variables import VARIABLE
from rl_data.protocols import State
from rl_data.returns import Anneal, Info
from rl_data.returns.estimators import BuiltIn
from rl_data.returns.protocol import Composite
from rl_data.returns.transforms import Transform
from rl_data.settings import SettingError

_FRAMEWORKS = ("rl_data", "gymnasium", "lightning", "pytorch_lightning", "torch")
_RL_PACKAGES = ("rl_data", "gymnasium", "lightning", "pytorch_lightning", "pettingzoo")
_VALUES = ("pathlib.Path", "datetime.timedelta", "builtins.tuple")  # In the standard library, but only data.
_LOOKUPS = ("hydra.utils.get_class", "hydra.utils.get_method", "hydra.utils.get_object")  # They import their `path`.
_ENVS = (gym.Env, gym.vector.VectorEnv)
_LOGGERS = (loggers.CSVLogger, loggers.TensorBoardLogger, loggers.WandbLogger)  # The others take a server's address.
_WRITERS = (*_LOGGERS, ModelCheckpoint, profilers.Profiler, L.Trainer, Buffer, gym.wrappers.RecordVideo)
_MAY_WRITE = (*_WRITERS, L.Callback, strategies.Strategy, gym.vector.VectorWrapper)  # If a framework defines them.
# Arguments that name a folder to write to; and those that may send data elsewhere, such as Weights & Biases'.
_FOLDERS = {"default_root_dir", "dir", "directory", "dirpath", "exclude_batches_path", "save_dir", "video_folder"}
_ELSEWHERE = {"_args_", "entity", "settings"}


class _Origin(Enum):
    """Whose code a package is."""

    STANDARD = auto()
    FRAMEWORK = auto()
    INSTALLED = auto()
    OWN = auto()  # Not installed, or a package that imports rl_data.


class _Arguments(Enum):
    """Which strings a saved config may pass to a `_target_`."""

    ANY = auto()  # For the user's own code, and for framework code that writes no files.
    PATHS_IN_RUN = auto()  # For code that writes files: only paths within the run's folder.
    WORDS = auto()  # For other packages: nothing that could name a file or a module.


@dataclass(frozen=True)
class _Kind:
    """What a config section may build: a subclass of one of the `bases`, or a user's class with that `method`."""

    name: str
    bases: tuple[type, ...]
    method: str | None = None


_KINDS = {
    "agent": _Kind("a LightningModule", (L.LightningModule,)),
    "buffer": _Kind("a buffer", (Buffer,)),
    "callbacks": _Kind("a callback", (L.Callback,)),
    "env": _Kind("an environment", _ENVS, "step"),
    "env.wrappers": _Kind("a wrapper", _ENVS),
    "estimator": _Kind("an estimator", (BuiltIn, Composite), "__call__"),
    "logger": _Kind("a logger that keeps to this machine or your account", _LOGGERS, "log_metrics"),
    "sampler": _Kind("a sampler", (Prioritized, Recent), "draw"),
    "trainer": _Kind("a Trainer", (L.Trainer,)),
    "transforms": _Kind("a transform", (Transform,), "__call__"),
}
_ARGUMENT = _Kind(
    "a part of a network, an environment or a Trainer",
    (
        *(base for kind in _KINDS.values() for base in kind.bases),
        *(Anneal, Info, Draw, Hindsight, gym.Space, torch.nn.Module, torch.distributions.Distribution),
        *(torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
        *(accelerators.Accelerator, profilers.Profiler, strategies.Strategy),
        *(plugins.Precision, plugins.CheckpointIO, ClusterEnvironment, plugins.LayerSync),
    ),
    "__init__",
)


def check_config(
    config: Section,
    folder: Path | None = None,
    built: Collection[str] | None = None,
    given: Section | None = None,
    named_by: Path | None = None,
) -> None:
    """Refuse a saved config that names what does not belong in it.

    Args:
        config: resolved.
        folder: the run's, if the checkpoint came in one.
        built: the sections that will be built; by default, all. The others are checked without importing anything.
        given: what this command would set without the checkpoint. That is the user's own choice.
        named_by: the folder of the untrusted run that names this one as its opponent.
    """
    chosen = dict(leaves(given or {}))
    evaluation = dict(config.get("eval") or {})
    if changes := evaluation.pop("env", None):
        # Checked as a whole `env`, because its arguments may go to the `_target_` of that.
        given = given or {}
        given_env = {**given.get("env", {}), **given.get("eval", {}).get("env", {})}
        check_config({"env": {**config.get("env", {}), **changes}}, folder, built, {"env": given_env}, named_by)
    for section, value in {**config, "eval": evaluation}.items():
        check = _SectionCheck(folder, named_by, chosen, built is None or section in built)
        allowed = _Arguments.PATHS_IN_RUN if section == "trainer" else _Arguments.ANY
        check.visit(section, value, _KINDS.get(section, _ARGUMENT), allowed)
    address = (config.get("ray") or {}).get("address")
    if built is None and config.get("actors") and address not in (None, chosen.get("ray.address")):
        raise SettingError(
            f"the saved config has ray.address={address}, and a cluster can run any code in its learner. Give "
            "ray.address again with this command, or ray.address=null for actors on this machine"
        )


def check_config_dir(config_dir: str, *folders: Path | None) -> None:
    """Refuse a saved `--config-dir` that may hold a stranger's modules. An honest run saves a resolved path."""
    place = Path(config_dir)
    if place != place.resolve() or any(_came_with_run(place, folder) for folder in folders):
        refuse(f"--config-dir {config_dir}", "may hold code that came with it")


def check_links(folder: Path) -> None:
    """Refuse links out of `folder`, which a resume would write through. Only `checkpoints` may be such a link."""
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *files)):
            renewed = path.match("wandb/*/logs/*")  # Each start makes such a folder anew.
            leaves_folder = path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(folder)
            if leaves_folder and not (renewed or path == folder / "checkpoints" or path.is_relative_to(sys.prefix)):
                raise SettingError(
                    f"{path} is a link out of the run's folder: give another hydra.run.dir, or trust=true"
                )


def check_callback_states(states: State) -> None:
    """Refuse paths with `..` in a `ModelCheckpoint`'s saved state, since it deletes the files that they name."""
    for state in states.values():
        if isinstance(state, dict) and "best_model_path" in state:
            paths = [*(value for key, value in state.items() if key.endswith("_path")), *state.get("best_k_models", ())]
            for path in paths:
                if _may_leave_folder(str(path).lstrip("/")):
                    refuse(f"a ModelCheckpoint that holds {path}", "may lie outside the run's folder")


def refuse(setting: str, reason: str) -> NoReturn:
    """Refuse a saved `setting`, and say how to allow it."""
    raise SettingError(
        f"the saved config has {setting}, which {reason}. Give that setting again with resume=, or add trust=true "
        "(--trust for eval and export, trust=True for load_agent), which lets a checkpoint run any code"
    )


@dataclass
class _SectionCheck:
    """Checks one config section. If it will not be `built`, only names are checked and nothing is imported."""

    folder: Path | None
    named_by: Path | None
    chosen: Section
    built: bool

    def visit(self, key: str, value: Any, kind: _Kind, allowed: _Arguments) -> None:
        """Check `value` and all within it. `allowed` says which strings the enclosing `_target_` may get."""
        if key == "env.wrappers":
            kind = _KINDS[key]
        elif isinstance(value, str) and kind is _KINDS["env.wrappers"]:
            self._check_target(key, value, kind)
        if isinstance(value, str) and self.chosen.get(key) != value:
            self._check_text(key, value, allowed)
        if isinstance(value, list):
            value = dict(enumerate(value))
        if not isinstance(value, dict):
            return
        name = value.get("_target_")
        if name in _LOOKUPS and kind is _ARGUMENT and "_args_" not in value:
            self._check_target(f"{key}.path", str(value.get("path")), kind)
            return
        if name and not (name in _VALUES and kind is _ARGUMENT):
            allowed = self._check_target(f"{key}._target_", str(name), kind)
        is_list = not name and key in ("callbacks", "transforms", "env.wrappers")
        for inner, item in value.items():
            if inner != "_target_":
                self.visit(f"{key}.{inner}", item, kind if is_list else _ARGUMENT, allowed)

    def _check_target(self, key: str, name: str, kind: _Kind) -> _Arguments:
        is_saved = self.chosen.get(key) != name
        if is_saved:
            self._check_name(f"{key}={name}", name)
        if not self.built:
            return _Arguments.ANY
        target = locate(key, name)
        while isinstance(target, functools.partial):
            target = target.func
        home = inspect.getmodule(target) or inspect.getmodule(type(target))  # The name may be a re-export.
        module = home.__name__ if home else "builtins"
        if is_saved and not _belongs(target, module, kind):
            refuse(f"{key}={name}", f"is not {kind.name}")
        origin = _origin(module.partition(".")[0])
        if inspect.isclass(target) and issubclass(target, _MAY_WRITE if origin is _Origin.FRAMEWORK else _WRITERS):
            return _Arguments.PATHS_IN_RUN
        return _Arguments.WORDS if origin is _Origin.INSTALLED else _Arguments.ANY

    def _check_name(self, setting: str, name: str) -> None:
        package, *rest = name.split(".")
        if not package.isidentifier() or any(part.startswith("__") for part in rest):
            refuse(setting, "is not a public name")
        if _origin(package) is _Origin.STANDARD:
            refuse(setting, "is in the standard library")
        if _origin(package) is _Origin.INSTALLED and not _package_imports(package, (*_RL_PACKAGES, "torch")):
            refuse(setting, "is in an unrelated package")
        is_new = self.built and package not in _FRAMEWORKS and name.rpartition(".")[0] not in sys.modules
        folders = self.folder, self.named_by
        if is_new and any(_came_with_run(place, folder) for place in places_of(package) for folder in folders):
            refuse(setting, "is code that came with the run")

    def _check_text(self, key: str, text: str, allowed: _Arguments) -> None:
        setting = f"{key}={text}"
        parts = set(key.split("."))
        if "${" in VARIABLE.sub("", text):
            refuse(setting, "is an interpolation")
        if ":" in text and parts & {"id", "_args_"} and key.startswith("env."):  # Gymnasium imports that module.
            self._check_name(setting, f"{text.rpartition(':')[0]}.id")
        if not self.built or allowed is _Arguments.ANY or key == "env.id":
            return
        if allowed is _Arguments.PATHS_IN_RUN:
            inside = self.folder is not None and Path(text).expanduser().resolve().is_relative_to(self.folder)
            if parts & _FOLDERS:
                stays = inside and "_args_" not in parts and ":" not in text
            else:
                stays = not (parts & _ELSEWHERE or _may_leave_folder(text))
            if not stays or VARIABLE.search(text):
                refuse(setting, "may write or send something outside the run's folder")
        elif not VARIABLE.fullmatch(text) and (not _is_plain_words(text) or os.path.lexists(text)):
            refuse(setting, "may name a file or a module to another package")


def _may_leave_folder(text: str) -> bool:
    """Whether a path or URL, when joined to a folder, may lead out of that folder."""
    return text.startswith(("/", "~")) or any(part in text for part in ("..", ":/", "::"))


def _is_plain_words(text: str) -> bool:
    return all(letter.isalnum() or letter in "_ -" for letter in text)


def _came_with_run(place: Path, folder: Path | None) -> bool:
    """Whether this module lies in the run's folder, or is a package around it, outside the user's own project."""
    place = place.resolve()
    if folder is None or place.is_relative_to(Path(sys.prefix).resolve()):
        return False
    return place.is_relative_to(folder) or (folder.is_relative_to(place) and not Path.cwd().is_relative_to(place))


def _belongs(target: Any, module: str, kind: _Kind) -> bool:
    """Whether `target`, which was defined in `module`, may be called in the place of a `kind`."""
    origin = _origin(module.partition(".")[0])
    if origin is _Origin.STANDARD:
        return False
    if inspect.isclass(target) and issubclass(target, kind.bases):
        return True
    if origin is _Origin.FRAMEWORK:
        is_preset = module == "rl_data.collect.presets" and not target.__name__.startswith("_")
        makes_env = kind is _KINDS["env"] and (is_preset or target in (gym.make, gym.make_vec))
        return makes_env or (kind is _ARGUMENT and _only_computes(target, module))
    gives = inspect.get_annotations(target).get("return", Any) if inspect.isfunction(target) else Any
    if inspect.isclass(gives) and issubclass(gives, kind.bases):
        return True
    is_own = origin is _Origin.OWN
    if not (is_own or _imports(Path(inspect.getfile(sys.modules[module])), _RL_PACKAGES)):
        return False
    if inspect.isclass(target):
        return kind.method in dir(target)
    return is_own if kind is _ARGUMENT else gives not in (None, "None", bool, int, float, str)


def _only_computes(target: object, module: str) -> bool:
    """Whether it is one of torch's activations, losses, initialisers or dtypes."""
    # Native functions, such as gelu, are defined in `torch._C` and only re-exported.
    native = (*filter(inspect.isbuiltin, vars(torch.nn.functional).values()), torch.relu, torch.sigmoid, torch.tanh)
    return module in ("torch.nn.functional", "torch.nn.init") or target in native or isinstance(target, torch.dtype)


def _origin(package: str) -> _Origin:
    if package in _FRAMEWORKS:
        return _Origin.FRAMEWORK
    places = places_of(package)
    if any({"site-packages", "dist-packages"} & {*place.parts} for place in places):
        return _Origin.OWN if _package_imports(package, ("rl_data",)) else _Origin.INSTALLED
    library = Path(sysconfig.get_path("stdlib")).resolve()
    if any(str(place) in ("built-in", "frozen") or place.resolve().is_relative_to(library) for place in places):
        return _Origin.STANDARD
    return _Origin.OWN


def _package_imports(package: str, wanted: tuple[str, ...]) -> bool:
    return any(_imports(place, wanted) for place in places_of(package))


@functools.cache
def _imports(place: Path, wanted: tuple[str, ...]) -> bool:
    """Whether a source file, or any in a folder, imports one of the `wanted` packages. Nothing is run."""
    for file in place.rglob("*.py") if place.is_dir() else [place]:
        source = file.read_bytes()
        # Parsing all of a large package would take seconds.
        if any(name.encode() in source for name in wanted) and not _imported_packages(source).isdisjoint(wanted):
            return True
    return False


def _imported_packages(source: bytes) -> set[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return set()
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [str(node.module) for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {module.partition(".")[0] for module in modules}
