"""Transforms for an estimator's `transforms=`. Each maps one `[T, B]` tensor. The stored steps are never changed."""

import math

import torch
from torch import Tensor

from rl_data import nest
from rl_data.batch import Steps
from rl_data.boundary import ends
from rl_data.devices import widest_float
from rl_data.moments import EPSILON, Moments
from rl_data.protocols import State
from rl_data.returns.critic import Critic
from rl_data.returns.functions import discounted
from rl_data.settings import SettingError, choice, positive, within

ON_POLICY = ("rollout", "episode")
BUFFER_KINDS = ("nstep", "sequence", *ON_POLICY)


class Transform:
    """The base of all transforms. A subclass implements `__call__`.

    Args:
        key: the tensor to transform: `"reward"`, before the estimator, or `"returns"` or `"advantage"`, after it.

    Attributes:
        needs: the agent's methods that it calls.
        serves: the kinds of buffer that it works with.
    """

    needs: tuple[str, ...] = ()
    serves: tuple[str, ...] = BUFFER_KINDS
    _output: str | None = None

    def __init__(self, key: str) -> None:
        self.key: str = choice("key", key, ("reward", "returns", "advantage"))

    @property
    def output(self) -> str:
        """The target that it writes: `key`, unless another is set. A new name goes to `batch.extras`."""
        return self._output or self.key

    @output.setter
    def output(self, name: str) -> None:
        self._output = name

    def __call__(self, values: Tensor, steps: Steps, critic: Critic) -> Tensor:
        """A new `[T, B]` tensor from `values`, `[T, B]`. `critic` has the agent's `value` and `next_value`."""
        raise NotImplementedError

    def state_dict(self) -> State:
        """The state to save in a checkpoint: tensors and plain values."""
        return {}

    def load_state_dict(self, state: State) -> None:
        """Restore what `state_dict` gave."""


class RunningTransform(Transform):
    """A transform that keeps the running mean and variance of its inputs, over all ranks."""

    def __init__(self, key: str) -> None:
        super().__init__(key)
        self.moments = Moments()

    def observe(self, values: Tensor, steps: Steps) -> None:
        """Add the valid rows of `values`, `[T, B]`, to the statistics."""
        self.moments.to(values.device).update(values.flatten(), steps.valid.flatten())

    def state_dict(self) -> State:
        """The statistics."""
        return dict(self.moments.state_dict())

    def load_state_dict(self, state: State) -> None:
        """Restore what `state_dict` gave."""
        self.moments.load_state_dict(state)


class Scale(Transform):
    """Multiplies `key` by `factor`."""

    capturable = True
    obs_through_critic = True

    def __init__(self, factor: float, key: str = "reward") -> None:
        super().__init__(key)
        self.factor = within("factor", factor, -math.inf, math.inf)

    def __call__(self, values: Tensor, steps: Steps, critic: Critic) -> Tensor:
        """The scaled `values`, `[T, B]`."""
        return values * self.factor


class Clip(Transform):
    """Clamps `key` to `[low, high]`."""

    capturable = True
    obs_through_critic = True

    def __init__(self, low: float = -1.0, high: float = 1.0, key: str = "reward") -> None:
        super().__init__(key)
        self.low = within("low", low, -math.inf, math.inf)
        self.high = within("high", high, low, math.inf)

    def __call__(self, values: Tensor, steps: Steps, critic: Critic) -> Tensor:
        """The clamped `values`, `[T, B]`."""
        return values.clamp(self.low, self.high)


class Normalize(RunningTransform):
    """`(x - mean) / std`, by default with the statistics of the valid steps of this round or draw.

    Args:
        key: `"reward"`, `"returns"` or `"advantage"`.
        mean: a fixed mean. If only `std` is given, 0.
        std: a fixed standard deviation. If only `mean` is given, 1.
        running: use the statistics of all steps so far.
    """

    capturable = True
    obs_through_critic = True

    def __init__(
        self, key: str = "advantage", *, mean: float | None = None, std: float | None = None, running: bool = False
    ) -> None:
        super().__init__(key)
        self.running = running
        self.given: tuple[float, float] | None = None
        if mean is not None or std is not None:
            if running:
                raise SettingError("running=True cannot be combined with a given mean or std")
            self.given = within("mean", mean or 0.0, -1e38, 1e38), positive("std", 1.0 if std is None else std)

    def __call__(self, values: Tensor, steps: Steps, critic: Critic) -> Tensor:
        """The standardised `values`, `[T, B]`."""
        if self.given:
            return (values - self.given[0]) / self.given[1]
        wide = torch.where(steps.valid, values.to(widest_float(values.device)), 0.0)
        if self.running:
            seen_before = steps.on_policy and steps.replayed
            if not seen_before:
                self.observe(wide, steps)
            mean, scale = self.moments.to(values.device).mean_and_scale()
        else:
            rows = steps.valid.sum().clamp(min=1)
            mean = wide.sum() / rows
            variance = ((wide - mean) ** 2 * steps.valid).sum() / rows
            scale = (variance + EPSILON).rsqrt()
        return ((wide - mean) * scale).to(values.dtype)


