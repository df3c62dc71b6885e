from functools import partial

import numpy as np
import pytest
import torch
from reference import STORAGES
from toys import Probe, fit

from rl_data import (
    Draw,
    Hindsight,
    NStep,
    NStepBuffer,
    Prioritized,
    ReturnToGo,
    RLDataModule,
    SequenceBuffer,
    SettingError,
)
from rl_data.collect.tasks import BitFlip


def matches(achieved, goal, info):
    return (achieved == goal)[:, 0]


def filled(episodes, strategy, capacity=20, goal=99, terminates=False, kind=NStepBuffer, **storage):
    hindsight = Hindsight(strategy, 1, lambda *goals: matches(*goals) - 1.0, matches if terminates else None)
    buffer = kind(capacity, hindsight=hindsight, seed=0, **storage)
    for reached in episodes:
        states = [{"achieved_goal": [[place]], "desired_goal": [[goal]]} for place in reached]
        for t in range(len(reached) - 1):
            last = t == len(reached) - 2
            reward = [(reached[t + 1] == goal) - 1]
            buffer.add(states[t], [0], reward, states[t + 1], [last and terminates], [last and not terminates])
    return buffer


def rows(buffer, n=1):
    """Each distinct (place, goal, return, discount, next place)."""
    batch = buffer.sample(500, NStep(n, 0.5)).to("cpu")
    assert np.array_equal(batch.obs["desired_goal"], batch.next_obs["desired_goal"])
    fields = *batch.obs.values(), batch.returns, batch.discount, batch.next_obs["achieved_goal"]
    return set(zip(*(field.flatten().tolist() for field in fields), strict=True))


@pytest.mark.parametrize("storage", STORAGES, ids=str)
def test_final(storage):
    assert rows(filled([[3, 5, 8]], "final", **storage)) == {(3, 8, -1, 0.5, 5), (5, 8, 0, 0.5, 8)}


@pytest.mark.parametrize("strategy, goals", [("future", {22, 23}), ("episode", {21, 22, 23}), ("final", {23})])
def test_goals_come_from_the_episode_across_the_wrap(strategy, goals):
    buffer = filled([[0, 1, 2, 3, 4], [20, 21, 22, 23], [30, 31]], strategy, capacity=5)
    assert {row[1] for row in rows(buffer) if row[0] == 21} == goals
    assert {row[1] for row in rows(buffer) if row[0] == 3} == {4}


def test_windows_end_where_the_new_goal_is_reached():
    found = {row for row in rows(filled([[1, 2, 3, 4]], "future", goal=4, terminates=True), n=3) if row[0] == 1}
    assert found == {(1, 2, 0, 0, 2), (1, 3, -1, 0, 3), (1, 4, -1.5, 0, 4)}


def test_reaching_the_old_goal_is_no_end_but_a_failure_still_is():
    assert (2, 2, -1, 0.5, 3) in rows(filled([[1, 2, 3]], "episode", goal=3, terminates=True))
    assert (2, 2, -1, 0, 3) in rows(filled([[1, 2, 3]], "episode", goal=99, terminates=True))


def test_the_store_keeps_the_real_goal():
    buffer = filled([[3, 5]], "final")
    rows(buffer)
    buffer.hindsight = None
    assert rows(buffer) == {(3, 99, -1, 0.5, 5)}


def test_a_function_that_gives_one_answer_is_asked_for_each_row():
    buffer = filled([[1, 2, 3, 4]], "future", goal=4, terminates=True)
    expected = rows(buffer, n=3)
    buffer.hindsight.compute_terminated = lambda achieved, goal, info: bool(np.all(achieved == goal))
    assert rows(buffer, n=3) == expected


# Sequences

EPISODES = [[1, 2, 3, 2, 4, 5, 6], [11, 12, 13]]


def expected_column(reached, start, goal, burn_in, length, terminates, n=2):
    """Row by row: the place, goal, reward, terminated, mask, return, discount, next place and return to go."""
    last = len(reached) - 2
    if terminates:
        last = next((t for t in range(start, last) if reached[t + 1] == goal), last)
    # The stored episode ends in a failure, which stays one under any goal.
    rewards = [float(place == goal) - 1 for place in reached[1 : last + 2]]
    end = min(last, start + length + n - 2)
    column = []
    for t in range(start - burn_in, start + length + n):
        if t < 0 or t > end:
            column.append((reached[t], goal, 0, 0, 0, 0, 0, None, 0) if t == end + 1 else (0,) * 7 + (None, 0))
            continue
        window = rewards[t : min(t + n, end + 1)]
        returns = sum(0.5**k * reward for k, reward in enumerate(window))
        discount = 0 if terminates and t + len(window) - 1 == last else 0.5 ** len(window)
        flags = terminates and t == last, start <= t < start + length
        column.append(
            (reached[t], goal, rewards[t], *flags, returns, discount, reached[t + len(window)], sum(rewards[t:]))
        )
    return column


