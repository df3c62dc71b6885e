"""Your own agent is a plain LightningModule with an `act` method.

python examples/my_agent.py
python train.py agent._target_=examples.my_agent.MyAgent
"""

import copy

import lightning as L
import torch
from torch import nn

from rl_data import NStep, NStepBuffer, RLDataModule


class MyAgent(L.LightningModule):
    def __init__(self, observation_space, action_space, lr: float = 5e-3):
        super().__init__()
        self.lr = lr
        self.actions = int(action_space.n)
        self.q = nn.Sequential(nn.Linear(observation_space.shape[0], 128), nn.ReLU(), nn.Linear(128, self.actions))
        self.target = copy.deepcopy(self.q).requires_grad_(False)

    def act(self, obs, state, explore):
        greedy = self.q(obs).argmax(-1)
        epsilon = max(0.05, 1 - 5 * self.trainer.datamodule.progress) if explore else 0.0
        explores = torch.rand(len(obs), device=obs.device) < epsilon
        return torch.where(explores, torch.randint_like(greedy, self.actions), greedy)

    def training_step(self, batch, batch_idx):
        if self.trainer.datamodule.updates_done % 100 == 0:
            self.target.load_state_dict(self.q.state_dict())
        target = batch.returns + batch.discount * self.target(batch.next_obs).amax(-1)
        q = self.q(batch.obs).gather(1, batch.action[:, None])[:, 0]
        return nn.functional.mse_loss(q, target)

    def configure_optimizers(self):
        return torch.optim.Adam(self.q.parameters(), self.lr)


def main(total_steps: int = 50_000) -> None:
    L.seed_everything(0)
    schedule = {"num_envs": 4, "batch_size": 64, "collect_steps": 8, "updates": 4, "warmup_steps": 1_000}
    buffer = NStepBuffer(capacity=100_000)
    estimator = NStep(n=3, gamma=0.99)
    data = RLDataModule("CartPole-v1", buffer, estimator, total_steps=total_steps, eval_every=10_000, **schedule)
    trainer = L.Trainer(max_epochs=-1, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(MyAgent(data.observation_space, data.action_space), datamodule=data)
    print(f"Greedy return: {trainer.callback_metrics['eval/return']:.1f}")


if __name__ == "__main__":
    main()
