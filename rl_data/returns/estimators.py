"""The built-in estimators and their base class. The formulas and papers are in the docstrings of `functions`."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import ClassVar, Protocol, TypeGuard, runtime_checkable

import torch
from torch import Tensor

from rl_data import graphs
from rl_data.batch import Steps
from rl_data.boundary import bootstraps
from rl_data.nest import Nest
from rl_data.protocols import Progress, State
from rl_data.returns import functions
from rl_data.returns.critic import Critic, ObservationSource
from rl_data.returns.info import Info
from rl_data.returns.inputs import checked_discounts
from rl_data.returns.scan import Discount, bootstrapped, td_scan, window_sums
from rl_data.returns.schedules import Checks, Schedule, Tunable
from rl_data.returns.transforms import BUFFER_KINDS, ON_POLICY, Transform
from rl_data.settings import SettingError, choice, count, positive, switch, within
from rl_data.validator import RETURNS, Validator

MAX_HORIZON = 1_000_000_000
_DEFAULT_HORIZON = 8
TIME = "_time"  # The target that becomes `batch.time`.
_COPIED = ("gamma", "lam", "n", "horizon", "clips", "_critic", "one_step", "_schedules", "_changed")
_OF_SOME_ESTIMATORS = ("lam", "n", "critic", "one_step", "clip_rho", "clip_c", "clip_pg_rho")
Gamma = float | Schedule | Info
Targets = dict[str, Nest]
Transforms = Iterable[Transform] | Mapping[str, Transform]


def _checked_transforms(name: str, transforms: Transforms) -> list[Transform]:
    if not isinstance(transforms, list):
        transforms = list(transforms.values() if isinstance(transforms, Mapping) else transforms)
    for transform in transforms:
        if not isinstance(transform, Transform):
            raise SettingError(f"{name} must each be an rl_data.returns.Transform; got {transform!r}")
    return transforms


def _checked_gamma(name: str, gamma: object) -> float | Info:
    if not isinstance(gamma, Info):
        return within(name, gamma)
    within(f"the default of {name}", gamma.default or 0)
    return gamma


class BuiltIn(Tunable):
    """The base of the built-in estimators. It runs the reward transforms, then `targets`, then the other transforms.

    Any setting, and the list `transforms`, may be changed at any time. The change applies from the next call.
    `gamma`, `lam`, `n` and `horizon` also take a schedule: `Anneal`, or any function of the run's `Progress`.

    Args:
        gamma: the discount, from 0 to 1; or `Info(key)`, for a discount that each step's `info` gives.
        transforms: a list of `Transform`s, or a mapping with them as values.

    Attributes:
        horizon: steps of look-ahead in replay. None: the whole rollout, episode or sequence.
        serves: the kinds of buffer that it works with.
        fusable: whether a replay buffer may compute the targets itself, as plain n-step sums.
    """

    gamma: float | Info
    horizon: int | None = None
    serves: tuple[str, ...] = BUFFER_KINDS
    fusable = False
    _own_needs: tuple[str, ...] = ("value",)
    _checks: ClassVar[Checks] = {"gamma": _checked_gamma, "transforms": _checked_transforms}

    def __init__(self, gamma: Gamma, transforms: Transforms = ()) -> None:
        self.gamma = gamma  # type: ignore[assignment]
        self.transforms = list(_checked_transforms("transforms", transforms))

    def __setattr__(self, name: str, value: object) -> None:
        """Refuse a setting that only other estimators have, as nothing would read it. A subclass may add any."""
        if name in _OF_SOME_ESTIMATORS and name not in self._checks and type(self) in _BUILT_INS:
            arguments = inspect.signature(type(self)).parameters
            if name not in arguments:
                raise SettingError(f"{type(self).__name__} has no {name}: its settings are {', '.join(arguments)}")
        super().__setattr__(name, value)

    @property
    def needs(self) -> tuple[str, ...]:
        """The agent's methods that it or its transforms call. A subclass may assign its own tuple."""
        if "needs" in vars(self):
            return tuple(vars(self)["needs"])
        methods = self._own_needs
        for transform in _checked_transforms("transforms", self.transforms):
            methods += tuple(transform.needs)
        return tuple(dict.fromkeys(methods))

    @needs.setter
    def needs(self, methods: tuple[str, ...]) -> None:
        vars(self)["needs"] = methods

    @property
    def only_asks_for_values(self) -> bool:
        """Whether observations are read only by `agent.value`, so that `steps` need not hold a copy of them.

        The estimator's class and each transform's class must have `obs_through_critic = True` in its own body. The flag
        is not inherited, because a subclass may read `steps.obs` directly.
        """
        for part in (self, *self.transforms):
            if not vars(type(part)).get("obs_through_critic"):
                return False
        return "evaluate" not in self.needs

    @property
    def reads_obs(self) -> bool:
        """False lets a replay buffer leave the observations out of `steps`."""
        return not self.only_asks_for_values or bool(self.needs)

    def works_with(self, kind: str) -> bool:
        """Whether it and all its transforms name this kind of buffer in `serves`."""
        parts: list[BuiltIn | Transform] = [self, *_checked_transforms("transforms", self.transforms)]
        return all(kind in (part.serves or ()) for part in parts)

    def discounts(self, steps: Steps) -> Discount:
        """`gamma` if it is a number. If it is an `Info`, each step's discount, `[T, B]`, and 0 on padding."""
        if not isinstance(self.gamma, Info):
            return self.gamma
        name = f"the discount {self.gamma.key!r}"
        stored = self.gamma(steps)
        if not isinstance(stored, Tensor) or stored.numel() != steps.reward.numel():
            raise SettingError(f"{name} must be one number at each step")
        return checked_discounts(name, torch.where(steps.valid, stored.to(steps.reward).view_as(steps.valid), 0.0))

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        """The targets, `[T, B]` each, before any transform of them."""
        raise NotImplementedError

    @torch.no_grad()
    def __call__(self, steps: Steps, agent: object = None, source: ObservationSource | None = None) -> Targets:
        """The targets of `steps`, `[T, B]` each. `agent` has what `needs` names. See `Critic` for `source`."""
        transforms = _checked_transforms("transforms", self.transforms)
        graphs.uses(self, *transforms)
        steps = truncate_at_padding(steps)
        critic = Critic(steps, agent, source)
        for transform in transforms:
            if transform.key == "reward":
                steps = replace(steps, reward=transform(steps.reward, steps, critic))
        targets = self.targets(steps, critic)
        for transform in transforms:
            if transform.key == "advantage":
                _add_advantage(targets, critic)
            if transform.key != "reward":
                targets[transform.output] = transform(targets[transform.key], steps, critic)
        targets = complete_on_policy(targets, steps, critic)
        if steps.reward.is_cpu and "returns" in targets:  # On an accelerator, the NaN loss stops the run.
            Validator("time step").check("the return", targets["returns"], RETURNS)
        return targets

    def state_dict(self) -> State:
        """The running statistics of its transforms, and the settings that have changed since it was built."""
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
        settings = vars(self) | {"gamma": repr(self.gamma)} if isinstance(self.gamma, Info) else vars(self)
        return *map(settings.get, self._built_with), len(self.transforms), self.fusable


