"""The `Estimator` protocol, and `estimate`, through which buffers call any estimator."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import torch

from rl_data import graphs, nest
from rl_data.batch import VECTOR_REWARD, Steps, device_of
from rl_data.protocols import Progress, State
from rl_data.returns.critic import Critic, ValueHead, uses_agent, vector_entry, with_value_cache
from rl_data.returns.estimators import BuiltIn, Targets, complete_on_policy, follow, truncate_at_padding, tuning
from rl_data.returns.info import Info
from rl_data.returns.schedules import Tunable
from rl_data.returns.transforms import Normalize, RunningTransform, Transform
from rl_data.settings import SettingError

__all__ = ["Composite", "Estimator", "Stateful", "Targets", "estimate", "parts_of", "running_transforms"]

_FLOAT_TARGETS = ("returns", "advantage", "discount")


@runtime_checkable
class Estimator(Protocol):
    """Turns raw steps into targets. Any callable with these two attributes is one."""

    @property
    def horizon(self) -> int | None:
        """Steps of look-ahead in replay. None: the whole rollout, episode or sequence."""

    @property
    def needs(self) -> tuple[str, ...]:
        """The agent's methods that it calls."""

    def __call__(self, steps: Steps, agent: Any) -> Targets:
        """`returns`; optionally `advantage`, and `discount` with `span`: each `[T, B]`. Other keys become extras."""


@runtime_checkable
class Stateful(Protocol):
    """An estimator or a sampler whose state is saved in checkpoints."""

    def state_dict(self) -> State:
        """Tensors, arrays and plain values."""

    def load_state_dict(self, state: State, /) -> None:
        """The inverse of `state_dict`."""


class Composite(Tunable):
    """An estimator made of others. It runs them through `estimate`, so its targets are already checked."""

    @property
    def parts(self) -> list[Estimator]:
        """The estimators within it. The first one gives the batch's own fields."""
        raise NotImplementedError

    @property
    def horizon(self) -> int | None:
        """The longest horizon of its parts."""
        horizons = [part.horizon for part in self.parts]
        return None if None in horizons else max(filter(None, horizons))

    @property
    def gamma(self) -> float | Info:
        """The discount of its first part, for `train/discounted_return`."""
        first = self.parts[0]
        return first.gamma if isinstance(first, BuiltIn) else 1.0

    def follow(self, progress: Progress) -> None:
        """Give the scheduled settings of each part their values at `progress`."""
        for part in self.parts:
            follow(part, progress)

    def _tuning(self) -> tuple[object, ...]:
        return tuple(map(tuning, self.parts))


def parts_of(estimator: Estimator) -> list[Estimator]:
    """The parts of a `Composite`, or else the estimator alone."""
    return estimator.parts if isinstance(estimator, Composite) else [estimator]


def discount_infos(estimator: Estimator) -> list[Info]:
    """The entries of `info` that it, or any of its parts, takes as each step's discount."""
    return [part.gamma for part in parts_of(estimator) if isinstance(part, BuiltIn) and isinstance(part.gamma, Info)]


def running_transforms(estimator: Estimator) -> list[Transform]:
    """The estimator's transforms that keep statistics from call to call."""
    transforms = estimator.transforms if isinstance(estimator, BuiltIn) else []
    stateful = [each for each in transforms if isinstance(each, RunningTransform)]
    return [each for each in stateful if not isinstance(each, Normalize) or each.running]


def estimate(estimator: Estimator, steps: Steps, agent: object) -> Targets:
    """Run any estimator on the agent's device, check its `[T, B]` targets, and return them on the steps' device.

    A vector reward is estimated entry by entry, and its targets are `[T, B, K]`.
    """
    vector = steps.extras.get(VECTOR_REWARD)
    graphs.uses(estimator)
    if not isinstance(estimator, (BuiltIn, Composite)):
        uses_agent(agent)
    if isinstance(estimator, BuiltIn) and estimator.fusable and not steps.on_policy and vector is None:
        return estimator.targets(steps, Critic(steps, None))  # Plain sums need no agent, and no check.
    steps_device = steps.reward.device
    device = device_of(agent, steps_device)
    steps = truncate_at_padding(steps if device == steps_device else steps.to(device))
    with torch.no_grad():
        if isinstance(estimator, Composite):
            targets = estimator(steps, agent)
        elif isinstance(steps.value, Mapping) and steps.on_policy:
            raise SettingError(f"act() gave a value for each of {list(steps.value)}, which needs Streams(...)")
        else:
            targets = (_estimate_scalar if vector is None else _estimate_vector)(estimator, steps, agent)
    return {key: nest.apply(lambda leaf: leaf.to(steps_device), target) for key, target in targets.items()}


def _estimate_scalar(estimator: Estimator, steps: Steps, agent: object) -> Targets:
    targets = dict(estimator(steps, agent))
    _check_targets(type(estimator).__name__, targets, steps)
    targets = complete_on_policy(targets, steps, Critic(steps, agent))
    for key in targets.keys() & _FLOAT_TARGETS:
        targets[key] = targets[key].float()
    return targets


def _estimate_vector(estimator: Estimator, steps: Steps, agent: object) -> Targets:
    for transform in running_transforms(estimator):
        raise SettingError(
            f"{type(transform).__name__} keeps the statistics of one reward, and this is a vector. Give each entry a "
            "stream of its own: Stream(estimator, source=0)"
        )
    rewards = steps.extras[VECTOR_REWARD].float().unbind(2)
    agent = with_value_cache(agent)
    each = []
    has_values = steps.value is not None and steps.on_policy
    for index, reward in enumerate(rewards):
        entry = index, len(rewards)
        stored = vector_entry("act()'s value", steps.value, *entry) if has_values else None
        entry_steps = replace(steps, reward=reward.contiguous(), value=stored)
        each.append(_estimate_scalar(estimator, entry_steps, None if agent is None else ValueHead(agent, entry, steps)))
    # Spans, flags and observations are the same for all entries.
    stacked = [key for key, target in each[0].items() if _is_float(target) and not key.endswith("next_obs")]
    return each[0] | {key: torch.stack([targets[key] for targets in each], 2) for key in stacked}


def _is_float(target: object) -> bool:
    return isinstance(target, torch.Tensor) and target.is_floating_point()


def _check_targets(name: str, targets: Targets, steps: Steps) -> None:
    if "returns" not in targets or ("discount" in targets) != ("span" in targets):
        raise ValueError(f"{name} must give 'returns', and 'discount' only with 'span'; got {list(targets)}")
    for key, leaf in nest.named_leaves(targets):
        shape = leaf.shape if key in _FLOAT_TARGETS or key == "span" else leaf.shape[:2]
        if shape != steps.reward.shape:
            raise ValueError(f"{name} gave {key} of shape {list(leaf.shape)}; expected {list(steps.reward.shape)}")
    if "span" not in targets:
        return
    span = targets["span"] = torch.where(steps.valid, targets["span"].long(), 0)
    if span.is_cpu:  # On a GPU this check would be a sync.
        room = steps.valid.flip(0).cumsum(0).flip(0)
        if (steps.valid & ((span < 1) | (span > room))).any():
            raise ValueError(f"{name} gave a span that is below 1 or runs past the last valid row")
