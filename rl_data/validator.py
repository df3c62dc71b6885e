"""The rules for incoming data. Live steps, datasets, `add`, `write` and reward streams all pass a `Validator`.

| Value                        | NaN             | Infinity          | Also refused                      |
|------------------------------|-----------------|-------------------|-----------------------------------|
| observation                  | refused         | stored, and warns | a discrete one outside its space  |
| terminal observation         | 0, and warns    | 0, and warns      |                                   |
| action                       | refused         | refused           | outside its space or its mask     |
| `log_prob`, `value`          | refused         | refused           |                                   |
| reward, or a stream's reward | refused         | refused           | one too large for float32         |
| `weight`                     | refused         | refused           | a negative one                    |
| a step's discount            | refused         | refused           | one outside 0 to 1                |
| `action_mask`                |                 |                   | an empty part, before the end     |

Shapes and dtypes are checked before this, by `conversion` and by the store's `Field`s.
"""

import math
import sys
import warnings
from collections.abc import Mapping
from functools import partial, reduce
from operator import getitem
from typing import NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs, nest
from rl_data.conversion import MAX_FLOAT32, NO_LIMITS, DataError, Limits, Range, first_entry, is_finite_float32
from rl_data.nest import Nest, Rows
from rl_data.transfer import PendingRead

MASK = "action_mask"
FINITE_EXTRAS = ("log_prob", "value")


class Rule(NamedTuple):
    """How to answer a bad value.

    Attributes:
        message: its `{}` stands for the description of the bad entry.
        warns: warn once, and do not raise.
        nan: whether NaN is bad.
        limit: a larger magnitude is bad. The default makes infinity bad.
    """

    message: str
    warns: bool = False
    nan: bool = True
    limit: float = sys.float_info.max


Rules = tuple[Rule, ...]
OBSERVATION: Rules = (
    Rule("Most networks turn infinity into NaN, and {}.", warns=True, nan=False),
    Rule("{}; expected a number", limit=math.inf),
)
TERMINAL_OBSERVATION: Rules = (Rule("At a terminal step, {}. It is stored as 0.", warns=True),)
ACTION: Rules = (Rule("{}; expected a finite number"),)
POLICY_ACTION: Rules = (Rule("{}; expected a finite number. Have the weights diverged?"),)
RETURNS: Rules = (
    Rule("{}: look for NaN in the agent's value or log_prob. Have the weights diverged?", limit=math.inf),
)
REWARD: Rules = (Rule("{}; expected a finite number that float32 can hold", limit=MAX_FLOAT32),)


