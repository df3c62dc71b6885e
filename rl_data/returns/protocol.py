"""What an estimator is, and how buffers call one."""

from typing import Any, Protocol, runtime_checkable

import torch

from rl_data import nest
from rl_data.batch import Steps, device_of
from rl_data.returns.base import BuiltIn, Targets, closed, completed
from rl_data.returns.critic import Critic

__all__ = ["Estimator", "Targets", "estimate"]

_REAL_TARGETS = ("returns", "advantage", "discount")


@runtime_checkable
class Estimator(Protocol):
    """Turns raw steps into targets. Any callable with these two attributes is one.

    Attributes:
        horizon: steps of look-ahead in replay. None: the whole rollout, episode or sequence.
        needs: the agent's methods that it calls.
    """

    horizon: int | None
    needs: tuple[str, ...]

    def __call__(self, steps: Steps, agent: Any) -> Targets:
        """`returns`; optionally `advantage`, and `discount` with `span`: each `[T, B]`. Other keys become extras."""
        ...


def estimate(estimator: Estimator, steps: Steps, agent: object) -> Targets:
    """Run any estimator on the agent's device, check its `[T, B]` targets, and bring them back beside the steps."""
    if isinstance(estimator, BuiltIn) and estimator.fusable and not steps.on_policy:
        return estimator.targets(steps, Critic(steps, None))  # Plain sums need no agent, and no check.
    home = steps.reward.device
    device = device_of(agent, home)
    steps = closed(steps if device == home else steps.to(device))
    with torch.no_grad():
        targets = dict(estimator(steps, agent))
        _check(type(estimator).__name__, targets, steps)
        targets = completed(targets, steps, Critic(steps, agent))
    for key in targets.keys() & _REAL_TARGETS:
        targets[key] = targets[key].float()
    return {key: nest.apply(lambda leaf: leaf.to(home), target) for key, target in targets.items()}


def _check(name: str, targets: Targets, steps: Steps) -> None:
    if "returns" not in targets or ("discount" in targets) != ("span" in targets):
        raise ValueError(f"{name} must give 'returns', and 'discount' only with 'span'; got {list(targets)}")
    for key, leaf in nest.named_leaves(targets):
        shape = leaf.shape if key in _REAL_TARGETS or key == "span" else leaf.shape[:2]
        if shape != steps.reward.shape:
            raise ValueError(f"{name} gave {key} of shape {list(leaf.shape)}; expected {list(steps.reward.shape)}")
    if "span" not in targets:
        return
    span = targets["span"] = torch.where(steps.valid, targets["span"].long(), 0)
    if span.is_cpu:  # Elsewhere this check would wait for the device.
        room = steps.valid.flip(0).cumsum(0).flip(0)
        if (steps.valid & ((span < 1) | (span > room))).any():
            raise ValueError(f"{name} gave a span that is below 1 or runs past the last valid row")
