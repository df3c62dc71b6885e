"""Checks and converts the arguments of the pure functions, so that each function's body is only its formula."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from rl_data.settings import SettingError, count, positive, within

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_FLAGS = ("terminated", "truncated")
_SETTINGS: dict[str, Callable[[str, object], float]] = {
    "gamma": within,
    "lam": within,
    "n": count,
    "clip_rho": positive,
    "clip_c": positive,
    "clip_pg_rho": positive,
}


def checked_discounts(name: str, discounts: Tensor) -> Tensor:
    """Refuse `discounts` outside 0 to 1. On a GPU that would be a sync, so there they become NaN."""
    in_range = (discounts >= 0) & (discounts <= 1)
    if not discounts.is_cpu:
        return torch.where(in_range, discounts, torch.nan)
    if not in_range.all():
        raise SettingError(f"{name} must be from 0 to 1 at every step; got {discounts[~in_range][0]:g}")
    return discounts


def checked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Refuse bad settings and unequal shapes, and hand `function` contiguous `[T, B]` tensors of one float dtype."""
    parameters = inspect.signature(function).parameters.values()
    positional = [parameter.name for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY]
    ready_dtypes = [[_dtype_for(name, dtype) for name in positional] for dtype in (torch.float32, torch.float64)]
    run: Callable[..., Any] = function

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        has_numbers = kwargs.keys() <= _SETTINGS.keys() and not isinstance(kwargs.get("gamma"), Tensor)
        if has_numbers and _dtypes_if_ready(args) in ready_dtypes:
            return run(*args, **{name: _SETTINGS[name](name, value) for name, value in kwargs.items()})
        if len(args) > len(positional) or not kwargs.keys().isdisjoint(positional[: len(args)]):
            return run(*args, **kwargs)  # Raises Python's own TypeError.
        return _run_converted(run, dict(zip(positional, args, strict=False), **kwargs))

    return call


def _dtype_for(name: str, float_dtype: torch.dtype) -> torch.dtype:
    return torch.bool if name in _FLAGS else float_dtype


def _dtypes_if_ready(args: tuple[object, ...]) -> list[torch.dtype]:
    """The dtypes of `args`, if all are contiguous `[T, B]` tensors of one shape, with no gradient. Otherwise empty."""
    if not args or type(args[0]) is not Tensor or args[0].ndim != 2:
        return []
    shape = args[0].shape
    dtypes = []
    for value in args:
        if type(value) is not Tensor or value.shape != shape or value.requires_grad or not value.is_contiguous():
            return []
        dtypes.append(value.dtype)
    return dtypes


def _run_converted(function: Callable[..., Any], given: dict[str, Any]) -> Tensor | tuple[Tensor, ...]:
    """Computes in float32 or float64, and gives results in the shape and float dtype of the input."""
    numbers = _SETTINGS.keys() & given.keys()
    if isinstance(given.get("gamma"), Tensor):
        numbers.remove("gamma")
        given["gamma"] = checked_discounts("gamma", given["gamma"])
    tensors = {name: value for name, value in given.items() if name not in numbers and value is not None}
    shape = _common_shape(tensors)
    float_dtypes = [value.dtype for name, value in tensors.items() if name not in (*_FLAGS, "gamma")]
    dtype = functools.reduce(torch.promote_types, float_dtypes)
    working = torch.float64 if dtype == torch.float64 else torch.float32
    for name, value in tensors.items():
        converted = value.detach().to(_dtype_for(name, working)).contiguous()
        given[name] = converted if len(shape) == 2 else converted[:, None]
    for name in numbers:
        given[name] = _SETTINGS[name](name, given[name])
    result = function(**given)
    if not dtype.is_floating_point:
        dtype = working
    if isinstance(result, Tensor):
        return result.reshape(shape).to(dtype)
    return tuple(part.reshape(shape).to(dtype) for part in result)


def _common_shape(tensors: dict[str, Tensor]) -> torch.Size:
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor; got {type(value).__name__}")
    if "reward" not in tensors:
        raise TypeError("reward is missing")
    shape = tensors["reward"].shape
    for name, value in tensors.items():
        if value.shape != shape:
            raise ValueError(f"{name} has shape {list(value.shape)}, but reward has {list(shape)}")
    if len(shape) not in (1, 2):
        raise ValueError(f"reward must have shape [T, B]; got {list(shape)}")
    return shape
