"""Finds differences between a worker's copy of the user's program and the training process's original.

Under `sync`, all environments and the agent share the objects that the factory refers to, and the variables of every
module. A worker has a pickled copy of the former, and imports the latter afresh. That gives the same environments only
while all copies are equal and constant.
"""

import hashlib
import inspect
import os
import site
import sys
import sysconfig
import zlib
from collections.abc import Hashable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cloudpickle
import gymnasium as gym

from rl_data import nest_core as nest
from rl_data.settings import SettingError

Checksums = dict[str, dict[str, bytes]]  # By the names of a module and of its variable.
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_RL_DATA = f"{Path(__file__).parents[3]}/"


class CopiedState:
    """Checksums of all that `factory` refers to, and of the variables of `modules` as each is first seen."""

    def __init__(self, factory: object) -> None:
        self._factory = factory
        self._checksum = _checksum(factory)
        self.modules: Checksums = {}

    def refuse_changes(self, modules: Iterable[str]) -> None:
        """Refuse a factory, or a variable of one of `modules`, that differs from its checksum."""
        if _checksum(self._factory) != self._checksum:
            raise SettingError(
                "an object that env's function or class refers to has changed, but worker processes have their own "
                "copies of it. Keep state inside each environment, draw from its np_random, and change it with "
                "call_envs; or set env.vector=sync"
            )
        for module in sys.modules.keys() & modules:
            expected = self.modules.setdefault(module, {})
            for name, value in _variables(module).items():
                checksum = _checksum(value.__qualname__ if inspect.isfunction(value) else value)
                if expected.setdefault(name, checksum) != checksum and not _is_from_a_library(name, value):
                    raise SettingError(
                        f"{module}.{name} differs between the training process and a worker process, which imports "
                        f"{module} afresh. Pass the value to the environment as an argument, and change it with "
                        "call_envs; or set env.vector=sync. If it affects no step, start its name with an underscore"
                    )


def user_modules() -> list[str]:
    """The names of the imported modules that are neither Python's, nor an installed library's, nor rl_data's."""
    files = {name: inspect.getattr_static(module, "__file__", None) for name, module in sys.modules.copy().items()}
    # `torch.ops` only poses as a module, with a relative file name.
    paths = {name: file for name, file in files.items() if type(file) is str and os.path.isabs(file)}
    return [name for name, path in paths.items() if not path.startswith((*_LIBRARIES, _RL_DATA))]


def _variables(module: str) -> dict[str, Any]:
    """The public variables of `module`, and those of its classes."""
    variables = _public(sys.modules[module])
    for name, value in list(variables.items()):
        if isinstance(value, type) and value.__module__ == module:
            variables |= {f"{name}.{attribute}": each for attribute, each in _public(value).items()}
    return variables


def _is_from_a_library(name: str, value: object) -> bool:
    """Whether `value` is a library's own variable `name`, as after `from random import choice`."""
    if isinstance(value, Hashable) and not callable(value):  # Python shares equal constants, so identity says nothing.
        return False
    libraries = sys.modules.keys() - {*user_modules(), "__main__"}
    return any(inspect.getattr_static(sys.modules[library], name, None) is value for library in libraries)


def _public(owner: object) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if not name.startswith("_")}


def _checksum(value: object) -> bytes:
    """Empty for a value that cannot be pickled, such as a lock."""
    digest = hashlib.sha256()
    try:
        _StablePickler(SimpleNamespace(write=digest.update)).dump(value)
    except Exception:
        return b""
    return digest.digest()


class _StablePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out what varies between equal programs. Its output cannot be loaded."""

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is str:  # Pickle would record which equal strings are one object.
            return zlib.crc32(value.encode(errors="replace"))
        if type(value) in (set, frozenset):  # Their order depends on the process.
            return sum(int.from_bytes(_checksum(member)) for member in value)
        if nest.is_tensor(value):  # Its pickle holds a memory address.
            return int.from_bytes(_checksum(nest.to_numpy(value)))
        # A space's generator moves when it is sampled. Cloudpickle lists the submodules that are imported so far.
        if isinstance(value, gym.Space) or (type(value) is list and all(map(inspect.ismodule, value))):
            return 0
        return None

    def reducer_override(self, value: object) -> Any:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or not isinstance(value, type):
            return reduced
        # A class of the script. Python caches things in its private attributes.
        methods = [each for each in vars(value).values() if inspect.isfunction(each)]
        return list, (), (value.__bases__, _public(value), methods)
