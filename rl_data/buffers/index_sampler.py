"""Chooses the steps of a batch: how many are demonstrations, which steps, and in what order."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs, nest
from rl_data.buffers.partition import ItemSpec, Partition
from rl_data.buffers.prioritized import Prioritized
from rl_data.buffers.samplers import Held, Recent, Sampler, draw_uniformly
from rl_data.nest import Rows
from rl_data.settings import SettingError
from rl_data.storage.kernels import COUNT, OLDEST
from rl_data.storage.store import Store

Drawn = tuple[Rows, Tensor | None]  # `batch.index` of some rows, and their weights if those are not all 1.


class SampledIndices(NamedTuple):
    """The steps of a batch.

    Attributes:
        by_partition: the indices to read from each partition's own store, demonstrations first.
        order: `[B]`: the position of each batch row among those indices, concatenated. None for a single partition.
        index: `[B]`: `batch.index`.
        weight: `[B]`, or None if all weights are 1.
    """

    by_partition: list[tuple[Partition, Rows]]
    order: Tensor | None
    index: Rows
    weight: Tensor | None

    @classmethod
    def of(
        cls, index: Rows, num_demos: int, live: Partition | None, demos: Partition | None, weight: Tensor | None = None
    ) -> "SampledIndices":
        """The steps at `index`, `[B]`, of which `num_demos` are demonstrations."""
        if live is None or demos is None or num_demos in (0, len(index)):
            partition = demos if num_demos else live
            assert partition is not None
            return cls([(partition, ~index if num_demos else index)], None, index, weight)
        demos_first = (index >= 0).argsort(stable=True)
        grouped = index[demos_first]
        return cls([(demos, ~grouped[:num_demos]), (live, grouped[num_demos:])], demos_first.argsort(), index, weight)

    def await_next_episode(self) -> Tensor:
        """bool `[B]`: see `Partition.awaits_next_episode`."""
        waits = torch.cat([each.awaits_next_episode(nest.as_tensor(index)) for each, index in self.by_partition])
        return waits if self.order is None else waits[self.order]


class IndexSampler(NamedTuple):
    """Chooses indices for one draw. The random numbers come from the host, so every storage serves the same rows.

    Attributes:
        items: which steps can be served, or can start a sequence.
        tree: the name of the partitions' sum tree that knows those steps and their priorities. None if none is needed.
        share: gives the current fraction of demonstrations in a batch. None draws them like any other step.
        replace: whether uniform draws may repeat a step within a batch.
        shuffles: False puts the demonstrations first.
        needs_next_episode: whether to avoid an episode's last step until the next episode's first step is stored.
    """

    live: Partition | None
    demos: Partition | None
    items: ItemSpec
    tree: str | None
    sampler: Sampler | None
    share: Callable[[], float] | None
    replace: bool
    shuffles: bool
    needs_next_episode: bool

    def can_serve(self, size: int) -> bool:
        """Whether `choose(size, ...)` would succeed now."""
        if self.needs_next_episode and self.lacks_second_step():
            return False
        if self.replace:
            return self._has_any(self.live) or self._has_any(self.demos)
        held = [len(self._held(each)) if each and self._has_any(each) else 0 for each in (self.demos, self.live)]
        if not all(held) or self.share is None:
            return sum(held) >= size
        num_demos, num_live = _split_by_share(self.share, size)
        return num_demos <= held[0] and num_live <= held[1]

    def lacks_second_step(self) -> bool:
        """Whether some lane's only step awaits the next episode, so that no earlier step can be served for it."""
        rings = [each.store.index for each in (self.live, self.demos) if each and self.needs_next_episode]
        # `open_steps` forces a GPU sync, so it is called only while a lane has exactly one step.
        return any((ring.held == 1).any() and not ring.open_steps()[ring.held == 1].all() for ring in rings)

    def choose(self, size: int, rng: np.random.Generator, repeat: int) -> SampledIndices:
        """`repeat` batches of `size` rows, concatenated. Each has its own share and its own importance weights."""
        live, demos, *_ = self
        some = live or demos
        assert some is not None
        if not (live and demos) and (repeat == 1 or (self.sampler is None and self.replace)):
            index, weight = self._draw(some, repeat * size, rng)
            return SampledIndices.of(self._servable(some, index), 0 if live else len(index), live, demos, weight)
        indices: list[Tensor] = []
        weights = []
        positions = []
        total = total_demos = 0
        for _ in range(repeat):
            num_demos, num_live = self._split(size, rng)
            wanted = [(each, rows) for each, rows in ((demos, num_demos), (live, num_live)) if each and rows]
            for (partition, _), (index, weight) in zip(wanted, self._draw_together(wanted, rng), strict=True):
                indices.append(nest.as_tensor(self._servable(partition, index)))
                weights.append(ones_if_none(weight, index))
            arrange = partial(self._arrange, total, size, num_demos, num_live, rng)
            positions.append(graphs.from_host(arrange, some.store.device))
            total += num_demos + num_live
            total_demos += num_demos
        index = torch.cat(indices)
        by_partition, order, *_ = SampledIndices.of(index, total_demos, live, demos)
        kept = torch.cat(positions)
        weight = torch.cat(weights)[kept]
        if total > len(kept) and _is_prioritized(self.sampler):  # A dropped row may have had its batch's weight of 1.
            by_batch = weight.view(repeat, size)
            weight = (by_batch / by_batch.amax(1, keepdim=True)).flatten()
        return SampledIndices(by_partition, None if order is None else order[kept], index[kept], weight)

    def _split(self, size: int, rng: np.random.Generator) -> tuple[int, int]:
        """How many demonstrations and live steps to draw for one batch. See `_split_by_share` for their sum."""
        has_demos, has_live = graphs.depends_on(lambda: (self._has_any(self.demos), self._has_any(self.live)))
        if self.demos and not has_demos and self.share is not None and self.share():
            raise SettingError(
                f"share is {self.share():g}, but the demonstrations hold no sequence of {self.items.length} steps: "
                "shorten the length, or give this draw share=0"
            )
        if not (self.demos and self.live and has_demos and has_live):
            return (size, 0) if has_demos else (0, size)
        if self.share is not None:
            return graphs.depends_on(partial(_split_by_share, self.share, size))
        graphs.refuse("without a fixed share, the number of demonstrations in a batch varies")
        demo_mass = self._mass(self.demos)
        live_mass = self._mass(self.live)
        if self.replace:
            num_demos = int(rng.binomial(size, demo_mass / (demo_mass + live_mass)))
        else:
            num_demos = int(rng.hypergeometric(int(demo_mass), int(live_mass), size))
        return num_demos, size - num_demos

    def _arrange(self, first: int, size: int, num_demos: int, num_live: int, rng: np.random.Generator) -> np.ndarray:
        """`[size]`: the positions of one batch's rows among all that were drawn. This batch's begin at `first`."""
        positions = np.arange(first, first + num_demos + num_live)
        if self.share is not None and len(positions) > size:
            rounds_up = rng.random() < self.share() * size % 1
            positions = np.delete(positions, -1 if rounds_up else num_demos - 1)
        if self.shuffles and num_demos and num_live:
            # A separate generator, so that shuffling does not change which steps later batches hold.
            np.random.Generator(rng.bit_generator.jumped()).shuffle(positions)  # type: ignore[attr-defined]
        return positions

    def _draw(self, partition: Partition, size: int, rng: np.random.Generator) -> Drawn:
        held = self._held(partition)
        if _is_prioritized(self.sampler) or type(self.sampler) is Recent:  # The built-in samplers need no check.
            return self.sampler.draw(held, size, rng)
        if self.sampler is not None:
            graphs.refuse(f"{type(self.sampler).__name__} chooses on the host")
            return _checked(type(self.sampler).__name__, self.sampler.draw(held, size, rng), held, partition, size)
        if self.tree is not None and self.replace:
            return held.by_priority(held.fractions(size, rng))[0], None
        if self.replace:
            return draw_uniformly(held, size, rng), None
        graphs.refuse("with replace=False it chooses on the host")
        return held.at((rng.choice(len(held), size, replace=False) + 0.5) / len(held)), None

    def _draw_together(self, wanted: list[tuple[Partition, int]], rng: np.random.Generator) -> list[Drawn]:
        """`_draw` from each partition of one batch. Importance weights are normalised over the rows of both."""
        if len(wanted) == 1 or self.tree is None or not _is_prioritized(self.sampler):
            return [self._draw(partition, size, rng) for partition, size in wanted]
        indices = []
        all_masses = []
        for partition, size in wanted:
            held = self._held(partition)
            index, masses = held.by_priority(held.fractions(size, rng))
            if self.share is not None:  # Correct for the priorities within each partition, but not for the share.
                cursor = partition.store.index.device_cursor
                masses = masses * ((cursor[COUNT] - cursor[OLDEST]).sum() / partition.tree_named(self.tree).total)
            indices.append(index)
            all_masses.append(nest.as_tensor(masses))
        weights = self.sampler.weights(torch.cat(all_masses)).split_with_sizes([size for _, size in wanted])
        return list(zip(indices, weights, strict=True))

    def _servable(self, partition: Partition, index: Rows) -> Rows:
        """`index`, `[B]`. With `needs_next_episode`, a step that awaits one is replaced by the step before it."""
        if not self.needs_next_episode:
            return index
        own = nest.as_tensor(~index if partition is self.demos else index)
        own = own - partition.store.lanes * partition.awaits_next_episode(own)
        return ~own if partition is self.demos else own

    def _held(self, partition: Partition) -> Held:
        tree = None if self.tree is None else partition.tree_named(self.tree)
        return Held(partition is self.demos, partition.store.index, self.items, tree)

    def _mass(self, partition: Partition) -> float:
        """The partition's total sampling mass. Reading that of a tree on a device forces a sync."""
        if self.tree is None or not (self.sampler is None or isinstance(self.sampler, Prioritized)):
            return len(self._held(partition))
        return float(partition.tree_named(self.tree).total)

    def _has_any(self, partition: Partition | None) -> bool:
        if partition is None:
            return False
        if self.tree is not None:
            return not partition.tree_named(self.tree).empty
        return partition.store.index.any_held() if self.items.length == 1 else len(self._held(partition)) > 0


