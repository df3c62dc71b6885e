"""Running mean and variance, the observation normaliser built on them, and the queue of its pending updates."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from rl_data import graphs, nest, transfer
from rl_data.devices import widest_float
from rl_data.graphs.copies import refilled
from rl_data.nest import Nest

if TYPE_CHECKING:
    from gymnasium import Space

EPSILON = 1e-8
_MOST_UNSEEN_BYTES = 4 << 20
_MANY_FLOATS = 1 << 17  # Larger float32 batches skip the conversion to float64, which would cost more than acting.


class Moments(nn.Module):
    """Count, mean and population variance in float64 (Chan's update), so large offsets lose nothing.

    They are in `state_dict`, but are not registered as buffers, because `Module.to` would fail on a device without
    float64. They move to the module's device when next used, or stay on the host if that device has no float64.

    Args:
        shape: of one row, and so of `mean` and `variance`.
    """

    capturable = True
    place: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.count = torch.zeros((), dtype=torch.float64)
        self.mean = torch.zeros(shape, dtype=torch.float64)
        self.variance = torch.ones(shape, dtype=torch.float64)
        self.register_buffer("place", torch.zeros(()), persistent=False)  # Tracks the module's device.
        self.register_state_dict_post_hook(_save)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_load)  # type: ignore[no-untyped-call]

    def update(self, rows: Tensor, weight: Tensor | None = None) -> None:
        """Add `rows`, `[N, *shape]`; a 0 in `weight`, `[N]`, leaves one out. All ranks must call."""
        self._move_to_device()
        rows = nest.to_device(rows, self.mean.device).reshape(len(rows), *self.mean.shape)
        many = weight is None and self.mean.ndim and _is_large(rows)
        added, mean, squares = _sums_in_float32(rows) if many else _weighted_sums(rows.double(), weight)
        total = self.count + added
        shift = mean - self.mean
        merged = (self.variance * self.count + squares + shift**2 * self.count * added / total) / total
        # In place, because a CUDA graph reads this memory.
        self.variance.copy_(torch.where(total > 0, merged, self.variance))
        self.mean += shift * added / total.clamp(min=1)
        self.count += added

    def mean_and_scale(self) -> tuple[Tensor, Tensor]:
        """The mean and one over the deviation, both `[*shape]`, on the module's device and in its widest float."""
        device = self.place.device
        if self.mean.device != device:
            self._move_to_device()
        scale = (self.variance + EPSILON).rsqrt()
        if self.mean.device == device:
            return self.mean, scale
        return nest.to_device(self.mean.float(), device), nest.to_device(scale.float(), device)

    def statistics(self) -> dict[str, Tensor]:
        """The three tensors, under the names that a `state_dict` gives them."""
        self._move_to_device()
        return {"count": self.count, "mean": self.mean, "variance": self.variance}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **self.statistics()}  # type: ignore[no-untyped-call]

    def _move_to_device(self) -> None:
        device = self.place.device
        if self.mean.device == device or widest_float(device) != torch.float64:
            return
        with torch.inference_mode(False):  # Or a first use in `validate` would leave tensors that cannot be updated.
            self.count = self.count.to(device)
            self.mean = self.mean.to(device)
            self.variance = self.variance.to(device)


