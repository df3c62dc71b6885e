"""Reward streams, vector rewards and returns-to-go, against sums written out step by step."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import STORAGES, World, end_rates, feed, gammas, seeds, value_of

from rl_data import (
    GAE,
    Draw,
    EpisodeBuffer,
    Hindsight,
    MonteCarlo,
    NStep,
    NStepBuffer,
    RolloutBuffer,
    SequenceBuffer,
    TDLambda,
    VTrace,
)
from rl_data.returns import Baseline, Info, Normalize, ReturnToGo, Scale, ScaleByReturn, Stream, Streams
from rl_data.settings import SettingError

storages = st.sampled_from(STORAGES)
lanes = st.integers(1, 3)
HEADS = {"reward": 1.0, "cost": -2.0, "novelty": 3.0}


def cost_of(id):
    return id % 5 - 1.0


class Costly:
    """Between a `World` and its buffer. It adds a cost to each step, or makes it a second entry of the reward."""

    def __init__(self, buffer, vector=False):
        self.buffer, self.vector = buffer, vector

    def add(self, obs, action, reward, *rest):
        if self.vector:
            return self.buffer.add(obs, action, np.stack([reward, cost_of(action)], 1), *rest)
        self.buffer.add(obs, action, reward, *rest, cost=cost_of(action))


class Heads:
    calls = 0

    def value(self, obs, state):
        self.calls += 1
        return {name: factor * value_of(obs) for name, factor in HEADS.items()}

    def bonus(self, steps):
        return value_of(steps.next_obs.flatten(0, 1)).view_as(steps.reward)


class TwoValues:
    def value(self, obs, state):
        return torch.stack([HEADS["reward"] * value_of(obs), HEADS["cost"] * value_of(obs)], 1)


PAYS = {
    "reward": lambda step: step.reward,
    "cost": lambda step: cost_of(step.id),
    "novelty": lambda step: value_of(step.next_obs[None])[0],
}


def streams(make, episodic=False):
    return Streams(
        reward=make(0), cost=Stream(make(1), Info("cost")), novelty=Stream(make(2), "bonus", episodic=episodic)
    )


def ahead(world, id, limit, episodic=True, known=None):
    """Up to `limit` steps, each with what it bootstraps from and whether it does. `known` steps of a lane are held."""
    lane, t = world.where[id]
    steps = world.lanes[lane][:known]
    found = []
    for k in range(t, min(t + limit, len(steps))):
        if episodic:
            found.append((steps[k], steps[k].next_obs, not steps[k].terminated))
            if steps[k].ends:
                break
        elif k + 1 < len(steps):
            found.append((steps[k], steps[k + 1].obs, True))
        elif not steps[k].ends:  # What follows the newest step is known only within its episode.
            found.append((steps[k], steps[k].next_obs, True))
    return found


def nstep_of(window, name, gamma):
    returns = sum(gamma**k * PAYS[name](step) for k, (step, _, _) in enumerate(window))
    return returns, gamma ** len(window) * window[-1][2], window[-1][1]


def lambda_return(window, name, gamma, lam):
    (step, successor, goes_on), *later = window
    value = HEADS[name] * value_of(successor[None])[0] * goes_on
    blend = (1 - lam) * value + lam * lambda_return(later, name, gamma, lam) if later else value
    return PAYS[name](step) + gamma * blend


def close(actual, expected):
    np.testing.assert_allclose(torch.as_tensor(actual).cpu().numpy(), expected, rtol=1e-4, atol=1e-4)


def rows_of(batch):
    """Each row that is learned from, with its step's id."""
    learns = batch.mask if hasattr(batch, "mask") else torch.ones_like(batch.action, dtype=torch.bool)
    return [(row, int(batch.action[row])) for row in map(tuple, learns.nonzero().tolist())]


@given(seeds, lanes, end_rates, gammas, st.lists(st.integers(1, 6), min_size=3, max_size=3), storages, st.booleans())
def test_each_stream_has_its_own_window(seed, lanes, end_rate, gamma, ns, storage, steps):
    buffer = NStepBuffer(12 * lanes, seed=seed, steps=steps, **storage)
    world = World(Costly(buffer), lanes, seed, end_rate).run(20)
    discounts = gamma, 0.9, 0.5
    batch = buffer.sample(12, streams(lambda k: NStep(ns[k], discounts[k])), Heads())
    assert list(batch.streams) == list(HEADS) and set(batch.extras) == {"cost"}
    for row, id in rows_of(batch):
        for (name, stream), n, discount in zip(batch.streams.items(), ns, discounts, strict=True):
            expected = nstep_of(ahead(world, id, n, name != "novelty"), name, discount)
            for actual, wanted in zip((stream.returns, stream.discount, stream.next_obs), expected, strict=True):
                close(actual[row], wanted)
            close(stream.extras["reward"][row], PAYS[name](ahead(world, id, 1)[0][0]))
    for field in ("returns", "discount", "next_obs"):
        assert torch.equal(getattr(batch, field), getattr(batch.streams["reward"], field))


