"""A resumed run ends with the bits of one that was never stopped, for every kind of run in `runs.py`."""

import copy
import errno
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from marks import slow_except
from resuming import assert_same_bits, saving_at
from runs import RUNS, build, named_draws
from toys import Counting, Probe, fit

from rl_data import (
    Draw,
    NStep,
    NStepBuffer,
    RLDataModule,
)
from rl_data.settings import SettingError

QUICK = {"prioritized-ram", "sequences", "rollout", "streams-memmap", "self_play_groups", "offline-device"}
OTHER_GROUPS = {"few": ["agent_0"], "many": ["agent_2", "agent_1"]}
pytestmark = pytest.mark.filterwarnings(
    "error:The environments could not be restored", "error:This resume is not exact"
)


def logged(data):
    return {name: value for name, value in data.metrics.latest.items() if "time/" not in name}


@pytest.mark.parametrize("device", ["cpu"] + ["cuda"] * torch.cuda.is_available())
@pytest.mark.parametrize("run", slow_except(RUNS, QUICK))
def test_a_resumed_run_ends_with_the_same_bits(run, device):
    whole, data = build(run)
    initial = copy.deepcopy(whole.state_dict())
    fit(whole, data, accelerator=device)
    trained = [name for name, weight in whole.named_parameters() if weight.grad is not None and weight.grad.any()]
    assert not any(torch.equal(initial[name], whole.state_dict()[name]) for name in trained)

    # Neither evaluating nor saving leaves a trace. The batch of update 8 is saved in flight, and is served again.
    offline = run.startswith("offline")
    every, score = (4, "val/loss") if offline else (32, "eval/return")
    stops = 1, 6, data.updates_done - 2, data.updates_done
    saved, saved_data = build(run, eval_every=every)
    fit(saved, saved_data, callbacks=[saving_at(*stops), saving_at(7, hook="on_train_batch_start")], accelerator=device)
    assert_same_bits(whole, saved)

    for stop in sorted([*stops, 7], reverse=True):  # Latest first: a resume writes to the memmap file.
        resumed, resumed_data = build(run, seed=1, eval_every=every)
        finished = stop == data.updates_done
        fit(resumed, resumed_data, f"{stop}.ckpt", callbacks=[EarlyStopping(score, patience=99)], accelerator=device)
        assert_same_bits(whole, resumed)
        assert resumed_data.updates_done == data.updates_done
        assert finished or logged(resumed_data) == logged(saved_data)


@pytest.mark.parametrize("stop, hook", [(7, "on_train_batch_start"), (12, "on_train_batch_end")])
def test_a_memmap_that_has_wrapped_around_resumes_where_its_run_stopped(stop, hook):
    def interrupt(trainer, *_):
        if trainer.datamodule.updates_done == stop:
            raise InterruptedError

    whole, data = build(named_draws("memmap"))
    fit(whole, data)
    with pytest.raises(InterruptedError):
        fit(*build(named_draws("memmap")), callbacks=[saving_at(stop, hook=hook), LambdaCallback(**{hook: interrupt})])
    resumed, data = build(named_draws("memmap"), seed=1)
    fit(resumed, data, f"{stop}.ckpt")
    assert_same_bits(whole, resumed)


def test_a_checkpoint_after_the_fit_extends_the_run_under_a_renamed_class():
    whole, data = build("rollout")
    fit(whole, data)
    fit(*build("rollout", total_steps=48)).save_checkpoint("half.ckpt")
    resumed, data = build("rollout", kind=type("Renamed", (RLDataModule,), {}))
    fit(resumed, data, "half.ckpt")
    assert_same_bits(whole, resumed)


def counting(env, **options):
    return RLDataModule(env, NStepBuffer(999), NStep(1, 1), **options)


