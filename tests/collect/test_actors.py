"""`actors=N` on a pretended Ray, whose clock makes every race repeatable. `test_ray.py` has the real one."""

import random
import re
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import actor_toys
import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import stand_ins as sims
import torch
from actor_toys import Diary, RecurrentAgent, VersionedAgent, check_replay, diaries
from commands import TINY, checkpoint, refused, train
from hover_toys import SIMULATOR_RUNS, simulator_runs
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback
from pretend_ray import PretendRay, copied
from reference import STORAGES, seeds
from toys import Probe, fit, vector

from rl_data import (
    GAE,
    EpisodeBuffer,
    Info,
    MonteCarlo,
    NStep,
    NStepBuffer,
    Prioritized,
    RayOptions,
    RLDataModule,
    RolloutBuffer,
    RunError,
    SequenceBuffer,
    SettingError,
    Stream,
    Streams,
    VTrace,
    nest,
)
from rl_data.agents import A2C, DQN, PPO, R2D2, REINFORCE, SAC, TD3, ApeX
from rl_data.collect.actors.chunks import pack, unpack
from rl_data.protocols import Experience


@pytest.fixture
def ray(monkeypatch):
    pretended = PretendRay(monkeypatch)
    yield pretended
    assert not pretended.alive


def module(buffer=None, estimator=None, env=None, faults=None, actors=3, options=None, **settings):
    """Rounds of 24 steps, which take an actor 0.08 seconds."""
    return RLDataModule(
        env or partial(Diary, faults=faults, seconds=0.01),
        NStepBuffer(10_000) if buffer is None else buffer,
        estimator or NStep(3, 0.5),
        **{"total_steps": 720, "num_envs": 6, "collect_steps": 4, "batch_size": 8, **settings},
        actors=actors,
        ray=RayOptions(**options or {}) if actors else None,
    )


def stored(buffer, name):
    return np.concatenate([episode["extras"][name] for episode in buffer.episodes()])


class Lags(L.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, agent, batch, batch_idx):
        self.seen.append(trainer.datamodule.metrics.lag)


# Chunks


def random_steps(rng, length, frames):
    """Of two environments, with resets, reset steps, NaN and both zeros."""

    def frame(count):
        return {"x": rng.choice([0.0, -0.0, np.nan, 1.0], (2, count, 1)), "y": (rng.integers(0, 2, (2, count), "u1"),)}

    steps, obs = [], frame(frames)
    for t in range(length):
        active = rng.random(2) < 0.8
        shifted = nest.apply(lambda stack, new: np.concatenate([stack[:, 1:], new], 1), obs, frame(1))
        next_obs = nest.where(active, shifted, frame(frames))
        flags = rng.random((4, 2)) < 0.3
        steps.append(
            Experience(
                *(np.where(active, [0, 1], -1), obs, rng.integers(0, 9, 2), rng.random(2), next_obs, *flags[:2]),
                *({"state": (rng.random((2, 3)),), "value": None}, flags[2], flags[3] if rng.random() < 0.5 else None),
                paid={"cost": rng.random(2)},
                restarted=t == 0 and rng.random() < 0.5,
            )
        )
        obs = nest.where(rng.random(2) < 0.3, frame(frames), next_obs)
    return steps


def rows_of(steps, lane):
    """The bytes of each step that a lane took, and the cuts between them."""
    found = []
    for step in steps:
        found += ["cut"] * bool(step.restarted or (step.cut is not None and step.cut[lane]))
        if step.lanes is None or step.lanes[lane] == lane:
            success = step.success is not None and step.success[lane]
            found.append([success, *(leaf[lane].tobytes() for leaf in nest.leaves((*step[1:9], step.paid)))])
    return found


@given(seeds, st.lists(st.integers(0, 3), min_size=1, max_size=4).filter(any), st.integers(1, 5), st.integers(1, 3))
def test_each_lane_gets_the_bytes_that_its_actor_took(seed, counts, length, frames):
    rng = np.random.default_rng(seed)
    taken = [[random_steps(rng, length, frames) for _ in range(count)] for count in counts]
    received = list(unpack([[copied(pack(steps, frames)) for steps in own] for own in taken], frames))
    assert sum(not step.more for step in received) == length and not received[-1].more
    for actor, own in enumerate(taken):
        for row in range(2):
            assert rows_of(received, 2 * actor + row) == rows_of([step for steps in own for step in steps], row)