@given(seeds, lanes, end_rates, st.lists(st.integers(1, 6), min_size=3, max_size=3), storages)
def test_each_stream_bootstraps_from_its_own_value_in_replay(seed, lanes, end_rate, horizons, storage):
    buffer = NStepBuffer(12 * lanes, seed=seed, **storage)
    world = World(Costly(buffer), lanes, seed, end_rate).run(20)
    batch = buffer.sample(12, streams(lambda k: TDLambda(0.9, 0.7, horizon=horizons[k])), Heads())
    for row, id in rows_of(batch):
        for (name, stream), horizon in zip(batch.streams.items(), horizons, strict=True):
            close(stream.returns[row], lambda_return(ahead(world, id, horizon, name != "novelty"), name, 0.9, 0.7))
            assert stream.discount[row] == 0


@given(seeds, lanes, end_rates, st.integers(0, 2), storages, st.booleans())
def test_streams_of_sequences(seed, lanes, end_rate, burn_in, storage, across):
    buffer = SequenceBuffer(16 * lanes, 4, burn_in, seed=seed, cross_episodes=across, **storage)
    world = World(Costly(buffer), lanes, seed, end_rate).run(25)
    batch = buffer.sample(6, streams(lambda k: NStep(k + 1, 0.9), episodic=not across), Heads())
    for row, id in rows_of(batch):
        for n, (name, stream) in enumerate(batch.streams.items(), 1):
            limit = min(n, burn_in + 4 - row[0]) if across else n
            returns, discount, successor = nstep_of(ahead(world, id, limit, name != "novelty" or not across), name, 0.9)
            close(stream.returns[row], returns)
            close(stream.discount[row], discount)
            close(stream.next_obs[row] if across else batch.obs[stream.next_index[row], row[1]], successor)


@given(seeds, lanes, end_rates, gammas, st.sampled_from([None, 3]), st.sampled_from([STORAGES[0], *STORAGES[2:]]))
def test_streams_of_a_rollout(seed, lanes, end_rate, gamma, length, storage):
    buffer = RolloutBuffer(length, seed=seed, **storage)
    world = World(Costly(buffer), lanes, seed, end_rate)
    estimator = streams(lambda k: GAE(gamma, (0.95, 0.5, 1.0)[k]))
    served = set()
    for _ in range(2):
        world.run(7)
        [batch] = buffer.batches(100, estimator, Heads())
        due = set(world.where) - {lane[-1].id for lane in world.lanes if lane[-1].ends}
        assert {id for _, id in rows_of(batch)} == due - served
        served = due
        for row, id in rows_of(batch):
            for (name, stream), lam in zip(batch.streams.items(), (0.95, 0.5, 1.0), strict=True):
                window = [each for each in ahead(world, id, 8, name != "novelty") if each[0].id in due]
                returns = lambda_return(window, name, gamma, lam)
                close(stream.returns[row], returns)
                close(stream.advantage[row], returns - HEADS[name] * value_of(window[0][0].obs[None])[0])
        assert torch.equal(batch.advantage, batch.streams["reward"].advantage)


def test_the_streams_share_the_agents_forward_passes():
    calls = []
    for estimator in (Streams(GAE(0.9, 0.9)), Streams(GAE(0.9, 0.9), cost=Stream(GAE(0.5, 0.5), Info("cost")))):
        buffer = RolloutBuffer()
        World(Costly(buffer), 3, 0).run(10)
        agent = Heads()
        buffer.sample(8, estimator, agent)
        calls.append(agent.calls)
    assert calls[0] == calls[1] > 0


class Recurrent:
    """Its value is the number of steps since the episode's start, by an unroll."""

    def evaluate(self, steps):
        age = torch.zeros_like(steps.reward)
        for t in range(1, len(age)):
            age[t] = (age[t - 1] + 1) * ~steps.first[t]
        heads = {"value": age, "next_value": age + 1}
        return {key: {"reward": value, "life": value} for key, value in heads.items()} | {"log_prob": 0 * age}


