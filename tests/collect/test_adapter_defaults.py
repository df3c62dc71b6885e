"""With default settings, each kind of environment is stored as its library means it, or is refused."""

import warnings
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import stand_ins as sims
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from odd_envs import Counter, Counters, forked, sync
from toys import Probe, fit

from rl_data import GAE, ActionMask, NStep, NStepBuffer, PreviousActionReward, RLDataModule, RolloutBuffer, check_env
from rl_data.agents import PPO
from rl_data.collect import presets
from rl_data.collect.envs import EnvRecipe, VectorEnvAdapter
from rl_data.settings import SettingError


def module(env, steps, **options):
    return RLDataModule(env, NStepBuffer(9_999), NStep(1, 1), **{"total_steps": steps, "batch_size": 2, **options})


def stored(env, steps, agent=None, **options):
    data = module(env, steps, **options)
    fit(agent or Probe(), data)
    return list(data.buffer.episodes())


def counts(episodes):
    return [episode["observations"][:, 0].tolist() for episode in episodes]


class PaysAtTheEnd(Counters):
    def __init__(self):
        super().__init__("same_step", final_key=None, lengths=(4, 4))

    def step(self, action):
        obs, _, terminated, truncated, info = super().step(action)
        return obs, 1.0 * terminated, terminated, truncated, info


def test_an_undeclared_autoreset_mode_is_refused_before_any_step():
    data = module(PaysAtTheEnd, 40)
    with pytest.raises(SettingError, match=r"PaysAtTheEnd declares no autoreset mode.*env\.autoreset"):
        fit(Probe(), data)
    assert data.env_steps == 0


@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
def test_the_check_names_an_undeclared_mode_and_that_setting_trains(mode):
    env = partial(Counters, mode)
    assert f"behaves as {mode}. Set env.autoreset={mode}" in str(check_env(env, steps=10))
    assert counts(stored(EnvRecipe(env, autoreset=mode), 10))[0] == [0, 1, 2]


@pytest.mark.parametrize("setting", ["next_step", "disabled"])
def test_a_setting_that_contradicts_the_last_observations_is_refused(setting):
    env = partial(Counters, "same_step", AutoresetMode.SAME_STEP)
    with pytest.raises(SettingError, match=r"Set env\.autoreset=same_step"):
        stored(EnvRecipe(env, autoreset=setting), 10)


@pytest.mark.parametrize(
    "env, setting",
    [
        (lambda: sync(Counter()), "disabled"),
        (lambda: sync(Counter(), mode="SameStep"), "next_step"),
        (sims.IsaacLab, "next_step"),
        (sims.MjLab, "next_step"),
    ],
)
def test_a_setting_that_contradicts_a_known_class_is_refused(env, setting):
    with pytest.raises(SettingError, match=f"env.autoreset={setting} cannot be applied"):
        stored(EnvRecipe(env, autoreset=setting), 10)


class Lanes:
    """A simulator of counters that never resets by itself."""

    single_observation_space = spaces.Box(0, 99, (1,))
    single_action_space = spaces.Discrete(2)

    def __init__(self, lengths, obeys_mask=True):
        self.num_envs = len(lengths)
        self.lengths = torch.tensor(lengths)
        self.obeys_mask = obeys_mask
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        self.t = torch.zeros(self.num_envs)

    def reset(self, *, seed=None, options=None):
        self.t[options["reset_mask"] if options and self.obeys_mask else slice(None)] = 0
        if options:
            options["reset_mask"][:] = False
        return self.t[:, None], {}

    def step(self, action):
        self.t += 1
        ended = self.t >= self.lengths
        return self.t[:, None], torch.ones(self.num_envs), ended, torch.zeros_like(ended), {}


MASKED = {"simulator": Lanes, "vector": partial(Counters, "disabled", AutoresetMode.DISABLED)}


@pytest.mark.parametrize("kind", MASKED.values(), ids=MASKED)
def test_a_reset_that_ignores_its_mask_is_refused(kind):
    assert {len(episode) - 1 for episode in counts(stored(partial(kind, lengths=(3, 7)), 42))} == {3, 7}
    with pytest.raises(SettingError, match="outside the mask"):
        stored(partial(kind, lengths=(3, 7), obeys_mask=False), 42)


class DeclaresSameStep(sims.NextStep):
    autoreset_mode = AutoresetMode.SAME_STEP


def test_a_simulator_follows_a_typed_next_step_mode():
    episodes = stored(EnvRecipe(DeclaresSameStep, autoreset="next_step"), 30, sims.Player())
    for episode in episodes:
        times = episode["observations"]["policy"][:, 2].tolist()
        assert times == list(range(len(times)))
    assert len(episodes) > 6


@pytest.mark.parametrize(
    "env",
    [
        lambda: gym.wrappers.NormalizeObservation(Counter(spaces.Box(0, 99, (1,)), length=99)),
        lambda: gym.wrappers.vector.NormalizeObservation(sync(Counter())),
        lambda: forked(gym.wrappers.NormalizeObservation(Counter())),
    ],
    ids=["single", "vector", "workers"],
)
def test_normalize_observation_is_refused_in_favour_of_normalize_obs(env):
    with pytest.raises(SettingError, match=r"NormalizeObservation .*agent\.normalize_obs=true"):
        stored(env, 8)


