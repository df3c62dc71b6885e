"""GRPO (Shao et al. 2024) on a small pretrained language model: it learns to stay on the topic that it is given.

The prompt is "Topic: dog. Story:", and an answer of four tokens earns 1 if it contains the word "dog". A step is a
whole answer. Eight answers to one prompt form a group, and each is compared with the others. There is no KL penalty.

pip install "rl-data[transformers]"
python examples/grpo.py   # downloads distilgpt2, 350 MB
"""

import re
from functools import partial

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rl_data import EpisodeBuffer, GroupRelative, RLDataModule

PROMPT = "Topic: {}. Story:"
TOPICS = ("dog", "river", "school", "money", "music", "winter", "coffee", "train", "garden", "doctor", "ship", "moon")
ANSWER_TOKENS = 4


class StayOnTopic(gym.Env):
    """The observation is a prompt's tokens, and the action is the answer's. Each topic is one token."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.prompts = np.array([tokenizer.encode(PROMPT.format(topic)) for topic in TOPICS])
        self.observation_space = gym.spaces.MultiDiscrete([len(tokenizer)] * self.prompts.shape[1])
        self.action_space = gym.spaces.MultiDiscrete([len(tokenizer)] * ANSWER_TOKENS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.topic = self.np_random.integers(len(TOPICS))  # A group shares its seed, and so its prompt.
        return self.prompts[self.topic], {}

    def step(self, action):
        topic, answer = TOPICS[self.topic], self.tokenizer.decode(action)
        reward = float(topic in re.findall(r"\w+", answer.lower()))
        return self.prompts[self.topic], reward, True, False, {"text": PROMPT.format(topic) + answer}


class GRPO(L.LightningModule):
    def __init__(self, model, lr: float, clip: float = 0.2):
        super().__init__()
        self.model = model
        self.lr = lr
        self.clip = clip

    def act(self, obs, state, explore):
        tokens, log_probs = [], []
        inputs, cache = obs, None
        for _ in range(ANSWER_TOKENS):
            output = self.model(inputs, cache=cache, use_cache=True, logits_to_keep=1)
            log_p = output.logits[:, -1].log_softmax(-1)
            inputs = log_p.exp().multinomial(1) if explore else log_p.argmax(-1, keepdim=True)
            cache = output.cache
            tokens.append(inputs)
            log_probs.append(log_p.gather(-1, inputs))
        return {"action": torch.cat(tokens, 1), "log_prob": torch.cat(log_probs, 1)}  # each [B, ANSWER_TOKENS]

    def training_step(self, batch, batch_idx):
        inputs = torch.cat([batch.obs, batch.action[:, :-1]], 1)
        logits = self.model(inputs, use_cache=False, logits_to_keep=ANSWER_TOKENS).logits
        log_prob = logits.log_softmax(-1).gather(-1, batch.action[..., None])[..., 0]
        ratio = (log_prob - batch.log_prob).exp()
        advantage = batch.advantage[:, None]  # Every token gets its answer's advantage.
        return -torch.minimum(ratio * advantage, ratio.clamp(1 - self.clip, 1 + self.clip) * advantage).mean()

    def on_episodes(self, episodes):
        reward = np.mean([episode["return"] for episode in episodes])
        print(
            f"reward after {self.trainer.datamodule.env_steps} answers: {reward:.2f}  {episodes[0]['info']['text']!r}"
        )

    def configure_optimizers(self):
        return torch.optim.Adam([weight for weight in self.parameters() if weight.requires_grad], self.lr)


def main(name: str = "distilbert/distilgpt2", answers: int = 640, lr: float = 2e-5, seed: int = 0) -> None:
    L.seed_everything(seed, verbose=False)
    # Dropout would make the ratio differ from 1 even before the weights change.
    model = AutoModelForCausalLM.from_pretrained(name, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0).train()
    model.get_input_embeddings().requires_grad_(False)  # They are half of this model's weights.
    data = RLDataModule(
        partial(StayOnTopic, AutoTokenizer.from_pretrained(name)),
        EpisodeBuffer(group_size=8),
        GroupRelative(drop_equal=True),
        total_steps=answers,
        num_envs=32,
        batch_size=16,
        seed=seed,
    )
    trainer = L.Trainer(
        devices=1, gradient_clip_val=1.0, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(GRPO(model, lr), datamodule=data)


if __name__ == "__main__":
    main()
