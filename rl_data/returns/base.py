"""What the built-in estimators share: checked settings, transforms, and their saved state."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from rl_data import graphs
from rl_data.batch import Steps
from rl_data.boundary import close
from rl_data.nest import Nest
from rl_data.protocols import State
from rl_data.returns.critic import Critic
from rl_data.returns.scan import bootstrapped
from rl_data.returns.schedules import Checks as Checks
from rl_data.returns.schedules import Schedule, Tunable
from rl_data.returns.transforms import BUFFER_KINDS, Transform
from rl_data.settings import SettingError, within

TIME = "_time"  # The target that becomes `batch.time`.
_SETTINGS = ("gamma", "lam", "n", "horizon", "_critic", "one_step", "_schedules", "_changed", "_numbers")
Targets = dict[str, Nest]
Transforms = Iterable[Transform] | Mapping[str, Transform]
Value = TypeVar("Value")


class derived(Generic[Value]):
    """Like `property`, but an instance may still assign a value of its own."""

    def __init__(self, function: Callable[[Any], Value]) -> None:
        self.function = function
        self.__doc__ = function.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> Value:
        return self if instance is None else self.function(instance)  # type: ignore[return-value]


def _checked_transforms(name: str, transforms: Transforms) -> list[Transform]:
    if not isinstance(transforms, list):
        transforms = _listed(transforms)
    for transform in transforms:
        if not isinstance(transform, Transform):
            raise SettingError(f"{name} must each be an rl_data.returns.Transform; got {transform!r}")
    return transforms


def _listed(transforms: Transforms) -> list[Transform]:
    return list(transforms.values() if isinstance(transforms, Mapping) else transforms)


class BuiltIn(Tunable):
    """Runs the reward transforms, then `targets`, then the other transforms in their order.

    A setting may be changed at any time, and so may the list `transforms`. It applies from the next call.
    `gamma`, `lam`, `n` and `horizon` also take a schedule: `Anneal`, or any function of the run's `Progress`.

    Args:
        gamma: the discount, from 0 to 1.
        transforms: a list of them, or a mapping whose values they are.

    Attributes:
        horizon: steps of look-ahead in replay. None: the whole rollout, episode or sequence.
        serves: the kinds of buffer that it works with.
    """

    gamma: float
    horizon: int | None = None
    serves: tuple[str, ...] = BUFFER_KINDS
    _checks: ClassVar[Checks] = {"gamma": within, "transforms": _checked_transforms}

    def __init__(self, gamma: float | Schedule, transforms: Transforms = ()) -> None:
        self.gamma = gamma  # type: ignore[assignment]
        self.transforms = _listed(transforms)

    @derived
    def needs(self) -> tuple[str, ...]:
        """The agent's methods that it calls, itself or through its transforms."""
        methods: list[str] = []
        for transform in _checked_transforms("transforms", self.transforms):
            methods += transform.needs
        return tuple(dict.fromkeys([*self._own_needs(), *methods]))

    @derived
    def reads_obs(self) -> bool:
        """False lets a buffer leave the observations out of `steps`."""
        return True

    @derived
    def fusable(self) -> bool:
        """Whether a replay buffer may compute the targets itself, as plain n-step sums."""
        return False

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        """The targets, `[T, B]` each, before any transform of them."""
        raise NotImplementedError

    @torch.no_grad()
    def __call__(self, steps: Steps, agent: object = None) -> Targets:
        """The targets of `steps`, `[T, B]` each. `agent` has the methods that `needs` names."""
        transforms = _checked_transforms("transforms", self.transforms)
        graphs.uses(self, *transforms)
        steps = closed(steps)
        critic = Critic(steps, agent)
        for transform in transforms:
            if transform.key == "reward":
                steps = replace(steps, reward=transform(steps.reward, steps, critic))
        targets = self.targets(steps, critic)
        for transform in transforms:
            if transform.key == "advantage":
                _add_advantage(targets, critic)
            if transform.key != "reward":
                targets[transform.output] = transform(targets[transform.key], steps, critic)
        return completed(targets, steps, critic)

    def state_dict(self) -> State:
        """The running statistics of its transforms, and the settings that changed since it was built."""
        transforms = [transform.state_dict() for transform in self.transforms]
        return {"transforms": transforms, "settings": self._saved_settings()}

    def load_state_dict(self, state: State) -> None:
        """Restore what `state_dict` gave, into the same transforms."""
        if "transforms" not in state:
            raise SettingError("cannot resume: the checkpoint's estimator had streams, or was not a built-in one")
        if len(state["transforms"]) != len(self.transforms):
            raise SettingError("the checkpoint's estimator had other transforms")
        for transform, saved in zip(self.transforms, state["transforms"], strict=True):
            transform.load_state_dict(saved)
        self._load_settings(state.get("settings", {}))

    def _tuning(self) -> tuple[object, ...]:
        return *self._numbers, len(self.transforms), self.fusable

    def _own_needs(self) -> tuple[str, ...]:
        return ("value",)


def leaves_obs_to_critic(estimator: BuiltIn) -> bool:
    """Whether its class and those of its transforms each say `obs_through_critic = True` in their own body.

    That is not inherited, since a subclass may read `steps.obs` itself.
    """
    return all(vars(type(part)).get("obs_through_critic") for part in (estimator, *estimator.transforms))


def adopt(own: BuiltIn, original: BuiltIn) -> None:
    """Give `own`, a copy of `original`, what a run may have set on that since, apart from the transforms."""
    vars(own).update({name: value for name, value in vars(original).items() if name in _SETTINGS})


def closed(steps: Steps) -> Steps:
    """`steps`, truncated wherever padding follows an open episode."""
    return replace(steps, truncated=close(steps.terminated, steps.truncated, steps.valid))


def bootstrap(targets: Targets, next_value: Tensor) -> None:
    """Fold `discount` and `span` into `returns`, with `next_value` `[T, B]`."""
    targets["returns"] = bootstrapped(targets["returns"], targets.pop("discount"), targets.pop("span"), next_value)


def completed(targets: Targets, steps: Steps, critic: Critic) -> Targets:
    """An on-policy agent does not bootstrap, so it gets whole `returns`, and an `advantage`."""
    if steps.on_policy:
        if "discount" in targets:
            bootstrap(targets, critic.next_value)
        _add_advantage(targets, critic)
    return targets


def _add_advantage(targets: Targets, critic: Critic) -> None:
    if "advantage" not in targets:
        has_value = critic.available or critic.stored is not None
        targets["advantage"] = targets["returns"] - critic.value if has_value else targets["returns"]