def test_normalize_observation_with_frozen_statistics_is_taken():
    def make():
        env = gym.wrappers.NormalizeObservation(Counter())
        env.obs_rms.mean += 1
        env.update_running_mean = False
        return env

    assert counts(stored(make, 2)) == [[-1, 0, 1]]


@pytest.mark.parametrize(
    "env",
    [
        lambda: gym.wrappers.NormalizeReward(Counter(reward=5.0)),
        lambda: gym.wrappers.vector.NormalizeReward(sync(Counter(reward=5.0))),
        lambda: gym.wrappers.ClipReward(gym.wrappers.NormalizeReward(Counter(reward=5.0)), -1, 1),
        lambda: gym.wrappers.vector.ClipReward(sync(gym.wrappers.NormalizeReward(Counter(reward=5.0))), -1, 1),
        lambda: gym.wrappers.NormalizeReward(gym.wrappers.ClipReward(Counter(reward=7.0), -5, 5)),
    ],
    ids=["single", "vector", "clipped", "clipped-by-the-vector", "clipped-beneath"],
)
def test_evaluation_reports_the_return_before_normalize_reward(env):
    data = module(env, 4, eval_every=4, eval_episodes=3)
    fit(Probe(), data)
    assert data.metrics.latest["eval/return"] == pytest.approx(10)


def test_a_normalizer_that_evaluation_cannot_reach_is_refused():
    with pytest.raises(SettingError, match=r"NormalizeReward is inside the workers.*env\.vector=async"):
        stored(lambda: forked(gym.wrappers.NormalizeReward(Counter())), 8)


def with_noise(envs):
    noise = np.random.default_rng(0)
    return gym.wrappers.vector.TransformObservation(envs, lambda obs: obs + noise.random(obs.shape, np.float32) / 9)


def test_a_masked_reset_is_checked_beneath_a_wrapper_that_adds_noise():
    class DropsTheMask(gym.vector.VectorWrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=seed)

    def make():
        return sync(Counter(), Counter(length=3), mode="Disabled")

    assert {tuple(map(int, each)) for each in counts(stored(lambda: with_noise(make()), 12))} == {
        (0, 1, 2),
        (0, 1, 2, 3),
    }
    assert "outside the mask" not in str(check_env(lambda: with_noise(make()), steps=10))
    with pytest.raises(SettingError, match="outside the mask"):
        stored(lambda: with_noise(DropsTheMask(make())), 12)


def test_an_error_in_building_evaluations_environments_ends_the_run_before_any_step(monkeypatch):
    monkeypatch.setattr(sims.Script, "_open", 0)
    data = module(sims.OneInstanceUnbatched, 8, eval_every=4)
    with pytest.raises(RuntimeError, match=r"(?s)already exists.*eval\.every=0"):
        fit(Probe(), data)
    assert data.env_steps == 0


class IsaacCounter(gym.Env):
    """Isaac Lab's direct task with its default config. It counts from 0 to 4, and then times out."""

    single_observation_space = spaces.Box(0, 99, (1,))
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs=2, length=4):
        self.num_envs = num_envs
        self.length = length
        self.cfg = SimpleNamespace(is_finite_horizon=False, compute_final_obs=False)
        self.extras = {}

    def reset(self, *, seed=None, options=None):
        self.t = torch.zeros(self.num_envs, 1)
        return self.t, self.extras

    def step(self, action):
        assert action.shape == (self.num_envs, 1)
        self.t += 1
        truncated = self.t[:, 0] == self.length
        if self.cfg.compute_final_obs and truncated.any():
            self.extras["final_obs"] = self.t.clone()
        self.t[truncated] = 0
        return self.t, torch.ones(self.num_envs), torch.zeros_like(truncated), truncated, self.extras


def test_isaac_lab_gives_its_last_observation_and_gets_discrete_actions_as_a_column():
    assert counts(stored(IsaacCounter, 8)) == [[0, 1, 2, 3, 4]] * 2


class Watching(Probe):
    latest = 0

    def act(self, obs, state, explore):
        if explore:
            self.latest = max(self.latest, obs.max().item())
        return torch.zeros(len(obs), dtype=torch.long)


def test_evaluation_that_would_cut_episodes_happens_only_at_the_end():
    options = {"num_envs": 512, "collect_steps": 24, "eval_every": 10_000, "eval_episodes": 2}
    data = module(partial(IsaacCounter, length=60), 512 * 72, **options)
    with pytest.warns(UserWarning, match="only at the end"):
        fit(agent := Watching(), data)
    assert (agent.latest, data.metrics.evaluations, data.metrics.latest["eval/return"]) == (59, 1, 60)


def test_an_eval_env_keeps_periodic_evaluation():
    data = module(IsaacCounter, 24, collect_steps=3, eval_every=6, eval_episodes=2, eval_env=IsaacCounter)
    fit(Probe(), data)
    assert data.metrics.evaluations == 4 and counts(data.buffer.episodes()) == [[0, 1, 2, 3, 4]] * 6


