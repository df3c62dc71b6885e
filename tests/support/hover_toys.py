"""Small runs on a simulator whose tensors are on a device: the simulated one, or a real GPU."""

from functools import partial

import gymnasium as gym
import torch

from rl_data import GAE, NStep, NStepBuffer, Prioritized, RolloutBuffer
from rl_data.agents import DQN, PPO, SAC
from rl_data.collect.hover import Hover


class Switches(Hover):
    """Hover with four thrusts to choose from."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.single_action_space = gym.spaces.Discrete(4)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, self.num_envs)

    def step(self, action):
        return super().step(torch.stack([action % 2, action // 2], 1) * 2.0 - 1)


def simulator_runs(device):
    """By name: the environment, a new buffer, the estimator and the agent's class."""
    hover = partial(Hover, 2, device, max_steps=7)
    robot_ppo = partial(PPO, actor_obs=["policy"], critic_obs=["critic"], desired_kl=0.01)
    return {
        "ppo_simulator": (hover, RolloutBuffer(), GAE(0.9, 0.9), robot_ppo),
        "dqn_simulator": (
            partial(Switches, 2, device, max_steps=7),
            NStepBuffer(30, Prioritized()),
            NStep(3, 0.9),
            DQN,
        ),
        "sac_simulator": (hover, NStepBuffer(30), NStep(3, 0.9), SAC),
    }


SIMULATOR_RUNS = list(simulator_runs("cpu"))
