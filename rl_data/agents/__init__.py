"""Reference agents: plain LightningModules, one algorithm a file."""

from rl_data.agents.a2c import A2C
from rl_data.agents.actor_critic import ActorCritic
from rl_data.agents.apex import ApeX
from rl_data.agents.base import Agent
from rl_data.agents.dqfd import DQfD
from rl_data.agents.dqn import DQN
from rl_data.agents.groups import Groups
from rl_data.agents.iql import IQL
from rl_data.agents.ppo import PPO
from rl_data.agents.q_learner import QLearner
from rl_data.agents.r2d2 import R2D2
from rl_data.agents.reinforce import REINFORCE
from rl_data.agents.sac import SAC
from rl_data.agents.td3 import TD3

__all__ = [
    "A2C",
    "DQN",
    "IQL",
    "PPO",
    "R2D2",
    "REINFORCE",
    "SAC",
    "TD3",
    "ActorCritic",
    "Agent",
    "ApeX",
    "DQfD",
    "Groups",
    "QLearner",
]
