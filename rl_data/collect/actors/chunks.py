"""What an actor sends, and how the chunks of several actors become vector steps again.

An observation travels once, as in the store: a step's `obs` is the previous `next_obs`, except at the `starts`. Of a
stack of frames, only the newest travels.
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
from rl_data.storage.error_flags import bad_shift

_AS_THEY_ARE = ("action", "reward", "terminated", "truncated", "extras", "game_over", "paid")


class Chunk(NamedTuple):
    """`T` consecutive steps of `E` environments."""

    active: np.ndarray  # bool `[T, E]`: False at a reset step
    cut: np.ndarray  # bool `[E]`: the episodes before the first step were cut
    start_at: np.ndarray  # int `[K, 2]`: each step and environment whose `obs` does not follow from the step before
    starts: Nest  # `[K, ...]`: those observations
    frames: Nest  # `[T, E, ...]`: `next_obs`, or the newest frame of its stack
    fields: dict[str, Nest]  # `[T, E, ...]`: the rest
    success: np.ndarray | None  # bool `[T, E]`


def pack(steps: Sequence[Experience], frame_stack: int) -> Chunk:
    """One source's consecutive `steps`, whose fields are arrays. Only the first may be `restarted`."""
    rows = len(steps[0].reward)
    active = np.stack([np.ones(rows, bool) if step.lanes is None else step.lanes >= 0 for step in steps])
    obs = _stacked([step.obs for step in steps])
    next_obs = _stacked([step.next_obs for step in steps])
    starting = np.ones_like(active)
    starting[1:] = ~active[:-1]
    for seen, reached in zip(nest.leaves(obs), nest.leaves(next_obs), strict=True):
        starting[1:] |= _differ(seen[1:], reached[:-1])
        if frame_stack > 1 and (unshifted := active & _differ(seen[:, :, 1:], reached[:, :, :-1])).any():
            raise SettingError(bad_shift(frame_stack).format(row=unshifted.any(0).argmax()))
    return Chunk(
        active=active,
        cut=np.full(rows, steps[0].restarted),
        start_at=np.argwhere(starting),
        starts=nest.apply(lambda leaf: leaf[starting], obs),
        frames=nest.apply(lambda leaf: leaf[:, :, -1:].copy(), next_obs) if frame_stack > 1 else next_obs,
        fields=_stacked([{name: step._asdict()[name] for name in _AS_THEY_ARE} for step in steps]),
        success=_flags([step.success for step in steps], (rows,), axis=None),
    )


def unpack(chunks: Sequence[Sequence[Chunk]], frame_stack: int) -> Iterator[Experience]:
    """The vector steps of all actors side by side. `chunks` has each actor's, in their order, and at least one.

    If some actor has several, so many experiences count as one vector step, and each says `more` but the last.
    """
    depth = max(map(len, chunks))
    layers = (_side_by_side([own[n] if n < len(own) else None for own in chunks]) for n in range(depth))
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


def _side_by_side(chunks: Sequence[Chunk | None]) -> Chunk:
    """One chunk of all their environments, in memory of its own. Those of None take no step."""
    like = next(chunk for chunk in chunks if chunk is not None)
    absent = _absent(like) if any(chunk is None for chunk in chunks) else like
    parts = [absent if chunk is None else chunk for chunk in chunks]
    rows = len(like.cut)
    return Chunk(
        active=_joined([part.active for part in parts], 1),
        cut=_joined([part.cut for part in parts], 0),
        start_at=_joined([part.start_at + np.array([0, number * rows]) for number, part in enumerate(parts)], 0),
        starts=_joined([part.starts for part in parts], 0),
        frames=_joined([part.frames for part in parts], 1),
        fields=_joined([part.fields for part in parts], 1),
        success=_flags([part.success for part in parts], like.active.shape, axis=1),
    )


def _absent(like: Chunk) -> Chunk:
    active, cut, frames, fields = nest.apply(np.zeros_like, (like.active, like.cut, like.frames, like.fields))
    return Chunk(active, cut, like.start_at[:0], nest.apply(lambda leaf: leaf[:0], like.starts), frames, fields, None)


def _flags(parts: Sequence[Nest], shape: tuple[int, ...], axis: int | None) -> np.ndarray | None:
    """`parts` stacked, or joined along `axis`. One that is None counts as unset, and if all are, so is the result."""
    if all(part is None for part in parts):
        return None
    filled = [np.zeros(shape, bool) if part is None else part for part in parts]
    return np.stack(filled) if axis is None else np.concatenate(filled, axis)


def _stacked(parts: Sequence[Nest]) -> Nest:
    return nest.apply(lambda *leaves: np.stack(leaves), *parts)


def _joined(parts: Sequence[Nest], axis: int) -> Nest:
    return nest.apply(lambda *leaves: np.concatenate(leaves, axis), *parts)


def _with_rows(rows: np.ndarray, chosen: np.ndarray, leaf: np.ndarray, source: np.ndarray) -> np.ndarray:
    leaf = leaf.copy()  # It is also the `next_obs` of the step before.
    leaf[rows] = source[chosen]
    return leaf


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`[T, E]`, from two `[T, E, ...]`. By bytes, as in the store: NaN equals itself, and 0 is not -0."""
    if not first.size:
        return np.zeros(first.shape[:2], bool)
    left, right = (np.ascontiguousarray(each).reshape(*each.shape[:2], -1).view(np.uint8) for each in (first, second))
    return np.asarray((left != right).any(2))