def test_a_frame_travels_once_and_a_false_stack_is_refused():
    film = np.random.default_rng(0).integers(0, 256, (1, 104, 1000), "u1")
    no = np.zeros(1, bool)
    steps = [Experience(None, film[:, t : t + 4], no, no, film[:, t + 1 : t + 5], no, no, {}, no) for t in range(100)]
    assert 104_000 < sum(leaf.nbytes for leaf in nest.leaves(pack(steps, 4))) < 105_000
    with pytest.raises(SettingError, match="not obs shifted by one frame"):
        pack([steps[0]._replace(next_obs=film[:, 50:54])], 4)


# Exact data


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGES, ids=lambda storage: storage["storage"])
def test_every_row_is_exact_through_deaths_hangs_errors_and_a_slow_actor(ray, storage):
    faults = {6: "slow_down", 14: "die", 27: "hang", 42: "fail"}
    buffer = NStepBuffer(20_000, Prioritized(), **storage)
    data = module(buffer, faults=faults, total_steps=4800, updates=2, options={"timeout": 6, "max_lag": 1000})
    with pytest.warns(UserWarning) as caught:
        fit(VersionedAgent(), data)
    told = sorted(str(each.message).split()[2] for each in caught if str(each.message).startswith("Actor"))
    assert told == ["died.", "hangs.", "raised"] and ray.hired == 3 + 3
    _, short = check_replay(buffer)
    assert short <= 6 + 3 * 2  # The open episodes at the end, and those of three actors.
    assert (len(buffer), data.env_steps, data.updates_done) == (4800, 4800, 400)
    assert buffer.store.index.held.min() < buffer.store.index.held.max() / 4


def test_sequences_and_their_states_are_exact_through_faults(ray):
    buffer = SequenceBuffer(10_000, length=4, burn_in=2, overlap=1)
    agent = RecurrentAgent()
    with pytest.warns(UserWarning, match="Actor . died"):
        fit(agent, module(buffer, faults={3: "slow_down", 18: "die"}, total_steps=2400, batch_size=32))
    lengths, _ = check_replay(buffer)
    written = diaries()
    for batch in agent.batches:
        for column in range(32):
            rows = batch.valid[:, column].nonzero()[:, 0]
            episode, t = batch.obs[rows[0], column].long().tolist()
            assert batch.obs[rows, column].tolist() == [[episode, t + k] for k in range(len(rows))]
            assert t + len(rows) <= lengths[episode] + 1
            assert (
                batch.reward[rows[:-1], column].tolist() == [step[1] for step in written[episode][t:]][: len(rows) - 1]
            )
            assert batch.state[column].tolist() == ([episode, t] if t else [0, 0])
    assert any(batch.state.any() for batch in agent.batches)


class Still(Diary):
    """Always looks the same, so the store cannot see a cut. It never ends, and pays 1."""

    def reset(self, **arguments):
        return 0 * super().reset(**arguments)[0], {}

    def step(self, action):
        return 0 * super().step(action)[0], 1.0, False, self.t == 30, {}


def test_only_the_lost_actors_episodes_are_truncated_and_none_of_them_is_logged(ray):
    data = module(env=partial(Still, faults={10: "die"}), total_steps=240, options={"max_lag": 0})
    with pytest.warns(UserWarning, match="Actor 0 died"):
        fit(VersionedAgent(), data)
    lengths = sorted(len(episode["rewards"]) for episode in data.buffer.episodes())
    assert lengths == sorted(2 * [8, 30, 2] + 4 * [30, 10])
    assert data.metrics.latest["train/return"] == 30


