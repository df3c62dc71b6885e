"""Finds the modules that a config names."""

import logging
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hydra.utils import get_object

from rl_data.lightning.run.folder import folder_of
from rl_data.settings import SettingError

logging.getLogger("hydra.utils").setLevel(logging.CRITICAL)  # `get_object` would log each error before raising it.


def use_working_folder(*untrusted: str | Path | None) -> None:
    """Add the working folder to `sys.path`, as `python train.py` does, unless it lies in one of these untrusted runs.

    Libraries try optional imports, so a `triton.py` in such a run would be imported although no config names it.
    """
    paths = [Path(str(path)).expanduser().resolve() for path in untrusted if path]
    folders = [folder_of(path) or folder_of(path / "last.ckpt") or path for path in paths]
    if not any(map(Path.cwd().is_relative_to, folders)):
        sys.path.append(os.getcwd())


def offer(name: str) -> None:
    """Add the working folder to `sys.path` if it has the module of `name`, which must be typed or already checked."""
    package = name.partition(".")[0]
    if package.isidentifier() and package not in sys.modules and not find_spec(package) and places_of(package):
        sys.path.append(os.getcwd())


def places_of(package: str) -> list[Path]:
    """The folders or the file of a top-level module, found without importing it."""
    try:
        spec = find_spec(package) or PathFinder.find_spec(package, [os.getcwd()])
    except ValueError:  # A running script has no spec.
        return []
    return [Path(place) for place in spec.submodule_search_locations or [str(spec.origin)]] if spec else []


def locate(key: str, path: object) -> Any:
    """Import the object at the dotted `path`, for the setting `key`.

    A name that does not exist raises `SettingError`. An error inside the user's module keeps its traceback.
    """
    offer(str(path))
    try:
        return get_object(str(path))
    except (ImportError, ValueError) as error:
        cause = error.__cause__
        no_module = isinstance(cause, ModuleNotFoundError) and f"{path}.".startswith(f"{cause.name}.")
        no_name = isinstance(cause, AttributeError) and str(cause.name) in str(path).split(".")
        if cause is None or no_module or no_name:
            raise SettingError(
                f"{key}={path} cannot be found. Write module.Name, with the module in this folder or on PYTHONPATH"
            ) from None
        raise cause from None