@runtime_checkable
class _Follows(Protocol):
    def follow(self, progress: Progress, /) -> None: ...


def follow(estimator: object, progress: Progress) -> None:
    """Update the scheduled settings of any estimator to their values at `progress`."""
    if isinstance(estimator, BuiltIn) and type(estimator).follow is Tunable.follow and not estimator._schedules:
        return
    if estimator is not None and isinstance(estimator, (Tunable, _Follows)):
        estimator.follow(progress)


def tuning(estimator: object) -> tuple[object, ...]:
    """The estimator's current settings as plain values. When they change, targets computed earlier are out of date."""
    return (type(estimator).__name__, *estimator._tuning()) if isinstance(estimator, Tunable) else ()


def copy_settings(copy: BuiltIn, original: BuiltIn) -> None:
    """Give `copy` the current settings and schedules of `original`. The transforms are not copied."""
    vars(copy).update({name: value for name, value in vars(original).items() if name in _COPIED})


def truncate_at_padding(steps: Steps) -> Steps:
    """`steps`, marked as truncated wherever padding follows an unfinished episode, so that no sum runs into it."""
    truncated = steps.truncated.clone()
    truncated[:-1] |= (steps.valid[:-1] > steps.valid[1:]) > steps.terminated[:-1]  # a & ~b & ~c, in two kernels
    return replace(steps, truncated=truncated)


def bootstrap(targets: Targets, next_value: Tensor) -> None:
    """Add the bootstrap from `next_value`, `[T, B]`, to `returns`, and remove `discount` and `span`."""
    targets["returns"] = bootstrapped(targets["returns"], targets.pop("discount"), targets.pop("span"), next_value)


