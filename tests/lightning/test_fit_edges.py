"""Fits that are reloaded, interrupted, tuned or validated on the way give the rows and metrics of a plain one."""

import copy
import warnings
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from agent_toys import build, weights
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from resuming import saving_at
from toys import Counting, Probe, WithValidation, fit, make_trainer

from rl_data import NStep, NStepBuffer, ObservationNormalizer, RLDataModule
from rl_data.agents import DQN
from rl_data.settings import RunError

ONE_EPISODE = partial(Counting, 99)


def replay(env=ONE_EPISODE, kind=RLDataModule, **options):
    sizes = {"total_steps": 12, "batch_size": 4, "eval_episodes": 1, "num_envs": 1}
    return kind(env, NStepBuffer(1000), NStep(1, 0.5), **sizes | options)


def times(data):
    return [episode["observations"][:, 2].tolist() for episode in data.buffer.episodes()]


def test_every_callback_sees_the_runs_length_when_the_fit_starts():
    seen = []
    look = LambdaCallback(on_fit_start=lambda trainer, _: seen.append(trainer.estimated_stepping_batches))
    during = LambdaCallback(on_train_start=lambda trainer, _: seen.append(trainer.max_steps))
    fit(Probe(), replay(), callbacks=[look, during])
    assert seen == [12, -1]


def test_reloading_the_loader_keeps_the_environments():
    data = replay(eval_every=4)
    before = Counting._open_count
    fit(Probe(), data, reload_dataloaders_every_n_epochs=1)
    assert (times(data), Counting._open_count) == ([list(range(13))], before)


def test_a_state_can_be_loaded_during_the_fit():
    states = []

    def go_back_once(trainer, *_):
        data = trainer.datamodule
        if trainer.global_step == 3:
            states.append(copy.deepcopy(data.state_dict()))
        if trainer.global_step == 6:
            data.load_state_dict(states[0])

    data = replay(eval_every=10**6)
    assert fit(Probe(), data, callbacks=[LambdaCallback(on_train_batch_end=go_back_once)]).global_step == 15
    assert times(data) == [list(range(13))]


def test_a_subclass_may_set_arguments_before_it_passes_them_on():
    class Early(RLDataModule):
        def __init__(self):
            self.batch_size, self.seed = 5, 3
            super().__init__(Counting, NStepBuffer(99), NStep(1, 0.5), total_steps=2, batch_size=self.batch_size)

    agent = Probe()
    fit(agent, Early())
    assert [len(batch.returns) for batch in agent.batches] == [5, 5]


def test_a_datamodule_with_steps_from_the_background_can_be_copied():
    data = replay(background=True, collect_steps=2)
    fit(Probe(), data, max_steps=2, callbacks=[saving_at(*range(99))])
    data.trainer = None
    twin = copy.deepcopy(data)
    fit(Probe(), twin)
    assert times(twin) == [list(range(13))]


def test_a_logger_that_fails_loses_no_step():
    class Failing(CSVLogger):
        def log_metrics(self, metrics, step=None):
            if step == 6:
                raise OSError("the disk is full")

    data = replay(collect_steps=4, total_steps=10)
    with pytest.raises(OSError, match="disk is full"):
        fit(Probe(), data, logger=Failing("logs"), log_every_n_steps=1)
    fit(Probe(), data)
    assert times(data) == [list(range(11))]


def test_an_interrupted_update_is_made_by_the_next_fit():
    def fail(trainer, *_):
        if trainer.global_step == 3:
            raise ZeroDivisionError

    agent, data = Probe(), replay()
    with pytest.raises(ZeroDivisionError):
        fit(agent, data, callbacks=[LambdaCallback(on_train_batch_start=fail)])
    fit(agent, data)
    assert agent.weight == data.updates_done == 12


def test_nothing_is_saved_after_a_loss_that_is_not_finite():
    trainer = make_trainer()
    with pytest.raises(RunError, match="NaN"):
        trainer.fit(Probe(nan_at=3), datamodule=replay())
    with pytest.raises(RunError, match="NaN"):
        trainer.save_checkpoint("last.ckpt")
    assert not Path("last.ckpt").exists()


