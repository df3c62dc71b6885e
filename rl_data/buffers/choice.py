"""Chooses the steps of a batch: how many are demonstrations, which they are, and in what order."""

from typing import NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.buffers.part import Items, Part
from rl_data.buffers.prioritized import Prioritized
from rl_data.buffers.samplers import Held, Recent, Sampler, uniformly
from rl_data.nest import Rows


class Choice(NamedTuple):
    """The steps of a batch, each field `[B]` in the batch's order, but `parts`.

    Attributes:
        parts: the indices in each part's own ring, demonstrations first.
        order: where each of the batch's rows lies among those of `parts`, side by side. None for a single part.
        index: `batch.index`.
        weight: None if all are 1.
    """

    parts: list[tuple[Part, Rows]]
    order: Tensor | None
    index: Rows
    weight: Tensor | None

    @classmethod
    def of(cls, index: Rows, live: Part | None, demos: Part | None, weight: Tensor | None = None) -> "Choice":
        """The steps at `index`, `[B]`. If that is on a device, and both parts are given, it is waited for."""
        if live is None or demos is None:
            part = live or demos
            assert part is not None
            return cls([(part, index if part is live else ~index)], None, index, weight)
        shown = index < 0
        if shown.all() or not shown.any():
            return cls.of(index, None, demos, weight) if shown.all() else cls.of(index, live, None, weight)
        order = nest.as_tensor(~shown).argsort(stable=True).argsort()
        return cls([(demos, ~index[shown]), (live, index[~shown])], order, index, weight)


class Chooser(NamedTuple):
    """How one draw chooses.

    Attributes:
        items: which steps it can serve, or start at.
        tree: the name of the parts' tree that knows those, and their priorities; None if it needs none.
        replace: whether a step may come twice in a batch, where there is no sampler.
        shuffles: False puts the demonstrations first.
    """

    live: Part | None
    demos: Part | None
    items: Items
    tree: str | None
    sampler: Sampler | None
    share: float | None
    replace: bool
    shuffles: bool = True

    def can_serve(self, size: int) -> bool:
        """Whether `choose(size, ...)` would give a batch now."""
        live = self._drawable(self.live)
        demos = self._drawable(self.demos)
        if self.replace:
            return bool(live or demos)
        sizes = [len(self._held(part)) if part else 0 for part in (demos, live)]
        if not (live and demos) or self.share is None:
            return sum(sizes) >= size
        shown = round(self.share * size)
        return shown <= sizes[0] and size - shown <= sizes[1]

    def choose(self, size: int, rng: np.random.Generator, batches: int = 1) -> Choice:
        """`batches` batches of `size`, one after the other. Each is mixed and weighted by itself."""
        if self.demos is None or self.live is None:
            if batches == 1 or (self.sampler is None and self.replace):
                return self._from_one(self.live or self.demos, batches * size, rng)
        elif batches == 1:
            return self._from_both(size, rng)
        return _chained([self.choose(size, rng) for _ in range(batches)], self.demos)

    def _from_one(self, part: Part | None, size: int, rng: np.random.Generator) -> Choice:
        assert part is not None
        index, weight = self._draw(part, size, rng)
        return Choice([(part, ~index if part is self.demos else index)], None, index, weight)

    def _from_both(self, size: int, rng: np.random.Generator) -> Choice:
        assert self.demos is not None and self.live is not None
        shown = self._count_demos(self.demos, self.live, size, rng)
        if shown in (0, size):
            return self._from_one(self.demos if shown else self.live, size, rng)
        wanted = (self.demos, shown), (self.live, size - shown)
        weight = None
        if _follows_priorities(self.sampler):  # Its weights compare the rows of both parts.
            (first, second), masses = zip(*(self._by_priority(*each, rng) for each in wanted), strict=True)
            weight = self.sampler.weights(torch.cat(masses))
        else:
            (first, second), weights = zip(*(self._draw(*each, rng) for each in wanted), strict=True)
            if any(each is not None for each in weights):
                weight = torch.cat([ones_if_none(*each) for each in zip(weights, (first, second), strict=True)])
        places = np.arange(size)
        if self.shuffles:  # By a generator of its own, so that it has no effect on which steps later batches hold.
            np.random.Generator(rng.bit_generator.jumped()).shuffle(places)  # type: ignore[attr-defined]
        order = nest.to_device(places, self.live.store.device)
        index = torch.cat([nest.as_tensor(first), nest.as_tensor(second)])[order]
        parts = [(self.demos, ~first), (self.live, second)]
        return Choice(parts, order, index, None if weight is None else weight[order])

    def _count_demos(self, demos: Part, live: Part, size: int, rng: np.random.Generator) -> int:
        if not (self._drawable(demos) and self._drawable(live)):
            return size if self._drawable(demos) else 0
        if self.share is not None:
            return round(self.share * size)
        shown, lived = (self._mass(part) for part in (demos, live))
        if self.replace:
            return int(rng.binomial(size, shown / (shown + lived)))
        return int(rng.hypergeometric(int(shown), int(lived), size))

    def _draw(self, part: Part, size: int, rng: np.random.Generator) -> tuple[Rows, Tensor | None]:
        """The `batch.index` of `size` steps of `part`, and their weights."""
        held = self._held(part)
        if _follows_priorities(self.sampler) or type(self.sampler) is Recent:  # Ours need no check.
            return self.sampler.draw(held, size, rng)
        if self.sampler is not None:
            return _checked(type(self.sampler).__name__, self.sampler.draw(held, size, rng), held, part, size)
        if self.tree is not None:
            return held.by_priority(rng.random(size))[0], None
        if self.replace:
            return uniformly(held, size, rng), None
        return held.at((rng.choice(len(held), size, replace=False) + 0.5) / len(held)), None

    def _by_priority(self, part: Part, size: int, rng: np.random.Generator) -> tuple[Rows, Tensor]:
        index, masses = self._held(part).by_priority(rng.random(size))
        if self.share is not None and self.tree is not None:
            # Weights correct the priorities within each part. A fixed share is meant, and is not undone.
            masses = masses * (len(part.store) / part.tree_named(self.tree).total)
        return index, nest.as_tensor(masses)

    def _held(self, part: Part) -> Held:
        tree = None if self.tree is None else part.tree_named(self.tree)
        return Held(part is self.demos, part.store.index, self.items, tree)

    def _mass(self, part: Part) -> float:
        """Its weight against the other part. A tree on a device is waited for."""
        if self.tree is None or not (self.sampler is None or isinstance(self.sampler, Prioritized)):
            return len(self._held(part))
        return float(part.tree_named(self.tree).total)

    def _drawable(self, part: Part | None) -> Part | None:
        if part is None:
            return None
        if self.tree is not None:
            return None if part.tree_named(self.tree).empty else part
        any_held = part.store.index.any_held() if self.items.length == 1 else len(self._held(part)) > 0
        return part if any_held else None


