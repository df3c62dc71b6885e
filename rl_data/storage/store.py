"""The store of steps: an `Index` says which step is in which slot, and a `Payload` holds each slot's bytes."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs, nest
from rl_data.batch import Steps, Transitions
from rl_data.nest import Nest, Rows
from rl_data.settings import SettingError
from rl_data.storage.index import Index, Window
from rl_data.storage.kernels import FLAGS, LINK_SHIFT, META_BYTES, NEXT_OBS, OBS, STEP
from rl_data.storage.layout import Field, Schema, as_bytes, last_writers
from rl_data.storage.payload import ADVICE, Allocator, Payload
from rl_data.storage.payload.compressed import ADDRESS_BYTES, CompressedPayload
from rl_data.storage.payload.device import as_words
from rl_data.storage.payload.memmap import MappedPayload
from rl_data.storage.room import require_memory
from rl_data.storage.shared import KEY, SharedStates
from rl_data.storage.tree import SumTree
from rl_data.validator import Validator

Step = tuple[Nest, Nest, Nest, Nest, Nest, Nest]  # obs, action, reward, next_obs, terminated, truncated
Gathered = tuple[dict[str, Nest], Nest, Nest]  # columns, obs, next_obs
Wanted = tuple[bool, bool, bool]  # Which of those three to read, by kind: STEP, OBS and NEXT_OBS.
MAX_SLOTS = 2**31 - 1
MAX_LINKS = MAX_SLOTS >> LINK_SHIFT
REWARD_FIELD = Field("reward", (), np.float64)  # Checked as float64, stored as float32.


class Store:  # Not an ABC, because unpickling a buffer of format 1 or 2 instantiates it.
    """A ring buffer of `keep` steps in each of `lanes` lanes. Reads take and return tensors on `device`.

    Make one with `ops.new_store`. The numba and the torch backend each implement the abstract methods.

    Attributes:
        payload: one row for each slot, laid out by `schema`. A memmap resume passes in the reopened file.
        starts: the first observation of each episode, one row for each frame. Steps link to them. The last is a spare.
        newest: each lane's latest `next_obs`, one row for each frame. A new `obs` that differs from it is a cut.
        shared: the global states of a multi-agent environment, if lanes share them.
        takes_bare_steps: whether `Buffer.add` may pass a step without extras straight to `write`.
    """

    shared: SharedStates | None = None
    takes_bare_steps = False
    _index_class: type[Index] = Index

    def __init__(
        self, schema: Schema, lanes: int, keep: int, allocator: Allocator, payload: Payload | None = None
    ) -> None:
        self.schema = schema = schema.on(allocator.device)
        self.allocator = allocator
        self.device = allocator.device
        self.on_host = allocator.on_host
        self.lanes = lanes
        frames = schema.frames
        self.payload = payload or self._allocate_ring(f"buffer.capacity={keep * lanes:,}", lanes * (keep + frames))
        self.index = self._index_class(lanes, keep, frames, self.device)
        self.validator = Validator()
        self.starts = allocator.allocate(frames, schema.obs.stop)
        self.newest = allocator.allocate(lanes * frames, schema.obs.stop)
        flags = [Field(name, (), bool) for name in ("terminated", "truncated")]
        successors = [Field(f"next_{f.name}", f.shape, f.dtype, f.offset, frames) for f in schema.obs.fields]
        self._fields = [*flags, *schema.obs.fields, *successors, *schema.columns.fields]
        self._flat = all(type(part) is Field for part in (schema.obs.template, *schema.columns.template.values()))

    def __len__(self) -> int:
        return len(self.index)

    @property
    def inherited(self) -> bool:
        """Whether this is a forked process, which shares the store's mapped files with its parent."""
        tables = self.payload, self.starts, self.newest
        return any(isinstance(table, MappedPayload) and table.inherited for table in tables)

    @abstractmethod
    def write(self, step: Step, extras: dict[str, Nest], row_lanes: np.ndarray | None = None) -> None:
        """Add row `i` of each array to lane `i`, unless `row_lanes[i]` is -1. Bad input changes nothing.

        On the host, a single lane also takes several steps at once, if all `row_lanes` are 0.
        """

    @abstractmethod
    def update_sequence_starts(
        self, tree: SumTree | None, written: Rows, shape: tuple[int, int, int], across: bool, full: bool = False
    ) -> Rows:
        """Update `tree` after the steps `written`, `[N]`, so that it holds the slots where a sequence can start.

        Args:
            shape: the sequences' burn-in, length and stride. A single step is `(0, 1, 1)`.
            across: whether they cross episodes.
            full: whether they must have all `length` steps, within one episode. The shape is then `(0, length, 1)`.

        Returns:
            bool `[N]`: whether each written step can be the first row of a sequence.
        """

    @abstractmethod
    def nstep(self, chosen: Rows, n: int, gamma: float) -> Transitions:
        """The n-step transitions that start at the `chosen` steps, with weights of 1.

        `chosen`, `[B]`, holds step indices, or else uniform random floats that `Index.draw` turns into indices.
        """

    @abstractmethod
    def future(self, index: Tensor, rng: np.random.Generator, scale: float) -> tuple[Nest, Tensor]:
        """For each step of `index`, `[B]`: a later observation of its episode, `[B, ...]`, and its distance, `[B]`.

        A step has m later observations: the `next_obs` of itself and of each later held step of its episode. The one
        at distance `1 + offset % m` is chosen, where `offset` is `int(rng.standard_exponential() * scale)`. That is
        geometric, and modulo m it is the same distribution truncated at m. A step that is not held gets zeros.
        """

    def gather(
        self, slots: Tensor | None = None, obs_at: Tensor | None = None, next_obs_at: Tensor | None = None
    ) -> Gathered:
        """Read the columns at `slots`, and observations at two sets of addresses (see `Window`). -1 reads zeros."""
        leaves = self._gather_leaves(slots, obs_at, next_obs_at)
        return self._split(leaves, (slots is not None, obs_at is not None, next_obs_at is not None))

    def overwrite(self, slots: Tensor, extras: Mapping[str, Nest]) -> None:
        """Replace these stored `extras`, each leaf `[N, ...]`, at `slots`, int64 `[N]`, without a GPU sync.

        Slot -1 is skipped, and of equal slots the last wins. Bad input changes nothing.
        """
        given = self.schema.columns.paired(extras)
        if not len(slots):
            return
        values = [field.as_tensor(leaf, len(slots), self.validator) for field, leaf in given]
        at, winners, taken = last_writers(slots)
        for (field, _), value in zip(given, values, strict=True):
            rows = as_bytes(nest.to_device(value, self.device), len(slots)).index_select(0, winners)
            if not slots.is_cpu:
                rows = torch.where(taken[:, None], rows, self.payload.read(at, field.part))
            self.payload.write(at, rows, field.part)

    def steps(self, window: Window, obs: bool = True, next_obs: bool = True) -> Steps:
        """Read the steps of a window, `[T, B, ...]`, with or without `obs` and `next_obs`."""
        obs_at = window.addresses if obs else None
        next_obs_at = 2 * window.slots + 1 if next_obs else None
        extras, observations, successors = self.gather(window.slots, obs_at, next_obs_at)
        action = extras.pop("action")
        log_prob = extras.pop("log_prob", None)
        value = extras.pop("value", None)
        return Steps(observations, action, window.reward, successors, *window[3:], extras, log_prob, value)

    def grow(self, keep: int) -> None:
        """Hold `keep` steps in each lane from now on."""
        slots = self.lanes * (keep + self.schema.frames)
        payload = self._allocate_ring(f"a round of {keep * self.lanes:,} steps (num_envs, collect_steps)", slots)
        old, new = (nest.to_device(moved, self.device) for moved in self.index.grow(keep))
        payload.write(new, self.payload.read(old))
        self.payload = payload

    def _obs_ahead(self, index: Tensor, distance: Tensor) -> Nest:
        """`[B, ...]`: the observation `distance`, `[B]`, steps after each of `index`. Zeros where that is 0."""
        slots = self.index.slots_of(index + (distance - 1) * self.lanes)
        return self.gather(next_obs_at=torch.where(distance > 0, 2 * slots + 1, -1))[2]

    def _gather_leaves(self, slots: Tensor | None, *addresses: Tensor | None) -> list[Tensor]:
        """`gather` in fixed-shape torch calls. To avoid a GPU sync, it reads all rows and masks the padding."""
        schema = self.schema
        step_meta = self.index.device_meta
        leaves = []
        if slots is not None:
            flat = slots.flatten()
            rows = self.payload.read(flat.clamp(min=0), slice(schema.obs.stop, None)).masked_fill_(flat[:, None] < 0, 0)
            for field in schema.columns.fields:
                first = field.offset - schema.obs.stop
                leaves.append(field.typed(rows[:, first : first + field.nbytes], slots.shape))
        for at in addresses:
            if at is not None:
                flat = at.flatten()
                in_ring, in_starts, linked = graphs.fused(_frames)(step_meta, flat, self.index.size, schema.frames)
                for field in schema.obs.fields:
                    frames = self.payload.read(in_ring, field.part)
                    words, starts = as_words(frames, self.starts.read(in_starts, field.part))
                    torch.where(linked[:, None], starts, words, out=words)
                    words.view(len(flat), schema.frames * words.shape[1]).masked_fill_(flat[:, None] < 0, 0)
                    leaves.append(field.typed(frames.view(len(flat), schema.frames * field.nbytes), at.shape))
        return leaves

    def _leaves(self, step: Step, extras: dict[str, Nest]) -> list[Nest]:
        """Flatten a step into the values of `_fields`, followed by the reward."""
        obs, action, reward, next_obs, terminated, truncated = step
        observations = *self.schema.obs.flatten(obs), *self.schema.obs.flatten(next_obs)
        columns = self.schema.columns.flatten({"action": action, **extras})
        return [terminated, truncated, *observations, *columns, reward]

    def _validated(self, values: list[Rows], row_lanes: np.ndarray | None) -> list[Rows]:
        """Pass converted `_leaves` through the validator, which may replace those of `next_obs`."""
        layout = self.schema.obs
        terminated, truncated, *leaves, reward = values
        count = len(layout.fields)
        obs, next_obs, columns = leaves[:count], leaves[count : 2 * count], leaves[2 * count :]
        extras = self.schema.columns.build(columns)
        step = layout.build(obs), extras["action"], reward, layout.build(next_obs), terminated, truncated
        next_obs = nest.leaves(self.validator.step(step, extras, None if row_lanes is None else row_lanes >= 0))
        return [terminated, truncated, *obs, *next_obs, *columns, reward]

    def _split(self, leaves: list[Tensor], wanted: Wanted) -> Gathered:
        """Rebuild the columns, `obs` and `next_obs` from their flat `leaves`."""
        schema = self.schema
        if self._flat:
            columns = dict(zip(schema.columns.template, leaves, strict=False)) if wanted[STEP] else {}
            return columns, leaves[len(columns)] if wanted[OBS] else None, leaves[-1] if wanted[NEXT_OBS] else None
        parts = []
        for kind, layout in enumerate((schema.columns, schema.obs, schema.obs)):
            parts.append(layout.build(leaves) if wanted[kind] else None)
            leaves = leaves[len(layout.fields) * wanted[kind] :]
        if self.shared is not None:
            parts[1:] = map(self.shared.read, parts[1:])
        return parts[0] or {}, parts[1], parts[2]

    def _make_room(self, rows: int) -> None:
        """Grow `starts` so that `rows` more episodes can begin."""
        index = self.index
        if more := index.free.shortfall(rows, index.slots):
            if index.free.size + more > MAX_LINKS:
                raise SettingError(f"a buffer holds at most {MAX_LINKS:,} episodes: lower buffer.capacity")
            starts = self.allocator.allocate((index.free.size + more + 1) * index.frames, self.schema.obs.stop)
            held = slice(index.free.size * index.frames)
            starts.write(held, self.starts.read(held))
            self.starts = starts
            index.free.grow(more)
            index.version += 1

    def _state_numbers(self) -> Iterator[Tensor]:
        part = self.schema.obs.template[KEY].part
        yield self.starts.read(slice(None), part).flatten().clone().view(torch.int32)
        for slots in self.index.filled().chunks(self.schema.width):
            yield self.payload.read(nest.to_device(slots, self.device), part).flatten().clone().view(torch.int32)

    def _allocate_ring(self, what: str, slots: int) -> Payload:
        compressed = self.schema.obs.stop * self.allocator.compress  # Compressed frames are allocated later.
        self.allocator.require_room(what, slots, self.schema.width - compressed + META_BYTES)
        require_memory(what, slots * (META_BYTES + ADDRESS_BYTES * self.allocator.compress), ADVICE)
        if slots > MAX_SLOTS:
            raise SettingError(f"{what} is above the limit of {MAX_SLOTS:,} steps")
        if self.allocator.compress:
            return CompressedPayload(self.allocator, slots, self.schema.width, compressed)
        return self.allocator.allocate_ring(slots, self.schema.width, self.schema.obs.stop)


