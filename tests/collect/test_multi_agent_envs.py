"""Several agents: what is served equals each agent's own diary."""

from functools import partial

import numpy as np
import pettingzoo
import pytest
import torch
from game_toys import Crowd, Duel, Scripted, Table, Watcher, Watchers, own_obs, value_of
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from marks import fewer_examples
from reference import COMPRESSED, STORAGES, nstep_of, seeds
from toys import fit

from rl_data import (
    GAE,
    EpisodeBuffer,
    MonteCarlo,
    NStep,
    NStepBuffer,
    RLDataModule,
    RolloutBuffer,
    SequenceBuffer,
    nest,
)
from rl_data.collect.envs import EnvRecipe

pytestmark = pytest.mark.filterwarnings("error:env's last")
TWO_GROUPS = {"few": ["agent_1"], "many": ["agent_2", "agent_0"]}
casts = st.fixed_dictionaries(
    {"death": st.sampled_from([0.0, 0.1, 0.5]), "birth": st.sampled_from([0.1, 0.9]), "limit": st.integers(1, 12)}
)
games = st.fixed_dictionaries(
    {
        "kind": st.sampled_from([Crowd, Table]),
        "cast": casts,
        "seed": seeds,
        "num_envs": st.integers(1, 3),
        "groups": st.sampled_from([None, TWO_GROUPS]),
        "global_state": st.booleans(),
        "autoreset": st.sampled_from([None, "same_step", "disabled"]),
    }
)


def play(buffer, estimator, kind, cast, autoreset=None, counts=False, steps=48, **options):
    """The run, its agent, and each life's finished steps."""
    lives = []
    torch.manual_seed(0)
    env = EnvRecipe(partial(kind, lives=lives, **cast), autoreset=autoreset)
    schedule = {"total_steps": steps * options["num_envs"], "collect_steps": 8, "batch_size": 16}
    data = RLDataModule(env, buffer, estimator, **schedule | options)
    agent = Watchers(counts) if options.get("groups") else Watcher(counts)
    fit(agent, data)
    finished = [[step for step in life if step.next_obs] for life in lives]
    return data, agent, [life for life in finished if life]


def places(lives):
    return {step.obs: (life, t) for life in lives for t, step in enumerate(life)}


def key(obs, *at):
    return tuple(own_obs(obs)[at].tolist())


def batches_of(agent):
    return [each for batch in agent.batches for each in (batch.values() if isinstance(batch, dict) else [batch])]


@given(games, st.sampled_from(STORAGES + COMPRESSED), st.integers(1, 4))
def test_n_step_rows_follow_each_agent_alone(game, storage, n):
    data, _, lives = play(NStepBuffer(1000, **storage), NStep(n, 0.5), **game)
    where = places(lives)
    assert sum(map(len, data.buffers.values())) == len(where)
    for name, buffer in data.buffers.items():
        if not len(buffer):
            continue
        batch = buffer.sample(128, NStep(n, 0.5)).to("cpu")
        members = (game["groups"] or {"agents": ["agent_0", "agent_1", "agent_2"]})[name]
        for row in range(128):
            life, t = where[key(batch.obs, row)]
            window = life[t : t + n]
            returns, discount, next_obs = nstep_of(window, 0.5)
            assert (batch.returns[row], batch.discount[row], batch.action[row]) == (returns, discount, life[t].action)
            assert key(batch.next_obs, row) == next_obs
            assert members[batch.extras["agent"][row]] == f"agent_{life[t].obs[1]:.0f}"
            if game["global_state"]:
                assert key(batch.obs["state"], row) == life[t].state
                assert key(batch.next_obs["state"], row) == window[-1].next_state


