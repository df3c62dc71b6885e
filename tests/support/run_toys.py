"""What users bring to a run: agents, environments and callbacks with the habits that checkpoints must survive."""

import ctypes
import json
import os
import time
from collections import defaultdict, deque
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from odd_envs import Counter
from omegaconf import OmegaConf

from rl_data.agents import DQN
from rl_data.collect.hover import Hover


class SavesHyperparameters(L.LightningModule):
    """An agent that calls plain `save_hyperparameters()`, with the spaces among its arguments."""

    def __init__(
        self, observation_space, action_space, lr=0.01, start=0.0, decay=None, optimizer=torch.optim.Adam, extra=None
    ):
        super().__init__()
        self.save_hyperparameters()
        self.q = torch.nn.Linear(observation_space.shape[0], int(action_space.n))
        self.register_buffer("level", torch.tensor(float(start)))

    def act(self, obs, state, explore):
        return self.q(obs).argmax(-1)

    def training_step(self, batch, batch_idx):
        return (self.q(batch.obs).sum(-1) - batch.returns).square().mean()

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(self.parameters(), lr=self.hparams.lr)
        if self.hparams.decay is None:
            return optimizer
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, self.hparams.decay)]


def make_env(name="CartPole-v1"):
    return gym.make(name)


def needs_token(token):
    assert token == os.environ["TOKEN"]
    return gym.make("CartPole-v1")


class OneAtATime(Hover):
    """Allows one open instance on the machine."""

    def __init__(self, num_envs):
        Path("licence").touch(exist_ok=False)
        super().__init__(num_envs)

    def close(self, **options):
        Path("licence").unlink()


def loses_lives():
    return Counter(gym.spaces.Box(0, 99, (4,)), length=4, info=lambda env: {"lives": 9 - env.t})


class LearnsFromAdvantage(DQN):
    """Learns from the advantage, which DQN itself never reads."""

    def loss(self, batch):
        return super().loss(replace(batch, returns=batch.extras["advantage"]))


class RecordsSettings(L.Callback):
    """Records the settings that the run really had, for the test to read."""

    def on_train_end(self, trainer, agent):
        saved = torch.load(Path(trainer.default_root_dir, "checkpoints/last.ckpt"), weights_only=True)
        noted = {"threads": torch.get_num_threads(), "precision": trainer.precision, "saved": saved["global_step"]}
        Path("noted.json").write_text(json.dumps(noted))


def succeeds_once():
    """Episodes of one step, of which the first succeeds."""
    space = gym.make("CartPole-v1").observation_space  # It stands in for that environment.
    return Counter(space, length=1, info=lambda env: {"is_success": env.episode == 0})


class Hangs(gym.Wrapper):
    """Never returns from a step once the file `hang` exists. It waits in native code, where no signal handler runs."""

    def step(self, action):
        if Path("hang").exists():
            Path("hanging").touch()
            library, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
            library.pthread_mutex_lock(mutex)
            library.pthread_mutex_lock(mutex)
        return super().step(action)


class Waits(L.Callback):
    """Holds the run at its first batch while the file `wait` exists."""

    def on_train_batch_start(self, trainer, agent, batch, batch_idx):
        while Path("wait").exists():
            Path("waiting").touch()
            time.sleep(0.05)


class Keeps(L.Callback):
    """A callback that puts `state` in checkpoints, and keeps what a resume gives back."""

    def __init__(self, state=None):
        self.state, self.loaded = state, None

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, saved):
        self.loaded = saved["state"]


def everyday_values():
    """Harmless values that users put in checkpoints, and that `weights_only=True` would refuse."""
    config = OmegaConf.create({"sizes": [1, 2], "first": "${sizes.0}"})
    return {
        "array": np.arange(3, dtype=np.float32),
        "scalar": np.float64(0.5),
        "path": Path("a/b"),
        "config": config,
        "recent": deque([np.int64(1), 2], maxlen=5),
        "counts": defaultdict(list, a=[1]),
        "empty": b"",
    }


class KeepsEverydayValues(Keeps):
    def __init__(self):
        super().__init__(everyday_values())


class Opaque:
    """Leaves the folder `unpickled` if it is unpickled."""

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        return _mark, ()


def _mark():
    Path("unpickled").mkdir(exist_ok=True)


class KeepsAnObject(Keeps):
    def __init__(self):
        super().__init__(Opaque())


class LogsOddly(L.Callback):
    """Logs tensors and NumPy scalars, one under a name that a spreadsheet would read as a formula."""

    def on_train_batch_end(self, trainer, agent, outputs, batch, batch_idx):
        trainer.logger.log_metrics({"mine": torch.tensor(0.5), "=1+1": np.float32(2)})


class SavesEarly(L.Callback):
    def on_train_batch_end(self, trainer, agent, outputs, batch, batch_idx):
        if (
            trainer.datamodule.updates_done == 2
            and not Path(trainer.default_root_dir, "checkpoints/early.ckpt").exists()
        ):
            trainer.save_checkpoint(Path(trainer.default_root_dir, "checkpoints/early.ckpt"))


class RecordsShutdown(L.Callback):
    """Leaves a file when this rank destroys its process group."""

    def on_train_start(self, trainer, agent):
        destroy, note = torch.distributed.destroy_process_group, Path(f"left{trainer.global_rank}")
        torch.distributed.destroy_process_group = lambda: (destroy(), note.touch())