class Validator:
    """Applies the rules to arrays or tensors `[N, ...]`. A broken rule raises `DataError`.

    Values on the CPU raise at once. Reading a value on an accelerator would force a GPU sync, so there a check only
    updates an error flag in place, which a CUDA graph can capture. `pending_reads` returns the flags. They are
    never cleared, so a run that has stored bad data also refuses to save it.

    Each check takes `rows`, bool `[N]`, to look only at some rows.

    Args:
        row: what error messages call a row.
        limits: those of the run that the data is for.
    """

    def __init__(self, row: str = "environment", limits: Limits = NO_LIMITS) -> None:
        self.row = row
        self.limits = limits
        self.flags: dict[tuple[str, Rules | None, int], Tensor] = {}
        self._warned: set[str] = set()

    def step(self, step: Nest, extras: Mapping[str, Nest], rows: Rows = None) -> Nest:
        """Check `(obs, action, reward, next_obs, terminated, truncated)`. Returns the `next_obs` to store."""
        obs, action, reward, next_obs, terminated, truncated = step
        self.observation("obs", obs, rows=rows)
        self.action_mask(obs, rows)
        for name, leaf in nest.named_leaves(action, "action"):
            self.check(name, leaf, ACTION, rows)
        if self.limits.action is not None:
            self._in_range("action", action, self.limits.action, rows)
            if self.limits.choices is not None:
                forbidden = _forbidden(obs[MASK], action, self.limits.action, self.limits.choices)
                self.refuse(forbidden, f"the action of {{}} is one that its {MASK} forbids", rows)
        self.check("reward", reward, REWARD, rows)
        self.finite_extras(extras, rows)
        next_obs = with_legal_action(self.observation("next_obs", next_obs, terminated, rows), truncated)
        if has_mask(next_obs):
            self.action_mask(next_obs, _both(~(terminated | truncated), rows))
        return next_obs

    def observation(self, name: str, obs: Nest, terminated: Rows = None, rows: Rows = None) -> Nest:
        """Check `obs`. Returns it with NaN and infinity set to 0 in the `terminated` rows, and does not change it."""
        for keys, allowed in self.limits.obs:
            self._in_range(name, reduce(getitem, keys, obs), allowed, rows, terminated)
        if all(type(leaf) is np.ndarray and is_finite_float32(leaf) for leaf in nest.leaves(obs)):
            return obs
        checked = iter([self._observation(*named, terminated, rows) for named in nest.named_leaves(obs, name)])
        return nest.apply(lambda _: next(checked), obs)

    def action_mask(self, holder: Nest, rows: Rows = None) -> None:
        """Refuse an `action_mask` that leaves some part of the action no choice, if `holder` is a dict that has one."""
        if has_mask(holder):
            self.refuse(_allows_nothing(holder[MASK], self.limits.choices), f"{MASK} of {{}} allows no action", rows)

    def finite_extras(self, extras: Mapping[str, Nest], rows: Rows = None) -> None:
        """Check the extras that returns are computed from: `log_prob`, `value` and the rewards of streams."""
        for key in (*FINITE_EXTRAS, *self.limits.rewards):
            for name, leaf in nest.named_leaves(extras[key], key) if key in extras else ():
                self.check(name, leaf, REWARD, rows)

    def extras(self, extras: Mapping[str, Rows], rows: Rows = None) -> None:
        """Check the extras that change a batch: `weight` and `action_mask`."""
        if (weight := extras.get("weight")) is not None:
            self.refuse(~((weight >= 0) & (weight < math.inf)), "weight of {} must be finite and not negative", rows)
        if MASK in extras:
            self.refuse(_allows_nothing(extras[MASK]), f"{MASK} of {{}} allows no action", rows)

    def discount(self, name: str, values: Rows, rows: Rows = None) -> None:
        """Check the extra `name`, which an estimator takes as each step's discount."""
        message = f"the discount {name!r} of {{}} is outside 0 to 1, or is absent and its Info has no default"
        self.refuse(~((values >= 0) & (values <= 1)), message, rows)

    def in_space(self, name: str, values: Rows, outside: Rows, space: object) -> None:
        """Refuse `values` if any entry of `outside`, bool of the same shape, says that it is not in `space`."""
        if on_accelerator(outside):
            self.refuse(outside, f"{name} of {{}} is not one in {space}")
        elif outside.any():
            entry = first_entry(name, nest.to_numpy(values), nest.to_numpy(outside), self.row)
            raise DataError(f"{entry}; expected one in {space}")

    def cast(self, value: Tensor, dtype: torch.dtype, message: str) -> Tensor:
        """`value` in `dtype`. Floats may be rounded. Any other change of a value is refused with `message`."""
        converted = value.detach().to(dtype)
        if not (dtype.is_floating_point and value.is_floating_point()):
            if dtype != value.dtype:
                self.refuse((converted.to(value.dtype) != value) | ((converted < 0) != (value < 0)), message)
        elif value.itemsize > dtype.itemsize:
            self.refuse(converted.isinf() & value.isfinite(), message)
        return converted

    def check(self, name: str, values: Rows, rules: Rules, rows: Rows = None) -> None:
        """Apply `rules`, such as `REWARD`, to `values`."""
        if (summary := _summary(values)) is not None:
            self._apply(name, summary, rules, rows)

    def refuse(self, bad: Rows, message: str, rows: Rows = None) -> None:
        """Raise `message` if any of `bad`, bool `[N, ...]`, is set. Its `{}` becomes, say, "environment 2"."""
        bad = _both(bad if bad.ndim == 1 else bad.reshape(len(bad), -1).any(1), rows)
        if on_accelerator(bad):
            self._flag(message, None, bad).logical_or_(bad)
        elif bad.any():
            self._report(message, f"{self.row} {nest.to_numpy(bad).argmax()}", warns=False)

    def pending_reads(self) -> list[PendingRead]:
        """The error flags on an accelerator. Reading them raises or warns as the checks would have on the CPU."""
        return [PendingRead(flag, partial(self._read, text, rules)) for (text, rules, _), flag in self.flags.items()]

    def _in_range(self, name: str, values: Rows, allowed: Range, rows: Rows, terminated: Rows = None) -> None:
        outside = (values < _like(values, allowed.low)) | (values > _like(values, allowed.high))
        if type(outside) is np.ndarray and 1 not in outside.tobytes():  # Much quicker than `any`.
            return
        rows = rows if terminated is None else _both(~terminated, rows)
        if rows is not None:
            outside = outside & _like(outside, rows).reshape(-1, *[1] * (outside.ndim - 1))
        self.in_space(name, values, outside, allowed.space)

    def _observation(self, name: str, leaf: Rows, terminated: Rows, rows: Rows) -> Rows:
        if (summary := _summary(leaf)) is None:
            return leaf
        if terminated is not None:
            terminated = _like(leaf, terminated)
            self._apply(name, summary, TERMINAL_OBSERVATION, _both(terminated, rows))
            rows = _both(~terminated, rows)
            # The discount is 0 there, but 0 times NaN would still make the loss NaN.
            zeroed = leaf.nan_to_num(0, 0, 0) if isinstance(leaf, Tensor) else np.where(np.isfinite(leaf), leaf, 0)
            leaf = nest.where(terminated, zeroed, leaf)
        self._apply(name, summary, OBSERVATION, rows)
        return leaf

    def _apply(self, name: str, summary: Rows, rules: Rules, rows: Rows) -> None:
        if rows is not None:
            rows = _like(summary, rows)
        if isinstance(summary, Tensor):
            flag = self._flag(name, rules, summary)
            torch.maximum(flag, summary if rows is None else summary.where(rows, 0), out=flag)  # NaN wins.
            return
        if rows is not None:
            summary = nest.where(rows, summary, np.zeros_like(summary))
        for rule in rules:
            bad = (np.abs(summary, dtype=np.float64) > rule.limit) | (np.isnan(summary) & rule.nan)
            if bad.any():
                self._report(rule.message, first_entry(name, summary, bad, self.row), rule.warns)

    def _flag(self, text: str, rules: Rules | None, like: Tensor) -> Tensor:
        """The error flag of one check, `[N]`. `rules` is that of `check`, or None for `refuse`."""
        key = text, rules, len(like)
        if key not in self.flags:
            with torch.inference_mode(False):  # An inference tensor cannot be updated outside inference mode.
                self.flags[key] = torch.zeros_like(like)
        return self.flags[key]

    def _read(self, text: str, rules: Rules | None, flag: np.ndarray) -> None:
        if rules is None:
            self.refuse(flag, text)
        else:
            self.check(text, flag, rules)

    def _report(self, message: str, subject: str, warns: bool) -> None:
        if not warns:
            raise DataError(message.replace("{}", subject, 1))
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message.replace("{}", subject, 1), stacklevel=1)