def ones_if_none(weight: Tensor | None, index: Rows) -> Tensor:
    """float32 `[B]`: `weight`, or ones beside `index`."""
    return torch.ones_like(nest.as_tensor(index), dtype=torch.float32) if weight is None else weight


def _follows_priorities(sampler: Sampler | None) -> TypeGuard[Prioritized]:
    return isinstance(sampler, Prioritized) and type(sampler).draw is Prioritized.draw


def _chained(choices: list[Choice], demos: Part | None) -> Choice:
    """The batches of `choices` as one, so that each part is read once."""
    index = torch.cat([nest.as_tensor(each.index) for each in choices])
    weight = torch.cat([ones_if_none(each.weight, each.index) for each in choices])
    pieces = [piece for each in choices for piece in each.parts]
    parts = {id(part): part for part, _ in sorted(pieces, key=lambda piece: piece[0] is not demos)}.values()
    joined = [(part, torch.cat([nest.as_tensor(rows) for own, rows in pieces if own is part])) for part in parts]
    if len(joined) == 1:
        return Choice(joined, None, index, weight)
    # A row lies where it did among its batch's parts, moved to where that piece went.
    moved = np.concatenate([np.full(len(rows), part is not demos) for part, rows in pieces]).argsort(stable=True)
    size = len(choices[0].index)
    own = torch.arange(size, device=index.device)
    within = torch.cat([(own if each.order is None else each.order) + size * n for n, each in enumerate(choices)])
    return Choice(joined, nest.to_device(moved.argsort(), index.device)[within], index, weight)


def _checked(name: str, drawn: object, held: Held, part: Part, size: int) -> tuple[Tensor, Tensor | None]:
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
