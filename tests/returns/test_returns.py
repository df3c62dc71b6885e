"""The references here are the papers' forward sums, not the recursions that the package runs."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import end_rates, gammas, seeds

from rl_data import returns
from rl_data.returns import functions, scan

PATHS = ["numba", "torch"] + ["cuda"] * torch.cuda.is_available()


def reference(r, v, nv, log_ratio, terminated, truncated, gamma, lam, n):
    """One column. Gives a dict of lists."""
    ratio = np.exp(log_ratio)
    nv = np.where(terminated, 0, nv)
    delta = r + gamma * nv - v

    def reach(t):
        return next(k for k in range(t, len(r)) if terminated[k] or truncated[k] or k == len(r) - 1) - t + 1

    def n_step(t, k):
        return sum(gamma**i * r[t + i] for i in range(k)) + gamma**k * nv[t + k - 1]

    def vtrace_error(t):
        traces = [math.prod(lam * min(1, ratio[t + j]) for j in range(i)) for i in range(reach(t))]
        return sum(gamma**i * trace * min(1, ratio[t + i]) * delta[t + i] for i, trace in enumerate(traces))

    def at(t):
        k = reach(t)
        return {
            "plain": sum(gamma**i * r[t + i] for i in range(k)),
            "discounted": n_step(t, k),
            "nstep": n_step(t, min(n, k)),
            "td_lambda": (1 - lam) * sum(lam ** (i - 1) * n_step(t, i) for i in range(1, k))
            + lam ** (k - 1) * n_step(t, k),
            "gae": sum((gamma * lam) ** i * delta[t + i] for i in range(k)),
            "vtrace": v[t] + vtrace_error(t),
            "vtrace_advantage": min(1, ratio[t]) * (delta[t] + (gamma * lam * vtrace_error(t + 1) if k > 1 else 0)),
            "retrace": v[t]
            + sum(
                gamma**i * math.prod(lam * min(1, ratio[t + j]) for j in range(1, i + 1)) * delta[t + i]
                for i in range(k)
            ),
        }

    return [at(t) for t in range(len(r))]


def random_inputs(seed, rows, columns, end_rate, dtype=torch.float64):
    rng = np.random.default_rng(seed)
    floats = torch.from_numpy(rng.normal(size=(4, rows, columns))).to(dtype)
    flags = torch.from_numpy(rng.random((2, rows, columns)) < end_rate / 2)
    floats[2][flags[0]] = math.nan
    return *floats, *flags


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-10), (torch.float32, 1e-4)])
@given(seed=seeds, rows=st.integers(1, 14), end_rate=end_rates, gamma=gammas, lam=gammas, n=st.integers(1, 20))
def test_against_the_papers(path, dtype, tolerance, seed, rows, end_rate, gamma, lam, n):
    inputs = random_inputs(seed, rows, 3, end_rate, dtype)
    r, v, nv, log_ratio, *flags = (tensor.to("cuda" if path == "cuda" else "cpu") for tensor in inputs)
    kernels = (scan.td_scan_torch, scan.window_sums_torch) if path == "torch" else (scan.td_scan, scan.window_sums)
    with mock.patch.multiple(functions, td_scan=kernels[0], window_sums=kernels[1]):
        vtrace = returns.vtrace(r, v, nv, log_ratio, *flags, gamma=gamma, lam=lam)
        advantage, total = returns.gae(r, v, nv, *flags, gamma=gamma, lam=lam)
        actual = {
            "plain": returns.discounted(r, *flags, gamma=gamma),
            "discounted": returns.discounted(r, *flags, gamma=gamma, next_value=nv),
            "nstep": returns.nstep(r, nv, *flags, gamma=gamma, n=n),
            "td_lambda": returns.td_lambda(r, nv, *flags, gamma=gamma, lam=lam),
            "gae": advantage,
            "vtrace": vtrace[1],
            "vtrace_advantage": vtrace[0],
            "retrace": returns.retrace(r, v, nv, log_ratio, *flags, gamma=gamma, lam=lam),
        }
    torch.testing.assert_close(total, advantage + v)
    for column in range(3):
        own = [x[:, column].double().numpy() if x.is_floating_point() else x[:, column].numpy() for x in inputs]
        expected = reference(*own, gamma, lam, n)
        for name, values in actual.items():
            assert values.dtype == dtype
            np.testing.assert_allclose(
                values[:, column].cpu(), [row[name] for row in expected], 0, tolerance, err_msg=name
            )


@given(seed=seeds, end_rate=end_rates, gamma=gammas, lam=gammas)
def test_identities(seed, end_rate, gamma, lam):
    r, v, nv, _, *flags = random_inputs(seed, 40, 37, end_rate)
    nv[:-1] = torch.where((flags[0] | flags[1])[:-1], nv[:-1], v[1:])
    close = torch.testing.assert_close
    close(
        returns.gae(r, v, nv, *flags, gamma=gamma, lam=1)[0],
        returns.discounted(r, *flags, gamma=gamma, next_value=nv) - v,
    )
    close(returns.td_lambda(r, nv, *flags, gamma=gamma, lam=0), returns.nstep(r, nv, *flags, gamma=gamma, n=1))
    on_policy = returns.vtrace(r, v, nv, torch.zeros_like(r), *flags, gamma=gamma, lam=lam)
    close(on_policy[1], returns.td_lambda(r, nv, *flags, gamma=gamma, lam=lam))


def columns(*lists):
    return [torch.tensor(values, dtype=torch.float32)[:, None] for values in lists]


def test_small_cases():
    r, nv, last, none = columns([1, 2, 3, 4], [20, 30, 40, 50], [0, 0, 0, 1], [0, 0, 0, 0])
    assert returns.discounted(r, last, none, gamma=0.5)[:, 0].tolist() == [3.25, 4.5, 5, 4]
    assert returns.nstep(r, nv, last, none, gamma=0.5, n=2)[:, 0].tolist() == [9.5, 13.5, 5, 4]
    assert returns.nstep(r, nv, none, none, gamma=0.5, n=2)[:, 0].tolist() == [9.5, 13.5, 17.5, 29]
    r, v, nv, last, none = columns([1, 2], [4, 6], [6, 10], [0, 1], [0, 0])
    assert returns.gae(r, v, nv, none, last, gamma=0.5, lam=0.5)[0][:, 0].tolist() == [0.25, 1]
    assert returns.gae(r, v, nv, last, last, gamma=0.5, lam=0.5)[0][:, 0].tolist() == [-1, -4]
    r, v, nv, first = columns([1, 20], [2, 0], [6, 0], [1, 0])
    assert returns.vtrace(r, v, nv, none, none, first, gamma=0.5, lam=1)[0][0] == 2


def test_unusual_inputs_give_the_same_numbers():
    r, v, nv, _, *flags = random_inputs(0, 6, 4, 0.5, torch.float32)
    expected = returns.gae(r, v, nv, *flags, gamma=0.9, lam=0.8)[0]
    strided = [tensor.T.contiguous().T for tensor in (r, v.clone().requires_grad_(), nv)]
    assert torch.equal(returns.gae(*strided, flags[0].int(), flags[1].float(), gamma=0.9, lam=0.8)[0], expected)
    assert torch.equal(returns.gae(*(x[:, 0] for x in (r, v, nv, *flags)), gamma=0.9, lam=0.8)[0], expected[:, 0])
    assert returns.discounted(r.bfloat16(), *flags, gamma=0.9).dtype == torch.bfloat16
    assert returns.discounted(torch.ones(2, 1).long(), *torch.zeros(2, 2, 1), gamma=0.5).tolist() == [[1.5], [1]]


def test_bad_input():
    r, v, nv, _, *flags = random_inputs(0, 3, 3, 0.5)
    with pytest.raises(ValueError, match=r"value has shape \[3, 3, 1\], but reward has \[3, 3\]"):
        returns.gae(r, v[..., None], nv, *flags, gamma=0.9, lam=0.9)
    with pytest.raises(ValueError, match="lam must be"):
        returns.td_lambda(r, nv, *flags, gamma=0.9, lam=1.1)
    with pytest.raises(ValueError, match="gamma must be"):
        returns.discounted(r, *flags, gamma=math.nan)
    with pytest.raises(TypeError, match="gamma"):
        returns.discounted(r, *flags)
