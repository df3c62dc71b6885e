"""What the two replay buffers share: choosing rows, priorities and demonstrations."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import Sequences, Steps, Transitions
from rl_data.buffers.base import Buffer
from rl_data.buffers.demonstrations import Episode, checked_episodes, join, like_live, same_episodes
from rl_data.buffers.part import Items, Part
from rl_data.buffers.prioritized import Prioritized
from rl_data.devices import widest_float
from rl_data.nest import Nest, Rows
from rl_data.protocols import State
from rl_data.returns.protocol import Estimator
from rl_data.settings import SettingError, count, within
from rl_data.storage.damage import expect
from rl_data.storage.layout import DoesNotFit, Schema
from rl_data.storage.payload.ram import Ram
from rl_data.storage.room import require_draw_room
from rl_data.storage.store import Step, Store
from rl_data.transfer import Deferred, settle

MAX_BATCH_SIZE = 2**31 - 1
_SMALL_BATCH = 1024  # Single steps up to this many are drawn without asking for room.


@dataclass
class Draw:
    """Rows chosen from each part, demonstrations first. `masses` is None unless priorities are used."""

    rows: list[tuple[Part, Tensor]]
    index: Tensor
    masses: Rows | None


class Replay(Buffer):
    """A buffer that keeps its steps until newer ones overwrite them. See `Buffer` for the other options.

    A demonstration's `index` is negative: the bitwise complement of its index in its own ring.

    Args:
        capacity: steps held, demonstrations included. The live ones are split evenly over the environments.
        sampler: `Prioritized(...)`, or None for uniform draws.
    """

    cross_episodes = False
    replace = True

    def __init__(
        self,
        capacity: int,
        sampler: Prioritized | None,
        *,
        frame_stack: int | None = 1,
        seed: int | None = None,
        steps: bool = False,
        storage: str = "auto",
        directory: str | Path | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__(
            frame_stack=frame_stack, seed=seed, steps=steps, storage=storage, directory=directory, device=device
        )
        if sampler is not None and not isinstance(sampler, Prioritized):
            raise SettingError(f"sampler must be Prioritized(...), or None for uniform draws; got {sampler!r}")
        self.capacity = count("capacity", capacity)
        self.sampler = sampler
        self.live: Part | None = None
        self.demos: Part | None = None
        self.demo_share: float | None = None
        self.demo_bonus = 0.0
        self.skipped_priorities: Tensor | int = 0
        self._items = Items()
        self._environment: Schema | None = None  # From `check_demonstrations`.

    @property
    def shape(self) -> tuple[int, int, int]:
        """The burn-in, length and stride of what is drawn."""
        return self._items[:3]

    def add_demonstrations(
        self, episodes: Iterable[Episode], *, share: float | None = None, bonus: float = 0.0
    ) -> None:
        """Hold `episodes` for good, within `capacity`. Call it once, before `add`.

        Args:
            episodes: mappings or objects with `observations` `[T + 1, ...]`, and `actions`, `rewards`, `terminations`
                and `truncations` `[T, ...]`, as in Minari. An episode with an open end counts as truncated.
            share: this part of each batch is demonstrations. By default they are drawn like any other row.
            bonus: added to a demonstration's error before it becomes a priority.
        """
        if self.store is not None or self.demos:
            raise SettingError("add_demonstrations must be called once, before the first add")
        if bonus and self.sampler is None:
            raise SettingError("a demonstration bonus needs sampler=prioritized; use share with uniform draws")
        share = None if share is None else within("share", share)
        bonus = within("bonus", bonus, 0, math.inf)
        checked = checked_episodes(episodes)
        total = sum(len(step[2]) for step in checked)
        if total > self.capacity:
            raise SettingError(f"the {total:,} demonstration steps do not fit in buffer.capacity={self.capacity:,}")
        # Until a run has chosen its device, touching any would start it in every process.
        place = Ram() if self.storage == "device" and self.device is None else self._place()
        schema = Schema(checked[0][0], {"action": checked[0][1]}, self.frame_stack)
        part = Part.around(Store(schema, 1, total, place), self._items, self._has_tree)
        for number, step in enumerate(checked):
            before = len(part.store)
            try:
                part.store.write(step, {}, np.zeros(len(step[2]), np.int64))
            except ValueError as error:
                raise SettingError(f"demonstration episode {number}: {error}") from None
            part.renew(np.arange(before, len(part.store)))
        if part.empty:
            raise SettingError(f"the {total:,} demonstration steps are too few for one sequence")
        self.demos = part
        self.demo_share = share
        self.demo_bonus = bonus

    def check_demonstrations(self, obs: Nest, action: np.ndarray) -> np.ndarray:
        """Refuse demonstrations unlike the environment's `obs` and `action`, `[rows, ...]`, and take on their dtypes.

        Batches then have the same dtypes before the first live step as after it. Gives the demonstrations' actions,
        `[steps, ...]`, so that the caller can check their values.
        """
        if self.demos is None:
            return action[:0]
        with self._all_or_nothing():
            self._environment = Schema(obs, {"action": action}, self.frame_stack)
            self.demos = self._in_batch_dtypes(self.demos)
        store = self.demos.store  # Its one lane is full, so a step's index is its slot.
        return nest.to_numpy(store.gather(torch.arange(len(store), device=store.device))[0]["action"])

    def can_serve(self, batch_size: int) -> bool:
        """Whether `sample(batch_size, ...)` would give a batch now."""
        live = self.live
        if self.replace:
            return (live is not None and not live.empty) or self.demos is not None
        if self.demos is None or self.demo_share is None or live is None or live.empty:
            return len(self) >= batch_size
        demos = round(self.demo_share * batch_size)
        return demos <= len(self.demos.store) and batch_size - demos <= len(live.store)

    @abstractmethod
    def sample(self, batch_size: int, estimator: Estimator, agent: object = None) -> Transitions | Sequences:
        """Draw a batch, with the targets of `estimator`. `agent` is for an estimator that needs its values."""

    def sample_many(
        self, batches: int, batch_size: int, estimator: Estimator, agent: object
    ) -> Sequence[Transitions | Sequences]:
        """At least one of the next `batches` batches: more where drawing them at once changes nothing."""
        return [self.sample(batch_size, estimator, agent)]

    def update_priorities(self, index: Nest, errors: Nest) -> None:
        """Set the priorities of `batch.index` from `errors`, both `[B]`. A sequence's errors may be `[T, B]`.

        Rows overwritten since are skipped; without a sampler, all are. NaN or infinity raises `ValueError` and changes
        nothing. On a device, where that check would wait, such rows are skipped and `check_priorities` raises later.
        """
        sampler = self.sampler
        part = self.live or self.demos
        if sampler is None or part is None:
            return
        store = part.store
        chosen: Rows = _as_tensor(index, (torch.int64,), store)
        values: Rows = self._reduce(chosen, _as_tensor(errors, (widest_float(store.device), torch.float32), store))
        if chosen.ndim != 1 or values.shape != chosen.shape:
            raise ValueError(f"priorities have shape {list(values.shape)}, but index has {list(chosen.shape)}")
        if store.on_host:
            chosen = chosen.numpy()
            values = values.numpy()
            if np.count_nonzero(finite := np.isfinite(values)) < len(finite):
                raise ValueError(f"priorities must be finite; row {finite.argmin()} is {values[finite.argmin()]}")
        else:
            self.skipped_priorities = self.skipped_priorities + (~values.isfinite()).sum()
        if self.live and self.live.tree:
            self.live.tree.update(self.live.store.index.slots_of(chosen), values, sampler.eps, sampler.alpha)
        if self.demos and self.demos.tree:
            slots = self.demos.store.index.slots_of(~chosen)
            self.demos.tree.update(slots, values, sampler.eps + self.demo_bonus, sampler.alpha)

    def check_priorities(self) -> None:
        """Raise `ValueError` if a device has skipped priorities since the last call. It waits for the device."""
        settle(self.deferred())

    def deferred(self) -> list[Deferred]:
        """Also the check of priorities."""
        deferred = super().deferred()
        if isinstance(self.skipped_priorities, Tensor):
            deferred.append(Deferred(self.skipped_priorities, _refuse_skipped))
        self.skipped_priorities = 0
        return deferred

    def cut(self) -> None:
        """Truncate every open episode at its newest step."""
        if self.live is not None:
            self.live.renew(self.live.store.index.cut())

    def settings(self) -> dict[str, object]:
        """What must match for saved steps to mean the same."""
        sampler = "uniform" if self.sampler is None else f"prioritized with alpha={self.sampler.alpha}"
        return {**super().settings(), "buffer.capacity": self.capacity, "sampler": sampler}

    # Adding

    def _write(self, store: Store, targets: np.ndarray | None, step: Step, extras: dict[str, Nest]) -> None:
        live = self.live
        if live is not None and (live.tree or live.states):
            return live.write(step, extras, targets)
        store.write(step, extras, targets)
        self._bare_store = store

    def _open(self, obs: Nest, columns: dict[str, Nest], lanes: int) -> Store:
        demos = len(self)
        keep = (self.capacity - demos) // lanes
        needed = self._items.burn_in + self._items.length
        if keep < needed:
            raise SettingError(
                f"buffer.capacity={self.capacity:,}{f', less {demos:,} demonstration steps,' * bool(demos)} leaves "
                f"{keep} steps for each of {lanes} environments, and one {'sequence' if needed > 1 else 'step'} needs "
                f"{needed}. Raise it to {needed * lanes + demos:,} or more"
            )
        if demos and "demo" in columns:
            raise SettingError("an extra cannot be named 'demo': that flags the demonstrations' rows. Rename it")
        state = columns.pop("state", None)
        schema = Schema(obs, columns, self.frame_stack)
        if self.demos is not None:
            self.demos.store.schema.check_like(schema, "the demonstrations")
        if self._environment is not None:
            schema = schema.typed_like(self._environment)
        store = Store(schema, lanes, keep, self._place())
        self._hold(Part.around(store, self._items, self._has_tree, state))
        self._settle()
        return store

    def _widen(self, store: Store, action: Nest, extras: dict[str, Nest]) -> Store:
        if self.live is not None and self.live.states is not None:
            extras = dict(extras)
            self._hold(self.live.with_room_for(extras.pop("state", None)))
        return super()._widen(store, action, extras)

    def _use(self, store: Store) -> Store:
        self._hold(self.live and replace(self.live, store=store))
        return store

    def _hold(self, live: Part | None) -> None:
        self.live = live
        self.store = None if live is None else live.store
        self._bare_store = None

    def _settle(self) -> None:
        if self.live is not None and self._misplaced(self.live.store):
            self._hold(self.live.rebuilt(self.live.store.schema, self._place()))
        if self.demos is not None:
            self.demos = self._in_batch_dtypes(self.demos)
            if self._misplaced(self.demos.store):
                self.demos = self.demos.rebuilt(self.demos.store.schema, self._place())

    def _in_batch_dtypes(self, demos: Part) -> Part:
        """`demos` in the dtypes of the live steps, or before there are any, in the environment's."""
        model = self._environment if self.live is None else self.live.store.schema
        if model is None:
            return demos
        store = demos.store
        store.schema.check_like(model, "the demonstrations")
        schema = store.schema.typed_like(model).on(store.device)
        try:
            return demos if schema.has_dtypes_of(store.schema) else demos.rebuilt(schema, store.place)
        except DoesNotFit as error:
            raise SettingError(f"the demonstrations have values that the environment's steps cannot: {error}") from None

    @property
    def _has_tree(self) -> bool:
        return self.sampler is not None or self.sequential

    def _stores(self) -> list[Store]:
        return [part.store for part in (self.demos, self.live) if part is not None]

    # Drawing

    def _ready_for(self, batch_size: int) -> int:
        small = type(batch_size) is int and 0 < batch_size <= _SMALL_BATCH
        if not small:
            batch_size = count("batch_size", batch_size, maximum=MAX_BATCH_SIZE)
        if not self.can_serve(batch_size):
            if not self.replace:
                shared = "" if self.demo_share is None else f", and demos.share is {self.demo_share}"
                raise ValueError(
                    f"cannot draw {batch_size} steps without replacement: the buffer holds {len(self)}{shared}"
                )
            reason = "no sequence is complete yet" if len(self) else "the buffer is empty"
            raise ValueError(f"nothing is ready to draw: {reason}. Add more steps first")
        if not small:
            self._require_room(batch_size, 1, with_obs=True)
        return batch_size

    def _require_room(self, batch_size: int, rows: int, with_obs: bool) -> None:
        store = self._stores()[-1]
        schema = store.schema
        width = schema.read_width if with_obs else schema.width - schema.obs.stop
        require_draw_room(batch_size, rows, width, store.device)

    def _draw(self, batch_size: int) -> Draw:
        """`batch_size` must have passed `_ready_for`."""
        if self.demos is not None and self.demos.store.on_host and self.storage == "device":
            self._settle()  # No run has come to choose their device.
        demos = self._count_demos(batch_size)
        rows = []
        masses = []
        for part, wanted in ((self.demos, demos), (self.live, batch_size - demos)):
            if part is not None and wanted:
                found, own_masses = self._choose(part, wanted)
                rows.append((part, nest.as_tensor(found)))
                if own_masses is not None and part.tree and self.demo_share is not None:
                    # Weights correct the priorities within each part. A fixed share is meant, and is not undone.
                    own_masses = own_masses * (len(part.store) / part.tree.total)
                masses.append(own_masses)
        signed = [~index if part is self.demos else index for part, index in rows]
        if len(rows) == 1:
            return Draw(rows, signed[0], masses[0])
        return Draw(rows, torch.cat(signed), self.sampler and torch.cat([nest.as_tensor(each) for each in masses]))

    def _count_demos(self, batch_size: int) -> int:
        if self.demos is None:
            return 0
        if self.live is None or self.live.empty:
            return batch_size
        if self.demo_share is not None:
            return round(self.demo_share * batch_size)
        if not self.replace:
            return int(self.rng.hypergeometric(len(self.demos.store), len(self.live.store), batch_size))
        demos = self.demos.mass
        return int(self.rng.binomial(batch_size, demos / (demos + self.live.mass)))

    def _choose(self, part: Part, rows: int) -> tuple[Rows, Rows | None]:
        """The indices of `rows` items of `part`, and their masses if priorities are used."""
        index = part.store.index
        if part.tree is not None:
            slots, masses = part.tree.find(self.rng.random(rows))
            return index.index_of(slots), masses if self.sampler else None
        if self.replace:
            fractions = self.rng.random(rows)
        else:
            fractions = (self.rng.choice(len(index), rows, replace=False) + 0.5) / len(index)
        return index.draw(fractions), None

    def _read(self, draw: Draw, read: Callable[[Part, Tensor], Steps]) -> Steps:
        """`read` of each part's rows, side by side, in one layout whichever were drawn."""
        parts = [read(part, index) for part, index in draw.rows]
        if self.live is not None and draw.rows[0][0] is self.demos:
            parts[0] = like_live(parts[0], self.live)
        steps = parts[0] if len(parts) == 1 else join(*parts)
        steps.replayed = True
        if self.demos is not None:
            steps.extras["demo"] = steps.valid & (draw.index < 0)
        return steps

    def _weights(self, draw: Draw) -> Tensor:
        if self.sampler is not None and draw.masses is not None:
            return self.sampler.weights(draw.masses)
        return torch.ones_like(draw.index, dtype=torch.float32)

    def _reduce(self, index: Tensor, errors: Tensor) -> Tensor:
        return errors

    # Saving

    def _state(self) -> State:
        return {
            "demo": (self.demo_share, self.demo_bonus),
            "live": self.live and self.live.state_dict(),
            "demos": self.demos and self.demos.state_dict(),
        }

    def _load(self, state: State) -> None:
        given = self.demos
        self.demos = self._load_part(state["demos"])
        if given is None:
            share, bonus = state["demo"]
            self.demo_share = None if share is None else within("the saved demos.share", share)
            self.demo_bonus = within("the saved demos.bonus", bonus, 0, math.inf)
        elif self.demos is None or not same_episodes(given.store, self.demos.store):
            raise SettingError(
                f"cannot resume: the checkpoint has {'other' if self.demos else 'no'} demonstrations. Restore "
                "demos.dataset, or load the weights alone"
            )
        self._hold(self._load_part(state["live"]))
        demos = 0
        if self.demos is not None:
            demos = len(self.demos.store)
            index = self.demos.store.index
            expect(index.lanes == 1 and index.keep == demos and index.oldest[0] == 0, "demonstrations")
            expect(not self.demos.empty, "demonstrations")
        if self.store is not None:
            expect(self.store.index.keep == (self.capacity - demos) // self.store.lanes, "size")
        self._settle()

    def _load_part(self, saved: State | None) -> Part | None:
        if saved is None:
            return None
        expect((saved["tree"] is not None) == self._has_tree, "priorities")
        return Part.restored(self._load_store(saved["store"]), self._items, saved)


def _as_tensor(values: Nest, dtypes: tuple[torch.dtype, ...], store: Store) -> Tensor:
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    if tensor.requires_grad or not (store.on_host and tensor.is_cpu):
        tensor = nest.to_device(tensor.detach(), store.device)
    return (tensor if tensor.dtype in dtypes else tensor.to(dtypes[0])).contiguous()


def _refuse_skipped(skipped: int) -> None:
    if skipped:
        raise ValueError(f"priorities must be finite; {skipped} were NaN or infinite, and were skipped")
