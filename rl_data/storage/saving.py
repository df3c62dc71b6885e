"""Saves a store, and loads it into any storage."""

import warnings
from pathlib import Path

import numpy as np

from rl_data import nest
from rl_data.protocols import State
from rl_data.settings import SettingError
from rl_data.storage.damage import expect, expect_array
from rl_data.storage.kernels import COUNT, FLAGS, LINK_SHIFT, OLDEST
from rl_data.storage.layout import Field, Layout, Schema, converted
from rl_data.storage.ops import new_store
from rl_data.storage.payload import Allocator, Payload
from rl_data.storage.payload.compressed import saved_rows
from rl_data.storage.payload.memmap import STAMP_BYTES, FileAllocator, FilePayload, checksums_of, split_file
from rl_data.storage.shared import SharedStates
from rl_data.storage.spans import first_rows
from rl_data.storage.store import Store


def save(store: Store) -> State:
    """The store's state. On the host its arrays are views of the filled slots, so that saving copies nothing."""
    return {**_all_but_the_ring(store), **store.payload.state_dict(store.index.filled())}


def load(state: State, frames: int, allocator: Allocator, disk: FileAllocator, checkpoint: Path | None) -> Store:
    """Build a store from `state` with `allocator`. Raises `SettingError` if the state is damaged.

    Args:
        disk: the buffer's file allocator, whatever its storage. A file that `state` names is looked for in its folders
            and near `checkpoint`. Only the run that wrote the file reuses it; any other run copies it.
    """
    schema = Schema(state["obs"], state["columns"], frames)
    expect(type(state["keep"]) is int and state["keep"] > 0 and _lanes(state) > 0, "size")
    if "file" not in state:
        return _from_rows(state, schema, allocator)
    file = disk.find(Path(state["file"]), checkpoint)
    slots = _lanes(state) * (state["keep"] + frames)
    if file.stat().st_size != slots * (STAMP_BYTES + schema.width):
        raise SettingError(f"{file} is cut off or belongs to another buffer")
    claim = disk.claim(file, state["run"], checkpoint) if allocator == disk else None
    reopened = None if claim is None else FilePayload(claim, slots, schema.obs.stop, disk)
    store = _with_empty_ring(state, schema, schema, allocator, reopened)
    stamps, rows = split_file(np.memmap(file, np.uint8, "r"), slots)
    filled = store.index.filled()
    # A state without `column_bytes` has checksums of whole rows, which hold only until `Buffer.write` changes one.
    has_columns = "column_bytes" in state
    summed_bytes = schema.obs.stop if has_columns else schema.width
    checksums = np.zeros(slots, np.uint32)
    for part in filled.chunks(schema.width):
        chunk = rows[part]  # A copy. The run that owns the file may be writing it, so read each row once.
        checksums[part] = checksums_of(chunk[:, :summed_bytes])
        if reopened is None:
            _put(store.payload, part, chunk, schema.fields, store)
    # A writer changes the stamps before the rows, so they are read after the rows.
    _drop_overwritten(store, state, file, np.abs(stamps) if has_columns else stamps, checksums)
    if has_columns:
        _restore_columns(store, schema, state["column_bytes"])
    return store


def rebuilt(store: Store, schema: Schema, allocator: Allocator) -> Store:
    """A copy of `store`, made with `allocator` in the dtypes of `schema`. Raises `DoesNotFit` if a value is lost."""
    copy = _with_empty_ring(_all_but_the_ring(store), store.schema, schema, allocator, None)
    for slots in store.index.filled().chunks(store.schema.width):
        rows = nest.to_numpy(store.payload.read(nest.to_device(slots, store.device)))
        _put(copy.payload, slots, rows, store.schema.fields, copy)
    copy.validator = store.validator
    return copy


def _all_but_the_ring(store: Store) -> State:
    schema = store.schema
    links = int((store.index.step_meta[:, FLAGS] >> LINK_SHIFT).max())
    stack = schema.frames * schema.obs.stop
    starts = nest.to_numpy(store.starts.read(slice(links * schema.frames)))
    return {
        "obs": schema.obs.example(),
        "columns": schema.columns.example(),
        **store.index.state_dict(),
        "newest": nest.to_numpy(store.newest.read(slice(None))).reshape(store.lanes, stack),
        "starts": starts.reshape(links, stack),
        **({} if store.shared is None else {"shared": store.shared.state_dict()}),
    }


def _from_rows(state: State, schema: Schema, allocator: Allocator) -> Store:
    store = _with_empty_ring(state, schema, schema, allocator, None)
    if "compressed" in state:
        parts = saved_rows(state["compressed"], store.index.filled(), schema.width, schema.obs.stop)
    else:
        parts = store.index.filled().saved(state["payload"], (schema.width,), np.uint8, "steps")
    for slots, rows in parts:
        _put(store.payload, slots, rows, schema.fields, store)
    return store