class ValidatedStep(tuple[Nest, Nest, Nest, Nest, Nest, Nest]):
    """A step's six arrays that have already passed a `Validator`, so that the store does not check them again."""

    __slots__ = ()


def has_mask(holder: Nest) -> bool:
    """Whether `holder` is a dict with an `action_mask`."""
    return type(holder) is dict and MASK in holder


def with_legal_action(next_obs: Nest, truncated: Rows) -> Nest:
    """`next_obs`, with all actions allowed in the `truncated` rows whose `action_mask` allows none.

    A truncated step bootstraps from a maximum or a mean over the legal actions, which needs at least one.
    """
    if not has_mask(next_obs):
        return next_obs
    mask = next_obs[MASK]
    ones = torch.ones_like(mask) if isinstance(mask, Tensor) else np.ones_like(mask)
    return {**next_obs, MASK: nest.where(_both(_allows_nothing(mask), truncated), ones, mask)}


def on_accelerator(value: object) -> TypeGuard[Tensor]:
    """Whether reading `value` would force a GPU sync."""
    return isinstance(value, Tensor) and not value.is_cpu


def _summary(values: Rows) -> Rows | None:
    """What the rules must look at, or None if nothing can be wrong.

    On the CPU, that is `values` as an array. On an accelerator, it is each row's largest magnitude, or NaN.
    """
    if type(values) is not np.ndarray:
        if on_accelerator(values):
            if not values.is_floating_point() or not values.numel():
                return None
            magnitude = values.detach().abs()
            return (magnitude if magnitude.ndim == 1 else magnitude.flatten(1).amax(1)).float()
        values = nest.to_numpy(values)
    return None if is_finite_float32(values) else values


def _allows_nothing(mask: Rows, choices: np.ndarray | None = None) -> Rows:
    """bool `[N]`: whether `mask` is empty, or any of its parts, which have `choices`, `[parts]`, entries each."""
    if choices is None or len(choices) == 1:
        return (mask.reshape(len(mask), -1) == 0).all(1)
    so_far = (mask.reshape(len(mask), -1) != 0).cumsum(1)[:, _like(mask, choices.cumsum() - 1)]
    return (so_far[:, 0] == 0) | (so_far[:, 1:] == so_far[:, :-1]).any(1)


def _forbidden(mask: Rows, action: Rows, allowed: Range, choices: np.ndarray) -> Rows:
    """bool `[N, entries of mask]`: where `action` takes a choice that `mask` forbids."""
    part = np.repeat(np.arange(len(choices)), choices)
    value = np.arange(len(part)) - (choices.cumsum() - choices - np.ravel(allowed.low))[part]
    taken = _like(mask, action).reshape(len(mask), -1)[:, _like(mask, part)] == _like(mask, value)
    return taken & (mask.reshape(len(mask), -1) == 0)


def _both(first: Rows, second: Rows) -> Rows:
    return first if second is None else first & _like(first, second)


def _like(model: Rows, rows: Rows) -> Rows:
    """`rows` as an array if `model` is one, and otherwise as a tensor on its device. A number stays one."""
    if type(rows) is int:
        return rows
    if not isinstance(model, Tensor):
        return nest.to_numpy(rows)
    return nest.to_device(rows, model.device) if isinstance(rows, Tensor) else graphs.from_host(rows.view, model.device)
