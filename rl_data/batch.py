"""Raw steps, and the batches that an agent receives. Not frozen, because Lightning refuses frozen batches."""

from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from rl_data import nest
from rl_data.nest import Nest


class Batch:
    def to(self, device: torch.device | str, non_blocking: bool = True) -> Self:
        """The same data on `device`. Copies to a GPU are always asynchronous."""
        target = torch.device(device)
        return nest.apply(lambda leaf: nest.to_device(leaf, target) if isinstance(leaf, Tensor) else leaf, self)


@dataclass
class Steps(Batch):
    """Raw experience, time-major `[T, B, ...]`. A column is one environment's consecutive steps."""

    obs: Nest
    action: Tensor
    reward: Tensor
    next_obs: Nest
    terminated: Tensor
    truncated: Tensor
    first: Tensor  # starts an episode
    valid: Tensor  # not padding
    extras: dict[str, Any] = field(default_factory=dict)
    log_prob: Tensor | None = None
    value: Tensor | None = None
    state: Nest = None  # [B, ...], from before the first valid row
    on_policy: bool = False  # the agent will not bootstrap, so the target must be whole
    replayed: bool = False  # may have been estimated before, and `value` is from older weights


@dataclass
class Transitions(Batch):
    """From `NStepBuffer`, each `[B, ...]`. The target is `returns + discount * V(next_obs)`."""

    obs: Nest
    action: Tensor
    returns: Tensor
    discount: Tensor
    next_obs: Nest
    weight: Tensor
    index: Tensor
    extras: dict[str, Any]
    steps: Steps | None = None


@dataclass
class Samples(Batch):
    """From `RolloutBuffer` and `EpisodeBuffer`, each `[B, ...]`. `returns` is the whole target."""

    obs: Nest
    action: Tensor
    returns: Tensor
    discount: Tensor
    next_obs: Nest
    advantage: Tensor
    log_prob: Tensor | None
    value: Tensor | None
    extras: dict[str, Any]
    steps: Steps | None = None


@dataclass
class Sequences(Batch):
    """Time-major `[T, B, ...]`. The target is `returns + discount * V(obs).gather(0, next_index)`."""

    obs: Nest
    action: Tensor
    reward: Tensor
    returns: Tensor
    discount: Tensor
    extras: dict[str, Any]
    valid: Tensor  # holds an observation, not padding
    mask: Tensor  # learn here
    first: Tensor
    terminated: Tensor
    next_index: Tensor | None  # None across episodes, where `next_obs` takes its place
    state: Nest  # [B, ...]
    weight: Tensor  # [B]
    index: Tensor  # [B]
    log_prob: Tensor | None = None
    value: Tensor | None = None
    advantage: Tensor | None = None
    next_obs: Nest = None
    steps: Steps | None = None


def device_of(agent: Any, default: torch.device) -> torch.device:
    if isinstance(getattr(agent, "device", None), torch.device):
        return agent.device
    return next(agent.parameters(), torch.empty(0)).device if isinstance(agent, torch.nn.Module) else default


def to_plain(batch: Batch) -> dict[str, Any]:
    """For checkpoints, which hold no classes."""
    fields = {name: to_plain(value) if isinstance(value, Batch) else value for name, value in vars(batch).items()}
    return {"class": type(batch).__name__, **nest.apply(_own_memory, fields)}


def from_plain(plain: dict[str, Any]) -> Any:
    kind = {kind.__name__: kind for kind in (Steps, Transitions, Samples, Sequences)}[plain["class"]]
    fields = nest.apply(_own_memory, {name: value for name, value in plain.items() if name != "class"})
    if fields.get("steps"):
        fields["steps"] = from_plain(fields["steps"])
    return kind(**fields)


def _own_memory(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
