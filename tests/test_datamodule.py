import multiprocessing
import threading
from functools import partial

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from toys import VECTORS, Counting, Probe, Spaces, fit

from rl_data import (
    GAE,
    EpisodeBuffer,
    Hindsight,
    MonteCarlo,
    NStep,
    NStepBuffer,
    ObservationNormalizer,
    PreviousActionReward,
    Prioritized,
    RLDataModule,
    RolloutBuffer,
    SequenceBuffer,
    returns,
)
from rl_data.collect.envs import EnvRecipe

modes = pytest.mark.parametrize(
    "env", [pytest.param(env, id=name, marks=[pytest.mark.slow] * ("async" in name)) for name, env in VECTORS.items()]
)


def replay(env=Counting, buffer=None, n=1, **options):
    buffer = NStepBuffer(1000) if buffer is None else buffer
    return RLDataModule(env, buffer, NStep(n, 0.5), **{"total_steps": 12, "batch_size": 4, **options})


def held(buffer, n=1):
    buffer.replace = False
    return buffer.sample(len(buffer), NStep(n, 0.5))


def last_step(tag, episode):
    return tag + 1 + episode % 2


def assert_unbroken(observations):
    """Every step of each environment, once, up to its newest."""
    for tag in range(3):
        own = sorted((episode, t) for lane, episode, t in observations if lane == tag)
        assert own and own == [(e, t) for e in range(99) for t in range(last_step(tag, e))][: len(own)]


@modes
def test_replay_through_a_trainer(env):
    data = replay(env, n=2, total_steps=60, collect_steps=20, info_keys=["t"])
    fit(Probe(), data)
    batch = held(data.buffer, n=2)
    observations = batch.obs.int().tolist()
    assert_unbroken(observations)
    assert torch.equal(batch.extras["t"], batch.obs[:, 2].long() + 1)
    for row, (tag, episode, t) in enumerate(observations):
        span = 2 if [tag, episode, t + 1] in observations else 1
        terminal = t + span == last_step(tag, episode) and episode % 2 == 0
        assert batch.next_obs[row].tolist() == [tag, episode, t + span]
        assert batch.returns[row] == sum(0.5**k * (t + k + 1) for k in range(span))
        assert batch.discount[row] == (0 if terminal else 0.5**span)


@modes
@pytest.mark.parametrize("kind", [RolloutBuffer, EpisodeBuffer])
def test_on_policy_through_a_trainer(env, kind):
    agent = Probe()
    fit(agent, RLDataModule(env, kind(), GAE(0.5, 0.5), total_steps=75, collect_steps=5, batch_size=8, passes=2))
    served = []
    for first in range(0, len(agent.batches), 4):
        passes = [[row for b in agent.batches[i : i + 2] for row in b.obs.int().tolist()] for i in (first, first + 2)]
        assert sorted(passes[0]) == sorted(passes[1])
        served += passes[0]
        for batch in agent.batches[first : first + 4]:
            versions = batch.extras["version"]
            assert (versions == first).all() if kind is RolloutBuffer else (versions <= first).all()
            for (tag, episode, t), advantage in zip(batch.obs.int().tolist(), batch.advantage, strict=True):
                ahead = [k for k in range(t, 9) if [tag, episode, k] in passes[0]]
                assert kind is RolloutBuffer or ahead[-1] + 1 == last_step(tag, episode)
                alive = [episode % 2 or k + 1 < last_step(tag, episode) for k in ahead]
                deltas = [k + 1 + 5 * (k + 1) * live - 10 * k for k, live in zip(ahead, alive, strict=True)]
                assert advantage == sum(0.25**i * delta for i, delta in enumerate(deltas))
    assert_unbroken(served)


@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
def test_an_environment_that_reuses_its_array(mode):
    data = replay(EnvRecipe(Counting, autoreset=mode), total_steps=3)
    fit(Probe(), data)
    batch = held(data.buffer)
    assert sorted(zip(batch.obs[:, 2].tolist(), batch.next_obs[:, 2].tolist(), strict=True)) == [(0, 1), (0, 1), (1, 2)]