def test_a_recurrent_agent_starts_afresh_where_a_stream_crosses_an_end():
    buffer = feed(RolloutBuffer(8), [0, 0, 0], terminated=[1], state=[[0.0]] * 3, log_prob=[0.0] * 3)
    estimator = Streams(VTrace(0.5, 0.0), life=Stream(VTrace(0.5, 0.0), lambda steps: steps.reward + 1, episodic=False))
    batch = buffer.sample(8, estimator, Recurrent())
    order = batch.action[batch.mask].argsort()
    assert batch.returns[batch.mask][order].tolist() == [0.5, 0, 0.5]
    assert batch.streams["life"].returns[batch.mask][order].tolist() == [1.5, 1, 1.5]


@given(seeds, lanes, end_rates, st.integers(1, 4), storages, st.sampled_from([None, 3]))
def test_a_vector_reward_in_replay(seed, lanes, end_rate, n, storage, length):
    buffer = NStepBuffer(12 * lanes, seed=seed, **storage)
    world = World(Costly(buffer, vector=True), lanes, seed, end_rate).run(20)
    batch = buffer.draw(Draw(8, NStep(n, 0.9), length=length))
    for row, id in rows_of(batch):
        expected = [nstep_of(ahead(world, id, n), name, 0.9) for name in ("reward", "cost")]
        close(batch.returns[row], [each[0] for each in expected])
        close(batch.discount[row], [each[1] for each in expected])
        close(batch.obs[batch.next_index[row], row[1]] if length else batch.next_obs[row], expected[0][2])


@given(seeds, lanes, end_rates, st.sampled_from([None, 3]))
def test_a_vector_reward_on_policy(seed, lanes, end_rate, length):
    buffer = RolloutBuffer(length, seed=seed)
    world = World(Costly(buffer, vector=True), lanes, seed, end_rate).run(7)
    whole = buffer.sample(100, GAE(0.9, 0.7), TwoValues())
    parts = Streams(Stream(GAE(0.9, 0.7), 0), cost=Stream(GAE(0.9, 0.7), 1))
    apart = buffer.sample(100, parts, Heads())
    for part, name in enumerate(("reward", "cost")):
        for row, id in rows_of(whole):
            close(whole.returns[row][part], lambda_return(ahead(world, id, 7), name, 0.9, 0.7))
        for row, id in rows_of(apart):
            close(apart.streams[name].returns[row], lambda_return(ahead(world, id, 7), name, 0.9, 0.7))


FORMS = [
    {},
    {"length": 3},
    {"length": 3, "cross_episodes": True},
    {"length": 4, "cross_episodes": True, "last_obs": True},
]


def check_to_go(batch, world, gamma, name="reward"):
    returns = batch.streams[name].returns if batch.streams else batch.returns
    ended = batch.streams[name].extras["ended"] if batch.streams else batch.extras["ended"]
    for row, id in rows_of(batch):
        window = ahead(world, id, 10**6)
        close(returns[row], nstep_of(window, name, gamma)[0])
        assert batch.time[row] == window[0][0].age
        assert ended[row] == window[-1][0].ends
    assert batch.streams or not batch.discount.any()


@given(seeds, lanes, st.sampled_from([0.0, 0.03, 0.2, 2.0]), gammas, storages, st.sampled_from(FORMS))
def test_returns_to_go_reach_the_episodes_end(seed, lanes, end_rate, gamma, storage, form):
    buffer = NStepBuffer(40 * lanes, seed=seed, **storage)
    world = World(Costly(buffer), lanes, seed, end_rate).run(55)
    check_to_go(buffer.draw(Draw(6, ReturnToGo(gamma), **form)), world, gamma)
    batch = buffer.draw(Draw(6, Streams(NStep(2, 0.5), cost=Stream(ReturnToGo(gamma), Info("cost"))), **form))
    check_to_go(batch, world, gamma, "cost")
    alone = buffer.read(batch.index, NStep(2, 0.5), **form)
    assert torch.equal(batch.returns, alone.returns) and torch.equal(batch.discount, alone.discount)