def _frames(step_meta: Tensor, addresses: Tensor, size: int, frames: int) -> tuple[Tensor, Tensor, Tensor]:
    """Locate the frames of the observations at `addresses`, `[N]`.

    Returns:
        Each `[N * frames]`: the frame's slot in the ring, its row in `starts`, and whether to read it from `starts`.
    """
    slots = addresses.clamp(min=0) >> 1
    is_next = addresses & 1
    if frames == 1:  # A shortcut with a third of the torch calls.
        links = step_meta[slots, FLAGS] >> LINK_SHIFT
        before = torch.where(slots % size == 0, slots + (size - 1), slots - 1)
        return torch.where(is_next == 1, slots, before), (links - 1).clamp(min=0), (links > 0) & (is_next == 0)
    slots = slots[:, None]
    is_next = is_next[:, None]
    back = torch.arange(frames, device=slots.device)
    lane_start = slots - slots % size
    # Newest first: the frame `back` is the observation before the step in `before`, or the slot's own.
    before = lane_start + (slots + is_next - back) % size
    links = (step_meta[before, FLAGS] >> LINK_SHIFT) * (back >= is_next)
    linked = (links > 0).cumsum(-1) > 0
    nearest = (~linked).sum(-1, keepdim=True).clamp(max=frames - 1)
    in_starts = (links.gather(-1, nearest).long() * frames - 1 - back + nearest) * linked
    in_ring = lane_start + (before - 1) % size
    return in_ring.flip(-1).flatten(), in_starts.flip(-1).flatten(), linked.flip(-1).flatten()
