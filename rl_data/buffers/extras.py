"""What a step may carry beside its six arrays, and how that meets an estimator's targets in a batch."""

from collections.abc import Mapping

import numpy as np

from rl_data.nest import Nest
from rl_data.settings import SettingError
from rl_data.storage.layout import Field, as_array

_SCALARS = {name: Field(name, (), np.float32) for name in ("log_prob", "value", "weight")}


def checked_extras(given: Mapping[str, Nest], lanes: int, targets: np.ndarray | None) -> dict[str, Nest]:
    """The extras that are not None. Those that mean something to a buffer are checked, in the rows that it takes."""
    extras = {name: value for name, value in given.items() if value is not None}
    rows = lanes if targets is None else len(targets)
    active = True if targets is None else targets >= 0
    if "action" in extras:
        raise SettingError("an extra cannot be named 'action': it would replace the step's own. Rename it")
    for name in extras.keys() & _SCALARS.keys():
        extras[name] = _SCALARS[name].conform(extras[name], rows)
    if "weight" in extras and (bad := ~(np.isfinite(extras["weight"]) & (extras["weight"] >= 0)) & active).any():
        raise ValueError(f"weight of environment {bad.argmax()} must be finite and not negative")
    if "action_mask" in extras:
        legal = as_array("action_mask", extras["action_mask"])
        if legal.shape[:1] == (rows,) and (bad := ~legal.reshape(rows, -1).any(1) & active).any():
            raise ValueError(f"action_mask of environment {bad.argmax()} allows no action")
    return extras


def with_targets(extras: Mapping[str, Nest], targets: Mapping[str, Nest]) -> dict[str, Nest]:
    """A batch's `extras`: the stored ones, and the targets that have no field of their own. None replaces another."""
    for name in extras.keys() & targets.keys():
        raise SettingError(
            f"the steps have an extra named {name!r}, and so has the estimator a target: rename the extra"
        )
    return {**extras, **targets}