class ScaleByReturn(RunningTransform):
    """Divides rewards by the running standard deviation of `R = gamma * R + reward`, which restarts with each episode.

    Args:
        gamma: the discount, from 0 to 1.
        clip: the scaled rewards are clamped to `[-clip, clip]`.
    """

    capturable = True
    obs_through_critic = True
    serves = ON_POLICY

    def __init__(self, gamma: float, clip: float = 10.0) -> None:
        super().__init__("reward")
        self.gamma = within("gamma", gamma)
        self.clip = positive("clip", clip)
        self.carried = torch.zeros((), dtype=torch.float64)  # Each lane's R at the last round's end.

    def __call__(self, values: Tensor, steps: Steps, critic: Critic) -> Tensor:
        """The scaled rewards, `[T, B]`."""
        if not steps.replayed:
            self._update_statistics(values, steps)
        _, scale = self.moments.to(values.device).mean_and_scale()
        return (values * scale).clamp(-self.clip, self.clip).to(values.dtype)

    def state_dict(self) -> State:
        """The statistics, and each open episode's R."""
        return {"moments": super().state_dict(), "carried": self.carried.clone()}

    def load_state_dict(self, state: State) -> None:
        """Restore what `state_dict` gave."""
        super().load_state_dict(state["moments"])
        self.carried = state["carried"].clone()

    def _update_statistics(self, rewards: Tensor, steps: Steps) -> None:
        dtype = widest_float(rewards.device)
        if self.carried.device != rewards.device or self.carried.shape != rewards.shape[1:]:
            with torch.inference_mode(False):  # An inference tensor cannot be updated in place outside that mode.
                self.carried = (
                    nest.to_device(self.carried.cpu().to(dtype), rewards.device).expand_as(rewards[0]).clone()
                )
        carried = self.carried
        rewards = rewards.to(dtype, copy=True)
        rewards[0] += self.gamma * carried * ~steps.first[0]
        running = _forward_sum(rewards, steps.first, self.gamma)
        self.observe(running, steps)
        lengths = steps.valid.sum(0)
        newest = running.gather(0, (lengths - 1).clamp(min=0)[None])[0]
        carried.copy_(torch.where(lengths > 0, newest, carried))


class EpisodeReturn(Transform):
    """Sets every step's `returns` to its episode's return from the first step: the total reward if `gamma` is 1."""

    capturable = True
    obs_through_critic = True
    serves = ("episode",)

    def __init__(self, gamma: float = 1.0) -> None:
        super().__init__("returns")
        self.gamma = within("gamma", gamma)

    def __call__(self, values: Tensor, steps: Steps, critic: Critic) -> Tensor:
        """The episodes' returns, `[T, B]`."""
        to_go = discounted(steps.reward * steps.valid, steps.terminated, steps.truncated, gamma=self.gamma)
        starts = ends(steps.terminated, steps.truncated).roll(1, 0)
        starts[0].fill_(True)
        return _forward_sum(torch.where(starts, to_go, 0.0), starts, 1.0)


class Baseline(Transform):
    """Sets `advantage` to `returns` minus `"v"`, V(s), or minus `"q"`, Q(s, a)."""

    capturable = True
    obs_through_critic = True

    def __init__(self, critic: str = "v") -> None:
        super().__init__("returns")
        self.output = "advantage"
        self.critic = critic

    @property
    def critic(self) -> str:
        """`"v"` or `"q"`."""
        return self._critic

    @critic.setter
    def critic(self, critic: str) -> None:
        self._critic: str = choice("critic", critic, ("v", "q"))
        self.needs = ("value",) if critic == "v" else ("evaluate",)

    def __call__(self, values: Tensor, steps: Steps, critic: Critic) -> Tensor:
        """The advantage, `[T, B]`."""
        return values - (critic.value if self.critic == "v" else critic.evaluated("q"))


class Exponentiate(Transform):
    """`min(exp(x / beta), cap)` of `key`: the weights of reward- and advantage-weighted regression."""

    capturable = True
    obs_through_critic = True

    def __init__(self, beta: float = 1.0, cap: float = 20.0, key: str = "advantage") -> None:
        super().__init__(key)
        self.beta = positive("beta", beta)
        self.cap = within("cap", positive("cap", cap), 0, 1e38)

    def __call__(self, values: Tensor, steps: Steps, critic: Critic) -> Tensor:
        """The weights, `[T, B]`."""
        return (values / self.beta).exp().clamp(max=self.cap)


def _forward_sum(values: Tensor, starts: Tensor, gamma: float) -> Tensor:
    """`y[t] = values[t] + gamma * y[t-1]` within each episode: the reverse scan on reversed time."""
    return discounted(values.flip(0), starts.flip(0), starts.flip(0), gamma=gamma).flip(0)
