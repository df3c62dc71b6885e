"""The two computations behind every return: one reverse scan, and n-step window sums.

Each is a numba kernel on the CPU, and a few torch calls on other devices. The caller checks and detaches the inputs.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_data.boundary import bootstraps, cuts, ends
from rl_data.jit import kernel

Discount = float | Tensor  # One for all steps, or `[T, B]`.
_CHUNK = 8192
_SHORT = 8  # Up to this n, adding shifted copies is quicker than blocks.


def td_scan(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: Discount,
    lam: float,
    trace: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`(y, y + value)`, each `[T, B]` like the inputs, where `y[t] = x[t] + decay[t] * y[t+1]`.

    `x` is the TD error `reward + gamma * next_value - value`; `decay` is `gamma * lam * trace`, and 0 at a cut.
    """
    if isinstance(gamma, Tensor):  # Each step's discount becomes a factor of its bootstrap and of its trace.
        next_value, trace, gamma = gamma * next_value, gamma if trace is None else gamma * trace, 1.0
    if not reward.is_cpu:
        return td_scan_torch(reward, value, next_value, terminated, truncated, gamma, lam, trace)
    arrays = reward.numpy(), value.numpy(), next_value.numpy(), terminated.numpy(), truncated.numpy()
    out = np.empty((2, *arrays[0].shape), arrays[0].dtype)
    _td_scan(*arrays, gamma, gamma * lam, None if trace is None else trace.numpy(), out)
    return torch.from_numpy(out[0]), torch.from_numpy(out[1])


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
    out: np.ndarray,
) -> None:
    """Works on chunks that fit in the cache, in short branch-free loops that the compiler vectorises."""
    rows, columns = reward.shape
    zero, discount, full_decay = np.array((0.0, gamma, decay)).astype(reward.dtype)
    chunk = max(_CHUNK // max(columns, 1), 1)
    decays = np.empty(chunk * columns, reward.dtype)
    all_errors = out[0].ravel()
    for high in range(rows, 0, -chunk):
        part = slice(max(high - chunk, 0), high)
        r = reward[part].ravel()
        v = value[part].ravel()
        next_v = next_value[part].ravel()
        ended = terminated[part].ravel()
        cut = truncated[part].ravel()
        errors = all_errors[part.start * columns :]
        targets = out[1][part].ravel()
        for i in range(len(r)):
            bootstrap = discount * next_v[i]
            errors[i] = r[i] - v[i] + (bootstrap if bootstraps(ended[i]) else zero)
            decays[i] = zero if ends(ended[i], cut[i]) else full_decay
        if trace is not None:
            for i, factor in enumerate(trace[part].ravel()):
                decays[i] = decays[i] * factor if decays[i] != 0 else zero
        for t in range(min(high, rows - 1) - part.start - 1, -1, -1):
            now = errors[t * columns :]
            later = errors[(t + 1) * columns :]
            row_decays = decays[t * columns :]
            for b in range(columns):
                carried = row_decays[b] * later[b]
                now[b] += carried if row_decays[b] != 0 else zero
        for i in range(len(r)):
            targets[i] = errors[i] + v[i]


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
    """The scan by recursive doubling, which launches O(log T) kernels."""
    errors = reward - value + gamma * torch.where(bootstraps(terminated), next_value, 0.0)
    decay = gamma * lam * (torch.ones_like(reward) if trace is None else trace)
    decay = decay.masked_fill(cuts(terminated, truncated), 0.0)
    distance = 1
    while distance < len(reward):
        near = decay[:-distance]
        errors[:-distance] += torch.where(near != 0, near * errors[distance:], 0.0)
        decay[:-distance] = near * decay[distance:]
        distance *= 2
    return errors, errors + value


def window_sums(
    reward: Tensor, terminated: Tensor, truncated: Tensor, valid: Tensor, gamma: Discount, n: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`(returns, discount, span)`, `[T, B]`, of the window of up to `n` steps that starts at each row; 0 on padding."""
    if not reward.is_cpu or isinstance(gamma, Tensor):
        return window_sums_torch(reward, terminated, truncated, valid, gamma, n)
    rewards, ended, cut, is_valid = (tensor.contiguous().numpy() for tensor in (reward, terminated, truncated, valid))
    n = min(n, len(reward))
    sums = (_short_window_sums if n <= _SHORT else _window_sums)(rewards, ended, cut, is_valid, gamma, n)
    returns, discount, span = map(torch.from_numpy, sums)
    return returns, discount, span


@kernel
def _short_window_sums(
    reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, valid: np.ndarray, gamma: float, n: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One vectorised pass over all rows for each of a window's `n` steps."""
    total = np.zeros(reward.size)
    discount = np.zeros(reward.size, reward.dtype)
    span = np.zeros(reward.size, np.int64)
    is_open = np.ones(reward.size, np.bool_)
    weight = 1.0
    for k in range(n):
        r = reward[k:].ravel()
        ended = terminated[k:].ravel()
        cut = truncated[k:].ravel()
        is_valid = valid[k:].ravel()
        for i in range(len(r)):
            included = is_open[i] & is_valid[i]
            # Both sides of each select are computed first, because a load inside a branch prevents vectorisation.
            term = weight * r[i]
            so_far = discount[i]
            next_discount = weight * gamma if bootstraps(ended[i]) else 0.0
            total[i] += term if included else 0.0
            discount[i] = next_discount if included else so_far
            span[i] += included
            is_open[i] = included & ~ends(ended[i], cut[i])
        weight *= gamma
    return total.astype(reward.dtype).reshape(reward.shape), discount.reshape(reward.shape), span.reshape(reward.shape)


@kernel
def _window_sums(
    reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, valid: np.ndarray, gamma: float, n: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Splits time into blocks of `n` rows, so that each window is the tail of one block plus the head of the next.

    The work is linear in the rows for any `n`. Differences of cumulative sums would be too, but they lose precision.
    """
    rows, columns = reward.shape
    powers = np.ones(n + 1)
    for k in range(n):
        powers[k + 1] = powers[k] * gamma
    total = np.empty(columns)
    length = np.empty(columns, np.int64)
    is_open = np.empty(columns, np.bool_)

    head = np.empty((rows, columns))
    head_span = np.empty((rows, columns), np.int64)
    for t in range(n, rows):
        if t % n == 0:
            total[:] = 0.0
            length[:] = 0
            is_open[:] = True
        weight = powers[t % n]
        for b in range(columns):
            included = is_open[b] & valid[t, b]
            total[b] += weight * reward[t, b] if included else 0.0
            length[b] += included
            is_open[b] = included & ~ends(terminated[t, b], truncated[t, b])
            head[t, b] = total[b]
            head_span[t, b] = length[b]

    returns = np.empty((rows, columns), reward.dtype)
    discount = np.empty((rows, columns), reward.dtype)
    span = np.empty((rows, columns), np.int64)
    for t in range(rows - 1, -1, -1):
        if t % n == n - 1 or t == rows - 1:
            total[:] = 0.0
            length[:] = 0
            is_open[:] = True
        last = min(t + n, rows) - 1
        crosses_block = last // n > t // n
        for b in range(columns):
            continues = valid[t, b] & ~ends(terminated[t, b], truncated[t, b])
            total[b] = (reward[t, b] if valid[t, b] else 0.0) + (gamma * total[b] if continues else 0.0)
            length[b] = valid[t, b] + (length[b] if continues else 0)
            is_open[b] &= continues
            joins = crosses_block & is_open[b]
            returns[t, b] = total[b] + (powers[length[b]] * head[last, b] if joins else 0.0)
            steps = length[b] + (head_span[last, b] if joins else 0)
            span[t, b] = steps
            discount[t, b] = powers[steps] if steps and bootstraps(terminated[t + steps - 1, b]) else 0.0
    return returns, discount, span


class _Windows(NamedTuple):
    """The window of steps that starts at each row, `[T, B]`."""

    total: Tensor
    span: Tensor
    is_open: Tensor  # It has met no episode's end and no padding.
    discount: Discount  # The product of its steps' discounts. As a number, that of a window that is open.


def window_sums_torch(
    reward: Tensor, terminated: Tensor, truncated: Tensor, valid: Tensor, gamma: Discount, n: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Doubles the windows' length for each binary digit of `n`, so it launches O(log n) kernels."""
    if isinstance(gamma, Tensor):
        gamma = torch.where(valid, gamma, 1.0)
    single = _Windows(torch.where(valid, reward, 0.0), valid.long(), valid & ~ends(terminated, truncated), gamma)
    windows = single
    length = 1
    for digit in f"{min(n, len(reward)):b}"[1:]:
        windows = _concatenated(windows, windows, length)
        length *= 2
        if digit == "1":
            windows = _concatenated(windows, single, length)
            length += 1
    returns, span, _, product = windows
    alive = valid & bootstraps(terminated).gather(0, window_ends(span))
    discount = product if isinstance(product, Tensor) else gamma ** span.to(reward.dtype)
    return returns, torch.where(alive, discount, 0.0), span


def _concatenated(near: _Windows, far: _Windows, length: int) -> _Windows:
    """Append to each `near` window of `length` rows the `far` window that follows it."""
    total, span, is_open = near.total.clone(), near.span.clone(), near.is_open.clone()
    joins = near.is_open[:-length]
    if isinstance(near.discount, Tensor) and isinstance(far.discount, Tensor):
        weight: Discount = near.discount[:-length]
        joined = torch.where(joins, weight * far.discount[length:], weight)
        discount: Discount = torch.cat([joined, near.discount[-length:]])
    else:
        weight, discount = near.discount, near.discount * far.discount
    total[:-length] += torch.where(joins, weight * far.total[length:], 0.0)
    span[:-length] += joins * far.span[length:]
    is_open[:-length] &= far.is_open[length:]
    return _Windows(total, span, is_open, discount)


def window_ends(span: Tensor) -> Tensor:
    """The last row of the window that starts at each row, `[T, B]`."""
    return torch.arange(len(span), device=span.device)[:, None] + (span - 1).clamp(min=0)


def bootstrapped(returns: Tensor, discount: Tensor, span: Tensor, next_value: Tensor) -> Tensor:
    """`returns + discount * next_value` at each window's end, all `[T, B]`."""
    # Select, not multiply: a terminal observation's value may be NaN.
    return returns + torch.where(discount != 0, discount * next_value.gather(0, window_ends(span)), 0.0)
