"""The byte layout of a stored step. The first step fixes its shapes and dtypes, and later steps must match them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from rl_data import nest
from rl_data.conversion import cast
from rl_data.devices import widest_float
from rl_data.nest import Nest
from rl_data.settings import SettingError
from rl_data.validator import Validator, on_accelerator

Dtypes = Mapping[str, np.dtype]  # By a field's name.
_ARRAYS = frozenset({np.ndarray, Tensor})


class DoesNotFit(ValueError):
    """Casting a value to the stored dtype would change it by more than float rounding."""


class Field:
    """One array of a step, with `shape` per environment. One frame of it takes `nbytes` of a row, from `offset` on."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: DTypeLike, offset: int = 0, frames: int = 1) -> None:
        self.name = name
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.offset = offset
        _require_numbers(name, self.dtype)
        if frames > 1 and shape[:1] != (frames,):
            raise SettingError(f"frame_stack={frames} needs {name} to have {frames} frames first; got {list(shape)}")
        self.torch_dtype = torch.from_numpy(np.empty(0, self.dtype)).dtype
        self.nbytes = math.prod(shape) * self.dtype.itemsize // frames
        self.part = slice(offset, offset + self.nbytes)  # Its bytes in a row.

    def conform(self, value: object, rows: int) -> np.ndarray:
        """`value` as an array `[rows, *shape]` of this field's dtype. Raises `ValueError` if it does not fit."""
        array = value if type(value) is np.ndarray else as_array(self.name, value)
        if array.shape != (rows, *self.shape):
            self.require_shape(array.shape, rows)
        return array if array.dtype == self.dtype else self.cast(array, "environment")

    def as_tensor(self, value: object, rows: int, validator: Validator) -> Tensor:
        """Like `conform`, but gives a tensor on the same device. On an accelerator, a misfit sets an error flag."""
        if not on_accelerator(value):
            return torch.from_numpy(np.require(self.conform(value, rows), requirements=["C", "W"]))
        self.require_shape(value.shape, rows)
        if value.dtype == self.torch_dtype:
            return value.detach()
        given = no_rows(self.name, value).dtype
        if self.refuses(given):
            raise DoesNotFit(self._misfit(given, "environment 0"))
        return validator.cast(value, self.torch_dtype, self._misfit(given, "{}"))

    def typed(self, rows: Tensor, shape: torch.Size) -> Tensor:
        """View this field's bytes, uint8 `[N, bytes]`, as its values, `[*shape, *self.shape]`."""
        flat = rows.flatten()
        if flat.stride() != (1,) or flat.storage_offset():
            flat = flat.clone(memory_format=torch.contiguous_format)
        return flat.view(self.torch_dtype).view(*shape, *self.shape)

    def refuses(self, dtype: np.dtype) -> bool:
        """Whether every value of `dtype` is refused: an integer field takes no floats, not even whole ones."""
        _require_numbers(self.name, dtype)
        return dtype.kind == "f" and self.dtype.kind in "iu"

    def cast(self, array: np.ndarray, row_name: str) -> np.ndarray:
        """`array`, `[rows, ...]`, in this field's dtype. Floats may be rounded; any other loss raises `DoesNotFit`."""
        _require_numbers(self.name, array.dtype)
        if (array.dtype.kind == "f") == (self.dtype.kind == "f") and np.can_cast(array.dtype, self.dtype):
            return array.astype(self.dtype, copy=False)
        converted, lost = cast(array, self.dtype)
        if lost.any() or self.refuses(array.dtype):
            row = lost.reshape(len(array), -1).any(1).argmax()
            raise DoesNotFit(self._misfit(array.dtype, f"{row_name} {row}"))
        return converted

    def require_shape(self, shape: tuple[int, ...], rows: int) -> None:
        """Refuse a `shape` other than `[rows, *self.shape]`."""
        if shape != (rows, *self.shape):
            raise ValueError(
                f"{self.name} has shape {list(shape)}; expected {[rows, *self.shape]}, "
                f"one row for each environment from 0 to {rows - 1}"
            )

    def _misfit(self, given: np.dtype, row: str) -> str:
        return f"{self.name} of {row} is {given} and does not fit {self.dtype}, which the buffer holds"


