"""What odd environments leave in the buffer, through a real Trainer."""

import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from odd_envs import Counter, Counters, sync
from toys import Probe, fit

from rl_data import NStep, NStepBuffer, RLDataModule
from rl_data.collect.envs import EnvRecipe


def module(env, steps=8, **options):
    return RLDataModule(env, NStepBuffer(999), NStep(1, 0.5), **{"total_steps": steps, "batch_size": 2, **options})


def trained(env, steps=8, **options):
    data = module(env, steps, **options)
    fit(Probe(), data)
    return data


def episodes(data):
    return [episode["observations"][:, 0].tolist() for episode in data.buffer.episodes()]


def rows(data):
    data.buffer.replace = False
    return data.buffer.sample(len(data.buffer), NStep(1, 0.5))


def test_env_autoreset_is_obeyed():
    assert episodes(trained(EnvRecipe(partial(Counters, "same_step"), autoreset="same_step"))) == [[0, 1, 2]] * 4


@pytest.mark.parametrize("options", [{"num_envs": 4}, {"eval_every": 3, "eval_episodes": 1}], ids=["lanes", "eval"])
def test_one_object_for_several_environments_is_refused(options):
    env = Counter()
    with pytest.raises(ValueError, match="same object"):
        trained(lambda: gym.Wrapper(env), **options)


def test_one_ready_vector_trains_and_is_left_as_it_was():
    first = Counter()
    envs = sync(first, Counter())
    assert episodes(trained(lambda: envs)) == [[0, 1, 2]] * 4
    assert envs.envs[0] is first and not {"step", "reset", "_add_info"} & {*vars(first), *vars(envs)}


def test_a_fraction_beside_an_integer_is_stored():
    data = trained(lambda: sync(Counter(info={"cost": 0}), Counter(info={"cost": 0.5})), 4, info_keys=["cost"])
    assert sorted(rows(data).extras["cost"].tolist()) == [0, 0, 0.5, 0.5]


def test_a_fraction_after_an_integer_is_stored():
    batch = rows(trained(partial(Counter, info=lambda env: {"cost": [0, 0.5][env.t - 1]}), info_keys=["cost"]))
    assert torch.equal(batch.extras["cost"].float(), batch.obs[:, 0] / 2)


def test_an_entry_that_comes_only_at_the_end():
    env = partial(Counter, info=lambda env: {"is_success": True} if env.t == 2 else {})
    batch = rows(trained(env, info_keys=["is_success"]))
    assert batch.extras["is_success"].dtype == torch.bool
    assert torch.equal(batch.extras["is_success"], batch.next_obs[:, 0] == 2)


def test_a_key_that_never_came_does_not_cost_a_finished_run():
    with pytest.warns(UserWarning, match="No step's info has given 'won'"):
        assert episodes(trained(Counter, 12, info_keys=["won"])) == [[0, 1, 2]] * 6


def test_training_logs_the_success_rate_of_a_key_that_it_stores():
    env = partial(Counter, info=lambda env: {"is_success": env.episode == 1} if env.t == 2 else {})
    data = module(env, collect_steps=8, info_keys=["is_success"])
    rates = []
    data.metrics.publish = lambda report: rates.extend(v for k, v in report.items() if k == "train/success_rate")
    fit(Probe(), data)
    assert rates == [0, 1, 0, 0]


def test_entries_that_nobody_asked_for_cannot_break_a_run():
    def make():
        return sync(Counter(info={"a": 1, "b": np.zeros(2)}), Counter(info={"a": "text", "b": np.zeros(3)}))

    assert episodes(trained(make)) == [[0, 1, 2]] * 4


def test_a_reward_in_an_array_of_one():
    assert rows(trained(partial(Counter, reward=np.float32([1.5])))).returns.tolist() == [1.5] * 8


def test_a_nan_observation_is_refused_before_it_is_stored():
    data = module(lambda: sync(Counter(), Counter(obs=np.float32([np.nan]))))
    saver = LambdaCallback(on_train_batch_end=lambda trainer, *_: trainer.save_checkpoint("saved.ckpt"))
    with pytest.raises(ValueError, match="observation of environment 1 is NaN"):
        fit(Probe(), data, callbacks=[saver])
    assert len(data.buffer) == 0 and not Path("saved.ckpt").exists()


class OldGenerator(Counter):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.np_random = np.random.RandomState(seed)
        return super().reset()


def test_a_random_state_in_np_random_trains_and_resumes():
    env = partial(OldGenerator, reward=lambda env: env.np_random.normal())
    fit(Probe(), module(env, 5)).save_checkpoint("five.ckpt")
    resumed = module(env, 8)
    fit(Probe(), resumed, "five.ckpt")
    assert rewards(resumed) == rewards(trained(env, 8))


def rewards(data):
    return [reward for episode in data.buffer.episodes() for reward in episode["rewards"].tolist()]


def test_evaluation_logs_the_success_rate():
    env = partial(Counter, info=lambda env: {"is_success": True} if (env.episode % 4, env.t) == (1, 2) else {})
    trainer = fit(Probe(), module(env, eval_every=8, eval_episodes=4))
    assert trainer.callback_metrics["eval/success_rate"] == 0.25


def test_a_resume_restores_running_statistics():
    def env():
        return gym.wrappers.NormalizeReward(gym.make("CartPole-v1"))

    fit(Probe(), module(env, 200, collect_steps=100)).save_checkpoint("early.ckpt")
    resumed = module(env, 300, collect_steps=100)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This resume is not exact|The environments could not")
        fit(Probe(), resumed, "early.ckpt")
    assert rewards(resumed) == rewards(trained(env, 300, collect_steps=100))


class Firing(Probe):
    def act(self, obs, state, explore):
        return torch.ones(len(obs), dtype=torch.long)


def test_atari_stores_no_lives_at_game_over():
    pytest.importorskip("ale_py")
    env = partial(gym.make_vec, "ALE/Breakout-v5", 1, autoreset_mode="SameStep", reward_clipping=False, img_height=8)
    data = module(env, 150, collect_steps=150, info_keys=["lives"])
    fit(Firing(), data)
    batch = rows(data)
    assert batch.extras["lives"][batch.discount == 0].tolist() == [0]
