"""A dataset trains with no environment: exact batches, a held-out part, resumes, and going on online."""

import copy
import pickle
import tracemalloc
from collections import Counter
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces
from offline_toys import Acting, Learner, Validating, places, recorded
from reference import STORAGES
from resuming import saving_at
from toys import Counting, fit, make_trainer

from rl_data import (
    GAE,
    Draw,
    Info,
    NStep,
    NStepBuffer,
    Prioritized,
    ReturnToGo,
    RLDataModule,
    RolloutBuffer,
    SequenceBuffer,
    Stream,
    Streams,
    export_minari,
)
from rl_data.agents import DQN
from rl_data.returns import Normalize
from rl_data.settings import SettingError

EPISODES = list(recorded())
STEPS = sum(len(episode["rewards"]) for episode in EPISODES)
storages = pytest.mark.parametrize("storage", STORAGES, ids=lambda storage: storage["storage"])


def offline(draws=None, episodes=EPISODES, **options):
    return RLDataModule.offline(episodes, draws or Draw(8, NStep(3, 0.5)), **{"updates": 12, **options})


def steps_of(numbers):
    return [(number, t) for number in numbers for t in range(len(EPISODES[number]["rewards"]))]


@storages
def test_batches_equal_sums_by_hand(storage):
    data = offline(Draw(64, NStep(3, 0.5)), recorded(), info_keys=["cost", "t"], buffer=NStepBuffer(1, **storage))
    agent = Learner()
    fit(agent, data)
    assert (len(agent.batches), data.env_steps, len(data.buffer), data.buffer.capacity) == (12, 0, STEPS, STEPS)
    seen = set()
    for batch in agent.batches:
        for row, (number, t) in enumerate(places(batch.obs)):
            episode = EPISODES[number]
            rewards = episode["rewards"][t : t + 3]
            end = t + len(rewards)
            assert batch.returns[row] == sum(0.5**k * reward for k, reward in enumerate(rewards))
            assert batch.discount[row] == (0 if episode["terminations"][end - 1] else 0.5 ** len(rewards))
            assert batch.next_obs[row].tolist() == [-1, number, end]
            assert batch.action[row] == episode["actions"][t]
            assert (batch.extras["cost"][row], batch.extras["t"][row]) == (100 * number + t, t + 1)
            seen.add((number, t))
    assert seen == set(steps_of(range(12)))


@storages
def test_returns_to_go_and_times_reach_past_the_sequence(storage):
    draw = Draw(16, ReturnToGo(1.0), length=2)
    data = offline(draw, holdout=0.25, updates=4, buffer=NStepBuffer(**storage))
    agent = Validating()
    fit(agent, data)
    for batch in [*agent.batches, *agent.passes[-1]]:
        rows = places(batch.obs[batch.mask])
        assert batch.returns[batch.mask].tolist() == [EPISODES[number]["rewards"][t:].sum() for number, t in rows]
        assert batch.time[batch.mask].tolist() == [t for _, t in rows]


def test_a_stream_is_paid_from_the_infos_without_naming_them_again():
    estimator = Streams(reward=NStep(1, 0.5), cost=Stream(NStep(1, 0.5), source=Info("cost", default=0.0)))
    agent = Validating()
    fit(agent, offline(Draw(16, estimator), holdout=0.25))
    for batch in [*agent.batches, *agent.passes[-1]]:
        assert batch.streams["cost"].returns.tolist() == [100 * number + t for number, t in places(batch.obs)]


def test_a_column_of_rewards_is_one_reward():
    episodes = [{**episode, "rewards": episode["rewards"][:, None]} for episode in EPISODES]
    batch = offline(episodes=episodes).buffer.read(~np.arange(STEPS))
    assert batch.returns.tolist() == np.concatenate([episode["rewards"] for episode in EPISODES]).tolist()


@storages
def test_vector_rewards(storage):
    episodes = [{**episode, "rewards": episode["rewards"][:, None] * [1, -2]} for episode in EPISODES]
    batch = offline(episodes=episodes, buffer=NStepBuffer(**storage)).buffer.sample(32, NStep(2, 0.5))
    for returns, (number, t) in zip(batch.returns.tolist(), places(batch.obs), strict=True):
        assert returns == sum(0.5**k * pair for k, pair in enumerate(episodes[number]["rewards"][t : t + 2])).tolist()


def test_a_pickled_or_copied_datamodule_serves_the_same():
    data = offline(episodes=recorded(), holdout=0.25)
    agents = [Validating() for _ in range(3)]
    for agent, each in zip(agents, [pickle.loads(pickle.dumps(data)), copy.deepcopy(data), data], strict=True):
        torch.manual_seed(0)
        fit(agent, each)
    assert len({agent.weight.item() for agent in agents}) == 1


