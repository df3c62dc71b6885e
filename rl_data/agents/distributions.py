"""Action distributions, and statistics of padded batches.

`torch.distributions` is not used, because constructing one of its objects takes longer than a small network's forward.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from rl_data import graphs, nest
from rl_data.nest import Nest
from rl_data.settings import SettingError, within

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
# The logit of an illegal action. With -inf, a row with no legal action (padding, a terminal observation) would be NaN.
ILLEGAL = -1e9

Probability = float | np.ndarray


def legal_actions(obs: Nest) -> Tensor | None:
    """The observation's `action_mask` as bool `[..., actions]`, if it has one."""
    return obs["action_mask"].bool() if isinstance(obs, Mapping) and "action_mask" in obs else None


def masked(scores: Tensor, legal: Tensor | None) -> Tensor:
    """`scores` `[..., actions]`, with the scores of illegal actions set to `ILLEGAL`."""
    return scores if legal is None else scores.masked_fill(~legal, ILLEGAL)


def pick(scores: Tensor, index: Tensor) -> Tensor:
    """The entry `[...]` of `scores` `[..., actions]` at each `index` `[...]`."""
    return scores.gather(-1, index.unsqueeze(-1)).squeeze(-1)


class Categorical(nn.Module):
    """Independent categoricals over logits `[..., size]`: one for each dimension of a discrete space."""

    capturable = True
    start: Tensor
    logit_index: Tensor  # [dimensions, options]: the position of each option among the logits
    exists: Tensor  # [dimensions, options]: False past a dimension's last option

    def __init__(self, space: spaces.Space[Any]) -> None:
        super().__init__()
        self.shape = space.shape or ()
        if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
            sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            start = np.array(space.start, np.int64)
        elif isinstance(space, spaces.MultiBinary):
            sizes = np.full(math.prod(self.shape), 2)
            start = np.zeros(self.shape, np.int64)
        else:
            raise SettingError(f"actions must be Box, Discrete, MultiDiscrete or MultiBinary; got {space}")
        self.size = int(sizes.sum())
        self.shifted = bool(start.any())
        options = np.arange(sizes.max())
        exists = options < sizes[:, None]
        logit_index = ((np.cumsum(sizes) - sizes)[:, None] + options) * exists
        self.register_buffer("start", torch.tensor(start), persistent=False)
        self.register_buffer("logit_index", torch.tensor(logit_index.astype(np.int64)), persistent=False)
        self.register_buffer("exists", torch.tensor(exists), persistent=False)

    def sample(self, logits: Tensor, legal: Tensor | None, explore: bool) -> tuple[Tensor, Tensor]:
        """Actions `[B, ...]`, the likeliest ones unless `explore`, and their log-probabilities `[B]`."""
        log_probs = self._log_probs(logits, legal)
        # The Gumbel-max trick. The noise is bounded, so it never selects an illegal action.
        noise = torch.empty_like(log_probs).exponential_().clamp_(min=1e-20).log_() if explore else 0.0
        index = (log_probs - noise).argmax(-1)
        action = index.view(-1, *self.shape) if self.shape else index
        if self.shifted:
            action = action + self.start
        log_prob = pick(log_probs, index)
        return action, log_prob.sum(-1) if self.shape else log_prob

    def score(
        self, logits: Tensor, legal: Tensor | None, action: Tensor, entropy: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The log-probability `[...]` of `action`, and the entropy `[...]`, which is 0 unless asked for."""
        log_probs = self._log_probs(logits, legal)
        index = action.long()
        if self.shifted:  # Clamped, because padding is 0, which may lie outside the space.
            index = (index - self.start).clamp(0, self.logit_index.shape[1] - 1)
        if self.shape:
            index = index.view(log_probs.shape[:-1])
        log_prob = pick(log_probs, index)
        entropies = -(log_probs.exp() * log_probs).sum(-1) if entropy else torch.zeros_like(log_prob)
        return (log_prob.sum(-1), entropies.sum(-1)) if self.shape else (log_prob, entropies)

    def _log_probs(self, logits: Tensor, legal: Tensor | None) -> Tensor:
        if legal is not None:
            logits = masked(logits, legal)
        if self.shape:
            logits = logits[..., self.logit_index].masked_fill(~self.exists, 2 * ILLEGAL)
        return logits.log_softmax(-1)


class Gaussian(nn.Module):
    """A diagonal Gaussian around the mean `[..., size]` that an actor outputs. The collector clips the actions.

    Args:
        log_std: the initial value of the learned log standard deviation. With None the actor outputs that too, after
            the mean: `[..., 2 * size]`.
    """

    capturable = True

    def __init__(self, space: spaces.Box, log_std: float | None) -> None:
        super().__init__()
        self.shape = space.shape
        self.size = math.prod(space.shape)
        initial = None if log_std is None else torch.full((self.size,), within("log_std", log_std, -math.inf, math.inf))
        self.log_std = None if initial is None else nn.Parameter(initial)

    def sample(self, outputs: Tensor, legal: Tensor | None, explore: bool) -> tuple[Tensor, Tensor]:
        """Actions `[B, ...]`, the mean unless `explore`, and their log-densities `[B]`."""
        mean, log_std = outputs.chunk(2, -1) if self.log_std is None else (outputs, self.log_std)
        noise = torch.randn_like(mean) if explore else torch.zeros_like(mean)
        action = mean + log_std.exp() * noise
        return action.view(-1, *self.shape), gaussian_log_prob(noise, log_std)

    def score(
        self, outputs: Tensor, legal: Tensor | None, action: Tensor, entropy: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The log-density `[...]` of `action`, and the entropy `[...]`, which is 0 unless asked for."""
        mean, log_std = outputs.chunk(2, -1) if self.log_std is None else (outputs, self.log_std)
        noise = (action.reshape(mean.shape).float() - mean) * (-log_std).exp()
        log_prob = gaussian_log_prob(noise, log_std)
        if not entropy:
            return log_prob, torch.zeros_like(log_prob)
        return log_prob, (log_std + 0.5 + LOG_SQRT_2PI).sum(-1).expand(mean.shape[:-1])


class Bounds(nn.Module):
    """Rescales between a Box's actions `[B, ...]` and the networks' actions, `[B, size]` in [-1, 1]."""

    capturable = True
    centre: Tensor
    half_range: Tensor

    def __init__(self, space: spaces.Space[Any], agent: str) -> None:
        super().__init__()
        if not isinstance(space, spaces.Box):
            raise SettingError(f"{agent} needs Box actions, but env has {space}: use agent=dqn or buffer=rollout")
        if not space.is_bounded():
            raise SettingError(f"{agent} needs finite action bounds, but env has {space}: use buffer=rollout")
        low = np.ravel(space.low).astype(np.float64)
        high = np.ravel(space.high).astype(np.float64)
        self.shape = space.shape
        self.size = len(low)
        self.register_buffer("centre", torch.tensor((high + low) / 2, dtype=torch.float32), persistent=False)
        half_range = torch.tensor((high - low) / 2, dtype=torch.float32).clamp(min=1e-30)
        self.register_buffer("half_range", half_range, persistent=False)

    def to_space(self, a: Tensor) -> Tensor:
        """From `[B, size]` in [-1, 1] to the Box's shape and bounds."""
        return (self.centre + self.half_range * a).view(-1, *self.shape)

    def to_unit(self, action: Tensor) -> Tensor:
        """From the Box's shape and bounds to `[B, size]` in [-1, 1]."""
        return (action.reshape(-1, self.size).float() - self.centre) / self.half_range

    def uniform_like(self, action: Tensor) -> Tensor:
        """Uniformly random actions from the Box, shaped like `action`."""
        return self.to_space(2 * torch.rand_like(action).reshape(-1, self.size) - 1)


def policy_for(space: spaces.Space[Any], log_std: float) -> Categorical | Gaussian:
    """The distribution that suits an action space. Its `size` is the number of outputs that an actor needs."""
    return Gaussian(space, log_std) if isinstance(space, spaces.Box) else Categorical(space)


def gaussian_log_prob(noise: Tensor, log_std: Tensor) -> Tensor:
    """The log-density `[...]` of `mean + exp(log_std) * noise`, for `noise` `[..., size]`."""
    return (-0.5 * noise.square() - log_std).sum(-1) - LOG_SQRT_2PI * noise.shape[-1]


def discrete_actions(space: spaces.Space[Any], agent: str) -> tuple[int, int]:
    """The number of actions, and the first one. Refuses any space but Discrete; the message names `agent`."""
    if not isinstance(space, spaces.Discrete):
        other = "agent=sac or buffer=rollout" if isinstance(space, spaces.Box) else "buffer=rollout"
        raise SettingError(f"{agent} needs Discrete actions, but env has {space}: use {other}")
    return int(space.n), int(space.start)


def epsilon_greedy(
    greedy: Tensor, epsilon: Probability | Callable[[], Probability], actions: int, legal: Tensor | None
) -> tuple[Tensor, Tensor]:
    """With probability `epsilon` a uniformly random legal action, and otherwise `greedy`.

    Args:
        greedy: `[B]`, the index of the best action.
        epsilon: one number or `[B]`; or a function that returns it, which a CUDA graph calls again at each replay.
        actions: the number of actions.
        legal: `[B, actions]`, or None if all are.

    Returns:
        The index `[B]`, and its log-probability `[B]`.
    """
    rows = len(greedy)

    def noise() -> np.ndarray:
        table = np.empty((rows, 2 + actions), np.float32)
        table[:, 0] = epsilon() if callable(epsilon) else epsilon
        table[:, 1:] = np.random.random((rows, 1 + actions))
        return table

    # Epsilon and the random numbers go to the device in one copy. Nothing is read back, so there is no GPU sync.
    uploaded = nest.numpy_if_cpu(graphs.from_host(noise, greedy.device))
    best = nest.numpy_if_cpu(greedy)
    probability = uploaded[:, 0]
    scores = uploaded[:, 2:]
    per_action = probability / actions
    if legal is not None:
        allowed = nest.numpy_if_cpu(legal.float())
        scores = scores + allowed
        per_action = probability / allowed.sum(1).clip(min=1)
    index = best + (uploaded[:, 1] < probability) * (scores.argmax(1) - best)
    return nest.as_tensor(index), nest.as_tensor((index == best) * (1 - probability) + per_action).log()


def greedy_evaluation(
    q: Tensor, next_q: Tensor, taken: Tensor, greedy: Tensor, next_greedy: Tensor
) -> dict[str, Tensor]:
    """The result of `evaluate` for a greedy policy, each `[T, B]`, from Q `[T, B, actions]` and indices `[T, B]`."""
    return {
        "q": pick(q, taken),
        "value": pick(q, greedy),
        "next_value": pick(next_q, next_greedy),
        "log_prob": (taken == greedy).float().log(),
    }


def masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of `values` where `mask`, of the same shape, is set. With no mask, the mean of all values."""
    return values.mean() if mask is None else torch.where(mask, values, 0.0).sum() / mask.sum()


def masked_variance(values: Tensor, mask: Tensor | None) -> Tensor:
    """The population variance of `values` where `mask` is set."""
    return values.var(correction=0) if mask is None else masked_mean((values - masked_mean(values, mask)) ** 2, mask)


def standardized(values: Tensor, mask: Tensor | None) -> Tensor:
    """`values`, shifted and scaled to a mean of 0 and a variance of 1 where `mask` is set."""
    if mask is None:
        return F.layer_norm(values, values.shape, eps=1e-12)
    return (values - masked_mean(values, mask)) / (masked_variance(values, mask) + 1e-12).sqrt()


def explained_variance(value: Tensor, returns: Tensor, mask: Tensor | None) -> Tensor:
    """1 if `value` predicts `returns` exactly. 0 if it is no better than a constant, or if `returns` is constant."""
    total = masked_variance(returns, mask)
    return torch.where(total > 0, 1 - masked_variance(returns - value.detach(), mask) / total, 0.0)