class Layout:
    """The fields of a nest like `example`, `[N, ...]`, packed into a row's bytes from `offset` to `stop`."""

    def __init__(self, name: str, example: Nest, offset: int = 0, frames: int = 1) -> None:
        self.name = name
        self.fields: list[Field] = []
        for path, leaf in nest.named_leaves(example, name):
            array = no_rows(path, leaf)
            self.fields.append(Field(path, array.shape[1:], array.dtype, offset, frames))
            offset += self.fields[-1].nbytes
        self.stop = offset
        self.dtypes = {field.name: field.dtype for field in self.fields}
        self.template = template = _with_leaves(example, self.fields)
        is_flat_dict = isinstance(template, dict) and all(type(part) is Field for part in template.values())
        self._keys = list(template) if is_flat_dict else None

    def example(self, dtypes: Dtypes | None = None) -> Nest:
        """A nest of arrays with zero rows, from which this layout can be rebuilt. `dtypes` overrides some fields'."""
        chosen = {**self.dtypes, **(dtypes or {})}
        return self.build([np.empty((0, *field.shape), chosen[field.name]) for field in self.fields])

    def flatten(self, value: Nest) -> list[Nest]:
        """The leaves of `value` in the order of `fields`. Raises `ValueError` if its structure differs."""
        if type(value) is np.ndarray and type(self.template) is Field:
            return [value]
        if isinstance(value, dict) and [*value] == self._keys and _ARRAYS.issuperset(map(type, value.values())):
            return [*value.values()]
        return _flatten(self.template, value, self.name)

    def paired(self, extras: Mapping[str, Nest]) -> list[tuple[Field, Nest]]:
        """Each leaf of `extras`, which may be a subset of the stored extras, paired with its field."""
        stored = [name for name in self.template if name != "action"]
        pairs: list[tuple[Field, Nest]] = []
        for name, value in extras.items():
            if name not in stored:
                raise ValueError(f"{name!r} is not stored with the steps, whose extras are {stored}: add it with them")
            pairs += zip(nest.leaves(self.template[name]), _flatten(self.template[name], value, name), strict=True)
        return pairs

    def build(self, leaves: Sequence[object]) -> Nest:
        """The inverse of `flatten`."""
        if self._keys is not None:
            return dict(zip(self._keys, leaves, strict=False))
        return leaves[0] if type(self.template) is Field else _with_leaves(self.template, leaves)

    def dtypes_for(self, value: Nest) -> dict[str, np.dtype]:
        """For each field that `value` does not fit, a wider dtype that holds the old values and the new."""
        wider = {}
        for field, leaf in zip(self.fields, self.flatten(value), strict=True):
            array = as_array(field.name, leaf)
            try:
                field.cast(array, "environment")
            except DoesNotFit:
                wider[field.name] = np.result_type(field.dtype, array.dtype)
        return wider

    def dtypes_on(self, device: torch.device) -> dict[str, np.dtype]:
        """float32 for each float64 field, if `device` has no float64."""
        if widest_float(device) == torch.float64:
            return {}
        return {field.name: np.dtype(np.float32) for field in self.fields if field.dtype == np.float64}


