"""Ctrl-C while an update's priorities and writes are being applied loses neither."""

import pytest
import torch
from draw_toys import Threefold, three_draws
from toys import make_trainer

from rl_data import NStepBuffer, RLDataModule


def run(ckpt_path=None, interrupted=None):
    torch.manual_seed(0)
    data = RLDataModule("CartPole-v1", NStepBuffer(60), draws=three_draws(), total_steps=24, collect_steps=8, updates=3)
    agent = Threefold(data.observation_space, data.action_space)
    trainer = make_trainer()
    torch.manual_seed(0)
    if interrupted is None:
        trainer.fit(agent, datamodule=data, ckpt_path=ckpt_path)
        return agent.state_dict(), [episode["extras"]["latent"] for episode in data.buffer.episodes()]
    method = getattr(NStepBuffer, interrupted)

    def interrupting(*arguments):
        if data.updates_done == 5:
            raise KeyboardInterrupt
        return method(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(NStepBuffer, interrupted, interrupting)
        trainer.fit(agent, datamodule=data)
    trainer.save_checkpoint(ckpt_path)


@pytest.mark.parametrize("method", ["update_priorities", "write"])
def test_a_resume_gives_the_values_of_the_unbroken_run(method):
    run("stopped.ckpt", interrupted=method)
    torch.testing.assert_close(run("stopped.ckpt"), run(), rtol=0, atol=0)
