"""Which objects a checkpoint may hold. Torch's `weights_only` loader opens it, so no code that it names is run."""

import argparse
import datetime
import pathlib
import pickle
import pkgutil
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

# A resume does not use these entries, so one that holds unsafe objects is dropped.
_HYPERPARAMETERS = ("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type")
# Plain data that is allowed only while `load` runs, by the names that a pickle gives.
_DATA_MODULES = ("omegaconf.base", "omegaconf.dictconfig", "omegaconf.listconfig", "omegaconf.nodes")
_DATA_CLASSES = ("Metadata", "Config", "Node")
_BUILT_IN = ("dict", "list", "tuple", "frozenset", "int", "float", "bool", "str", "bytes")
_DATA_NAMES = ("typing.Any", *(f"builtins.{name}" for name in _BUILT_IN))


class UnsafeObjectError(Exception):
    """Opening an object of the checkpoint could run code. The message says which, and where it is."""


def allow_plain_data() -> None:
    """Let `torch.load` open spaces, NumPy values and paths anywhere in this process.

    `save_hyperparameters()` saves the spaces, and `load_from_checkpoint` calls `torch.load` with no hook before it.
    """
    generator = np.random.default_rng(0)  # A space that has been sampled holds one.
    examples = [np.zeros(1), np.float64(0), generator, generator.bit_generator, generator.bit_generator.seed_seq]
    numpy_parts: list[Any] = [example.__reduce__()[0] for example in examples]
    numpy_parts += [np.ndarray, np.dtype, np.random.Generator, np.random.PCG64, np.random.SeedSequence]
    numpy_parts += [type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"]
    space_classes = [spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Dict, spaces.Tuple]
    values: list[Any] = [
        type(pathlib.Path()),
        pathlib.Path,
        pathlib.PurePosixPath,
        datetime.timedelta,
        argparse.Namespace,
    ]
    torch.serialization.add_safe_globals([*numpy_parts, *space_classes, *values])


def load(path: pathlib.Path, entries: Collection[str] | None = None) -> Any:
    """Load the file, or just these `entries`. Tensors are memory-mapped, so that a buffer is not in memory twice."""
    containers = _Containers()
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(containers.stand_in(name), name) for name in names]):
            loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise UnsafeObjectError("objects other than tensors and plain values") from error
    if not isinstance(loaded, dict):
        return loaded
    opened = {key: value for key, value in loaded.items() if entries is None or key in entries}
    for key in list(opened) if names else ():
        try:
            opened[key] = containers.finish(opened[key], str(key))
        except UnsafeObjectError:
            if key not in _HYPERPARAMETERS:
                raise
            del opened[key]
    return opened


class _Unopened:
    """An inert placeholder for a class or function that is not known to be plain data."""

    name: str

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _Containers:
    """Torch's safe loader fills only lists and dicts. Other containers are loaded as those, and converted later."""

    def __init__(self) -> None:
        self.pending: dict[int, tuple[object, Callable[[Any], Any]]] = {}

    def stand_in(self, name: str) -> Any:
        """The object that the loader uses for the pickled global `name`."""
        module = name.rpartition(".")[0]
        if name in _DATA_NAMES or (module in _DATA_MODULES and name.endswith(_DATA_CLASSES)):
            return pkgutil.resolve_name(name)
        if name == "collections.deque":
            return lambda items=(), limit=None: self._later(list(items), lambda read: deque(read, limit))
        if name == "collections.defaultdict":
            return lambda make=None: self._later({}, lambda read: defaultdict(self.finish(make, name), read))
        return type("Unopened", (_Unopened,), {"name": name})

    def finish(self, value: Any, place: str) -> Any:
        """Convert the containers in `value` back. Raises `UnsafeObjectError` if it holds a placeholder."""
        if isinstance(value, _Unopened) or (isinstance(value, type) and issubclass(value, _Unopened)):
            raise UnsafeObjectError(f"{value.name} in {place}")
        if type(value) in (tuple, set, frozenset):
            return type(value)(self.finish(item, place) for item in value)
        if isinstance(value, argparse.Namespace):
            self.finish(vars(value), place)
        if isinstance(value, list):
            value[:] = [self.finish(item, place) for item in value]
        if isinstance(value, dict):
            for key, item in value.items():
                value[self.finish(key, place)] = self.finish(item, f"{place}.{key}")
        return self.pending[id(value)][1](value) if id(value) in self.pending else value

    def _later(self, container: object, convert: Callable[[Any], Any]) -> object:
        self.pending[id(container)] = container, convert
        return container