@pytest.mark.parametrize("buffer", [RolloutBuffer, EpisodeBuffer])
def test_an_agent_that_cannot_correct_lag_gets_none_and_exact_returns(ray, buffer):
    agent = VersionedAgent()
    data = module(buffer(), MonteCarlo(0.5), faults={10: "die"}, batch_size=24)
    with pytest.warns(UserWarning, match="Actor . died"):
        fit(agent, data)
    written = diaries()
    whole = 0
    for update, batch in enumerate(agent.batches):
        assert batch.extras["policy_version"].tolist() == batch.extras["weights"].tolist()
        assert batch.extras["policy_version"].max() == update
        assert buffer is EpisodeBuffer or (len(batch.obs) == 24 and batch.extras["policy_version"].min() == update)
        served = batch.obs.long().tolist()
        for (episode, t), returns in zip(served, batch.returns.tolist(), strict=True):
            last = max(other for same, other in served if same == episode)
            window = written[episode][t : last + 1]
            ahead = 0 if window[-1][2] else 0.5 ** len(window) * 10 * (last + 1)
            assert returns == pytest.approx(sum(0.5**k * step[1] for k, step in enumerate(window)) + ahead)
            whole += window[-1][2]
    assert whole > 50


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP", "DISABLED"])
def test_one_actor_in_step_stores_what_the_learner_itself_would(ray, mode):
    buffers = []
    for actors in (0, 1):
        data = module(env=partial(vector, mode, wrapped=True), actors=actors, num_envs=None, options={"max_lag": 0})
        fit(Probe(), data)
        buffers.append([{**each, "extras": each["extras"]["version"]} for each in data.buffer.episodes()])
    np.testing.assert_equal(*buffers)


def test_lanes_have_the_seeds_that_they_have_without_actors(ray):
    firsts = []
    for actors in (0, 2, 3):
        data = module(actors=actors, total_steps=24)
        fit(VersionedAgent(), data)
        firsts.append(data.buffer.read(np.arange(6)).obs.tolist())
    assert firsts[0] == firsts[1] == firsts[2] and len({first[0] for first in firsts[0]}) == 6


def test_stacked_frames_info_and_streams_arrive(ray):
    def env():
        return gym.wrappers.FrameStackObservation(Diary(), 3)

    streams = Streams(reward=NStep(1, 0.5), clock=Stream(NStep(1, 0.5), source=Info("t")))
    data = module(NStepBuffer(1000, frame_stack=3), streams, env)
    fit(Probe(), data)
    for episode in data.buffer.episodes():
        steps = len(episode["rewards"])
        assert episode["observations"][:, :, 1].tolist() == [
            [max(t - k, 0) for k in (2, 1, 0)] for t in range(steps + 1)
        ]
        assert episode["extras"]["t"].tolist() == list(range(1, steps + 1))
    assert data.metrics.latest["train/clock_return"] >= data.metrics.latest["train/length"] >= 1


# Lag and pace


@pytest.mark.parametrize("learning_seconds", [0.0, 5.0], ids=["slow_actors", "slow_learner"])
def test_neither_side_runs_away(ray, learning_seconds):
    lags = Lags()
    data = module(updates=2, warmup_steps=48)
    fit(VersionedAgent(seconds=learning_seconds), data, callbacks=[lags])
    assert data.updates_done == 2 * (30 - 2) and len(data.buffer) == 720
    assert sum(map(len, diaries().values())) <= 720 + 24
    assert set(lags.seen) == {0, 2} and data.metrics.latest["train/policy_lag"] == 2


@pytest.mark.parametrize("max_lag, seconds", [(100, 30 * 0.08), (0, 30 * 0.16)])
def test_actors_collect_during_the_updates_unless_no_lag_is_allowed(ray, max_lag, seconds):
    fit(VersionedAgent(seconds=0.08), module(options={"max_lag": max_lag}))
    assert ray.now == pytest.approx(seconds, rel=0.1)


@pytest.mark.parametrize("fault", ["slow_down", "hang"])
def test_a_slow_actor_does_not_stall_replay(ray, fault):
    class Clock(L.Callback):
        def on_train_end(self, trainer, agent):
            self.seconds = ray.now

    clock = Clock()
    fit(VersionedAgent(), module(faults={1: fault}), callbacks=[clock])
    assert clock.seconds < 1.1 * 30 * 0.08 * 3 / 2  # Two actors do the work of three. One slow round takes 4 seconds.


def test_steps_that_come_too_late_are_dropped(ray):
    lags = Lags()
    data = module(faults={6: "slow_down"}, total_steps=2400, updates=2, options={"max_lag": 5})
    with pytest.warns(UserWarning, match="Actor . took more than ray.max_lag=5"):
        fit(VersionedAgent(), data, callbacks=[lags])
    assert max(lags.seen) <= 5 * 2
    check_replay(data.buffer)
    assert len(data.buffer) == 2400


