"""`call_envs` and `on_episodes`, and a state that is only for acting."""

from functools import partial

import lightning as L
import numpy as np
import pytest
import stand_ins as sims
import torch
from curriculum_toys import Corridor, corridor_game
from odd_envs import Counters, sync
from simulated_fork import simulated
from toys import Probe, fit, make_trainer

from rl_data import GAE, NStep, NStepBuffer, RLDataModule, RolloutBuffer
from rl_data.collect.envs import EnvRecipe, lane
from rl_data.settings import SettingError

pytestmark = pytest.mark.filterwarnings("error:This resume is not exact", "error:The environments could not")
POOL = pytest.param(EnvRecipe(Corridor, vector="pool", workers=2), marks=pytest.mark.slow, id="pool")


def module(env, steps=60, **options):
    settings = {"total_steps": steps, "num_envs": 3, "collect_steps": 2, "batch_size": 2} | options
    return RLDataModule(env, NStepBuffer(999), NStep(1, 1), **settings)


class Watcher(L.Callback):
    def __init__(self):
        self.episodes = []

    def on_episodes(self, episodes):
        self.episodes += episodes


class Teacher(Watcher):
    """Raises the level after each round in which an episode ended, and saves after each update."""

    def setup(self, trainer, agent, stage):
        self.data = trainer.datamodule

    def on_episodes(self, episodes):
        super().on_episodes(episodes)
        self.results = self.data.call_envs("raise_level", by=[1])

    def on_train_batch_end(self, trainer, *_):
        trainer.save_checkpoint(f"{self.data.updates_done}.ckpt")


def stored(data):
    return [(episode["observations"].tolist(), episode["rewards"].tolist()) for episode in data.buffer.episodes()]


@pytest.mark.parametrize(
    "env",
    [
        Corridor,
        EnvRecipe(Corridor, autoreset="same_step"),
        lambda: sync(Corridor(), Corridor(), Corridor()),
        POOL,
    ],
)
def test_each_finished_episode_is_reported_once_with_its_last_info(env):
    data = module(env)
    fit(Probe(), data, callbacks=[watcher := Watcher()])
    finished = [episode for episode in data.buffer.episodes() if episode["terminations"][-1]]
    expected = [(len(each["rewards"]), each["rewards"].sum(dtype=float)) for each in finished]
    by_lane = sorted(watcher.episodes, key=lambda episode: episode["lane"])
    np.testing.assert_allclose([(each["length"], each["return"]) for each in by_lane], expected, rtol=1e-6)
    assert {each["lane"] for each in by_lane} == {0, 1, 2}
    for episode in by_lane:
        assert episode["info"] == {"t": episode["length"], "name": "corridor", "nested": {"level": 0}}


def test_the_agents_hook_gets_no_reset_steps_and_no_evaluation_episodes():
    class Agent(Probe):
        episodes = ()

        def on_episodes(self, episodes):
            self.episodes += tuple(episodes)

    env = EnvRecipe(partial(Counters, "next_step", lengths=(2, 5)), autoreset="next_step")
    fit(agent := Agent(), module(env, 12, num_envs=2, eval_every=4))
    ended = [
        {"return": length, "length": length, "lane": lane, "info": {"t": length}}
        for lane, length in ((0, 2), (0, 2), (1, 5))
    ]
    assert list(agent.episodes) == ended


def test_a_simulators_episodes_have_their_info_keys_and_success():
    fit(sims.Player(), module(sims.SameStep, 18, info_keys=["t"]), callbacks=[watcher := Watcher()])
    lanes = [sims.scripted_steps(number, 6) for number in range(3)]
    expected = [
        {
            "return": sum(step.reward for step in steps[t - steps[t].age : t + 1]),
            "length": steps[t].age + 1,
            "lane": number,
            "info": {"success": number == 0, "t": steps[t].age + 1},
        }
        for t in range(6)
        for number, steps in enumerate(lanes)
        if steps[t].ends
    ]
    assert watcher.episodes == expected


def test_a_call_reaches_training_and_leaves_evaluation_alone():
    data = module(Corridor, eval_every=30, eval_episodes=3)
    assert data.call_envs("raise_level", [10]) == []
    fit(Probe(), data, callbacks=[teacher := Teacher()])
    assert teacher.episodes[0]["info"]["nested"]["level"] == 10 < teacher.episodes[-1]["info"]["nested"]["level"]
    assert teacher.results == [teacher.results[0]] * 3 and teacher.results[0] > 11
    assert data.metrics.latest["eval/return_max"] < 10 < data.metrics.latest["train/return"]


class Levels(sims.Saving):
    """Its level is no part of its `state_dict`."""

    level = 0

    def raise_level(self, by):
        self.level += by[0]

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + 1_000 * self.level, *rest


def test_evaluation_stops_borrowing_a_simulator_that_has_had_a_call():
    data = module(Levels, eval_every=12, eval_episodes=3)
    fit(sims.Player(), data, callbacks=[Teacher()])
    assert data.metrics.latest["eval/return"] < 1_000 < data.metrics.latest["train/return"]


def assert_resumes_exactly(env, agent=Probe, updates=(1, 4, 7), view=stored, **options):
    whole = module(env, **options)
    fit(agent(), whole, callbacks=[teacher := Teacher()])
    for update in updates:
        resumed = module(env, **options)
        fit(agent(), resumed, f"{update}.ckpt", callbacks=[later := Teacher()])
        assert view(resumed) == view(whole)
        assert later.episodes and later.episodes == teacher.episodes[-len(later.episodes) :]


