"""A run's folder says what its weights were trained with, and its own checkpoints resume exactly."""

from pathlib import Path

import pytest
import yaml
from commands import SHORT, TINY, Command, assert_same_weights, refused, train

pytestmark = pytest.mark.slow


def test_the_config_lists_only_what_the_agent_was_given():
    train("run", *TINY, "agent._target_=run_toys.SavesHyperparameters", "~agent.hidden")
    agent = yaml.safe_load(Path("run/config.yaml").read_text())["agent"]
    assert set(agent) == {"_target_"}


def test_resume_auto_needs_a_folder_that_it_can_find_again():
    assert "set hydra.run.dir" in refused(*SHORT, *TINY, "resume=auto")


def test_a_stop_waits_for_the_optimizer_step_of_accumulated_batches():
    Path("stops.py").write_text(
        "import os, signal\nfrom lightning import Callback\n\n"
        "class Stops(Callback):\n"
        "    def on_train_batch_end(self, trainer, *others):\n"
        "        if trainer.datamodule.updates_done == 4 and 'STOP' in os.environ:\n"
        "            os.kill(os.getpid(), signal.SIGTERM)\n"
    )
    settings = *SHORT, *TINY, "updates=2", "trainer.accumulate_grad_batches=3", "callbacks.own._target_=stops.Stops"
    Command(*settings, "hydra.run.dir=whole").wait()
    Command(*settings, "hydra.run.dir=parts", STOP="1").wait(143)
    assert "gradients" not in Command("resume=parts").wait()
    assert_same_weights("whole", "parts")
