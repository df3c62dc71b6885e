"""Small inputs that could give wrong results silently, each with its right result."""

import sys
from functools import partial

import numpy as np
import pytest
import stand_ins as sims
import torch
from batched_toys import replay
from game_toys import Watcher
from gymnasium import spaces
from odd_envs import BOX, Counter
from pettingzoo import ParallelEnv
from toys import Probe, fit

from rl_data import Draw, Info, NStep, NStepBuffer, RLDataModule, Stream, Streams
from rl_data.conversion import DataError
from rl_data.settings import SettingError

ONE_STEP = NStep(1, 0.5)


def episode(observations, terminated=(), truncated=(), **others):
    steps = np.arange(len(observations) - 1)
    return {
        "observations": np.float32(observations)[:, None],
        "actions": 0 * steps,
        "rewards": np.ones(len(steps)),
        "terminations": np.isin(steps, terminated),
        "truncations": np.isin(steps, truncated),
        **others,
    }


def offline(recorded, estimator=ONE_STEP, **options):
    return RLDataModule.offline([recorded], Draw(2, estimator), updates=1, **options)


def with_cost(default=None, **options):
    return Streams(ONE_STEP, cost=Stream(ONE_STEP, Info("cost", default), **options))


def test_a_datasets_last_nan_is_zero_after_a_termination_and_refused_after_a_truncation():
    with pytest.warns(UserWarning, match="stored as 0"):
        buffer = offline(episode([0, 1, np.nan], terminated=[1])).buffer
    assert buffer.read([~0, ~1], ONE_STEP).next_obs.tolist() == [[1], [0]]
    with pytest.raises(DataError, match="episode 0: next_obs of step 1 is NaN"):
        offline(episode([0, 1, np.nan], truncated=[1]))


def test_a_datasets_actions_are_checked_as_live_ones_are():
    with pytest.raises(DataError, match=r"action of step 0 is 5 at \[1\]; expected one in MultiDiscrete"):
        offline(episode([0, 1], actions=[[0, 5]]), spaces=(BOX, spaces.MultiDiscrete([2, 2])))
    with pytest.raises(DataError, match="action of step 0 is infinite"):
        offline(episode([0, 1], actions=[[np.inf]]), spaces=(BOX, BOX))


def test_a_truncation_inside_an_episode_is_refused_and_a_termination_is_not():
    observations = [0, 1, 2, 50, 51, 52]
    with pytest.raises(DataError, match="step 2 is truncated but is not the last"):
        offline(episode(observations, truncated=[2]))
    batch = offline(episode(observations, terminated=[2])).buffer.read([~2], NStep(3, 0.5))
    assert (batch.returns.item(), batch.discount.item()) == (1, 0)


@pytest.mark.parametrize("log", [True, False])
def test_a_nan_cost_is_refused_before_it_is_stored(log):
    env = partial(Counter, length=5, info=lambda env: {"cost": np.nan if env.t == 3 else 1.0})
    data = RLDataModule(env, NStepBuffer(9), with_cost(log=log), num_envs=1, total_steps=5, collect_steps=5)
    with pytest.raises(DataError, match=r"info\['cost'\] of environment 0 is NaN"):
        fit(Probe(), data)
    assert len(data.buffer) == 2


def test_a_computed_stream_that_gives_nan_is_refused():
    buffer = offline(episode([0, 1, 2])).buffer
    with pytest.raises(DataError, match=r"stream 'bonus' .* is NaN"):
        buffer.read([~0], Streams(ONE_STEP, bonus=Stream(ONE_STEP, lambda steps: steps.obs[..., 0] / 0)))


def test_a_dataset_without_a_streams_key_gets_the_default_or_is_refused():
    with pytest.warns(UserWarning, match="has no 'cost', so it is stored as 2"):
        batch = offline(episode([0, 1]), with_cost(2.0)).buffer.read([~0], ONE_STEP)
    assert batch.extras["cost"].tolist() == [2]
    with pytest.raises(DataError, match="has no 'cost' in its infos"):
        offline(episode([0, 1]), with_cost())


@pytest.mark.parametrize("default", [None, 2.0])
def test_demonstrations_without_a_streams_key_are_refused(default):
    buffer = NStepBuffer(9)
    buffer.add_demonstrations([episode([0, 1])])
    with pytest.raises(SettingError, match="the demonstrations have no 'cost'"):
        fit(Probe(), RLDataModule(Counter, buffer, with_cost(default), num_envs=1, total_steps=2))


