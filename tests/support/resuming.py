"""Saving in the middle of a fit, and comparing what a resume gives."""

import torch
from lightning.pytorch.callbacks import LambdaCallback


def saving_at(*updates, hook="on_train_batch_end"):
    """A callback that writes `<N>.ckpt` from `hook` when N updates are done, for each N in `updates`."""

    def save(trainer, *_):
        if trainer.datamodule.updates_done in updates:
            trainer.save_checkpoint(f"{trainer.datamodule.updates_done}.ckpt")

    return LambdaCallback(**{hook: save})


def assert_same_bits(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
