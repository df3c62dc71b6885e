"""Returns as pure functions.

All tensors are time-major `[T, B]` (or all `[T]`), on one device. `next_value[t]` is the value of step `t`'s true
successor, before any reset, and has no effect at a terminal step. Termination wins when both flags are set, and
the last row counts as truncated. Results keep the float dtype and carry no gradient.

`gamma` is one number, or a tensor like `reward` with a discount for each step. `gamma[t]` then discounts all that comes
after step `t`'s reward, and a power of `gamma` in the formulas becomes a product.
"""

import torch
from torch import Tensor

from rl_data.boundary import bootstraps, cuts
from rl_data.returns.inputs import checked
from rl_data.returns.scan import Discount, bootstrapped, td_scan, window_sums


@checked
def discounted(
    reward: Tensor, terminated: Tensor, truncated: Tensor, *, gamma: Discount, next_value: Tensor | None = None
) -> Tensor:
    """Return-to-go (Sutton and Barto 2018, "Reinforcement Learning: An Introduction").

        G[t] = reward[t] + gamma * G[t+1]

    At a truncation and at the last row, G[t+1] is `next_value[t]` if that is given, and 0 if not.
    Takes `[T, B]` tensors; gives G, `[T, B]`.
    """
    next_value = torch.zeros_like(reward) if next_value is None else next_value
    return td_lambda(reward, next_value, terminated, truncated, gamma=gamma, lam=1.0)


@checked
def nstep(
    reward: Tensor, next_value: Tensor, terminated: Tensor, truncated: Tensor, *, gamma: Discount, n: int
) -> Tensor:
    """N-step returns (Watkins 1989, "Learning from Delayed Rewards").

        G[t] = sum(gamma**i * reward[t+i] for i in range(k)) + gamma**k * next_value[t+k-1]

    k is `n`, or the number of steps to the episode's end or the last row if that is less.
    Takes `[T, B]` tensors; gives G, `[T, B]`.
    """
    valid = torch.ones_like(terminated)
    returns, discount, span = window_sums(reward, terminated, truncated, valid, gamma, n)
    return bootstrapped(returns, discount, span, next_value)


@checked
def td_lambda(
    reward: Tensor, next_value: Tensor, terminated: Tensor, truncated: Tensor, *, gamma: Discount, lam: float
) -> Tensor:
    """Lambda-returns (Sutton 1988, "Learning to Predict by the Methods of Temporal Differences").

        G[t] = reward[t] + gamma * ((1 - lam) * next_value[t] + lam * G[t+1])

    At a truncation and at the last row, G[t] = reward[t] + gamma * next_value[t].
    Takes `[T, B]` tensors; gives G, `[T, B]`.
    """
    share = torch.where(cuts(terminated, truncated), next_value, (1 - lam) * next_value if lam < 1 else 0.0)
    return td_scan(reward, torch.zeros_like(reward), share, terminated, truncated, gamma, lam)[0]


@checked
def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    *,
    gamma: Discount,
    lam: float,
) -> tuple[Tensor, Tensor]:
    """GAE (Schulman et al. 2016, "High-Dimensional Continuous Control Using Generalized Advantage Estimation").

        A[t] = reward[t] + gamma * next_value[t] - value[t] + gamma * lam * A[t+1]

    Takes `[T, B]` tensors; gives `(A, A + value)`, each `[T, B]`.
    """
    return td_scan(reward, value, next_value, terminated, truncated, gamma, lam)


@checked
def vtrace(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    log_ratio: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    *,
    gamma: Discount,
    lam: float,
    clip_rho: float = 1.0,
    clip_c: float = 1.0,
    clip_pg_rho: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """V-trace (Espeholt et al. 2018, "IMPALA"). `log_ratio` is log(target policy / acting policy) of each action.

        delta[t] = reward[t] + gamma * next_value[t] - value[t]
        E[t] = min(clip_rho, ratio[t]) * delta[t] + gamma * lam * min(clip_c, ratio[t]) * E[t+1]
        A[t] = min(clip_pg_rho, ratio[t]) * (delta[t] + gamma * lam * E[t+1])

    Takes `[T, B]` tensors; gives `(A, value + E)`, each `[T, B]`.
    """
    ratio = log_ratio.exp()
    zero = torch.zeros_like(reward)
    delta = reward + gamma * torch.where(bootstraps(terminated), next_value, 0.0) - value
    clipped = ratio.clamp(max=clip_rho) * delta
    errors, _ = td_scan(clipped, zero, zero, terminated, truncated, gamma, lam, ratio.clamp(max=clip_c))
    later = errors.roll(-1, 0).masked_fill(cuts(terminated, truncated), 0.0)
    return ratio.clamp(max=clip_pg_rho) * (delta + gamma * lam * later), value + errors


@checked
def retrace(
    reward: Tensor,
    q: Tensor,
    next_value: Tensor,
    log_ratio: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    *,
    gamma: Discount,
    lam: float,
) -> Tensor:
    """Retrace (Munos et al. 2016, "Safe and Efficient Off-Policy Reinforcement Learning").

        G[t] = reward[t] + gamma * (next_value[t] + lam * min(1, ratio[t+1]) * (G[t+1] - q[t+1]))

    `q[t]` is of the action taken, and `next_value[t]` the target policy's mean Q at the successor.
    Takes `[T, B]` tensors; gives the Q targets G, `[T, B]`.
    """
    trace = log_ratio.clamp(max=0.0).exp().roll(-1, 0)
    return td_scan(reward, q, next_value, terminated, truncated, gamma, lam, trace)[1]
