"""Saves a store, and builds one from what was saved, wherever it lived and is to live."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from rl_data import nest
from rl_data.protocols import State
from rl_data.settings import SettingError
from rl_data.storage.damage import expect, expect_array
from rl_data.storage.kernels import COUNT, OLDEST
from rl_data.storage.layout import Field, Schema, converted
from rl_data.storage.payload import Payload, Place
from rl_data.storage.payload.memmap import STAMP_BYTES, Disk, checksums_of, split_file
from rl_data.storage.store import Store

CHUNK_BYTES = 1 << 24  # Rows are moved in parts, so that a file larger than memory can be.


def save(store: Store) -> State:
    """Arrays and plain values. On the host they are views of the filled part, so that saving copies nothing."""
    return {**_all_but_the_ring(store), **store.payload.state_dict(store.index.filled())}


def load(state: State, frames: int, place: Place, disk: Disk, checkpoint: Path | None) -> Store:
    """A new store at `place`, or a `SettingError` if `state` is damaged.

    Args:
        disk: the buffer's folders, also where `place` is not on disk. If `state` names a file, it is sought there and
            beside `checkpoint`. Only the run that wrote the file goes on in it; any other takes a copy.
    """
    schema = Schema(state["obs"], state["columns"], frames)
    expect(type(state["keep"]) is int and state["keep"] > 0 and len(state["marks"]) > 0, "size")
    if "file" not in state:
        return _from_rows(state, schema, schema, place)
    file = disk.find(Path(state["file"]), checkpoint)
    slots = len(state["marks"]) * (state["keep"] + frames)
    if file.stat().st_size != slots * (STAMP_BYTES + schema.width):
        raise SettingError(f"{file} is cut off or belongs to another buffer")
    reopened = disk.reopen(file, slots, state.get("run"), checkpoint) if place == disk else None
    store = _with_empty_ring(state, schema, schema, place, reopened)
    stamps, rows = split_file(np.memmap(file, np.uint8, "r"), slots)
    checksums = np.zeros(slots, np.uint32)
    for span in store.index.filled():
        for part in _chunks(span.start, span.stop, schema.width):
            chunk = rows[part].copy()  # The run that owns the file may be writing it, so read each row once.
            checksums[part] = checksums_of(chunk)
            if reopened is None:
                _put(store.payload, part.start, chunk, schema.fields, store.schema.fields)
    if reopened is not None:
        reopened.checksums = checksums
    _drop_overwritten(store, state, file, stamps, checksums)  # Stamps are read last, as they are written first.
    return store


def rebuilt(store: Store, schema: Schema, place: Place) -> Store:
    """A copy of `store` at `place`, in the dtypes of `schema`. Raises `DoesNotFit` rather than lose a value."""
    rows = [nest.to_numpy(store.payload.read(span)) for span in store.index.filled()]
    return _from_rows({**_all_but_the_ring(store), "payload": rows}, store.schema, schema, place)


def _all_but_the_ring(store: Store) -> State:
    schema = store.schema
    links = store.index.links_used()
    stack = schema.frames * schema.obs.stop
    [starts] = store.starts.state_dict([slice(0, links * schema.frames)])["payload"]
    return {
        "obs": schema.obs.example(),
        "columns": schema.columns.example(),
        **store.index.state_dict(),
        "newest": nest.to_numpy(store.newest.read(slice(None))).reshape(store.lanes, stack),
        "starts": starts.reshape(links, stack),
    }


def _from_rows(state: State, saved: Schema, wanted: Schema, place: Place) -> Store:
    store = _with_empty_ring(state, saved, wanted, place, None)
    for span, rows in zip(store.index.filled(), state["payload"], strict=True):
        expect_array(rows, (span.stop - span.start, saved.width), np.uint8, "steps")
        _put(store.payload, span.start, rows, saved.fields, store.schema.fields)
    return store


def _with_empty_ring(state: State, saved: Schema, wanted: Schema, place: Place, payload: Payload | None) -> Store:
    lanes = len(state["marks"])
    stack = saved.frames * saved.obs.stop
    newest = expect_array(state["newest"], (lanes, stack), np.uint8, "newest observations")
    starts = expect_array(state["starts"], (None, stack), np.uint8, "first observations")
    store = Store(wanted, lanes, state["keep"], place, payload)
    store.index.load_state_dict(state, len(starts))
    store.starts = place.allocate(store.index.links * saved.frames, store.schema.obs.stop)
    for table, stacks in ((store.newest, newest), (store.starts, starts)):
        frames = stacks.reshape(len(stacks) * saved.frames, saved.obs.stop)
        _put(table, 0, frames, saved.obs.fields, store.schema.obs.fields)
    return store


def _put(payload: Payload, first: int, rows: np.ndarray, old: list[Field], new: list[Field]) -> None:
    for part in _chunks(0, len(rows), rows.shape[1]):
        chunk = torch.from_numpy(converted(rows[part], old, new))
        payload.write(slice(first + part.start, first + part.stop), chunk)


def _chunks(start: int, stop: int, width: int) -> Iterator[slice]:
    rows = CHUNK_BYTES // (width + 1) + 1
    return (slice(low, min(low + rows, stop)) for low in range(start, stop, rows))


def _drop_overwritten(store: Store, state: State, file: Path, stamps: np.ndarray, checksums: np.ndarray) -> None:
    """Let go of each lane up to its newest overwritten step, and refuse damage to the rest."""
    index = store.index
    lost = np.zeros(store.lanes, np.int64)
    for lane, span in enumerate(index.filled()):
        shape = (span.stop - span.start,)
        count = index.cursor[COUNT, lane]
        steps = count - 1 - (count - 1 - np.arange(*shape)) % index.size  # The step that each slot held.
        overwritten = np.abs(stamps[span]) != np.abs(expect_array(state["stamps"][lane], shape, np.int64, "stamps"))
        newest_lost = steps[overwritten].max(initial=-1)
        if "checksums" in state:  # Format 1 has none.
            saved = expect_array(state["checksums"][lane], shape, np.int32, "checksums").view(np.uint32)
            if damaged := np.count_nonzero((checksums[span] != saved) & (steps > newest_lost) & (stamps[span] >= 0)):
                raise SettingError(f"{file} is damaged: {damaged:,} steps of environment {lane} are not as saved")
        if overwritten.any():
            intact = min(newest_lost + 1 + index.frames, count)  # The steps that follow lean on its frame.
            lost[lane] = max(intact - index.cursor[OLDEST, lane], 0)
            if intact == count:  # So would the next step to be added, unless its `obs` is seen to differ.
                frames = slice(lane * index.frames, (lane + 1) * index.frames)
                store.newest.write(frames, ~store.newest.read(frames))
    index.release(lost)
    if lost.any():
        warnings.warn(f"Dropped {lost.sum():,} steps: {file} was overwritten after the checkpoint.", stacklevel=2)
