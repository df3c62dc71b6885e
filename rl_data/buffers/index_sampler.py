"""Chooses the steps of a batch: how many are demonstrations, which they are, and in what order."""

from functools import partial
from typing import NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs, nest
from rl_data.buffers.partition import ItemSpec, Partition
from rl_data.buffers.prioritized import Prioritized
from rl_data.buffers.samplers import Held, Recent, Sampler, uniformly
from rl_data.nest import Rows
from rl_data.storage.kernels import COUNT, OLDEST


class SampledIndices(NamedTuple):
    """The steps of a batch, each field `[B]` in the batch's order, but `parts`.

    Attributes:
        parts: the indices in each part's own ring, demonstrations first.
        order: where each of the batch's rows lies among those of `parts`, side by side. None for a single part.
        index: `batch.index`.
        weight: None if all are 1.
    """

    parts: list[tuple[Partition, Rows]]
    order: Tensor | None
    index: Rows
    weight: Tensor | None

    @classmethod
    def of(
        cls, index: Rows, shown: int, live: Partition | None, demos: Partition | None, weight: Tensor | None = None
    ) -> "SampledIndices":
        """The steps at `index`, `[B]`, of which `shown` are demonstrations."""
        if live is None or demos is None or shown in (0, len(index)):
            part = demos if shown else live
            assert part is not None
            return cls([(part, ~index if shown else index)], None, index, weight)
        by_part = (index >= 0).argsort(stable=True)
        own = index[by_part]
        return cls([(demos, ~own[:shown]), (live, own[shown:])], by_part.argsort(), index, weight)


class IndexSampler(NamedTuple):
    """How one draw chooses. Its random numbers come from the host, so every storage serves the same rows.

    Attributes:
        items: which steps it can serve, or start at.
        tree: the name of the parts' tree that knows those, and their priorities; None if it needs none.
        replace: whether a step may come twice in a batch, where there is no sampler.
        shuffles: False puts the demonstrations first.
    """

    live: Partition | None
    demos: Partition | None
    items: ItemSpec
    tree: str | None
    sampler: Sampler | None
    share: float | None
    replace: bool
    shuffles: bool

    def can_serve(self, size: int) -> bool:
        """Whether `choose(size, ...)` would give a batch now."""
        if self.replace:
            return self._has_any(self.live) or self._has_any(self.demos)
        sizes = [len(self._held(part)) if part and self._has_any(part) else 0 for part in (self.demos, self.live)]
        if not all(sizes) or self.share is None:
            return sum(sizes) >= size
        shown = round(self.share * size)
        return shown <= sizes[0] and size - shown <= sizes[1]

    def choose(self, size: int, rng: np.random.Generator, batches: int) -> SampledIndices:
        """`batches` batches of `size`, one after the other. Each is mixed and weighted by itself."""
        live, demos, *_ = self
        part = live or demos
        assert part is not None
        if not (live and demos) and (batches == 1 or (self.sampler is None and self.replace)):
            index, weight = self._draw(part, batches * size, rng)
            return SampledIndices.of(index, 0 if live else len(index), live, demos, weight)
        drawn: list[tuple[Rows, Tensor | None]] = []
        places = []
        shown = 0
        for number in range(batches):
            own = self._count_demos(size, rng)
            shown += own
            wanted = [(each, rows) for each, rows in ((demos, own), (live, size - own)) if each and rows]
            drawn += self._draw_together(wanted, rng)
            shuffler = rng if self.shuffles and len(wanted) > 1 else None
            places.append(graphs.from_host(partial(_places, number * size, size, shuffler), part.store.device))
        index = torch.cat([nest.as_tensor(rows) for rows, _ in drawn])
        weight = torch.cat([ones_if_none(weights, rows) for rows, weights in drawn])
        parts, order, *_ = SampledIndices.of(index, shown, live, demos)
        shuffled = torch.cat(places)
        return SampledIndices(parts, None if order is None else order[shuffled], index[shuffled], weight[shuffled])

    def _count_demos(self, size: int, rng: np.random.Generator) -> int:
        has_demos, has_live = graphs.depends_on(lambda: (self._has_any(self.demos), self._has_any(self.live)))
        if not (self.demos and self.live and has_demos and has_live):
            return size if has_demos else 0
        if self.share is not None:
            return round(self.share * size)
        graphs.refuse("without a fixed share, the number of demonstrations in a batch varies")
        shown = self._mass(self.demos)
        lived = self._mass(self.live)
        if self.replace:
            return int(rng.binomial(size, shown / (shown + lived)))
        return int(rng.hypergeometric(int(shown), int(lived), size))

    def _draw(self, part: Partition, size: int, rng: np.random.Generator) -> tuple[Rows, Tensor | None]:
        """The `batch.index` of `size` steps of `part`, and their weights."""
        held = self._held(part)
        if _follows_priorities(self.sampler) or type(self.sampler) is Recent:  # Ours need no check.
            return self.sampler.draw(held, size, rng)
        if self.sampler is not None:
            graphs.refuse(f"{type(self.sampler).__name__} chooses on the host")
            return _checked(type(self.sampler).__name__, self.sampler.draw(held, size, rng), held, part, size)
        if self.tree is not None:
            return held.by_priority(held.fractions(size, rng))[0], None
        if self.replace:
            return uniformly(held, size, rng), None
        graphs.refuse("with replace=False it chooses on the host")
        return held.at((rng.choice(len(held), size, replace=False) + 0.5) / len(held)), None

    def _draw_together(
        self, wanted: list[tuple[Partition, int]], rng: np.random.Generator
    ) -> list[tuple[Rows, Tensor | None]]:
        """`_draw` of each part of one batch. The weights of priorities compare the rows of both."""
        if len(wanted) == 1 or self.tree is None or not _follows_priorities(self.sampler):
            return [self._draw(part, size, rng) for part, size in wanted]
        indices = []
        all_masses = []
        for part, size in wanted:
            held = self._held(part)
            index, masses = held.by_priority(held.fractions(size, rng))
            if self.share is not None:  # Weights correct the priorities within each part. A fixed share is not undone.
                cursor = part.store.index.device_cursor
                masses = masses * ((cursor[COUNT] - cursor[OLDEST]).sum() / part.tree_named(self.tree).total)
            indices.append(index)
            all_masses.append(nest.as_tensor(masses))
        weights = self.sampler.weights(torch.cat(all_masses)).split_with_sizes([size for _, size in wanted])
        return list(zip(indices, weights, strict=True))

    def _held(self, part: Partition) -> Held:
        tree = None if self.tree is None else part.tree_named(self.tree)
        return Held(part is self.demos, part.store.index, self.items, tree)

    def _mass(self, part: Partition) -> float:
        """Its weight against the other part. A tree on a device is waited for."""
        if self.tree is None or not (self.sampler is None or isinstance(self.sampler, Prioritized)):
            return len(self._held(part))
        return float(part.tree_named(self.tree).total)

    def _has_any(self, part: Partition | None) -> bool:
        if part is None:
            return False
        if self.tree is not None:
            return not part.tree_named(self.tree).empty
        return part.store.index.any_held() if self.items.length == 1 else len(self._held(part)) > 0


