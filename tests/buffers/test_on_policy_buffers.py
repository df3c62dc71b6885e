from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import STORAGES, Critic, World, advantage_of, end_rates, feed, seeds, value_of

from rl_data import GAE, EpisodeBuffer, MonteCarlo, NStep, NStepBuffer, RolloutBuffer, returns
from rl_data.moments import Moments
from rl_data.settings import SettingError

ON_POLICY_STORAGES = [storage for storage in STORAGES if storage["storage"] != "memmap"]


@pytest.mark.parametrize("storage", ON_POLICY_STORAGES, ids=str)
@pytest.mark.parametrize("kind", [RolloutBuffer, EpisodeBuffer])
@given(
    seed=seeds,
    end_rate=end_rates,
    rounds=st.lists(st.integers(1, 25), min_size=1, max_size=3),
    batch_size=st.integers(1, 9),
    length=st.sampled_from([None, None, 1, 4]),
    ragged=st.booleans(),
    frames=st.sampled_from([1, 2]),
)
def test_each_step_once_a_pass(storage, kind, seed, end_rate, rounds, batch_size, length, ragged, frames):
    buffer = kind(length=length, frame_stack=frames, seed=0, **storage)
    world, served = World(buffer, 3, seed, end_rate, frames, ragged, state=bool(length)), set()
    for steps in rounds:
        world.run(steps)
        due = {id for id in world.where if kind is RolloutBuffer or world.following(id, 999)[-1].ends} - served
        if not due:
            with pytest.raises(ValueError, match="nothing is ready"):
                buffer.sample(batch_size, GAE(0.9, 0.8), Critic())
            continue
        agent, seen = Critic(), []
        agent.evaluate = (
            None
            if not length
            else lambda steps: {
                name: value_of(obs.flatten(0, 1)).view_as(steps.reward)
                for name, obs in (("value", steps.obs), ("next_value", steps.next_obs))
            }
        )
        for batch in buffer.batches(batch_size, GAE(0.9, 0.8), agent, passes=2):
            batch = batch.to("cpu")
            rows = batch.mask if length else slice(None)
            seen += batch.action[rows].tolist()
            size = batch.action.shape[-1]
            assert size <= batch_size + (batch_size == 2 and not length)
            assert length or size > 1 or 1 in (len(due), batch_size)
            for id, advantage, obs in zip(
                batch.action[rows].tolist(), batch.advantage[rows], batch.obs[rows], strict=True
            ):
                assert advantage.item() == pytest.approx(advantage_of(world.following(id, 999), 0.9, 0.8), abs=1e-4)
                assert np.array_equal(obs, world.following(id, 1)[0].obs)
            for column in range(batch.action.shape[1] if length else 0):
                ids = batch.action[batch.mask[:, column], column].tolist()
                window = world.following(ids[0], len(ids))
                assert (ids, batch.state[0][column]) == ([step.id for step in window], ids[0])
                assert np.array_equal(batch.obs[len(ids), column], window[-1].next_obs)
        assert sorted(seen[: len(due)]) == sorted(seen[len(due) :]) == sorted(due)
        served |= due


class Tens:
    """V is 10, 20, ... along the episode, and Q is one more."""

    def value(self, obs, state):
        return 10 * obs[:, 0] + 10

    def evaluate(self, steps):
        return {"q": 10 * steps.obs[..., 0] + 11, "next_value": 10 * steps.next_obs[..., 0] + 10}


def served(estimator, agent=None, rewards=(1, 2, 3, 4), ends=(3,), kind=EpisodeBuffer, key="returns"):
    batch = feed(kind(), rewards, ends).sample(99, estimator, agent)
    return getattr(batch, key)[batch.action.argsort()].tolist()


def monte_carlo(*transforms):
    return MonteCarlo(0.5, transforms)


def test_episode_targets():
    assert served(monte_carlo()) == served(monte_carlo(), key="advantage") == [3.25, 4.5, 5, 4]
    assert served(monte_carlo(returns.EpisodeReturn()), rewards=(1, 2, 3, 4, 7), ends=(3, 4)) == [10, 10, 10, 10, 7]
    assert served(monte_carlo(returns.EpisodeReturn(0.5))) == [3.25] * 4
    assert served(monte_carlo(returns.Baseline()), Tens(), key="advantage") == [-6.75, -15.5, -25, -36]
    assert served(monte_carlo(returns.Baseline("q")), Tens(), key="advantage") == [-7.75, -16.5, -26, -37]
    assert served(NStep(2, 0.5), Tens()) == [9.5, 13.5, 5, 4]
    assert served(NStep(2, 0.5, critic="q"), Tens()) == [9.75, 13.75, 5, 4]
    assert served(NStep(2, 0.5), Tens(), ends=(), kind=RolloutBuffer) == [9.5, 13.5, 17.5, 29]


def test_a_truncated_episode_bootstraps_only_with_a_value():
    totals = [
        feed(EpisodeBuffer(), [1], truncated=[0]).sample(1, monte_carlo(), agent).returns for agent in (None, Tens())
    ]
    assert totals == [1, 11]


