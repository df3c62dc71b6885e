"""Episodes whose every step can be recognised, and a learner that cannot act."""

import lightning as L
import numpy as np
import torch


def recorded(episodes=12, seed=0, width=3):
    """Observes (-1, episode, t, 0, ...). Episodes take turns to terminate, to be truncated and to stay open."""
    rng = np.random.default_rng(seed)
    for number in range(episodes):
        steps = int(rng.integers(1, 9))
        observations = np.zeros((steps + 1, width), np.float32)
        observations[:, :3] = [(-1, number, t) for t in range(steps + 1)]
        last = np.arange(steps) == steps - 1
        yield {
            "observations": observations,
            "actions": rng.integers(2, size=steps),
            "rewards": rng.integers(-3, 4, steps).astype(np.float64),
            "terminations": last & (number % 3 == 0),
            "truncations": last & (number % 3 == 1),
            "infos": {"cost": 100.0 * number + np.arange(-1, steps), "t": np.arange(steps) + 1},
        }


def places(obs):
    """The (episode, t) of each row of `obs`, `[N, 3]`."""
    return [(int(episode), int(t)) for _, episode, t in obs.tolist()]


class Learner(L.LightningModule):
    """Its weights depend on every batch, in order, and on the global generator."""

    def __init__(self, observation_space=None, action_space=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.batches = []

    def error(self, batch):
        batch = next(iter(batch.values())) if isinstance(batch, dict) else batch
        return self.weight * batch.obs[..., 2] - batch.returns

    def training_step(self, batch, batch_idx):
        self.batches.append(batch)
        error = self.error(batch)
        first = next(iter(batch.values())) if isinstance(batch, dict) else batch
        loss = (first.weight * (error + torch.randn(())).square()).mean()
        return {"loss": loss} if isinstance(batch, dict) else {"loss": loss, "priority": error.detach()}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


class Validating(Learner):
    """A `Learner` that keeps the batches of each validation pass, and logs `val/loss`."""

    def __init__(self, observation_space=None, action_space=None):
        super().__init__()
        self.passes = []

    def validation_step(self, batch, batch_idx):
        if not batch_idx:
            self.passes.append([])
        self.passes[-1].append(batch)
        torch.rand(())
        self.log("val/loss", self.error(batch).square().mean(), batch_size=1)


class Acting(Validating):
    def act(self, obs, state, explore):
        return torch.zeros(len(obs), dtype=torch.long)


class Traces(L.Callback):
    """Leaves each rank's weights, batches and held-out episodes in the working folder."""

    def on_train_end(self, trainer, agent):
        found = {
            "weight": agent.weight.detach(),
            "obs": torch.cat([batch.obs for batch in agent.batches]),
            "held_out": trainer.datamodule.held_out.numbers,
            "val": float(trainer.callback_metrics["val/loss"]),
        }
        torch.save(found, f"rank{trainer.global_rank}.pt")