def ones_if_none(weight: Tensor | None, index: Rows) -> Tensor:
    """float32 `[B]`: `weight`, or ones beside `index`."""
    return torch.ones_like(nest.as_tensor(index), dtype=torch.float32) if weight is None else weight


def _follows_priorities(sampler: Sampler | None) -> TypeGuard[Prioritized]:
    return isinstance(sampler, Prioritized) and type(sampler).draw is Prioritized.draw


def _places(first: int, size: int, rng: np.random.Generator | None) -> np.ndarray:
    """`size` numbers from `first` on. A copy of `rng` shuffles them, so that later batches hold the same steps."""
    places = np.arange(first, first + size)
    if rng is not None:
        np.random.Generator(rng.bit_generator.jumped()).shuffle(places)  # type: ignore[attr-defined]
    return places


def _checked(name: str, drawn: object, held: Held, part: Partition, size: int) -> tuple[Tensor, Tensor | None]:
    """What a sampler gave, as tensors beside the steps. On a device, looking at the values would wait."""
    if not (isinstance(drawn, (tuple, list)) and len(drawn) == 2):
        raise ValueError(f"{name}.draw must give a pair: the indices, and their weights or None")
    index, weight = drawn
    device = part.store.device
    chosen = torch.as_tensor(index)
    weights = None if weight is None else torch.as_tensor(weight).float()
    if chosen.shape != (size,) or chosen.is_floating_point() or (weights is not None and weights.shape != (size,)):
        raise ValueError(f"{name}.draw must give {size} whole numbers, and as many weights or None")
    chosen = nest.to_device(chosen.long().contiguous(), device)
    if chosen.is_cpu and not (known := held.has(chosen)).all():
        raise ValueError(f"{name}.draw gave the index {chosen[~known][0]}, which is not among those held: see held.has")
    if weights is not None and weights.is_cpu and not (sound := weights.isfinite() & (weights >= 0)).all():
        raise ValueError(f"{name}.draw gave the weight {weights[~sound][0]}; each must be finite, and 0 or more")
    return chosen, None if weights is None else nest.to_device(weights, device).clone()
