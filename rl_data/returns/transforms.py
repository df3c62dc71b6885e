"""Small parts for an estimator's `transforms=`. Each maps one `[T, B]` tensor; the store never changes."""

import math
from typing import Any

import torch
from torch import Tensor

from rl_data.batch import Steps
from rl_data.boundary import ends
from rl_data.moments import EPSILON, Moments
from rl_data.returns.critic import Critic
from rl_data.returns.functions import discounted
from rl_data.settings import SettingError, choice, positive, within

ON_POLICY = ("rollout", "episode")
BUFFER_KINDS = ("nstep", "sequence", *ON_POLICY)


class Transform:
    """Reads the tensor named `key` and writes the one named `output`."""

    needs: tuple[str, ...] = ()
    serves: tuple[str, ...] = BUFFER_KINDS

    def __init__(self, key: str) -> None:
        self.key = self.output = choice("key", key, ("reward", "returns", "advantage"))

    def __call__(self, values: Tensor, steps: Steps, critic: Critic) -> Tensor:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Running(Transform):
    def __init__(self, key: str) -> None:
        super().__init__(key)
        self.moments = Moments()

    def observe(self, values: Tensor, steps: Steps) -> None:
        self.moments.to(values.device).update(values.flatten(), steps.valid.flatten())

    def state_dict(self) -> dict[str, Any]:
        return dict(self.moments.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.moments.load_state_dict(state)


class Scale(Transform):
    """Multiplies by `factor`."""

    def __init__(self, factor: float, key: str = "reward") -> None:
        super().__init__(key)
        self.factor = within("factor", factor, -math.inf, math.inf)

    def __call__(self, values: Tensor, steps: Steps, critic: Critic) -> Tensor:
        return values * self.factor


class Clip(Transform):
    """Clamps to `[low, high]`."""

    def __init__(self, low: float = -1.0, high: float = 1.0, key: str = "reward") -> None:
        super().__init__(key)
        self.low = within("low", low, -math.inf, math.inf)
        self.high = within("high", high, low, math.inf)

    def __call__(self, values: Tensor, steps: Steps, critic: Critic) -> Tensor:
        return values.clamp(self.low, self.high)


class Normalize(Running):
    """`(x - mean) / std`: as given, or of the valid steps of this round or draw, or of all so far (`running`)."""

    def __init__(
        self, key: str = "advantage", *, mean: float | None = None, std: float | None = None, running: bool = False
    ) -> None:
        super().__init__(key)
        self.running, self.given = running, None
        if mean is not None or std is not None:
            if running:
                raise SettingError("running=True cannot be combined with a given mean or std")
            self.given = mean or 0.0, positive("std", 1.0 if std is None else std)

    def __call__(self, values: Tensor, steps: Steps, critic: Critic) -> Tensor:
        if self.given:
            return (values - self.given[0]) / self.given[1]
        values64 = torch.where(steps.valid, values.double(), 0.0)
        if self.running:
            if not (steps.on_policy and steps.replayed):
                self.observe(values64, steps)
            mean, variance = self.moments.mean, self.moments.variance
        else:
            rows = steps.valid.sum().clamp(min=1)
            mean = values64.sum() / rows
            variance = ((values64 - mean) ** 2 * steps.valid).sum() / rows
        return ((values64 - mean) * (variance + EPSILON).rsqrt()).to(values.dtype)


class ScaleByReturn(Running):
    """Divides rewards by the deviation of `R = gamma * R + reward`, which restarts with each episode."""

    serves = ON_POLICY

    def __init__(self, gamma: float, clip: float = 10.0) -> None:
        super().__init__("reward")
        self.gamma, self.clip = within("gamma", gamma), positive("clip", clip)
        self.carried = torch.zeros((), dtype=torch.float64)

    def __call__(self, values: Tensor, steps: Steps, critic: Critic) -> Tensor:
        if not steps.replayed:
            carried = self.carried.to(values.device)
            rewards = values.to(torch.float64, copy=True)
            rewards[0] += self.gamma * carried * ~steps.first[0]
            running = _forward_sum(rewards, steps.first, self.gamma)
            self.observe(running, steps)
            lengths = steps.valid.sum(0)
            self.carried = torch.where(lengths > 0, running.gather(0, (lengths - 1).clamp(min=0)[None])[0], carried)
        return (values * self.moments.scale()).clamp(-self.clip, self.clip).to(values.dtype)

    def state_dict(self) -> dict[str, Any]:
        return {"moments": super().state_dict(), "carried": self.carried}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state["moments"])
        self.carried = state["carried"].clone()


class EpisodeReturn(Transform):
    """Sets every step's `returns` to its episode's return from the first step: the total reward if `gamma` is 1."""

    serves = ("episode",)

    def __init__(self, gamma: float = 1.0) -> None:
        super().__init__("returns")
        self.gamma = within("gamma", gamma)

    def __call__(self, values: Tensor, steps: Steps, critic: Critic) -> Tensor:
        to_go = discounted(steps.reward * steps.valid, steps.terminated, steps.truncated, gamma=self.gamma)
        starts = ends(steps.terminated, steps.truncated).roll(1, 0)
        starts[0] = True
        return _forward_sum(torch.where(starts, to_go, 0.0), starts, 1.0)


class Baseline(Transform):
    """Sets `advantage` to `returns` minus `"v"`, V(s), or minus `"q"`, Q(s, a)."""

    def __init__(self, critic: str = "v") -> None:
        super().__init__("returns")
        self.output = "advantage"
        self.critic = choice("critic", critic, ("v", "q"))
        self.needs = ("value",) if critic == "v" else ("evaluate",)

    def __call__(self, values: Tensor, steps: Steps, critic: Critic) -> Tensor:
        return values - (critic.value if self.critic == "v" else critic.evaluated("q"))


class Exponentiate(Transform):
    """`min(exp(x / beta), cap)`: the weights of reward- and advantage-weighted regression."""

    def __init__(self, beta: float = 1.0, cap: float = 20.0, key: str = "advantage") -> None:
        super().__init__(key)
        self.beta, self.cap = positive("beta", beta), within("cap", positive("cap", cap), 0, 1e38)

    def __call__(self, values: Tensor, steps: Steps, critic: Critic) -> Tensor:
        return (values / self.beta).exp().clamp(max=self.cap)


def _forward_sum(values: Tensor, starts: Tensor, gamma: float) -> Tensor:
    """`y[t] = values[t] + gamma * y[t-1]` within each episode: the reverse scan on reversed time."""
    return discounted(values.flip(0), starts.flip(0), starts.flip(0), gamma=gamma).flip(0)