def test_without_the_buffer_no_updates_pile_up():
    options = {"collect_steps": 4, "warmup_steps": 400, "save_buffer": False}
    fit(Probe(), counting(Counting, total_steps=420, **options)).save_checkpoint("light.ckpt")
    agent, data = Probe(), counting(Counting, total_steps=824, **options)
    with pytest.warns(UserWarning, match="The checkpoint holds no buffer"):
        fit(agent, data, "light.ckpt")
    assert (len(agent.batches), len(data.buffer)) == (1, 404)


class Unrepeatable(Counting):
    def reset(self, **options):
        self.obs[0] = np.random.default_rng().random()
        return super().reset(**options)


@pytest.mark.parametrize("kind, steps, warned", [(Counting, [[0, 1, 2, 3]], 0), (Unrepeatable, [[0, 1, 2], [0, 1]], 1)])
def test_an_open_episode_goes_on_or_is_truncated(kind, steps, warned):
    fit(Probe(), counting(partial(kind, 9), total_steps=2)).save_checkpoint("two.ckpt")
    data = counting(partial(kind, 9), total_steps=3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(Probe(), data, "two.ckpt")
    assert [episode["observations"][:, 2].tolist() for episode in data.buffer.episodes()] == steps
    assert sum("could not be restored" in str(warning.message) for warning in caught) == warned


def test_state_that_outlives_episodes_is_restored_by_the_whole_history():
    fit(Probe(), counting(Counting, total_steps=6)).save_checkpoint("six.ckpt")
    data = counting(Counting, total_steps=7)
    fit(Probe(), data, "six.ckpt")
    assert list(data.buffer.episodes())[-1]["observations"][:, 1:].tolist() == [[2, 0], [2, 1], [2, 2]]


def test_background_collection_loses_no_step_over_a_resume():
    options = {"collect_steps": 4, "total_steps": 20, "background": True}
    fit(Probe(), counting(partial(Counting, 99), **options), callbacks=[saving_at(2)])
    data = counting(partial(Counting, 99), **options)
    fit(Probe(), data, "2.ckpt")
    assert [episode["observations"][:, 2].tolist() for episode in data.buffer.episodes()] == [list(range(21))]


def test_a_checkpoint_holds_only_the_filled_part():
    data = RLDataModule(Counting, NStepBuffer(5_000_000), NStep(1, 1), total_steps=9)
    fit(Probe(), data).save_checkpoint("small.ckpt")
    assert Path("small.ckpt").stat().st_size < 50_000


@pytest.mark.parametrize(
    "saved, resumed, change, message",
    [
        ("uniform", "uniform", {"num_envs": 3}, "num_envs is 3, but the checkpoint has 2.*weights alone"),
        ("uniform", "sequences", {}, "buffer is.*weights alone"),
        ("named_draws-ram", "named_draws-ram", {"draws": {"other": Draw(1)}}, "cannot resume"),
        ("self_play_groups", "self_play_groups", {"self_play": None}, "cannot resume: self_play"),
        ("self_play_groups", "self_play_groups", {"groups": OTHER_GROUPS}, "cannot resume: groups"),
    ],
)
def test_other_settings_are_refused_by_name(saved, resumed, change, message):
    fit(*build(saved, total_steps=48), callbacks=[saving_at(1)])
    with pytest.raises(SettingError, match=message):
        fit(*build(resumed, **change), "1.ckpt")


def test_a_full_disk_leaves_the_previous_checkpoint(monkeypatch):
    trainer = fit(Probe(), counting(Counting, total_steps=2))
    trainer.save_checkpoint("last.ckpt")
    before, real_save = Path("last.ckpt").read_bytes(), torch.save

    class Full:
        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def write(self, data):
            if self.file.tell() > 500:
                raise OSError(errno.ENOSPC, "No space left on device")
            return self.file.write(data)

    monkeypatch.setattr(torch, "save", lambda value, file: real_save(value, Full(file)))
    with pytest.raises(OSError, match="No space left"):
        trainer.save_checkpoint("last.ckpt")
    assert Path("last.ckpt").read_bytes() == before and len(list(Path().iterdir())) == 1