def _with_empty_ring(
    state: State, saved: Schema, wanted: Schema, allocator: Allocator, payload: Payload | None
) -> Store:
    lanes = _lanes(state)
    stack = saved.frames * saved.obs.stop
    newest = expect_array(state["newest"], (lanes, stack), np.uint8, "newest observations")
    starts = expect_array(state["starts"], (None, stack), np.uint8, "first observations")
    store = new_store(wanted, lanes, state["keep"], allocator, payload)
    store.index.load_state_dict(state, len(starts))
    if "shared" in state:
        store.shared = SharedStates.from_state(state["shared"], lanes, store.device)
    store.starts = allocator.allocate((len(starts) + 1) * saved.frames, store.schema.obs.stop)
    for table, stacks in ((store.newest, newest), (store.starts, starts)):
        frames = stacks.reshape(len(stacks) * saved.frames, saved.obs.stop)
        for part in first_rows(len(frames)).chunks(saved.obs.stop):
            _put(table, part, frames[part], saved.obs.fields, store)
    return store


def _lanes(state: State) -> int:
    return int(expect_array(state["cursor"], (3, None), np.int64, "cursor").shape[1])


def _put(table: Payload, slots: np.ndarray, rows: np.ndarray, fields: list[Field], store: Store) -> None:
    """Write `rows`, laid out as `fields`, to a table of `store`, converting them to the store's dtypes."""
    rows = np.require(converted(rows, fields, store.schema.fields[: len(fields)]), requirements="W")
    table.write(nest.to_device(slots, store.device), nest.to_device(rows, store.device))


def _restore_columns(store: Store, saved: Schema, arrays: list[np.ndarray]) -> None:
    """Give the held steps the actions and extras of the checkpoint, undoing any later `Buffer.write`."""
    index = store.index
    part = slice(store.schema.obs.stop, store.schema.width)
    fields = Layout("", saved.columns.example()).fields  # With offsets from the start of the columns.
    for slots, rows in index.filled().saved(arrays, (saved.width - saved.obs.stop,), np.uint8, "steps"):
        rows = converted(rows, fields, store.schema.columns.fields)
        current = nest.to_numpy(store.payload.read(nest.to_device(slots, store.device), part))
        changed = (index.host_slots(index.host_index(slots)) >= 0) & (rows != current).any(1)
        device = store.device
        store.payload.write(nest.to_device(slots[changed], device), nest.to_device(rows[changed], device), part)


def _drop_overwritten(store: Store, state: State, file: Path, stamps: np.ndarray, checksums: np.ndarray) -> None:
    """Drop each lane's steps up to the last one overwritten since the checkpoint. Refuse damage to the rest."""
    index = store.index
    filled = index.filled()
    newest_lost = np.full(store.lanes, -1)
    for slots, saved in filled.saved(state["stamps"], (), np.int64, "stamps"):
        steps, lanes = np.divmod(index.host_index(slots[np.abs(stamps[slots]) != np.abs(saved)]), store.lanes)
        np.maximum.at(newest_lost, lanes, steps)
    damaged = np.zeros(store.lanes, np.int64)
    if state["checksums"] is not None:
        for slots, saved in filled.saved(state["checksums"], (), np.int32, "checksums"):
            differing = slots[(checksums[slots] != saved.view(np.uint32)) & (stamps[slots] >= 0)]
            steps, lanes = np.divmod(index.host_index(differing), store.lanes)
            np.add.at(damaged, lanes, steps > newest_lost[lanes])
    if damaged.any():
        lane = np.flatnonzero(damaged)[0]
        raise SettingError(f"{file} is damaged: {damaged[lane]:,} steps of environment {lane} are not as saved")
    intact = np.minimum(newest_lost + 1 + index.frames, index.cursor[COUNT])  # The next steps need the lost frame.
    lost = np.maximum(intact - index.cursor[OLDEST], 0) * (newest_lost >= 0)
    # The next step to be added would need it too. Inverting `newest` makes that step store its own `obs`.
    dependent = np.repeat((newest_lost >= 0) & (intact == index.cursor[COUNT]), index.frames)
    frames = nest.to_device(np.flatnonzero(dependent), store.device)
    store.newest.write(frames, ~store.newest.read(frames))
    index.release(lost)
    if lost.any():
        warnings.warn(f"Dropped {lost.sum():,} steps: {file} was overwritten after the checkpoint.", stacklevel=2)