class PaysByRow(Lanes):
    def __init__(self, pay):
        super().__init__([1] * len(pay))
        self.pay = pay

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.pay, *rest


def evaluated(pay, episodes):
    data = module(partial(PaysByRow, pay.float()), 1, eval_episodes=episodes)
    try:
        return data.evaluate(Probe())
    finally:
        data.teardown("fit")


def test_evaluation_spreads_its_episodes_over_a_simulators_rows():
    assert evaluated(torch.arange(1_000) // 100, 20) == 4.5
    assert evaluated(torch.arange(1_000) // 100, 1_020) == 4.5
    assert evaluated(torch.arange(1_000) % 2, 100) == pytest.approx(0.5, abs=0.2)  # Four standard errors.


class OneLane(Lanes, gym.Env):
    observation_space = spaces.Box(0, 99, (1, 1))
    action_space = spaces.MultiDiscrete([2])


def test_a_time_limit_around_a_simulator_of_one_environment():
    with pytest.raises(SettingError, match="TimeLimit follows the episodes of one environment"):
        stored(EnvRecipe(lambda: gym.wrappers.TimeLimit(OneLane([99]), 3), autoreset="same_step"), 9)


class OneEach(VectorEnv):
    """As SuperSuit's: the spaces are those of one environment, under the batched names."""

    num_envs = 2
    observation_space = spaces.Box(0, 1, (3,))
    action_space = spaces.Discrete(2)


def test_a_vector_environment_without_single_spaces_is_refused_by_name():
    with pytest.raises(SettingError, match=r"OneEach has no single_observation_space.*SuperSuit"):
        module(OneEach, 4)


class TupleMask(Counter):
    action_space = spaces.MultiDiscrete([2, 3])
    mask = np.int8([0, 1]), np.int8([0, 0, 1])

    def __init__(self):
        super().__init__(at_reset={"action_mask": self.mask}, info={"action_mask": self.mask})

    def step(self, action):
        assert action.tolist() == [1, 2]
        return super().step(action)


def test_gymnasiums_tuple_mask_trains_and_allows_only_its_action():
    options = {"total_steps": 32, "collect_steps": 16, "batch_size": 8}
    data = RLDataModule(lambda: ActionMask(TupleMask()), RolloutBuffer(), GAE(0.9, 0.9), **options)
    fit(PPO(data.observation_space, data.action_space, hidden=[4]), data)
    assert data.updates_done == 4


class ScalesInPlace(Counter):
    action_space = spaces.Box(-1, 1, (1,))

    def step(self, action):
        action *= 10
        return super().step(action)


def test_the_previous_action_is_the_agents_though_the_environment_changes_it():
    env = PreviousActionReward(ScalesInPlace())
    env.reset()
    assert env.step(np.float32([0.5]))[0]["previous_action"].tolist() == [0.5]


def test_a_parallel_environment_may_delete_from_its_actions():
    pettingzoo = pytest.importorskip("pettingzoo")

    class Deletes(pettingzoo.ParallelEnv):
        possible_agents = ("a",)

        def observation_space(self, agent):
            return spaces.Box(0, 9, (1,))

        def action_space(self, agent):
            return spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            self.agents, self.t = ["a"], 0
            return {"a": [0]}, {"a": {}}

        def step(self, actions):
            self.t += 1
            if self.t == 2:
                del actions["a"]
            self.agents = ["a"] * (self.t < 3)
            return {"a": [self.t]}, {"a": self.t}, {"a": self.t == 3}, {"a": False}, {"a": {}}

    data = module(Deletes, 3, collect_steps=3)
    fit(Probe(), data)
    batch = data.buffer.sample(50, NStep(3, 1))
    assert dict(zip(batch.obs[:, 0].tolist(), batch.returns.tolist(), strict=True)) == {0: 6, 1: 5, 2: 3}


@pytest.mark.parametrize("preset, task", [(presets.envpool, "CartPole-v1"), (presets.vmas, "navigation")])
def test_a_seed_that_a_reset_would_replace_is_refused(preset, task):
    with pytest.raises(SettingError, match=r"env\.seed has no effect.* Set seed"):
        preset(task, 2, seed=3)


@pytest.mark.slow
def test_native_atari_pays_the_games_score():
    pytest.importorskip("ale_py")
    recipe = EnvRecipe("ALE/SpaceInvaders-v5", vector="native")
    score = 0
    with warnings.catch_warnings(action="error"), closing(VectorEnvAdapter(recipe, 1)) as envs:
        envs.reset([0])
        while not (step := envs.step(np.ones(1, int))).terminated[0]:
            score += step.reward[0]
    assert score == 285


def test_atari_that_the_user_built_to_clip_is_named():
    pytest.importorskip("ale_py")
    with pytest.warns(UserWarning, match="AtariVectorEnv clips rewards"):
        VectorEnvAdapter(EnvRecipe(partial(gym.make_vec, "ALE/SpaceInvaders-v5", 1)), 1).close()
