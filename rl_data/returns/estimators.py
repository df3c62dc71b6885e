"""The built-in estimators. Each docstring of `functions` has the formula and the paper."""

from dataclasses import replace
from typing import ClassVar

import torch

from rl_data.batch import Steps
from rl_data.boundary import bootstraps
from rl_data.returns import functions
from rl_data.returns.base import TIME, Checks, Targets, Transforms, bootstrap, derived, leaves_obs_to_critic
from rl_data.returns.base import BuiltIn as BuiltIn
from rl_data.returns.critic import Critic
from rl_data.returns.scan import window_sums
from rl_data.returns.schedules import Schedule
from rl_data.returns.transforms import ON_POLICY
from rl_data.settings import choice, count, positive, within

MAX_HORIZON = 1_000_000_000


def _look_ahead(name: str, value: object) -> int:
    return count(name, value, maximum=MAX_HORIZON)


class ReturnToGo(BuiltIn):
    """The rewards from each step to its episode's end, however few steps the batch has. It never bootstraps.

    The batch also gets `time`, and `extras["ended"]`: False where the episode's end is not held yet, so that the sum
    is only of the rewards so far. On-policy, `advantage` is the return itself, unless a `Baseline` is subtracted.

    Args:
        gamma: the discount, from 0 to 1.
        transforms: of the rewards, the returns or the advantage.
    """

    capturable = True
    obs_through_critic = True
    horizon = 1  # Buffers read on to the episode's end by themselves.

    def __init__(self, gamma: float | Schedule = 1.0, transforms: Transforms = ()) -> None:
        super().__init__(gamma, transforms)

    @derived
    def reads_obs(self) -> bool:
        """Whether it may look at observations."""
        return not leaves_obs_to_critic(self) or bool(self.needs)

    def __call__(self, steps: Steps, agent: object = None) -> Targets:
        """As any estimator. No value is asked for or subtracted unless a transform needs one."""
        return super().__call__(steps, agent) if self.needs else super().__call__(replace(steps, value=None), None)

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        """`returns`, `[T, B]`. With `steps.around`, also the time and `ended`."""
        reward = torch.where(steps.valid, steps.reward, 0.0)  # A transform may have paid the padding.
        targets = {"returns": functions.discounted(reward, steps.terminated, steps.truncated, gamma=self.gamma)}
        if steps.around and "time" in steps.around:
            ended = functions.discounted(steps.around["ends"].float(), steps.terminated, steps.truncated, gamma=1.0)
            targets |= {TIME: steps.around["time"], "ended": (ended > 0) & steps.valid}
        return targets

    def _own_needs(self) -> tuple[str, ...]:
        return ()


class MonteCarlo(BuiltIn):
    """Return-to-go. Bootstraps at truncations and rollout ends when the agent has `value`.

    Args:
        gamma: the discount, from 0 to 1.
        transforms: of the rewards, the returns or the advantage.
    """

    capturable = True
    obs_through_critic = True
    serves = ON_POLICY

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        """`returns`, `[T, B]`."""
        next_value = critic.next_value if critic.available else None
        returns = functions.discounted(
            steps.reward, steps.terminated, steps.truncated, gamma=self.gamma, next_value=next_value
        )
        return {"returns": returns}

    def _own_needs(self) -> tuple[str, ...]:
        return ()