@given(seeds, lanes, end_rates, st.sampled_from([SequenceBuffer, RolloutBuffer, EpisodeBuffer]), st.booleans())
def test_returns_to_go_on_the_other_buffers(seed, lanes, end_rate, kind, sequences):
    buffer = (
        kind(30 * lanes, 3, 2, cross_episodes=sequences) if kind is SequenceBuffer else kind(3 if sequences else None)
    )
    world = World(buffer, lanes, seed, max(end_rate, 0.5) if kind is EpisodeBuffer else end_rate)
    for _ in range(2):
        world.run(25)
        check_to_go(buffer.sample(20, ReturnToGo(0.9)), world, 0.9)


def episode(rewards, **infos):
    steps = np.arange(len(rewards) + 1)
    ends = steps[1:] == len(rewards)
    arrays = {"observations": np.float32(steps[:, None]), "actions": steps[:-1], "rewards": np.float32(rewards)}
    return arrays | {"terminations": ends, "truncations": ends & False, "infos": infos}


def test_eight_steps_pay_one():
    batch = feed(NStepBuffer(), [1] * 8, terminated=[7]).read([0], ReturnToGo(1.0), length=3)
    assert batch.returns[:, 0].tolist() == [8, 7, 6, 0]
    assert batch.time[:3, 0].tolist() == [0, 1, 2]
    assert batch.extras["ended"][:3].all()


@pytest.mark.parametrize("length", [None, 2])
def test_returns_to_go_of_demonstrations_beside_live_steps(length):
    buffer = NStepBuffer(seed=0)
    buffer.add_demonstrations([episode([1] * 30), episode([1] * 30)], share=0.5)
    batch = feed(buffer, [1] * 5, terminated=[4]).draw(Draw(32, ReturnToGo(1.0, [Scale(0.5)]), length=length))
    for row, step in rows_of(batch):
        assert batch.time[row] == step
        assert batch.returns[row] == ((30 if batch.extras["demo"][row] else 5) - step) / 2


def test_the_advantage_of_a_return_to_go_has_a_baseline_only_if_asked():
    class Ten:
        def value(self, obs, state):
            return torch.full((len(obs),), 10.0)

    for transforms, advantage in (((), 3), ([Baseline()], -7)):
        batch = feed(EpisodeBuffer(), [3], truncated=[0]).sample(1, ReturnToGo(1.0, transforms), Ten())
        assert (batch.returns.item(), batch.advantage.item()) == (3, advantage)


def test_a_stored_reward_value_is_not_the_cost_streams():
    class Zero:
        def value(self, obs, state):
            return {"reward": torch.zeros(len(obs)), "cost": torch.zeros(len(obs))}

    estimator = Streams(GAE(0.5, 1.0), cost=Stream(GAE(0.5, 1.0), Info("cost")))
    batch = feed(RolloutBuffer(), [0], [0], value=[10.0], cost=[0.0]).sample(1, estimator, Zero())
    assert (batch.advantage.item(), batch.streams["cost"].advantage.item()) == (-10, 0)
    assert batch.streams["cost"].value is None

    buffer = RolloutBuffer()
    buffer.add([[0.0]], [0], [0.0], [[1.0]], [True], [False], value={"reward": [10.0], "cost": [4.0]}, cost=[1.0])
    batch = buffer.sample(1, estimator, Zero())
    assert (batch.value.item(), batch.streams["cost"].value.item()) == (10, 4)
    assert (batch.advantage.item(), batch.streams["cost"].advantage.item()) == (-10, -3)


def test_a_bonus_runs_on_past_a_termination():
    estimator = Streams(NStep(3, 0.5), bonus=Stream(NStep(3, 0.5), lambda steps: steps.reward, episodic=False))
    batch = feed(NStepBuffer(), [1, 2, 4], terminated=[1]).read([0], estimator)
    assert (batch.returns.item(), batch.discount.item()) == (2, 0)
    assert (batch.streams["bonus"].returns.item(), batch.streams["bonus"].discount.item()) == (3, 0.125)


def test_two_rewards_at_once():
    batch = feed(NStepBuffer(), [[1, -1], [2, 0]], terminated=[1]).read([0], NStep(2, 0.5))
    assert batch.returns.tolist() == [[2, -1]]
    assert batch.discount.tolist() == [[0, 0]]


def test_a_bonus_is_computed_under_the_weights_of_the_draw():
    class Curious:
        weight = 1.0

        def bonus(self, steps):
            return self.weight * steps.next_obs[..., 0]

    agent, buffer = Curious(), feed(NStepBuffer(), [0, 0])
    estimator = Streams(NStep(1, 0.5), novelty=Stream(NStep(2, 0.5), "bonus"))
    assert buffer.read([0], estimator, agent=agent).streams["novelty"].returns.item() == 2
    agent.weight = 3.0
    assert buffer.read([0], estimator, agent=agent).streams["novelty"].returns.item() == 6