def test_spaces_come_from_the_data():
    data = offline()
    assert data.observation_space == spaces.Box(-np.inf, np.inf, (3,))
    assert data.action_space == spaces.Discrete(2)
    episode = {
        "observations": {"pixels": np.zeros((3, 2, 2), np.uint8), "joints": (np.zeros((3, 1)),)},
        "actions": [[-1.0, 0.5], [2.0, 0.5]],
        "rewards": [0, 1],
        "terminations": [False, True],
        "truncations": [False, False],
    }
    data = offline(episodes=[episode])
    pixels = spaces.Box(0, 255, (2, 2), np.uint8)
    assert data.observation_space == spaces.Dict(
        pixels=pixels, joints=spaces.Tuple([spaces.Box(-np.inf, np.inf, (1,))])
    )
    assert data.action_space == spaces.Box(np.float32([-1, -0.5]), np.float32([2, 1.5]))
    assert data.buffer.sample(1, NStep(1, 0.5)).action.dtype == torch.float32
    assert offline(spaces=(Counting.observation_space, spaces.Discrete(5))).action_space.n == 5


def test_a_minari_dataset_brings_its_spaces_and_infos(tmp_path, monkeypatch):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    declared = spaces.Box(-1, 50, (3,)), spaces.Discrete(7)
    export_minari(offline(info_keys="cost").buffer, "toy-v0", *declared)
    data = offline(episodes="toy-v0", info_keys=["cost"])
    assert (data.observation_space, data.action_space) == declared
    batch = data.buffer.sample(32, NStep(1, 0.5))
    assert batch.extras["cost"].tolist() == [100 * number + t for number, t in places(batch.obs)]


@storages
@pytest.mark.parametrize("draws", [Draw(4, NStep(2, 0.5), sampler=Prioritized()), NStep(2, 0.5)], ids=["draw", "plain"])
def test_whole_episodes_are_held_out_and_each_step_is_served(storage, draws):
    size = None if isinstance(draws, Draw) else 4
    data = offline(draws, holdout=0.25, updates=60, eval_every=20, batch_size=size, buffer=NStepBuffer(**storage))
    agent = Validating()
    trainer = fit(agent, data, num_sanity_val_steps=0)
    held_out = data.held_out.numbers
    assert len(held_out) == 3
    assert {number for batch in agent.batches for number, _ in places(batch.obs)} == set(range(12)) - set(held_out)
    first, *later = ([place for batch in each for place in places(batch.obs)] for each in agent.passes)
    assert later == [first, first]
    assert sorted(first[: len(steps_of(held_out))]) == steps_of(held_out)
    assert len(first) - len(steps_of(held_out)) < 4
    [result] = make_trainer().validate(agent, data, verbose=False)
    assert result == {"val/loss": pytest.approx(float(trainer.callback_metrics["val/loss"]))}
    assert offline(holdout=0.25, seed=1).held_out.numbers == held_out


def test_validation_leaves_training_as_it_is():
    def weight(**options):
        torch.manual_seed(0)
        agent = Validating()
        estimator = NStep(2, 0.5, transforms=[Normalize("reward", running=True)])
        fit(agent, offline(Draw(4, estimator, sampler=Prioritized()), holdout=0.25, eval_every=3), **options)
        return agent.weight.item(), len(agent.passes)

    assert weight() == (weight(limit_val_batches=0)[0], 5)


