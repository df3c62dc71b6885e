"""A Decision Transformer (Chen et al. 2021), trained on recorded episodes with no environment.

The episodes are CartPole's, one in twenty from a good controller and the rest random. Asked for a high return, the
model balances like the controller. Run it with `python examples/decision_transformer.py`.
"""

import argparse

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from torch import nn

from rl_data import Draw, ReturnToGo, RLDataModule

LIMIT = 200  # steps of an episode, and so the highest return
CONTEXT = 4  # steps that the model sees


def record(episodes: int, seed: int):
    """Episodes as arrays. A few push the cart to where the pole leans, and the rest act at random."""
    env = gym.make("CartPole-v1", max_episode_steps=LIMIT)
    rng = np.random.default_rng(seed)
    for _ in range(episodes):
        skilled = rng.random() < 0.05
        observations = [env.reset(seed=int(rng.integers(2**31)))[0]]
        steps = []
        while not (steps and any(steps[-1][2:])):
            action = int(observations[-1][2:].sum() > 0) if skilled else int(rng.integers(2))
            obs, reward, terminated, truncated, _ = env.step(action)
            observations.append(obs)
            steps.append((action, reward, terminated, truncated))
        columns = map(np.array, zip(*steps, strict=True))
        names = "actions", "rewards", "terminations", "truncations"
        yield {"observations": np.array(observations), **dict(zip(names, columns, strict=True))}


class DecisionTransformer(L.LightningModule):
    def __init__(self, observation_space, action_space, width: int = 32):
        super().__init__()
        self.embed_return = nn.Linear(1, width)
        self.embed_obs = nn.Linear(observation_space.shape[0], width)
        self.embed_action = nn.Embedding(int(action_space.n), width)
        self.embed_time = nn.Embedding(LIMIT, width)
        nn.init.zeros_(self.embed_time.weight)
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, norm_first=True)
        self.transformer = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(width, int(action_space.n))

    def forward(self, to_go, obs, action, time):
        """Logits `[T, B, actions]`. Each step is three tokens, and its action is read off the second."""
        tokens = self.embed_return(to_go[..., None] / LIMIT), self.embed_obs(5 * obs), self.embed_action(action)
        tokens = (torch.stack(tokens, 1) + self.embed_time(time)[:, None]).flatten(0, 1)
        causal = nn.Transformer.generate_square_subsequent_mask(len(tokens), tokens.device)
        return self.head(self.transformer(tokens, causal, is_causal=True)[1::3])

    def training_step(self, batch, batch_idx):
        # Padding comes after an episode's end, so the causal mask hides it from every row that is learned from.
        logits = self(*(rows[:CONTEXT] for rows in (batch.returns, batch.obs, batch.action, batch.time)))
        return nn.functional.cross_entropy(logits[batch.mask[:CONTEXT]], batch.action[batch.mask])

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.training_step(batch, batch_idx), batch_size=len(batch.index))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


@torch.no_grad()
def play(model: DecisionTransformer, wanted: float, episodes: int = 20, seed: int = 0) -> float:
    """The mean return when the model is asked for `wanted`. Each reward is subtracted from the return-to-go."""
    envs = gym.make_vec("CartPole-v1", episodes, max_episode_steps=LIMIT)
    obs, _ = envs.reset(seed=seed)
    earned = np.zeros(episodes, np.float32)
    playing = np.ones(episodes, bool)
    history = []
    for time in range(LIMIT):
        action = np.zeros(episodes, np.int64)  # A placeholder, which the causal mask hides.
        history.append((np.maximum(wanted - earned, 1), obs.copy(), action, np.full(episodes, time)))
        logits = model(*(torch.as_tensor(np.stack(rows)) for rows in zip(*history[-CONTEXT:], strict=True)))
        action[:] = torch.distributions.Categorical(logits=logits[-1]).sample()
        obs, reward, terminated, truncated, _ = envs.step(action)
        earned += reward * playing
        playing &= ~(terminated | truncated)
    return float(earned.mean())


def main(updates: int = 1500, seed: int = 0) -> None:
    L.seed_everything(seed)
    episodes = list(record(600, seed))
    draw = Draw(64, ReturnToGo(gamma=1.0), length=CONTEXT)
    data = RLDataModule.offline(episodes, draw, updates=updates, holdout=0.05, seed=seed)
    model = DecisionTransformer(data.observation_space, data.action_space)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = L.Trainer(max_epochs=-1, devices=1, **quiet)
    trainer.fit(model, data)
    model.cpu().eval()
    print(f"held-out loss: {trainer.callback_metrics['val/loss']:.2f}")
    print(f"mean of the data: {np.mean([episode['rewards'].sum() for episode in episodes]):.1f}")
    print(f"asked for 20: {play(model, 20):.1f}")
    print(f"return: {play(model, LIMIT):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