class Schema:
    """The layout of a store's row: the newest frame of `next_obs`, then the columns (the action and the extras)."""

    def __init__(self, obs: Nest, columns: Mapping[str, Nest], frames: int) -> None:
        self.obs = Layout("obs", obs, frames=frames)
        self.columns = Layout("", columns, offset=self.obs.stop)
        self.action: list[Field] = nest.leaves(self.columns.template["action"])
        self.frames = frames
        self.fields = self.obs.fields + self.columns.fields
        self.width = self.columns.stop
        self.read_width = self.width + (2 * frames - 1) * self.obs.stop  # Bytes of a drawn step, with both stacks.

    def retyped(self, obs: Dtypes, columns: Dtypes) -> "Schema":
        """The same fields, some with other dtypes."""
        return Schema(self.obs.example(obs), self.columns.example(columns), self.frames)

    def typed_like(self, other: "Schema") -> "Schema":
        """The same fields, with the dtypes that `other` has for the observation and the action."""
        return self.retyped(other.obs.dtypes, {field.name: field.dtype for field in other.action})

    def on(self, device: torch.device) -> "Schema":
        """The same fields, in dtypes that `device` has."""
        return self.retyped(self.obs.dtypes_on(device), self.columns.dtypes_on(device))

    def has_dtypes_of(self, other: "Schema") -> bool:
        """Whether rows of `other`, which has the same fields, need no conversion."""
        return [field.dtype for field in self.fields] == [field.dtype for field in other.fields]

    def check_like(self, environment: "Schema", name: str) -> None:
        """Refuse observations or actions that differ from the environment's in shape, or in being float or integer."""
        mine = self._descriptions()
        theirs = environment._descriptions()
        for path in mine | theirs:
            if mine.get(path) != theirs.get(path):
                raise SettingError(
                    f"{path} is {mine.get(path, 'missing')} in {name}, but {theirs.get(path, 'missing')} in the "
                    "environment: their spaces must match"
                )

    def _descriptions(self) -> dict[str, str]:
        fields = self.obs.fields + self.action
        return {each.name: f"{'float' if each.dtype.kind == 'f' else 'integer'} {list(each.shape)}" for each in fields}


def converted(rows: np.ndarray, old: list[Field], new: list[Field]) -> np.ndarray:
    """Convert `rows`, uint8 `[N, width]`, from the dtypes of the fields `old` to those of the fields `new`."""
    if [field.dtype for field in old] == [field.dtype for field in new]:
        return rows
    parts = []
    for before, after in zip(old, new, strict=True):
        values = rows[:, before.part].copy().view(before.dtype)
        parts.append(after.cast(values, "stored row").view(np.uint8))
    return np.concatenate(parts, 1)


def as_array(name: str, value: object) -> np.ndarray:
    """`value` as a NumPy array. `name` is for the error message."""
    try:
        return nest.to_numpy(value)
    except ValueError as error:
        raise ValueError(f"{name} must have one shape in every environment: {error}") from None


def bad_shift(frames: int) -> str:
    """The error message for a frame stack that does not continue the one before. `{}` stands for the environment."""
    return f"next_obs of {{}} is not obs shifted by one frame along the first axis, as frame_stack={frames} requires"


def no_rows(name: str, value: object) -> np.ndarray:
    """An array with the dtype and the trailing axes of `value`. A tensor is cut to zero rows, to avoid a GPU sync."""
    return as_array(name, value[:0] if isinstance(value, Tensor) and value.ndim else value)


def as_bytes(tensor: Tensor, rows: int) -> Tensor:
    """uint8 `[rows, bytes]`: `tensor`, cut into `rows` equal parts. A view, if `tensor` is contiguous."""
    flat = tensor.flatten()
    packed = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return packed.view(torch.uint8).view(rows, tensor.nbytes // max(rows, 1))


def last_writers(slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Plan a write to `slots`, `[N]`, in which -1 is skipped and the last of equal slots wins.

    Dropping rows would force a GPU sync, so on an accelerator -1 becomes slot 0, and the caller writes its old bytes
    back unless a row wins it. All writes to one slot then carry the same bytes, so their order does not matter.

    Returns:
        The slots to write, the winning row for each, and whether each has one.
    """
    ordered, order = slots.sort(stable=True)
    at = slots[slots >= 0] if slots.is_cpu else slots.clamp(min=0)
    last = torch.searchsorted(ordered, at, right=True) - 1
    return at, order[last], ordered[last] == at


def _require_numbers(name: str, dtype: np.dtype) -> None:
    if dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers; got dtype {dtype}")


def _with_leaves(like: Nest, leaves: Sequence[object]) -> Nest:
    ordered = iter(leaves)
    return nest.apply(lambda _: next(ordered), like)


def _flatten(template: Nest, value: Nest, path: str) -> list[Nest]:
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
