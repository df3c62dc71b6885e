"""Greedy episodes apart from those of training."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

import numpy as np

from rl_data import transfer
from rl_data.collect.envs import simulators
from rl_data.collect.seeds import generators_kept, seed_globals
from rl_data.nest import Nest
from rl_data.protocols import Episodes, Policy

if TYPE_CHECKING:
    from rl_data.collect.collector import Collector

MAX_EPISODE_STEPS = 30_000


def play(
    collector: "Collector",
    actor: Policy,
    episodes: int,
    seeds: list[int],
    max_steps: int = MAX_EPISODE_STEPS,
    on_step: Callable[[], None] | None = None,
) -> Episodes:
    """Play `episodes` greedy episodes. The global random generators are left as they were.

    Each environment plays a fixed share: taking the first episodes to end would favour short ones. With several
    agents, an episode is one of a whole copy.
    """
    envs = collector.envs
    num_envs = envs.num_envs
    playing = np.zeros(num_envs, bool)
    left = _shares(episodes, num_envs, seeds[0])
    if not envs.exact:
        simulators.stop_reward_scaling(envs.envs)
    played = Episodes([], [], [], {}, [])
    opponent = collector.rules.opponent
    opponent_ready = nullcontext() if opponent is None or opponent == "random" else opponent.inference()
    with generators_kept(actor.device), actor.inference(), opponent_ready:
        seed_globals(seeds[0])
        if collector.match is not None:
            collector.match.seat_opponent()
        while left.any():
            if not playing.any():  # At first, and once all that have episodes left were cut off.
                collector.reset(actor, [(seed + len(played.returns)) % 2**31 for seed in seeds])
                totals = np.zeros(num_envs)
                lengths = np.zeros(num_envs, np.int64)
                paid_so_far: dict[str, np.ndarray] = {}
                playing = left > 0
            if on_step:
                on_step()
            step = collector.step(actor, explore=False)
            transfer.sync_pending(envs.deferred())  # This loop waits for each step anyway.
            signals: Nest = step.reward, step.game_over, step.success, step.paid or {}
            reward, ended, success, paid = transfer.download(signals) if envs.device or step.paid else signals
            active = True if step.lanes is None else step.lanes >= 0
            totals += reward * active
            for name, amounts in paid.items():
                paid_so_far[name] = paid_so_far.get(name, 0 * totals) + amounts * active
            lengths += active
            over = playing & (ended | (lengths >= max_steps))
            if not over.any():
                continue
            played.returns.extend(totals[over].tolist())
            played.lengths.extend(lengths[over].tolist())
            if collector.match is not None:
                played.verdicts.extend(collector.match.verdicts(over))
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
    return played


def _shares(episodes: int, num_envs: int, seed: int) -> np.ndarray:
    """How many episodes each environment plays, `[num_envs]`.

    Simulators lay out terrains or tasks by row, in blocks or in turn. So the episodes that do not divide evenly go
    to one random row in each of as many equal ranges.
    """
    each, remainder = divmod(episodes, num_envs)
    shares = np.full(num_envs, each)
    if remainder:
        edges = np.arange(remainder + 1) * num_envs // remainder
        rows = np.random.default_rng(seed).integers(edges[:-1], edges[1:])
        rows[0] = 0  # A video shows the first environment.
        shares[rows] += 1
    return shares


def summary(parts: Sequence[Episodes]) -> dict[str, float]:
    """The mean return, its spread, the mean length and, where there are any, the rates of success and of wins."""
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
        totals = np.concatenate([part.paid.get(name, []) for part in parts])
        if not np.isnan(totals).all():
            found[f"{name}_return"] = np.nanmean(totals)
    if verdicts := [verdict for part in parts for verdict in part.verdicts]:
        sides, results = map(np.array, zip(*verdicts, strict=True))
        found["win_rate"] = (results > 0).mean()
        found["draw_rate"] = (results == 0).mean()
        for side in np.unique(sides):
            found[f"{side}_win_rate"] = (results[sides == side] > 0).mean()
    return {name: float(value) for name, value in found.items()}
