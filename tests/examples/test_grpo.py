"""The GRPO example, on a tiny random language model that is built here."""

import re
from statistics import mean

import pytest
import torch

pytestmark = pytest.mark.slow


@pytest.fixture
def grpo():
    """The example's module. It also writes the model and its tokenizer to the folder `tiny`."""
    transformers = pytest.importorskip("transformers")
    import tokenizers

    from examples import grpo

    words = ["Topic", ":", ".", "Story", *grpo.TOPICS]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: words.index(word) for word in words}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("tiny")
    torch.manual_seed(0)
    sizes = {"vocab_size": len(words), "n_positions": 16, "n_embd": 64, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, initializer_range=0.1, bos_token_id=None, eos_token_id=None)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    return grpo


def test_the_reward_rises_and_acting_and_learning_agree_on_the_log_probs(grpo, capsys, monkeypatch):
    errors = []
    training_step = grpo.GRPO.training_step

    def compare_and_learn(agent, batch, batch_idx):
        if not errors:  # The weights that acted, but with neither a cache nor `logits_to_keep`.
            logits = agent.model(torch.cat([batch.obs, batch.action], 1)).logits[:, -grpo.ANSWER_TOKENS - 1 : -1]
            errors.append(torch.distributions.Categorical(logits=logits).log_prob(batch.action) - batch.log_prob)
        return training_step(agent, batch, batch_idx)

    monkeypatch.setattr(grpo.GRPO, "training_step", compare_and_learn)
    grpo.main("tiny", answers=2560, lr=1e-3)
    rewards = list(map(float, re.findall(r"answers: (\S+)", capsys.readouterr().out)))
    assert errors[0].abs().max() < 1e-4
    assert mean(rewards[-10:]) > mean(rewards[:10]) + 0.25
