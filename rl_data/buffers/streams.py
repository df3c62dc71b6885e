"""What `Streams` and `ReturnToGo` ask of a buffer, and how their targets become fields of a batch."""

from dataclasses import replace
from functools import lru_cache
from operator import itemgetter
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import VECTOR_REWARD, Samples, Sequences, Steps, StreamTargets, Transitions
from rl_data.boundary import ends, same_episode
from rl_data.nest import Nest, Rows
from rl_data.returns.critic import MAIN
from rl_data.returns.estimators import TIME, ReturnToGo
from rl_data.returns.protocol import Estimator, Targets, parts_of
from rl_data.returns.scan import window_ends
from rl_data.returns.streams import STREAMS, Info, streams_of
from rl_data.settings import SettingError
from rl_data.storage.index import Index
from rl_data.storage.store import Store

Served = TypeVar("Served", bound=Transitions | Samples | Sequences)


def to_the_end(estimator: Estimator) -> bool:
    """Whether it must see each step's time, and the rest of its episode."""
    return any(isinstance(part, ReturnToGo) for part in parts_of(estimator))


def crosses(estimator: Estimator) -> bool:
    """Whether a stream of it ignores episode ends."""
    return not all(stream.episodic for stream in streams_of(estimator))


def sequence_misfit(estimator: Estimator, unbroken: bool) -> str | None:
    """Why replayed sequences cannot serve it. They are `unbroken` if one episode's steps directly follow another's."""
    if crosses(estimator) and not unbroken:
        return "a stream with episodic=False needs sequences with cross_episodes, and without last_obs"
    return None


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


def cut_to(targets: Targets, valid: Tensor) -> Targets:
    """The first rows of `targets`, as many as `valid`, `[T, B]`, has. They are 0 where it is False."""

    def cut(leaf: Tensor) -> Tensor:
        return leaf[: len(valid)].masked_fill(~valid.view(*valid.shape, *[1] * (leaf.ndim - 2)), 0)

    return {key: nest.apply(cut, target) for key, target in targets.items()}


def reach(index: Index, starts: Rows, skip: int = 0) -> int:
    """Enough rows to read from `skip` steps after each of `starts`, `[B]`, to the last held step of that episode.

    It looks at a few dozen steps for each, and waits for a device.
    """
    bounds = _bounds(index.keep)
    distance = nest.to_device(bounds, index.device)[:, None]
    slots = index.slots_of((nest.as_tensor(starts) + (skip + distance) * index.lanes).flatten()).view(len(bounds), -1)
    ages = index.ages(slots)
    goes_on = (slots >= 0) & same_episode(ages, ages[0], distance)
    return max(int(bounds[int(goes_on.any(1).sum())]), 1)


def require_infos(estimator: Estimator, demos: Store, live: Store | None) -> None:
    """Refuse demonstrations that lack what a stream is paid from, where the zeros that fill the gap would be wrong."""
    if live is not None and len({VECTOR_REWARD in each.schema.columns.template for each in (demos, live)}) > 1:
        raise SettingError("the reward is a vector in only one of the demonstrations and the live steps")
    for stream in streams_of(estimator):
        source = stream.source
        if isinstance(source, Info) and source.default != 0 and source.key not in demos.schema.columns.template:
            raise SettingError(
                f"stream {stream.name!r} is paid from {source.key!r}, which the demonstrations do not hold. Name it in "
                "their info_keys, or give Info the default 0"
            )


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
        next_index = torch.arange(len(span), device=span.device)[:, None] + span
    elif next_obs is None:
        columns = torch.arange(span.shape[1], device=span.device)
        next_obs = nest.apply(itemgetter((window_ends(span), columns)), successors)
    return StreamTargets(returns, discount, own.pop("advantage", None), next_obs, next_index, own.pop("value"), own)


@lru_cache(16)
def _bounds(keep: int) -> np.ndarray:
    """0, then distances that each grow by a quarter, up to one at which no step is held."""
    bounds = [0]
    while bounds[-1] < keep:
        bounds.append(min(bounds[-1] + bounds[-1] // 4 + 1, keep))
    return np.array(bounds)
