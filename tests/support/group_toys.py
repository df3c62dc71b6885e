"""An environment whose steps are tokens, and an agent that records what it does and what it is served."""

import gymnasium as gym
import lightning as L
import numpy as np
import torch

from rl_data import EpisodeBuffer, GroupRelative, RLDataModule


class Quiz(gym.Env):
    """The observation is `[prompt, time]`. Token 0 terminates an episode, and `LIMIT` tokens truncate it.

    With `drifts`, a prompt also depends on the number of episodes so far, which a seed does not restore.
    """

    LIMIT = 4
    observation_space = gym.spaces.Box(0, 999, (2,))
    action_space = gym.spaces.Discrete(3)

    def __init__(self, counts=True, drifts=False):
        self.counts, self.drifts = counts, drifts
        self.seeds, self.steps = [], 0

    @staticmethod
    def pay(prompt, action):
        return float(action == prompt % 3) / 2

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds += [seed] * self.counts
        self.prompt = int(self.np_random.integers(900)) + self.drifts * len(self.seeds)
        self.time = 0
        return np.float32([self.prompt, 0]), {}

    def step(self, action):
        self.steps += self.counts
        self.time += 1
        obs = np.float32([self.prompt, self.time if action else np.nan])  # A terminal observation may hold anything.
        return obs, self.pay(self.prompt, action), action == 0, self.time == self.LIMIT, {}


class Speller(L.LightningModule):
    """Samples tokens from one learned distribution."""

    fails_within_a_round = False

    def __init__(self):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.zeros(3))
        self.calls, self.rows, self.sizes = [], [], []

    def act(self, obs, state, explore):
        if self.fails_within_a_round and self.rows and obs[:, 1].any():
            raise InterruptedError
        action = self.logits.softmax(0).multinomial(len(obs), replacement=True)
        where = torch.tensor([[len(self.calls), lane] for lane in range(len(obs))])
        if explore:
            self.calls.append({"prompt": obs[:, 0].tolist(), "action": action.tolist(), "version": len(self.sizes)})
        return {"action": action, "where": where}

    def training_step(self, batch, batch_idx):
        columns = [batch.extras["where"], batch.obs, batch.advantage[..., None], batch.returns[..., None]]
        kept = batch.mask if batch.returns.ndim == 2 else slice(None)
        self.rows += map(tuple, torch.cat([column[kept] for column in columns], -1).tolist())
        self.sizes.append(batch.returns.shape[-1])
        return -(self.logits.log_softmax(0)[batch.action] * batch.advantage)[kept].mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)

    def on_load_checkpoint(self, checkpoint):
        self.calls = checkpoint["calls"]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["calls"] = self.calls

    def on_train_end(self):
        if self.trainer.world_size > 1:
            record = {"calls": self.calls, "rows": self.rows, "sizes": self.sizes}
            torch.save(record | {"env_steps": self.trainer.datamodule.env_steps}, f"rank{self.global_rank}.pt")


def grouped(estimator=None, buffer=None, env=Quiz, torch_seed=0, **options):
    """A `Speller`, and a DataModule with two groups of three. `buffer` holds options of the `EpisodeBuffer`."""
    options = {"total_steps": 150, "num_envs": 6, "batch_size": 5} | options
    data = RLDataModule(
        env, EpisodeBuffer(**{"group_size": 3} | (buffer or {})), estimator or GroupRelative(), **options
    )
    L.seed_everything(torch_seed, verbose=False)
    return Speller(), data
