"""Small runs on the scripted batched simulators, and the ways in which a simulator can return bad data."""

from functools import partial

import lightning as L
import stand_ins as sims
import torch
from stand_ins import scripted_steps

from rl_data import GAE, NStep, NStepBuffer, RLDataModule, RolloutBuffer
from rl_data.agents import PPO
from rl_data.collect.hover import Hover


def windows(count, limit, reset_steps=False, **departures):
    """Maps each scripted step's observation to that step and the later ones of its episode, up to `limit`."""
    found = {}
    for lane in range(3):
        steps = [s for s in scripted_steps(lane, count, **departures) if s.id + reset_steps * s.obs[1] < count]
        for t, step in enumerate(steps):
            window = steps[t : t + limit]
            end = next((k for k, later in enumerate(window) if later.ends), limit)
            found[tuple(step.obs)] = window[: end + 1]
    return found


def replay(env, buffer=None, **options):
    """A small DataModule with a replay buffer, on three environments."""
    settings = {"num_envs": 3, "total_steps": 60, "collect_steps": 20, "batch_size": 4}
    return RLDataModule(env, NStepBuffer(300) if buffer is None else buffer, NStep(2, 0.5), **settings | options)


class Spoiled(sims.SameStep):
    """A simulator whose step results are corrupted by `spoil`."""

    def __init__(self, spoil, device="cpu"):
        super().__init__(device=device)
        self.spoil = spoil

    def step(self, action):
        results = list(super().step(action))
        self.spoil(results)
        return results


SPOILS = {
    "the reward of environment 1 is NaN": lambda results: results[1][1:2].fill_(torch.nan),
    "the observation.policy of environment 2 is NaN": lambda results: results[0]["policy"][2:, 1].fill_(torch.nan),
    "the reward has shape .2.; expected shape .3.": lambda results: results.__setitem__(1, results[1][:2]),
    "terminated of environment 0 is not True or False": lambda results: results.__setitem__(2, results[2] * 0.5),
    "expected the keys .'policy'.": lambda results: results.__setitem__(0, {"actor": results[0]["policy"]}),
}


def hovering(kind, seed=0, storage="ram", capacity=200, device="cpu", **options):
    """A PPO or SAC agent and its DataModule, on the `Hover` simulator."""
    if kind is PPO:
        parts, schedule = (RolloutBuffer(storage=storage), GAE(0.9, 0.9)), {"passes": 1}
    else:
        parts, schedule = (NStepBuffer(capacity, storage=storage), NStep(3, 0.9)), {"updates": 2}
    schedule |= {"num_envs": 4, "total_steps": 80, "collect_steps": 4, "batch_size": 8, "eval_episodes": 3}
    data = RLDataModule(partial(Hover, device=device, max_steps=7), *parts, **schedule | options)
    L.seed_everything(seed, verbose=False)
    groups = {"actor_obs": ["policy"], "critic_obs": ["critic"]}
    return kind(data.observation_space, data.action_space, hidden=[4], normalize_obs=True, **groups), data