def complete_on_policy(targets: Targets, steps: Steps, critic: Critic) -> Targets:
    """On-policy agents do not bootstrap, so complete their `returns` here, and add an `advantage`."""
    if steps.on_policy:
        if "discount" in targets:
            bootstrap(targets, critic.next_value)
        _add_advantage(targets, critic)
    return targets


def _add_advantage(targets: Targets, critic: Critic) -> None:
    if "advantage" not in targets:
        has_value = critic.available or critic.stored is not None
        targets["advantage"] = targets["returns"] - critic.value if has_value else targets["returns"]


def _look_ahead(name: str, value: object) -> int:
    return count(name, value, maximum=MAX_HORIZON)


class ReturnToGo(BuiltIn):
    """The discounted sum of rewards from each step to its episode's end, even beyond the batch. It never bootstraps.

    The batch also gets `time` and `extras["ended"]`. `ended` is False if the buffer does not hold the episode's end
    yet; the sum then covers only the rewards so far. On-policy, `advantage` is the return minus any `Baseline`.

    Args:
        gamma: the discount, from 0 to 1; or `Info(key)`, for a discount that each step's `info` gives.
        transforms: of the rewards, the returns or the advantage.
    """

    capturable = True
    obs_through_critic = True
    horizon = 1  # Buffers know that this estimator reads to the episode's end.
    _own_needs = ()

    def __init__(self, gamma: Gamma = 1.0, transforms: Transforms = ()) -> None:
        super().__init__(gamma, transforms)

    def __call__(self, steps: Steps, agent: object = None, source: ObservationSource | None = None) -> Targets:
        """The targets, `[T, B]` each. Values are neither computed nor subtracted, unless a transform needs them."""
        return super().__call__(steps, agent, source) if self.needs else super().__call__(replace(steps, value=None))

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        """`returns`, `[T, B]`. With `steps.around`, also the time and `ended`."""
        reward = torch.where(steps.valid, steps.reward, 0.0)  # A transform may have made the padding nonzero.
        gamma = self.discounts(steps)
        targets = {"returns": functions.discounted(reward, steps.terminated, steps.truncated, gamma=gamma)}
        if steps.around and "time" in steps.around:
            ended = functions.discounted(steps.around["ends"].float(), steps.terminated, steps.truncated, gamma=1.0)
            targets |= {TIME: steps.around["time"], "ended": (ended > 0) & steps.valid}
        return targets


class MonteCarlo(BuiltIn):
    """Return-to-go. Bootstraps at truncations and rollout ends when the agent has `value`.

    Args:
        gamma: the discount, from 0 to 1; or `Info(key)`, for a discount that each step's `info` gives.
        transforms: of the rewards, the returns or the advantage.
    """

    capturable = True
    obs_through_critic = True
    serves = ON_POLICY
    _own_needs = ()

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        """`returns`, `[T, B]`."""
        next_value = critic.next_value if critic.available else None
        returns = functions.discounted(
            steps.reward, steps.terminated, steps.truncated, gamma=self.discounts(steps), next_value=next_value
        )
        return {"returns": returns}


