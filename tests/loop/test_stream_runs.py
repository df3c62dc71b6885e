"""Streams, vector rewards and schedules in whole runs: logs, checkpoints, configs and ranks."""

import re
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import assert_same_weights, metrics, printed, train, train_on_two_ranks
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback
from stream_toys import Toll, three_streams
from toys import Counting, Probe, fit

from examples import ppo_lagrangian, rnd
from rl_data import (
    Anneal,
    Draw,
    Info,
    NStep,
    NStepBuffer,
    ReturnToGo,
    RLDataModule,
    RolloutBuffer,
    SettingError,
    Stream,
    Streams,
    VTrace,
)
from rl_data.agents import DQN, PPO

endless = partial(Counting, length=10**6)


def replay(estimator, total_steps=200, **options):
    """Rounds of 8 batches, which plain n-step sums would draw at once."""
    schedule = {"collect_steps": 200, "updates": 8, "batch_size": 32 if estimator else None}
    return RLDataModule(endless, NStepBuffer(), estimator, total_steps=total_steps, **schedule, **options)


def discounts(agent):
    """Of each batch's whole windows."""
    return [batch.discount.min().item() for batch in agent.batches]


def after_update(number, action):
    def hook(trainer, *_):
        if trainer.datamodule.updates_done == number:
            action(trainer)

    return LambdaCallback(on_train_batch_end=hook)


def save(trainer):
    trainer.save_checkpoint("saved.ckpt")


@pytest.mark.parametrize("n", [Anneal(10, 3, updates=7), lambda run: 10 - run.updates_done], ids=["anneal", "function"])
def test_n_falls_at_each_update(n):
    fit(agent := Probe(), replay(NStep(n, 0.9)))
    assert discounts(agent) == pytest.approx([0.9**n for n in range(10, 2, -1)])


def test_each_draw_and_stream_follows_its_own_schedule():
    class Keeps(Probe):
        def training_step(self, batch, batch_idx):
            self.batches.append([batch["a"].discount.min(), batch["b"].streams["other"].discount.min()])
            return -self.weight

    other = Stream(NStep(1, Anneal(0.5, 0.9, updates=2, period=4)))
    draws = {"a": Draw(32, NStep(Anneal(1, 8, 7), 0.5)), "b": Draw(32, Streams(NStep(1, 0.1), other=other))}
    fit(agent := Keeps(), replay(None, draws=draws))
    expected = [[0.5**n, gamma] for n, gamma in zip(range(1, 9), [0.5, 0.7, 0.9, 0.9] * 2, strict=True)]
    np.testing.assert_allclose(agent.batches, expected, rtol=1e-6)


@given(st.floats(-9, 9), st.floats(-9, 9), st.integers(1, 50), st.none() | st.integers(1, 50), st.integers(0, 200))
def test_anneal_is_a_straight_line(start, end, updates, period, done):
    run = type("Run", (), {"updates_done": done})
    expected = np.interp(done % (period or 10**9), [0, updates], [start, end])
    assert Anneal(start, end, updates, period)(run) == pytest.approx(expected, abs=1e-9)


def test_a_change_applies_to_the_very_next_batch_and_is_saved():
    def change(trainer):
        trainer.datamodule.estimator.n = 9

    fit(agent := Probe(), replay(NStep(10, 0.9)), callbacks=[after_update(2, change), after_update(4, save)])
    assert discounts(agent) == pytest.approx([0.9**10] * 2 + [0.9**9] * 6)
    fit(resumed := Probe(), data := replay(NStep(10, 0.9)), "saved.ckpt")
    assert data.estimator.n == 9
    assert [batch.index.tolist() for batch in resumed.batches] == [batch.index.tolist() for batch in agent.batches[4:]]
    assert discounts(resumed) == discounts(agent)[4:]


