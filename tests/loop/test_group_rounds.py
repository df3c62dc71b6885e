"""Groups of environments that share a seed, and `GroupRelative`, against sums in plain Python."""

import random
import statistics
from functools import partial

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from game_toys import Crowd
from group_toys import Quiz, Speller, grouped
from resuming import assert_same_bits, saving_at
from toys import fit

from rl_data import (
    EpisodeBuffer,
    GroupRelative,
    MonteCarlo,
    NStepBuffer,
    RLDataModule,
    RolloutBuffer,
    SettingError,
    Stream,
    Streams,
)
from rl_data.collect.envs import EnvRecipe
from rl_data.collect.hover import Hover
from rl_data.returns import Scale

slow = partial(pytest.param, marks=pytest.mark.slow)
pytestmark = pytest.mark.filterwarnings("ignore:At a terminal step")
POOL = EnvRecipe(Quiz, vector="pool", workers=2)


def expected_rows(calls, size=3, std=True, drop_equal=False):
    """The rows `(call, lane, prompt, time, advantage, return)` of each round, from the agent's record of its calls.

    It plays each lane's actions by `Quiz`'s rules, and knows nothing of the buffer.
    """
    rounds = []
    number = 0
    while number < len(calls):
        prompts = calls[number]["prompt"]
        assert all(prompt == prompts[lane // size * size] for lane, prompt in enumerate(prompts))
        episodes = []
        for lane, prompt in enumerate(prompts):
            actions = [call["action"][lane] for call in calls[number : number + Quiz.LIMIT]]
            actions = actions[: actions.index(0) + 1] if 0 in actions else actions
            episodes.append([Quiz.pay(prompt, action) for action in actions])
        played = calls[number : number + max(map(len, episodes))]
        assert len({call["version"] for call in played}) == 1
        rows = []
        for lane, rewards in enumerate(episodes):
            totals = [sum(each) for each in episodes[lane // size * size :][:size]]
            advantage = (sum(rewards) - statistics.mean(totals)) / (statistics.pstdev(totals) + 1e-8 if std else 1)
            if not drop_equal or len(set(totals)) > 1:
                rows += [(number + t, lane, prompts[lane], t, advantage, sum(rewards[t:])) for t in range(len(rewards))]
        rounds.append({"rows": rows, "steps": sum(map(len, episodes)), "totals": list(map(sum, episodes))})
        number += len(played)
    return rounds


def assert_served(calls, rows, passes=1, **rules):
    rounds = expected_rows(calls, **rules)
    expected = sorted([row for each in rounds for row in each["rows"]] * passes)
    np.testing.assert_allclose(sorted(rows), expected, atol=1e-5)
    return rounds


@pytest.mark.parametrize("storage", ["ram", "device"])
@pytest.mark.parametrize("length", [None, 2])
@pytest.mark.parametrize("rules", [{}, {"std": False}, {"drop_equal": True}], ids=str)
def test_served_rows(storage, length, rules):
    agent, data = grouped(GroupRelative(**rules), {"storage": storage, "length": length, "recompute": True}, passes=2)
    fit(agent, data)
    rounds = assert_served(agent.calls, agent.rows, 2, **rules)
    assert data.env_steps == sum(each["steps"] for each in rounds)
    assert data.env_steps - rounds[-1]["steps"] < 150 <= data.env_steps
    assert max(agent.sizes) <= 5
    assert any(len(each["rows"]) < each["steps"] for each in rounds) == ("drop_equal" in rules)
    assert data.metrics.latest["train/return"] == pytest.approx(statistics.mean(rounds[-1]["totals"]))


@pytest.mark.parametrize(
    "env", [EnvRecipe(Quiz, autoreset="same_step"), EnvRecipe(Quiz, autoreset="disabled"), slow(POOL)]
)
def test_every_way_of_stepping_serves_the_same(env):
    plain, data = grouped()
    fit(plain, data)
    other, data = grouped(env=env)
    fit(other, data)
    assert other.rows == plain.rows


def test_an_environment_gets_only_seeded_resets_and_the_steps_that_count():
    made = []
    agent, data = grouped(env=lambda: made.append(Quiz()) or made[-1])
    fit(agent, data)
    assert sum(env.steps for env in made) == data.env_steps
    seeds = [env.seeds for env in made if env.seeds]
    assert seeds[0] == seeds[1] == seeds[2] and seeds[3] == seeds[4] == seeds[5]
    assert len({*seeds[0], *seeds[3]} - {None}) == 2 * (len(expected_rows(agent.calls)) + 1)


def test_a_round_with_nothing_to_serve_makes_no_update_and_is_still_evaluated():
    agent, data = grouped(GroupRelative(drop_equal=True), {"group_size": 2}, num_envs=2, eval_every=1, eval_episodes=1)
    fit(agent, data)
    rounds = assert_served(agent.calls, agent.rows, size=2, drop_equal=True)
    assert not all(each["rows"] for each in rounds)
    assert data.metrics.evaluations == len(rounds)


@pytest.mark.filterwarnings("error:The environments could not be restored", "error:This resume is not exact")
@pytest.mark.parametrize("storage", ["ram", "device"])
@pytest.mark.parametrize("env", [partial(Quiz, counts=False), partial(Quiz, drifts=True), slow(POOL)])
def test_a_resume_is_exact(env, storage):
    build = partial(grouped, buffer={"storage": storage}, env=env, passes=2)
    whole, data = build(GroupRelative(drop_equal=True))
    fit(whole, data, callbacks=[saving_at(*range(9, 14))])
    for stop in (9, 11) if env is POOL else range(9, 14):
        resumed, resumed_data = build(GroupRelative(drop_equal=True), torch_seed=1)
        fit(resumed, resumed_data, f"{stop}.ckpt")
        assert_same_bits(whole, resumed)
        assert resumed.rows == whole.rows[sum(whole.sizes[:stop]) :]
        assert resumed_data.env_steps == data.env_steps


def test_a_round_that_an_exception_interrupted_is_played_anew():
    agent, data = grouped()
    agent.fails_within_a_round = True
    with pytest.raises(InterruptedError):
        fit(agent, data)
    assert len(data.buffer)
    agent = Speller()
    with pytest.warns(UserWarning, match="could not be restored"):
        fit(agent, data)
    assert_served(agent.calls, agent.rows)


def test_a_resume_needs_the_same_groups():
    fit(*grouped()).save_checkpoint("run.ckpt")
    with pytest.raises(SettingError, match="group_size is 2, but the checkpoint has 3"):
        fit(*grouped(buffer={"group_size": 2}), "run.ckpt")


@pytest.mark.slow
def test_ranks_make_equally_many_updates_of_their_own_groups():
    agent, data = grouped(total_steps=300)
    fit(agent, data, devices=2, strategy="ddp_spawn")
    first, second = (torch.load(f"rank{rank}.pt") for rank in range(2))
    rounds = [assert_served(rank["calls"], rank["rows"]) for rank in (first, second)]
    assert first["calls"][0]["prompt"] != second["calls"][0]["prompt"]
    assert len(first["sizes"]) == len(second["sizes"]) and len(first["calls"]) != len(second["calls"])
    assert first["env_steps"] == second["env_steps"] == sum(each["steps"] for own in rounds for each in own)

    agent, data = grouped(GroupRelative(drop_equal=True), {"group_size": 2}, num_envs=2, total_steps=300)
    fit(agent, data, devices=2, strategy="ddp_spawn")
    ranks = [torch.load(f"rank{rank}.pt") for rank in range(2)]
    rounds = [expected_rows(rank["calls"], 2, drop_equal=True) for rank in ranks]
    served = [all(each["rows"] for each in both) for both in zip(*rounds, strict=True)]
    for rank, own in zip(ranks, rounds, strict=True):
        expected = [row for each, is_served in zip(own, served, strict=True) if is_served for row in each["rows"]]
        np.testing.assert_allclose(sorted(set(rank["rows"])), sorted(expected), atol=1e-5)
    assert any(served) and not all(served)


def add(buffer, rewards, ended, **extras):
    obs = np.zeros((len(rewards), 1))
    buffer.add(obs, extras.pop("action", [0] * len(rewards)), rewards, obs, ended, [False] * len(rewards), **extras)


@pytest.mark.parametrize("storage", ["ram", "device"])
def test_in_a_loop_of_ones_own_a_round_is_the_oldest_episode_of_each_lane(storage):
    buffer = EpisodeBuffer(group_size=2, storage=storage)
    estimator = GroupRelative(std=False, transforms=[Scale(2.0)])
    add(buffer, [1, 2], [True, False])
    add(buffer, [4, 8], [True, False])
    with pytest.raises(ValueError, match="has not ended an episode"):
        buffer.sample(9, estimator)
    add(buffer, [16, 32], [False, True])
    assert sorted(buffer.sample(9, estimator).advantage.tolist()) == [-41, 41, 41, 41]
    add(buffer, [0, 5], [False, True])
    assert sorted(buffer.sample(9, estimator).advantage.tolist()) == [-1, 1]


def test_totals_that_differ_only_in_their_order_are_equal():
    buffer = EpisodeBuffer(group_size=3)
    for number, rewards in enumerate([[0.1, 0.7, 1e3], [0.7, 1e3, 0.1], [1e3, 0.1, 0.7]]):
        add(buffer, rewards, [number == 2] * 3)
    assert not list(buffer.batches(9, GroupRelative(drop_equal=True)))
    buffer.end_round()
    add(buffer, [0.1] * 3, [True] * 3)
    assert not buffer.sample(9, GroupRelative()).advantage.any()


@pytest.mark.parametrize("storage", ["ram", "device"])
def test_a_whole_answer_has_a_log_prob_for_each_token(storage):
    buffer = EpisodeBuffer(group_size=2, storage=storage)
    tokens = torch.arange(6).view(2, 3)
    for dtype in torch.float32, torch.float64:
        add(buffer, [0, 1], [True, True], action=tokens, log_prob=-tokens.to(dtype))
        batch = buffer.sample(2, GroupRelative())
        torch.testing.assert_close(batch.log_prob, -batch.action.float())
    for action, log_prob in (tokens.float(), torch.zeros(2, 3)), (tokens, torch.zeros(2, 4)):
        with pytest.raises(ValueError, match="log_prob"):
            add(EpisodeBuffer(), [0, 1], [True, True], action=action, log_prob=log_prob)


def test_prompts_that_ignore_the_seed_are_refused():
    class Careless(Quiz):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=random.getrandbits(31))

    with pytest.raises(ValueError, match="first observations differ"):
        fit(*grouped(env=Careless))


REFUSED = {
    "num_envs=7 cannot be divided.*set num_envs=9": {"num_envs": 7},
    "group_size and background": {"background": True},
    "group_size and actors": {"actors": 2},
    "group_size and life_key": {"life_key": "lives"},
    "collect_steps has no effect": {"collect_steps": 4},
    "one by one": {"env": partial(Hover, device="cpu")},
    "reset one by one": {"env": partial(gym.make_vec, "CartPole-v1", 6)},
    "of one agent": {"env": Crowd},
    "group_size of 2 or more": {"buffer": {"group_size": None}},
    "only the first stream": {"estimator": Streams(MonteCarlo(1), other=Stream(GroupRelative(drop_equal=True), 0))},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_work_is_refused_before_any_step(message):
    with pytest.raises(SettingError, match=message):
        _, data = grouped(**REFUSED[message])
        data.check(L.LightningModule())


@pytest.mark.parametrize("buffer", [RolloutBuffer, NStepBuffer])
def test_other_buffers_have_no_groups(buffer):
    with pytest.raises(SettingError, match=r"GroupRelative (works only with buffer=episode|reads whole)"):
        RLDataModule(Quiz, buffer(), GroupRelative(), total_steps=9)
