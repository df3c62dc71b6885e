"""Environments and agents whose every number can be predicted."""

import logging
import os
import time
from functools import partial

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torch.utils.data import DataLoader

from rl_data import RLDataModule

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


class Counting(gym.Env):
    """Observes (tag, episode, t) in one reused array. Even episodes terminate after `length` steps; odd ones are
    truncated a step later. Step t pays t + 1."""

    observation_space = spaces.Box(0, np.inf, (3,))
    action_space = spaces.Discrete(2)
    _open_count = 0

    def __init__(self, length=2, tag=0, fail_at=None, die_at=None):
        self.length, self.obs, self.steps = length, np.array([tag, -1, 0], np.float32), 0
        self.fail_at, self.die_at = fail_at, die_at
        Counting._open_count += 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[1:] = self.obs[1] + 1, 0
        return self.obs, {"t": 0}

    def step(self, action):
        self.steps += 1
        if self.steps == self.fail_at:
            raise ZeroDivisionError("the simulator broke")
        if self.steps == self.die_at and os.environ.get("LOCAL_RANK", "1") == "1":
            os._exit(9)
        self.obs[2] += 1
        t, odd = int(self.obs[2]), bool(self.obs[1] % 2)
        return self.obs, t, not odd and t == self.length, odd and t == self.length + 1, {"t": t}

    def close(self):
        Counting._open_count -= 1


class Copying(gym.ObservationWrapper):
    """Gives a new array for each observation."""

    def observation(self, observation):
        return observation.copy()


def _lane(tag):
    return Copying(Counting(length=1 + tag, tag=tag))


def vector(mode, asynchronous=False, wrapped=False):
    """Three environments; the one tagged i has episodes of i + 1 and i + 2 steps."""
    makers = [partial(_lane, tag) for tag in range(3)]
    envs = (AsyncVectorEnv if asynchronous else SyncVectorEnv)(makers, autoreset_mode=AutoresetMode[mode], copy=False)
    return gym.vector.VectorWrapper(envs) if wrapped else envs


VECTORS = {
    f"{mode}-{form}": partial(vector, mode, form == "async", form == "wrapped")
    for mode in ("NEXT_STEP", "SAME_STEP", "DISABLED")
    for form in ("sync", "async", "wrapped")
}


class Spaces(gym.Env):
    """Random observations of any space. Refuses an action outside its space."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space, action
        return self.observation_space.sample(), self.np_random.random(), self.np_random.random() < 0.2, False, {}


class Probe(L.LightningModule):
    """An agent that keeps its batches. Its one weight counts its updates, and is stored as `extras["version"]`."""

    def __init__(self, observation_space=None, action_space=None, nan_at=None):
        super().__init__()
        self.weight, self.batches, self.nan_at = torch.nn.Parameter(torch.zeros(())), [], nan_at

    def act(self, obs, state, explore):
        assert not self.training and not torch.is_grad_enabled() and obs.device == self.device
        return {"action": torch.zeros(len(obs), dtype=torch.long), "version": self.weight.expand(len(obs))}

    def value(self, obs, state):
        return 10 * obs[:, -1].float()

    def training_step(self, batch, batch_idx):
        assert self.training and batch.returns.device == self.device
        self.batches.append(batch.to("cpu"))
        return -self.weight * (torch.nan if len(self.batches) == self.nan_at else 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


class WithValidation(RLDataModule):
    """A DataModule with a validation loader of the user's own."""

    def val_dataloader(self):
        return DataLoader([3, 4], batch_size=2)


def make_trainer(**options):
    """A Trainer on the CPU that prints, logs and saves nothing."""
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    if options.get("logger"):
        quiet["log_every_n_steps"] = 1  # These runs are too short for the default of 50, and Lightning would say so.
    return L.Trainer(**{"max_epochs": -1, "accelerator": "cpu", "devices": 1, **quiet, **options})


def fit(agent, data, ckpt_path=None, **options):
    trainer = make_trainer(**options)
    trainer.fit(agent, datamodule=data, ckpt_path=ckpt_path)
    return trainer


class Fingerprint(L.Callback):
    """Saves each rank's final weights, last batch and counts to `rank<N>.pt`."""

    def on_train_batch_end(self, trainer, agent, outputs, batch, batch_idx):
        self.obs = batch.obs

    def on_train_end(self, trainer, agent):
        data = trainer.datamodule
        found = {"weights": agent.state_dict(), "obs": self.obs, "updates": data.updates_done, "held": len(data.buffer)}
        torch.save(found, f"rank{trainer.global_rank}.pt")


class Logging(Probe):
    """A `Probe` that logs a metric named `own`."""

    def training_step(self, batch, batch_idx):
        self.log("own", 1.0)
        return super().training_step(batch, batch_idx)


class StuckSave(L.Callback):
    """Hangs in the middle of writing the second checkpoint."""

    saves = 0

    def on_save_checkpoint(self, trainer, agent, checkpoint):
        self.saves += 1
        if self.saves == 2:
            checkpoint["stuck"] = self

    def __reduce__(self):
        open("stuck", "w").close()
        time.sleep(120)


def short_cartpole():
    return gym.make("CartPole-v1", max_episode_steps=7)


def uneven():
    """Whole episodes give rank 0 eight steps, and rank 1 twelve."""
    return Counting(8 + 4 * int(os.environ["RANK"]))


def wide():
    """Large observations that are all 1 on rank 0, and all 2 on rank 1."""
    value = int(os.environ["RANK"]) + 1
    return Spaces(spaces.Box(value, value, (20_000,), np.uint8), Counting.action_space)
