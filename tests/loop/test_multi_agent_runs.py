"""Several agents in whole runs: resume, groups, opponents, the libraries' own environments, and what is refused."""

import copy
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from game_toys import Crowd, Duel, Scripted, Table, Watcher, Watchers
from gymnasium import spaces
from resuming import assert_same_bits, saving_at
from runs import CONNECT_FOUR, SPEAKER_GROUPS, SPEAKER_LISTENER, SPREAD, STATE, TWO_GROUPS, VMAS, build
from toys import fit

from rl_data import (
    GAE,
    Draw,
    Hindsight,
    Info,
    NStep,
    NStepBuffer,
    Prioritized,
    RLDataModule,
    RolloutBuffer,
    RunError,
    SelfPlay,
    SettingError,
    Stream,
    Streams,
    check_env,
)
from rl_data.agents import DQN, PPO, Groups
from rl_data.collect.envs import EnvRecipe
from rl_data.loop import grouping
from rl_data.returns import Normalize, Scale

pytestmark = pytest.mark.filterwarnings("error:env's last")


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The environments could not be restored", "error:This resume is not exact")
def test_workers_give_the_same_run_and_resume_it():
    whole, data = build("self_play")
    fit(whole, data)
    in_workers, data = build("self_play", env=EnvRecipe(CONNECT_FOUR, vector="async"))
    fit(in_workers, data, callbacks=[saving_at(9)])
    assert_same_bits(whole, in_workers)
    resumed, data = build("self_play", seed=1, env=EnvRecipe(CONNECT_FOUR, vector="async"))
    fit(resumed, data, ckpt_path="9.ckpt")
    assert_same_bits(whole, resumed)


def test_background_collection_loses_no_step_also_across_a_resume():
    def run(lives, **options):
        env = partial(Table, lives=lives)
        schedule = {"total_steps": 96, "num_envs": 2, "collect_steps": 8, "background": True}
        data = RLDataModule(env, NStepBuffer(900), NStep(1, 0.5), **schedule, **TWO_GROUPS)
        agent = Watchers()
        agent.member.choose = lambda obs: obs[:, 2].long() % 4
        fit(agent, data, **options)
        return [[episode["rewards"].tolist() for episode in buffer.episodes()] for buffer in data.buffers.values()]

    lives = []
    stored = run(lives, callbacks=[saving_at(2)])
    paid = [[step.reward for step in life if step.next_obs] for life in lives]
    assert sorted(stored[0] + stored[1]) == sorted(filter(None, paid))
    assert run([], ckpt_path="2.ckpt") == stored


# Groups


@pytest.mark.parametrize("critic_obs", [["state"], ["obs", "state"]])
def test_naming_the_state_for_the_critic_keeps_it_from_the_actor(critic_obs):
    data = RLDataModule(SPREAD, RolloutBuffer(), GAE(0.9, 0.9), total_steps=8, collect_steps=1, **STATE)
    agent = PPO(data.observation_space, data.action_space, critic_obs=critic_obs)
    assert agent.act({"obs": torch.zeros(1, 18)})["action"].shape == (1,)
    assert agent.critic.layers[0].in_features == 54 + 18 * ("obs" in critic_obs)


def test_a_member_of_groups_learns_as_it_would_alone():
    data = RLDataModule(
        SPEAKER_LISTENER,
        RolloutBuffer(),
        GAE(0.9, 0.9),
        total_steps=32,
        collect_steps=32,
        batch_size=8,
        **SPEAKER_GROUPS,
    )
    settings = {"speaker": {"lr": 0.1, "max_grad_norm": 0.01}, "listener": {"lr": 0.02, "final_lr": 0.005}}
    members = {name: PPO(data.observation_space[name], data.action_space[name], **settings[name]) for name in settings}
    alone = copy.deepcopy(members)
    batches = []
    fit(
        Groups(members),
        data,
        callbacks=[L.pytorch.callbacks.LambdaCallback(on_train_batch_start=lambda *given: batches.append(given[2]))],
    )
    assert len(batches) == 4
    for name, rate, norm in ("speaker", 0.1, 0.01), ("listener", 0.005, 0.5):
        optimizer = torch.optim.Adam(alone[name].parameters(), rate, eps=1e-5)
        for batch in batches:
            optimizer.zero_grad()
            alone[name].loss(batch[name])["loss"].backward()
            torch.nn.utils.clip_grad_norm_(alone[name].parameters(), norm)
            optimizer.step()
        torch.testing.assert_close(members[name].state_dict(), alone[name].state_dict(), atol=1e-4, rtol=1e-3)
    assert {"train/speaker/entropy", "train/listener/loss", "train/listener_return"} <= data.metrics.latest.keys()


