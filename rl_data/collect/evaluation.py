"""Greedy episodes apart from those of training."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from rl_data import transfer
from rl_data.boundary import ends
from rl_data.collect.seeds import generators_kept, seed_globals
from rl_data.protocols import Actor, Envs, Episodes, Payments

MAX_EPISODE_STEPS = 30_000


def play(
    actor: Actor,
    envs: Envs,
    episodes: int,
    seeds: list[int],
    max_steps: int = MAX_EPISODE_STEPS,
    on_step: Callable[[], None] | None = None,
    payments: Payments | None = None,
) -> Episodes:
    """Play `episodes` greedy episodes. The global random generators are left as they were.

    Each environment plays a fixed share: taking the first episodes to end would favour short ones.
    """
    left = episodes // envs.num_envs + (np.arange(envs.num_envs) < episodes % envs.num_envs)
    played = Episodes([], [], [], {})
    with generators_kept(actor.device), actor.inference():
        seed_globals(seeds[0])
        while left.any():
            envs.reset([(seed + len(played.returns)) % 2**31 for seed in seeds])
            _play_from_reset(actor, envs, left, played, max_steps, on_step, payments)
    return played


def summary(parts: Sequence[Episodes]) -> dict[str, float]:
    """The mean return, its spread, the mean length and, if any episode reported it, the success rate."""
    returns, lengths, successes = (np.concatenate(column) for column in zip(*(part[:3] for part in parts), strict=True))
    found = {
        "return": returns.mean(),
        "return_std": returns.std(),
        "return_min": returns.min(),
        "return_max": returns.max(),
        "length": lengths.mean(),
    }
    if len(successes):
        found["success_rate"] = successes.sum() / len(returns)  # An episode that says nothing did not succeed.
    for name in dict.fromkeys(name for part in parts for name in part.paid):
        found[f"{name}_return"] = np.concatenate([part.paid.get(name, []) for part in parts]).mean()
    return {name: float(value) for name, value in found.items()}


def _play_from_reset(
    actor: Actor,
    envs: Envs,
    left: np.ndarray,
    played: Episodes,
    max_steps: int,
    on_step: Callable[[], None] | None,
    payments: Payments | None,
) -> None:
    """Go on until each environment has played its episodes `left`, or was cut off and needs a reset."""
    state = actor.initial_state(envs.num_envs)
    totals = np.zeros(envs.num_envs)
    lengths = np.zeros(envs.num_envs, np.int64)
    paid_so_far: dict[str, np.ndarray] = {}
    playing = left > 0
    while playing.any():
        if on_step:
            on_step()
        obs = envs.obs
        decision = actor.act(obs, state, explore=False)
        action = transfer.beside(decision.action, envs.device)
        outcome = envs.step(action)
        transfer.settle(envs.deferred())  # This loop waits for each step anyway.
        paid = payments(actor, obs, action, decision.extras, outcome) if payments else {}
        signals = outcome.reward, outcome.terminated, outcome.truncated, outcome.success, paid
        reward, terminated, truncated, success, paid = transfer.download(signals) if envs.device or paid else signals
        active = np.ones(envs.num_envs, bool) if outcome.active is None else outcome.active
        totals += reward * active
        for name, amounts in paid.items():
            paid_so_far[name] = paid_so_far.get(name, 0 * totals) + amounts * active
        lengths += active
        ended = ends(terminated, truncated)
        state = actor.restart(decision.state, ended | ~active)
        over = playing & (ended | (lengths >= max_steps))
        if not over.any():
            continue
        played.returns.extend(totals[over].tolist())
        played.lengths.extend(lengths[over].tolist())
        if success is not None:
            played.successes.extend(success[over].tolist())
        for name, amounts in paid_so_far.items():
            played.paid.setdefault(name, []).extend(amounts[over].tolist())
            amounts[over] = 0
        if (over & ~ended).any():
            warnings.warn(f"An evaluation episode was cut off after {max_steps:,} steps.", stacklevel=1)
        left -= over
        playing &= (left > 0) & (ended | ~over)
        totals[over] = 0
        lengths[over] = 0