class NStep(BuiltIn):
    """Sums up to `n` rewards. In replay it leaves the bootstrap to the agent, through `discount`.

    With a constant `gamma` and no options, replay computes these sums in `storage.kernels.nstep`, and does not call
    `targets`. A subclass is always called.

    Args:
        n: the most steps to sum, up to a billion.
        gamma: the discount, from 0 to 1; or `Info(key)`, for a discount that each step's `info` gives.
        transforms: of the rewards, the returns or the advantage.
        critic: bootstrap in the estimator instead, from `"v"`, V(s), or from `"q"`, Q(s, a) of the next action taken.
        one_step: also serve `one_step_returns`, `one_step_discount` and `one_step_next_obs` in `batch.extras`.
    """

    capturable = True
    obs_through_critic = True
    _checks: ClassVar[Checks] = BuiltIn._checks | {"n": _look_ahead, "one_step": switch}
    _critic: str | None = None
    n: int

    def __init__(
        self,
        n: int | Schedule,
        gamma: Gamma,
        transforms: Transforms = (),
        *,
        critic: str | None = None,
        one_step: bool = False,
    ) -> None:
        super().__init__(gamma, transforms)
        self.n = n  # type: ignore[assignment]
        self.critic = critic
        self.one_step = one_step

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in ("n", "critic"):
            self.horizon = self.n + (self._critic == "q")  # Q of the next action lies one step further.

    @property
    def critic(self) -> str | None:
        """As given, or `"v"` if a transform reads the returns: a partial sum cannot be normalised or compared."""
        if self._critic is None and any(transform.key != "reward" for transform in self.transforms):
            return "v"
        return self._critic

    @critic.setter
    def critic(self, critic: str | None) -> None:
        self._critic = choice("critic", critic, (None, "v", "q"))

    @property
    def only_asks_for_values(self) -> bool:
        """See `BuiltIn`. False with `one_step`, which puts observations into the batch."""
        return not self.one_step and super().only_asks_for_values

    @property
    def fusable(self) -> bool:  # type: ignore[override]
        """Whether its targets are plain n-step sums, which a store can compute while it gathers the batch."""
        is_plain = type(self) is NStep and type(self.gamma) is float
        return is_plain and not (self.transforms or self.one_step or self._critic)

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        """`returns`, `[T, B]`. In replay without a `critic`, also `discount` and `span`."""
        gamma = self.discounts(steps)
        returns, discount, span = window_sums(
            steps.reward, steps.terminated, steps.truncated, steps.valid, gamma, self.n
        )
        targets = {"returns": returns, "discount": discount, "span": span}
        if self.critic or steps.on_policy:
            bootstrap(targets, critic.next_q if self.critic == "q" else critic.next_value)
        if self.one_step:
            targets["one_step_returns"] = steps.reward
            targets["one_step_discount"] = gamma * bootstraps(steps.terminated).to(steps.reward.dtype)
            targets["one_step_next_obs"] = steps.next_obs
        return targets

    @property
    def _own_needs(self) -> tuple[str, ...]:  # type: ignore[override]
        return {None: (), "v": ("value",), "q": ("evaluate",)}[self.critic]


def fusable(estimator: object) -> TypeGuard[NStep]:
    """Whether it is a plain n-step sum, which the store can compute as it gathers."""
    return isinstance(estimator, NStep) and estimator.fusable


class TraceEstimator(BuiltIn):
    """An estimator with an eligibility trace, which decays by `lam` at each step."""

    _checks: ClassVar[Checks] = BuiltIn._checks | {"lam": within}
    lam: float

    def __init__(self, gamma: Gamma, lam: float | Schedule, transforms: Transforms = ()) -> None:
        super().__init__(gamma, transforms)
        self.lam = lam  # type: ignore[assignment]


def _horizon(name: str, value: object) -> int | None:
    return None if value is None else _look_ahead(name, value)


class HorizonEstimator(TraceEstimator):
    """An estimator with an eligibility trace, which in replay is cut off after `horizon` steps."""

    _checks: ClassVar[Checks] = TraceEstimator._checks | {"horizon": _horizon}

    def __init__(
        self,
        gamma: Gamma,
        lam: float | Schedule,
        transforms: Transforms = (),
        *,
        horizon: int | Schedule = _DEFAULT_HORIZON,
    ) -> None:
        super().__init__(gamma, lam, transforms)
        self.horizon = horizon  # type: ignore[assignment]


class TDLambda(HorizonEstimator):
    """Lambda-returns. Needs the agent's `value`.

    Args:
        gamma: the discount, from 0 to 1; or `Info(key)`, for a discount that each step's `info` gives.
        lam: 0 gives one-step returns, and 1 the longest.
        transforms: of the rewards, the returns or the advantage.
        horizon: steps of look-ahead in replay, up to a billion. On-policy it reads the whole round: leave it out.
    """

    capturable = True
    obs_through_critic = True

    def works_with(self, kind: str) -> bool:
        """See `BuiltIn.works_with`. A `horizon` other than the default needs replay."""
        has_horizon = self.horizon not in (None, _DEFAULT_HORIZON) or "horizon" in self._schedules
        return super().works_with(kind) and not (has_horizon and kind in ("rollout", "episode"))

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        """`returns`, `[T, B]`."""
        gamma = self.discounts(steps)
        returns = functions.td_lambda(
            steps.reward, critic.next_value, steps.terminated, steps.truncated, gamma=gamma, lam=self.lam
        )
        return {"returns": returns}


