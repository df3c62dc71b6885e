"""Reference agents: plain LightningModules, one algorithm a file."""

from rl_data.agents.a2c import A2C as A2C
from rl_data.agents.actor_critic import ActorCritic as ActorCritic
from rl_data.agents.apex import ApeX as ApeX
from rl_data.agents.base import Agent as Agent
from rl_data.agents.dqfd import DQfD as DQfD
from rl_data.agents.dqn import DQN as DQN
from rl_data.agents.groups import Groups as Groups
from rl_data.agents.iql import IQL as IQL
from rl_data.agents.ppo import PPO as PPO
from rl_data.agents.pqn import PQN as PQN
from rl_data.agents.q_learner import EpsilonGreedy as EpsilonGreedy
from rl_data.agents.q_learner import QLearner as QLearner
from rl_data.agents.r2d2 import R2D2 as R2D2
from rl_data.agents.reinforce import REINFORCE as REINFORCE
from rl_data.agents.sac import SAC as SAC
from rl_data.agents.td3 import TD3 as TD3
