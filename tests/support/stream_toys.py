"""Environments and agents with several rewards."""

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from torch import nn

from rl_data import GAE, Anneal, Info, NStep, ReturnToGo, Stream, Streams
from rl_data.returns import Normalize, ScaleByReturn


class Toll(gym.Env):
    """Three steps that pay 1 each. The first has no cost in its info, and the others cost 2 and 3."""

    observation_space = gym.spaces.Box(0, 9, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, vector=False):
        self.vector = vector

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.float32([self.np_random.random(), 0]), {}

    def step(self, action):
        self.t += 1
        reward = np.float32([1, -self.t]) if self.vector else 1.0
        info = {"cost": self.t} if self.t > 1 else {}
        return np.float32([self.np_random.random(), self.t]), reward, self.t == 3, False, info


class StreamCritic(L.LightningModule):
    """Fits a value to each stream. Its weights depend on every target, and its bonus on its weights."""

    NAMES = ("reward", "cost", "novelty")

    def __init__(self, observation_space=None, action_space=None):
        super().__init__()
        self.heads = nn.Linear(2, 3)

    def act(self, obs, state, explore):
        return torch.randint(2, (len(obs),), device=obs.device)

    def value(self, obs, state=None):
        return dict(zip(self.NAMES, self.heads(obs).unbind(-1), strict=True))

    def bonus(self, steps):
        return self.heads(steps.next_obs)[..., 0].sin()

    def training_step(self, batch, batch_idx):
        loss = 0
        for name, stream in batch.streams.items():
            target = stream.returns + stream.discount * self.value(stream.next_obs)[name].detach()
            loss = loss + nn.functional.mse_loss(self.value(batch.obs)[name], target)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def falling(progress):
    """A schedule for gamma that is a plain function."""
    return 0.9 - 0.5 * progress.progress


def three_streams(on_policy):
    """Streams for `Toll`: its reward, a cost from its info, and a non-episodic bonus from the agent."""
    if on_policy:
        cost = Stream(GAE(Anneal(0.5, 0.9, 12), 0.9, [Normalize("reward", running=True)]), Info("cost", 0.5))
        novelty = Stream(GAE(0.9, 0.9, [ScaleByReturn(0.9)]), "bonus", episodic=False)
        return Streams(GAE(falling, 0.9), cost=cost, novelty=novelty)
    cost = Stream(ReturnToGo(Anneal(0.5, 0.9, 12), [Normalize("reward", running=True)]), Info("cost", 0.5))
    return Streams(NStep(Anneal(4, 1, 12), falling), cost=cost, novelty=Stream(NStep(3, 0.9), "bonus", episodic=False))