def test_a_new_setting_wins_over_the_saved_one_and_over_the_batch_in_hand():
    def save_with_a_batch(trainer, *_):
        if trainer.datamodule.updates_done == 4:
            save(trainer)

    fit(Probe(), replay(NStep(10, 0.9)), callbacks=[LambdaCallback(on_train_batch_start=save_with_a_batch)])
    fit(resumed := Probe(), replay(NStep(2, 0.9)), "saved.ckpt")
    assert discounts(resumed) == pytest.approx([0.81] * 4)


def test_a_schedule_that_was_assigned_is_saved_unless_it_is_a_function():
    run = type("Run", (), {"updates_done": 5})
    for schedule in (Anneal(0.5, 0.9, 10), lambda run: 0.5 + 0.04 * run.updates_done):
        estimator, loaded = NStep(3, 0.99), NStep(3, 0.99)
        estimator.gamma = schedule
        loaded.load_state_dict(estimator.state_dict())
        if not isinstance(schedule, Anneal):
            with pytest.raises(SettingError, match="a checkpoint cannot hold"):
                loaded.follow(run)
            loaded.gamma = schedule
        loaded.follow(run)
        assert loaded.gamma == pytest.approx(0.7)


@pytest.mark.parametrize("name", ["lam", "clip_rho"])
def test_a_setting_of_another_estimator_is_refused(name):
    with pytest.raises(SettingError, match=f"NStep has no {name}"):
        setattr(NStep(3, 0.9), name, 0.5)
    own = type("Own", (NStep,), {})(3, 0.9)
    setattr(own, name, 0.5)
    assert getattr(own, name) == 0.5


def test_a_clip_of_vtrace_can_be_assigned():
    estimator = VTrace(0.9, 0.9)
    estimator.clip_c = 2
    assert estimator.clips == {"clip_rho": 1, "clip_c": 2, "clip_pg_rho": 1}
    with pytest.raises(SettingError, match="clip_rho must be a number above 0"):
        estimator.clip_rho = 0


@pytest.mark.parametrize("name, value", [("n", 9), ("gamma", 0.5), ("lam", 0.5), ("transforms", [])])
def test_a_setting_belongs_to_one_stream(name, value):
    with pytest.raises(SettingError, match=rf"set estimator\['reward'\]\.{name}"):
        setattr(Streams(NStep(3, 0.9)), name, value)


def test_bad_values_are_refused_however_they_come():
    estimator = NStep(3, 0.9)
    for name, value in (("gamma", 1.5), ("n", 0), ("n", 2.5), ("gamma", Anneal(0.9, 1.5, 10))):
        with pytest.raises(SettingError, match=f"{name} must be"):
            setattr(estimator, name, value)
    assert (estimator.n, estimator.gamma) == (3, 0.9)
    with pytest.raises(SettingError, match=r"n must be .* from its schedule at update 3"):
        fit(Probe(), replay(NStep(lambda run: 3 - run.updates_done, 0.9)))


def test_on_policy_a_schedule_moves_by_rounds_and_a_change_at_once():
    def change(trainer):
        trainer.datamodule.estimator.gamma = 0.0

    estimator = NStep(1, Anneal(1.0, 0.0, updates=4))
    data = RLDataModule(endless, RolloutBuffer(), estimator, total_steps=12, collect_steps=4, passes=2)
    fit(agent := Probe(), data, callbacks=[after_update(3, change)])
    # Step t pays t + 1, and leads to a value of 10 * (t + 1).
    gammas = [((batch.returns / batch.next_obs[:, -1] - 1) / 10).mean().item() for batch in agent.batches]
    assert gammas == pytest.approx([1, 1, 0.5, 0, 0, 0])


def vectorised(kind, mode, **options):
    return kind([partial(Toll, **options)] * 2, autoreset_mode=mode)


def wrapped(mode):
    return gym.vector.VectorWrapper(vectorised(SyncVectorEnv, mode, vector=True))