class ByKey(Watchers):
    """Gives dicts by group under each key, and priorities for one group's draw."""

    def act(self, obs, state, explore):
        return {"action": {name: torch.zeros(len(rows), dtype=torch.long) for name, rows in obs.items()}}

    def training_step(self, batch, batch_idx):
        errors = 1e6 * (batch["many"]["rows"].extras["agent"] == 1)
        return {"loss": super().training_step(batch, batch_idx), "priority": {"many": {"rows": errors}}}


def test_each_group_has_its_own_draws_and_priorities():
    draws = {"rows": Draw(64, NStep(1, 0.5), sampler=Prioritized(alpha=1.0))}
    options = {"total_steps": 16, "collect_steps": 16, "updates": 8, **TWO_GROUPS}
    data = RLDataModule(partial(Crowd, death=0, birth=1), NStepBuffer(99), draws=draws, **options)
    agent = ByKey()
    fit(agent, data)
    assert set(agent.batches[0]["many"]["rows"].obs[:, 1].tolist()) == {0, 2}
    assert set(agent.batches[-1]["many"]["rows"].obs[:, 1].tolist()) == {0}
    assert agent.batches[-1]["few"]["rows"].weight.eq(1).all()


def test_a_stream_is_paid_from_each_agents_info_and_logged_for_the_team():
    lives = []
    estimator = Streams(reward=NStep(1, 0.5), cost=Stream(NStep(1, 0.5), source=Info("cost", default=0.0)))
    env = partial(Crowd, lives=lives, death=0, birth=0, limit=8)
    data = RLDataModule(env, NStepBuffer(99), estimator, total_steps=8, collect_steps=8)
    agent = Watcher()
    fit(agent, data)
    costs = {step.obs: step.cost for life in lives for step in life}
    batch = agent.batches[0]
    assert batch.streams["cost"].returns.tolist() == [costs[tuple(obs)] for obs in batch.obs.tolist()]
    assert data.metrics.latest["train/cost_return"] == sum(costs.values()) > 0


@pytest.mark.filterwarnings("ignore:No step's info has given")
def test_no_discounted_return_is_logged_where_each_agent_has_discounts_of_its_own():
    env = partial(Crowd, death=0, birth=0, limit=2)
    data = RLDataModule(env, NStepBuffer(99), NStep(1, Info("discount", default=0.5)), total_steps=8, collect_steps=8)
    fit(Watcher(), data)
    assert data.metrics.latest["train/length"] == 2
    assert "train/discounted_return" not in data.metrics.latest


PAIR = partial(Scripted, [{"a": (1, None), "b": (8, None)}] * 9)
APART = {"groups": {"a": "a", "b": "b"}, "total_steps": 4, "collect_steps": 4}


def idle_pair():
    agent = Watchers()
    agent.member.choose = lambda obs: torch.zeros(1, dtype=torch.long)
    return agent


@pytest.mark.parametrize(
    ("change", "returns"),
    [
        (lambda data: setattr(data.estimator, "n", 2), 12),
        (lambda data: setattr(data.estimator, "n", lambda run: 1 + run.updates_done), 14),
        (lambda data: data.estimator.transforms.append(Scale(3.0)), 24),
        (lambda data: setattr(data, "estimator", NStep(2, 0.25)), 10),
    ],
)
def test_a_setting_changed_during_the_run_reaches_every_group(change, returns):
    data = RLDataModule(PAIR, NStepBuffer(99), NStep(1, 0.5), updates=3, **APART)
    agent = idle_pair()

    def after_first(trainer, agent, outputs, batch, batch_idx):
        if batch_idx == 0:
            change(data)

    fit(agent, data, callbacks=[L.pytorch.callbacks.LambdaCallback(on_train_batch_end=after_first)])
    assert agent.batches[0]["b"].returns.max() == 8
    assert agent.batches[2]["b"].returns.max() == returns


def test_each_group_keeps_its_own_reward_statistics():
    data = RLDataModule(PAIR, NStepBuffer(99), NStep(1, 0.5, [Normalize("reward", running=True)]), updates=3, **APART)
    agent = idle_pair()
    fit(agent, data)
    for batch in agent.batches[2].values():
        assert batch.returns.abs().max() < 0.1  # Together, 1 and 8 would become -1 and 1.