class SlowToBuild(Diary):
    def __init__(self):
        super().__init__(faults={6: "stall"}, seconds=0.01)
        actor_toys.pause(2)


def test_an_actor_that_was_late_once_is_of_use_again(ray):
    data = module(env=SlowToBuild, total_steps=2400, options={"max_lag": 5})
    with pytest.warns(UserWarning, match="took more than") as caught:
        fit(VersionedAgent(), data)
    assert sum("took more than" in str(each.message) for each in caught) == 1
    assert check_replay(data.buffer)[1] <= 6 + 2 and data.buffer.store.index.held.min() > 300


@pytest.mark.parametrize("kind, estimator, lag", [(A2C, VTrace, 1), (PPO, GAE, 1), (A2C, GAE, 0)])
def test_on_policy_rounds_lag_only_where_that_is_corrected(ray, kind, estimator, lag):
    lags = Lags()
    data = module(RolloutBuffer(), estimator(0.9, 0.9), "CartPole-v1", total_steps=120, batch_size=24)
    fit(kind(data.observation_space, data.action_space), data, callbacks=[lags])
    assert lags.seen == [0, lag, lag, lag, lag] and ray.calls.count("collect") == 5 * 3


# Agents

AGENTS = {
    "dqn": (partial(DQN, normalize_obs=True), "CartPole-v1", NStepBuffer, NStep(3, 0.9)),
    "r2d2": (R2D2, "CartPole-v1", partial(SequenceBuffer, length=3, burn_in=1), NStep(2, 0.9)),
    "sac": (SAC, "Pendulum-v1", NStepBuffer, NStep(1, 0.9)),
    "td3": (TD3, "Pendulum-v1", NStepBuffer, NStep(1, 0.9)),
    "lstm": (partial(PPO, memory=4), "CartPole-v1", partial(RolloutBuffer, 2), GAE(0.9, 0.9)),
    "reinforce": (REINFORCE, "CartPole-v1", EpisodeBuffer, MonteCarlo(0.9)),
}


@pytest.mark.filterwarnings("ignore:An evaluation episode was cut off after 30 steps")  # As this test asks.
@pytest.mark.parametrize("kind, env, buffer, estimator", AGENTS.values(), ids=AGENTS)
def test_the_reference_agents_evaluate_in_actors_as_in_the_learner(ray, kind, env, buffer, estimator):
    settings = {"total_steps": 96, "eval_every": 96, "eval_episodes": 6, "eval_max_steps": 30}
    settings["warmup_steps"] = 0 if buffer().on_policy else 24
    data = module(buffer(), estimator, env, options={"evaluate": True}, **settings)
    agent = kind(data.observation_space, data.action_space, hidden=[8])
    fit(agent, data)
    assert data.updates_done and ray.calls.count("evaluate") % 3 == 0 < ray.calls.count("evaluate")
    assert data.metrics.latest["eval/return"] == pytest.approx(data.evaluate(agent), rel=1e-4)


@pytest.mark.parametrize("name", SIMULATOR_RUNS)
def test_batched_simulators_run_in_actors(ray, name):
    env, buffer, estimator, kind = simulator_runs("cpu")[name]
    data = module(buffer, estimator, env, actors=2, num_envs=None, total_steps=64, eval_every=32, eval_episodes=4,
                  options={"evaluate": True})  # fmt: skip
    fit(kind(data.observation_space, data.action_space), data)
    assert data.num_envs == 4 == buffer.store.lanes and data.metrics.latest["train/length"] <= 7
    assert {"train/success_rate", "eval/success_rate"} <= data.metrics.latest.keys()


@pytest.mark.parametrize("kind, buffer", [(ApeX, NStepBuffer), (R2D2, partial(SequenceBuffer, length=2, overlap=1))])
def test_each_environment_of_each_actor_has_its_own_epsilon(ray, kind, buffer):
    data = module(buffer(), NStep(1, 0.9), "CartPole-v1", total_steps=240, options={"max_lag": 0})
    fit(kind(data.observation_space, data.action_space, epsilon=0.4, epsilon_spread=5, exploration=0), data)
    chances = data.buffer.read(np.arange(240), length=1 if kind is R2D2 else None)
    chances = (chances.log_prob[0] if kind is R2D2 else chances.extras["log_prob"]).exp().reshape(40, 6)
    for lane in range(6):  # Of two actions, the greedy one has 1 - epsilon / 2.
        assert chances[:, lane].max() == pytest.approx(1 - 0.4 ** (1 + lane) / 2, rel=1e-5)


