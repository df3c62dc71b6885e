"""The `Sampler` protocol, the `Held` steps that a sampler chooses from, and the `Recent` sampler."""

from dataclasses import dataclass, replace
from typing import Protocol, Self, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs, nest
from rl_data.attributes import guard_arguments
from rl_data.buffers.partition import ItemSpec
from rl_data.nest import Rows
from rl_data.settings import SettingError, count
from rl_data.storage.index import Index
from rl_data.storage.kernels import COUNT, OLDEST
from rl_data.storage.tree import SumTree


@dataclass(slots=True)
class Held:
    """The steps that a draw can serve, or start a sequence at: either the live ones or the demonstrations.

    Steps are identified by their `batch.index`. Indices are arrays, or tensors with `storage=device`.

    Attributes:
        demonstrations: whether these are the demonstrations, whose indices are negative.
    """

    demonstrations: bool
    _index: Index
    _items: ItemSpec
    _tree: SumTree | None
    _newest: int | None = None  # If set, only this many of each lane's newest steps count.

    def __len__(self) -> int:
        return int(self._candidates()[1].sum()) if self._is_strided else self._count_spanned()

    def at(self, fractions: np.ndarray) -> Rows:
        """int64 `[B]`: the steps at these `fractions`, `[B]` in [0, 1), of the way through all of them.

        Uniform random fractions give a uniform sample.
        """
        given = np.asarray(fractions, np.float64)
        # The kernel does no bounds checks.
        if given.ndim != 1 or not ((given >= 0) & (given < 1)).all():
            raise ValueError(f"held.at takes fractions in [0, 1) of shape [B], such as rng.random(n); got {fractions}")
        return self._at(given)

    def _at(self, fractions: Rows) -> Rows:
        """`at` without validation, for a float64 array or the result of the method `fractions`."""
        index = self._index
        if self._newest is None and self._items == _SINGLE_STEPS:
            return self._signed(index.draw(fractions))
        if not self._is_strided:
            spans = graphs.from_host(self._spans, index.device) if isinstance(fractions, Tensor) else self._spans()
            return self._signed(index.draw(fractions, spans))
        steps, drawable = self._candidates()
        through = drawable.cumsum(0)
        ranks = nest.to_device(fractions, index.device) * through[-1]
        found = torch.searchsorted(through, torch.minimum(ranks.long(), through[-1] - 1), right=True)
        chosen = steps[found]
        if self._items.full and self._tree is not None:  # The newest steps may hold no full sequence. Then take any.
            anywhere = index.index_of(self._tree.find(fractions)[0])
            chosen = torch.where(through[-1] > 0, chosen, nest.as_tensor(anywhere))
        return self._signed(self._as_rows(chosen))

    def fractions(self, n: int, rng: np.random.Generator) -> Rows:
        """`rng.random(n)`, `[n]`, on the store's device, for `by_priority`. A graph gets new numbers at each replay."""
        return self._index.fractions(rng, n)

    def newest(self, steps: int) -> Self:
        """Only the newest `steps` of these steps, split evenly over the environments."""
        items = self._items
        fewest = items.burn_in + items.length + items.stride if self._is_strided else 1  # Include at least one start.
        newest = max(-(-steps // self._index.lanes), fewest)
        return replace(self, _newest=min(newest, self._newest or newest))

    def has(self, index: Rows) -> Rows:
        """bool `[B]`: whether each of `index`, `[B]`, is one of these steps."""
        own = nest.to_device(torch.as_tensor(self._signed(index)), self._index.device)
        ends, starts = nest.to_device(self._spans(), own.device)[:, own % self._index.lanes]
        step = own // self._index.lanes
        return self._as_rows((starts <= step) & (step < ends) & self._drawable(own))

    def by_priority(self, fractions: Rows) -> tuple[Rows, Rows]:
        """Like `at`, but weighted by the priorities of a `Prioritized`. Also returns the steps' priorities, `[B]`."""
        assert self._tree is not None
        slots, masses = self._tree.find(fractions)
        return self._signed(self._index.index_of(slots)), masses

    @property
    def _is_strided(self) -> bool:
        """Whether sequences start at only some steps, which the tree records."""
        items = self._items
        return items.burn_in > 0 or items.stride > 1 or (items.length > 1 and not items.across)

    def _spans(self) -> np.ndarray:
        """`[2, lanes]`: the end and the beginning of each lane's possible starts, like a cursor's first two rows."""
        spans: np.ndarray = self._index.cursor[:2].copy()
        if not self._is_strided:
            spans[COUNT] = np.maximum(spans[COUNT] - (self._items.length - 1), spans[OLDEST])
        if self._newest is not None:
            spans[OLDEST] = np.maximum(spans[OLDEST], spans[COUNT] - self._newest)
        return spans

    def _candidates(self) -> tuple[Tensor, Tensor]:
        """`[N]` each: every step of the spans, and whether a sequence starts there."""
        graphs.depends_on(self._count_spanned)
        candidates = graphs.from_host(self._spanned, self._index.device)
        return candidates, self._drawable(candidates)

    def _spanned(self) -> np.ndarray:
        ends, starts = self._spans()
        steps = starts + np.arange((ends - starts).max())[:, None]
        index: np.ndarray = (steps * self._index.lanes + self._index.all_lanes)[steps < ends]
        return index

    def _count_spanned(self) -> int:
        ends, starts = self._spans()
        return int((ends - starts).sum())

    def _drawable(self, index: Tensor) -> Tensor:
        slots = self._index.slots_of(index)
        held: Tensor = slots >= 0
        return held if self._tree is None else held & (nest.as_tensor(self._tree.sums)[slots] > 0)

    def _signed(self, index: Rows) -> Rows:
        return ~index if self.demonstrations else index

    def _as_rows(self, rows: Tensor) -> Rows:
        return rows.numpy() if self._index.on_host else rows


_SINGLE_STEPS = ItemSpec()


def draw_uniformly(held: Held, n: int, rng: np.random.Generator) -> Rows:
    """int64 `[n]`: a uniform sample of `held`. It skips the validation in `Held.at`."""
    return held._at(held.fractions(n, rng))


@runtime_checkable
class Sampler(Protocol):
    """Chooses the steps of a batch. Any object with `draw` is one. It may also have these methods:

    - `added(index)`: is called with the steps that were stored, as an int64 array `[N]`.
    - `update(index, errors)`: is called with the errors of the steps that it drew, as tensors `[B]`.
    - `state_dict()` and `load_state_dict(state)`: checkpoints then hold its state.
    """

    def draw(self, held: Held, n: int, rng: np.random.Generator) -> tuple[Rows, Rows | None]:
        """The indices of `n` of the steps `held`, and their weights or None: arrays or tensors, `[n]`.

        A batch that mixes demonstrations with live steps makes one call for each. Only `rng` is restored on a resume.
        """


@runtime_checkable
class TracksSteps(Protocol):
    """A sampler that is told of every step that is stored."""

    def added(self, index: np.ndarray, /) -> None:
        """The steps at `index`, `[N]`, have been stored."""


@runtime_checkable
class TracksErrors(Protocol):
    """A sampler that is told the errors of the steps that it drew."""

    def update(self, index: Tensor, errors: Tensor, /) -> None:
        """The steps at `index` had these `errors`, both `[B]`."""


@guard_arguments("window")
class Recent:
    """Draws uniformly from the newest steps. Demonstrations have no age, so it draws from all of them.

    Args:
        window: how many steps, over all of a rank's environments.
    """

    capturable = True

    def __init__(self, window: int) -> None:
        self.window = count("window", window, maximum=2**62)

    def draw(self, held: Held, n: int, rng: np.random.Generator) -> tuple[Rows, Rows | None]:
        """`n` indices, `[n]`, drawn uniformly from the newest steps, and no weights."""
        return draw_uniformly(held if held.demonstrations else held.newest(self.window), n, rng), None


def checked_sampler(sampler: object) -> Sampler | None:
    """`sampler`, if it is a `Sampler` or None."""
    if sampler is None or (isinstance(sampler, Sampler) and not isinstance(sampler, type)):
        return sampler
    raise SettingError(
        f"sampler must be Prioritized(...), Recent(...), an object with draw(held, n, rng), or None for uniform draws; "
        f"got {sampler!r}"
    )