@pytest.mark.parametrize("wrap", [lambda envs: envs, gym.wrappers.vector.RecordEpisodeStatistics])
def test_the_native_cartpole_is_not_disturbed_by_an_ending(wrap):
    data = replay(lambda: wrap(gym.make_vec("CartPole-v1", 3)), total_steps=300, collect_steps=100)
    fit(Probe(), data)
    episodes = list(data.buffer.episodes())
    assert len(episodes) > 20 and sum(not episode["terminations"][-1] for episode in episodes) <= 3
    assert all(len(episode["rewards"]) >= 8 for episode in episodes if episode["terminations"][-1])
    assert all((episode["rewards"] == 1).all() for episode in episodes)


class Steady(Counting):
    def step(self, action):
        self.obs[2] += 1
        return self.obs.copy(), 2, self.obs[2] == 2, False, {}


@pytest.mark.parametrize("mode, steps", [("next_step", 4), ("same_step", 4), ("disabled", 4), ("wrapped", 5)])
@pytest.mark.parametrize("collect_steps", [1, 4])
def test_scaling_by_the_running_return(mode, steps, collect_steps):
    env = EnvRecipe(Steady, autoreset=mode) if mode != "wrapped" else None
    env = env or (lambda: gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([Steady])))
    scale, collect_steps = returns.ScaleByReturn(0.5), steps if collect_steps > 1 else 1
    trainer = fit(
        Probe(),
        RLDataModule(env, RolloutBuffer(), GAE(0.5, 1, [scale]), total_steps=steps, collect_steps=collect_steps),
    )
    assert [scale.moments.count, scale.moments.mean, scale.moments.variance] == pytest.approx([4, 2.5, 0.25])
    logged = [trainer.callback_metrics[f"train/{name}"] for name in ("return", "length", "discounted_return")]
    assert logged == [4, 2, 3]


def test_creating_an_iterator_steps_nothing():
    data = replay()
    iter(data.train_dataloader())
    assert (data.env_steps, len(data.buffer)) == (0, 0)


def test_the_schedule_counts_steps_and_batches_but_not_optimizers():
    class ThreeOptimizers(Probe):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                optimizer.step()
            self.batches.append((self.global_step, data.updates_done, data.progress))

        def configure_optimizers(self):
            return [torch.optim.SGD(self.parameters(), lr=1) for _ in range(3)]

    agent, data = ThreeOptimizers(), replay()
    fit(agent, data)
    assert agent.batches[3] == (12, 3, pytest.approx(1 / 3)) and len(agent.batches) == data.updates_done == 12


def test_warm_up_and_the_stop():
    data = replay(num_envs=2, collect_steps=3, updates=5, warmup_steps=12, total_steps=25)
    trainer = fit(Probe(), data)
    assert (data.env_steps, data.updates_done, trainer.num_training_batches) == (30, 15, 15)
    with pytest.warns(UserWarning, match="nothing was learned"):
        fit(Probe(), replay(warmup_steps=100))


def test_an_epoch_is_an_evaluation_interval():
    class Scheduled(Probe):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    seen = []
    note = LambdaCallback(on_train_epoch_end=lambda trainer, _: seen.append(dict(trainer.callback_metrics)))
    data = replay(collect_steps=3, warmup_steps=12, total_steps=44, eval_every=10, eval_episodes=2)
    trainer = fit(Scheduled(), data, callbacks=[note])
    assert [(metrics["env_steps"], metrics["eval/return"]) for metrics in seen] == [(s, 4.5) for s in (21, 30, 42, 45)]
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.5**4


@pytest.mark.parametrize("manual", [False, True])
def test_stock_early_stopping_and_checkpoints(manual, tmp_path):
    class Manual(Probe):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().step()

    saver = ModelCheckpoint(tmp_path, monitor="eval/return", mode="max")
    stopper = EarlyStopping("eval/return", mode="max", patience=2)
    data = replay(total_steps=1000, eval_every=10, eval_episodes=2)
    fit(Manual() if manual else Probe(), data, callbacks=[saver, stopper], enable_checkpointing=True)
    assert (data.env_steps, saver.best_model_score) == (30, 4.5)
    assert "RLDataModule" in torch.load(saver.best_model_path, weights_only=True)


