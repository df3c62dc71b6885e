"""GAE beside the peers, and every return function against rlax."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import rlax
import torch
from tianshou.algorithm.algorithm_base import _gae
from torchrl.objectives.value.functional import vec_generalized_advantage_estimate

from benchmarks.race import OURS, Race, interleave, microseconds
from rl_data import returns

GAMMA, LAM = 0.99, 0.95


def rollout(rows: int, columns: int, dtype: Any) -> dict[str, np.ndarray]:
    """rlax has one array of values, so nothing is truncated here."""
    rng = np.random.default_rng(0)
    reward, q, log_ratio, values = rng.normal(size=(4, rows + 1, columns)).astype(dtype)
    terminated = rng.random((rows, columns)) < 0.01
    return {
        "reward": reward[:-1],
        "q": q[:-1],
        "log_ratio": log_ratio[:-1],
        "values": values,
        "value": values[:-1],
        "next_value": values[1:],
        "terminated": terminated,
        "truncated": np.zeros_like(terminated),
        "discount": GAMMA * (~terminated).astype(dtype),
    }


def races(rounds: int) -> Iterator[Race]:
    for shape in (2048, 8), (128, 1024):
        calls = {name: microseconds(call) for name, call in _gae_calls(rollout(*shape, np.float32)).items()}
        yield Race(f"GAE, {shape[0]} x {shape[1]}", "µs", interleave(calls, rounds))


def _gae_calls(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """Each gives advantages and returns, from inputs that are ready in its own layout."""
    names = "reward", "value", "next_value", "terminated", "truncated"
    tensors = [torch.from_numpy(arrays[name]) for name in names]
    reward, value, next_value, ended, _ = (arrays[name].T.flatten() for name in names)
    ended[len(arrays["reward"]) - 1 :: len(arrays["reward"])] = True
    on_jax = [jax.device_put(arrays[name]) for name in ("reward", "discount", "values")]
    for_torchrl = [tensors[i].T.contiguous()[..., None] for i in (1, 2, 0, 3, 3)]

    def tianshou() -> Any:
        advantage = _gae(value, next_value, reward, ended, GAMMA, LAM)
        return torch.from_numpy(advantage), torch.from_numpy(advantage + value)

    @jax.jit
    def compiled(reward: Any, discount: Any, values: Any) -> Any:
        each = jax.vmap(rlax.truncated_generalized_advantage_estimation, (1, 1, None, 1), 1)
        advantage = each(reward, discount, LAM, values)
        return advantage, advantage + values[:-1]

    return {
        OURS: partial(returns.gae, *tensors, gamma=GAMMA, lam=LAM),
        "Tianshou": tianshou,
        "rlax": lambda: [torch.from_dlpack(array) for array in compiled(*on_jax)],
        "TorchRL": partial(vec_generalized_advantage_estimate, GAMMA, LAM, *for_torchrl),
    }


def differences_from_rlax() -> dict[str, float]:
    """The largest difference of each function's results, in float64."""
    arrays = rollout(200, 16, np.float64)

    def ours(function: Any, *names: str, **settings: Any) -> Any:
        tensors = (torch.from_numpy(arrays[name]) for name in (*names, "terminated", "truncated"))
        return function(*tensors, gamma=GAMMA, **settings)

    def theirs(function: Any, *names: str) -> Any:
        return jax.vmap(function, 1, 1)(*(arrays[name] for name in names))

    def gae(reward: Any, discount: Any, values: Any) -> Any:
        return rlax.truncated_generalized_advantage_estimation(reward, discount, LAM, values)

    def retrace(q: Any, next_value: Any, reward: Any, discount: Any, ratio: Any) -> Any:
        traces = LAM * jax.numpy.minimum(ratio[1:], 1)
        return rlax.general_off_policy_returns_from_q_and_v(q[1:], next_value, reward, discount, traces)

    arrays["ratio"], usual = np.exp(arrays["log_ratio"]), ("reward", "discount", "next_value")
    advantage, targets = ours(returns.vtrace, "reward", "value", "next_value", "log_ratio", lam=LAM)
    with jax.enable_x64():
        function = partial(rlax.vtrace_td_error_and_advantage, lambda_=LAM)
        vtrace = theirs(function, "value", "next_value", "reward", "discount", "ratio")
        pairs = {
            "discounted": (
                ours(returns.discounted, "reward", next_value=torch.from_numpy(arrays["next_value"])),
                theirs(rlax.discounted_returns, *usual),
            ),
            "nstep": (
                ours(returns.nstep, "reward", "next_value", n=5),
                theirs(partial(rlax.n_step_bootstrapped_returns, n=5), *usual),
            ),
            "td_lambda": (
                ours(returns.td_lambda, "reward", "next_value", lam=LAM),
                theirs(partial(rlax.lambda_returns, lambda_=LAM), *usual),
            ),
            "gae": (
                ours(returns.gae, "reward", "value", "next_value", lam=LAM)[0],
                theirs(gae, "reward", "discount", "values"),
            ),
            "vtrace, targets": (targets.numpy() - arrays["value"], vtrace.errors),
            "vtrace, advantages": (advantage, vtrace.pg_advantage),
            "retrace": (
                ours(returns.retrace, "reward", "q", "next_value", "log_ratio", lam=LAM),
                theirs(retrace, "q", "next_value", "reward", "discount", "ratio"),
            ),
        }
        return {name: float(np.abs(np.asarray(a) - np.asarray(b)).max()) for name, (a, b) in pairs.items()}
