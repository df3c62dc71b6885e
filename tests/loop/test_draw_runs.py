"""Draws, write-back and replay's logs in whole runs: from Python and from the config, resumed, and on two ranks."""

from collections import defaultdict

import lightning as L
import pytest
import torch
from commands import assert_same_weights, metrics, result, train_on_two_ranks
from lightning.pytorch.callbacks import LambdaCallback
from reference import STORAGES
from toys import Counting, Probe, fit

from rl_data import (
    GAE,
    Draw,
    EpisodeBuffer,
    NStep,
    NStepBuffer,
    Prioritized,
    Recent,
    RLDataModule,
    RolloutBuffer,
    SettingError,
)
from rl_data.agents import DQN, PPO
from rl_data.cli.arguments import composer
from rl_data.cli.build import Builder
from rl_data.cli.config import to_plain, typed
from rl_data.settings import RunError

SCHEDULE = {"total_steps": 96, "num_envs": 2, "collect_steps": 8, "updates": 3}


class Answering(Probe):
    """Keeps its batches, and returns `answer` of each beside the loss."""

    def __init__(self, answer=lambda batch: {}):
        super().__init__()
        self.answer = answer

    def training_step(self, batch, batch_idx):
        self.batches.append(batch)
        return {"loss": -self.weight, **self.answer(batch)}


def counting(draws, buffer=None, **options):
    return RLDataModule(Counting, NStepBuffer(200) if buffer is None else buffer, draws=draws, **SCHEDULE | options)


def test_each_update_gets_the_draws_that_are_due():
    agent = Answering()
    fit(agent, counting({"critic": Draw(4, NStep(2, 0.5), repeat=3), "slow": Draw(5, length=2, every=4)}))
    assert [batch["slow"] is not None for batch in agent.batches] == [update % 4 == 0 for update in range(18)]
    assert agent.batches[0]["slow"].obs.shape == (3, 5, 3)
    for batch in (each["critic"] for each in agent.batches):
        assert batch.obs.shape == (3, 4, 3)
        t, episode = batch.obs[..., 2], batch.obs[..., 1]
        two_steps = batch.next_obs[..., 2] == t + 2
        assert torch.equal(batch.returns, t + 1 + 0.5 * (t + 2) * two_steps)
        assert torch.equal(batch.discount == 0, (episode % 2 == 0) & (batch.next_obs[..., 2] == 2))


@pytest.mark.parametrize("sampler", [lambda: None, Prioritized], ids=["uniform", "prioritized"])
def test_estimator_and_batch_size_are_the_case_of_one_draw(sampler):
    def weights(**reading):
        data = RLDataModule("CartPole-v1", NStepBuffer(60, sampler()), **reading, **SCHEDULE)
        L.seed_everything(0, verbose=False)
        fit(agent := DQN(data.observation_space, data.action_space, hidden=[8]), data)
        return agent.state_dict()

    plain = weights(estimator=NStep(3, 0.9), batch_size=6)
    torch.testing.assert_close(weights(draws=Draw(6, NStep(3, 0.9))), plain, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [RolloutBuffer, EpisodeBuffer])
def test_an_on_policy_buffer_takes_a_lone_draw(kind):
    def weights(**reading):
        data = RLDataModule("CartPole-v1", kind(), **reading, **SCHEDULE | {"updates": None, "passes": 2})
        L.seed_everything(0, verbose=False)
        fit(agent := PPO(data.observation_space, data.action_space, hidden=[8]), data)
        return agent.state_dict()

    plain = weights(estimator=GAE(0.9, 0.8), batch_size=6)
    torch.testing.assert_close(weights(draws=Draw(6, GAE(0.9, 0.8))), plain, rtol=0, atol=0)


@pytest.mark.parametrize("reading", [{"estimator": NStep(1, 0.5), "batch_size": 6}, {"draws": Draw(6, NStep(1, 0.5))}])
def test_a_new_estimator_or_batch_size_applies_to_the_next_update(reading):
    def change(*_):
        if data.updates_done == 1:
            data.batch_size = 40
        if data.updates_done == 2:
            data.estimator = NStep(1, 0.25)

    data = counting(**{"draws": None} | reading)
    fit(agent := Answering(), data, callbacks=[LambdaCallback(on_train_batch_end=change)])
    served = [(len(batch.index), batch.discount.max().item()) for batch in agent.batches]
    assert served == [(6, 0.5), (40, 0.5)] + [(40, 0.25)] * 16


def test_the_draw_and_the_priorities_of_a_subclass_are_called():
    class Doubling(NStepBuffer):
        def draw(self, draw, agent=None):
            return self.sample(2 * draw.size, draw.estimator, agent)

        def update_priorities(self, index, errors, draw=None, mask=None):
            heard.append(len(index))

    with pytest.raises(SettingError, match="override draw"):
        counting(Draw(3), type("Own", (NStepBuffer,), {"sample": None})())
    heard = []
    data = counting(None, Doubling(200, Prioritized()), estimator=NStep(1, 1), batch_size=3)
    fit(Answering(lambda batch: {"priority": batch.returns}), data)
    assert heard == [6] * 18


