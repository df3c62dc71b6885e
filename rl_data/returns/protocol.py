"""What an estimator is, and how buffers call one."""

from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import Steps, device_of
from rl_data.boundary import close
from rl_data.returns.critic import Critic
from rl_data.returns.scan import bootstrapped

Targets = dict[str, Tensor]


@runtime_checkable
class Estimator(Protocol):
    """Turns steps into `[T, B]` tensors: `returns`; optionally `advantage`, and `discount` with `span`."""

    horizon: int | None  # steps of look-ahead; None: the whole rollout, episode or sequence
    needs: tuple[str, ...]  # the agent's methods that it calls

    def __call__(self, steps: Steps, agent: Any) -> Targets: ...


def closed(steps: Steps) -> Steps:
    return replace(steps, truncated=close(steps.terminated, steps.truncated, steps.valid))


def bootstrap(targets: Targets, next_value: Tensor) -> None:
    """Fold `discount` and `span` into `returns`."""
    targets["returns"] = bootstrapped(targets["returns"], targets.pop("discount"), targets.pop("span"), next_value)


def default_advantage(targets: Targets, critic: Critic) -> Tensor:
    return targets["returns"] - critic.value if critic.available or critic.stored is not None else targets["returns"]


def estimate(estimator: Estimator, steps: Steps, agent: Any) -> Targets:
    """Run any estimator on the agent's device, check what it gives, and bring that back beside the steps."""
    if getattr(estimator, "fusable", False) and not steps.on_policy:
        return estimator(steps, agent)
    home = steps.reward.device
    device = device_of(agent, home)
    steps = closed(steps if device == home else steps.to(device))
    with torch.no_grad():
        targets = dict(estimator(steps, agent))
        _check(type(estimator).__name__, targets, steps)
        if steps.on_policy and ("discount" in targets or "advantage" not in targets):
            critic = Critic(steps, agent)
            if "discount" in targets:
                bootstrap(targets, critic.next_value)
            targets.setdefault("advantage", default_advantage(targets, critic))
    for key in targets.keys() & {"returns", "advantage", "discount"}:
        targets[key] = targets[key].float()
    return nest.apply(lambda leaf: leaf.to(home), targets)


def _check(name: str, targets: Targets, steps: Steps) -> None:
    if "returns" not in targets or ("discount" in targets) != ("span" in targets):
        raise ValueError(f"{name} must give 'returns', and 'discount' only with 'span'; got {list(targets)}")
    for key, leaf in nest.named_leaves(targets):
        shape = leaf.shape if key in ("returns", "advantage", "discount", "span") else leaf.shape[:2]
        if shape != steps.reward.shape:
            raise ValueError(f"{name} gave {key} of shape {list(leaf.shape)}; expected {list(steps.reward.shape)}")
    if "span" in targets:
        span = targets["span"] = torch.where(steps.valid, targets["span"].long(), 0)
        room = steps.valid.flip(0).cumsum(0).flip(0)
        if span.is_cpu and (steps.valid & ((span < 1) | (span > room))).any():
            raise ValueError(f"{name} gave a span that is below 1 or runs past the last valid row")
