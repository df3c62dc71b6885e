"""A checkpoint is whole, has one writer, and opens again. In Python, without the command line."""

import warnings
from functools import partial
from pathlib import Path

import fsspec
import lightning as L
import numpy as np
import pytest
import torch
from commands import damage
from omegaconf import OmegaConf
from run_toys import Keeps, Opaque, SavesHyperparameters, everyday_values
from toys import Probe, fit

from rl_data import NStep, NStepBuffer, RLDataModule


def parts(total_steps=8, **options):
    data = RLDataModule("CartPole-v1", NStepBuffer(1000), NStep(1, 0.9), total_steps=total_steps, batch_size=4)
    return SavesHyperparameters(data.observation_space, data.action_space, **options), data


def test_damage_is_refused_before_any_row_is_read():
    fit(Probe(), parts()[1], callbacks=[Keeps(torch.ones(50_000))]).save_checkpoint("run.ckpt")
    fit(Probe(), parts(12)[1], "run.ckpt", callbacks=[Keeps()])
    damage("run.ckpt")
    data = parts(12)[1]
    with pytest.raises(ValueError, match=r"run\.ckpt is damaged"):
        fit(Probe(), data, "run.ckpt", callbacks=[Keeps()])
    assert len(data.buffer) == 0


@pytest.mark.parametrize("protocol", ["memory", "file"])
def test_a_url_gets_the_same_checks(protocol, tmp_path):
    url = f"{protocol}://{tmp_path}/deep/run.ckpt"
    fit(Probe(), parts()[1], callbacks=[Keeps(torch.ones(50_000))]).save_checkpoint(url)
    kept, data = Keeps(), parts(12)[1]
    trainer = fit(Probe(), data, url, callbacks=[kept])
    assert kept.loaded.sum() == 50_000 and len(data.buffer) == 12
    system, name = fsspec.url_to_fs(url)
    system.get_file(name, "copy")
    damage("copy")
    system.put_file("copy", name)
    with pytest.raises(ValueError, match=r"deep/run\.ckpt is damaged"):
        fit(Probe(), parts(12)[1], url, callbacks=[Keeps()])
    kept.state = Opaque()
    with pytest.warns(UserWarning, match="so a resume needs trust"):
        trainer.save_checkpoint(url)


def test_plain_save_hyperparameters_opens_without_the_spaces():
    agent, data = parts(optimizer=None, extra={"scale": np.float32(2), "folder": Path("a")})
    agent.configure_optimizers = lambda: torch.optim.SGD(agent.parameters(), 0.01)
    data.action_space.sample()  # It now holds a generator.
    fit(agent, data).save_checkpoint("run.ckpt")
    loaded = SavesHyperparameters.load_from_checkpoint("run.ckpt")
    assert loaded.hparams.observation_space == data.observation_space and loaded.hparams.extra == agent.hparams.extra
    torch.testing.assert_close(loaded.state_dict(), agent.state_dict())


def cached_config():
    OmegaConf.register_new_resolver("cached", lambda: 3, use_cache=True, replace=True)
    config = OmegaConf.create({"inner": {"value": "${cached:}"}})
    assert config.inner.value == 3
    return config.inner


@pytest.mark.parametrize(
    "extra", [Opaque, cached_config, lambda: partial(torch.optim.SGD, momentum=0.9), lambda: torch.nn.ReLU]
)
def test_no_hyperparameter_stands_in_the_way_of_a_resume(extra):
    fit(*parts(extra=extra())).save_checkpoint("run.ckpt")
    agent, data = parts(12)
    fit(agent, data, "run.ckpt")
    assert data.env_steps == 12 and not Path("unpickled").exists()


def test_a_callback_gets_back_what_it_saved():
    fit(*parts(), callbacks=[Keeps(everyday_values())]).save_checkpoint("run.ckpt")
    callback = Keeps()
    fit(*parts(12), "run.ckpt", callbacks=[callback])
    for name, value in everyday_values().items():
        assert type(callback.loaded[name]) is type(value) and repr(callback.loaded[name]) == repr(value)
    assert callback.loaded["config"].first == 1


def test_what_could_run_code_is_named_when_saved_and_opens_only_on_request():
    trainer = fit(*parts(), callbacks=[Keeps(Opaque())])
    with pytest.warns(UserWarning, match=r"run_toys\._mark in callbacks\.Keeps\.state"):
        trainer.save_checkpoint("run.ckpt")
    with pytest.raises(ValueError, match="could run code"):
        fit(*parts(12), "run.ckpt", callbacks=[Keeps()])
    assert not Path("unpickled").exists()
    agent, data = parts(12)
    trainer = L.Trainer(max_epochs=-1, accelerator="cpu", logger=False, enable_checkpointing=False)
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(agent, datamodule=data, ckpt_path="run.ckpt", weights_only=False)
    assert data.env_steps == 12 and Path("unpickled").exists()


def test_a_checkpoint_has_one_live_writer():
    other = fit(*parts())

    class Competes(L.Callback):
        def on_train_end(self, trainer, agent):
            trainer.save_checkpoint("run.ckpt")
            before = Path("run.ckpt").read_bytes()
            with pytest.raises(RuntimeError, match=r"run\.ckpt is in use"):
                other.save_checkpoint("run.ckpt")
            assert Path("run.ckpt").read_bytes() == before

    fit(*parts(12), callbacks=[Competes()])
    other.save_checkpoint("run.ckpt")
    assert [path.name for path in Path().iterdir()] == ["run.ckpt"]
