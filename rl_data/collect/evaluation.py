"""Plays evaluation episodes, and summarises them."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

import numpy as np

from rl_data import graphs, transfer
from rl_data.collect.envs import simulators
from rl_data.collect.seeds import generators_kept, seed_globals
from rl_data.nest import Nest
from rl_data.protocols import Episodes, Policy

if TYPE_CHECKING:
    from rl_data.collect.collector import Collector

MAX_EPISODE_STEPS = 30_000


def play(
    collector: "Collector",
    policy: Policy,
    episodes: int,
    seeds: list[int],
    max_steps: int = MAX_EPISODE_STEPS,
    on_step: Callable[[], None] | None = None,
    explore: bool = False,
) -> Episodes:
    """Play `episodes` episodes, greedily unless `explore`. The global random generators are restored afterwards.

    Each environment plays a fixed number of episodes, because taking the first ones to end would favour short
    episodes. In a multi-agent environment, an episode lasts until no agent is left.
    """
    if explore:  # Exploring may change the agent, as gSDE's noise does, and evaluation must not change a run's course.
        policy = policy.copy()
    envs = collector.envs
    num_envs = envs.num_envs
    playing = np.zeros(num_envs, bool)
    remaining = _shares(episodes, num_envs, seeds[0])
    if not envs.for_training:
        simulators.stop_reward_scaling(envs.envs)
    played = Episodes([], [], [], {}, [])
    opponent = collector.multi_agent_options.opponent
    opponent_ready = nullcontext() if opponent is None or opponent == "random" else opponent.inference()
    eagerly = graphs.disabled() if explore else nullcontext()  # Each copy would need graphs of its own.
    with generators_kept(policy.device), policy.inference(), opponent_ready, eagerly:
        seed_globals(seeds[0])
        if collector.multi_agent is not None:
            collector.multi_agent.use_eval_opponent()
        while remaining.any():
            if not playing.any():  # At the start, and when every environment with episodes left hit `max_steps`.
                collector.reset(policy, [(seed + len(played.returns)) % 2**31 for seed in seeds])
                totals = np.zeros(num_envs)
                lengths = np.zeros(num_envs, np.int64)
                stream_totals: dict[str, np.ndarray] = {}
                playing = remaining > 0
            if on_step:
                on_step()
            step = collector.step(policy, explore)
            transfer.sync_pending(envs.pending_reads())  # This loop syncs with the GPU at every step anyway.
            signals: Nest = step.reward, step.game_over, step.success, step.paid or {}
            reward, ended, success, paid = transfer.download(signals) if envs.device or step.paid else signals
            active = True if step.lanes is None else step.lanes >= 0
            totals += reward * active
            for name, amounts in paid.items():
                stream_totals[name] = stream_totals.get(name, 0 * totals) + amounts * active
            lengths += active
            finished = playing & (ended | (lengths >= max_steps))
            if not finished.any():
                continue
            played.returns.extend(totals[finished].tolist())
            played.lengths.extend(lengths[finished].tolist())
            if collector.multi_agent is not None:
                played.verdicts.extend(collector.multi_agent.verdicts(finished))
            if success is not None:
                played.successes.extend(success[finished].tolist())
            for name, amounts in stream_totals.items():
                played.paid.setdefault(name, []).extend(amounts[finished].tolist())
                amounts[finished] = 0
            if (finished & ~ended).any():
                warnings.warn(f"An evaluation episode was cut off after {max_steps:,} steps.", stacklevel=1)
            remaining -= finished
            playing &= (remaining > 0) & (ended | ~finished)
            totals[finished] = 0
            lengths[finished] = 0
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
    """The statistics that are logged under `eval/`: returns, lengths and, where they exist, success and win rates."""
    returns, lengths, successes = (np.concatenate(column) for column in zip(*(part[:3] for part in parts), strict=True))
    metrics = {
        "return": returns.mean(),
        "return_std": returns.std(),
        "return_min": returns.min(),
        "return_max": returns.max(),
        "length": lengths.mean(),
    }
    if len(successes):
        metrics["success_rate"] = successes.sum() / len(returns)  # An episode without the flag counts as a failure.
    for name in dict.fromkeys(name for part in parts for name in part.paid):
        totals = np.concatenate([part.paid.get(name, []) for part in parts])
        if not np.isnan(totals).all():
            metrics[f"{name}_return"] = np.nanmean(totals)
    if verdicts := [verdict for part in parts for verdict in part.verdicts]:
        sides, results = map(np.array, zip(*verdicts, strict=True))
        metrics["win_rate"] = (results > 0).mean()
        metrics["draw_rate"] = (results == 0).mean()
        for side in np.unique(sides):
            metrics[f"{side}_win_rate"] = (results[sides == side] > 0).mean()
    return {name: float(value) for name, value in metrics.items()}