def test_all_groups_are_paid_by_the_users_own_source_and_not_by_a_copy():
    class Bonus:
        amount = 0.0

        def pay(self, steps):
            return torch.full_like(steps.reward, self.amount)

    bonus = Bonus()
    estimator = Streams(reward=NStep(1, 0.5), bonus=Stream(NStep(1, 0.5), source=bonus.pay))
    data = RLDataModule(PAIR, NStepBuffer(99), estimator, **APART)
    assert list(data.buffers) == ["a", "b"]
    bonus.amount = 3.0
    agent = idle_pair()
    fit(agent, data)
    assert agent.batches[0]["b"].streams["bonus"].returns.unique().tolist() == [3]


def test_a_members_hook_that_would_never_run_is_refused():
    class Hooked(DQN):
        def on_train_batch_end(self, *given):
            pass

    class Passing(Groups):
        def on_train_batch_end(self, *given):
            self.members["a"].on_train_batch_end(*given)

    members = {"a": Hooked(spaces.Box(0, 1, (2,)), spaces.Discrete(2))}
    with pytest.raises(SettingError, match=r"never call Hooked\.on_train_batch_end"):
        Groups(members)
    assert Passing(members).group("a") is members["a"]


@pytest.mark.parametrize(
    ("own", "joint"),
    [
        (spaces.MultiDiscrete([2, 3], start=[1, 0]), spaces.MultiDiscrete([[2, 3]] * 2, start=[[1, 0]] * 2)),
        (spaces.MultiBinary(3), spaces.MultiBinary((2, 3))),
    ],
)
def test_a_teams_choices_stay_choices(own, joint):
    class Choosing(Scripted):
        def action_space(self, agent):
            return own

    env = partial(Choosing, *PAIR.args)
    data = RLDataModule(env, RolloutBuffer(), GAE(0.5, 0.5), teams=True, total_steps=4, collect_steps=4)
    assert data.action_space == joint
    fit(PPO(data.observation_space, data.action_space), data)
    assert all(action in joint for action in data.buffer.steps.action[:, 0].numpy())


# Opponents


class Always(Watcher):
    """Takes the lower or the higher of the two legal actions."""

    def __init__(self, higher):
        super().__init__(choose=lambda obs: obs["action_mask"].argmax(1) + 2 * higher)


@pytest.mark.parametrize(("own", "other", "wins", "draws"), [(1, 0, 1, 0), (0, 1, 0, 0)])
def test_evaluation_plays_each_side_against_the_opponent(own, other, wins, draws):
    env = partial(Duel, own=lambda action: float(action >= 2), other=0.0)
    options = {"total_steps": 8, "num_envs": 3, "eval_every": 8, "eval_episodes": 10, "eval_opponent": Always(other)}
    data = RLDataModule(env, NStepBuffer(99), NStep(1, 0.5), **options)
    fit(Always(own), data)
    found = data.metrics.latest
    assert (found["eval/win_rate"], found["eval/draw_rate"], found["eval/return"]) == (wins, draws, 2 * own)


def test_wins_are_counted_by_seat():
    options = {"total_steps": 8, "num_envs": 4, "eval_every": 8, "eval_episodes": 6, "eval_opponent": "random"}
    data = RLDataModule(partial(Duel, moves=3, other=0.0), NStepBuffer(99), NStep(1, 0.5), **options)
    fit(Always(0), data)
    rates = [data.metrics.latest[f"eval/{name}_rate"] for name in ("win", "first_win", "second_win", "draw")]
    assert rates == [0.5, 1, 0, 0]


def test_a_player_that_is_paid_before_it_ever_moves_has_that_in_its_return():
    # As in poker: the first folds and loses 1, and the second gets 3 without a move.
    options = {"total_steps": 4, "eval_every": 4, "eval_episodes": 2, "eval_opponent": "random"}
    data = RLDataModule(partial(Duel, moves=1, own=-1.0, other=3.0), NStepBuffer(99), NStep(1, 0.5), **options)
    fit(Always(0), data)
    assert [episode["rewards"].tolist() for episode in data.buffer.episodes()] == [[-1]] * 4
    found = data.metrics.latest
    assert (found["train/return"], found["eval/return_min"], found["eval/return_max"]) == (2, -1, 3)


@pytest.mark.parametrize("groups", [None, APART["groups"]])
def test_a_groups_return_counts_only_the_learners_seats(groups):
    env = partial(Scripted, [{"a": (1, "terminated"), "b": (8, "terminated")}])
    options = {"total_steps": 16, "num_envs": 16, "eval_every": 16, "eval_episodes": 2, "eval_opponent": "random"}
    data = RLDataModule(env, NStepBuffer(99), NStep(1, 0.5), self_play=SelfPlay(latest=0.0), groups=groups, **options)
    agent = Watchers() if groups else Watcher()
    (agent.member if groups else agent).choose = lambda obs: torch.zeros(len(obs), dtype=torch.long)
    fit(agent, data)
    found = data.metrics.latest
    for stage in "train", "eval":
        if groups:
            assert (found[f"{stage}/a_return"], found[f"{stage}/b_return"]) == (1, 8)
        else:
            assert 1 < found[f"{stage}/agents_return"] == found[f"{stage}/return"] < 8


