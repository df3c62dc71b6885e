"""Workers have copies of the user's objects and modules. They give the steps of `sync`, or the run is refused."""

import copy
import itertools
import threading
from contextlib import closing, contextmanager
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pool_settings
import pytest
import torch
from pool_settings import Pays, frozen, gambling, noisy, numbered

from rl_data import SettingError
from rl_data.collect.envs import EnvRecipe, VectorEnvAdapter, simulators

pytestmark = pytest.mark.slow


@contextmanager
def opened(source, vector="pool", wrappers=(), **options):
    recipe = EnvRecipe(source, wrappers=wrappers, vector=vector, workers=1 if vector == "pool" else None)
    with closing(VectorEnvAdapter(recipe, 2, **options)) as envs:
        envs.reset([0, 1])
        yield envs


def rewards(envs, steps=1):
    return [reward for _ in range(steps) for reward in envs.step(np.zeros(2, int)).reward.tolist()]


def test_a_factory_with_state_is_refused(monkeypatch):
    monkeypatch.setattr(pool_settings, "TASKS", itertools.count())
    tasks = iter(range(9))
    with pytest.raises(SettingError, match="refers to has changed"), opened(lambda: Pays(next(tasks).__float__)):
        pass
    with pytest.raises(SettingError, match=r"pool_settings\.TASKS differs"), opened(numbered):
        pass


@pytest.mark.parametrize("owner, name", [(pool_settings, "PAY"), (Pays, "factor")])
def test_a_variable_that_the_script_set_is_refused(owner, name, monkeypatch):
    monkeypatch.setattr(owner, name, 5)
    with pytest.raises(SettingError, match=rf"pool_settings\..*{name} differs"), opened(Pays):
        pass


def test_what_is_imported_from_a_library_may_change_but_not_be_replaced(monkeypatch):
    monkeypatch.setenv("ONLY_HERE", "1")
    with opened(gambling) as envs:
        monkeypatch.setenv("ONLY_HERE", "2")
        assert len(set(rewards(envs, 8))) > 2
    monkeypatch.setattr(pool_settings, "SQUASH", np.sin)
    with pytest.raises(SettingError, match="SQUASH differs"), opened(Pays):
        pass


def test_a_variable_that_the_factory_sets_is_taken_until_the_script_changes_it(monkeypatch):
    def make():
        pool_settings.PAY = 5
        return Pays()

    monkeypatch.setattr(pool_settings, "PAY", 1.0)
    with opened(make) as envs:
        assert rewards(envs) == [5, 5]
        pool_settings.PAY = 6
        with pytest.raises(SettingError, match="PAY differs"):
            rewards(envs)


def test_a_generator_that_every_worker_would_repeat_is_refused():
    with opened(noisy) as envs, pytest.raises(SettingError, match="NOISE differs"):
        rewards(envs, 2)


def test_an_object_that_the_learner_changes_is_refused_before_a_checkpoint_an_evaluation_or_twice_the_steps():
    config = SimpleNamespace(level=1)
    with opened(lambda: Pays(lambda: config.level)) as envs:
        rewards(envs, 5)
        config.level += 1
        for use in envs.state_dict, partial(envs.reset, [0, 1]), partial(rewards, envs, 5):
            with pytest.raises(SettingError, match="call_envs"):
                use()


RECIPE = EnvRecipe(Pays)


def in_the_recipes_module():
    return Pays()


def test_a_recipe_that_was_used_and_a_library_that_torch_loaded_are_no_change(monkeypatch):
    RECIPE.probe(1)
    monkeypatch.setattr(torch.ops, "loaded_libraries", {"only_in_this_process.so"})
    with opened(in_the_recipes_module) as envs:
        assert rewards(envs, 2) == [1] * 4


def test_caches_samples_and_imports_are_no_change():
    class Cached(Pays):
        action_space = gym.spaces.Discrete(2)
        table = None

        def __init__(self):
            Cached.table = Cached.table or [3.0]
            super().__init__(lambda: np.polynomial.Polynomial(self.table)(0))

    with opened(Cached) as envs:
        copy.copy(Cached()).action_space.sample()
        assert np.polynomial and rewards(envs, 3) == [3] * 6


@pytest.mark.parametrize("order", [1, -1])
def test_normalizers_are_found_in_any_order(order):
    wrappers = [*[gym.wrappers.NormalizeReward, frozen][::order], partial(gym.wrappers.ClipReward, max_reward=10)]
    with opened(lambda: Pays(lambda: 100), wrappers=wrappers) as envs:
        assert simulators.running_statistics(envs.envs) == {"NormalizeReward"}
        simulators.stop_reward_scaling(envs.envs)
        assert rewards(envs, 2) == [100] * 4


@pytest.mark.parametrize("vector", ["sync", "pool"])
def test_an_episodes_last_info_leaves_out_what_cannot_be_pickled(vector):
    env = partial(Pays, info=lambda: {"lock": threading.Lock(), "parts": {"lock": threading.Lock(), "cost": 2}})
    with opened(env, vector, keeps_last_info=True) as envs:
        rewards(envs)
        assert envs.step(np.zeros(2, int)).last_info[1] == {"parts": {"cost": 2}}