def test_transforms():
    assert served(monte_carlo(returns.Normalize("returns", mean=4, std=2))) == [-0.375, 0.25, 0.5, 0]
    weights = monte_carlo(returns.Exponentiate(2, key="returns"))
    assert served(weights) == pytest.approx([5.078, 9.488, 12.182, 7.389], abs=1e-3)
    assert served(weights, rewards=[5000], ends=[0]) == [20]
    assert served(MonteCarlo(0, [returns.Scale(2), returns.Clip(0, 5)])) == [2, 4, 5, 5]
    standard = np.array(served(monte_carlo(returns.Normalize()), key="advantage"))
    assert (standard.mean(), standard.std()) == pytest.approx((0, 1), abs=1e-6)


@pytest.mark.parametrize("running", [False, True])
@pytest.mark.parametrize("rewards", [[3], [3, 3, 3]])
def test_no_variance_normalises_to_zero(running, rewards):
    estimator = monte_carlo(returns.Normalize("returns", running=running))
    assert served(estimator, rewards=rewards, ends=range(3)) == [0] * len(rewards)


def test_transforms_leave_the_store_alone():
    buffer = feed(NStepBuffer(4), [5])
    assert buffer.sample(1, NStep(1, 1, [returns.Clip()])).returns == 1
    assert buffer.sample(1, NStep(1, 1)).returns == 5


def test_running_statistics_keep_their_precision():
    moments = Moments()
    for value in (10000, 10001, 10002):
        moments.update(torch.tensor([value], dtype=torch.float32))
        assert ((value - moments.mean) * moments.mean_and_scale()[1]).isfinite()
    assert (moments.mean, moments.variance) == (10001, pytest.approx(2 / 3))


def test_recomputing_uses_new_weights_and_counts_steps_once():
    agent, scale = Tens(), returns.ScaleByReturn(0.5)
    buffer, estimator = feed(RolloutBuffer(recompute=True), [0, 0], value=[1, 1]), GAE(0, 1, [scale])
    assert buffer.sample(2, estimator, agent).advantage.tolist() == [-1, -1]
    assert sorted(buffer.sample(2, estimator, agent).advantage.tolist()) == [-20, -10]
    assert scale.moments.count == 2


def test_five_steps_in_batches_of_four():
    batches = list(feed(EpisodeBuffer(), range(5), [4]).batches(4, monte_carlo(returns.Normalize())))
    assert sorted(len(batch.advantage) for batch in batches) == [2, 3]
    assert all(batch.advantage.isfinite().all() for batch in batches)


def test_an_episode_that_outgrows_the_limit():
    buffer = feed(EpisodeBuffer(max_episode_steps=20), range(20))
    with pytest.raises(ValueError, match=r"environment 0 outgrew buffer\.max_episode_steps=20"):
        feed(buffer, [0], start=20)


@pytest.mark.parametrize("result", [lambda r: {"returns": r[..., None]}, lambda r: {"returns": r, "discount": r}])
def test_an_estimators_wrong_output_is_refused(result):
    class Own:
        horizon, needs = None, ()

        def __call__(self, steps, agent):
            return result(steps.reward)

    with pytest.raises(ValueError, match="Own"):
        served(Own())


def test_a_value_with_a_trailing_axis_is_refused():
    class Column:
        def value(self, obs, state):
            return obs

    with pytest.raises(ValueError, match=r"shape \[4\]; got \[4, 1\]"):
        served(GAE(1, 1), Column())


def four_steps(buffer):
    for t in range(4):
        buffer.add([[float(t)]], [t], [t + 1.0], [[t + 1.0]], [t == 3], [False])
    return buffer


def returns_by_step(batch):
    return dict(sorted(zip(batch.action.tolist(), batch.returns.tolist(), strict=True)))


def test_a_round_follows_a_changed_estimator():
    buffer = four_steps(RolloutBuffer())
    assert list(returns_by_step(buffer.sample(4, MonteCarlo(0.5))).values()) == [3.25, 4.5, 5, 4]
    targets = buffer.targets
    buffer.sample(4, MonteCarlo(0.5))
    assert buffer.targets is targets
    assert list(returns_by_step(buffer.sample(4, MonteCarlo(1.0))).values()) == [10, 9, 7, 4]


@pytest.mark.parametrize("steps", [False, True])
def test_windows_follow_a_changed_n(steps):
    estimator = NStep(n=1, gamma=0.5)
    estimator.n = 3
    batch = four_steps(NStepBuffer(8, replace=False, steps=steps)).sample(4, estimator)
    assert list(returns_by_step(batch).values()) == [2.75, 4.5, 5, 4]


def test_a_subclass_of_nstep_sees_observations():
    class Bonus(NStep):
        def __call__(self, steps, agent=None):
            return super().__call__(replace(steps, reward=steps.reward + steps.next_obs[..., 0]), agent)

    batch = four_steps(NStepBuffer(8, replace=False)).sample(4, Bonus(n=1, gamma=0.5))
    assert list(returns_by_step(batch).values()) == [2, 4, 6, 8]


@pytest.mark.parametrize("kind", [RolloutBuffer, EpisodeBuffer])
def test_compression_is_refused(kind):
    with pytest.raises(SettingError, match="compress=True is for replay"):
        kind(compress=True)