def test_under_hindsight_all_streams_see_the_same_goals():
    hindsight = Hindsight(compute_reward=lambda achieved, goal, info: goal[:, 0], share=1.0)
    buffer = NStepBuffer(hindsight=hindsight, seed=0)
    for t in range(20):
        obs, next_obs = ({"achieved_goal": [[1.0 * at]], "desired_goal": [[-1.0]]} for at in (t, t + 1))
        buffer.add(obs, [t], [-1.0], next_obs, [False], [False])
    batch = buffer.sample(32, Streams(NStep(1, 0.5), again=Stream(NStep(1, 0.9))))
    assert len(batch.returns.unique()) > 3
    assert torch.equal(batch.returns, batch.streams["again"].returns)


def test_repeated_draws_stack_the_streams():
    buffer = feed(NStepBuffer(), range(9), cost=[2.0 * step for step in range(9)])
    batch = buffer.draw(Draw(4, Streams(NStep(1, 0.5), cost=Stream(ReturnToGo(0.0), Info("cost"))), repeat=3))
    assert batch.time.shape == (3, 4)
    assert torch.equal(batch.streams["cost"].returns, 2 * batch.returns)


class OneValue:
    def value(self, obs, state):
        return obs[:, 0]


def with_stream(*arguments, **options):
    return Streams(NStep(1, 0.5), cost=Stream(*arguments, **options))


def two_rewards(buffer):
    return feed(buffer, [[1, 2]] * 3)


def with_demonstrations():
    buffer = NStepBuffer()
    buffer.add_demonstrations([episode([1, 1])])
    return feed(buffer, [1], cost=[1.0])


shared = Normalize("reward", running=True)
REFUSALS = {
    "must be a Stream": lambda: Streams(NStep(1, 0.5), cost=NStep(1, 0.5)),
    "one estimator": lambda: Stream(Streams(NStep(1, 0.5))),
    "entry of a vector": lambda: Stream(NStep(1, 0.5), 0.5),
    "does not apply to ReturnToGo": lambda: Stream(ReturnToGo(), episodic=False),
    "share a transform": lambda: Streams(NStep(1, 0.5, [shared]), cost=Stream(NStep(1, 0.5, [shared]))),
    "GAE works only with": lambda: feed(SequenceBuffer(length=1), [1]).sample(1, with_stream(GAE(0.5, 0.5))),
    "whole rollouts": lambda: feed(NStepBuffer(), [1]).sample(1, with_stream(MonteCarlo(0.5))),
    "Did you mean costs": lambda: feed(NStepBuffer(), [1], costs=[1]).sample(1, with_stream(NStep(1, 1), Info("cost"))),
    r"agent with cost\(steps\)": lambda: feed(NStepBuffer(), [1]).sample(1, with_stream(NStep(1, 1), "cost")),
    r"must give a tensor \[1, 4\]": lambda: feed(NStepBuffer(), [1]).sample(4, with_stream(NStep(1, 1), lambda s: 1)),
    "which has 2": lambda: two_rewards(NStepBuffer()).sample(1, with_stream(NStep(1, 1), 2)),
    "dict by stream, with 'cost'": lambda: feed(RolloutBuffer(), [1]).sample(1, with_stream(GAE(1, 1)), OneValue()),
    "needs a last axis of 2": lambda: two_rewards(RolloutBuffer()).sample(1, GAE(1, 1), OneValue()),
    "statistics of one reward": lambda: two_rewards(RolloutBuffer()).sample(1, GAE(1, 1, [ScaleByReturn(1)])),
    "cross_episodes": lambda: feed(NStepBuffer(), [1]).read([0], with_stream(NStep(1, 1), episodic=False), length=2),
    "demonstrations do not hold": lambda: with_demonstrations().sample(1, with_stream(NStep(1, 1), Info("cost"))),
    "the checkpoint has": lambda: with_stream(NStep(1, 1)).load_state_dict(Streams(NStep(1, 1)).state_dict()),
    "had streams": lambda: NStep(1, 1).load_state_dict(Streams(NStep(1, 1)).state_dict()),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_work_is_refused(message):
    with pytest.raises(SettingError, match=message):
        REFUSALS[message]()