def test_every_draw_is_due_in_validation():
    draws = {"model": Draw(2, length=3), "actor": Draw(4, NStep(1, 0.5), every=5, repeat=2)}
    data = offline(draws, holdout=0.4)
    agent = Validating()
    fit(agent, data, num_sanity_val_steps=0)
    [batches] = agent.passes
    assert len(batches) == -(-len(steps_of(data.held_out.numbers)) // 6)
    for batch in batches:
        rows = torch.cat([batch["model"].obs[batch["model"].valid], batch["actor"].obs.flatten(0, 1)])
        assert {number for number, _ in places(rows)} <= set(data.held_out.numbers)


def test_a_reference_agent_logs_its_loss_on_held_out_episodes():
    data = offline(holdout=0.25, eval_every=6)
    agent = DQN(data.observation_space, data.action_space, hidden=[8], normalize_obs=True)
    metrics = fit(agent, data).callback_metrics
    assert {"val/loss", "val/q", "val/td_error"} <= metrics.keys()
    assert not any(name.startswith("eval/") for name in metrics)
    assert "validation_step" not in vars(agent)
    trained_on = [episode["observations"] for n, episode in enumerate(EPISODES) if n not in data.held_out.numbers]
    mean = torch.tensor(np.concatenate(trained_on).mean(0))
    torch.testing.assert_close(agent.see(mean), torch.zeros(3), rtol=0, atol=1e-3)


def test_held_out_episodes_that_nothing_uses_are_refused():
    with pytest.raises(SettingError, match="holdout keeps episodes for validation_step"):
        fit(Learner(), offline(holdout=0.25))


def test_an_eval_env_is_played_beside_the_validation():
    data = offline(eval_env=Counting, eval_every=4, eval_episodes=2, holdout=0.25)
    agent = Acting()
    metrics = fit(agent, data, num_sanity_val_steps=0).callback_metrics
    assert (data.metrics.evaluations, len(agent.passes), data.env_steps) == (3, 3, 0)
    assert 3 <= metrics["eval/return"] <= 6
    assert {"val/loss", "eval/return"} <= make_trainer().validate(agent, data, verbose=False)[0].keys()


@storages
@pytest.mark.parametrize("kind", [NStepBuffer, partial(SequenceBuffer, length=3)], ids=["nstep", "sequence"])
def test_the_checkpoint_holds_no_steps_and_a_resume_serves_only_the_rest(storage, kind):
    def run(ckpt_path=None):
        buffer, episodes = kind(sampler=Prioritized(), **storage), recorded(width=20_000)
        data = offline(NStep(2, 0.5), episodes, batch_size=4, updates=300, holdout=0.25, eval_every=4, buffer=buffer)
        fit(agent := Validating(), data, ckpt_path, callbacks=[saving_at(5)], max_steps=7)
        return agent

    run()
    assert Path("5.ckpt").stat().st_size < 0.4 * STEPS * 80_000
    assert len(run("5.ckpt").batches) == 2


def test_a_resume_with_other_data_is_refused():
    fit(Validating(), offline(holdout=0.25), callbacks=[saving_at(5)])
    changed = [{**episode, "rewards": episode["rewards"] + 1} for episode in EPISODES]
    for data in (offline(episodes=changed, holdout=0.25), offline(holdout=0.5), offline(holdout=0.25, info_keys="t")):
        with pytest.raises(SettingError, match="the checkpoint has other demonstrations"):
            fit(Validating(), data, "5.ckpt")
    with pytest.raises(SettingError, match="leaves its dataset out"):
        NStepBuffer().load_state_dict({**offline().buffer.state_dict(), "settings": {}})


class Writing(Learner):
    def training_step(self, batch, batch_idx):
        outputs = super().training_step(batch, batch_idx)
        outputs["loss"] = outputs["loss"] + self.weight * batch.extras["cost"].mean().float() / 1000
        return {**outputs, "write": {"cost": batch.extras["cost"] / 2}}


@storages
def test_what_was_written_back_to_a_dataset_is_saved(storage):
    agents = Writing(), Writing()
    for agent, ckpt_path in zip(agents, [None, "12.ckpt"], strict=True):
        data = offline(info_keys="cost", updates=20, buffer=NStepBuffer(**storage))
        fit(agent, data, ckpt_path, callbacks=[saving_at(12)])
    assert torch.equal(agents[0].batches[-1].extras["cost"], agents[1].batches[-1].extras["cost"])
    assert torch.equal(agents[0].weight, agents[1].weight)


def online(storage, **options):
    data = RLDataModule(
        Counting,
        NStepBuffer(STEPS + 8, **storage),
        draws=Draw(8, NStep(3, 0.5)),
        **{"total_steps": 40, "offline_updates": 30, "num_envs": 2, "eval_every": 10, "eval_episodes": 1, **options},
    )
    data.add_dataset(EPISODES, share=0.25, holdout=0.25)
    return data


@storages
def test_going_online_from_an_offline_checkpoint_keeps_a_fixed_share(storage):
    fit(Acting(), offline(updates=30, eval_every=10, holdout=0.25, buffer=NStepBuffer(**storage))).save_checkpoint("a")
    agent = Acting()
    data = online(storage)
    fit(agent, data, "a", callbacks=[saving_at(37)])
    assert (data.updates_done, data.env_steps, data.metrics.evaluations) == (50, 40, 4)
    assert Counter(int((batch.obs[:, 0] == -1).sum()) for batch in agent.batches) == {2: 20}
    assert sum(episode["observations"][0, 0] == -1 for episode in data.buffer.episodes()) == 9
    with pytest.raises(SettingError, match="num_envs is 1, but the checkpoint has 2"):
        fit(Acting(), online(storage, num_envs=1), "37.ckpt")


def test_a_run_of_both_phases_resumes_in_either():
    whole = Acting()
    fit(whole, online({}), callbacks=[saving_at(7, 30, 37)])
    assert [int(batch.extras["demo"].sum()) for batch in whole.batches] == [8] * 30 + [2] * 20
    for updates in (7, 30, 37):
        resumed = Acting()
        fit(resumed, online({}), f"{updates}.ckpt")
        assert torch.equal(resumed.weight, whole.weight)


def test_the_runs_own_info_keys_are_taken_from_the_dataset_too():
    data = online({}, info_keys=["t"])
    agent = Acting()
    fit(agent, data)
    assert all(torch.equal(batch.extras["t"].float(), batch.obs[:, 2] + 1) for batch in agent.batches)
    with pytest.raises(SettingError, match="has no 'lives' in its infos"):
        online({}, info_keys=["lives"])


def test_a_dataset_on_disk_is_never_whole_in_memory(tmp_path):
    def episodes():
        for episode in recorded(150, width=50_000):
            yield {**episode, "infos": {"map": episode["observations"]}}

    offline(episodes=recorded(2), buffer=NStepBuffer(storage="memmap"))  # Compiles the kernels.
    tracemalloc.start()
    buffer = NStepBuffer(storage="memmap", directory=tmp_path / "steps")
    data = offline(Draw(2, NStep(2, 0.5)), episodes(), holdout=0.1, info_keys="map", buffer=buffer)
    fit(Validating(), data, limit_val_batches=2).save_checkpoint("run.ckpt")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(buffer) * 400_000 > 200e6
    assert peak < 50e6


def first_with(**arrays):
    return offline(episodes=[{**EPISODES[0], **arrays}])


REFUSALS = {
    "leaves none": lambda: offline(holdout=0.99),
    "holdout must be": lambda: offline(holdout=-0.1),
    "^updates must be": lambda: offline(updates=0),
    "has no 'cots' .* Did you mean cost": lambda: offline(info_keys=["cots"], eval_env=Counting),
    "episode 0: obs of step 0 is NaN": lambda: first_with(observations=EPISODES[0]["observations"] * np.nan),
    "episode 0: reward": lambda: first_with(rewards=EPISODES[0]["rewards"] + np.inf),
    "actions must be one array": lambda: first_with(actions={"arm": EPISODES[0]["actions"]}),
    "one flag for each step": lambda: first_with(terminations=EPISODES[0]["observations"][1:] > 0),
    "held-out steps are too few": lambda: offline(Draw(1, length=20, cross_episodes=True), holdout=0.01),
    "training steps are too few": lambda: offline(Draw(1, length=200, cross_episodes=True)),
    "is 1; expected one in Discrete": lambda: offline(spaces=(Counting.observation_space, spaces.Discrete(1))),
    "the demonstrations": lambda: offline(eval_env="CartPole-v1"),
    "spaces is for a run with no environment": lambda: offline(eval_env=Counting, spaces=(None, None)),
    "needs a replay buffer": lambda: offline(GAE(0.9, 0.9), buffer=RolloutBuffer()),
    "total_steps needs an environment": lambda: RLDataModule(None, NStepBuffer(), NStep(1, 0.5), total_steps=5),
    "must be called once": lambda: offline().add_dataset(EPISODES),
    "has no act": lambda: fit(Learner(), offline(eval_env=Counting)),
    "the run has none": lambda: make_trainer().test(Acting(), offline()),
    "needs an environment, and": lambda: make_trainer().validate(Acting(), offline()),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(SettingError, match=message):
        REFUSALS[message]()


def test_early_stopping_can_watch_the_held_out_loss():
    data = offline(holdout=0.25, updates=100, eval_every=5)
    fit(Validating(), data, callbacks=[L.pytorch.callbacks.EarlyStopping("val/loss", min_delta=100, patience=2)])
    assert data.updates_done == 15


@storages
def test_a_draw_with_priorities_of_its_own_starts_where_the_buffers_sequences_do(storage):
    draw = Draw(500, sampler=Prioritized())
    data = offline({"own": draw}, buffer=SequenceBuffer(length=4, **storage))
    lengths = [len(episode["rewards"]) for episode in EPISODES]
    starts = {(episode, t) for episode, length in enumerate(lengths) for t in range(0, length, 4)}
    assert set(places(data.buffer.draw(draw).obs[0])) == starts