class NStep(BuiltIn):
    """Sums up to `n` rewards. In replay it leaves the bootstrap to the agent, through `discount`.

    Args:
        n: the most steps to sum, up to a billion.
        gamma: the discount, from 0 to 1.
        transforms: of the rewards, the returns or the advantage.
        critic: bootstrap here instead, from `"v"`, V(s), or from `"q"`, Q(s, a) of the next action taken.
        one_step: also serve `one_step_returns`, `one_step_discount` and `one_step_next_obs` in `batch.extras`.
    """

    capturable = True
    obs_through_critic = True
    _checks: ClassVar[Checks] = BuiltIn._checks | {"n": _look_ahead}
    _critic: str | None = None
    n: int

    def __init__(
        self,
        n: int | Schedule,
        gamma: float | Schedule,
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

    @derived
    def reads_obs(self) -> bool:
        """Whether it may look at observations, as any subclass or transform of the user's may."""
        return not leaves_obs_to_critic(self) or self.one_step or self.critic is not None

    @derived
    def fusable(self) -> bool:
        """Whether it gives the plain sums and nothing else."""
        return type(self) is NStep and not (self.transforms or self.one_step or self._critic)

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        """`returns`, `[T, B]`; in replay without a `critic`, also `discount` and `span`."""
        returns, discount, span = window_sums(
            steps.reward, steps.terminated, steps.truncated, steps.valid, self.gamma, self.n
        )
        targets = {"returns": returns, "discount": discount, "span": span}
        if self.critic or steps.on_policy:
            bootstrap(targets, critic.next_q if self.critic == "q" else critic.next_value)
        if self.one_step:
            targets["one_step_returns"] = steps.reward
            targets["one_step_discount"] = self.gamma * bootstraps(steps.terminated).to(steps.reward.dtype)
            targets["one_step_next_obs"] = steps.next_obs
        return targets

    def _own_needs(self) -> tuple[str, ...]:
        return {None: (), "v": ("value",), "q": ("evaluate",)}[self.critic]


class Traced(BuiltIn):
    """An estimator with a trace, which decays by `lam` at each step."""

    _checks: ClassVar[Checks] = BuiltIn._checks | {"lam": within}
    lam: float

    def __init__(self, gamma: float | Schedule, lam: float | Schedule, transforms: Transforms = ()) -> None:
        super().__init__(gamma, transforms)
        self.lam = lam  # type: ignore[assignment]


def _horizon(name: str, value: object) -> int | None:
    return None if value is None else _look_ahead(name, value)


class Windowed(Traced):
    """An estimator with a trace, which replay cuts after `horizon` steps."""

    _checks: ClassVar[Checks] = Traced._checks | {"horizon": _horizon}

    def __init__(
        self,
        gamma: float | Schedule,
        lam: float | Schedule,
        transforms: Transforms = (),
        *,
        horizon: int | Schedule = 8,
    ) -> None:
        super().__init__(gamma, lam, transforms)
        self.horizon = horizon  # type: ignore[assignment]


class TDLambda(Windowed):
    """Lambda-returns. Needs the agent's `value`.

    Args:
        gamma: the discount, from 0 to 1.
        lam: 0 gives one-step returns, and 1 the longest.
        transforms: of the rewards, the returns or the advantage.
        horizon: steps of look-ahead in replay, up to a billion. On-policy, it reads the whole round.
    """

    capturable = True
    obs_through_critic = True

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        """`returns`, `[T, B]`."""
        returns = functions.td_lambda(
            steps.reward, critic.next_value, steps.terminated, steps.truncated, gamma=self.gamma, lam=self.lam
        )
        return {"returns": returns}


class Retrace(Windowed):
    """Off-policy Q targets. Needs `q`, `next_value` and `log_prob` from `evaluate`, and `log_prob` from `act`.

    Args:
        gamma: the discount, from 0 to 1.
        lam: 0 gives one-step targets, and 1 the longest traces.
        transforms: of the rewards, the returns or the advantage.
        horizon: steps of look-ahead, up to a billion.
    """

    capturable = True
    obs_through_critic = True
    serves = ("nstep", "sequence")

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        """`returns`, `[T, B]`: a target for Q(s, a)."""
        returns = functions.retrace(
            steps.reward,
            critic.evaluated("q"),
            critic.evaluated("next_value"),
            critic.log_ratio,
            steps.terminated,
            steps.truncated,
            gamma=self.gamma,
            lam=self.lam,
        )
        return {"returns": returns}

    def _own_needs(self) -> tuple[str, ...]:
        return ("evaluate",)


class GAE(Traced):
    """Generalised advantage estimation. Needs the agent's `value`.

    Args:
        gamma: the discount, from 0 to 1.
        lam: 0 gives the TD error, and 1 the return minus the value.
        transforms: of the rewards, the returns or the advantage.
    """

    capturable = True
    obs_through_critic = True
    serves = ON_POLICY

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        """`returns` and `advantage`, `[T, B]`."""
        advantage, returns = functions.gae(
            steps.reward,
            critic.value,
            critic.next_value,
            steps.terminated,
            steps.truncated,
            gamma=self.gamma,
            lam=self.lam,
        )
        return {"returns": returns, "advantage": advantage}


class VTrace(Traced):
    """Off-policy values and advantages.

    Needs `value`, `next_value` and `log_prob` from `evaluate`, and `log_prob` from `act`.

    Args:
        gamma: the discount, from 0 to 1.
        lam: 0 gives one-step targets, and 1 the longest traces.
        transforms: of the rewards, the returns or the advantage.
        clip_rho: the largest importance ratio on a TD error.
        clip_c: the largest in the trace.
        clip_pg_rho: the largest on the advantage.

    Attributes:
        clips: those three, by name.
    """

    capturable = True
    obs_through_critic = True
    corrects_lag = True

    def __init__(
        self,
        gamma: float | Schedule,
        lam: float | Schedule,
        transforms: Transforms = (),
        *,
        clip_rho: float = 1.0,
        clip_c: float = 1.0,
        clip_pg_rho: float = 1.0,
    ) -> None:
        super().__init__(gamma, lam, transforms)
        clips = {"clip_rho": clip_rho, "clip_c": clip_c, "clip_pg_rho": clip_pg_rho}
        self.clips = {name: positive(name, clip) for name, clip in clips.items()}

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        """`returns`, a target for V(s), and `advantage`; in replay also `q_returns`, for Q(s, a). Each `[T, B]`."""
        value = critic.evaluated("value")
        next_value = critic.evaluated("next_value")
        advantage, returns = functions.vtrace(
            steps.reward,
            value,
            next_value,
            critic.log_ratio,
            steps.terminated,
            steps.truncated,
            gamma=self.gamma,
            lam=self.lam,
            **self.clips,
        )
        targets = {"returns": returns, "advantage": advantage}
        if not steps.on_policy:
            later = (returns - value).roll(-1, 0).masked_fill(critic.cut, 0.0)
            ahead = torch.where(bootstraps(steps.terminated), next_value, 0.0) + self.lam * later
            targets["q_returns"] = steps.reward + self.gamma * ahead
        return targets

    def _own_needs(self) -> tuple[str, ...]:
        return ("evaluate",)
