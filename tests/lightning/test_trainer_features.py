"""What Lightning's users do with any DataModule."""

import csv
import math
import pickle
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from toys import Counting, Probe, WithValidation, fit, make_trainer

from rl_data import GAE, EpisodeBuffer, MonteCarlo, NStep, NStepBuffer, RLDataModule, RolloutBuffer, returns
from rl_data.agents import DQN


def replay(env=Counting, kind=RLDataModule, **options):
    return kind(env, NStepBuffer(1000), NStep(1, 0.5), **{"total_steps": 12, "batch_size": 4, **options})


def logged(folder):
    return list(csv.DictReader(next(Path(folder).rglob("metrics.csv")).read_text().splitlines()))


@pytest.mark.parametrize("call, group", [("validate", "eval"), ("test", "test")])
def test_validate_and_test_play_episodes_with_any_agent(call, group):
    agent, data, before = Probe(), replay(eval_episodes=2), Counting._open_count
    (result,) = getattr(make_trainer(), call)(agent, datamodule=data, verbose=False)
    # The counter's episodes pay 1 + 2 and 1 + 2 + 3.
    expected = {"return": 4.5, "return_std": 1.5, "return_min": 3, "return_max": 6, "length": 2.5}
    assert result == {f"{group}/{name}": value for name, value in expected.items()}
    assert (data.env_steps, Counting._open_count) == (0, before)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(validation_step|val_dataloader)")
        fit(agent, data)
    assert data.updates_done == 12


def test_validate_takes_only_the_weights_from_a_checkpoint():
    agent, data = Probe(), replay(eval_episodes=2)
    trainer = fit(agent, data)
    trainer.save_checkpoint("whole.ckpt")
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    assert trainer.test(datamodule=data, ckpt_path="weights.ckpt", verbose=False)[0]["test/return"] == 4.5
    other, other_data = Probe(), replay(num_envs=2)
    make_trainer().validate(other, datamodule=other_data, ckpt_path="whole.ckpt", verbose=False)
    assert (other.weight, other_data.env_steps) == (12, 0)


class Validating(Probe):
    def validation_step(self, batch, batch_idx):
        self.validated.append((self.trainer.datamodule.env_steps, batch.tolist()))
        self.log("own", 7.0)


def test_a_users_own_validation_follows_each_evaluation():
    agent = Validating()
    agent.validated = []
    data = replay(kind=WithValidation, collect_steps=3, total_steps=30, eval_every=10, eval_episodes=2)
    trainer = fit(agent, data)
    assert agent.validated == [(steps, [3, 4]) for steps in (0, 12, 21, 30)]  # The first is the sanity check.
    (result,) = trainer.validate(agent, datamodule=data, verbose=False)
    assert (result["own"], result["eval/return"]) == (7, 4.5)


