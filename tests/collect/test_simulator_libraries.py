"""The real batched simulators. Each test skips where its library is not installed."""

import math
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from commands import Command, assert_same_weights, result, train, train_on_two_ranks
from toys import Probe, fit

from rl_data import NStep, NStepBuffer, RLDataModule, check_env, nest
from rl_data.collect import presets
from rl_data.collect.envs import EnvRecipe, VectorEnvAdapter
from rl_data.settings import SettingError

LIMIT = 14  # A random pole falls before, at and after this.


class Random(Probe):
    def __init__(self, space):
        super().__init__()
        self.space = space
        space.seed(0)

    def act(self, obs, state, explore):
        return torch.as_tensor(np.stack([self.space.sample() for _ in nest.leaves(obs)[0]]))


def played(env, steps, num_envs=4, **options):
    """The DataModule after a fit with random actions."""
    schedule = {"total_steps": steps * num_envs, "collect_steps": steps, "batch_size": 2}
    data = RLDataModule(env, NStepBuffer(2 * steps * num_envs), NStep(1, 0.5), num_envs=num_envs, **schedule, **options)
    fit(Random(data.action_space), data)
    return data


def pole_after(obs, action):
    """Barto, Sutton and Anderson's equations, with one step of Euler's."""
    _, speed, angle, spin = obs
    push = ((10 if action else -10) + 0.05 * spin**2 * math.sin(angle)) / 1.1
    turn = (9.8 * math.sin(angle) - math.cos(angle) * push) / (0.5 * (4 / 3 - 0.1 * math.cos(angle) ** 2 / 1.1))
    return obs + 0.02 * np.array([speed, push - 0.05 * turn * math.cos(angle) / 1.1, spin, turn])


def gymnax_wrapper():
    from gymnax.wrappers import GymnaxToVectorGymWrapper

    env, params = presets.gymnax("CartPole-v1", max_steps_in_episode=LIMIT)
    return GymnaxToVectorGymWrapper(env, 4, params)


POLES = {
    "gymnax": partial(presets.gymnax, "CartPole-v1", max_steps_in_episode=LIMIT),
    "gymnax-wrapper": gymnax_wrapper,
    "envpool": partial(presets.envpool, "CartPole-v1", max_episode_steps=LIMIT),
}


@pytest.mark.filterwarnings("ignore:.*precision lowered by casting")  # Of the library's own spaces.
@pytest.mark.slow
@pytest.mark.parametrize("name", POLES)
def test_every_stored_step_obeys_the_poles_physics(name):
    pytest.importorskip(name.partition("-")[0])
    data = played(POLES[name], 300)
    ends = set()
    for episode in data.buffer.episodes():
        obs = episode["observations"]
        assert np.abs(obs[0]).max() <= 0.05  # No first step is lost.
        expected = [pole_after(*step) for step in zip(obs[:-1], episode["actions"], strict=True)]
        np.testing.assert_allclose(obs[1:], expected, atol=1e-5)
        fell, timed_out = abs(obs[-1, 2]) > math.radians(12), len(expected) == LIMIT
        # EnvPool calls a fall at the time limit a truncation.
        assert episode["terminations"][-1] == (fell and not (timed_out and name == "envpool"))
        ends.add((fell, timed_out))
    assert ends >= {(True, False), (False, True), (True, True)}
    assert name == "envpool" or len(data.buffer) == 1200


@pytest.mark.filterwarnings("ignore:.*precision lowered by casting")  # Of the library's own spaces.
@pytest.mark.slow
@pytest.mark.parametrize("name", ["gymnax", "envpool"])
def test_each_seed_and_each_evaluation_has_episodes_of_its_own(name):
    pytest.importorskip(name)
    starts = []

    class Watching(Random):
        def act(self, obs, state, explore):
            starts.append(obs[0].tolist())
            return torch.zeros(len(obs), dtype=torch.long)

    def first_steps(seed):
        data = RLDataModule(POLES[name], NStepBuffer(9), NStep(1, 1), total_steps=2, num_envs=2, seed=seed)
        agent = Watching(data.action_space)
        found = []
        for run in (partial(fit, agent, data), partial(data.evaluate, agent), partial(data.evaluate, agent, True)):
            starts.clear()
            run()
            found.append(tuple(starts[0]))
        data.teardown("fit")
        return found

    first = first_steps(1)
    assert len({*first, *first_steps(2)}) == 6 and first_steps(1) == first


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gymnax", "envpool"])
def test_check_env_passes_and_a_resume_is_exact(name):
    pytest.importorskip(name)
    report = check_env(POLES[name], steps=40)
    assert (report.faults, report.notes, report.exact_resume) == ([], [], True)
    assert report.autoreset == {"gymnax": "same_step", "envpool": "next_step"}[name]
    with pytest.raises(SettingError, match="Did you mean CartPole-v1"):
        getattr(presets, name)("Cartpole-v1", **{"num_envs": 1} if name == "envpool" else {})


