"""The numba backend: one kernel checks and stores a step, and one reads a batch."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter, itemgetter

import numpy as np
import torch
from torch import Tensor, from_numpy

from rl_data import graphs, nest
from rl_data.batch import Sequences, Transitions
from rl_data.conversion import NO_LIMITS, DataError
from rl_data.graphs.recording import current
from rl_data.nest import Nest, Rows
from rl_data.storage import kernels
from rl_data.storage.kernels import CACHE_LINE, COUNT, NEXT_OBS, NO_ROOM, NOT_FINITE, OBS, STEP
from rl_data.storage.layout import Field, Schema, bad_shift
from rl_data.storage.payload import Allocator, Payload
from rl_data.storage.store import REWARD_FIELD, Gathered, Step, Store, Wanted
from rl_data.storage.tree import SumTree
from rl_data.transfer import download
from rl_data.validator import FINITE_EXTRAS, ValidatedStep, has_mask, on_accelerator

BYTES_PER_THREAD = 1 << 20
MAX_SUMMED = 8  # Up to this n, adding shifted copies of a sequence is quicker than the blocks of `returns.scan`.
_ALL = True, True, True
_NO_NEXT_OBS = True, True, False
_ONLY_NEXT_OBS = False, False, True
_NONE = False, False, False
_NSTEP_DTYPES = "i8 f4 f4 f4"  # The dtypes of the arrays that each kernel computes.
_SEQUENCE_DTYPES = "i8 i8 f4 f4 f4 ? ? ? ? ?"
_BYTE = np.dtype(np.uint8)
_shape_and_dtype = attrgetter("shape", "dtype")


class HostStore(Store):
    """A `Store` in RAM or in a file. Kernels cannot read compressed rows, so those are gathered by torch calls."""

    def __init__(
        self, schema: Schema, lanes: int, keep: int, allocator: Allocator, payload: Payload | None = None
    ) -> None:
        super().__init__(schema, lanes, keep, allocator, payload)
        columns = list(schema.columns.template)
        self.takes_bare_steps = columns == ["action"]
        self._extras = columns[1:] if self._flat and columns[0] == "action" else None
        self._plans = [self._plan_for(lanes, scan) for scan in (False, True)]
        self._has_mask = has_mask(self.schema.obs.template)
        self._signatures = [((lanes, *field.shape), field.dtype) for field in self._fields]
        self._reward_signatures = [((lanes,), np.dtype(width)) for width in (np.float64, np.float32)]
        self._blocks: dict[tuple[tuple[int, ...], Wanted, str], Block] = {}

    def write(self, step: Step, extras: dict[str, Nest], row_lanes: np.ndarray | None = None) -> None:
        """See `Store.write`. Arrays that already have the stored shapes and dtypes skip conversion.

        The kernel scans for NaN and infinity as it copies, so the validator runs only if it finds one, or for a mask
        or a run's limits.
        """
        if current.recording is not None:
            graphs.refuse("the steps are stored on the host")
        index = self.index
        if row_lanes is None:
            row_lanes = index.all_lanes
        scan = type(step) is not ValidatedStep
        if self.shared is not None:
            step = self.shared.store(step, row_lanes, self._state_numbers)
        for name, value in extras.items():
            if type(value) is Tensor and value.is_cpu and value.dtype is torch.float32 and not value.requires_grad:
                extras = {**extras, name: value.numpy()}
        if [*extras] == self._extras:
            obs, action, reward, next_obs, terminated, truncated = step
            values = [terminated, truncated, obs, next_obs, action, *extras.values(), reward]
        else:
            values = self._leaves(step, extras)
        plan = self._plans[scan]
        try:
            signatures = [*map(_shape_and_dtype, values)]
            is_right = (
                signatures.pop() in self._reward_signatures
                and signatures == self._signatures
                and len(row_lanes) == self.lanes
            )
            joined = b"".join(values) if is_right else None
        except (AttributeError, TypeError):
            joined = None
        validate = scan and (self._has_mask or self.validator.limits is not NO_LIMITS)
        if joined is None or validate:
            joined = self._converted(step, extras, row_lanes, validate)
            plan = plan if len(row_lanes) == self.lanes else self._plan_for(len(row_lanes), scan)
        store = kernels.write if type(self.payload) is Payload else self._write_with_hook
        while fault := store(
            joined,
            plan,
            row_lanes,
            self.payload.memory,
            index.step_meta,
            index.cursor,
            self.starts.memory,
            index.free.stack,
            self.newest.memory,
            index.frames,
        ):
            if fault == NO_ROOM:
                self._make_room(len(row_lanes))
            elif fault == NOT_FINITE:
                joined = self._converted(step, extras, row_lanes, validate=True)
                plan = self._plan_for(len(row_lanes), scan=False)
            else:
                raise DataError(bad_shift(index.frames).format(f"environment {row_lanes[fault // 4]}"))
        if self.shared is not None:
            self.shared.confirm()

    def update_sequence_starts(
        self, tree: SumTree | None, written: Rows, shape: tuple[int, int, int], across: bool, full: bool = False
    ) -> Rows:
        ring = self.index
        expired, complete, begins = kernels.sequence_events(
            ring.step_meta, ring.cursor, written, shape, across or full, ring.keep
        )
        if full:
            last = ring.host_slots(ring.host_index(complete) + (shape[1] - 1) * ring.lanes)
            complete = complete[ring.step_meta[last, kernels.AGE] >= shape[1] - 1]
        if tree is not None and (len(expired) or len(complete)):
            tree.renew(expired, complete)
        return begins

    def gather(
        self, slots: Tensor | None = None, obs_at: Tensor | None = None, next_obs_at: Tensor | None = None
    ) -> Gathered:
        if self.allocator.compress:
            return super().gather(slots, obs_at, next_obs_at)
        index = self.index
        wanted = slots is not None, obs_at is not None, next_obs_at is not None
        given = [each for each in (slots, obs_at, next_obs_at) if each is not None]
        block = self._block(tuple(given[0].shape), wanted)
        arrays = [each.numpy().ravel() for each in given]
        places = arrays[0], arrays[int(wanted[STEP] and wanted[OBS])], arrays[-1]  # The kernel ignores an unwanted one.
        ring = self.payload.memory, index.step_meta, self.starts.memory, index.size, index.frames, block.plan
        return self._split(block.fill(kernels.gather, (*ring, *places), len(arrays[0])), wanted)

    def nstep(self, chosen: Rows, n: int, gamma: float) -> Transitions:
        """See `Store.nstep`. One kernel chooses, sums and gathers."""
        ring = self.index
        given = chosen if type(chosen) is np.ndarray else chosen.numpy()
        fractions, steps = (given, None) if given.dtype.kind == "f" else (None, given)
        last = np.empty(len(given), np.int64) if self.allocator.compress else None
        key = given.shape, _ALL if last is None else _NONE, _NSTEP_DTYPES
        block = self._blocks.get(key) or self._block(*key)
        tables = self.payload.memory, ring.step_meta, self.starts.memory, ring.cursor, ring.frames, block.plan
        arguments = *tables, fractions, steps, n, gamma, last
        index, returns, discount, ones, *leaves = block.fill(kernels.nstep, arguments, len(given))
        if last is not None:
            first = ring.slots_of(index)
            extras, obs, next_obs = self.gather(first, 2 * first, from_numpy(2 * last + 1))
        elif self._flat:
            *columns, obs, next_obs = leaves
            extras = dict(zip(self.schema.columns.template, columns))  # noqa: B905
        else:
            extras, obs, next_obs = self._split(leaves, _ALL)
        return Transitions(obs, extras.pop("action"), returns, discount, next_obs, ones, index, extras)

    def future(self, index: Tensor, rng: np.random.Generator, scale: float) -> tuple[Nest, Tensor]:
        """See `Store.future`. One kernel searches and gathers."""
        ring = self.index
        steps = index.numpy()
        rows = len(steps)
        compressed = self.allocator.compress
        key = (rows,), _NONE if compressed else _ONLY_NEXT_OBS, "i8"
        block = self._blocks.get(key) or self._block(*key)
        tables = self.payload.memory, ring.step_meta, self.starts.memory, ring.cursor, ring.frames, block.plan
        filled = block.fill(kernels.future, (*tables, steps, rng.standard_exponential(rows), scale), rows)
        if compressed:
            return self._obs_ahead(index, filled[0]), filled[0]
        return filled[1] if self._flat else self._split(filled[1:], _ONLY_NEXT_OBS)[2], filled[0]

    def sequences(
        self, index: np.ndarray, burn_in: int, length: int, after: int, n: int, gamma: float
    ) -> tuple[Sequences, np.ndarray]:
        """Read sequences within episodes, with n-step returns, in one kernel. The store must not be compressed.

        Each has up to `burn_in` steps before its `index`, `[B]`, and up to `after` from there on, of which `length`
        are trained on. Returns the batch, with weights of 1 and no state, and each sequence's first slot.
        """
        ring = self.index
        rows = burn_in + after + 1
        block = self._block((rows, len(index)), _NO_NEXT_OBS, _SEQUENCE_DTYPES)
        first_slots = np.empty(len(index), np.int64)
        ones = np.empty(len(index), np.float32)
        ones.fill(1)
        tables = self.payload.memory, ring.step_meta, self.starts.memory, ring.cursor, ring.frames, block.plan
        filled = block.fill(kernels.sequences, (*tables, index, burn_in, length, after, n, gamma, first_slots), rows)
        next_index, step_index, reward, returns, discount, terminated, truncated, first, valid, mask, *leaves = filled
        extras, obs, _ = self._split(leaves, _NO_NEXT_OBS)
        batch = Sequences(
            obs=obs,
            action=extras.pop("action"),
            reward=reward,
            returns=returns,
            discount=discount,
            log_prob=extras.pop("log_prob", None),
            value=extras.pop("value", None),
            extras=extras,
            valid=valid,
            mask=mask,
            first=first,
            terminated=terminated,
            truncated=truncated,
            next_index=next_index,
            state=None,
            weight=from_numpy(ones),
            index=from_numpy(index),
            step_index=step_index,
        )
        return batch, first_slots

    def _write_with_hook(self, joined: bytes, plan: Rows, row_lanes: Rows, rows: Rows, *tables: Rows) -> int:
        """`kernels.write` for a file or a compressed payload, whose `will_write` hook must be called first."""
        payload = self.payload
        slots = self._next_slots(row_lanes)
        payload.will_write(slots)
        if not self.allocator.compress:
            return kernels.write(joined, plan, row_lanes, rows, *tables)
        rows = np.empty((len(row_lanes), self.schema.width), np.uint8)
        try:
            if not (fault := kernels.write(joined, plan, row_lanes, rows, *tables)):
                payload.write(from_numpy(slots), from_numpy(rows[row_lanes >= 0]))
        except BaseException:
            # After Ctrl-C, finish the write if the index already counts the steps, or their slots hold stale bytes.
            if (self._next_slots(row_lanes) != slots).any():
                payload.write(from_numpy(slots), from_numpy(rows[row_lanes >= 0]))
            raise
        return fault

    def _next_slots(self, row_lanes: np.ndarray) -> np.ndarray:
        index = self.index
        slots: np.ndarray = index.all_lanes * index.size + index.cursor[COUNT] % index.size
        if row_lanes is index.all_lanes:
            return slots
        lanes = row_lanes[row_lanes >= 0]
        taken: np.ndarray = slots[lanes] if self.lanes > 1 else (slots + np.arange(len(lanes))) % index.size
        return taken

    def _converted(self, step: Step, extras: dict[str, Nest], row_lanes: np.ndarray, validate: bool) -> bytes:
        """Convert a step to the stored dtypes, perhaps `validate` it, and join its bytes."""
        values = self._leaves(step, extras)
        if on_device := {number: value for number, value in enumerate(values) if on_accelerator(value)}:
            for number, array in download(on_device).items():  # One GPU sync for all.
                values[number] = array
        pairs = zip([*self._fields, REWARD_FIELD], values, strict=True)
        values = [field.conform(value, len(row_lanes)) for field, value in pairs]
        if validate:
            values = self._validated(values, row_lanes)
        return b"".join([np.ascontiguousarray(value).data for value in values])

    def _plan_for(self, rows: int, scan: bool) -> np.ndarray:
        """The copy plan of `kernels.write`. With `scan`, it checks the floats that must be finite."""
        schema = self.schema
        finite = nest.leaves([schema.columns.template.get(name) for name in ("action", *FINITE_EXTRAS)])
        plan = []
        at = 2 * rows  # After the two flags.
        for kind, layout in (OBS, schema.obs), (NEXT_OBS, schema.obs), (STEP, schema.columns):
            for field in layout.fields:
                scanned = scan and field.dtype.kind == "f" and (kind != STEP or field in finite)
                plan.append((kind, field.offset, field.nbytes, at, field.dtype.itemsize * scanned))
                at += rows * field.nbytes * (1 if kind == STEP else schema.frames)
        return np.array(plan, np.int64)

    def _block(self, shape: tuple[int, ...], wanted: Wanted, computed: str = "") -> "Block":
        if (block := self._blocks.get((shape, wanted, computed))) is None:
            if len(self._blocks) > 64:
                self._blocks.clear()
            layouts = (STEP, self.schema.columns), (OBS, self.schema.obs), (NEXT_OBS, self.schema.obs)
            fields = [(kind, field) for kind, layout in layouts if wanted[kind] for field in layout.fields]
            block = self._blocks[shape, wanted, computed] = Block(computed.split(), fields, shape, self.schema.frames)
        return block


class Block:
    """The layout of a kernel's outputs, each `[*shape, ...]`, in one allocation.

    Args:
        computed: the dtypes of the arrays that come first, with no gaps between them.
        fields: what is gathered, with its kind: STEP, OBS or NEXT_OBS. Each starts a cache line.
    """

    def __init__(
        self, computed: list[str], fields: list[tuple[int, Field]], shape: tuple[int, ...], frames: int
    ) -> None:
        self.computed = len(computed)
        self.parts: list[tuple[tuple[int, ...], np.dtype, int]] = []
        self.nbytes = 0
        for dtype in map(np.dtype, computed):
            self.parts.append((shape, dtype, self.nbytes))
            self.nbytes += math.prod(shape) * dtype.itemsize
        plan = []
        for kind, field in fields:
            at = math.ceil(self.nbytes / CACHE_LINE) * CACHE_LINE
            plan.append((kind, field.offset, field.nbytes, at))
            self.parts.append(((*shape, *field.shape), field.dtype, at))
            self.nbytes = at + math.prod(shape) * field.nbytes * (1 if kind == STEP else frames)
        self.plan = np.array(plan, np.int64).reshape(-1, 4)
        self.record: np.dtype | None = None
        names = [str(number) for number in range(len(self.parts))]
        self.views = itemgetter(*names)
        if self.nbytes < 2 * BYTES_PER_THREAD and len(names) > 1:  # A structured dtype makes many views fastest.
            shapes, dtypes, offsets = zip(*self.parts, strict=True)
            formats = list(zip(dtypes, shapes, strict=True))
            self.record = np.dtype({"names": names, "formats": formats, "offsets": offsets})

    def fill(self, kernel: Callable[..., None], arguments: tuple[object, ...], rows: int) -> list[Tensor]:
        """Run `kernel(*arguments, memory, low, high)` over all `rows`. Large gathers use torch's thread count."""
        memory = np.empty(self.nbytes, _BYTE)
        if self.record is not None:
            kernel(*arguments, memory, 0, rows)
            return [*map(from_numpy, self.views(np.ndarray((), self.record, memory)))]
        threads = min(torch.get_num_threads(), self.nbytes // BYTES_PER_THREAD, rows)
        if threads < 2:
            kernel(*arguments, memory, 0, rows)
        else:
            edges = [rows * i // threads for i in range(threads + 1)]
            with ThreadPoolExecutor(threads - 1) as pool:
                jobs = [pool.submit(kernel, *arguments, memory, *edges[i : i + 2]) for i in range(1, threads)]
                kernel(*arguments, memory, 0, edges[1])
            for job in jobs:
                job.result()
        arrays = [np.ndarray(shape, dtype, memory, at) for shape, dtype, at in self.parts]
        # Copy the small arrays, so that keeping a batch's returns does not keep its images alive.
        return [from_numpy(array.copy() if i < self.computed else array) for i, array in enumerate(arrays)]
