"""Shapes and dtypes, fixed by the first step, and the checks that later steps match them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.nest import Nest
from rl_data.settings import SettingError


class Field:
    """One array of a step. `shape` is per environment; in a row it takes `nbytes` at `offset`, for one frame."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: Any, offset: int = 0, frames: int = 1) -> None:
        self.name, self.shape, self.dtype, self.offset = name, shape, np.dtype(dtype), offset
        if self.dtype.kind not in "biuf":
            raise ValueError(f"{name} must hold numbers; got dtype {self.dtype}")
        if frames > 1 and shape[:1] != (frames,):
            raise SettingError(f"frame_stack={frames} needs {name} to have {frames} frames first; got {list(shape)}")
        self.torch_dtype = torch.from_numpy(np.empty(0, self.dtype)).dtype
        self.nbytes = math.prod(shape) * self.dtype.itemsize // frames

    def conform(self, value: Any, rows: int) -> np.ndarray:
        """`value` in this field's dtype, or an error if that would lose more than float precision."""
        array = as_array(self.name, value)
        if array.shape != (rows, *self.shape):
            raise ValueError(
                f"{self.name} has shape {list(array.shape)}; expected {[rows, *self.shape]}, "
                f"one row for each environment from 0 to {rows - 1}"
            )
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{self.name} must hold numbers; got dtype {array.dtype}")
        if self.dtype.kind == "f" or np.can_cast(array.dtype, self.dtype):
            return array.astype(self.dtype, copy=False)
        with np.errstate(invalid="ignore"):
            cast = array.astype(self.dtype)
        lost = (cast != array).reshape(rows, -1).any(1)
        if lost.any() or (array.dtype.kind == "f" and self.dtype.kind != "b"):
            raise ValueError(
                f"{self.name} of environment {lost.argmax()} is {array.dtype} and does not fit {self.dtype}, "
                "which the buffer holds"
            )
        return cast


class Layout:
    """The fields of one nest, packed side by side from `offset`."""

    def __init__(self, name: str, example: Nest, offset: int = 0, frames: int = 1) -> None:
        self.name, self.start = name, offset
        self.fields: list[Field] = []
        for path, leaf in nest.named_leaves(example, name):
            array = as_array(path, leaf)
            self.fields.append(Field(path, array.shape[1:], array.dtype, offset, frames))
            offset += self.fields[-1].nbytes
        self.stop = offset
        self.template = example
        self.template = self.build(self.fields)

    def example(self) -> Nest:
        """Zero rows, from which an equal layout can be made."""
        return nest.apply(lambda field: np.empty((0, *field.shape), field.dtype), self.template)

    def flatten(self, value: Nest) -> list[Any]:
        return _flatten(self.template, value, self.name)

    def build(self, leaves: list[Any]) -> Nest:
        if type(self.template) is Field:
            return leaves[0]
        ordered = iter(leaves)
        return nest.apply(lambda _: next(ordered), self.template)


def as_array(name: str, value: Any) -> np.ndarray:
    try:
        return nest.to_numpy(value)
    except ValueError as error:
        raise ValueError(f"{name} must have one shape in every environment: {error}") from None


def _flatten(template: Nest, value: Nest, path: str) -> list[Any]:
    if type(template) is Field:
        if isinstance(value, Mapping) or value is None:
            raise ValueError(f"{path} must be an array, as in the first step; got {type(value).__name__}")
        return [value]
    if template is None:
        if value is not None:
            raise ValueError(f"{path} was not given in the first step, which fixes the fields")
        return []
    keys = list(template) if isinstance(template, Mapping) else list(range(len(template)))
    if isinstance(value, (np.ndarray, Tensor)) or value is None:
        raise ValueError(f"{path} must have the parts {keys}, as in the first step")
    given = value if isinstance(value, Mapping) else dict(enumerate(value))
    prefix = f"{path}." if path else ""
    for key in given.keys() ^ set(keys):
        problem = "is missing, but was" if key in keys else "was not"
        raise ValueError(f"{prefix}{key} {problem} given in the first step, which fixes the fields")
    return [leaf for key in keys for leaf in _flatten(template[key], given[key], f"{prefix}{key}")]
