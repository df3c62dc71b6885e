"""PPO under a cost limit (Ray et al. 2019), with a proportional term on the multiplier (Stooke et al. 2020).

A car's reward is its speed. Its cost grows with the excess over the road's changing speed limit. The cost is a second
reward stream, with its own value function.

python examples/ppo_lagrangian.py
python examples/ppo_lagrangian.py --plain   # PPO, which ignores the cost
"""

import argparse
from dataclasses import replace

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from torch import nn

from rl_data import GAE, Info, RLDataModule, RolloutBuffer, Stream, Streams
from rl_data.agents import PPO

COST_LIMIT = 1.0  # for an episode


class Road(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (2,))  # the speed, and the speed limit
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.speed, self.limit, self.steps = 0.0, self.np_random.uniform(0.3, 0.7), 0
        return np.float32([self.speed, self.limit]), {}

    def step(self, action):
        self.speed = min(max(self.speed + 0.2 * float(action[0]), 0.0), 1.0)
        cost = 2 * max(self.speed - self.limit, 0.0) ** 2
        self.steps += 1
        if self.steps % 10 == 0:
            self.limit = self.np_random.uniform(0.3, 0.7)
        return np.float32([self.speed, self.limit]), self.speed, False, self.steps == 30, {"cost": cost}


class LagrangianPPO(PPO):
    def __init__(self, observation_space, action_space, constrained: bool = True):
        super().__init__(observation_space, action_space, hidden=(32, 32), lr=3e-3, final_lr=0.0, log_std=-0.5)
        self.constrained = constrained
        self.cost_critic = nn.Sequential(nn.Linear(observation_space.shape[0], 64), nn.Tanh(), nn.Linear(64, 1))
        self.register_buffer("integral", torch.zeros(()))
        self.register_buffer("multiplier", torch.zeros(()))

    def value(self, obs, state=None):
        return {"reward": super().value(obs, state), "cost": self.cost_critic(obs)[:, 0]}

    def before_update(self):
        super().before_update()
        if self.constrained:
            excess = self.data.metrics.latest.get("train/cost_return", COST_LIMIT) - COST_LIMIT
            self.integral.add_(0.003 * excess).clamp_(min=0)
            self.multiplier.copy_(self.integral + 0.2 * excess).clamp_(min=0)

    def loss(self, batch):
        cost = batch.streams["cost"]
        outputs = super().loss(replace(batch, advantage=batch.advantage - self.multiplier * cost.advantage))
        cost_loss = nn.functional.mse_loss(self.cost_critic(batch.obs)[:, 0], cost.returns)
        return outputs | {"loss": outputs["loss"] + 0.5 * cost_loss, "multiplier": self.multiplier}


def main(seed: int = 0, plain: bool = False, total_steps: int = 96_000) -> None:
    L.seed_everything(seed)
    estimator = Streams(reward=GAE(0.9, 0.9), cost=Stream(GAE(0.9, 0.9), source=Info("cost")))
    schedule = {"num_envs": 32, "collect_steps": 30, "batch_size": 240, "passes": 3, "total_steps": total_steps}
    evaluation = {"eval_every": total_steps, "eval_episodes": 200}
    data = RLDataModule(Road, RolloutBuffer(), estimator, seed=seed, **schedule, **evaluation)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = L.Trainer(max_epochs=-1, devices=1, **quiet)
    trainer.fit(LagrangianPPO(data.observation_space, data.action_space, constrained=not plain), data)
    metrics = data.metrics.latest
    print(f"limit: {COST_LIMIT:.2f}")
    print(f"cost while exploring: {metrics['train/cost_return']:.2f}")
    print(f"cost: {metrics['eval/cost_return']:.2f}")
    print(f"return: {metrics['eval/return']:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plain", action="store_true", help="keep the multiplier at 0")
    main(**vars(parser.parse_args()))
