"""The built-in estimators."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from rl_data.batch import Steps
from rl_data.boundary import bootstraps
from rl_data.returns import functions
from rl_data.returns.critic import Critic
from rl_data.returns.protocol import Targets, bootstrap, closed, default_advantage
from rl_data.returns.scan import window_sums
from rl_data.returns.transforms import BUFFER_KINDS, ON_POLICY, Transform
from rl_data.settings import SettingError, choice, count, positive, within

Transforms = Iterable[Transform] | Mapping[str, Transform]
MAX_HORIZON = 1_000_000_000


class BuiltIn:
    """Runs the reward transforms, then `targets`, then the other transforms in their order."""

    horizon: int | None = None
    needs: tuple[str, ...] = ("value",)
    serves: tuple[str, ...] = BUFFER_KINDS
    reads_obs = True

    def __init__(self, gamma: float, transforms: Transforms = ()) -> None:
        self.gamma = within("gamma", gamma)
        self.transforms = list(transforms.values() if isinstance(transforms, Mapping) else transforms)
        for transform in self.transforms:
            if not isinstance(transform, Transform):
                raise SettingError(f"transforms must come from rl_data.returns; got {transform!r}")
            self.needs = tuple(dict.fromkeys(self.needs + transform.needs))

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        raise NotImplementedError

    @torch.no_grad()
    def __call__(self, steps: Steps, agent: Any = None) -> Targets:
        steps = closed(steps)
        critic = Critic(steps, agent)
        for transform in self.transforms:
            if transform.key == "reward":
                steps = replace(steps, reward=transform(steps.reward, steps, critic))
        targets = self.targets(steps, critic)
        for transform in self.transforms:
            if transform.key == "advantage" and "advantage" not in targets:
                targets["advantage"] = default_advantage(targets, critic)
            if transform.key != "reward":
                targets[transform.output] = transform(targets[transform.key], steps, critic)
        if steps.on_policy and "advantage" not in targets:
            targets["advantage"] = default_advantage(targets, critic)
        return targets

    def state_dict(self) -> dict[str, Any]:
        return {"transforms": [transform.state_dict() for transform in self.transforms]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["transforms"]) != len(self.transforms):
            raise SettingError("the checkpoint's estimator had other transforms")
        for transform, saved in zip(self.transforms, state["transforms"], strict=True):
            transform.load_state_dict(saved)


class MonteCarlo(BuiltIn):
    """Return-to-go. Bootstraps at truncations and rollout ends when the agent has `value`."""

    needs: tuple[str, ...] = ()
    serves = ON_POLICY

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        next_value = critic.next_value if critic.available else None
        flags = steps.terminated, steps.truncated
        return {"returns": functions.discounted(steps.reward, *flags, gamma=self.gamma, next_value=next_value)}


class NStep(BuiltIn):
    """Sums up to `n` rewards. In replay it leaves the bootstrap to the agent, through `discount`.

    Args:
        critic: bootstrap here instead, from `"v"`, V(s), or from `"q"`, Q(s, a) of the next action taken.
        one_step: also serve `one_step_returns`, `one_step_discount` and `one_step_next_obs` in `batch.extras`.
    """

    def __init__(
        self, n: int, gamma: float, transforms: Transforms = (), *, critic: str | None = None, one_step: bool = False
    ) -> None:
        self.needs = {None: (), "v": ("value",), "q": ("evaluate",)}[choice("critic", critic, (None, "v", "q"))]
        super().__init__(gamma, transforms)
        if critic is None and any(transform.key != "reward" for transform in self.transforms):
            # A partial sum cannot be normalised or compared with a baseline.
            critic, self.needs = "v", (*self.needs, "value")
        self.critic, self.one_step = critic, one_step
        self.n = n
        foreign = any(not type(part).__module__.startswith("rl_data.") for part in (self, *self.transforms))
        self.reads_obs = critic is not None or one_step or foreign
        self.fusable = not self.reads_obs and not self.transforms

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "n":  # It may be annealed, and windows must follow.
            value = count("n", value, maximum=MAX_HORIZON)
            self.horizon = value + (self.critic == "q")
        super().__setattr__(name, value)

    def __call__(self, steps: Steps, agent: Any = None) -> Targets:
        return self._sums(steps) if self.fusable and not steps.on_policy else super().__call__(steps, agent)

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        targets = self._sums(steps)
        if self.critic or steps.on_policy:
            bootstrap(targets, critic.next_q if self.critic == "q" else critic.next_value)
        if self.one_step:
            targets["one_step_returns"] = steps.reward
            targets["one_step_discount"] = self.gamma * bootstraps(steps.terminated).to(steps.reward.dtype)
            targets["one_step_next_obs"] = steps.next_obs
        return targets

    def _sums(self, steps: Steps) -> Targets:
        sums = window_sums(steps.reward, steps.terminated, steps.truncated, steps.valid, self.gamma, self.n)
        return {"returns": sums[0], "discount": sums[1], "span": sums[2]}


class Traced(BuiltIn):
    def __init__(self, gamma: float, lam: float, transforms: Transforms = ()) -> None:
        super().__init__(gamma, transforms)
        self.lam = within("lam", lam)


class Windowed(Traced):
    def __init__(self, gamma: float, lam: float, transforms: Transforms = (), *, horizon: int = 8) -> None:
        super().__init__(gamma, lam, transforms)
        self.horizon = count("horizon", horizon, maximum=MAX_HORIZON)


class TDLambda(Windowed):
    """Lambda-returns: over the whole round on-policy, and `horizon` steps ahead in replay."""

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        inputs = steps.reward, critic.next_value, steps.terminated, steps.truncated
        return {"returns": functions.td_lambda(*inputs, gamma=self.gamma, lam=self.lam)}


class Retrace(Windowed):
    """Off-policy Q targets, `horizon` steps ahead. Needs `q`, `next_value` and `log_prob` from `evaluate`."""

    needs = ("evaluate",)
    serves = ("nstep", "sequence")

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        values = critic.evaluated("q"), critic.evaluated("next_value"), critic.log_ratio
        flags = steps.terminated, steps.truncated
        return {"returns": functions.retrace(steps.reward, *values, *flags, gamma=self.gamma, lam=self.lam)}


class GAE(Traced):
    """Generalised advantage estimation."""

    serves = ON_POLICY

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        inputs = steps.reward, critic.value, critic.next_value, steps.terminated, steps.truncated
        advantage, returns = functions.gae(*inputs, gamma=self.gamma, lam=self.lam)
        return {"returns": returns, "advantage": advantage}


class VTrace(Traced):
    """Off-policy values and advantages. Needs `value`, `next_value` and `log_prob` from `evaluate`.

    `returns` is a target for V(s). In replay, `batch.extras["q_returns"]` is the matching target for Q(s, a).
    """

    needs = ("evaluate",)
    corrects_lag = True

    def __init__(
        self,
        gamma: float,
        lam: float,
        transforms: Transforms = (),
        *,
        clip_rho: float = 1.0,
        clip_c: float = 1.0,
        clip_pg_rho: float = 1.0,
    ) -> None:
        super().__init__(gamma, lam, transforms)
        clips = {"clip_rho": clip_rho, "clip_c": clip_c, "clip_pg_rho": clip_pg_rho}
        self.clips: dict[str, Any] = {name: positive(name, clip) for name, clip in clips.items()}

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        values = critic.evaluated("value"), critic.evaluated("next_value"), critic.log_ratio
        flags = steps.terminated, steps.truncated
        advantage, returns = functions.vtrace(
            steps.reward, *values, *flags, gamma=self.gamma, lam=self.lam, **self.clips
        )
        targets = {"returns": returns, "advantage": advantage}
        if not steps.on_policy:
            later = (returns - values[0]).roll(-1, 0).masked_fill(critic.cut, 0.0)
            ahead = torch.where(bootstraps(steps.terminated), values[1], 0.0) + self.lam * later
            targets["q_returns"] = steps.reward + self.gamma * ahead
        return targets
