"""Assembles batches from steps and their targets, and merges rows of demonstrations with rows of live steps."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import TypeVar

import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import Samples, Sequences, Steps, StreamTargets, Transitions, map_rows
from rl_data.boundary import ends
from rl_data.buffers.extras import with_targets
from rl_data.buffers.partition import Partition
from rl_data.nest import Nest
from rl_data.returns.critic import MAIN
from rl_data.returns.estimators import TIME
from rl_data.returns.protocol import Targets
from rl_data.returns.scan import window_ends
from rl_data.returns.streams import STREAMS
from rl_data.storage.layout import Field

WithTargets = TypeVar("WithTargets", bound=Transitions | Samples | Sequences)
Replayed = TypeVar("Replayed", bound=Steps | Transitions | Sequences)
_FILLED_WITH_ONES = ("weight", "action_mask")


def row_numbers(like: Tensor) -> Tensor:
    """`[T, 1]`: the numbers 0 to T - 1, for `like` `[T, ...]`."""
    return torch.arange(len(like), device=like.device)[:, None]


def with_time(steps: Steps, time: Tensor) -> Steps:
    """`steps` with what `ReturnToGo` reads. `time`, `[T, B]`, counts from the start of each step's episode."""
    known = {"time": time * steps.valid, "ends": ends(steps.terminated, steps.truncated)}
    return replace(steps, around=(steps.around or {}) | known)


def first_rows(steps: Steps, rows: int) -> Steps:
    """`steps`, shortened to `[rows, B]`."""
    shortened: Steps = nest.apply(lambda leaf: leaf[:rows] if isinstance(leaf, Tensor) else leaf, steps)
    return replace(shortened, state=steps.state)


def rows_with_obs(valid: Tensor) -> Tensor:
    """bool `[T, B]`: the rows of sequences that hold an observation: the `valid` steps, and the row after the last."""
    rows = valid.clone()
    rows[1:] |= valid[:-1]
    return rows


def masked(fields: Nest, valid: Tensor) -> Nest:
    """`fields`, shortened to the rows of `valid`, `[T, B]`, and set to 0 wherever that is False."""

    def mask(leaf: Tensor) -> Tensor:
        return leaf[: len(valid)].masked_fill(~valid.view(*valid.shape, *[1] * (leaf.ndim - 2)), 0)

    return nest.apply(mask, fields)


def bootstrap_obs(next_obs: Nest, span: Tensor) -> Nest:
    """`[T, B, ...]`: for each row, the `next_obs` of the last step in its `span`, `[T, B]`."""
    return nest.apply(itemgetter((window_ends(span), torch.arange(span.shape[1], device=span.device))), next_obs)


def sequences(steps: Steps, targets: Targets, mask: Tensor, weight: Tensor, index: Tensor) -> Sequences:
    """The batch for `steps`, `[T, B]`. The row after the last step must hold that step's `next_obs`, as its `obs`."""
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
        valid=rows_with_obs(steps.valid),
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


def with_target_fields(batch: WithTargets, next_obs: Nest = None) -> WithTargets:
    """Move `time` and `streams` from `batch.extras`, where an estimator's other targets arrive, to their own fields.

    Args:
        next_obs: for sequences across episodes, that of each step, `[T, B, ...]`.
    """
    if TIME in batch.extras:
        batch.time = batch.extras.pop(TIME)
    if STREAMS in batch.extras:
        streams = batch.extras.pop(STREAMS)
        batch.streams = {name: _stream_targets(batch, dict(targets), next_obs) for name, targets in streams.items()}
        if (main := batch.streams.get(MAIN)) is not None:
            batch.next_obs = main.next_obs
            if not isinstance(batch, Transitions):
                batch.value = main.value
    return batch


def _stream_targets(batch: Transitions | Samples | Sequences, targets: Targets, successors: Nest) -> StreamTargets:
    returns = targets.pop("returns")
    discount = targets.pop("discount") if "discount" in targets else torch.zeros_like(returns)
    span = targets.pop("span")
    next_obs = targets.pop("next_obs", None if isinstance(batch, Sequences) else batch.next_obs)
    next_index = None
    if next_obs is None and successors is None:
        next_index = row_numbers(span) + span
    elif next_obs is None:
        next_obs = bootstrap_obs(successors, span)
    advantage = targets.pop("advantage", None)
    return StreamTargets(returns, discount, advantage, next_obs, next_index, targets.pop("value"), targets)


def add_missing_extras(extras: dict[str, Nest], shape: tuple[int, ...], live: Partition, demos: Partition) -> None:
    """Add to one partition's `extras`, each `[*shape, ...]`, those that only the other partition stores.

    They are filled with zeros, or with ones for `weight` and `action_mask`. An extra that both partitions store is
    promoted to a dtype that fits both.
    """

    def filler(value: bool, field: Field) -> Tensor:
        return torch.full((*shape, *field.shape), value, dtype=field.torch_dtype, device=live.store.device)

    def promoted(leaf: Tensor, field: Field) -> Tensor:
        return leaf.to(torch.promote_types(leaf.dtype, field.torch_dtype))

    for partition in (live, demos):
        for name, fields in partition.store.schema.columns.template.items():
            if name in extras:
                extras[name] = nest.apply(promoted, extras[name], fields)
            elif name != "action":
                extras[name] = nest.apply(partial(filler, name in _FILLED_WITH_ONES), fields)


def merged_rows(batches: Sequence[Replayed], order: Tensor) -> Replayed:
    """One batch whose row `i` is row `order[i]` of the concatenated `batches`."""
    return map_rows(lambda axis, *leaves: torch.cat(leaves, axis).index_select(axis, order), *batches)


def stacked(batch: Replayed, repeat: int) -> Replayed:
    """Split a batch of `repeat * B` rows into `repeat` batches of `B`, along a new first axis of every field."""
    return map_rows(lambda axis, leaf: leaf.unflatten(axis, (repeat, -1)).movedim(axis, 0).contiguous(), batch)
