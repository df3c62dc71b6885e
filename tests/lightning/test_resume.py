import errno
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from resuming import assert_same_bits, saving_at
from toys import Counting, Probe, fit

from rl_data import (
    GAE,
    EpisodeBuffer,
    Hindsight,
    MonteCarlo,
    NStep,
    NStepBuffer,
    Prioritized,
    RLDataModule,
    RolloutBuffer,
    SequenceBuffer,
    returns,
)
from rl_data.agents import DQN, PPO, R2D2, REINFORCE, SAC
from rl_data.collect.envs import EnvRecipe
from rl_data.collect.tasks import BitFlip

REPLAY, PASSES = {"updates": 3, "warmup_steps": 20}, {"passes": 2}
CASES = {
    "uniform": lambda: ("CartPole-v1", NStepBuffer(60), NStep(3, 0.9), REPLAY, DQN),
    "prioritized": lambda: ("CartPole-v1", NStepBuffer(60, Prioritized()), NStep(3, 0.9), REPLAY, DQN),
    "device": lambda: ("CartPole-v1", NStepBuffer(60, Prioritized(), storage="device"), NStep(3, 0.9), REPLAY, DQN),
    "same_step": lambda: (EnvRecipe("Pendulum-v1", autoreset="same_step"), NStepBuffer(60), NStep(1, 0.9), REPLAY, SAC),
    "native": lambda: (partial(gym.make_vec, "CartPole-v1", 2), NStepBuffer(60), NStep(3, 0.9), REPLAY, DQN),
    "goals": lambda: (partial(BitFlip, 4), NStepBuffer(60, hindsight=Hindsight()), NStep(2, 0.9), REPLAY, DQN),
    "sequence": lambda: ("CartPole-v1", SequenceBuffer(60, 4, 2, 1, Prioritized()), NStep(2, 0.9), REPLAY, R2D2),
    "rollout": lambda: (
        "CartPole-v1",
        RolloutBuffer(recompute=True),
        GAE(0.9, 0.9, [returns.ScaleByReturn(0.9)]),
        PASSES,
        PPO,
    ),
    "recurrent": lambda: ("CartPole-v1", RolloutBuffer(3), GAE(0.9, 0.9), PASSES, partial(PPO, memory=4)),
    "episode": lambda: (
        "CartPole-v1",
        EpisodeBuffer(),
        MonteCarlo(0.9, [returns.Normalize(running=True)]),
        PASSES,
        REINFORCE,
    ),
}


def build(case, seed=0, kind=RLDataModule, **options):
    env, buffer, estimator, schedule, make_agent = CASES[case]()
    settings = {"total_steps": 160, "num_envs": 2, "collect_steps": 8, "batch_size": 6, "eval_episodes": 1}
    data = kind(env, buffer, estimator, **settings | schedule | options)
    L.seed_everything(seed, verbose=False)
    return make_agent(data.observation_space, data.action_space, hidden=[8], normalize_obs=True), data


@pytest.mark.filterwarnings("error:The environments could not be restored")
@pytest.mark.parametrize("device", ["cpu"] + ["cuda"] * torch.cuda.is_available())
@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_ends_with_the_same_bits(case, device):
    whole, data = build(case)
    fit(whole, data, accelerator=device)
    stops = 1, 6, 13, data.updates_done
    saved, saved_data = build(case, eval_every=32)
    fit(saved, saved_data, callbacks=[saving_at(*stops)], accelerator=device)
    assert_same_bits(whole, saved)
    for stop in stops:
        resumed, resumed_data = build(case, seed=1, eval_every=32)
        watcher = EarlyStopping("eval/return", patience=99)
        fit(resumed, resumed_data, f"{stop}.ckpt", callbacks=[watcher], accelerator=device)
        assert_same_bits(whole, resumed)
        assert resumed_data.updates_done == data.updates_done


@pytest.mark.parametrize("case", ["prioritized", "recurrent"])
def test_a_batch_in_flight_is_served_again(case):
    whole, data = build(case)
    fit(whole, data, callbacks=[saving_at(7, hook="on_train_batch_start")])
    resumed, data = build(case, seed=1)
    fit(resumed, data, "7.ckpt")
    assert_same_bits(whole, resumed)


def test_a_checkpoint_after_the_fit_extends_the_run_under_a_renamed_class():
    whole, data = build("rollout")
    fit(whole, data)
    fit(*build("rollout", total_steps=80)).save_checkpoint("half.ckpt")
    resumed, data = build("rollout", kind=type("Renamed", (RLDataModule,), {}))
    fit(resumed, data, "half.ckpt")
    assert_same_bits(whole, resumed)


def counting(env, **options):
    return RLDataModule(env, NStepBuffer(999), NStep(1, 1), **options)


def test_without_the_buffer_no_updates_pile_up():
    options = {"collect_steps": 4, "warmup_steps": 400, "save_buffer": False}
    fit(Probe(), counting(Counting, total_steps=420, **options)).save_checkpoint("light.ckpt")
    agent, data = Probe(), counting(Counting, total_steps=824, **options)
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
    "change, message",
    [({"num_envs": 3}, "num_envs is 3, but the checkpoint has 2"), ({"case": "sequence"}, "buffer is")],
)
def test_other_settings_are_refused_by_name(change, message):
    fit(*build("uniform", total_steps=32)).save_checkpoint("run.ckpt")
    with pytest.raises(ValueError, match=f"{message}.*weights alone"):
        fit(*build(**{"case": "uniform"} | change), "run.ckpt")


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
