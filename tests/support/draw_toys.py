"""An agent whose weights depend on every part of three draws, and on what it wrote back."""

import lightning as L
import torch
from torch import nn

from rl_data import Draw, NStep, Prioritized, Recent, returns


def three_draws():
    return {
        "critic": Draw(4, NStep(3, 0.9, [returns.Normalize("reward", running=True)]), repeat=2, sampler=Prioritized()),
        "actor": Draw(5, every=2),
        "model": Draw(3, length=4, cross_episodes=True, last_obs=True, sampler=Recent(20)),
    }


class Threefold(L.LightningModule):
    """Learns from the three draws of `three_draws`, and returns priorities and latents to write back."""

    def __init__(self, observation_space, action_space, hidden=()):
        super().__init__()
        self.net = nn.Linear(observation_space.shape[0], 2)

    def act(self, obs, state, explore):
        logits = self.net(obs)
        return {"action": (logits + explore * torch.randn_like(logits)).argmax(-1), "latent": logits}

    def training_step(self, batch, batch_idx):
        critic, actor, model = batch["critic"], batch["actor"], batch["model"]
        errors = self.net(critic.obs).sum(-1) - critic.returns - critic.discount * critic.next_obs[..., 0]
        latent = self.net(model.obs) + 0.5 * model.extras["latent"]
        loss = (critic.weight * errors**2).mean() + (model.mask * (latent.sum(-1) - model.reward) ** 2).mean()
        if actor is not None:
            loss = loss + (self.net(actor.obs) - actor.extras["latent"] - actor.reward[:, None]).square().mean()
        return {"loss": loss, "priority": {"critic": errors}, "write": {"model": {"latent": latent}}}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)