@pytest.mark.parametrize("name, bad", [("weight", [-1.0]), ("weight", [np.nan]), ("action_mask", [[0, 0]])])
def test_write_refuses_the_extras_that_add_refuses(name, bad):
    buffer = NStepBuffer(9)
    step, good = ([[0.0]], [0], [0], [[1.0]], [False], [False]), {"weight": [1.0], "action_mask": [[1, 0]]}
    buffer.add(*step, **good)
    with pytest.raises(DataError, match=f"{name} of row 0"):
        buffer.add(*step, **good | {name: bad})
    with pytest.raises(DataError, match=f"{name} of row 0"):
        buffer.write([0], {name: bad})
    assert buffer.write([0], {name: bad}, mask=[False]) == 0
    assert next(buffer.episodes())["extras"][name].tolist() == good[name]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("width", [1, 7, 64, 131])
def test_add_finds_a_nan_in_any_position_and_takes_the_largest_number(dtype, width):
    buffer = NStepBuffer(9)
    obs, flags = np.full((3, width), np.finfo(dtype).max, dtype), np.zeros(3, bool)
    buffer.add(obs, np.zeros(3, int), np.zeros(3), -obs, flags, flags)
    for row, column in np.ndindex(obs.shape):
        next_obs = np.ones_like(obs)
        next_obs[row, column] = np.nan
        with pytest.raises(DataError, match=rf"next_obs of environment {row} is NaN at \[{column}\]"):
            buffer.add(np.ones_like(obs), np.zeros(3, int), np.zeros(3), next_obs, flags, flags)
    assert len(buffer) == 3


class Falls:
    """Episodes of 1 step, which fell, alternate with episodes of 9 steps. Only a reset writes the log."""

    num_envs = 1
    single_observation_space, single_action_space = sims.OBS, sims.ACTION

    def __init__(self, writes):
        self.writes, self.t, self.info = writes, 0, {"log": {"fell": torch.tensor(7.0)}}

    def reset(self, *, seed=None, options=None):
        return {"policy": torch.zeros(1, 3)}, self.info

    def step(self, action):
        self.t += 1
        ended = self.t % 10 in (0, 1)
        if ended:
            self.writes(self.info, float(self.t % 10))
        obs = self.reset()[0]
        return obs, torch.zeros(1), torch.tensor([ended]), torch.tensor([False]), self.info | {"final_obs": obs}


WRITES = {
    "new_dict": lambda info, fell: info.update(log={"fell": fell}),
    "same_dict": lambda info, fell: info["log"].update(fell=fell),
    "same_tensor": lambda info, fell: info["log"]["fell"].fill_(fell),
}


@pytest.mark.parametrize("writes", WRITES.values(), ids=WRITES)
def test_a_log_that_stays_between_resets_counts_once(writes):
    data = replay(partial(Falls, writes), num_envs=1, total_steps=1000, collect_steps=1000)  # A report every 10 steps.
    fit(sims.Player(), data)
    assert data.metrics.latest["env/fell"] == 0.5


class Elapsed(sims.ManiSkillVector):
    """When a row ends, ManiSkill adds `_elapsed_steps`, which marks the ended rows."""

    def step(self, action):
        *results, info = super().step(action)
        for each in (info, info.get("final_info", {})):
            each["elapsed_steps"] = each.get("t")
        return *results, info | ({"_elapsed_steps": info["_final_info"]} if "final_info" in info else {})


def test_maniskills_elapsed_steps_are_in_every_row(monkeypatch):
    for name, module in sims.MANISKILL_MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    data = replay(Elapsed, info_keys=["elapsed_steps"])
    fit(sims.Player(), data)
    batch = data.buffer.read(np.arange(60), ONE_STEP)
    assert torch.equal(batch.extras["elapsed_steps"], batch.obs["policy"][:, 2] + 1)


class Informs(ParallelEnv):
    possible_agents = agents = ("a", "b")
    metadata = {}  # noqa: RUF012

    def __init__(self, info):
        self.info = info

    def observation_space(self, agent):
        return BOX

    def action_space(self, agent):
        return spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        return self.step({})[0], {}

    def step(self, actions):
        return tuple(dict.fromkeys(self.agents, part) for part in (np.float32([0]), 0, False, False, self.info))


def informed(info, **options):
    settings = {"num_envs": 1, "total_steps": 2, "collect_steps": 2, "batch_size": 1, "info_keys": list(info)}
    data = RLDataModule(partial(Informs, info), NStepBuffer(9), ONE_STEP, **settings, **options)
    fit(Watcher(), data)
    return data.buffer.read([0], ONE_STEP).extras


def test_pettingzoo_infos_keep_their_digits():
    extras = informed({"count": 16_777_217, "time": 1_798_600_000.25})
    assert (extras["count"].item(), extras["time"].item()) == (16_777_217, 1_798_600_000.25)
    with pytest.raises(DataError, match="too large to be stored exactly"):
        informed({"id": 2**53 + 1})


@pytest.mark.parametrize("key, teams", [("agent", False), ("rewards", True)])
def test_a_pettingzoo_info_key_that_would_be_replaced_is_refused(key, teams):
    with pytest.raises(SettingError, match=f"info_keys names '{key}'"):
        informed({key: 7}, teams=teams)