@pytest.mark.slow
def test_jax_arrays_cross_without_a_copy():
    pytest.importorskip("gymnax")
    with closing(VectorEnvAdapter(EnvRecipe(POLES["gymnax"]), 4)) as stepper:
        wrapper, seen = stepper.envs.simulator, []
        reset = wrapper.reset
        wrapper.reset = lambda seed: seen.append(reset(seed=seed)) or seen[-1]
        obs, _ = stepper.envs.reset(seed=0)
    assert obs.data_ptr() == seen[0][0].unsafe_buffer_pointer()


def brax_walk():
    """Counts its steps from a random start, and terminates after 2, 3 or 4 of them. Brax's limit is 3."""
    import jax
    import jax.numpy as jnp
    from brax import envs

    class Walk(envs.Env):
        observation_size, action_size, backend = 3, 1, "none"

        def reset(self, rng):
            obs = jnp.array([0, jax.random.randint(rng, (), 2, 5), jax.random.uniform(rng)])
            return envs.State(None, obs, jnp.zeros(()), jnp.zeros(()), {"height": jnp.zeros(())})

        def step(self, state, action):
            obs = state.obs.at[0].add(1)
            return state.replace(
                obs=obs, reward=action[0], done=1.0 * (obs[0] == obs[1]), metrics={"height": 3 + 0 * obs[0]}
            )

    envs.register_environment("walk", Walk)
    return presets.brax("walk", episode_length=3)


def test_brax_shows_last_observations_and_starts_each_episode_afresh():
    pytest.importorskip("brax.envs")
    data = played(brax_walk, 30)
    episodes = [episode for episode in data.buffer.episodes() if len(episode["actions"]) > 1]
    for episode in episodes:
        t, goal, start = episode["observations"].T
        assert t.tolist() == list(range(len(t))) and len(set(start)) == 1
        assert episode["terminations"][-1] == (t[-1] == goal[0]) and t[-1] <= 3
        np.testing.assert_array_equal(episode["rewards"], episode["actions"][:, 0])
    assert len({episode["observations"][0, 2] for episode in episodes}) == len(episodes) > 30
    assert {episode["observations"][0, 1] for episode in episodes} == {2, 3, 4}
    assert data.metrics.latest["env/height"] == 3 and check_env(brax_walk, steps=9).exact_resume


def assert_stores_what_it_returned(data, returned, group):
    """`returned` has what each call of the simulator's own `step` gave, before any reset."""
    given = {(*row.tolist(), reward) for obs, rewards in returned for row, reward in zip(obs, rewards, strict=True)}
    stored, cut_off = set(), 0
    for episode in data.buffer.episodes():
        obs = episode["observations"][group] if group else episode["observations"]
        stored |= {(*row.tolist(), reward) for row, reward in zip(obs[1:], episode["rewards"].tolist(), strict=True)}
        cut_off += len(obs) == 5 and episode["truncations"][-1]
    assert stored == given and cut_off >= 2


def record(monkeypatch, kind, group):
    returned, step = [], kind.step

    def recording(self, action):
        obs, reward, *_ = results = step(self, action)
        returned.append(((obs[group] if group else obs).clone(), reward.tolist()))
        return results

    monkeypatch.setattr(kind, "step", recording)
    return returned


@pytest.mark.slow
def test_mjlab(monkeypatch):
    pytest.importorskip("mjlab.tasks")
    from mjlab.envs import ManagerBasedRlEnv

    returned = record(monkeypatch, ManagerBasedRlEnv, "critic")
    monkeypatch.setattr(ManagerBasedRlEnv, "max_episode_length", 4)
    data = played(partial(presets.mjlab, "Mjlab-Cartpole-Balance", device="cpu"), 10, 2)
    assert_stores_what_it_returned(data, returned, "critic")
    assert any(name.startswith("env/Episode_Reward/") for name in data.metrics.latest)


@pytest.mark.slow
def test_maniskill(monkeypatch):
    pytest.importorskip("mani_skill.envs")
    from mani_skill.envs.sapien_env import BaseEnv

    returned = record(monkeypatch, BaseEnv, None)
    env = partial(presets.maniskill, "PushCube-v1", obs_mode="state", render_backend="none", max_episode_steps=4)
    data = played(env, 10, 1)
    assert_stores_what_it_returned(data, returned, None)
    assert data.metrics.latest["train/success_rate"] == 0


SHORT = "buffer=rollout", "num_envs=4", "collect_steps=8", "passes=1", "agent.final_lr=null", "eval.max_steps=20"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gymnax", "envpool"])
def test_a_preset_trains_and_resumes_exactly(name):
    pytest.importorskip(name)
    train("whole", f"env={name}", *SHORT, "total_steps=96")
    train("parts", f"env={name}", *SHORT, "total_steps=64")
    Command("resume=parts", "total_steps=96").wait()
    assert_same_weights("whole", "parts")
    assert result("whole")["eval_return"] == result("parts")["eval_return"]


@pytest.mark.slow
def test_two_ranks_of_envpool_step_different_episodes():
    pytest.importorskip("envpool")
    watch = "+callbacks.fingerprint._target_=toys.Fingerprint"
    train_on_two_ranks("run", "env=envpool", *SHORT, "collect_steps=1", "total_steps=8", watch)
    assert not torch.isin(torch.load("rank0.pt")["obs"], torch.load("rank1.pt")["obs"]).any()