@pytest.mark.parametrize(
    "draws", [{"a": Draw(1, NStep(1, 1))}, Draw(1), Draw(1, NStep(1, 1), repeat=2), Draw(1, NStep(1, 1), length=2)]
)
def test_a_reference_agent_refuses_batches_that_it_would_misread(draws):
    with pytest.raises(SettingError, match="DQN learns from one batch"):
        counting(draws).check(DQN(Counting.observation_space, Counting.action_space))
    for body in {}, {"capturable": True, "takes_any_draw": True}:  # A subclass may have a loss of its own.
        counting(draws).check(type("Own", (DQN,), body)(Counting.observation_space, Counting.action_space))


@pytest.mark.parametrize("storage", STORAGES[:3], ids=str)
@pytest.mark.parametrize("named", [False, True])
def test_the_very_next_batch_has_what_was_written(storage, named):
    def answer(batch):
        own = batch["a"] if named else batch
        values = {"version": torch.full((6,), -float(len(agent.batches)))}
        for step, version in zip(own.step_index.tolist(), own.extras["version"].tolist(), strict=True):
            assert version == written[step] if step in written else version >= 0
        written.update(dict.fromkeys(own.step_index.tolist(), -len(agent.batches)))
        return {"write": {"a": values} if named else values}

    written, agent = {}, Answering(answer)
    reading = {"draws": {"a": Draw(6)}} if named else {"draws": None, "estimator": NStep(1, 1), "batch_size": 6}
    fit(agent, counting(buffer=NStepBuffer(8, **storage), **reading))
    assert len(written) < 6 * len(agent.batches) == 6 * 18


class Logged(L.pytorch.loggers.logger.DummyLogger):
    def __init__(self):
        super().__init__()
        self.values = defaultdict(list)

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.values[name].append(value)


@pytest.mark.parametrize("storage", STORAGES[::2], ids=str)
def test_replay_logs_ages_and_ratios(storage):
    draws = {"new": Draw(500, sampler=Recent(6), every=2), "any": Draw(500, length=3)}
    for reading, expected in (
        ({"draws": draws}, {"new/age": 2, "new/ratio": 250 / 16, "any/age": 7, "any/ratio": 1500 / 16}),
        ({"draws": None, "estimator": NStep(1, 1), "batch_size": 500}, {"age": 7, "ratio": 500 / 16}),
    ):
        logger = Logged()
        fit(Answering(), counting(buffer=NStepBuffer(16, **storage), **reading, updates=1), logger=logger)
        logged = {name.removeprefix("replay/"): each[0] for name, each in logger.values.items() if "replay/" in name}
        assert logged == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(
    "answer, message",
    [
        (lambda batch: {"priority": batch["a"].returns}, "as a dict by draw"),
        (lambda batch: {"priority": {"slw": batch["a"].returns}}, "Did you mean slow"),
        (lambda batch: {"write": {"slow": {"version": torch.zeros(2)}}}, "was not due"),
        (lambda batch: {"write": {"a": {"latent": torch.zeros(2)}}}, "Return a first value from act"),
    ],
)
def test_misaddressed_feedback_is_refused(answer, message):
    with pytest.raises((RunError, ValueError), match=message):
        fit(Answering(answer), counting({"a": Draw(2), "slow": Draw(2, every=2)}))


