"""Joins the rows of demonstrations and of live steps into one batch, and parts one batch into several."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import Sequences, Steps, Transitions
from rl_data.buffers.part import Part
from rl_data.nest import Nest
from rl_data.settings import SettingError
from rl_data.storage.layout import Field, Schema

Rows = TypeVar("Rows", bound=Steps | Transitions | Sequences)
_ONE_FOR_EACH_COLUMN = ("state", "weight", "index")
_FILLED_WITH_ONES = ("weight", "action_mask")


def check_extras(demos: Schema, live: Schema) -> None:
    """Refuse an extra that both have, in shapes that cannot lie in one batch."""
    for name in demos.columns.template.keys() & live.columns.template.keys():
        shapes = [nest.apply(lambda f: str(list(f.shape)), each.columns.template[name]) for each in (demos, live)]
        if shapes[0] != shapes[1]:
            raise SettingError(f"{name} has shape {shapes[0]} in the demonstrations, but {shapes[1]} in live steps")


def fill_in(extras: dict[str, Nest], shape: tuple[int, ...], live: Part, demos: Part) -> None:
    """Give the `extras` of one part's steps, each `[*shape, ...]`, those that only the other part has.

    They are zeros, and ones for `weight` and `action_mask`. An extra that both have gets a dtype that holds both.
    """

    def filler(value: bool, field: Field) -> Tensor:
        return torch.full((*shape, *field.shape), value, dtype=field.torch_dtype, device=live.store.device)

    def widened(leaf: Tensor, field: Field) -> Tensor:
        return leaf.to(torch.promote_types(leaf.dtype, field.torch_dtype))

    for part in (live, demos):
        for name, fields in part.store.schema.columns.template.items():
            if name in extras:
                extras[name] = nest.apply(widened, extras[name], fields)
            elif name != "action":
                extras[name] = nest.apply(partial(filler, name in _FILLED_WITH_ONES), fields)


def joined(parts: Sequence[Rows], order: Tensor) -> Rows:
    """One batch whose row `i` is row `order[i]` of `parts`, side by side."""
    return _by_row(lambda axis, *leaves: torch.cat(leaves, axis).index_select(axis, order), *parts)


def stacked(batch: Rows, batches: int) -> Rows:
    """A batch of `batches * B` rows as `batches` batches of `B`, along a new first axis of every field."""
    return _by_row(lambda axis, leaf: leaf.unflatten(axis, (batches, -1)).movedim(axis, 0).contiguous(), batch)


def _by_row(function: Callable[..., Tensor], first: Rows, *others: Rows) -> Rows:
    """A batch like `first`, holding `function` of the axis that counts the batch's rows, and the matching leaves."""
    fields: dict[str, Nest] = {}
    for name, value in vars(first).items():
        matching = [vars(other)[name] for other in others]
        if isinstance(value, Steps):
            fields[name] = _by_row(function, value, *matching)
        elif not isinstance(value, bool):
            axis = 0 if isinstance(first, Transitions) or name in _ONE_FOR_EACH_COLUMN else 1
            fields[name] = nest.apply(partial(function, axis), value, *matching)
    return type(first)(**vars(first) | fields)
