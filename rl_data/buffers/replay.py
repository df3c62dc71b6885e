"""What the two replay buffers share: choosing rows, priorities and demonstrations."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import Steps
from rl_data.buffers.base import Buffer
from rl_data.buffers.demonstrations import checked_episodes, join
from rl_data.buffers.prioritized import Prioritized
from rl_data.nest import Nest, Rows
from rl_data.settings import SettingError, count, within
from rl_data.storage import kernels
from rl_data.storage.states import States
from rl_data.storage.store import Store
from rl_data.storage.tree import DeviceTree, Tree

_REALS = torch.float64, torch.float32


@dataclass
class Part:
    """The live steps, or the demonstrations: a ring of their own, so nothing overwrites or runs out of them."""

    store: Store
    tree: Tree | None  # Without one, every held step is drawable and equally likely.
    states: States | None = None

    @property
    def mass(self) -> float:
        return len(self.store) if self.tree is None else self.tree.total

    @property
    def empty(self) -> bool:
        return not self.store.any_held() if self.tree is None else self.tree.empty


@dataclass
class Draw:
    """Rows chosen from each part, demonstrations first. `masses` is None unless priorities are used."""

    rows: list[tuple[Part, Tensor]]
    index: Tensor
    masses: Rows | None


class Replay(Buffer):
    """A demonstration's `index` is negative: the bitwise complement of its index in its own ring."""

    shape = (0, 1, 1)  # burn_in, length and stride of what is drawn
    cross_episodes = False
    replace = True

    def __init__(self, capacity: int, sampler: Prioritized | None, **options: Any) -> None:
        super().__init__(**options)
        if sampler is not None and not isinstance(sampler, Prioritized):
            raise SettingError(f"sampler must be Prioritized(...), or None for uniform draws; got {sampler!r}")
        self.capacity, self.sampler = count("capacity", capacity), sampler
        self.live: Any = None
        self.demos: Any = None
        self.demo_share: float | None = None
        self.demo_bonus = 0.0
        self.skipped_priorities: Any = 0

    def add_demonstrations(self, episodes: Iterable[Any], *, share: float | None = None, bonus: float = 0.0) -> None:
        """Hold `episodes` for good, within `capacity`. Call it once, before `add`.

        Args:
            episodes: mappings or objects with `observations` (one more than the steps), `actions`, `rewards`,
                `terminations` and `truncations`, as in Minari. An episode with an open end counts as truncated.
            share: this part of each batch is demonstrations. By default they are drawn like any other row.
            bonus: added to a demonstration's error before it becomes a priority.
        """
        if self.store is not None or self.demos:
            raise SettingError("add_demonstrations must be called once, before the first add")
        if bonus and self.sampler is None:
            raise SettingError("a demonstration bonus needs sampler=prioritized; use share with uniform draws")
        share, bonus = None if share is None else within("share", share), within("bonus", bonus, 0, math.inf)
        checked = checked_episodes(episodes)
        total = sum(len(step[2]) for step in checked)
        if total > self.capacity:
            raise SettingError(f"the {total:,} demonstration steps do not fit in buffer.capacity={self.capacity:,}")
        part = self._make_part(self._make_store(checked[0][0], {"action": checked[0][1]}, 1, total))
        for number, step in enumerate(checked):
            before = len(part.store)
            try:
                part.store.write(*step, {}, np.zeros(len(step[2]), np.int64))  # type: ignore[call-arg]
            except ValueError as error:
                raise SettingError(f"demonstration episode {number}: {error}") from None
            self._renew(part, np.arange(before, len(part.store)))
        if part.empty:
            raise SettingError(f"the {total:,} demonstration steps are too few for one sequence")
        self.demos, self.demo_share, self.demo_bonus = part, share, bonus

    def can_serve(self, batch_size: int) -> bool:
        if not self.replace:
            return len(self) >= batch_size
        return bool(self.demos) or (self.store is not None and not self.live.empty)

    def sample(self, batch_size: int, estimator: Any, agent: Any = None) -> Any:
        raise NotImplementedError

    def sample_many(self, batches: int, batch_size: int, estimator: Any, agent: Any) -> list[Any]:
        """At least one of the next `batches` batches: more where drawing them at once changes nothing."""
        return [self.sample(batch_size, estimator, agent)]

    def update_priorities(self, index: Any, errors: Any) -> None:
        """Set the priorities of `batch.index`. Rows overwritten since are skipped; without a sampler, all are.

        NaN or infinity raises `ValueError` and changes nothing. On a device, where that check would wait, such rows
        are skipped and `check_priorities` raises later.
        """
        if self.sampler is None:
            return
        store = (self.demos if self.store is None else self.live).store
        index, errors = _as_tensor(index, (torch.int64,), store), _as_tensor(errors, _REALS, store)
        errors = self._reduce(index, errors)
        if index.ndim != 1 or errors.shape != index.shape:
            raise ValueError(f"priorities have shape {list(errors.shape)}, but index has {list(index.shape)}")
        if not store.on_host:
            self.skipped_priorities = self.skipped_priorities + (~errors.isfinite()).sum()
        else:
            index, errors = index.numpy(), errors.numpy()
            if np.count_nonzero(finite := np.isfinite(errors)) < len(finite):
                raise ValueError(f"priorities must be finite; row {finite.argmin()} is {errors[finite.argmin()]}")
        alpha, eps = self.sampler.alpha, self.sampler.eps
        if self.store is not None:
            self.live.tree.update(self.store.slots_of(index), errors, eps, alpha)
        if self.demos:
            self.demos.tree.update(self.demos.store.slots_of(~index), errors, eps + self.demo_bonus, alpha)

    def check_priorities(self) -> None:
        skipped, self.skipped_priorities = int(self.skipped_priorities), 0
        if skipped:
            raise ValueError(f"priorities must be finite; {skipped} were NaN or infinite, and were skipped")

    def cut(self) -> None:
        if self.store is not None:
            self._renew(self.live, self.store.cut())

    def settings(self) -> dict[str, Any]:
        sampler = "uniform" if self.sampler is None else f"prioritized with alpha={self.sampler.alpha}"
        return {**super().settings(), "buffer.capacity": self.capacity, "sampler": sampler}

    def _stores(self) -> list[Store]:
        return ([self.demos.store] if self.demos else []) + super()._stores()

    def _reduce(self, index: Tensor, errors: Tensor) -> Tensor:
        return errors

    def _open(self, obs: Nest, columns: dict[str, Any], lanes: int) -> None:
        demos = len(self)
        keep, needed = (self.capacity - demos) // lanes, self.shape[0] + self.shape[1]
        if keep < needed:
            raise SettingError(
                f"buffer.capacity={self.capacity:,}{f', less {demos:,} demonstration steps,' * bool(demos)} leaves "
                f"{keep} steps for each of {lanes} environments, and one {'sequence' if needed > 1 else 'step'} needs "
                f"{needed}. Raise it to {needed * lanes + demos:,} or more"
            )
        state = columns.pop("state", None)
        store = self._make_store(obs, columns, lanes, keep)
        if self.demos:
            self.demos.store.check_like(store.obs.example(), store.columns.example()["action"], "the demonstrations")
        self.store, self.live = store, self._make_part(store, state)

    def _make_part(self, store: Store, state: Nest = None) -> Part:
        tree = None
        if self.sampler is not None or self.sequential:
            tree = Tree(len(store.marks)) if store.on_host else DeviceTree(len(store.marks), store.device)
        return Part(store, tree, None if state is None else States(state, len(store.marks), store.device))

    def _write(self, targets: np.ndarray | None, step: tuple[Any, ...], extras: dict[str, Any]) -> None:
        part, store = self.live, self.store
        if part.tree is None and part.states is None:
            store.write(*step, extras, targets)
            self.bare = True
            return
        states = part.states and part.states.check(extras.pop("state", None), store.lanes)
        store.write(*step, extras, targets)
        active = slice(None) if targets is None else targets >= 0
        index = store.cursor[kernels.WRITTEN][active]
        begins = self._renew(part, index)
        if states:
            part.states.put(store.host_slots(index), begins, [leaf[active] for leaf in states])

    def _renew(self, part: Part, index: np.ndarray) -> np.ndarray:
        ring = part.store.marks, part.store.cursor
        expired, complete, begins = kernels.sequence_events(
            *ring, index, self.shape, self.cross_episodes, part.store.keep
        )
        if part.tree is not None:
            part.tree.renew(expired, complete)
        return begins

    def _ready_for(self, batch_size: int) -> int:
        if type(batch_size) is not int or batch_size < 1:
            batch_size = count("batch_size", batch_size)
        if not self.can_serve(batch_size):
            if not self.replace:
                raise ValueError(f"cannot draw {batch_size} steps without replacement: the buffer holds {len(self)}")
            reason = "no sequence is complete yet" if len(self) else "the buffer is empty"
            raise ValueError(f"nothing is ready to draw: {reason}. Add more steps first")
        return batch_size

    def _draw(self, batch_size: int) -> Draw:
        batch_size = self._ready_for(batch_size)
        if not self.demos:
            found, masses = self._choose(self.live, batch_size)
            index = nest.as_tensor(found)
            return Draw([(self.live, index)], index, masses)
        demos = self._count_demos(batch_size)
        parts = [(part, rows) for part, rows in ((self.demos, demos), (self.live, batch_size - demos)) if rows]
        chosen: Any = [(part, rows, *map(nest.as_tensor, self._choose(part, rows))) for part, rows in parts]
        index = torch.cat([~index if part is self.demos else index for part, _, index, _ in chosen])
        masses = None
        if self.sampler is not None:
            # Weights correct the priorities within each part. A fixed share is meant, and is not undone.
            fixed = self.demo_share is not None
            scales = [len(part.store) / part.tree.sums[-1] if fixed else 1.0 for part, _ in parts]
            masses = torch.cat([found[3] * scale for found, scale in zip(chosen, scales, strict=True)])
        return Draw([(part, index) for part, _, index, _ in chosen], index, masses)

    def _count_demos(self, batch_size: int) -> int:
        if self.store is None or self.live.empty:
            return batch_size
        if self.demo_share is not None:
            return round(self.demo_share * batch_size)
        demos, live = self.demos.mass, self.live.mass
        if not self.replace:
            return int(self.rng.hypergeometric(demos, live, batch_size))
        return int(self.rng.binomial(batch_size, demos / (demos + live)))

    def _choose(self, part: Part, rows: int) -> tuple[Rows, Rows | None]:
        if part.tree is not None:
            slots, masses = part.tree.find(self.rng.random(rows))
            return part.store.index_of(slots), masses if self.sampler else None
        if self.replace:
            fractions = self.rng.random(rows)
        else:
            fractions = (self.rng.choice(len(part.store), rows, replace=False) + 0.5) / len(part.store)
        return part.store.draw(fractions), None

    def _read(self, draw: Draw, read: Callable[[Part, Tensor], Any], axis: int) -> Any:
        """`read` of each part's rows, joined along the batch axis."""
        if len(draw.rows) == 1:
            return read(*draw.rows[0])
        demos, live = draw.rows
        return join(read(*demos), read(*live), len(demos[1]), axis)

    def _weights(self, draw: Draw) -> Tensor:
        if self.sampler is not None and draw.masses is not None:
            return self.sampler.weights(draw.masses)
        return torch.ones_like(draw.index, dtype=torch.float32)

    def _flag_demos(self, steps: Steps, draw: Draw) -> None:
        steps.replayed = True
        if self.demos:
            steps.extras["demo"] = steps.valid & (draw.index < 0)

    def _state(self) -> dict[str, Any]:
        parts = {"live": self.live if self.store is not None else None, "demos": self.demos}
        state: dict[str, Any] = {"rng": self.rng.bit_generator.state, "demo": (self.demo_share, self.demo_bonus)}
        for name, part in parts.items():
            state[name] = part and {
                key: None if held is None else held.state_dict() for key, held in vars(part).items()
            }
        return state

    def _load(self, state: dict[str, Any]) -> None:
        self.live, self.demos = (state[name] and self._load_part(state[name]) for name in ("live", "demos"))
        self.store, self.bare = self.live and self.live.store, False
        self.rng.bit_generator.state, (self.demo_share, self.demo_bonus) = state["rng"], state["demo"]

    def _load_part(self, saved: dict[str, Any]) -> Part:
        store = self._load_store(saved["store"])
        part = self._make_part(store, saved["states"] and saved["states"]["example"])
        if part.states:
            part.states.load_state_dict(saved["states"])
        if part.tree:
            # A memmap store may have lost its oldest steps, and with them the first rows of some items.
            slots = saved["tree"]["slots"].astype(np.int64)
            index = kernels.index_of(slots, store.cursor[kernels.COUNT], store.cursor[kernels.OLDEST], store.size)
            before = np.minimum(store.marks[slots, kernels.AGE], self.shape[0])
            intact = store.host_slots(index - (self.shape[0] if self.cross_episodes else before) * store.lanes) >= 0
            part.tree.load_state_dict(nest.apply(lambda leaf: leaf[intact], saved["tree"]))
        return part


def _as_tensor(values: Any, dtypes: tuple[torch.dtype, ...], store: Store) -> Tensor:
    if not isinstance(values, Tensor):
        values = torch.from_numpy(np.array(values))
    if values.requires_grad or not (store.on_host and values.is_cpu):
        values = nest.to_device(values.detach(), store.device)
    return (values if values.dtype in dtypes else values.to(dtypes[0])).contiguous()
