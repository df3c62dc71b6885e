import numpy as np
import pytest
from reference import STORAGES

from rl_data import Hindsight, NStep, NStepBuffer


def matches(achieved, goal, info):
    return (achieved == goal)[:, 0]


def filled(episodes, strategy, capacity=20, goal=99, terminates=False, **storage):
    hindsight = Hindsight(strategy, 1, lambda *goals: matches(*goals) - 1.0, matches if terminates else None)
    buffer = NStepBuffer(capacity, hindsight=hindsight, seed=0, **storage)
    for reached in episodes:
        states = [{"achieved_goal": [[place]], "desired_goal": [[goal]]} for place in reached]
        for t in range(len(reached) - 1):
            last = t == len(reached) - 2
            buffer.add(states[t], [0], [-1], states[t + 1], [last and terminates], [last and not terminates])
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