class Habits(VersionedAgent):
    """Holds the run's parts, lowers a plain number as it learns, and counts its own acts."""

    def __init__(self, data):
        super().__init__()
        self.held, self.epsilon, self.acts = data, 1.0, 0

    def on_train_start(self):
        self.optimizer = self.optimizers()

    def act(self, obs, state, explore):
        self.acts += 1
        self.trainer.datamodule.log_scalars(mine=2.0)
        seen = {"epsilon": self.epsilon, "acts": self.acts, "step": self.global_step, "progress": self.held.progress}
        return super().act(obs, state, explore) | {name: torch.full((len(obs),), seen[name]) for name in seen}

    def training_step(self, batch, batch_idx):
        self.epsilon /= 2
        return super().training_step(batch, batch_idx)


def test_an_agent_sees_the_run_and_its_plain_attributes_from_an_actor(ray):
    data = module(total_steps=96, options={"max_lag": 0})
    fit(Habits(data), data)
    version = stored(data.buffer, "policy_version")
    assert stored(data.buffer, "epsilon").tolist() == (0.5**version).tolist()
    assert stored(data.buffer, "step").tolist() == version.tolist() == (4 * stored(data.buffer, "progress")).tolist()
    assert sorted(stored(data.buffer, "acts")) == sorted(6 * list(range(1, 17)))
    assert data.buffer.read(np.arange(6)).extras["rank"].tolist() == [0, 0, 1, 1, 2, 2]
    assert data.metrics.latest["train/mine"] == 2


def test_an_evaluation_in_the_learner_does_not_set_back_what_act_counts(ray):
    data = module(total_steps=96, eval_every=24, eval_episodes=2, options={"max_lag": 0})
    fit(Habits(data), data)
    assert sorted(stored(data.buffer, "acts")) == sorted(6 * list(range(1, 17)))
    assert stored(data.buffer, "epsilon").tolist() == (0.5 ** stored(data.buffer, "policy_version")).tolist()


class Dicing(VersionedAgent):
    """Draws from generators of its own."""

    def __init__(self):
        super().__init__()
        self.dice = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
        self.generator, self.space = torch.Generator().manual_seed(0), gym.spaces.Discrete(2**50, seed=0)

    def act(self, obs, state, explore):
        by_torch = torch.rand((), dtype=torch.float64, generator=self.generator).item()
        drawn = [*(each.random() for each in self.dice), by_torch, self.space.sample()]
        return super().act(obs, state, explore) | {"drawn": torch.tensor([drawn], dtype=torch.float64)}


def test_an_agents_own_generators_differ_between_actors_and_repeat_with_the_seed(ray):
    runs = [module(num_envs=3, total_steps=48, options={"max_lag": 0}) for _ in range(2)]
    for data in runs:
        fit(Dicing(), data)
    first, second = (np.sort(stored(data.buffer, "drawn"), None) for data in runs)
    assert len(set(first)) == 48 * 5 and first.tolist() == second.tolist()


class Tallying(VersionedAgent):
    def __init__(self):
        super().__init__()
        self.register_buffer("constant", torch.tensor(torch.nan))
        self.register_buffer("own", torch.zeros(()), persistent=False)
        self.register_buffer("seen", torch.zeros(()))

    def act(self, obs, state, explore):
        self.own += 1
        self.seen += len(obs)
        return super().act(obs, state, explore)


def test_statistics_that_act_keeps_are_refused(ray):
    with pytest.raises(SettingError, match=r"changes Tallying's buffer seen, but .* never reach the learner"):
        fit(Tallying(), module(total_steps=48))


class Prying(VersionedAgent):
    def act(self, obs, state, explore):
        return len(self.trainer.datamodule.buffer)


def test_what_stays_with_the_learner_is_named(ray):
    with pytest.raises(AttributeError, match=r"buffer stays with the learner.*env_steps"):
        fit(Prying(), module(options={"restarts": 0}))


# Faults