@pytest.mark.parametrize("background", [False, True])
def test_each_streams_episode_total_is_logged(background):
    class Curious(Probe):
        def bonus(self, steps):
            return 10 * steps.next_obs[..., 1]

    estimator = Streams(
        NStep(1, 0.5),
        cost=Stream(NStep(1, 0.5), Info("cost", default=0.5)),
        novelty=Stream(NStep(1, 0.5), "bonus"),
        silent=Stream(NStep(1, 0.5), "bonus", log=False),
    )
    schedule = {"total_steps": 24, "num_envs": 2, "collect_steps": 6, "eval_every": 24, "background": background}
    fit(agent := Curious(), data := RLDataModule(Toll, NStepBuffer(), estimator, **schedule))
    totals = {name: value for name, value in data.metrics.latest.items() if name.endswith("return")}
    expected = {"return": 3, "cost_return": 5.5, "novelty_return": 60}
    assert totals.pop("train/discounted_return") == 1.75
    assert totals == {f"{group}/{name}": total for group in ("train", "eval") for name, total in expected.items()}
    batch = agent.batches[-1]
    assert torch.equal(batch.streams["cost"].returns, torch.tensor([0.5, 2, 3])[batch.obs[:, 1].long()])


class Stacks(SyncVectorEnv):
    """Gives rewards `[num_envs, 2]`, as MO-Gymnasium's vector environments do."""

    def __init__(self):
        super().__init__([partial(Toll, vector=True)] * 2)
        self.reward_space = gym.spaces.Box(-9, 9, (2,))
        self._rewards = np.zeros((2, 2))


VECTOR_ENVS = {
    "ours": partial(Toll, vector=True),
    "same_step": partial(vectorised, SyncVectorEnv, AutoresetMode.SAME_STEP, vector=True),
    "reset_steps": partial(wrapped, AutoresetMode.NEXT_STEP),
    "stacked": Stacks,
}


@pytest.mark.parametrize("env", VECTOR_ENVS.values(), ids=VECTOR_ENVS)
def test_a_vector_reward_reaches_the_batch_and_the_logs(env):
    schedule = {"total_steps": 32, "num_envs": 2, "collect_steps": 16, "eval_every": 32, "eval_episodes": 2}
    fit(agent := Probe(), data := RLDataModule(env, NStepBuffer(), NStep(2, 0.5), **schedule))
    [batch] = agent.batches
    whole = batch.next_obs[:, 1] - batch.obs[:, 1] == 2
    expected = torch.tensor([[1.5, -2], [1.5, -3.5]])[batch.obs[whole, 1].long()]
    assert whole.any() and torch.equal(batch.returns[whole], expected)
    for group in ("train", "eval"):
        totals = [data.metrics.latest[f"{group}/{name}return"] for name in ("", "reward_0_", "reward_1_")]
        assert totals == [-3, 3, -6]


def test_a_reward_that_stops_being_a_vector_is_refused():
    class Fickle(Toll):
        def step(self, action):
            self.vector = self.t == 0
            return super().step(action)

    with pytest.raises(SettingError, match="reward of environment 0 is not a vector of 2"):
        fit(Probe(), RLDataModule(Fickle, NStepBuffer(), NStep(2, 0.5), total_steps=4))


def test_a_reference_agent_refuses_a_vector_reward():
    data = RLDataModule(VECTOR_ENVS["ours"], NStepBuffer(), NStep(2, 0.5), total_steps=4, batch_size=2)
    with pytest.raises(SettingError, match="reward is a vector"):
        fit(DQN(data.observation_space, data.action_space), data)


def test_an_entry_of_info_named_as_a_method_is_explained():
    data = RLDataModule(Toll, NStepBuffer(), Streams(NStep(1, 1), cost=Stream(NStep(1, 1), "cost")), total_steps=4)
    with pytest.raises(SettingError, match=r"has no cost\(\).*source=Info\('cost'\)"):
        data.check(Probe())