def starts_and_goals(batch, burn_in):
    for column, index in enumerate(batch.index.tolist()):
        reached, start = (EPISODES[0], index) if index < 6 else (EPISODES[1], index - 6)
        yield column, reached, start, batch.obs["desired_goal"][burn_in, column].item()


@pytest.mark.parametrize("storage", STORAGES[::2], ids=str)
@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize("burn_in, length", [(2, None), (0, 3)], ids=["sequence_buffer", "draw"])
def test_a_sequence_gets_one_goal(storage, terminates, strategy, burn_in, length):
    kind = NStepBuffer if length else partial(SequenceBuffer, length=3, burn_in=2, overlap=2)
    buffer = filled(EPISODES, strategy, terminates=terminates, kind=kind, **storage)
    batch = buffer.draw(Draw(600, NStep(2, 0.5), length=length))
    places, goals = (batch.obs[key][..., 0] for key in ("achieved_goal", "desired_goal"))
    fields = places, goals, batch.reward, batch.terminated, batch.mask, batch.returns, batch.discount
    served = torch.stack([field.float() for field in (*fields, places.gather(0, batch.next_index))], -1)
    found = {}
    for column, reached, start, goal in starts_and_goals(batch, burn_in):
        found.setdefault((tuple(reached), start), set()).add(goal)
        expected = expected_column(reached, start, goal, burn_in, 3, terminates)
        assert batch.valid[:, column].tolist() == [bool(row[0]) for row in expected]
        for row, wanted in zip(served[:, column].tolist(), expected, strict=True):
            assert row[:7] == list(wanted[:7]) and wanted[7] in (None, row[7])
    assert len(found) == 8
    for (reached, start), goals in found.items():
        assert goals == set(reached[{"future": start + 1, "final": -1, "episode": 1}[strategy] :])


@pytest.mark.parametrize("terminates", [False, True])
def test_a_return_to_go_follows_the_goal_of_its_sequence(terminates):
    batch = filled(EPISODES, "future", terminates=terminates).draw(Draw(200, ReturnToGo(), length=2))
    for column, reached, start, goal in starts_and_goals(batch, 0):
        expected = expected_column(reached, start, goal, 0, 2, terminates, n=1)
        assert batch.returns[:, column].tolist() == [row[8] for row in expected]


def test_errors_after_the_new_end_of_a_sequence_count_for_nothing():
    kind = partial(SequenceBuffer, length=3, overlap=2, sampler=Prioritized(1, 1, eps=1e-9, eta=0))
    buffer = filled(EPISODES, "future", terminates=True, kind=kind)
    batch = buffer.sample(300, NStep(1, 1))
    buffer.update_priorities(batch.index, torch.where(batch.mask, 2.0, 50.0), mask=batch.mask)
    assert buffer.sample(300, NStep(1, 1)).weight.min() == pytest.approx(1)


def test_sequences_across_episodes_come_as_they_are_stored():
    batch = filled(EPISODES, "final").draw(Draw(20, length=3, cross_episodes=True))
    assert batch.obs["desired_goal"].unique().tolist() == [99]
    with pytest.raises(SettingError, match="excludes cross_episodes"):
        SequenceBuffer(cross_episodes=True, hindsight=Hindsight())


def test_a_run_from_before_sequences_were_relabelled_goes_on_as_it_was():
    buffer = filled(EPISODES, "final")
    state = buffer.state_dict()
    del state["relabels_draws"]
    for _ in range(2):
        buffer.load_state_dict(state)
        assert buffer.draw(Draw(50, length=2)).obs["desired_goal"][0].unique().tolist() == [99]
        assert buffer.draw(Draw(50)).obs["desired_goal"].unique().tolist() == [6, 13]
        state = buffer.state_dict()


def test_a_run_relabels_sequences_with_the_rewards_of_its_environment():
    class Flipping(Probe):
        def act(self, obs, state, explore):
            return torch.randint(4, (len(obs["achieved_goal"]),))

        def training_step(self, batch, batch_idx):
            return {"loss": super().training_step(batch, batch_idx), "priority": batch.returns}

    buffer = SequenceBuffer(99, 4, sampler=Prioritized(), hindsight=Hindsight("final", 1))
    fit(agent := Flipping(), RLDataModule(partial(BitFlip, 4), buffer, NStep(1, 1), total_steps=40, collect_steps=20))
    for batch in agent.batches:
        reached = (batch.obs["achieved_goal"] == batch.obs["desired_goal"]).all(-1).gather(0, batch.next_index)
        assert torch.equal((batch.reward == 0)[batch.mask], reached[batch.mask]) and reached[batch.mask].any()