def _weighted_sums(rows: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Over all ranks: the rows' number, their mean, and the sum of their squared distances from it."""
    weight = rows.new_ones(len(rows)) if weight is None else nest.to_device(weight, rows.device).double()
    weight = weight.reshape(-1, *[1] * (rows.ndim - 1))
    added = _sum_over_ranks(weight.sum())
    mean = _sum_over_ranks((weight * rows).sum(0)) / added.clamp(min=1)
    return added, mean, _sum_over_ranks((weight * (rows - mean) ** 2).sum(0))


def _sums_in_float32(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`_weighted_sums` in float32. It sums distances from a rough mean, so a large offset loses no precision."""
    rough = rows.mean(0)
    distances = rows - rough
    shift = distances.mean(0).double()
    squares = distances.square_().sum(0) - len(rows) * shift**2
    own_mean = rough + shift
    added = _sum_over_ranks(shift.new_full((), len(rows)))
    mean = _sum_over_ranks(len(rows) * own_mean) / added
    return added, mean, _sum_over_ranks(squares.clamp(min=0) + len(rows) * (own_mean - mean) ** 2)


def _is_large(values: Tensor) -> bool:
    # A traced program must not branch on its batch's size.
    return not torch.compiler.is_compiling() and values.dtype == torch.float32 and values.numel() >= _MANY_FLOATS


def _save(moments: Moments, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
    for name, tensor in moments.statistics().items():
        state[prefix + name] = tensor


def _load(
    moments: Moments,
    state: dict[str, Tensor],
    prefix: str,
    metadata: object,
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    for name, tensor in moments.statistics().items():
        saved = state.pop(prefix + name, None)
        if saved is None:
            missing.append(prefix + name)
        elif saved.shape != tensor.shape:
            errors.append(f"size mismatch for {prefix}{name}: {list(saved.shape)} saved, {list(tensor.shape)} here")
        else:
            tensor.copy_(saved.to(tensor.device))


class ObservationNormalizer(nn.Module):
    """Standardises the float leaves of observations; integer leaves, such as images, pass through.

    Make it a submodule of your agent and call it on observations. `RLDataModule` finds it and feeds it what
    training collects, over all ranks. Calling it never changes the statistics.

    Args:
        observation_space: of one environment.
        clip: the results are clamped to `[-clip, clip]`.
    """

    capturable = True

    def __init__(self, observation_space: "Space[Any]", clip: float = 10.0) -> None:
        super().__init__()
        self.clip = clip
        shapes = dict(_float_shapes(observation_space, "obs"))
        self.paths = list(shapes)
        self.moments = nn.ModuleList(Moments(shape) for shape in shapes.values())

    def update(self, obs: Nest, weight: Tensor | None = None) -> None:
        """Add `obs`, `[N, ...]`; a 0 in `weight`, `[N]`, leaves a row out. All ranks must call."""
        leaves = dict(nest.named_leaves(obs, "obs"))
        for path, moments in zip(self.paths, self.moments, strict=True):
            cast(Moments, moments).update(torch.as_tensor(leaves[path]), weight)

    def forward(self, obs: Nest) -> Nest:
        """`obs`, with any leading axes, its float leaves standardised and in float32. A Dict may lack some keys."""
        leaves = {"obs": obs} if isinstance(obs, Tensor) else dict(nest.named_leaves(obs, "obs"))
        for path, moments in zip(self.paths, self.moments, strict=True):
            if path in leaves or not isinstance(obs, Mapping):
                mean, scale = cast(Moments, moments).mean_and_scale()
                if _is_large(leaves[path]):
                    mean, scale = mean.float(), scale.float()
                leaves[path] = (leaves[path] - mean).mul_(scale).clamp_(-self.clip, self.clip).float()
        if isinstance(obs, Tensor):
            return leaves["obs"]
        ordered = iter(leaves.values())
        return nest.apply(lambda _: next(ordered), obs)


class UnseenObservations:
    """Queues collected observations until the agent's normalisers may be updated with them.

    To bound the queue's memory, a large round is folded into a second copy of the statistics as it goes.

    Attributes:
        steps: the queue: observations, each with a mask of the rows to count, or None for all.
        ahead: that second copy, which includes the observations already removed from `steps`; or None.
    """

    def __init__(self) -> None:
        self.normalizers: Sequence[ObservationNormalizer] = ()
        self.device = nest.CPU
        self.steps: list[tuple[Nest, np.ndarray | None]] = []
        self.nbytes = 0
        self.ahead: dict[str, Tensor] | None = None
        self._second: dict[str, Tensor] = {}  # Fixed tensors for `ahead`, so that a graph can update them.

    def watch(self, normalizers: Sequence[ObservationNormalizer], device: torch.device) -> None:
        """Set the `normalizers` to update, and their `device`."""
        self.normalizers = normalizers
        self.device = device

    def add(self, obs: Nest, kept: np.ndarray | None = None, counts: bool = True) -> None:
        """Queue the rows `kept`, `[N]`, of `obs`, `[N, ...]`. With `counts`, sizes must match on all ranks."""
        graphs.on_host(self._hold, obs, kept, counts)

    def shrink(self) -> None:
        """If the queue is large, fold it into `ahead`. All ranks must call."""
        if self.nbytes > _MOST_UNSEEN_BYTES:
            if self.ahead is not self._second:
                device = self.device if widest_float(self.device) == torch.float64 else nest.CPU
                self.ahead = self._second = refilled(self._second, self.ahead or self._statistics(), device)
            self._use_steps(ahead=True)

    def update_normalizers(self) -> None:
        """Update the agent's normalisers with everything queued. All ranks must call."""
        if self.ahead is not None:
            nn.ModuleList(self.normalizers).load_state_dict(self.ahead, strict=False)
            self.ahead = None
        if self.steps:
            self._use_steps(ahead=False)

    def state_dict(self) -> dict[str, Nest]:
        """The queue and the second copy of the statistics."""
        return {"steps": list(self.steps), "ahead": nest.copy(self.ahead)}

    def load_state_dict(self, state: dict[str, Nest]) -> None:
        """The inverse of `state_dict`."""
        self.steps = list(state["steps"])
        self.nbytes = sum(leaf.nbytes for obs, _ in self.steps for leaf in nest.leaves(obs))
        self.ahead = state["ahead"]

    def _hold(self, obs: Nest, kept: np.ndarray | None, counts: bool) -> None:
        if self.nbytes > _MOST_UNSEEN_BYTES:  # Not earlier, since `update_normalizers` often comes first.
            self.shrink()
        self.steps.append((obs, kept))
        if counts:
            self.nbytes += obs.nbytes if type(obs) is np.ndarray else sum(leaf.nbytes for leaf in nest.leaves(obs))

    def _use_steps(self, ahead: bool) -> None:
        parts, kept = zip(*self.steps, strict=True)
        firsts = parts if type(parts[0]) is np.ndarray else [nest.leaves(part)[0] for part in parts]
        if all(isinstance(first, Tensor) and rows is None for first, rows in zip(firsts, kept, strict=True)):
            given = transfer.moved(parts, self.device), None  # A simulator's rows all count, and need no copy.
        else:
            weight = [
                np.ones(len(first), bool) if rows is None else rows for first, rows in zip(firsts, kept, strict=True)
            ]
            given = transfer.upload(((nest.apply(_joined, *parts),), np.concatenate(weight)), self.device)
        graphs.run("normalize", self._update, *given, ahead, key=self)
        self.steps = []
        self.nbytes = 0

    def _update(self, parts: tuple[Nest, ...], weight: Tensor | None, ahead: bool) -> None:
        graphs.uses(*self.normalizers)
        obs = parts[0] if len(parts) == 1 else nest.apply(_joined, *parts)
        if ahead:  # Swap, so that the normalisers' own `update` runs: a subclass may override it.
            self._swap_statistics()
        try:
            for normalizer in self.normalizers:
                normalizer.update(obs, weight)
        finally:
            if ahead:
                self._swap_statistics()

    def _swap_statistics(self) -> None:
        second = graphs.depends_on(lambda: self._second)
        for name, own in self._statistics().items():
            before = own.clone()
            own.copy_(second[name])
            second[name].copy_(before)

    def _statistics(self) -> dict[str, Tensor]:
        state = nn.ModuleList(self.normalizers).state_dict()
        return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def _joined(*parts: Nest) -> Tensor:
    tensors = list(map(torch.as_tensor, parts))
    return torch.cat([tensor.to(tensors[-1].device) for tensor in tensors])  # Those from a checkpoint are on the host.


def _float_shapes(space: "Space[Any]", path: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    if hasattr(space, "spaces"):  # A Dict or a Tuple: this layer does not import Gymnasium.
        for name, part in nest.named_leaves(space.spaces, path):
            yield from _float_shapes(part, name)
    elif np.dtype(space.dtype).kind == "f" and space.shape is not None:
        yield path, space.shape


def _sum_over_ranks(value: Tensor) -> Tensor:
    if not (dist.is_available() and dist.is_initialized()):
        return value
    served = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    shared = value if value.device.type in served else value.to(served[0])  # NCCL takes no tensor of the host's.
    dist.all_reduce(shared)
    return shared.to(value.device)
