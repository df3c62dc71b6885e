"""The one store: a preallocated ring with a lane for each environment. `kernels` draws its layout."""

from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import Steps
from rl_data.nest import Nest, Rows
from rl_data.settings import SettingError, readable_size
from rl_data.storage import kernels
from rl_data.storage.block import Block
from rl_data.storage.kernels import AGE, COUNT, FLAGS, LINK_SHIFT, NEXT_OBS, OBS, OLDEST, STEP, TRUNCATED, WRITTEN
from rl_data.storage.layout import Field, Layout

MAX_SLOTS = 2**31 - 1
MARK_BYTES = 12
_FLAG_FIELDS = [Field(name, (), bool) for name in ("terminated", "truncated", "obs differs")]
_ALL = True, True, True


class Window(NamedTuple):
    """Each `[T, B]`; see `kernels.window`."""

    slots: Tensor
    addresses: Tensor
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    first: Tensor
    valid: Tensor


class Store:
    """Holds `keep` steps in each of `lanes` lanes, in RAM. Reads take and give tensors on `device`."""

    device = torch.device("cpu")
    on_host = True

    def __init__(self, obs: Nest, columns: dict[str, Any], lanes: int, keep: int, frames: int) -> None:
        """`obs` and `columns` (the action and the extras) are examples, with any number of rows."""
        self.obs = Layout("obs", obs, frames=frames)
        self.columns = Layout("", columns, offset=self.obs.stop)
        self.lanes, self.frames = lanes, frames
        self.plain = type(self.obs.template) is Field and [field.name for field in self.columns.fields] == ["action"]
        self.all_lanes = np.arange(lanes)
        self.cursor = np.zeros((3, lanes), np.int64)
        self._allocate_ring(keep)
        self.newest = self._allocate(lanes, frames * self.obs.stop)
        self.starts = self._allocate(0, frames * self.obs.stop)
        self.free = np.zeros(1, np.int64)
        staged = self._staged_fields()
        self.fields = [*_FLAG_FIELDS, *(field for _, field in staged), Field("reward", (), np.float64)]
        self._plan, self._unset = Block(staged, (lanes,), frames, 3 * lanes).plan, np.zeros(lanes, bool)
        self._shapes, exact = [(lanes, *field.shape) for field in self.fields], [field.dtype for field in self.fields]
        self._dtypes = [[*exact[:-1], np.dtype(np.float32)], exact]
        self._blocks: dict[tuple[Any, ...], Block] = {}

    def __len__(self) -> int:
        return int(self.held.sum())

    @property
    def held(self) -> np.ndarray:
        return self.cursor[COUNT] - self.cursor[OLDEST]

    def any_held(self) -> bool:
        return self.cursor.item(COUNT, 0) > self.cursor.item(OLDEST, 0) or len(self) > 0

    def check_like(self, obs: Nest, action: np.ndarray, name: str) -> None:
        """Refuse examples whose fields differ from this store's by more than a number's width."""
        mine, theirs = (
            {path: f"{'float' if leaf.dtype.kind == 'f' else 'integer'} {list(leaf.shape[1:])}" for path, leaf in found}
            for found in (
                nest.named_leaves({"obs": self.obs.example(), "action": self.columns.example()["action"]}),
                nest.named_leaves({"obs": obs, "action": action}),
            )
        )
        for path in mine | theirs:
            if mine.get(path) != theirs.get(path):
                raise SettingError(
                    f"{path} is {mine.get(path, 'missing')} in {name}, but {theirs.get(path, 'missing')} in the "
                    "environment: their spaces must match"
                )

    def write(
        self,
        obs: Nest,
        action: Any,
        reward: Any,
        next_obs: Nest,
        terminated: Any,
        truncated: Any,
        extras: dict[str, Any],
        targets: np.ndarray | None = None,
    ) -> None:
        """Add row `i` to lane `targets[i]` (default: `i`; -1 skips it). Bad input changes nothing."""
        if self.plain and not extras:
            values = [terminated, truncated, self._unset, obs, next_obs, action, reward]
        else:
            pairs = zip(self.obs.flatten(obs), self.obs.flatten(next_obs), strict=True)
            columns = self.columns.flatten({"action": action, **extras})
            values = [terminated, truncated, self._unset, *(leaf for pair in pairs for leaf in pair), *columns, reward]
        targets = self.all_lanes if targets is None else targets
        fault = self._write(values, targets)
        if not fault:
            return
        if fault == kernels.NO_ROOM:
            self._grow_starts(self.lanes + len(targets))
            fault = self._write(values, targets)
        if fault % 4 == kernels.BAD_REWARD:
            raise ValueError(f"reward of environment {targets[fault // 4]} is not a finite float32")
        if fault:
            raise ValueError(
                f"next_obs of environment {targets[fault // 4]} is not obs shifted by one frame along the first axis, "
                f"as frame_stack={self.frames} requires"
            )

    def cut(self) -> np.ndarray:
        """Truncate every open episode at its newest step. Gives the index of each lane's newest step."""
        newest = self.cursor[WRITTEN][self.held > 0]
        slots = self.host_slots(newest)
        self.marks[slots[self.marks[slots, FLAGS] & kernels.TERMINATED == 0], FLAGS] |= TRUNCATED
        self._publish(slots)
        return newest

    def open_steps(self) -> np.ndarray:
        """For each lane, the held steps of an episode that has not ended."""
        marks = self.marks[self.host_slots(self.cursor[WRITTEN])]
        ended = marks[:, FLAGS] & (kernels.TERMINATED | TRUNCATED) != 0
        return np.where(ended, 0, np.minimum(marks[:, AGE] + 1, self.held))

    def release(self, steps: np.ndarray) -> None:
        """Stop holding the oldest `steps` of each lane."""
        self.cursor[OLDEST] += steps
        self._publish(self.all_lanes[:0])

    def grow(self, keep: int) -> None:
        payload, marks, size = self.payload, self.marks, self.size
        self._allocate_ring(keep)
        for lane, count in enumerate(self.cursor[COUNT]):
            t = np.arange(max(count - size, 0), count)
            old, new = lane * size + t % size, lane * self.size + t % self.size
            self.payload[new], self.marks[new] = payload[old], marks[old]
        self._publish(np.arange(len(self.marks)))

    def draw(self, fractions: np.ndarray) -> Rows:
        """Uniform indices. They need only the cursor, so a device gets them ready-made, in place of the fractions."""
        index = kernels.draw(fractions, self.cursor)
        return index if self.on_host else nest.to_device(index, self.device)

    def host_slots(self, index: np.ndarray) -> np.ndarray:
        return kernels.slots_of(index, self.cursor[COUNT], self.cursor[OLDEST], self.size)

    def slots_of(self, index: Rows) -> Rows:
        """A tensor for a tensor, an array for an array."""
        if type(index) is np.ndarray:
            return self.host_slots(index)
        return torch.from_numpy(self.host_slots(index.numpy()))

    def index_of(self, slots: Rows) -> Rows:
        return kernels.index_of(slots, self.cursor[COUNT], self.cursor[OLDEST], self.size)

    def window(self, index: Tensor, before: int, after: int, rows: int, across: bool = False) -> Window:
        *arrays, flags = kernels.window(self.marks, self.cursor, index.numpy(), before, after, rows, across)
        return Window(*map(torch.from_numpy, (*arrays, flags[0], flags[1], flags[2], flags[3])))

    def gather(
        self, slots: Tensor | None = None, obs_at: Tensor | None = None, next_obs_at: Tensor | None = None
    ) -> tuple[dict[str, Any], Nest, Nest]:
        """The columns at `slots` and the observations at two sets of addresses, all of one shape."""
        given = [place for place in (slots, obs_at, next_obs_at) if place is not None]
        wanted = slots is not None, obs_at is not None, next_obs_at is not None
        block = self._block(tuple(given[0].shape), wanted)
        arrays = [np.ascontiguousarray(place.numpy()).reshape(-1, block.columns) for place in given]
        places = arrays[0], arrays[int(wanted[STEP] and wanted[OBS])], arrays[-1]  # One not wanted is never read.
        ring = self.payload, self.marks, self.starts, self.size, self.frames, block.plan
        return self._split(block.fill(kernels.gather, (*ring, *places)), wanted)

    def nstep(self, index: np.ndarray, n: int, gamma: float) -> tuple[tuple[dict[str, Any], Nest, Nest], np.ndarray]:
        """Columns, obs and next_obs of the n-step window at each index, and the `sums` of `kernels.nstep`."""
        block, sums = self._block(index.shape, _ALL), np.empty((3, len(index)), np.float32)
        ring = self.payload, self.marks, self.starts, self.cursor, self.frames, block.plan
        return self._split(block.fill(kernels.nstep, (*ring, index, min(n, self.size), gamma, sums)), _ALL), sums

    def steps(self, window: Window, obs: bool = True, next_obs: bool = True) -> Steps:
        """The steps of a window. Observations that nobody will read can be left out."""
        next_obs_at = 2 * window.slots + 1 if next_obs else None
        extras, observations, successors = self.gather(window.slots, window.addresses if obs else None, next_obs_at)
        action, log_prob, value = extras.pop("action"), extras.pop("log_prob", None), extras.pop("value", None)
        return Steps(observations, action, window.reward, successors, *window[3:], extras, log_prob, value)

    def state_dict(self) -> dict[str, Any]:
        """Views of the filled part, so that saving copies nothing."""
        filled = [slice(lane * self.size, lane * self.size + min(count, self.size)) for lane, count in self._counts()]
        used = int((self.marks[:, FLAGS] >> LINK_SHIFT).max())
        return {
            "obs": self.obs.example(),
            "columns": self.columns.example(),
            "keep": self.keep,
            "cursor": self.cursor.copy(),
            "marks": [self.marks[part] for part in filled],
            "newest": nest.to_numpy(self.newest),
            "starts": nest.to_numpy(self.starts[:used]),
            **self._payload_state(filled),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.cursor[:] = state["cursor"]
        for lane, marks in enumerate(state["marks"]):
            self.marks[lane * self.size :][: len(marks)] = marks
        self.newest[:] = self._native(state["newest"])
        self._grow_starts(len(state["starts"]) + 1)
        self.starts[: len(state["starts"])] = self._native(state["starts"])
        unused = np.setdiff1d(np.arange(len(self.starts)), (self.marks[:, FLAGS] >> LINK_SHIFT) - 1)
        self.free[: len(unused) + 1] = [len(unused), *unused[::-1]]
        self._load_payload(state)
        self._publish(np.arange(len(self.marks)))

    def _counts(self) -> list[tuple[int, int]]:
        return list(enumerate(self.cursor[COUNT].tolist()))

    def _payload_state(self, filled: list[slice]) -> dict[str, Any]:
        return {"payload": [nest.to_numpy(self.payload[part]) for part in filled]}

    def _load_payload(self, state: dict[str, Any]) -> None:
        if "payload" not in state:
            raise SettingError(f"the checkpoint's steps are in {state['file']}: resume with buffer.storage=memmap")
        for lane, rows in enumerate(state["payload"]):
            self.payload[lane * self.size :][: len(rows)] = self._native(rows)

    def _allocate_ring(self, keep: int) -> None:
        self._allocate_marks(keep)
        self.payload = self._allocate(len(self.marks), self.columns.stop)

    def _allocate_marks(self, keep: int) -> None:
        slots = self.lanes * (keep + self.frames)
        for place, needed, available in self._room(slots):
            if needed > available:
                raise SettingError(
                    f"buffer.capacity={keep * self.lanes:,} needs {readable_size(needed)} of {place}, and "
                    f"{readable_size(available)} is available. Lower it, or see buffer.storage"
                )
        if slots > MAX_SLOTS:
            raise SettingError(f"buffer.capacity={keep * self.lanes:,} is above the limit of {MAX_SLOTS:,} steps")
        self.keep, self.size = keep, keep + self.frames
        self.marks = np.zeros((slots, 3), np.int32)

    def _room(self, slots: int) -> list[tuple[str, int, int]]:
        return [("memory", slots * (self.columns.stop + MARK_BYTES), psutil.virtual_memory().available)]

    def _allocate(self, rows: int, width: int) -> Any:
        return np.zeros((rows, width), np.uint8)

    def _native(self, rows: np.ndarray) -> Any:
        return rows

    def _publish(self, slots: np.ndarray) -> None:
        """The cursor, and the marks at `slots`, have changed."""

    def _grow_starts(self, at_least: int) -> None:
        old, unused = self.starts, self.free[1 : self.free[0] + 1]
        rows = len(old) + max(at_least, len(old) // 4)
        self.starts = self._allocate(rows, old.shape[1])
        self.starts[: len(old)] = old
        # Low rows are used first, so that untouched pages cost no memory.
        unused = np.concatenate([np.arange(rows - 1, len(old) - 1, -1), unused])
        self.free = np.zeros(rows + 1, np.int64)
        self.free[0], self.free[1 : len(unused) + 1] = len(unused), unused

    def _staged_fields(self) -> list[tuple[int, Field]]:
        fields = []
        for field in self.obs.fields:
            successor = Field(f"next_{field.name}", field.shape, field.dtype, field.offset, self.frames)
            fields += [(OBS, field), (NEXT_OBS, successor)]
        return fields + [(STEP, field) for field in self.columns.fields]

    def _write(self, values: list[Any], targets: np.ndarray) -> int:
        """`values` are those of `fields`. Arrays that are just right, as most are, go to the kernel unconverted."""
        plan, rows = self._plan, len(targets)
        try:
            if len(values) == 7:  # The usual number. Spelling it out saves a tenth of the whole add.
                a, b, c, d, e, f, g = values
                shapes = [a.shape, b.shape, c.shape, d.shape, e.shape, f.shape, g.shape]
                dtypes = [a.dtype, b.dtype, c.dtype, d.dtype, e.dtype, f.dtype, g.dtype]
            else:
                shapes, dtypes = [value.shape for value in values], [value.dtype for value in values]
            right = shapes == self._shapes and dtypes in self._dtypes and rows == self.lanes
            joined = b"".join(values) if right else None
        except (AttributeError, TypeError):
            joined = None
        if joined is None:
            plan = plan if rows == self.lanes else Block(self._staged_fields(), (rows,), self.frames, 3 * rows).plan
            values[2] = np.zeros(rows, bool)
            conformed = (field.conform(value, rows) for field, value in zip(self.fields, values, strict=True))
            joined = b"".join(array.tobytes() for array in conformed)
        return kernels.write(
            joined,
            plan,
            targets,
            self.payload,
            self.marks,
            self.cursor,
            self.starts,
            self.free,
            self.newest,
            self.frames,
        )

    def _fields(self, wanted: tuple[bool, bool, bool]) -> list[tuple[int, Field]]:
        layouts = (STEP, self.columns), (OBS, self.obs), (NEXT_OBS, self.obs)
        return [(kind, field) for kind, layout in layouts if wanted[kind] for field in layout.fields]

    def _block(self, shape: tuple[int, ...], wanted: tuple[bool, bool, bool]) -> Block:
        if (block := self._blocks.get((shape, wanted))) is None:
            if len(self._blocks) > 64:
                self._blocks.clear()
            block = self._blocks[shape, wanted] = Block(self._fields(wanted), shape, self.frames)
        return block

    def _split(self, leaves: list[Tensor], wanted: tuple[bool, bool, bool]) -> tuple[dict[str, Any], Nest, Nest]:
        if self.plain and wanted[STEP]:
            return {"action": leaves[0]}, leaves[1] if wanted[OBS] else None, leaves[-1] if wanted[NEXT_OBS] else None
        parts = []
        for kind, layout in enumerate((self.columns, self.obs, self.obs)):
            parts.append(layout.build(leaves) if wanted[kind] else None)
            leaves = leaves[len(layout.fields) * wanted[kind] :]
        return parts[0] or {}, parts[1], parts[2]
