"""A dataset on the simulated accelerator. That changes torch for good, so this file runs itself as a script."""

import subprocess
import sys

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from offline_toys import recorded
from resuming import saving_at
from toys import fit

from rl_data import Draw, NStep, NStepBuffer, Prioritized, RLDataModule
from rl_data.agents import DQN


def run(storage, ckpt_path=None):
    """Gives the weights, the held-out loss, and where the host waited within a round."""
    waits = []

    def watch(trainer, agent, batch, batch_idx):
        assert batch.returns.device == sim.DEVICE
        if trainer.datamodule.updates_done % 8 == 1:
            sim.events.clear()
        if trainer.datamodule.updates_done % 8 == 7:
            waits.extend(site for kind, site in sim.events if kind == "wait")

    draw = Draw(4, NStep(2, 0.5), sampler=Prioritized())
    buffer = NStepBuffer(storage=storage)
    data = RLDataModule.offline(recorded(), draw, updates=800, holdout=0.25, eval_every=8, buffer=buffer)
    L.seed_everything(0, verbose=False)
    agent = DQN(data.observation_space, data.action_space, hidden=[8], normalize_obs=True)
    callbacks = [saving_at(8), LambdaCallback(on_train_batch_start=watch)]
    trainer = fit(agent, data, ckpt_path, callbacks=callbacks, max_steps=16, **sim.trainer_options())
    for held in (buffer, data.held_out.buffer):
        assert (held.demos.store.device == sim.DEVICE) == (storage == "device")
    return agent.state_dict(), float(trainer.callback_metrics["val/loss"]), waits


@pytest.mark.slow
def test_a_dataset_on_a_device_validates_and_resumes_and_no_update_waits():
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    import simulated_device as sim

    for storage in ("ram", "device"):
        weights, loss, waits = run(storage)
        assert not waits, waits
        torch.testing.assert_close(run(storage, "8.ckpt")[:2], (weights, loss), rtol=0, atol=0)
