"""Contrastive RL (Eysenbach et al. 2022): learn to reach goals from where episodes went, without using any reward.

The critic learns to tell a step's own future from the futures of the batch's other steps. The actor picks the action
that makes the goal the most likely future. A curriculum moves the goals outwards as the agent succeeds. Unlike
the paper's, this critic is a softmax over distances, and the actor explores with fixed noise.

With seed 0, it reached all of 200 goals after 20,000 steps, in about 10 seconds on one CPU thread. Random actions reach
1%. The task is easy enough to learn without the curriculum too: `--plain` reached 92%.

python examples/contrastive.py
python examples/contrastive.py --plain   # without the curriculum
"""

import argparse
import math
from functools import partial

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from torch import nn

from rl_data import Draw, NStepBuffer, RLDataModule

SIZE = 5.0  # The field is a square from -SIZE to SIZE.
EPISODE_STEPS = 40


class Field(gym.Env):
    """A point starts at the centre, and must reach a goal within `spread` on each axis. The first arrival pays 1."""

    observation_space = gym.spaces.Dict({key: gym.spaces.Box(-SIZE, SIZE, (2,)) for key in ("position", "goal")})
    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, spread: float = SIZE):
        self.spread = spread

    def widen(self, amount: float):
        self.spread = min(self.spread + amount, SIZE)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps, self.reached = np.zeros(2), 0, False
        self.goal = self.np_random.uniform(-self.spread, self.spread, 2)
        return self.observe(), {}

    def step(self, action):
        self.position = (self.position + 0.25 * action).clip(-SIZE, SIZE)
        self.steps += 1
        arrives = not self.reached and math.dist(self.position, self.goal) < 0.3
        self.reached |= arrives
        return self.observe(), float(arrives), False, self.steps == EPISODE_STEPS, {"is_success": self.reached}

    def observe(self):
        return {"position": np.float32(self.position), "goal": np.float32(self.goal)}


class Curriculum(L.Callback):
    """Spreads the goals when most episodes succeed. All episodes are equally long, so they end in the same round."""

    def __init__(self, data):
        self.data = data

    def on_episodes(self, episodes):
        if np.mean([episode["info"]["is_success"] for episode in episodes]) >= 0.8:
            self.data.call_envs("widen", 0.5)


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


class Contrastive(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.actor = network(4, 2)
        self.step_encoder = network(4, 16)
        self.goal_encoder = network(2, 16)

    def act(self, obs, state, explore):
        action = self.actor(torch.cat([obs["position"], obs["goal"]], -1)).tanh()
        return (action + 0.7 * torch.randn_like(action)).clamp(-1, 1) if explore else action

    def contrastive_loss(self, position, action, goal):
        """The mean of -log P(a row's own goal), among the goals of all rows. A smaller distance is a higher logit."""
        logits = -torch.cdist(self.step_encoder(torch.cat([position, action], -1)), self.goal_encoder(goal))
        return nn.functional.cross_entropy(logits, torch.arange(len(goal), device=self.device))

    def training_step(self, batch, batch_idx):
        critic_optimizer, actor_optimizer = self.optimizers()
        position, goal = batch.obs["position"], batch.future_obs["position"]
        critic_loss = self.contrastive_loss(position, batch.action, goal)
        self.optimize(critic_optimizer, critic_loss)

        # The actor minimises the same loss. A raw logit would mislead it: the loss leaves each row's offset arbitrary.
        output = self.actor(torch.cat([position, goal], -1))
        saturation = 0.001 * output.square().mean()  # A saturated tanh would pass no gradient.
        actor_loss = self.contrastive_loss(position, output.tanh(), goal) + saturation
        self.optimize(actor_optimizer, actor_loss)
        return {"critic_loss": critic_loss.detach(), "actor_loss": actor_loss.detach()}

    def optimize(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self):
        groups = [*self.step_encoder.parameters(), *self.goal_encoder.parameters()], self.actor.parameters()
        return [torch.optim.Adam(group, lr=3e-3, fused=True) for group in groups]


class RandomActions(L.LightningModule):
    def act(self, obs, state, explore):
        return torch.empty_like(obs["position"]).uniform_(-1, 1)


def main(seed: int = 0, plain: bool = False, total_steps: int = 20_000) -> None:
    L.seed_everything(seed)
    field = partial(Field, spread=SIZE if plain else 0.5)
    schedule = {"num_envs": 16, "warmup_steps": 1600, "total_steps": total_steps, "eval_episodes": 200}
    draw = Draw(256, future=0.9)
    # Evaluation has goals all over the field from the start, and `call_envs` leaves its environments alone.
    data = RLDataModule(field, NStepBuffer(total_steps), draws=draw, eval_env=Field, seed=seed, **schedule)
    agent = Contrastive()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    L.Trainer(max_epochs=-1, devices=1, callbacks=[] if plain else [Curriculum(data)], **quiet).fit(agent, data)
    print(f"random actions: {data.evaluate(RandomActions(), final=True):.2f}")
    print(f"success rate: {data.evaluate(agent, final=True):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plain", action="store_true", help="train on all goals from the start")
    main(**vars(parser.parse_args()))