@pytest.mark.parametrize("env", [Corridor, POOL])
def test_a_resume_repeats_the_calls_within_the_open_episodes(env, monkeypatch):
    monkeypatch.setattr(lane, "MAX_ACTIONS", 6)  # Longer than an episode, and too short to replay the run.
    assert_resumes_exactly(env, updates=(4, 7))


def test_a_resume_repeats_the_calls_in_a_replay_of_the_whole_run():
    assert_resumes_exactly(lambda: sync(Corridor(), Corridor(), Corridor()))


def test_a_resume_repeats_the_calls_of_a_background_run():
    assert_resumes_exactly(Corridor, background=True, updates=(4,))


def test_a_resume_repeats_the_calls_of_a_simulator():
    def rewards(data):
        return [episode["rewards"].tolist() for episode in data.buffer.episodes()]

    assert_resumes_exactly(Levels, sims.Player, view=rewards)


def test_a_resume_repeats_the_calls_of_a_pettingzoo_game():
    pytest.importorskip("pettingzoo")
    assert_resumes_exactly(corridor_game, updates=(4,))


def test_a_checkpoint_without_its_buffer_keeps_the_calls():
    fit(Probe(), module(Corridor, 30, save_buffer=False), callbacks=[before := Teacher()])
    with pytest.warns(UserWarning, match="holds no buffer"):
        fit(Probe(), module(Corridor), "5.ckpt", callbacks=[after := Teacher()])
    assert after.episodes[0]["info"]["nested"]["level"] == before.results[0]


@pytest.mark.parametrize(
    "arguments, message",
    [
        (("raise_levle", [1]), r"call_envs\('raise_levle'\): the environment has no method"),
        (("raise_level", object()), "got a object that a checkpoint cannot hold"),
        (("reset",), r"cannot call reset\(\)"),
    ],
)
def test_a_call_that_cannot_be_made_or_repeated_is_refused(arguments, message):
    data = module(Corridor)
    with pytest.raises(SettingError, match=message):
        data.call_envs(*arguments)
        fit(Probe(), data)
    assert data.env_steps == 0


def test_a_call_between_fits_is_made_and_one_after_the_run_is_refused():
    data = module(Corridor)
    fit(Probe(), data, max_steps=2)
    assert data.call_envs("raise_level", [10]) == []
    fit(Probe(), data, callbacks=[watcher := Watcher()])
    assert watcher.episodes[-1]["info"]["nested"]["level"] == 10
    with pytest.raises(SettingError, match="after the run's end"):
        data.call_envs("raise_level", [1])


@pytest.mark.parametrize("background", [False, True])
def test_a_call_from_act_is_refused(background):
    class Meddling(Probe):
        def act(self, obs, state, explore):
            if data.env_steps >= 6:
                data.call_envs("raise_level", [1])
            return super().act(obs, state, explore)

    data = module(Corridor, background=background)
    with pytest.raises(SettingError, match="during a step"):
        fit(Meddling(), data)


class Clock(Probe):
    """Counts its episode's steps in a state that it does not learn from."""

    stores_state = False

    def initial_state(self, num_envs):
        return torch.zeros(num_envs)

    def act(self, obs, state, explore):
        assert torch.equal(state, obs[:, 0])
        return {"action": torch.zeros(len(obs), dtype=torch.long), "state": state + 1}

    def value(self, obs, state):
        assert state is None
        return obs[:, 0]


@pytest.mark.parametrize("parts", [lambda: (NStepBuffer(99), NStep(2, 1)), lambda: (RolloutBuffer(), GAE(0.5, 0.5))])
@pytest.mark.parametrize("env", [Corridor, corridor_game])
def test_a_state_for_acting_follows_episodes_and_a_resume_and_is_not_stored(parts, env):
    def make(steps):
        return RLDataModule(env, *parts(), total_steps=steps, num_envs=3, collect_steps=2, batch_size=6, eval_every=30)

    fit(Clock(), make(30)).save_checkpoint("half.ckpt")
    fit(agent := Clock(), data := make(60), "half.ckpt")
    assert len(agent.batches) == 5 and not any({"state", "next_state"} & batch.extras.keys() for batch in agent.batches)
    assert not any("state" in name for name in data.buffer.store.schema.columns.template)


def test_a_state_on_plain_transitions_is_refused_with_the_way_out():
    agent = Clock()
    agent.stores_state = True
    with pytest.raises(SettingError, match="stores_state = False"):
        fit(agent, module(Corridor))


@pytest.mark.slow
@simulated
def test_on_a_device_episodes_and_a_state_for_acting_are_those_of_the_host(sim):
    class Noisy(sims.Player):
        stores_state = False
        capturable = True

        def initial_state(self, num_envs):
            return torch.zeros(num_envs, 1, device=self.device)

        def act(self, obs, state, explore):
            return {"action": state / 4, "state": state + 1}

    fit(sims.Player(), module(sims.SameStep, info_keys=["t"]), callbacks=[on_host := Watcher()])
    data = module(partial(sims.SameStep, device=sim.DEVICE), info_keys=["t"])
    make_trainer(callbacks=[on_device := Watcher()], **sim.trainer_options()).fit(Noisy(), datamodule=data)
    assert on_device.episodes == on_host.episodes and len(on_host.episodes) > 20
    assert data.buffer.store.device == sim.DEVICE
