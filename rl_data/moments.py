"""Running mean and variance, and the observation normaliser built on them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rl_data import nest
from rl_data.nest import Nest

EPSILON = 1e-8


class Moments(nn.Module):
    """Count, mean and population variance in float64 (Chan's update), so large offsets lose nothing."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def update(self, rows: Tensor, weight: Tensor | None = None) -> None:
        """Add `[N, *shape]` rows; a 0 in `weight` leaves one out. Under torch.distributed, all ranks must call."""
        rows = rows.to(self.mean).reshape(len(rows), *self.mean.shape)
        weight = rows.new_ones(len(rows)) if weight is None else weight.to(rows)
        weight = weight.reshape(-1, *[1] * self.mean.ndim)
        added = _sum_over_ranks(weight.sum())
        mean = _sum_over_ranks((weight * rows).sum(0)) / added.clamp(min=1)
        squares = _sum_over_ranks((weight * (rows - mean) ** 2).sum(0))
        total = self.count + added
        shift = mean - self.mean
        merged = (self.variance * self.count + squares + shift**2 * self.count * added / total) / total
        self.variance.copy_(torch.where(total > 0, merged, self.variance))
        self.mean += shift * added / total.clamp(min=1)
        self.count += added

    def scale(self) -> Tensor:
        return (self.variance + EPSILON).rsqrt()


class ObservationNormalizer(nn.Module):
    """Standardises the float leaves of observations; integer leaves, such as images, pass through.

    Make it a submodule of your agent and call it on observations. `RLDataModule` finds it and feeds it what
    training collects, over all ranks. Calling it never changes the statistics.
    """

    def __init__(self, observation_space: Any, clip: float = 10.0) -> None:
        super().__init__()
        self.clip = clip
        shapes = dict(_float_shapes(observation_space, "obs"))
        self.paths = list(shapes)
        self.moments: Any = nn.ModuleList(Moments(shape) for shape in shapes.values())

    def update(self, obs: Nest, weight: Tensor | None = None) -> None:
        leaves = dict(nest.named_leaves(obs, "obs"))
        for path, moments in zip(self.paths, self.moments, strict=True):
            moments.update(torch.as_tensor(leaves[path]), weight)

    def forward(self, obs: Nest) -> Nest:
        leaves = dict(nest.named_leaves(obs, "obs"))
        for path, moments in zip(self.paths, self.moments, strict=True):
            leaves[path] = ((leaves[path] - moments.mean) * moments.scale()).clamp(-self.clip, self.clip).float()
        ordered = iter(leaves.values())
        return nest.apply(lambda _: next(ordered), obs)


def _float_shapes(space: Any, path: str) -> list[tuple[str, tuple[int, ...]]]:
    if not hasattr(space, "spaces"):
        return [(path, space.shape)] if space.dtype.kind == "f" else []
    return [found for name, part in nest.named_leaves(space.spaces, path) for found in _float_shapes(part, name)]


def _sum_over_ranks(value: Tensor) -> Tensor:
    if not (dist.is_available() and dist.is_initialized()):
        return value
    shared = value.cuda() if dist.get_backend() == "nccl" else value
    dist.all_reduce(shared)
    return shared.to(value.device)
