"""Packs an actor's steps into a chunk, and unpacks the chunks of several actors into vector steps.

Each observation is sent once: a step's `obs` is the previous step's `next_obs`, except at the `starts`. With frame
stacking, only the newest frame is sent.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from rl_data import nest
from rl_data.nest import Nest
from rl_data.protocols import Experience
from rl_data.settings import SettingError
from rl_data.storage.layout import bad_shift

_PLAIN_FIELDS = ("action", "reward", "terminated", "truncated", "extras", "game_over", "paid")


class Chunk(NamedTuple):
    """`T` consecutive steps of `E` environments."""

    active: np.ndarray  # bool `[T, E]`: False at a reset step
    cut: np.ndarray  # bool `[E]`: the episodes before the first step were cut
    start_at: np.ndarray  # int `[K, 2]`: the (step, environment) pairs whose `obs` is not the previous `next_obs`
    starts: Nest  # `[K, ...]`: those observations
    frames: Nest  # `[T, E, ...]`: `next_obs`, or the newest frame of its stack
    fields: dict[str, Nest]  # `[T, E, ...]`: the other fields of `Experience`
    success: np.ndarray | None  # bool `[T, E]`


def pack(steps: Sequence[Experience], frame_stack: int) -> Chunk:
    """Pack one actor's consecutive `steps`, whose fields are arrays. Only the first may be `restarted`."""
    rows = len(steps[0].reward)
    active = np.stack([np.ones(rows, bool) if step.lanes is None else step.lanes >= 0 for step in steps])
    obs = _stacked([step.obs for step in steps])
    next_obs = _stacked([step.next_obs for step in steps])
    starting = np.ones_like(active)
    starting[1:] = ~active[:-1]
    for before, after in zip(nest.leaves(obs), nest.leaves(next_obs), strict=True):
        starting[1:] |= _differ(before[1:], after[:-1])
        if frame_stack > 1 and (unshifted := active & _differ(before[:, :, 1:], after[:, :, :-1])).any():
            raise SettingError(bad_shift(frame_stack).format(f"environment {unshifted.any(0).argmax()}"))
    return Chunk(
        active=active,
        cut=np.full(rows, steps[0].restarted),
        start_at=np.argwhere(starting),
        starts=nest.apply(lambda leaf: leaf[starting], obs),
        frames=nest.apply(lambda leaf: leaf[:, :, -1:].copy(), next_obs) if frame_stack > 1 else next_obs,
        fields=_stacked([{name: step._asdict()[name] for name in _PLAIN_FIELDS} for step in steps]),
        success=_flags([step.success for step in steps], (rows,), axis=None),
    )


def unpack(chunks: Sequence[Sequence[Chunk]], frame_stack: int) -> Iterator[Experience]:
    """Vector steps over the lanes of all actors. `chunks[i]` has actor i's chunks in order, and may be empty.

    If an actor has up to n chunks, n experiences count as one vector step, and all but the last have `more` set.
    """
    depth = max(map(len, chunks))
    layers = (_merge_lanes([own[n] if n < len(own) else None for own in chunks]) for n in range(depth))
    for number, step in enumerate((step for layer in layers for step in _steps(layer, frame_stack)), 1):
        yield step._replace(more=True) if number % depth else step


def _steps(chunk: Chunk, frame_stack: int) -> Iterator[Experience]:
    length, rows = chunk.active.shape
    all_active = np.asarray(chunk.active.all(1))
    obs = nest.apply(lambda leaf: np.zeros((rows, *leaf.shape[1:]), leaf.dtype), chunk.starts)
    for t in range(length):
        if len(now := np.flatnonzero(chunk.start_at[:, 0] == t)):
            obs = nest.apply(partial(_with_rows, chunk.start_at[now, 1], now), obs, chunk.starts)
        next_obs, fields, success = nest.apply(itemgetter(t), (chunk.frames, chunk.fields, chunk.success))
        if frame_stack > 1:
            next_obs = nest.apply(lambda stack, frame: np.concatenate([stack[:, 1:], frame], 1), obs, next_obs)
        yield Experience(
            lanes=None if all_active[t] else np.where(chunk.active[t], np.arange(rows), -1),
            obs=obs,
            next_obs=next_obs,
            success=success,
            cut=chunk.cut if t == 0 and chunk.cut.any() else None,
            **fields,
        )
        obs = next_obs


def _merge_lanes(chunks: Sequence[Chunk | None]) -> Chunk:
    """Concatenate chunks along the environment axis, as a copy. A None stands for an actor's inactive lanes."""
    like = next(chunk for chunk in chunks if chunk is not None)
    absent = _inactive_chunk(like) if any(chunk is None for chunk in chunks) else like
    parts = [absent if chunk is None else chunk for chunk in chunks]
    rows = len(like.cut)
    return Chunk(
        active=_concatenated([part.active for part in parts], 1),
        cut=_concatenated([part.cut for part in parts], 0),
        start_at=_concatenated([part.start_at + np.array([0, number * rows]) for number, part in enumerate(parts)], 0),
        starts=_concatenated([part.starts for part in parts], 0),
        frames=_concatenated([part.frames for part in parts], 1),
        fields=_concatenated([part.fields for part in parts], 1),
        success=_flags([part.success for part in parts], like.active.shape, axis=1),
    )


def _inactive_chunk(like: Chunk) -> Chunk:
    active, cut, frames, fields = nest.apply(np.zeros_like, (like.active, like.cut, like.frames, like.fields))
    return Chunk(active, cut, like.start_at[:0], nest.apply(lambda leaf: leaf[:0], like.starts), frames, fields, None)


def _flags(parts: Sequence[Nest], shape: tuple[int, ...], axis: int | None) -> np.ndarray | None:
    """Stack `parts`, or concatenate them along `axis`. A None counts as all False; if all are None, gives None."""
    if all(part is None for part in parts):
        return None
    filled = [np.zeros(shape, bool) if part is None else part for part in parts]
    return np.stack(filled) if axis is None else np.concatenate(filled, axis)


def _stacked(parts: Sequence[Nest]) -> Nest:
    return nest.apply(lambda *leaves: np.stack(leaves), *parts)


def _concatenated(parts: Sequence[Nest], axis: int) -> Nest:
    return nest.apply(lambda *leaves: np.concatenate(leaves, axis), *parts)


def _with_rows(rows: np.ndarray, chosen: np.ndarray, leaf: np.ndarray, source: np.ndarray) -> np.ndarray:
    leaf = leaf.copy()  # It is also the `next_obs` of the step before.
    leaf[rows] = source[chosen]
    return leaf


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Where two `[T, E, ...]` differ, `[T, E]`. Bytes are compared, so NaN equals itself and 0 differs from -0."""
    if not first.size:
        return np.zeros(first.shape[:2], bool)
    left, right = (np.ascontiguousarray(each).reshape(*each.shape[:2], -1).view(np.uint8) for each in (first, second))
    return np.asarray((left != right).any(2))
