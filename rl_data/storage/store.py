"""The one store: an `Index` says which step lies in which slot, and a `Payload` holds the slots' bytes."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import Steps
from rl_data.nest import Nest
from rl_data.settings import SettingError
from rl_data.storage import device, kernels
from rl_data.storage.block import Block
from rl_data.storage.device_index import DeviceIndex
from rl_data.storage.faults import Faults
from rl_data.storage.index import MARK_BYTES, MAX_SLOTS, Index, Window
from rl_data.storage.kernels import NEXT_OBS, OBS, STEP
from rl_data.storage.layout import Field, Schema, as_bytes, on_accelerator
from rl_data.storage.payload import ADVICE, Payload, Place
from rl_data.storage.payload.compressed import ADDRESS_BYTES, CompressedPayload
from rl_data.storage.payload.memmap import MappedPayload
from rl_data.storage.payload.ram import RamPayload
from rl_data.storage.room import require_memory
from rl_data.storage.shared import KEY, SharedStates
from rl_data.transfer import Deferred, download

Step = tuple[Nest, Nest, Nest, Nest, Nest, Nest]  # obs, action, reward, next_obs, terminated, truncated
Gathered = tuple[dict[str, Nest], Nest, Nest]  # columns, obs, next_obs
Wanted = tuple[bool, bool, bool]  # Which of those three to read.
_BYTE = np.dtype(np.uint8)
_ALL = True, True, True
_FLAG_FIELDS = [Field(name, (), bool) for name in ("terminated", "truncated", "obs differs")]


class Store:
    """Holds `keep` steps in each of `lanes` lanes, at `place`. Reads take and give tensors on `device`.

    Attributes:
        payload: a row for each slot, as `schema` lays it out. A resume in place brings its own.
        starts: the first observations that steps link to, a row for each frame.
        newest: likewise, each lane's last `next_obs`. An `obs` that differs from it marks a cut.
        shared: the observations' global states, if lanes share them.
    """

    shared: SharedStates | None = None

    def __init__(self, schema: Schema, lanes: int, keep: int, place: Place, payload: Payload | None = None) -> None:
        self.schema = schema.on(place.device)
        self.place = place
        self.device = place.device
        self.on_host = place.on_host
        self.lanes = lanes
        frames = schema.frames
        slots = lanes * (keep + frames)
        if payload is None:
            payload = self._allocate_ring(f"buffer.capacity={keep * lanes:,}", slots)
        self.index = Index(lanes, keep, frames) if self.on_host else DeviceIndex(lanes, keep, frames, self.device)
        self.faults = Faults()
        self.payload = payload
        self.starts = place.allocate(0, self.schema.obs.stop)
        self.newest = place.allocate(lanes * frames, self.schema.obs.stop)
        self._prepare()

    def _prepare(self) -> None:
        """Work out what `write` and the reads need at every call."""
        schema = self.schema
        lanes = self.lanes
        frames = schema.frames
        staged = self._staged_fields()
        columns = schema.columns.template
        self.plain_columns = list(columns) == ["action"]
        flat = all(type(part) is Field for part in (schema.obs.template, *columns.values()))
        self._plain = flat and self.plain_columns
        self._flat_extras = list(columns)[1:] if flat and next(iter(columns)) == "action" else []
        self._fields = [*_FLAG_FIELDS, *(field for _, field in staged), Field("reward", (), np.float64)]
        self._plan = Block(staged, (lanes,), frames, 3 * lanes).plan
        self._unset = np.zeros(lanes, bool)
        self._shapes = [(lanes, *field.shape) for field in self._fields]
        exact = [field.dtype for field in self._fields]
        self._dtypes = [[*exact[:-1], np.dtype(np.float32)], exact]  # Rewards come in either width.
        self._blocks: dict[tuple[tuple[int, ...], Wanted], Block] = {}

    def __len__(self) -> int:
        return len(self.index)

    @property
    def inherited(self) -> bool:
        """Whether its bytes are shared with the process that this one was forked from."""
        return any(isinstance(table, MappedPayload) and table.inherited for table in self._tables)

    def write(self, step: Step, extras: dict[str, Nest], targets: np.ndarray | None = None) -> None:
        """Add row `i` of each array to lane `targets[i]` (default: `i`; -1 skips it). Bad input changes nothing."""
        obs, action, reward, next_obs, terminated, truncated = step
        if targets is None:
            targets = self.index.all_lanes
        if self.shared is not None:
            obs, next_obs = self.shared.store(obs, next_obs, targets, self._state_numbers)
        if self._plain and not extras:
            values = [terminated, truncated, self._unset, obs, next_obs, action, reward]
        elif list(extras) == self._flat_extras and (flat := _as_arrays(extras.values())):
            values = [terminated, truncated, self._unset, obs, next_obs, action, *flat, reward]
        else:
            pairs = zip(self.schema.obs.flatten(obs), self.schema.obs.flatten(next_obs), strict=True)
            columns = self.schema.columns.flatten({"action": action, **extras})
            values = [terminated, truncated, self._unset, *(leaf for pair in pairs for leaf in pair), *columns, reward]
        fault = self._write(values, targets)
        if fault == kernels.NO_ROOM:
            self._grow_starts(self.lanes + len(targets))
            fault = self._write(values, targets)
        if fault:
            raise ValueError(kernels.describe(fault % 4, self.schema.frames).format(row=targets[fault // 4]))
        if self.shared is not None:
            self.shared.confirm()

    def deferred(self) -> list[Deferred]:
        """What the host must learn from the device now and then."""
        return [*self.faults.deferred(), *self.index.deferred()]

    def overwrite(self, slots: Tensor, extras: Mapping[str, Nest]) -> None:
        """Replace these stored `extras`, each leaf `[N, ...]`, at `slots`, int64 `[N]` on `device`, without a wait.

        Slot -1 is skipped, and of equal slots the last wins. Bad input changes nothing.
        """
        given = self.schema.columns.paired(extras)
        if not len(slots):
            return
        values = [nest.to_device(field.as_tensor(leaf, len(slots), self.faults), self.device) for field, leaf in given]
        at, winners, taken = device.last_writers(slots)
        for (field, _), value in zip(given, values, strict=True):
            rows = as_bytes(value, len(slots)).index_select(0, winners)
            if not slots.is_cpu:
                rows = torch.where(taken[:, None], rows, self.payload.read(at, field.part))
            self.payload.amend(at, rows, field.part)

    def nstep(self, chosen: np.ndarray, n: int, gamma: float) -> tuple[Gathered, np.ndarray]:
        """The n-step windows at the indices `chosen`, `[B]`, in one kernel. Only on the host.

        Gives the first step's columns and `obs` and the last one's `next_obs`, each `[B, ...]`; and float32 `[3, B]`:
        returns, discounts, and ones.
        """
        index = self.index
        sums = np.empty((3, len(chosen)), np.float32)
        if self.place.compress:
            places = kernels.nstep_sums(
                index.marks, index.cursor, chosen, min(n, index.size), gamma, sums, 0, len(chosen)
            )
            return self.gather(*torch.from_numpy(places)), sums
        block = self._block(chosen.shape, _ALL)
        ring = self.payload.memory, index.marks, self.starts.memory, index.cursor, index.frames, block.plan
        leaves = block.fill(kernels.nstep, (*ring, chosen, min(n, index.size), gamma, sums))
        return self._split(leaves, _ALL), sums

    def steps(self, window: Window, obs: bool = True, next_obs: bool = True) -> Steps:
        """The steps of a window, `[T, B, ...]`. Observations that nobody will read can be left out."""
        obs_at = window.addresses if obs else None
        next_obs_at = 2 * window.slots + 1 if next_obs else None
        extras, observations, successors = self.gather(window.slots, obs_at, next_obs_at)
        action = extras.pop("action")
        log_prob = extras.pop("log_prob", None)
        value = extras.pop("value", None)
        return Steps(observations, action, window.reward, successors, *window[3:], extras, log_prob, value)

    def gather(
        self, slots: Tensor | None = None, obs_at: Tensor | None = None, next_obs_at: Tensor | None = None
    ) -> Gathered:
        """The columns at `slots` and the observations at two sets of addresses, all of one shape. -1 gives zeros."""
        index = self.index
        wanted = slots is not None, obs_at is not None, next_obs_at is not None
        if self.place.compress or not self.on_host:
            return self._split(device.gather(index, self._tables, self.schema, slots, (obs_at, next_obs_at)), wanted)
        given = [place for place in (slots, obs_at, next_obs_at) if place is not None]
        block = self._block(tuple(given[0].shape), wanted)
        arrays = [place.numpy().ravel() for place in given]
        places = arrays[0], arrays[int(wanted[STEP] and wanted[OBS])], arrays[-1]  # One not wanted is never read.
        ring = self.payload.memory, index.marks, self.starts.memory, index.size, index.frames, block.plan
        return self._split(block.fill(kernels.gather, (*ring, *places)), wanted)

    def grow(self, keep: int) -> None:
        """Hold `keep` steps in each lane from now on."""
        slots = self.lanes * (keep + self.schema.frames)
        payload = self._allocate_ring(f"a round of {keep * self.lanes:,} steps (num_envs, collect_steps)", slots)
        old, new = (nest.to_device(moved, self.device) for moved in self.index.grow(keep))
        payload.write(new, self.payload.read(old))
        self.payload = payload

    @property
    def _tables(self) -> device.Tables:
        return self.payload, self.starts, self.newest

    def _state_numbers(self) -> Iterator[Tensor]:
        part = self.schema.obs.template[KEY].part
        yield self.starts.read(slice(None), part).flatten().clone().view(torch.int32)
        for slots in self.index.filled().chunks(self.schema.width):
            yield self.payload.read(nest.to_device(slots, self.device), part).flatten().clone().view(torch.int32)

    def _write(self, values: list[Nest], targets: np.ndarray) -> int:
        """`values` are those of `_fields`. Arrays that are just right, as most are, go to the kernel unconverted."""
        index = self.index
        payload = self.payload
        if type(index) is DeviceIndex:
            return device.write(index, self._tables, self.schema, self._fields, values, targets, self.faults)
        plan = self._plan
        try:
            if len(values) == 7:  # The usual number. Spelling it out saves a tenth of the whole add.
                a, b, c, d, e, f, g = values
                shapes = [a.shape, b.shape, c.shape, d.shape, e.shape, f.shape, g.shape]
                dtypes = [a.dtype, b.dtype, c.dtype, d.dtype, e.dtype, f.dtype, g.dtype]
            else:
                shapes = [value.shape for value in values]
                dtypes = [value.dtype for value in values]
            right = shapes == self._shapes and dtypes in self._dtypes and len(targets) == self.lanes
            joined = b"".join(values) if right else None
        except (AttributeError, TypeError):
            joined = None
        if joined is None:
            joined, plan = self._conformed(values, len(targets))
        rows = payload.memory
        if type(payload) is not RamPayload and isinstance(payload, (MappedPayload, CompressedPayload)):
            slots = index.next_slots(targets)
            payload.will_write(slots)
            if self.place.compress:
                rows = np.empty((len(targets), self.schema.width), np.uint8)
        try:
            fault = kernels.write(
                np.frombuffer(joined, _BYTE),
                plan,
                targets,
                rows,
                index.marks,
                index.cursor,
                self.starts.memory,
                index.free,
                self.newest.memory,
                index.frames,
            )
            if rows is not payload.memory and not fault:
                payload.write(torch.from_numpy(slots), torch.from_numpy(rows[targets >= 0]))
        except BaseException:
            # Ctrl-C. If the index has taken the steps, their slots must not keep the bytes of older ones.
            if rows is not payload.memory and (index.next_slots(targets) != slots).any():
                payload.write(torch.from_numpy(slots), torch.from_numpy(rows[targets >= 0]))
            raise
        return fault

    def _conformed(self, values: list[Nest], rows: int) -> tuple[bytes, np.ndarray]:
        plan = self._plan
        if rows != self.lanes:
            plan = Block(self._staged_fields(), (rows,), self.schema.frames, 3 * rows).plan
            values[2] = np.zeros(rows, bool)
        if away := {number: value for number, value in enumerate(values) if on_accelerator(value)}:
            for number, array in download(away).items():  # One wait, and none if the write is tried again.
                values[number] = array
        arrays = [field.conform(value, rows) for field, value in zip(self._fields, values, strict=True)]
        return b"".join([np.ascontiguousarray(array).data for array in arrays]), plan

    def _allocate_ring(self, what: str, slots: int) -> Payload:
        compressed = self.schema.obs.stop * self.place.compress  # Their room is asked for as they come.
        self.place.require_room(what, slots, self.schema.width - compressed + MARK_BYTES)
        require_memory(what, slots * (MARK_BYTES + ADDRESS_BYTES * self.place.compress), ADVICE)
        if slots > MAX_SLOTS:
            raise SettingError(f"{what} is above the limit of {MAX_SLOTS:,} steps")
        if self.place.compress:
            return CompressedPayload(self.place, slots, self.schema.width, compressed)
        return self.place.allocate_ring(slots, self.schema.width)

    def _grow_starts(self, at_least: int) -> None:
        links = self.index.links + max(at_least, self.index.links // 4)
        starts = self.place.allocate(links * self.schema.frames, self.schema.obs.stop)
        starts.write(slice(self.starts.shape[0]), self.starts.read(slice(None)))
        self.index.set_links(links)
        self.starts = starts

    def _staged_fields(self) -> list[tuple[int, Field]]:
        fields = []
        for field in self.schema.obs.fields:
            successor = Field(f"next_{field.name}", field.shape, field.dtype, field.offset, self.schema.frames)
            fields += [(OBS, field), (NEXT_OBS, successor)]
        return fields + [(STEP, field) for field in self.schema.columns.fields]

    def _block(self, shape: tuple[int, ...], wanted: Wanted) -> Block:
        if (block := self._blocks.get((shape, wanted))) is None:
            if len(self._blocks) > 64:
                self._blocks.clear()
            layouts = (STEP, self.schema.columns), (OBS, self.schema.obs), (NEXT_OBS, self.schema.obs)
            fields = [(kind, field) for kind, layout in layouts if wanted[kind] for field in layout.fields]
            block = self._blocks[shape, wanted] = Block(fields, shape, self.schema.frames)
        return block

    def _split(self, leaves: list[Tensor], wanted: Wanted) -> Gathered:
        if self._plain and wanted[STEP]:
            return {"action": leaves[0]}, leaves[1] if wanted[OBS] else None, leaves[-1] if wanted[NEXT_OBS] else None
        parts = []
        for kind, layout in enumerate((self.schema.columns, self.schema.obs, self.schema.obs)):
            parts.append(layout.build(leaves) if wanted[kind] else None)
            leaves = leaves[len(layout.fields) * wanted[kind] :]
        if self.shared is not None:
            parts[1:] = map(self.shared.read, parts[1:])
        return parts[0] or {}, parts[1], parts[2]


def _as_arrays(values: Iterable[Nest]) -> list[np.ndarray] | None:
    """None unless each is an array, or a float tensor that converts as it is. It spares a walk of nests."""
    arrays = []
    for value in values:
        if type(value) is Tensor and value.is_cpu and value.dtype is torch.float32 and not value.requires_grad:
            value = value.numpy()
        elif type(value) is not np.ndarray:
            return None
        arrays.append(value)
    return arrays