def test_a_missing_bonus_is_refused_before_the_first_step():
    data = RLDataModule(Toll, RolloutBuffer(), three_streams(True), total_steps=4, collect_steps=1)
    with pytest.raises(SettingError, match=r"PPO has no bonus\(\)"):
        data.check(PPO(data.observation_space, data.action_space))


def test_a_datasets_costs_are_a_stream():
    episode = {"observations": np.float32([[0], [1], [2]]), "actions": np.array([0, 1]), "rewards": np.ones(2)}
    episode |= {"terminations": np.array([0, 1], bool), "truncations": np.zeros(2, bool), "infos": {"cost": [2.0, 3.0]}}
    estimator = Streams(ReturnToGo(), cost=Stream(ReturnToGo(), Info("cost")))
    fit(agent := Probe(), RLDataModule.offline([episode], estimator, updates=1))
    [batch] = agent.batches
    assert torch.equal(batch.streams["cost"].returns, torch.tensor([5.0, 3.0])[batch.time])


EXPERIMENT = """\
# @package _global_
defaults:
  - override /buffer: rollout
  - override /estimator: streams
env: {_target_: stream_toys.Toll}
estimator:
  cost:
    _target_: rl_data.Stream
    source: {_target_: rl_data.Info, key: cost, default: 0.0}
    estimator:
      _target_: rl_data.GAE
      gamma: {_target_: rl_data.Anneal, start: 0.5, end: 0.9, updates: 6}
      lam: 0.9
      transforms: [{_target_: rl_data.returns.ScaleByReturn, gamma: 0.9}]
  novelty:
    _target_: rl_data.Stream
    source: bonus
    episodic: false
    estimator: {_target_: rl_data.NStep, n: 3, gamma: 0.9}
num_envs: 2
collect_steps: 8
batch_size: 8
passes: 1
"""


@pytest.mark.slow
def test_two_ranks_from_a_config_resume_exactly():
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/tolls.yaml").write_text(EXPERIMENT)
    settings = "experiment=tolls", "agent._target_=stream_toys.StreamCritic", "~agent.hidden"
    settings += ("hydra.searchpath=[file://mine]",)
    for folder, *more in (
        ("whole", "total_steps=128"),
        ("parts", "total_steps=64"),
        ("parts", "total_steps=128", "resume=parts"),
    ):
        train_on_two_ranks(folder, *settings, *more)
    assert_same_weights("whole", "parts")
    assert {row["train/cost_return"] for row in metrics("parts")} - {""} == {"5.0"}


@pytest.mark.slow
def test_a_schedule_and_async_workers_from_the_command_line():
    Path("keeps.py").write_text(
        "from toys import Probe\n"
        "class Keeps(Probe):\n"
        "    def training_step(self, batch, batch_idx):\n"
        "        print('largest', batch.returns[:, 0].max().item())\n"
        "        return -self.weight\n"
    )
    env = "env._target_=stream_toys.Toll", "env.kwargs.vector=true", "env.vector=async", "num_envs=2"
    schedule = "total_steps=12", "collect_steps=6", "warmup_steps=0", "updates=3", "gamma=1"
    n = "estimator.n={_target_:rl_data.Anneal,start:3,end:1,updates:2}"
    output = train("run", "agent._target_=keeps.Keeps", "~agent.hidden", *env, *schedule, n)
    assert re.findall(r"largest (\S+)", output) == ["3.0", "2.0", "1.0"]


@pytest.mark.slow
def test_the_lagrangian_holds_the_cost_down(capsys):
    ppo_lagrangian.main(total_steps=28_800)
    constrained = printed(capsys)
    ppo_lagrangian.main(plain=True, total_steps=9_600)
    assert constrained["cost"] < 2 * constrained["limit"] < printed(capsys)["cost"] / 4
    assert constrained["return"] > 10


@pytest.mark.slow
def test_rnd_opens_the_lock(capsys):
    rnd.main()
    assert printed(capsys)["return"] == 1