def test_evaluation_cuts_off_an_endless_episode():
    data = replay(partial(Counting, 10**6), eval_every=12, eval_episodes=3, eval_max_steps=4)
    with pytest.warns(UserWarning, match="cut off after 4"):
        assert fit(Probe(), data).callback_metrics["eval/return"] == 10


def test_seeds_repeat_and_differ_between_environments():
    def first_observations(seed):
        data = replay("CartPole-v1", num_envs=3, total_steps=3, seed=seed)
        fit(Probe(), data)
        return set(held(data.buffer).obs[:, 0].tolist())

    assert first_observations(0) == first_observations(0)
    assert len(first_observations(0) | first_observations(1)) == 6


def test_priorities_apply_before_user_callbacks_and_beta_anneals():
    class Ranking(Probe):
        def training_step(self, batch, batch_idx):
            return {"loss": super().training_step(batch, batch_idx), "priority": torch.full_like(batch.returns, 9)}

    data, seen = replay(buffer=NStepBuffer(1, Prioritized(1, 0.5)), total_steps=2), []
    note = LambdaCallback(
        on_train_batch_end=lambda *_: seen.append((data.buffer.live.tree.total, data.buffer.sampler.beta))
    )
    fit(Ranking(), data, callbacks=[note])
    assert seen == [(pytest.approx(9), 0.75), (pytest.approx(9), 1)]


class Recurrent(Probe):
    def initial_state(self, num_envs):
        return {"age": torch.zeros(num_envs)}

    def act(self, obs, state, explore):
        assert not explore or ((state["age"] == obs[:, 2]) | (obs[:, 2] >= last_step(obs[:, 0], obs[:, 1]))).all()
        return super().act(obs, state, explore) | {"state": {"age": state["age"].add_(1)}}

    def value(self, obs, state):
        assert torch.equal(state["age"], obs[:, 2])
        return super().value(obs, state)


@modes
def test_only_finished_environments_lose_their_state(env):
    for buffer, estimator in ((SequenceBuffer(99, 2, overlap=1), NStep(1, 1)), (RolloutBuffer(length=2), GAE(1, 1))):
        agent = Recurrent()
        fit(agent, RLDataModule(env, buffer, estimator, total_steps=45, collect_steps=5))
        assert agent.batches and all(torch.equal(batch.state["age"], batch.obs[0, :, 2]) for batch in agent.batches)


@pytest.mark.parametrize("buffer, first_count", [(NStepBuffer(99), 4), (RolloutBuffer(), 0)])
def test_observation_statistics_come_from_training_alone(buffer, first_count):
    agent, counts = Probe(), []
    agent.normalizer = ObservationNormalizer(Counting.observation_space)
    moments = agent.normalizer.moments[0]
    data = RLDataModule(partial(Counting, 99), buffer, NStep(1, 1), total_steps=12, collect_steps=4, eval_every=4)
    fit(agent, data, callbacks=[LambdaCallback(on_train_batch_end=lambda *_: counts.append(int(moments.count)))])
    assert counts == [first_count, first_count + 4, first_count + 8]
    assert moments.mean[2] == (counts[-1] - 1) / 2 and agent.batches[-1].obs[:, 2].max() > 3
    assert "normalizer.moments.0.mean" in agent.state_dict()


