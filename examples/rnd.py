"""Random network distillation (Burda et al. 2019): a bonus for observations that a predictor has not learned yet.

The task is a combination lock, which random actions open once in 17 million tries. The bonus is a second reward
stream, which has a value and a discount of its own and does not stop at an episode's end.

python examples/rnd.py
python examples/rnd.py --plain   # PPO, which ignores the bonus
"""

import argparse
from dataclasses import replace

import gymnasium as gym
import lightning as L
import numpy as np
from torch import nn

from rl_data import GAE, RLDataModule, RolloutBuffer, Stream, Streams
from rl_data.agents import PPO
from rl_data.returns import Normalize

CODE = (2, 0, 3, 3, 1, 0, 2, 1, 3, 0, 0, 2)


class Lock(gym.Env):
    """A wrong digit ends the episode. Only the complete code is rewarded."""

    observation_space = gym.spaces.Box(0, 1, (len(CODE) + 1,))  # how many digits were right, one-hot
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.right = 0
        return self.observe(), {}

    def step(self, action):
        wrong = action != CODE[self.right]
        self.right = 0 if wrong else self.right + 1
        opened = self.right == len(CODE)
        return self.observe(), float(opened), bool(wrong or opened), False, {}

    def observe(self):
        return np.float32(np.arange(len(CODE) + 1) == self.right)


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))


class RND(PPO):
    def __init__(self, observation_space, action_space, weight: float = 1.0):
        super().__init__(observation_space, action_space, hidden=(64,), lr=3e-3, entropy_weight=0.02)
        self.weight = weight
        size = observation_space.shape[0]
        self.target = network(size, 16).requires_grad_(False)
        self.predictor = network(size, 16)
        self.novelty_critic = network(size, 1)

    def prediction_error(self, obs):
        return (self.predictor(obs) - self.target(obs)).square().sum(-1)

    def bonus(self, steps):
        return self.prediction_error(steps.next_obs)

    def value(self, obs, state=None):
        return {"reward": super().value(obs, state), "novelty": self.novelty_critic(obs)[:, 0]}

    def loss(self, batch):
        novelty = batch.streams["novelty"]
        outputs = super().loss(replace(batch, advantage=2 * batch.advantage + self.weight * novelty.advantage))
        novelty_loss = nn.functional.mse_loss(self.novelty_critic(batch.obs)[:, 0], novelty.returns)
        return outputs | {"loss": outputs["loss"] + 0.5 * novelty_loss + self.prediction_error(batch.next_obs).mean()}


def main(seed: int = 0, plain: bool = False, total_steps: int = 50_000) -> None:
    L.seed_everything(seed)
    # The prediction errors shrink a thousandfold, so they are standardised in each round. With episodic=False,
    # subtracting their mean gives the agent no incentive to end or prolong an episode.
    novelty = Stream(GAE(0.9, 0.95, [Normalize("reward")]), source="bonus", episodic=False)
    estimator = Streams(reward=GAE(0.99, 0.95), novelty=novelty)
    schedule = {"num_envs": 32, "collect_steps": 32, "batch_size": 256, "passes": 2, "total_steps": total_steps}
    data = RLDataModule(Lock, RolloutBuffer(), estimator, seed=seed, eval_every=total_steps, **schedule)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = L.Trainer(max_epochs=-1, devices=1, **quiet)
    trainer.fit(RND(data.observation_space, data.action_space, weight=0.0 if plain else 1.0), data)
    print(f"return: {data.metrics.latest['eval/return']:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plain", action="store_true", help="give the bonus no weight")
    main(**vars(parser.parse_args()))
