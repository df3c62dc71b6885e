"""With `episodic=False`, an episode's last step leads to the next episode's first observation, and to nothing else."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from reference import STORAGES, feed
from toys import Probe, fit

from rl_data import (
    GAE,
    Draw,
    EpisodeBuffer,
    NStep,
    NStepBuffer,
    Prioritized,
    RLDataModule,
    RolloutBuffer,
    SettingError,
    Stream,
    Streams,
    TDLambda,
    VTrace,
)


class FourSteps(gym.Env):
    """Episode e observes `e * drift` and the four numbers after it. It pays nothing."""

    observation_space = gym.spaces.Box(0, np.inf, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, drift=0):
        self.drift, self.episode = drift, -1

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return np.float32([self.episode * self.drift]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.episode * self.drift + self.t]), 0.0, self.t == 4, False, {}


class Linear(Probe):
    def value(self, obs, state=None):
        return 100 * obs[:, 0] + 1


def endless(estimator):
    return Stream(estimator, episodic=False)


def targets(env, buffer, estimator, **options):
    """For each batch of a run, the whole target of each observation."""
    agent = Linear()
    fit(agent, RLDataModule(env, buffer, estimator, total_steps=12, collect_steps=4, **options))
    whole = [(b.obs[:, 0], b.returns + b.discount * agent.value(b.next_obs)) for b in agent.batches]
    return [dict(zip(obs.tolist(), target.tolist(), strict=True)) for obs, target in whole]


def next_step_vector():
    """The wrapper hides the masked resets, so each episode is followed by a reset step."""
    return gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([partial(FourSteps, 10)]))


@pytest.mark.parametrize("kind", [RolloutBuffer, EpisodeBuffer, partial(RolloutBuffer, storage="device")])
def test_a_round_that_ends_with_an_episode_bootstraps_from_the_next_one(kind):
    assert targets(FourSteps, kind(), endless(GAE(0.5, 0.0))) == [{0: 50.5, 1: 100.5, 2: 150.5, 3: 0.5}] * 3


def test_it_is_that_very_episode_also_when_a_round_is_estimated_again():
    served = targets(partial(FourSteps, 10), RolloutBuffer(recompute=True), endless(GAE(0.5, 0.0)), passes=2)
    assert [batch[max(batch)] for batch in served] == [500.5, 500.5, 1000.5, 1000.5, 1500.5, 1500.5]


@pytest.mark.parametrize("kind", [RolloutBuffer, EpisodeBuffer])
def test_the_last_step_waits_for_a_reset_that_has_not_happened_yet(kind):
    served = targets(next_step_vector, kind(), endless(GAE(0.5, 0.0)))
    rows = [row for batch in served for row in batch.items()]
    assert len(rows) == len(dict(rows)) and {0, 1, 2, 3, 10, 11, 12, 13} <= dict(rows).keys()
    assert all(target == 50 * (obs + (7 if obs % 10 == 3 else 1)) + 0.5 for obs, target in rows)


@pytest.mark.parametrize("estimator", [NStep(1, 0.5), TDLambda(0.5, 0.0, horizon=3)])
@pytest.mark.parametrize("sampler", [None, Prioritized()])
@pytest.mark.parametrize("storage", STORAGES, ids=str)
def test_replay_serves_its_newest_step_only_once_the_next_episode_has_begun(storage, sampler, estimator):
    served = targets(FourSteps, NStepBuffer(20, sampler, **storage), endless(estimator))
    assert served[0] == {0: 50.5, 1: 100.5, 2: 150.5}
    assert served[-1] == {0: 50.5, 1: 100.5, 2: 150.5, 3: 0.5}


def test_a_window_stops_before_a_step_whose_successor_is_unknown():
    buffer = feed(NStepBuffer(seed=0), [1, 2, 4], terminated=[2])
    estimator = Streams(NStep(3, 0.5), life=endless(NStep(3, 0.5)))
    batch = buffer.read([0], estimator)
    life = batch.streams["life"]
    assert (batch.returns.item(), batch.discount.item()) == (3, 0)
    assert (life.returns.item(), life.discount.item(), life.next_obs.item()) == (2, 0.25, 2)
    with pytest.raises(ValueError, match="step 2 ends an episode"):
        buffer.read([0, 2], estimator)
    sequence = buffer.draw(Draw(1, estimator, length=3, cross_episodes=True))
    assert sequence.mask[:, 0].tolist() == [True, True, False]
    assert sequence.streams["life"].returns[:2, 0].tolist() == [2, 2]


def test_a_lone_step_that_ends_its_episode_cannot_be_served():
    buffer = feed(NStepBuffer(), [1], terminated=[0])
    draw = Draw(4, endless(NStep(1, 0.5)))
    assert buffer.can_serve(4) and not buffer.can_serve(draw)
    with pytest.raises(ValueError, match="needs the step after it"):
        buffer.draw(draw)
    assert feed(buffer, [1], start=7).draw(draw).next_obs.min() >= 7


def test_your_own_loop_can_say_what_comes_next():
    estimator = endless(GAE(0.5, 0.0))
    buffer = feed(RolloutBuffer(), [0, 0], terminated=[1])
    buffer.upcoming_obs = np.array([[7.0]])
    assert sorted(buffer.sample(2, estimator, Linear()).returns.tolist()) == [50.5, 350.5]
    feed(buffer, [0, 0], terminated=[1], start=7).sample(2, GAE(0.5, 0.0), Linear())
    with pytest.raises(SettingError, match="upcoming_obs"):
        buffer.sample(2, estimator, Linear())


class Counts:
    """Its state, and so its value, is the number of steps since the episode's start."""

    def initial_state(self, num_envs):
        return torch.zeros(num_envs)

    def value(self, obs, state):
        return state.float()


class Unrolls:
    def evaluate(self, steps):
        age = torch.zeros_like(steps.reward)
        for t in range(1, len(age)):
            age[t] = (age[t - 1] + 1) * ~steps.first[t]
        return {"value": age, "next_value": age + 1, "log_prob": 0 * age}


@pytest.mark.parametrize("agent, estimator", [(Counts(), GAE(0.5, 0.0)), (Unrolls(), VTrace(0.5, 0.0))])
def test_a_recurrent_agent_values_the_next_episode_from_a_fresh_state(agent, estimator):
    states = {"state": [0.0, 1.0], "next_state": [1.0, 2.0], "log_prob": [0.0, 0.0]}
    buffer = feed(RolloutBuffer(2), [1, 1], terminated=[1], **states)
    buffer.upcoming_obs = np.array([[7.0]])
    assert buffer.sample(1, endless(estimator), agent).returns[:2, 0].tolist() == [1.5, 1]
