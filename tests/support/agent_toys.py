"""Small runs of the reference agents, and subclasses that other processes import."""

import lightning as L
import torch

from rl_data import GAE, NStep, NStepBuffer, RLDataModule, RolloutBuffer, SequenceBuffer
from rl_data.agents import DQN, PPO, R2D2, SAC


def build(kind, steps=64, passes=2, **options):
    """An agent, and a DataModule whose rounds have 16 steps and 4 updates."""
    L.seed_everything(0, verbose=False)
    sizes = {"total_steps": steps, "num_envs": 2, "collect_steps": 8, "batch_size": 8}
    if issubclass(kind, (DQN, R2D2, SAC)):
        buffer = SequenceBuffer(500, 4, 2, 1) if issubclass(kind, R2D2) else NStepBuffer(500)
        env = "Pendulum-v1" if issubclass(kind, SAC) else "CartPole-v1"
        data = RLDataModule(env, buffer, NStep(2, 0.9), updates=4, **sizes)
    else:
        data = RLDataModule("CartPole-v1", RolloutBuffer(), GAE(0.9, 0.9), passes=passes, **sizes)
    return kind(data.observation_space, data.action_space, hidden=[8], **options), data


def weights(module):
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach().cpu()


class Manual(DQN):
    """DQN under manual optimisation."""

    automatic_optimization = False


class ScriptedKl(PPO):
    """Its KL at each update is that of `script`, which has a list for each rank."""

    def loss(self, batch):
        kl = self.script[self.global_rank][self.data.updates_done]
        return super().loss(batch) | {"approx_kl": torch.tensor(float(kl))}

    def on_train_end(self):
        rate = float(self.trainer.optimizers[0].param_groups[0]["lr"])
        torch.save({"weights": weights(self), "rate": rate}, f"{self.global_rank}.pt")


class KlOnOneRank(PPO):
    """Only rank 1 sees a large KL, at its second batch. Each rank leaves its weights and Adam's count in `folder`."""

    def loss(self, batch):
        spike = self.global_rank == 1 and self.data.updates_done == 1
        return super().loss(batch) | {"approx_kl": torch.tensor(float(spike))}

    def on_train_end(self):
        steps = next(iter(self.trainer.optimizers[0].state.values()))["step"]
        torch.save({"weights": weights(self), "steps": steps}, self.folder / f"{self.global_rank}.pt")
