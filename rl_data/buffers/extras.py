"""Validates a step's extras: what it carries in addition to its six arrays."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from rl_data.nest import Nest, Rows
from rl_data.settings import SettingError
from rl_data.storage.layout import Field, as_array, no_rows
from rl_data.validator import Validator, on_accelerator

_SCALARS = {name: Field(name, (), np.float32) for name in ("log_prob", "value", "weight")}
ALWAYS_CHECKED = frozenset(("action", "weight", "action_mask"))  # For other extras, the store's checks are enough.


def checked_extras(
    given: Mapping[str, Nest], lanes: int, row_lanes: np.ndarray | None, validator: Validator, action: Nest = None
) -> dict[str, Nest]:
    """The extras that are not None. Those with a special meaning are validated, except in rows that `row_lanes` skips.

    `log_prob` is `[N]`. If the step's `action` is a row of tokens, integers `[N, K]`, it may also be `[N, K]`.
    """
    extras = {name: value for name, value in given.items() if value is not None}
    rows = lanes if row_lanes is None else len(row_lanes)
    if "action" in extras:
        raise SettingError("an extra cannot be named 'action': it would replace the step's own. Rename it")
    for name in extras.keys() & _SCALARS.keys():
        value = extras[name]
        if name == "log_prob" and is_vector(name, value) and (tokens := _count_tokens(action)):
            extras[name] = _conformed(Field(name, (tokens,), np.float32), value, rows, validator)
        elif name != "value":
            extras[name] = _conformed(_SCALARS[name], value, rows, validator)
        elif isinstance(value, Mapping):  # One for each reward stream.
            extras[name] = {key: floats(f"value.{key}", part, rows, validator) for key, part in value.items()}
        else:
            extras[name] = floats(name, value, rows, validator)
    if (mask := extras.get("action_mask")) is not None:
        extras["action_mask"] = mask = mask if isinstance(mask, Tensor) else as_array("action_mask", mask)
        Field("action_mask", tuple(mask.shape[1:]), bool).require_shape(mask.shape, rows)
    validator.extras(extras, None if row_lanes is None else row_lanes >= 0)
    return extras


def check_discount(name: str, value: Nest, rows: int, row_lanes: np.ndarray | None, validator: Validator) -> None:
    """Refuse the extra `name` unless its `value`, `[rows]`, is from 0 to 1, except in rows that `row_lanes` skips."""
    if isinstance(value, Mapping) or is_vector(name, value):
        raise SettingError(f"the discount {name!r} must be one number at each step")
    discounts = _conformed(Field(name, (), np.float32), value, rows, validator)
    validator.discount(name, discounts, None if row_lanes is None else row_lanes >= 0)


def is_vector(name: str, value: Nest) -> bool:
    """Whether `value` is `[N, K]`, with several numbers for each environment."""
    shape = (value if isinstance(value, Tensor) else as_array(name, value)).shape
    return len(shape) == 2 and shape[1] > 1


def floats(name: str, value: Nest, rows: int, validator: Validator) -> Rows:
    """`value` as float32 `[rows]` or `[rows, K]`."""
    shape = no_rows(name, value).shape[1:] if is_vector(name, value) else ()
    field = _SCALARS[name] if name in _SCALARS and not shape else Field(name, shape, np.float32)
    return _conformed(field, value, rows, validator)


def _count_tokens(action: Nest) -> int:
    """K for integer actions `[N, K]`, and otherwise 0."""
    if action is None or not is_vector("action", action):
        return 0
    example = no_rows("action", action)
    return 0 if example.dtype.kind == "f" else int(example.shape[1])


def _conformed(field: Field, value: Nest, rows: int, validator: Validator) -> Rows:
    return field.as_tensor(value, rows, validator) if on_accelerator(value) else field.conform(value, rows)


def with_targets(extras: Mapping[str, Nest], targets: Mapping[str, Nest]) -> dict[str, Nest]:
    """A batch's `extras`: the stored ones, and the targets that have no field of their own. Names must not collide."""
    for name in extras.keys() & targets.keys():
        raise SettingError(
            f"the steps have an extra named {name!r}, and so has the estimator a target: rename the extra"
        )
    return {**extras, **targets}
