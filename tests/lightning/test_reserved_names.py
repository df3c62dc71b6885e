"""What a user names or assigns is never silently dropped."""

from pathlib import Path

import pytest

from rl_data import Draw, NStep, NStepBuffer, RLDataModule
from rl_data.lightning.run.logger import RunLogger
from rl_data.lightning.run.table import read_metrics


def module():
    return RLDataModule("CartPole-v1", NStepBuffer(8), draws={"a": Draw(2, NStep(1, 0.9))}, total_steps=8)


def test_a_metric_named_like_one_of_our_columns_is_kept():
    logger = RunLogger(Path.cwd(), {}, lambda _: None)
    logger.start(module(), lambda: None)
    logger.open([], None)
    logger.log_metrics({"updates": 7, "env_steps": 0})
    assert read_metrics(Path.cwd()) == [{"env_steps": 0, "updates": 0, "agent_updates": 7}]


def test_replacing_one_of_the_draws_is_refused():
    with pytest.raises(TypeError, match="item assignment"):
        module().draws["a"] = Draw(4, NStep(1, 0.9))