class Annealed(Probe):
    def __init__(self, make_scheduler):
        super().__init__()
        self.make_scheduler, self.rates = make_scheduler, []

    def on_before_optimizer_step(self, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = self.make_scheduler(optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


SCHEDULES = {
    "replay": lambda: replay(total_steps=44, collect_steps=3, updates=2, warmup_steps=12, eval_every=10),
    "rollout": lambda: RLDataModule(
        Counting, RolloutBuffer(), GAE(1, 1), total_steps=20, collect_steps=8, batch_size=4, passes=2
    ),
}


@pytest.mark.parametrize("max_epochs", [-1, None])
@pytest.mark.parametrize("make_data", SCHEDULES.values(), ids=SCHEDULES)
def test_a_schedule_over_the_estimated_steps_ends_with_the_run(make_data, max_epochs):
    agent, data = Annealed(torch.optim.lr_scheduler.CosineAnnealingLR), make_data()
    trainer = fit(agent, data, max_epochs=max_epochs)
    updates = data.updates_done
    assert agent.rates == pytest.approx([(1 + math.cos(math.pi * k / updates)) / 2 for k in range(updates)])
    assert trainer.max_steps == -1


@pytest.mark.parametrize("accumulate", [1, 3])
def test_one_cycle_never_runs_out(accumulate):
    agent = Annealed(lambda optimizer, steps: torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, steps))
    fit(agent, SCHEDULES["replay"](), accumulate_grad_batches=accumulate)
    assert agent.rates[-1] < max(agent.rates) / 2


def test_returned_scalars_are_averaged_since_the_last_report():
    class Talking(Probe):
        def training_step(self, batch, batch_idx):
            n = len(self.batches)
            kinds = {"int": 3, "numpy": np.float32(4), "one": torch.tensor([5.0]), "flag": n % 4 == 0}
            rare = {"rare": torch.tensor(n)} if n % 2 == 0 else {}
            self.trainer.datamodule.log_scalars(hooked=n)
            return {"loss": super().training_step(batch, batch_idx), "swing": float(n % 2), **kinds, **rare}

    metrics = fit(Talking(), replay(total_steps=2, updates=4)).callback_metrics
    expected = {"swing": 0.5, "int": 3, "numpy": 4, "one": 5, "flag": 0.25, "rare": 5, "hooked": 5.5}
    assert {name: metrics[f"train/{name}"] for name in expected} == expected


@pytest.mark.parametrize("by_draw", [False, True])
def test_rows_under_an_unknown_key_get_one_warning(by_draw):
    class Misspelt(Probe):
        def training_step(self, batch, batch_idx):
            rows = {"critic": batch.returns} if by_draw else batch.returns
            return {"loss": super().training_step(batch, batch_idx), "priorities": rows}

    with pytest.warns(UserWarning, match="'priorities'.*Did you mean priority") as caught:
        fit(Misspelt(), replay())
    assert sum("priorities" in str(warning.message) for warning in caught) == 1


def test_every_logger_has_one_rising_axis():
    class Logging(Annealed):
        def training_step(self, batch, batch_idx):
            self.log("own", 1.0)
            return super().training_step(batch, batch_idx)

    agent, logger = Logging(torch.optim.lr_scheduler.CosineAnnealingLR), CSVLogger("logs")
    data = replay(num_envs=2, collect_steps=4, total_steps=80)
    fit(agent, data, logger=logger, callbacks=[LearningRateMonitor()], log_every_n_steps=1)
    rows = logged("logs")
    steps = [int(row["step"]) for row in rows]
    assert steps == sorted(steps)
    for column in ("own", "lr-SGD"):
        assert [int(row["step"]) for row in rows if row[column]] == list(range(8, 81, 8))
    assert "log_metrics" not in vars(logger)


def test_time_is_split_by_where_it_went(monkeypatch):
    now = [0.0]
    for module in ("collect.collector", "loop.rounds", "loop.metrics"):
        monkeypatch.setattr(f"rl_data.{module}.perf_counter", lambda: now[0])

    def costing(seconds, function):
        def call(*arguments):
            now[0] += seconds
            return function(*arguments)

        return call

    env = type("Slow", (Counting,), {"step": costing(1, Counting.step)})
    agent = type("Slow", (Probe,), {"act": costing(10, Probe.act), "training_step": costing(100, Probe.training_step)})
    data = replay(env, total_steps=4)
    data.buffer.draw = costing(1000, data.buffer.draw)
    metrics = fit(agent(), data).callback_metrics
    expected = {"environment": 4, "acting": 40, "learning": 400, "drawing": 4000, "seconds": 4444}
    assert {name: metrics[f"time/{name}"] for name in expected} == expected
    assert metrics["time/steps_per_second"] == pytest.approx(1 / 1111)


def test_fast_dev_run_skips_the_warm_up():
    agent, data = Probe(), replay(total_steps=10**6, warmup_steps=10**5)
    fit(agent, data, fast_dev_run=3)
    assert (len(agent.batches), data.env_steps) == (3, 3)


def test_limit_train_batches_limits_each_epoch():
    data = replay(total_steps=100)
    with pytest.warns(UserWarning, match="max_epochs=2 stopped the run at 6 of 100"):
        fit(Probe(), data, limit_train_batches=3, max_epochs=2)
    assert data.updates_done == 6


@pytest.mark.parametrize("option", [{"limit_train_batches": 0.5}, {"limit_train_batches": 5}, {"overfit_batches": 1}])
def test_limits_that_would_be_ignored_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        fit(Probe(), replay(), **option)


@pytest.mark.slow
def test_an_unset_limit_on_epochs_is_none():
    data = replay(total_steps=1010, eval_every=1, eval_episodes=1)
    fit(Probe(), data, max_epochs=None)
    assert data.env_steps == 1010


def test_a_second_fit_goes_on_until_the_run_is_finished():
    agent, data = Probe(), replay(partial(Counting, 99))
    fit(agent, data, max_steps=5)
    fit(agent, data)
    assert [episode["observations"][:, 2].tolist() for episode in data.buffer.episodes()] == [list(range(13))]
    assert agent.weight == 12
    with pytest.raises(ValueError, match="has finished its run"):
        fit(agent, data)


def test_a_second_fits_schedule_covers_what_is_left():
    agent, data = Annealed(torch.optim.lr_scheduler.CosineAnnealingLR), replay()
    fit(agent, data, max_steps=8)
    fit(agent, data)
    assert agent.rates[8:] == pytest.approx([(1 + math.cos(math.pi * k / 4)) / 2 for k in range(4)])


def test_every_submodule_hears_of_eval_and_train_mode():
    class Listening(nn.Module):
        def train(self, mode=True):
            self.heard = mode
            return super().train(mode)

    class Checking(Probe):
        def act(self, obs, state, explore):
            assert (self.live.heard, self.frozen.heard) == (False, False)
            return super().act(obs, state, explore)

        def training_step(self, batch, batch_idx):
            assert (self.live.heard, self.frozen.heard) == (True, False)
            return super().training_step(batch, batch_idx)

    agent = Checking()
    agent.live, agent.frozen = Listening(), Listening().eval()
    with pytest.warns(UserWarning, match="1 module.s. in eval mode"):
        fit(agent, replay(eval_every=4))
    assert len(agent.batches) == 12


@pytest.mark.slow
def test_a_compiled_agent_is_not_compiled_again_for_each_update():
    from examples.my_agent import MyAgent

    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    data, counts = replay("CartPole-v1", total_steps=30), []
    agent = torch.compile(MyAgent(data.observation_space, data.action_space), backend=backend)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        fit(agent, data, callbacks=[LambdaCallback(on_train_batch_end=lambda *_: counts.append(len(graphs)))])
    assert 0 < counts[4] == counts[-1]


CLI_CONFIG = """
seed_everything: 0
trainer: {max_epochs: -1, accelerator: cpu, devices: 1, logger: false, enable_checkpointing: false}
model: {hidden: [8]}
data:
  env: CartPole-v1
  buffer: {class_path: rl_data.NStepBuffer, init_args: {capacity: 100, sampler: {class_path: rl_data.Prioritized}}}
  estimator:
    class_path: rl_data.NStep
    init_args: {n: 3, gamma: 0.9, transforms: [{class_path: rl_data.returns.Clip}]}
  total_steps: 20
  eval_episodes: 2
"""


@pytest.mark.slow
@pytest.mark.parametrize("command", ["fit", "validate"])
def test_lightning_cli_with_a_yaml_file(command, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    class Linked(LightningCLI):
        def add_arguments_to_parser(self, parser):
            for space in ("observation_space", "action_space"):
                parser.link_arguments(f"data.{space}", f"model.{space}", apply_on="instantiate")

    Path("run.yaml").write_text(CLI_CONFIG)
    monkeypatch.setattr(sys, "argv", ["main.py", command, "--config", "run.yaml"])
    cli = Linked(DQN, RLDataModule)
    assert (cli.datamodule.estimator.n, cli.datamodule.buffer.capacity) == (3, 100)
    assert cli.datamodule.updates_done == 20 if command == "fit" else cli.trainer.callback_metrics["eval/return"] > 0


@pytest.mark.parametrize("key", ["action", "value", "weight", "returns", "log_prob", "state"])
def test_an_info_key_cannot_replace_a_field(key):
    with pytest.raises(ValueError, match=f"info_keys names '{key}'"):
        replay(info_keys=[key])


@pytest.mark.parametrize("name", ["num_envs", "batch_size", "collect_steps", "updates", "eval_episodes"])
def test_huge_sizes_are_refused_by_name(name):
    with pytest.raises(ValueError, match=f"{name}=1,000,000,000,000 is above the limit"):
        replay(**{name: 1e12})


class PaysOneInAll(Counting):
    def step(self, action):
        self.obs[2] += 1
        return self.obs, 0.25, self.obs[2] == 4, False, {}

    def reset(self, **options):
        self.obs[1] = 0  # So that a replay of the open episode leads to the saved observation.
        return super().reset(**options)


def test_without_the_buffer_a_tail_is_never_served_as_an_episode():
    def episodes(steps):
        estimator = MonteCarlo(1, [returns.EpisodeReturn()])
        options = {"total_steps": steps, "collect_steps": 6, "save_buffer": False}
        return RLDataModule(PaysOneInAll, EpisodeBuffer(), estimator, num_envs=1, **options)

    def save_in_mid_episode(trainer, *_):
        if trainer.datamodule.env_steps % 4:
            trainer.save_checkpoint("light.ckpt")

    data = episodes(18)
    data.buffer.can_serve = lambda *_: True  # Ends a round after its six steps, in mid-episode.
    fit(Probe(), data, callbacks=[LambdaCallback(on_train_batch_end=save_in_mid_episode)])
    agent = Probe()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(agent, episodes(40), "light.ckpt")
    assert torch.cat([batch.returns for batch in agent.batches]).unique().tolist() == [1]
    assert any("holds no buffer" in str(warning.message) for warning in caught)


def test_a_typed_warm_up_applies_after_a_resume():
    with pytest.warns(UserWarning, match="nothing was learned"):
        fit(Probe(), replay(total_steps=5, warmup_steps=100)).save_checkpoint("early.ckpt")
    data = replay(warmup_steps=8)
    fit(Probe(), data, "early.ckpt")
    assert data.updates_done == 4


def test_steps_taken_in_the_background_survive_a_resume_without_it():
    def save(trainer, *_):
        if trainer.datamodule.updates_done == 2:
            trainer.save_checkpoint("two.ckpt")

    make = partial(replay, partial(Counting, 99), collect_steps=4, total_steps=20)
    fit(Probe(), make(background=True), callbacks=[LambdaCallback(on_train_batch_end=save)])
    data = make()
    fit(Probe(), data, "two.ckpt")
    assert [episode["observations"][:, 2].tolist() for episode in data.buffer.episodes()] == [list(range(21))]


def test_arguments_set_on_the_datamodule_reach_the_loop():
    def change(trainer, *_):
        trainer.datamodule.estimator = NStep(1, 0.25)
        trainer.datamodule.batch_size = 7

    agent = Probe()
    fit(agent, replay(partial(Counting, 99), total_steps=2), callbacks=[LambdaCallback(on_train_batch_end=change)])
    assert [batch.discount.tolist() for batch in agent.batches] == [[0.5] * 4, [0.25] * 7]


def test_a_subclass_may_replace_the_evaluation():
    kind = type("Own", (RLDataModule,), {"evaluate": lambda self, agent: 42.0})
    assert fit(Probe(), replay(kind=kind, eval_every=6)).callback_metrics["eval/return"] == 42


def test_a_datamodule_can_be_sent_to_spawned_ranks():
    data = pickle.loads(pickle.dumps(replay()))
    fit(Probe(), data)
    assert data.updates_done == 12