def test_the_ranks_share_out_the_sides_of_an_evaluation(monkeypatch):
    options = {"total_steps": 8, "eval_episodes": 2, "eval_opponent": "random"}
    data = RLDataModule(partial(Duel, moves=1, other=0.0), NStepBuffer(99), NStep(1, 0.5), **options)
    monkeypatch.setattr(data.ranks, "gather", lambda played: [played])
    data.ranks.count = 2
    returns = []
    for data.ranks.rank in range(2):
        returns.append(data.evaluate(Always(0)))
    assert returns == [1, 0]


class Signing(Watcher):
    """Its action is the number of its updates, modulo 4, so the diaries show whose weights acted."""

    def act(self, obs, state, explore):
        return {"action": self.weight.long().expand(len(obs)) % 4}


@pytest.mark.parametrize("kind", [Crowd, Table])
def test_the_pool_plays_with_earlier_weights_and_only_the_learners_steps_are_stored(kind):
    lives = []
    env = partial(kind, lives=lives, agents=2, death=0, birth=1, limit=4)
    options = {"total_steps": 1024, "num_envs": 8, "collect_steps": 32, "self_play": SelfPlay(2, 256, latest=0.0)}
    data = RLDataModule(env, NStepBuffer(9999), NStep(1, 0.5), **options)
    fit(Signing(), data)
    stored = {tuple(obs) for episode in data.buffer.episodes() for obs in episode["observations"][:-1].tolist()}
    episodes = {}
    for step in (step for life in lives for step in life):
        episodes.setdefault(step.obs[0], []).append(step)
    lags, seats = set(), set()
    for steps in episodes.values():
        own = [step for step in steps if step.obs in stored]
        others = [step for step in steps if step.obs not in stored]
        assert len({step.obs[1] for step in own}) <= 1
        if own and others:
            assert own[0].obs[1] not in {step.obs[1] for step in others}
            seats.add(own[0].obs[1])
            lags |= {own[0].action - step.action for step in others}
    assert seats == {0, 1}
    assert {0, 1} <= lags <= {0, 1, 2}  # A snapshot that has left the pool plays on until its episodes end.


# The libraries


def test_vmas_rows_equal_those_of_the_bare_simulator_with_worlds_that_end_apart():
    def simulator(num_envs):
        made = VMAS(num_envs=num_envs, continuous_actions=False)
        step, reset = made.step, made.reset

        def reset_apart(**options):
            obs = reset(**options)
            made.steps += torch.arange(num_envs)
            return obs

        def recorded_step(actions):
            before = made.get_from_scenario(True, False, False, False)[0]
            result = step(actions)
            for agent in range(2):
                for world in range(num_envs):
                    row = actions[agent][world].item(), result[1][agent][world].item(), result[0][agent][world].tolist()
                    expected.append((before[agent][world].tolist(), *row, result[2][world].item()))
            return result

        made.step, made.reset = recorded_step, reset_apart
        made.scenario.done = lambda: (made.steps == 4) & (torch.arange(num_envs) == 1)
        return made

    expected, stored = [], []
    data = RLDataModule(simulator, NStepBuffer(999), NStep(1, 0.5), total_steps=36, num_envs=3, collect_steps=12)
    fit(Watcher(), data)
    episodes = list(data.buffer.episodes())
    assert len(data.buffer) == 72
    assert {3, 4, 5} <= {len(episode["rewards"]) for episode in episodes}
    assert sum(episode["terminations"][-1] for episode in episodes) == 6
    for episode in episodes:
        for t, obs in enumerate(episode["observations"][:-1].tolist()):
            row = episode["actions"][t], episode["rewards"][t], episode["observations"][t + 1].tolist()
            stored.append((obs, *row, episode["terminations"][t]))
    assert sorted(stored) == sorted(expected)


# Refusals


def replay(env, agent=None, buffer=None, **options):
    data = RLDataModule(env, NStepBuffer(99) if buffer is None else buffer, NStep(1, 0.5), total_steps=8, **options)
    fit(agent or Watcher(), data)