FAULTS = {
    "fail": (ZeroDivisionError, "simulator broke"),
    "die": (RunError, "died"),
    "hang": (RunError, "ray.timeout=2"),
}


@pytest.mark.parametrize("buffer", [NStepBuffer, RolloutBuffer])
@pytest.mark.parametrize("fault", FAULTS)
def test_an_actor_that_keeps_failing_ends_the_run_with_its_own_error(ray, fault, buffer):
    env = partial(Diary, faults={10: fault}, always=True)
    data = module(buffer(), env=env, actors=1, num_envs=1, options={"timeout": 2, "restarts": 2})
    with (
        pytest.raises(FAULTS[fault][0], match=FAULTS[fault][1]),
        pytest.warns(UserWarning, match=r"restart \d of 2") as caught,
    ):
        fit(VersionedAgent(), data)
    assert re.findall(r"restart (\d) of 2", str([each.message for each in caught])) == ["1", "2"]
    assert ray.hired == 3 and data.env_steps == 3 * 8


def test_rare_faults_never_add_up(ray):
    env = partial(Diary, faults={105: "die"}, always=True)
    data = module(env=env, actors=1, num_envs=1, collect_steps=1, total_steps=320, options={"restarts": 1})
    with pytest.warns(UserWarning, match="restart 1 of 1"):
        fit(VersionedAgent(), data)
    assert ray.hired == 4


def test_a_broken_contract_is_not_tried_again(ray):
    def env():
        return gym.wrappers.TransformReward(Diary(), lambda reward: np.nan)

    with pytest.raises(SettingError, match="reward"):
        fit(VersionedAgent(), module(env=env))
    assert ray.hired == 3


def test_a_failed_evaluation_is_played_again(ray):
    settings = {"total_steps": 48, "eval_every": 48, "eval_episodes": 6, "options": {"evaluate": True}}
    data = module(eval_env=partial(Diary, faults={1: "die"}), **settings)
    agent = VersionedAgent()
    with pytest.warns(UserWarning, match="Actor 0 died"):
        fit(agent, data)
    assert ray.calls.count("evaluate") == 4 and data.metrics.latest["eval/return"] == data.evaluate(agent)


def test_replay_goes_on_without_an_actor_that_finds_no_room_and_a_round_of_all_cannot(ray):
    class Shrinks(L.Callback):
        def on_train_batch_start(self, trainer, agent, batch, batch_idx):
            ray.room = 2

    data = module(faults={10: "die"}, options={"start_timeout": 1})
    with pytest.warns(UserWarning, match="died"):
        fit(VersionedAgent(), data, callbacks=[Shrinks()])
    assert len(data.buffer) == 720 and data.metrics.latest["actors/working"] == 2
    with pytest.raises(RunError, match="1 of 3 actors did not start"), pytest.warns(UserWarning, match="has 2 CPUs"):
        fit(VersionedAgent(), module(options={"start_timeout": 1}))


# Resume


class SavesAt(L.Callback):
    def on_train_batch_end(self, trainer, agent, outputs, batch, batch_idx):
        if trainer.datamodule.updates_done == 15:
            trainer.save_checkpoint("saved.ckpt")
            trainer.should_stop = True


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGES[:2], ids=lambda storage: storage["storage"])
@pytest.mark.parametrize("before, after", [(3, 2), (2, 6), (3, 0), (0, 3)])
def test_a_resume_may_have_another_number_of_actors(ray, before, after, storage):
    fit(VersionedAgent(), module(NStepBuffer(10_000, **storage), actors=before, updates=2), callbacks=[SavesAt()])
    data = module(NStepBuffer(10_000, **storage), actors=after, updates=2)
    fit(VersionedAgent(), data, "saved.ckpt")
    assert check_replay(data.buffer)[1] <= 2 * 6
    assert (len(data.buffer), data.updates_done) == (720, 60)
    assert ("policy_version" in next(data.buffer.episodes())["extras"]) == bool(before)


