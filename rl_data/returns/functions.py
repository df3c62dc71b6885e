"""Returns as pure functions.

All tensors are time-major `[T, B]` (or all `[T]`), on one device. `next_value[t]` is the value of step `t`'s true
successor, before any reset, and has no effect at a terminal step. Termination wins when both flags are set, and
the last row counts as truncated. Results keep the float dtype and carry no gradient.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from rl_data.boundary import bootstraps, cuts
from rl_data.returns.scan import bootstrapped, td_scan, window_sums
from rl_data.settings import count, positive, within

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_FLAGS = ("terminated", "truncated")
_SETTINGS: dict[str, Callable[[str, Any], Any]] = {
    "gamma": within,
    "lam": within,
    "n": count,
    "clip_rho": positive,
    "clip_c": positive,
    "clip_pg_rho": positive,
}


def _plain_dtypes(args: tuple[Any, ...]) -> list[torch.dtype]:
    """Empty unless all are contiguous `[T, B]` tensors of one shape, with no gradient."""
    shape = getattr(args[0], "shape", ()) if args else ()
    for value in args:
        if type(value) is not Tensor or value.shape != shape or value.requires_grad or not value.is_contiguous():
            return []
    return [value.dtype for value in args] if len(shape) == 2 else []


def _checked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Refuse bad settings and unequal shapes, and hand `function` contiguous `[T, B]` tensors of one float dtype."""
    parameters = inspect.signature(function).parameters.values()
    positional = [parameter.name for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY]

    ready = [[torch.bool if name in _FLAGS else real for name in positional] for real in (torch.float32, torch.float64)]

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs.keys() <= _SETTINGS.keys() and _plain_dtypes(args) in ready:
            return function(*args, **{name: _SETTINGS[name](name, value) for name, value in kwargs.items()})
        if len(args) > len(positional) or not kwargs.keys().isdisjoint(positional[: len(args)]):
            return function(*args, **kwargs)  # Raises Python's own TypeError.
        given = dict(zip(positional, args, strict=False), **kwargs)
        tensors = {name: value for name, value in given.items() if name not in _SETTINGS and value is not None}
        for name, value in tensors.items():
            if not isinstance(value, Tensor):
                raise TypeError(f"{name} must be a torch.Tensor; got {type(value).__name__}")
        shape, dtype = tensors["reward"].shape, tensors["reward"].dtype
        for name, value in tensors.items():
            if value.shape != shape:
                raise ValueError(f"{name} has shape {list(value.shape)}, but reward has {list(shape)}")
            if value.dtype != dtype and name not in _FLAGS:
                dtype = torch.promote_types(dtype, value.dtype)
        if len(shape) not in (1, 2):
            raise ValueError(f"reward must have shape [T, B]; got {list(shape)}")
        working = torch.float64 if dtype == torch.float64 else torch.float32
        for name, value in tensors.items():
            wanted = torch.bool if name in _FLAGS else working
            if value.dtype != wanted or value.requires_grad or not value.is_contiguous():
                value = value.detach().to(wanted).contiguous()
            given[name] = value if len(shape) == 2 else value[:, None]
        for name in _SETTINGS.keys() & given.keys():
            given[name] = _SETTINGS[name](name, given[name])
        result: Any = function(**given)  # type: ignore[call-arg]
        if len(shape) == 2 and dtype == working:
            return result
        dtype = dtype if dtype.is_floating_point else working
        if isinstance(result, Tensor):
            return result.reshape(shape).to(dtype)
        return tuple(part.reshape(shape).to(dtype) for part in result)

    return call


@_checked
def discounted(
    reward: Tensor, terminated: Tensor, truncated: Tensor, *, gamma: float, next_value: Tensor | None = None
) -> Tensor:
    """Return-to-go (Sutton and Barto 2018, "Reinforcement Learning: An Introduction").

        G[t] = reward[t] + gamma * G[t+1]

    At a truncation and at the last row, G[t+1] is `next_value[t]` if that is given, and 0 if not.
    Takes `[T, B]` tensors; gives G, `[T, B]`.
    """
    next_value = torch.zeros_like(reward) if next_value is None else next_value
    return td_lambda(reward, next_value, terminated, truncated, gamma=gamma, lam=1.0)


@_checked
def nstep(reward: Tensor, next_value: Tensor, terminated: Tensor, truncated: Tensor, *, gamma: float, n: int) -> Tensor:
    """N-step returns (Watkins 1989, "Learning from Delayed Rewards").

        G[t] = sum(gamma**i * reward[t+i] for i in range(k)) + gamma**k * next_value[t+k-1]

    k is `n`, or the number of steps to the episode's end or the last row if that is less.
    Takes `[T, B]` tensors; gives G, `[T, B]`.
    """
    return bootstrapped(*window_sums(reward, terminated, truncated, torch.ones_like(terminated), gamma, n), next_value)


@_checked
def td_lambda(
    reward: Tensor, next_value: Tensor, terminated: Tensor, truncated: Tensor, *, gamma: float, lam: float
) -> Tensor:
    """Lambda-returns (Sutton 1988, "Learning to Predict by the Methods of Temporal Differences").

        G[t] = reward[t] + gamma * ((1 - lam) * next_value[t] + lam * G[t+1])

    At a truncation and at the last row, G[t] = reward[t] + gamma * next_value[t].
    Takes `[T, B]` tensors; gives G, `[T, B]`.
    """
    share = torch.where(cuts(terminated, truncated), next_value, (1 - lam) * next_value if lam < 1 else 0.0)
    return td_scan(reward, torch.zeros_like(reward), share, terminated, truncated, gamma, lam)[0]


@_checked
def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    *,
    gamma: float,
    lam: float,
) -> tuple[Tensor, Tensor]:
    """GAE (Schulman et al. 2016, "High-Dimensional Continuous Control Using Generalized Advantage Estimation").

        A[t] = reward[t] + gamma * next_value[t] - value[t] + gamma * lam * A[t+1]

    Takes `[T, B]` tensors; gives `(A, A + value)`, each `[T, B]`.
    """
    return td_scan(reward, value, next_value, terminated, truncated, gamma, lam)


@_checked
def vtrace(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    log_ratio: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    *,
    gamma: float,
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
    ratio, zero = log_ratio.exp(), torch.zeros_like(reward)
    delta = reward + gamma * torch.where(bootstraps(terminated), next_value, 0.0) - value
    clipped = ratio.clamp(max=clip_rho) * delta
    errors, _ = td_scan(clipped, zero, zero, terminated, truncated, gamma, lam, ratio.clamp(max=clip_c))
    later = errors.roll(-1, 0).masked_fill(cuts(terminated, truncated), 0.0)
    return ratio.clamp(max=clip_pg_rho) * (delta + gamma * lam * later), value + errors


@_checked
def retrace(
    reward: Tensor,
    q: Tensor,
    next_value: Tensor,
    log_ratio: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    *,
    gamma: float,
    lam: float,
) -> Tensor:
    """Retrace (Munos et al. 2016, "Safe and Efficient Off-Policy Reinforcement Learning").

        G[t] = reward[t] + gamma * (next_value[t] + lam * min(1, ratio[t+1]) * (G[t+1] - q[t+1]))

    `q[t]` is of the action taken, and `next_value[t]` the target policy's mean Q at the successor.
    Takes `[T, B]` tensors; gives the Q targets G, `[T, B]`.
    """
    trace = log_ratio.clamp(max=0.0).exp().roll(-1, 0)
    return td_scan(reward, q, next_value, terminated, truncated, gamma, lam, trace)[1]