@fewer_examples(2)
@given(games, st.sampled_from(STORAGES[::2]))
def test_a_round_serves_each_step_once_with_its_own_agents_advantage(game, storage):
    _, agent, lives = play(RolloutBuffer(**storage), GAE(0.5, 0.5), **game)
    where = places(lives)
    rounds = {}
    served = [(batch, row) for batch in batches_of(agent) for row in range(len(batch.returns))]
    assert sorted(key(batch.obs, row) for batch, row in served) == sorted(where)
    per_round = agent.trainer.datamodule.rounds.schedule.batches_per_round * (2 if game["groups"] else 1)
    for number, batch in enumerate(batches_of(agent)):
        rounds |= {key(batch.obs, row): number // per_round for row in range(len(batch.returns))}
    for batch, row in served:
        life, t = where[key(batch.obs, row)]
        window = [step for step in life[t:] if rounds[step.obs] == rounds[life[t].obs]]
        deltas = [
            step.reward + 0.5 * (not step.terminated) * value_of(np.array(step.next_obs)) - value_of(np.array(step.obs))
            for step in window
        ]
        assert batch.advantage[row] == pytest.approx(sum(0.25**k * delta for k, delta in enumerate(deltas)), abs=1e-4)
        if game["global_state"]:
            assert key(batch.obs["state"], row) == life[t].state
            assert key(batch.next_obs["state"], row) == life[t].next_state


@fewer_examples(3)
@given(games)
def test_whole_episodes_are_each_agents_own(game):
    _, agent, lives = play(EpisodeBuffer(), MonteCarlo(0.5), **game)
    where = places(lives)
    for batch in batches_of(agent):
        for row in range(len(batch.returns)):
            life, t = where[key(batch.obs, row)]
            assert life[-1].ends
            returns, discount, last = nstep_of(life[t:], 0.5)
            assert batch.returns[row] == pytest.approx(returns + discount * value_of(np.array(last)))


@fewer_examples(2)
@given(games, st.sampled_from(STORAGES))
def test_sequences_and_recurrent_states_keep_to_one_life(game, storage):
    buffer = SequenceBuffer(1000, length=3, overlap=2, burn_in=0, **storage)
    _, agent, lives = play(buffer, NStep(1, 0.5), counts=True, **game)
    where = places(lives)
    for batch in batches_of(agent):
        for column in range(batch.mask.shape[1]):
            life, t = where[key(batch.obs, 0, column)]
            assert batch.state[column] == t
            window = life[t : t + 3]
            assert batch.mask[:, column].sum() == len(window)
            assert batch.returns[: len(window), column].tolist() == [step.reward for step in window]
            seen = [key(batch.obs, row, column) for row in range(len(window) + 1)]
            assert seen == [*(step.obs for step in window), window[-1].next_obs]


@fewer_examples(2)
@given(casts, seeds, st.sampled_from(STORAGES), st.booleans())
def test_a_teams_row_has_everyone_who_was_present(cast, seed, storage, global_state):
    lives = []
    env = partial(Crowd, lives=lives, **cast)
    options = {"num_envs": 2, "seed": seed, "teams": True, "global_state": global_state, "info_keys": ["cost"]}
    data = RLDataModule(env, NStepBuffer(500, **storage), NStep(1, 0.5), total_steps=80, collect_steps=20, **options)
    fit(Watcher(choose=lambda obs: torch.randint(4, obs["present"].shape)), data)
    teams = {}
    for step in (step for life in lives for step in life):
        teams.setdefault(step.state, {})[int(step.obs[1])] = step
    assert len(data.buffer) == len(teams) == 80
    batch = data.buffer.sample(128, NStep(1, 0.5)).to("cpu")
    for row in range(128):
        episode, _, t = batch.obs["obs"][row].amax(0).tolist()
        team = teams[episode, t]
        assert batch.returns[row] == sum(step.reward for step in team.values())
        for agent in range(3):
            step = team.get(agent)
            assert batch.obs["present"][row, agent] == (step is not None)
            assert key(batch.obs, row, agent) == (step.obs if step else (0, 0, 0))
            assert batch.extras["rewards"][row, agent] == (step.reward if step else 0)
            assert batch.extras["cost"][row, agent] == (step.cost if step else 0)
            assert not step or batch.action[row, agent] == step.action
        later = set(teams.get((episode, t + 1), ()))
        if later or (all(step.ends for step in team.values()) and t + 1 >= cast["limit"]):
            with_value = later or {agent for agent, step in team.items() if not step.terminated}
            assert set(batch.next_obs["present"][row].nonzero()[:, 0].tolist()) == with_value
            assert batch.discount[row] == (0.5 if with_value else 0)
        if global_state:
            assert key(batch.next_obs["state"], row) == (episode, t + 1)


@pytest.mark.parametrize("storage", STORAGES + COMPRESSED[:1])
def test_the_global_state_is_held_once_a_step_and_outlives_no_step(storage):
    cast = {"agents": 8, "death": 0.02, "birth": 0.5, "limit": 30}
    buffer = NStepBuffer(16 * 100, **storage)
    data, _, lives = play(buffer, NStep(2, 0.5), Crowd, cast, steps=600, num_envs=2, global_state=True)
    assert len(buffer) == 1600
    assert len(buffer.state_dict()["live"]["store"]["shared"]["table"]["__array__"]) < 500
    where = places(lives)
    copy = NStepBuffer(1600)
    copy.load_state_dict(data.buffer.state_dict())
    for batch in (buffer.sample(2000, NStep(2, 0.5)).to("cpu"), copy.sample(2000, NStep(2, 0.5))):
        for row in range(2000):
            life, t = where[key(batch.obs, row)]
            assert key(batch.obs["state"], row) == life[t].state
            assert key(batch.next_obs["state"], row) == life[t : t + 2][-1].next_state


def test_each_agent_has_its_own_info_and_the_metrics_are_by_team_and_group():
    cast = {"death": 0.1}
    options = {"num_envs": 1, "groups": TWO_GROUPS, "info_keys": ["cost"], "total_steps": 64, "collect_steps": 64}
    reports = []
    lives = []
    data = RLDataModule(partial(Crowd, lives=lives, **cast), NStepBuffer(500), NStep(1, 0.5), **options)
    data.metrics.publish = reports.append
    fit(Watchers(), data)
    where = places(lives)
    for buffer in data.buffers.values():
        batch = buffer.sample(64, NStep(1, 0.5))
        costs = [life[t].cost for life, t in (where[key(batch.obs, row)] for row in range(64))]
        assert batch.extras["cost"].tolist() == costs and any(costs)
    episodes = {}
    for life in filter(None, lives):
        life[0].reward += 9 * (life[0].obs[2] > 0)  # What it got at its birth is in no step, but is logged.
        episodes.setdefault(life[0].obs[0], []).extend(life)
    logged = [report for report in reports if "train/return" in report]
    assert len(logged) > 4
    for report, steps in zip(logged, episodes.values(), strict=False):
        assert report["train/return"] == sum(step.reward for step in steps)
        assert report["train/length"] == max(step.obs[2] for step in steps) + 1
        assert report["train/few_return"] == sum(step.reward for step in steps if step.obs[1] == 1)
        assert report["train/many_return"] == sum(step.reward for step in steps if step.obs[1] != 1) / 2


# Cases that can be checked on paper. Gamma is 0.5.


def rows_after(env, steps, n=1, agent=None, **options):
    """By observation: the return, the discount and the next observation."""
    data = RLDataModule(env, NStepBuffer(100), NStep(n, 0.5), total_steps=steps, collect_steps=steps, **options)
    fit(agent or Watcher(choose=lambda obs: torch.zeros(2, dtype=torch.long)), data)
    batch = data.buffer.sample(500, NStep(n, 0.5))

    def seen(obs, row):
        parts = {name: obs[name] for name in obs if name != "action_mask"} if isinstance(obs, dict) else obs
        return tuple(torch.cat([leaf[row].flatten() for leaf in nest.leaves(parts)]).tolist())

    rows = {seen(batch.obs, i): (batch.returns[i], batch.discount[i], seen(batch.next_obs, i)) for i in range(500)}
    assert len(rows) == len(data.buffer)
    return rows


def test_one_agent_terminates_while_the_other_goes_on():
    script = [{"a": (2, "terminated"), "b": (1, None)}, {"b": (1, None)}, {"b": (1, None)}]
    rows = rows_after(partial(Scripted, script), 3, n=3)
    assert rows.keys() == {(0, 0), (1, 0), (1, 1), (1, 2)}
    assert rows[0, 0][:2] == (2, 0)
    assert rows[1, 0] == (1.75, 0.125, (1, 3))


def test_an_agent_that_joins_late_first_acts_on_the_observation_that_it_came_with():
    script = [{"a": (1, None)}, {"a": (1, None), "b": (7, None)}, {"a": (1, None), "b": (3, None)}]
    rows = rows_after(partial(Scripted, script, first=["a"]), 3)
    assert {obs: row for obs, row in rows.items() if obs[0] == 1} == {(1, 2): (3, 0.5, (1, 3))}


def test_an_agent_that_vanishes_is_truncated_and_bootstraps():
    script = [{"a": (2, "vanishes"), "b": (1, None)}, {"b": (1, None)}]
    assert rows_after(partial(Scripted, script), 2, n=3)[0, 0] == (2, 0.5, (0, 1))


def test_a_truncated_step_bootstraps_from_the_state_before_the_reset():
    script = [{"a": (1, None), "b": (1, None)}, {"a": (1, "truncated"), "b": (1, "truncated")}]
    assert rows_after(partial(Scripted, script), 2, global_state=True)[1, 1, 101] == (1, 0.5, (1, 2, 102))


def first_legal(obs):
    return obs["action_mask"].argmax(1)


def test_a_turn_has_the_rewards_of_the_others_moves_and_is_discounted_once():
    rows = rows_after(Duel, 4, agent=Watcher(choose=first_legal))
    assert rows[0, 0] == (3, 0.5, (0, 2))
    assert rows[1, 1] == (3, 0.5, (1, 3))  # What it got before its first move belongs to no step.
    assert rows[0, 2][:2] == (3, 0)
    assert rows[1, 3][:2] == (1, 0)
    assert len(rows) == 4


def test_a_turn_whose_reward_is_not_the_sum_since_the_last_one_is_refused():
    class Forgetful(Duel):
        def step(self, action):
            mover, before = self.agent_selection, dict(self._cumulative_rewards)
            super().step(action)
            if action is not None:
                self._cumulative_rewards[mover] += before[mover]

    with pytest.raises(ValueError, match=r"set _cumulative_rewards\[agent\] = 0"):
        rows_after(Forgetful, 4, agent=Watcher(choose=first_legal))


def test_a_mask_in_info_may_be_a_tuple_of_unequal_parts():
    class Pairs(Scripted):
        def action_space(self, agent):
            return spaces.MultiDiscrete([2, 3])

        def reset(self, seed=None, options=None):
            return super().reset()[0], {"a": {"action_mask": (np.array([0, 1]), np.array([1, 0, 1]))}}

    env = partial(Pairs, [{"a": (1, "terminated")}], first=["a"])
    data = RLDataModule(env, NStepBuffer(100), NStep(1, 0.5), total_steps=1)
    fit(Watcher(choose=lambda obs: torch.ones(2, 2, dtype=torch.long)), data)
    assert data.buffer.sample(1, NStep(1, 0.5)).obs["action_mask"].tolist() == [[0, 1, 1, 0, 1]]


@pytest.mark.parametrize("storage", STORAGES)
def test_replay_draws_each_step_alike_however_uneven_the_lanes(storage):
    script = [{"a": (0, None), "b": (1, "terminated")}, *[{"a": (0, None)}] * 18]
    data = RLDataModule(
        partial(Scripted, script), NStepBuffer(100, **storage), NStep(1, 0.5), total_steps=19, collect_steps=19
    )
    fit(Watcher(choose=lambda obs: torch.zeros(2, dtype=torch.long)), data)
    assert data.buffer.sample(20_000, NStep(1, 0.5)).returns.mean().item() == pytest.approx(1 / 20, abs=0.01)


def test_the_loser_of_tic_tac_toe_gets_the_last_reward():
    moves = iter([0, 3, 1, 4, 2])
    env = partial(pettingzoo.make, "aec", "classic/tictactoe-v3")
    data = RLDataModule(env, NStepBuffer(100), NStep(1, 0.5), total_steps=5, collect_steps=5)
    fit(Watcher(choose=lambda obs: torch.full((2,), next(moves))), data)
    x, o = data.buffer.episodes()
    assert (x["actions"].tolist(), x["rewards"].tolist()) == ([0, 1, 2], [0, 0, 1])
    assert (o["actions"].tolist(), o["rewards"].tolist()) == ([3, 4], [0, -1])
    assert (x["terminations"].tolist(), o["terminations"].tolist()) == ([False, False, True], [False, True])
    assert o["observations"]["action_mask"][:2].sum(1).tolist() == [8, 6]
