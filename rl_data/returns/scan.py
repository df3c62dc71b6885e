"""The two computations behind every return: one reverse scan, and n-step window sums.

Each is a numba kernel on the CPU and a few torch calls elsewhere. Inputs are checked and detached by the caller.
"""

import numpy as np
import torch
from torch import Tensor

from rl_data.boundary import bootstraps, cuts, ends
from rl_data.jit import kernel


def td_scan(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    lam: float,
    trace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`(y, y + value)`, where `y[t] = x[t] + decay[t] * y[t+1]`.

    `x` is the TD error `reward + gamma * next_value - value`; `decay` is `gamma * lam * trace`, and 0 at a cut.
    """
    if not reward.is_cpu:
        return td_scan_torch(reward, value, next_value, terminated, truncated, gamma, lam, trace)
    arrays = [tensor.numpy() for tensor in (reward, value, next_value, terminated, truncated)]
    errors, targets = np.empty_like(arrays[0]), np.empty_like(arrays[0])
    real = errors.dtype.type
    _td_scan(*arrays, real(gamma), real(gamma * lam), None if trace is None else trace.numpy(), errors, targets)
    return torch.from_numpy(errors), torch.from_numpy(targets)


@kernel
def _td_scan(
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    gamma: float,
    decay: float,
    trace: np.ndarray | None,
    errors: np.ndarray,
    targets: np.ndarray,
) -> None:
    rows, columns = reward.shape
    zero = gamma - gamma
    carried = np.zeros(columns, reward.dtype)
    for t in range(rows - 1, -1, -1):
        # Selects and no branches, so that the compiler uses vector instructions across environments.
        for b in range(columns):
            ahead = gamma * next_value[t, b]
            later = decay * carried[b]
            if trace is not None:
                later *= trace[t, b]
            error = reward[t, b] - value[t, b] + (ahead if bootstraps(terminated[t, b]) else zero)
            carried[b] = error + (zero if ends(terminated[t, b], truncated[t, b]) else later)
            errors[t, b] = carried[b]
            targets[t, b] = carried[b] + value[t, b]


def td_scan_torch(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    lam: float,
    trace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Doubles its reach at each pass, so it launches O(log T) kernels."""
    errors = reward - value + gamma * torch.where(bootstraps(terminated), next_value, 0.0)
    decay = gamma * lam * (torch.ones_like(reward) if trace is None else trace)
    decay = decay.masked_fill(cuts(terminated, truncated), 0.0)
    reach = 1
    while reach < len(reward):
        near = decay[:-reach]
        errors[:-reach] += torch.where(near != 0, near * errors[reach:], 0.0)
        decay[:-reach] = near * decay[reach:]
        reach *= 2
    return errors, errors + value


def window_sums(
    reward: Tensor, terminated: Tensor, truncated: Tensor, valid: Tensor, gamma: float, n: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`(returns, discount, span)` of the window of up to `n` steps that starts at each row; 0 on padding."""
    if not reward.is_cpu:
        return window_sums_torch(reward, terminated, truncated, valid, gamma, n)
    arrays = [tensor.contiguous().numpy() for tensor in (reward, terminated, truncated, valid)]
    returns, discount, span = map(torch.from_numpy, _window_sums(*arrays, gamma, min(n, len(reward))))
    return returns, discount, span


@kernel
def _window_sums(
    reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, valid: np.ndarray, gamma: float, n: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rows, columns = reward.shape
    returns, discount, span = np.zeros_like(reward), np.zeros_like(reward), np.zeros(reward.shape, np.int64)
    going, total = np.empty(columns, np.bool_), np.empty(columns, np.float64)
    for t in range(rows):
        for b in range(columns):
            going[b], total[b] = True, 0.0
        weight = 1.0
        for row in range(t, min(t + n, rows)):
            for b in range(columns):
                counts = going[b] & valid[row, b]
                term = weight * reward[row, b]
                reached = weight * gamma if bootstraps(terminated[row, b]) else 0.0
                kept = discount[t, b]
                total[b] += term if counts else 0.0
                discount[t, b] = reached if counts else kept
                span[t, b] += counts
                going[b] = counts & ~ends(terminated[row, b], truncated[row, b])
            weight *= gamma
        for b in range(columns):
            returns[t, b] = total[b]
    return returns, discount, span


def window_sums_torch(
    reward: Tensor, terminated: Tensor, truncated: Tensor, valid: Tensor, gamma: float, n: int
) -> tuple[Tensor, Tensor, Tensor]:
    returns, discount = torch.zeros_like(reward), torch.zeros_like(reward)
    span = torch.zeros_like(reward, dtype=torch.int64)
    stops, alive = ends(terminated, truncated), bootstraps(terminated).to(reward.dtype)
    going = valid
    for k in range(min(n, len(reward))):
        rows = len(going)
        returns[:rows] += torch.where(going, gamma**k * reward[k:], 0.0)
        discount[:rows] = torch.where(going, gamma ** (k + 1) * alive[k:], discount[:rows])
        span[:rows] += going
        going = going[:-1] & ~stops[k:-1] & valid[k + 1 :]
    return returns, discount, span


def window_ends(span: Tensor) -> Tensor:
    """The last row of the window that starts at each row."""
    return torch.arange(len(span), device=span.device)[:, None] + (span - 1).clamp(min=0)


def bootstrapped(returns: Tensor, discount: Tensor, span: Tensor, next_value: Tensor) -> Tensor:
    # Select, not multiply: a terminal observation's value may be NaN.
    return returns + torch.where(discount != 0, discount * next_value.gather(0, window_ends(span)), 0.0)