def test_the_logged_loss_is_not_divided_by_the_accumulation():
    class Constant(Probe):
        def training_step(self, batch, batch_idx):
            return 0 * self.weight + 6

    assert fit(Constant(), replay(), accumulate_grad_batches=3).callback_metrics["train/loss"] == 6


def test_a_resume_says_when_accumulated_gradients_are_lost():
    fit(Probe(), replay(total_steps=6), accumulate_grad_batches=2, callbacks=[saving_at(*range(99))])
    with pytest.warns(UserWarning, match="accumulate_grad_batches"):
        fit(Probe(), replay(total_steps=6), "3.ckpt", accumulate_grad_batches=2)
    agent = Probe()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*accumulate_grad_batches")
        fit(agent, replay(total_steps=6), "4.ckpt", accumulate_grad_batches=2)
    assert agent.weight == 3


def test_an_agents_scalar_is_not_mixed_into_the_episodes_return():
    class Clashing(Probe):
        def training_step(self, batch, batch_idx):
            return {"loss": super().training_step(batch, batch_idx), "return": 100.0}

    with pytest.warns(UserWarning, match="train/agent_return"):
        metrics = fit(Clashing(), replay(Counting, total_steps=2)).callback_metrics
    assert (metrics["train/return"], metrics["train/agent_return"]) == (3, 100)


class Noisy(Probe):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * torch.rand(())

    def validation_step(self, batch, batch_idx):
        torch.rand(())

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


@pytest.mark.parametrize("when", [{"every_n_train_steps": 2}, {"every_n_epochs": 1, "save_on_train_epoch_end": False}])
def test_a_resume_around_a_users_validation_is_exact(when):
    def run(path=None, **options):
        L.seed_everything(0, verbose=False)
        agent = Noisy()
        trainer = fit(agent, replay(Counting, WithValidation, total_steps=8, eval_every=4), path, **options)
        return float(agent.weight.detach()), trainer.global_step

    whole = run(callbacks=[ModelCheckpoint("saves", "{step}", save_top_k=-1, **when)], enable_checkpointing=True)
    paths = sorted(Path("saves").iterdir())[:-1]
    with pytest.warns(UserWarning, match="callbacks used to create the checkpoint"):
        assert paths and [run(path) for path in paths] == [whole] * len(paths)


def test_demonstrations_count_once_in_the_statistics_over_a_resume():
    def run(path=None):
        agent, data = Probe(), replay(total_steps=0, offline_updates=2)
        agent.normalizer = ObservationNormalizer(Counting.observation_space)
        episode = {"observations": np.ones((4, 3), np.float32), "actions": np.zeros(3, np.int64), "rewards": np.ones(3)}
        data.buffer.add_demonstrations(
            [episode | {"terminations": np.arange(3) == 2, "truncations": np.zeros(3, bool)}]
        )
        if path is None:
            data.rounds.listeners.append(lambda: data.updates_done or data.trainer.save_checkpoint("first.ckpt"))
        fit(agent, data, path)
        return int(agent.normalizer.moments[0].count)

    assert [run(), run("first.ckpt")] == [4, 4]


def test_a_rate_from_the_tuner_stays_constant_and_its_trial_leaves_no_steps():
    agent, data = build(DQN)
    trainer = make_trainer()
    Tuner(trainer).lr_find(agent, datamodule=data, num_training=14, early_stop_threshold=None)
    assert agent.lr != 1e-3
    assert (data.env_steps, len(data.buffer), trainer.max_steps) == (0, 0, -1)
    trainer.fit(agent, datamodule=data)
    assert (data.updates_done, len(data.buffer), trainer.optimizers[0].param_groups[0]["lr"]) == (16, 64, agent.lr)


def test_a_rate_that_is_set_on_the_agent_during_the_fit_applies():
    def lower(trainer, agent, *_):
        agent.lr = agent.final_lr = 0.5

    trainer = fit(*build(DQN, steps=16), callbacks=[LambdaCallback(on_train_batch_end=lower)])
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.5


def test_a_step_by_hand_is_counted_and_clipped():
    class ByHand(DQN):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch)["loss"])
            self.optimizers().step()

    by_hand, plain = (fit(*build(kind, steps=16, max_grad_norm=1e-6)) for kind in (ByHand, DQN))
    assert by_hand.global_step == 4
    torch.testing.assert_close(weights(by_hand.lightning_module), weights(plain.lightning_module))