def test_a_write_to_an_on_policy_buffer_is_refused():
    data = RLDataModule(Counting, RolloutBuffer(), NStep(1, 1), total_steps=8, collect_steps=4)
    with pytest.raises(RunError, match="needs a replay buffer"):
        fit(Answering(lambda batch: {"write": {"version": batch.returns}}), data)


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda: counting({"a": Draw(1)}, estimator=NStep(1, 1)), "exclude each other"),
        (lambda: counting({}), "draws must be"),
        (lambda: counting({"a": 5}), "must map names to Draw"),
        (lambda: counting(Draw(1, every=2)), "every needs several draws"),
        (lambda: counting({"a": Draw(1)}, RolloutBuffer(), updates=None), "need a replay buffer"),
        (lambda: counting(Draw(1, NStep(1, 1), repeat=2), RolloutBuffer(), updates=None), "repeat needs a replay"),
        (lambda: counting(Draw(1, NStep(1, 1), length=2), RolloutBuffer(), updates=None), r"set buffer\.length=2"),
        (lambda: counting(Draw(1), RolloutBuffer(), updates=None), "needs an estimator"),
        (lambda: setattr(counting({"a": Draw(1)}), "batch_size", 2), "no effect beside named draws"),
        (lambda: setattr(counting(Draw(1)), "batch_size", 0), "batch_size must be"),
        (lambda: counting({"a": Draw(1, length=101, cross_episodes=True)}), r"draws\.a\.length needs"),
        (lambda: fit(Answering(), counting({"a": Draw(1, share=0.5)})), r"draws\.a\.share needs demonstrations"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(SettingError, match=message):
        attempt()


# The config


def built(*overrides):
    with composer(None) as compose:
        return Builder(
            typed(to_plain(compose(list(overrides)))), [text.split("=")[0].lstrip("+") for text in overrides]
        )


def test_the_config_gives_each_draw_the_defaults_that_it_leaves_open():
    own = "{_target_: rl_data.NStep, n: 2}"
    overrides = f"+draws.a.estimator={own}", "+draws.b.estimator=${estimator}", "+draws.b.size=1e3", "+draws.c.every=2"
    a, b, c = built(*overrides, "gamma=0.5", "estimator.n=7", "transforms=normalize_reward").datamodule().draws.values()
    assert [(each.estimator.n, each.estimator.gamma, each.size) for each in (a, b)] == [(2, 0.5, 128), (7, 0.5, 1000)]
    assert a.estimator.transforms[0] is not b.estimator.transforms[0] and c.estimator is None
    data = built("+draws.length=5", "sampler=recent", "sampler.window=9").datamodule()
    assert (data.draws.length, data.buffer.sampler.window) == (5, 9)


def test_the_config_gives_a_rollout_a_draw_and_sequences_hindsight():
    data = built("buffer=rollout", "+draws.size=32", "+draws.estimator=${estimator}").datamodule()
    assert (data.draws.size, type(data.draws.estimator)) == (32, GAE)
    data = built("buffer=sequence", "+buffer.hindsight={_target_: rl_data.Hindsight, share: 0.5}").datamodule()
    assert data.buffer.hindsight.share == 0.5


RISING = "{_target_:rl_data.Anneal,start:0.5,end:1,updates:2}"


def test_gamma_follows_a_schedule_from_the_config():
    schedule = "total_steps=8", "num_envs=1", "collect_steps=8", "warmup_steps=0", "updates=3", "estimator.n=1"
    agent = Probe()
    fit(agent, built(f"estimator.gamma={RISING}", *schedule).datamodule())
    assert [batch.discount.max().item() for batch in agent.batches] == [0.5, 0.75, 1]


@pytest.mark.parametrize(
    "overrides, message",
    [
        (f"gamma={RISING}", r"give its schedule as estimator\.gamma"),
        (f"estimator.gamma={RISING} gamma=0.9", "gamma has no effect"),
        ("estimator.gamma=0.9", "it is set in one place"),
        ("draws.a.size=3", r"write \+draws\.a\.size="),
        ("+draws.a.lenght=3", r"draws\.a\.lenght is not a setting\. Did you mean length"),
        ("+draws.a.size=0", r"draws\.a\.size must be"),
        ("+draws.a.repeat=many", r"draws\.a\.repeat must be a whole number"),
        ("+draws.a=3", r"draws\.a must be a group"),
        ("+draws.a.estimator=nstep", r"draws\.a\.estimator needs a _target_"),
        ("+draws.a.sampler={_target_:rl_data.Recent,window:0}", r"draws\.a\.sampler\.window must be"),
        ("+draws.a.size=3 estimator.n=2", "estimator has no effect"),
        ("+draws.a.size=3 batch_size=2", "batch_size has no effect"),
        ("+draws.a.size=3 transforms=clip_reward", "transforms= has no effect"),
    ],
)
def test_a_faulty_config_is_refused(overrides, message):
    with pytest.raises(SettingError, match=message):
        built(*overrides.split()).datamodule()


@pytest.mark.slow
def test_two_ranks_run_from_the_config_and_resume_exactly():
    arguments = [
        *("agent._target_=draw_toys.Threefold", "warmup_steps=0", "num_envs=2", "updates=3", "estimator.n=2"),
        "+draws.critic={estimator: '${estimator}', repeat: 2, sampler: {_target_: rl_data.Prioritized, beta: 1}}",
        "+draws.actor={_target_: rl_data.Draw, every: 2}",
        "+draws.model={length: 4, cross_episodes: true, last_obs: true}",
        "+draws.model.sampler={_target_: rl_data.Recent, window: 9}",
    ]
    train_on_two_ranks("whole", *arguments, "total_steps=192")
    train_on_two_ranks("parts", *arguments, "total_steps=96")
    train_on_two_ranks("parts", "resume=parts", "total_steps=192")
    assert_same_weights("whole", "parts")
    assert result("parts")["updates"] == 18 and any(row["replay/model/age"] for row in metrics("parts"))