def broken(**changes):
    """A `Crowd` whose step gives `changes` of the reward or the observation for everyone."""

    class Broken(Crowd):
        def step(self, actions):
            obs, rewards, *rest = super().step(actions)
            given = {"obs": obs, "reward": rewards} | {key: dict.fromkeys(obs, value) for key, value in changes.items()}
            return given["obs"], given["reward"], *rest

    return partial(Broken, death=0)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (SPEAKER_LISTENER, {}, r"cannot share a policy.*'groups=\{group_0:\[speaker_0\],group_1:\[listener_0\]\}'"),
        (SPEAKER_LISTENER, {"groups": {"all": ["speaker_0", "listener_0"]}}, "groups.all must have the same spaces"),
        (Crowd, {"groups": {"a": ["agent_0", "agent1"]}}, "agent1, no agent of env. Did you mean agent_1"),
        (Crowd, {"groups": {"a": ["agent_0"], "b": "agent_0"}}, "names agent_0 twice"),
        (Crowd, {"groups": {"a": ["agent_0"]}}, r"leaves out \[agent_1,agent_2\]"),
        (Crowd, {"groups": ["agent_0"]}, "groups must map names to lists"),
        (Crowd, {"sides": {"all": ["agent_0", "agent_1", "agent_2"]}}, "a side of its own"),
        (Crowd, {"eval_opponent": "best"}, "eval_opponent must be 'random'"),
        (Crowd, {"eval_opponent": L.LightningModule()}, "the opponent, LightningModule, has no act"),
        (Crowd, {"eval_opponent": DQN(spaces.Box(0, np.inf, (3,)), spaces.Discrete(3))}, "the spaces differ: action"),
        (
            Crowd,
            {"eval_opponent": DQN(spaces.Box(0, 1, (3,)), spaces.Discrete(4)), **STATE},
            "kind Box in the opponent",
        ),
        (Crowd, {"teams": True, "self_play": SelfPlay()}, "teams cannot be combined"),
        (Crowd, {"life_key": "lives"}, "life_key needs an environment of one agent"),
        (Crowd, {"buffer": NStepBuffer(99, hindsight=Hindsight())}, "hindsight needs an environment of one agent"),
        (Crowd, {"agent": Watcher(counts=True), **TWO_GROUPS}, r"Watcher needs group\(name\)"),
        (Crowd, {"actors": 2}, "actors need an environment of one agent"),
        (Table, {"teams": True}, "take turns"),
        (Duel, STATE, r"global_state needs env's state\(\)"),
        (VMAS, {"num_envs": 2, "background": True}, "VMAS swaps the global random generators"),
        ("CartPole-v1", STATE, "global_state needs an environment of several agents"),
        ("CartPole-v1", {"eval_opponent": "random"}, "an opponent needs an environment of several agents"),
        (broken(reward=np.nan), {}, "the reward of environment 0 is NaN"),
        (broken(reward=[1, 2]), {}, r"the reward of agent_\d has shape \[2\]"),
        (broken(obs=np.zeros(5)), {}, r"the observation of agent_\d has shape \[5\]"),
        (broken(obs=None), {}, r"no observation for agent_\d"),
        (Crowd, {"agent": Watcher(choose=lambda obs: torch.full((3,), 4))}, r"expected one in Discrete\(4\)"),
    ],
)
def test_what_cannot_work_is_refused_by_name(env, options, message):
    with pytest.raises(SettingError, match=message):
        replay(env, **options)


def test_actions_for_too_few_agents_or_groups_are_refused():
    with pytest.raises(RunError, match="a row for each of the 3 observations"):
        replay(Crowd, Watcher(choose=lambda obs: torch.zeros(1)))
    with pytest.raises(RunError, match=r"a dict by group, with the keys \['few', 'many'\]"):
        replay(Crowd, Watcher(), **TWO_GROUPS)


def test_one_game_cannot_serve_two_copies_and_the_check_of_one_agent_says_so():
    game = Crowd()
    with pytest.raises(SettingError, match="the same object"):
        replay(lambda: game, num_envs=2)
    with pytest.raises(SettingError, match="api_test"):
        check_env(Crowd)


@pytest.mark.parametrize("parts", [(RolloutBuffer, GAE(0.5, 0.5)), (NStepBuffer, NStep(1, 0.5))])
def test_a_run_does_not_wait_for_ever_for_a_group_that_never_comes(monkeypatch, parts):
    monkeypatch.setattr(grouping, "MAX_IDLE_STEPS", 20)
    env = partial(Scripted, [{"a": (1, "terminated")}], first=["a"])
    data = RLDataModule(env, parts[0](), parts[1], total_steps=40, collect_steps=1, groups={"here": "a", "never": "b"})
    agent = Watchers()
    agent.member.choose = lambda obs: torch.zeros(1, dtype=torch.long)
    with pytest.raises(RunError, match="group 'never' has made a step"):
        fit(agent, data)