def test_an_on_policy_round_goes_on_after_a_resume_and_background_cannot(ray):
    settings = {"estimator": MonteCarlo(0.5), "batch_size": 12}
    first, second = VersionedAgent(), VersionedAgent()
    fit(first, module(RolloutBuffer(), **settings), callbacks=[SavesAt()])
    fit(second, module(RolloutBuffer(), actors=2, **settings), "saved.ckpt")
    served = [tuple(row) for batch in first.batches + second.batches for row in batch.obs.tolist()]
    assert len(served) == len(set(served)) == 720
    fit(VersionedAgent(), module(), callbacks=[SavesAt()])
    with pytest.raises(SettingError, match="cannot resume: background"):
        fit(VersionedAgent(), module(actors=0, background=True), "saved.ckpt")


# Bad input

REFUSED = {
    "set num_envs=8": {"actors": 4},
    "actors must be a whole number": {"actors": -1},
    "background and actors exclude": {"background": True},
    "ray.max_lag must be": {"options": {"max_lag": -1}},
    "ray.timeout must be": {"options": {"timeout": 0}},
    "ray.cpus must be a whole number, or below 1": {"options": {"cpus": 1.5}},
    "is for Ray's client": {"options": {"address": "ray://head:10001"}},
}


@pytest.mark.parametrize("message, settings", REFUSED.items(), ids=REFUSED)
def test_wrong_settings_are_refused(message, settings):
    with pytest.raises(SettingError, match=message):
        module(**settings)


def test_what_cannot_be_pickled_is_named_before_any_actor_starts(ray):
    lock = threading.Lock()
    with pytest.raises(SettingError, match=r"env cannot be sent to actors.*lock"):
        fit(VersionedAgent(), module(env=lambda: lock and Diary()))
    agent = VersionedAgent()
    agent.lock = lock
    with pytest.raises(SettingError, match=r"VersionedAgent cannot be sent to actors.*lock"):
        fit(agent, module())
    assert not ray.hired


@pytest.mark.parametrize("lacking", ["ENABLE_RAY_CLUSTER", "start_api_server", "kill_all_processes"])
def test_a_ray_that_cannot_be_kept_on_this_machine_is_not_started(monkeypatch, lacking):
    def holder(*names):
        return SimpleNamespace(**{name: print for name in names if name != lacking})

    node = SimpleNamespace(Node=holder("start_api_server", "kill_all_processes"))
    private = SimpleNamespace(ray_constants=holder("ENABLE_RAY_CLUSTER"), node=node)
    later = SimpleNamespace(__version__="9.0", _private=private, is_initialized=bool, init=pytest.fail, shutdown=list)
    monkeypatch.setitem(sys.modules, "ray", later)
    with pytest.raises(SettingError, match=rf"Ray 9.0 has no \S+{lacking}.*give ray.address"):
        fit(VersionedAgent(), module())


def test_no_ordinary_test_can_start_ray():
    with pytest.raises(SettingError, match=r"Install the ray extra"):
        fit(VersionedAgent(), module())
    child = subprocess.run([sys.executable, "-c", "import ray"], capture_output=True, text=True)
    assert "only through isolation.machines" in child.stderr


@pytest.mark.slow
def test_a_checkpoint_cannot_choose_a_cluster():
    assert "ray.cpus has no effect without actors" in refused("ray.cpus=2")
    train("run", *TINY)
    saved = checkpoint("run")
    saved["rl_data_run"]["config"] |= {"actors": 2, "ray": {"address": "127.0.0.1:1"}}
    torch.save(saved, Path("run/checkpoints/last.ckpt"))
    assert "Give ray.address again" in refused("resume=run", "total_steps=128")
    assert "Install the ray extra" in refused("resume=run", "total_steps=128", "ray.address=127.0.0.1:1")


def test_actors_evaluate_only_at_the_end_on_a_simulator_that_cannot_save_itself(ray):
    episodes = []
    watcher = LambdaCallback()
    watcher.on_episodes = episodes.extend
    settings = {"num_envs": 6, "total_steps": 72, "collect_steps": 4, "batch_size": 2, "eval_every": 24}
    options = RayOptions(evaluate=True)
    data = RLDataModule(sims.SameStep, NStepBuffer(999), NStep(1, 1), actors=2, ray=options, **settings)
    with pytest.warns(UserWarning, match="only at the end"):
        fit(sims.Player(), data, callbacks=[watcher])
    assert data.metrics.evaluations == 1
    assert {episode["lane"] for episode in episodes} == set(range(6))
    with pytest.raises(SettingError, match="actors=0"):
        data.call_envs("set_level", 1)
