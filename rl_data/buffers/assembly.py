"""Puts batches together: from steps and their targets, and from the rows of demonstrations and of live steps."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import TypeVar

import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import Samples, Sequences, Steps, StreamTargets, Transitions
from rl_data.boundary import ends
from rl_data.buffers.extras import with_targets
from rl_data.buffers.partition import Partition
from rl_data.nest import Nest
from rl_data.returns.critic import MAIN
from rl_data.returns.estimators import TIME
from rl_data.returns.protocol import Targets
from rl_data.returns.scan import window_ends
from rl_data.returns.streams import STREAMS
from rl_data.settings import SettingError
from rl_data.storage.layout import Field, Schema

Served = TypeVar("Served", bound=Transitions | Samples | Sequences)
Rows = TypeVar("Rows", bound=Steps | Transitions | Sequences)
_ONE_FOR_EACH_COLUMN = ("state", "weight", "index")
_FILLED_WITH_ONES = ("weight", "action_mask")


def timed(steps: Steps, time: Tensor) -> Steps:
    """`steps` as they were read, with what `ReturnToGo` needs. `time`, `[T, B]`, is each one's age in its episode."""
    return replace(steps, around={"time": time * steps.valid, "ends": ends(steps.terminated, steps.truncated)})


def first_rows(steps: Steps, rows: int) -> Steps:
    """`steps`, cut to `[rows, B]`."""
    cut: Steps = nest.apply(lambda leaf: leaf[:rows] if isinstance(leaf, Tensor) else leaf, steps)
    return replace(cut, state=steps.state)


def with_last_obs(valid: Tensor) -> Tensor:
    """`[T, B]`: the rows of sequences that hold an observation. They are the `valid` steps, and the row after."""
    rows = valid.clone()
    rows[1:] |= valid[:-1]
    return rows


def cut_to(rows: Nest, valid: Tensor) -> Nest:
    """The first of `rows`, as many as `valid`, `[T, B]`, has. They are 0 where it is False."""

    def cut(leaf: Tensor) -> Tensor:
        return leaf[: len(valid)].masked_fill(~valid.view(*valid.shape, *[1] * (leaf.ndim - 2)), 0)

    return nest.apply(cut, rows)


def bootstrap_obs(next_obs: Nest, span: Tensor) -> Nest:
    """`[T, B, ...]`: the `next_obs` of the last step in each row's `span`, `[T, B]`."""
    return nest.apply(itemgetter((window_ends(span), torch.arange(span.shape[1], device=span.device))), next_obs)


def lifted(batch: Served, next_obs: Nest = None) -> Served:
    """`batch`, with its `time` and `streams` taken out of `extras`, where targets without a field arrive.

    Sequences across episodes give their steps' `next_obs`, `[T, B, ...]`.
    """
    if TIME in batch.extras:
        batch.time = batch.extras.pop(TIME)
    if STREAMS in batch.extras:
        batch.streams = {name: _stream(batch, dict(own), next_obs) for name, own in batch.extras.pop(STREAMS).items()}
        if (main := batch.streams.get(MAIN)) is not None:
            batch.next_obs = main.next_obs
            if not isinstance(batch, Transitions):
                batch.value = main.value
    return batch


def _stream(batch: Transitions | Samples | Sequences, own: Targets, successors: Nest) -> StreamTargets:
    returns = own.pop("returns")
    discount = own.pop("discount") if "discount" in own else torch.zeros_like(returns)
    span = own.pop("span")
    next_obs = own.pop("next_obs", None if isinstance(batch, Sequences) else batch.next_obs)
    next_index = None
    if next_obs is None and successors is None:
        next_index = row_numbers(span) + span
    elif next_obs is None:
        next_obs = bootstrap_obs(successors, span)
    return StreamTargets(returns, discount, own.pop("advantage", None), next_obs, next_index, own.pop("value"), own)


def row_numbers(like: Tensor) -> Tensor:
    """`[T, 1]`: 0 to T - 1, for `like` `[T, ...]`."""
    return torch.arange(len(like), device=like.device)[:, None]


def sequences(steps: Steps, targets: Targets, mask: Tensor, weight: Tensor, index: Tensor) -> Sequences:
    """The batch of `steps`, `[T, B]`, whose `obs` has the last observation in the row after the last step."""
    returns = targets.pop("returns")
    discount = targets.pop("discount") if "discount" in targets else torch.zeros_like(returns)
    advantage = targets.pop("advantage", None)
    span = targets.pop("span", steps.valid)
    return Sequences(
        obs=steps.obs,
        action=steps.action,
        reward=steps.reward,
        returns=returns,
        discount=discount,
        extras=with_targets(steps.extras, targets),
        valid=with_last_obs(steps.valid),
        mask=mask,
        first=steps.first,
        terminated=steps.terminated,
        truncated=steps.truncated,
        next_index=row_numbers(mask) + span,
        state=steps.state,
        weight=weight,
        index=index,
        log_prob=steps.log_prob,
        value=steps.value,
        advantage=advantage,
    )


def check_extras(demos: Schema, live: Schema) -> None:
    """Refuse an extra that both have, in shapes that cannot lie in one batch."""
    for name in demos.columns.template.keys() & live.columns.template.keys():
        shapes = [nest.apply(lambda f: str(list(f.shape)), each.columns.template[name]) for each in (demos, live)]
        if shapes[0] != shapes[1]:
            raise SettingError(f"{name} has shape {shapes[0]} in the demonstrations, but {shapes[1]} in live steps")


def fill_in(extras: dict[str, Nest], shape: tuple[int, ...], live: Partition, demos: Partition) -> None:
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