def ones_if_none(weight: Tensor | None, index: Rows) -> Tensor:
    """float32 `[B]`: `weight`, or ones on the device of `index`."""
    return torch.ones_like(nest.as_tensor(index), dtype=torch.float32) if weight is None else weight


def _split_by_share(share: Callable[[], float], size: int) -> tuple[int, int]:
    """The numbers of demonstrations and live steps to draw for a batch of `size`.

    If `share * size` is not whole, both are rounded up and `_arrange` drops one row at random. The share is then
    right on average, and the shapes stay fixed, as a graph needs.
    """
    expected = round(share() * size, 9)  # In floating point, 0.1 * 30 is not quite 3.
    return math.ceil(expected), size - math.floor(expected)


def _is_prioritized(sampler: Sampler | None) -> TypeGuard[Prioritized]:
    """Whether `sampler` draws exactly as `Prioritized` does."""
    return isinstance(sampler, Prioritized) and type(sampler).draw is Prioritized.draw


def _checked(name: str, drawn: object, held: Held, partition: Partition, size: int) -> Drawn:
    """What a user's sampler returned, validated and on the store's device. There, bad values raise later."""
    if not (isinstance(drawn, (tuple, list)) and len(drawn) == 2):
        raise ValueError(f"{name}.draw must give a pair: the indices, and their weights or None")
    store = partition.store
    index = torch.as_tensor(drawn[0])
    weight = None if drawn[1] is None else torch.as_tensor(drawn[1]).float()
    if index.shape != (size,) or index.is_floating_point() or (weight is not None and weight.shape != (size,)):
        raise ValueError(f"{name}.draw must give {size} whole numbers, and as many weights or None")
    index = nest.to_device(index.long().contiguous(), store.device)
    is_held = nest.as_tensor(held.has(index))
    _refuse_rows(
        store, ~is_held, index, f"{name}.draw gave the index {{}}, which is not among those held: see held.has"
    )
    if weight is None:
        return index, None
    is_sound = weight.isfinite() & (weight >= 0)
    _refuse_rows(store, ~is_sound, weight, f"{name}.draw gave the weight {{}}; each must be finite, and 0 or more")
    return index, nest.to_device(weight, store.device).clone()


def _refuse_rows(store: Store, bad: Tensor, values: Tensor, message: str) -> None:
    """Raise `message` with the first bad one of `values`, `[B]`. On an accelerator, set an error flag instead."""
    if not bad.is_cpu:
        store.validator.refuse(bad, message.format("of one row"))
    elif bad.any():
        raise ValueError(message.format(values[bad][0].item()))