class Retrace(HorizonEstimator):
    """Off-policy Q targets. Needs `q`, `next_value` and `log_prob` from `evaluate`, and `log_prob` from `act`.

    Args:
        gamma: the discount, from 0 to 1; or `Info(key)`, for a discount that each step's `info` gives.
        lam: 0 gives one-step targets, and 1 the longest traces.
        transforms: of the rewards, the returns or the advantage.
        horizon: steps of look-ahead, up to a billion.
    """

    capturable = True
    serves = ("nstep", "sequence")
    _own_needs = ("evaluate",)

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        """`returns`, `[T, B]`: a target for Q(s, a)."""
        returns = functions.retrace(
            steps.reward,
            critic.evaluated("q"),
            critic.evaluated("next_value"),
            critic.log_ratio,
            steps.terminated,
            steps.truncated,
            gamma=self.discounts(steps),
            lam=self.lam,
        )
        return {"returns": returns}


class GAE(TraceEstimator):
    """Generalised advantage estimation. Needs the agent's `value`.

    Args:
        gamma: the discount, from 0 to 1; or `Info(key)`, for a discount that each step's `info` gives.
        lam: 0 gives the TD error, and 1 the return minus the value.
        transforms: of the rewards, the returns or the advantage.
    """

    capturable = True
    obs_through_critic = True
    serves = ON_POLICY

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        """`returns` and `advantage`, `[T, B]`."""
        inputs = steps.reward, critic.value, critic.next_value, steps.terminated, steps.truncated
        gamma = self.discounts(steps)
        if inputs[0].dtype is inputs[1].dtype is torch.float32 and inputs[0].ndim == 2 and not inputs[0].requires_grad:
            advantage, returns = td_scan(*inputs, gamma, self.lam)  # A buffer's tensors need no conversion.
        else:
            advantage, returns = functions.gae(*inputs, gamma=gamma, lam=self.lam)
        return {"returns": returns, "advantage": advantage}


def _clip_setting(name: str) -> property:
    """One entry of `VTrace.clips`, as an attribute."""

    def assign(estimator: "VTrace", clip: float) -> None:
        estimator.clips = {**estimator.clips, name: positive(name, clip)}

    return property(lambda estimator: estimator.clips[name], assign, doc=f"The entry `{name}` of `clips`.")


class VTrace(TraceEstimator):
    """Off-policy values and advantages.

    Needs `value`, `next_value` and `log_prob` from `evaluate`, and `log_prob` from `act`.

    Args:
        gamma: the discount, from 0 to 1; or `Info(key)`, for a discount that each step's `info` gives.
        lam: 0 gives one-step targets, and 1 the longest traces.
        transforms: of the rewards, the returns or the advantage.
        clip_rho: the largest importance ratio on a TD error.
        clip_c: the largest importance ratio in the trace.
        clip_pg_rho: the largest importance ratio on the advantage.

    Attributes:
        clips: the three clips, by name.
    """

    capturable = True
    corrects_lag = True
    clip_rho = _clip_setting("clip_rho")
    clip_c = _clip_setting("clip_c")
    clip_pg_rho = _clip_setting("clip_pg_rho")
    _own_needs = ("evaluate",)

    def __init__(
        self,
        gamma: Gamma,
        lam: float | Schedule,
        transforms: Transforms = (),
        *,
        clip_rho: float = 1.0,
        clip_c: float = 1.0,
        clip_pg_rho: float = 1.0,
    ) -> None:
        super().__init__(gamma, lam, transforms)
        self.clips: dict[str, float] = {}
        self.clip_rho = clip_rho
        self.clip_c = clip_c
        self.clip_pg_rho = clip_pg_rho

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        """`returns`, a target for V(s), and `advantage`; in replay also `q_returns`, for Q(s, a). Each `[T, B]`."""
        value = critic.evaluated("value")
        next_value = critic.evaluated("next_value")
        gamma = self.discounts(steps)
        advantage, returns = functions.vtrace(
            steps.reward,
            value,
            next_value,
            critic.log_ratio,
            steps.terminated,
            steps.truncated,
            gamma=gamma,
            lam=self.lam,
            **self.clips,
        )
        targets = {"returns": returns, "advantage": advantage}
        if not steps.on_policy:
            next_error = (returns - value).roll(-1, 0).masked_fill(critic.cut, 0.0)
            next_target = torch.where(bootstraps(steps.terminated), next_value, 0.0) + self.lam * next_error
            targets["q_returns"] = steps.reward + gamma * next_target
        return targets


_BUILT_INS = ReturnToGo, MonteCarlo, NStep, TDLambda, Retrace, GAE, VTrace