def test_a_lost_life_ends_the_return_but_not_the_logged_episode():
    class Lives(Counting):
        def step(self, action):
            *result, info = super().step(action)
            return *result, {"lives": 3 - info["t"] // 2}

    data = replay(partial(Lives, 5), total_steps=5, life_key="lives")
    trainer = fit(Probe(), data)
    assert [len(episode["rewards"]) for episode in data.buffer.episodes()] == [2, 2, 1]
    assert (trainer.callback_metrics["train/return"], trainer.callback_metrics["train/length"]) == (15, 5)


def test_previous_action_and_reward():
    env = PreviousActionReward(Counting())
    first, second = env.reset()[0], env.step(1)[0]
    assert [first["previous_action"].tolist(), first["previous_reward"].tolist()] == [[0, 0], [0]]
    assert [second["previous_action"].tolist(), second["previous_reward"].tolist()] == [[0, 1], [1]]
    assert second in env.observation_space


@pytest.mark.parametrize("device", ["cpu"] + ["cuda"] * torch.cuda.is_available())
@pytest.mark.parametrize("storage", ["ram", "device"])
def test_environments_that_speak_torch(device, storage):
    class Tensors(gym.vector.VectorWrapper):
        def reset(self, **options):
            return torch.tensor(self.env.reset(**options)[0], device=device), {}

        def step(self, action):
            assert action.device.type == device
            return *(torch.tensor(part, device=device) for part in self.env.step(action.cpu().numpy())[:4]), {}

    data = replay(lambda: Tensors(VECTORS["NEXT_STEP-sync"]()), NStepBuffer(99, storage=storage), total_steps=30)
    fit(Probe(), data, accelerator=device)
    assert_unbroken(held(data.buffer).obs.int().tolist())


def test_background_collection_lags_by_one_round_and_keeps_the_ratio():
    agent = Probe()
    agent.corrects_lag = True
    data = RLDataModule(
        Counting, RolloutBuffer(), GAE(1, 1), total_steps=20, collect_steps=4, passes=2, background=True
    )
    trainer = fit(agent, data)
    assert [batch.extras["version"].unique().item() for batch in agent.batches[::2]] == [0, 0, 2, 4, 6]
    assert (trainer.callback_metrics["train/policy_lag"], data.env_steps, data.updates_done) == (2, 20, 10)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("fail_at", [None, 5])
def test_environments_are_closed_on_every_exit(background, fail_at):
    before = Counting._open_count, threading.active_count()
    data = replay(
        partial(Counting, fail_at=fail_at), num_envs=2, eval_every=4, eval_env=Counting, background=background
    )
    if fail_at:
        with pytest.raises(ZeroDivisionError, match="simulator broke"):
            fit(Probe(), data)
    else:
        fit(Probe(), data)
    assert (Counting._open_count, threading.active_count()) == before


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fault, error", [("fail_at", ZeroDivisionError), ("die_at", (EOFError, OSError))])
def test_a_failing_worker_ends_the_run_and_leaves_no_process(fault, error):
    before = set(multiprocessing.active_children())
    with pytest.raises(error):
        fit(Probe(), replay(lambda: gym.vector.AsyncVectorEnv([Counting, partial(Counting, **{fault: 3})])))
    assert set(multiprocessing.active_children()) == before


class NoValue(Probe):
    value = None


def rollout(estimator, **options):
    return RLDataModule(Counting, RolloutBuffer(), estimator, total_steps=9, collect_steps=1, **options)


TEXT = gym.spaces.Dict(note=gym.spaces.Tuple([gym.spaces.Text(5)]))
REFUSALS = {
    "no_act": (lambda: fit(type("Mute", (Probe,), {"act": None})(), replay()), "no act.*collector"),
    "no_value": (lambda: fit(NoValue(), rollout(GAE(1, 1))), r"no value\(\), which GAE needs"),
    "no_value_at_rollout_ends": (lambda: fit(NoValue(), rollout(MonteCarlo(1))), "which MonteCarlo needs"),
    "recurrent_on_steps": (lambda: fit(Recurrent(), replay()), "is recurrent"),
    "gae_on_windows": (lambda: RLDataModule(Counting, NStepBuffer(), GAE(1, 1), total_steps=9), "work together"),
    "updates_on_policy": (lambda: rollout(GAE(1, 1), updates=2), "set passes"),
    "uncorrected_lag": (lambda: fit(Probe(), rollout(GAE(1, 1), background=True)), "vtrace"),
    "min_epochs": (lambda: fit(Probe(), replay(), min_epochs=2), "min_epochs"),
    "true_half": (lambda: fit(Probe(), replay(), precision="bf16-true"), "bf16-mixed"),
    "vector_size": (lambda: fit(Probe(), replay(VECTORS["SAME_STEP-sync"], num_envs=2)), "vector of 3"),
    "instance": (lambda: replay(gym.make("CartPole-v1")), "function that returns"),
    "space": (lambda: replay(partial(Spaces, TEXT, Counting.action_space)), r"obs\.note\.0 has the unsupported"),
    "info_key": (
        lambda: fit(Probe(), replay(info_keys=["speed"], total_steps=400, collect_steps=400)),
        "has no 'speed'",
    ),
    "offline": (lambda: fit(Probe(), replay(offline_updates=5)), "demonstrations"),
    "no_goals": (lambda: fit(Probe(), replay(buffer=NStepBuffer(hindsight=Hindsight()))), "achieved_goal"),
}


@pytest.mark.parametrize("attempt, message", REFUSALS.values(), ids=REFUSALS)
def test_refusals(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_hindsight_needs_compute_reward():
    goals = gym.spaces.Dict(achieved_goal=Counting.action_space, desired_goal=Counting.action_space)
    with pytest.raises(ValueError, match="compute_reward"):
        fit(Probe(), replay(partial(Spaces, goals, Counting.action_space), NStepBuffer(hindsight=Hindsight())))


@pytest.mark.parametrize("total_steps", [0, 4])
def test_updates_on_demonstrations_come_first(total_steps):
    source, buffer, agent = replay(), NStepBuffer(99), Probe()
    fit(Probe(), source)
    buffer.add_demonstrations(source.buffer.episodes())
    data = replay(buffer=buffer, offline_updates=7, total_steps=total_steps, eval_every=3, eval_episodes=2)
    trainer = fit(agent, data)
    assert (len(agent.batches), data.env_steps, data.progress) == (7 + total_steps, total_steps, 1)
    assert all(batch.extras["demo"].all() for batch in agent.batches[:7])
    assert trainer.current_epoch == (2 if total_steps else 3)


def test_the_logger_gets_environment_steps(tmp_path):
    fit(Probe(), replay(num_envs=2, collect_steps=50, total_steps=100), logger=L.pytorch.loggers.CSVLogger(tmp_path))
    rows = np.genfromtxt(next(tmp_path.rglob("metrics.csv")), delimiter=",", names=True)
    assert len(rows) >= 20 and np.array_equal(rows["step"], rows["env_steps"])


def test_a_round_that_passes_the_runs_end_reports_once_from_there(tmp_path):
    fit(Probe(), replay(num_envs=1, collect_steps=50, total_steps=10), logger=L.pytorch.loggers.CSVLogger(tmp_path))
    steps = np.genfromtxt(next(tmp_path.rglob("metrics.csv")), delimiter=",", names=True)["env_steps"]
    assert set(steps[steps >= 10]) == {50}


def test_a_step_without_its_life_key_is_no_lost_life():
    class Forgetful(Counting):
        def step(self, action):
            *result, info = super().step(action)
            return *result, {"lives": 3} if info["t"] == 1 else {}

    with pytest.raises(ValueError, match="life_key=lives must be in every step's info"):
        fit(Probe(), replay(partial(Forgetful, 5), life_key="lives"))


def test_statistics_cover_every_episode_since_the_last_report():
    # In their first two steps, these end episodes of one step, that pay 1, and of two, that pay 3.
    lengths = iter([1] * 30 + [2] * 10)
    envs = gym.vector.SyncVectorEnv([lambda: Counting(next(lengths))] * 40)
    data = RLDataModule(lambda: envs, NStepBuffer(999), NStep(1, 1), total_steps=8000, collect_steps=2)
    metrics = fit(Probe(), data, max_steps=1).callback_metrics
    assert (metrics["env_steps"], metrics["train/return"], metrics["train/length"]) == (80, 1.5, 1.25)


def test_a_large_round_reaches_the_statistics_whole_and_only_afterwards(monkeypatch):
    monkeypatch.setattr("rl_data.moments._MOST_UNSEEN_BYTES", 30)  # Three observations.

    def run(ckpt_path=None):
        agent, seen = Probe(), []
        agent.normalizer = ObservationNormalizer(Counting.observation_space)
        moments = agent.normalizer.moments[0]

        def note(trainer, *_):
            seen.append((int(moments.count), float(moments.mean[2])))
            if trainer.datamodule.updates_done == 2:
                trainer.save_checkpoint("two.ckpt")

        data = RLDataModule(partial(Counting, 99), RolloutBuffer(), NStep(1, 1), total_steps=24, collect_steps=8)
        fit(agent, data, ckpt_path, callbacks=[LambdaCallback(on_train_batch_end=note)])
        return seen

    assert run() == [(0, 0), (8, 3.5), (16, 7.5)]
    assert run("two.ckpt") == [(16, 7.5)]
