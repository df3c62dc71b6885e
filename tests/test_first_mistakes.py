"""A new user's usual mistakes in Python are refused, with the way out."""

import numpy as np
import pytest

from rl_data import GAE, EpisodeBuffer, NStep, NStepBuffer, RLDataModule, RolloutBuffer, SettingError


def test_a_rollout_needs_its_length():
    with pytest.raises(SettingError, match="RolloutBuffer needs collect_steps"):
        RLDataModule("CartPole-v1", RolloutBuffer(), GAE(0.9, 0.9), total_steps=8)
    assert (
        RLDataModule("CartPole-v1", RolloutBuffer(), GAE(0.9, 0.9), total_steps=8, collect_steps=1).collect_steps == 1
    )


@pytest.mark.parametrize("buffer", [NStepBuffer, EpisodeBuffer])
def test_buffers_whose_returns_outlast_a_round_default_to_one_step(buffer):
    assert RLDataModule("CartPole-v1", buffer(), NStep(3, 0.9), total_steps=8).collect_steps == 1


@pytest.mark.parametrize("field", ["advantage", "log_prob", "value"])
def test_a_replayed_batch_says_where_the_on_policy_fields_are(field):
    buffer = NStepBuffer(8)
    zeros = np.zeros(1, np.float32)
    buffer.add(zeros, zeros, zeros, zeros, [False], [False])
    with pytest.raises(AttributeError, match=f"no field {field}.*buffer=rollout"):
        getattr(buffer.sample(1, NStep(1, 0.9)), field)
