"""Greedy episodes on environments of their own."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from rl_data.boundary import ends
from rl_data.collect import acting
from rl_data.collect.envs import Stepper

MAX_EPISODE_STEPS = 30_000


def evaluate(
    agent: Any,
    stepper: Stepper,
    episodes: int,
    seeds: list[int],
    max_steps: int = MAX_EPISODE_STEPS,
    on_step: Callable[[], None] | None = None,
) -> list[float]:
    """The episodes' returns. The global random generators are left as they were.

    Each environment plays a fixed share: taking the first episodes to end would favour short ones.
    """
    before = acting.random_state(agent.device)
    acting.seed_globals(seeds[0], agent.device)
    try:
        with acting.inference(agent):
            return _play(agent, stepper, episodes, seeds, max_steps, on_step)
    finally:
        acting.set_random_state(before, agent.device)


def _play(
    agent: Any, stepper: Stepper, episodes: int, seeds: list[int], max_steps: int, on_step: Callable[[], None] | None
) -> list[float]:
    envs = stepper.num_envs
    left = episodes // envs + (np.arange(envs) < episodes % envs)
    returns: list[float] = []
    while left.any():
        stepper.reset([(seed + len(returns)) % 2**31 for seed in seeds])
        state = acting.initial_state(agent, envs)
        totals, lengths, playing = np.zeros(envs), np.zeros(envs), left > 0
        while playing.any():
            if on_step:
                on_step()
            result, state = acting.act(agent, stepper, state, explore=False)
            outcome = stepper.step(result["action"])
            totals += outcome.reward if outcome.active is None else outcome.reward * outcome.active
            lengths += 1 if outcome.active is None else outcome.active
            ended = ends(outcome.terminated, outcome.truncated)
            state = acting.restart(agent, state, ended, outcome.active)
            over = playing & (ended | (lengths >= max_steps))
            if over.any():
                returns += totals[over].tolist()
                left -= over
                # An episode that did not end by itself needs the next full reset.
                playing &= (left > 0) & (ended | ~over)
                totals[over] = lengths[over] = 0
                if (over > ended).any():
                    warnings.warn(f"An evaluation episode was cut off after {max_steps:,} steps.", stacklevel=1)
    return returns
