"""Greedy episodes on environments of their own."""

import warnings
from collections.abc import Callable, Iterable

import numpy as np

from rl_data import transfer
from rl_data.boundary import ends
from rl_data.collect.seeds import generators_kept, seed_globals
from rl_data.protocols import Actor, Envs, Episodes

MAX_EPISODE_STEPS = 30_000


def play(
    actor: Actor,
    envs: Envs,
    episodes: int,
    seeds: list[int],
    max_steps: int = MAX_EPISODE_STEPS,
    on_step: Callable[[], None] | None = None,
) -> Episodes:
    """Play `episodes` greedy episodes. The global random generators are left as they were.

    Each environment plays a fixed share: taking the first episodes to end would favour short ones.
    """
    left = episodes // envs.num_envs + (np.arange(envs.num_envs) < episodes % envs.num_envs)
    played = Episodes([], [], [])
    with generators_kept(actor.device), actor.inference():
        seed_globals(seeds[0])
        while left.any():
            envs.reset([(seed + len(played.returns)) % 2**31 for seed in seeds])
            _play_from_reset(actor, envs, left, played, max_steps, on_step)
    return played


def summary(parts: Iterable[Episodes]) -> dict[str, float]:
    """The mean return, its spread, the mean length and, if any episode reported it, the success rate."""
    returns, lengths, successes = (np.concatenate(column) for column in zip(*parts, strict=True))
    found = {
        "return": returns.mean(),
        "return_std": returns.std(),
        "return_min": returns.min(),
        "return_max": returns.max(),
        "length": lengths.mean(),
    }
    if len(successes):
        found["success_rate"] = successes.sum() / len(returns)  # An episode that says nothing did not succeed.
    return {name: float(value) for name, value in found.items()}


def _play_from_reset(
    actor: Actor, envs: Envs, left: np.ndarray, played: Episodes, max_steps: int, on_step: Callable[[], None] | None
) -> None:
    """Go on until each environment has played its episodes `left`, or was cut off and needs a reset."""
    state = actor.initial_state(envs.num_envs)
    totals = np.zeros(envs.num_envs)
    lengths = np.zeros(envs.num_envs, np.int64)
    playing = left > 0
    while playing.any():
        if on_step:
            on_step()
        decision = actor.act(envs.obs, state, explore=False)
        outcome = envs.step(transfer.download(decision.action))
        active = np.ones(envs.num_envs, bool) if outcome.active is None else outcome.active
        totals += outcome.reward * active
        lengths += active
        ended = ends(outcome.terminated, outcome.truncated)
        state = actor.restart(decision.state, ended | ~active)
        over = playing & (ended | (lengths >= max_steps))
        if not over.any():
            continue
        played.returns.extend(totals[over].tolist())
        played.lengths.extend(lengths[over].tolist())
        if outcome.success is not None:
            played.successes.extend(outcome.success[over].tolist())
        if (over & ~ended).any():
            warnings.warn(f"An evaluation episode was cut off after {max_steps:,} steps.", stacklevel=1)
        left -= over
        playing &= (left > 0) & (ended | ~over)
        totals[over] = 0
        lengths[over] = 0
