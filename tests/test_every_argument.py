"""Every argument of `RLDataModule`, and every attribute that holds an argument, has its effect or is refused.

A new argument fails here until it has a case.
"""

import dataclasses
import functools
import inspect

import gymnasium as gym
import pytest
from game_toys import Crowd, Duel
from offline_toys import recorded
from run_toys import loses_lives
from toys import Counting, Probe, fit

from rl_data import (
    GAE,
    Draw,
    Info,
    MonteCarlo,
    NStep,
    NStepBuffer,
    RayOptions,
    Retrace,
    ReturnToGo,
    RLDataModule,
    RolloutBuffer,
    SelfPlay,
    SettingError,
    Stream,
    Streams,
    TDLambda,
    VTrace,
)
from rl_data.agents import DQN, PPO
from rl_data.attributes import argument_defaults
from rl_data.collect.seeds import seed_globals

SPLIT = {"few": ["agent_1"], "many": ["agent_0", "agent_2"]}
SMALL = {"total_steps": 32, "num_envs": 2, "collect_steps": 4, "batch_size": 4, "eval_episodes": 2}


def replay():
    return {"env": "CartPole-v1", "buffer": NStepBuffer(99), "estimator": NStep(2, 0.5), **SMALL}


def on_policy():
    return replay() | {"buffer": RolloutBuffer(), "estimator": GAE(0.9, 0.5)}


def drawing():
    return replay() | {"estimator": None, "batch_size": None, "draws": Draw(4, NStep(1, 0.5))}


def evaluating():
    return replay() | {"eval_every": 16}


def sampling():
    return on_policy() | {"eval_every": 16}


def with_lives():
    return replay() | {"env": loses_lives}


def with_dataset():
    return replay() | {"env": Counting}


def crowd():
    return on_policy() | {"env": Crowd}


def crowd_with_opponent():
    return crowd() | {"eval_every": 16, "eval_opponent": "random"}


def duel():
    return on_policy() | {"env": Duel, "eval_every": 16}


# In each run, each of these arguments must change what is learned, logged or saved.
EFFECTS = {
    replay: {
        "env": "Acrobot-v1",
        "buffer": NStepBuffer(8),
        "estimator": NStep(1, 0.5),
        "total_steps": 24,
        "num_envs": 1,
        "batch_size": 5,
        "collect_steps": 2,
        "updates": 2,
        "warmup_steps": 16,
        "seed": 1,
        "eval_every": 16,
        "eval_env": "CartPole-v1",
        "background": True,
        "save_buffer": False,
    },
    on_policy: {"passes": 2},
    sampling: {"eval_explore": True},
    drawing: {"draws": Draw(5, NStep(1, 0.5))},
    evaluating: {
        "eval_episodes": 5,
        "eval_max_steps": 2,
        "eval_env": lambda: gym.make("CartPole-v1", max_episode_steps=3),
    },
    with_lives: {"info_keys": ["lives"], "life_key": "lives"},
    with_dataset: {"offline_updates": 2},
    crowd: {"global_state": True, "teams": True, "groups": {"all": ["agent_2", "agent_1", "agent_0"]}},
    crowd_with_opponent: {"sides": SPLIT},
    duel: {"eval_opponent": "random", "self_play": SelfPlay(pool=2, every=8)},
}
# In each run, these could have no effect, or mean nothing.
REFUSED = {
    replay: {
        "passes": 2,
        "ray": RayOptions(cpus=2),
        "groups": SPLIT,
        "sides": SPLIT,
        "global_state": True,
        "teams": True,
        "self_play": SelfPlay(pool=2),
        "offline_updates": 2,
        "background": "no",
        "save_buffer": "no",
        "compile": "no",
        "eval_explore": "no",
    },
    on_policy: {"updates": 2, "warmup_steps": 8},
    drawing: {"batch_size": 256, "estimator": NStep(1, 0.5)},
}
ELSEWHERE = {"actors"}  # The tests of Ray actors show its effect, and that of `ray`; those of graphs, of `compile`.


def cases(table):
    return [pytest.param(run, name, id=f"{run.__name__}-{name}") for run in table for name in table[run]]


def outcome(run, data):
    """What a run learned, logged and would save."""
    if run is with_dataset:
        data.add_dataset(recorded())
    seed_globals(0)
    agent = (PPO if data.buffer.on_policy else DQN)(data.observation_space, data.action_space, hidden=[4])
    fit(agent, data)
    logged = {key: value for key, value in data.metrics.latest.items() if not key.startswith("time/")}
    extras = [sorted(episode["extras"]) for episode in data.buffer.episodes()]
    saves_buffer = data.state_dict()["ranks"][0]["buffer"] is not None
    return repr(([weight.tolist() for weight in agent.parameters()], logged, extras, saves_buffer))


@functools.cache
def plain_outcome(run):
    first, second = (outcome(run, RLDataModule(**run())) for _ in range(2))
    assert first == second  # Otherwise any argument would seem to have an effect.
    return first


def test_every_argument_has_a_case():
    covered = {name for table in (EFFECTS, REFUSED) for arguments in table.values() for name in arguments}
    assert covered | ELSEWHERE == set(inspect.signature(RLDataModule).parameters)


@pytest.mark.filterwarnings("ignore:An evaluation episode was cut off")
@pytest.mark.parametrize("run, name", cases(EFFECTS))
def test_an_argument_has_its_effect_and_so_does_assigning_it_unless_that_is_refused(run, name):
    value = EFFECTS[run][name]
    expected = outcome(run, RLDataModule(**run() | {name: value}))
    assert expected != plain_outcome(run)
    data = RLDataModule(**run())
    if name in ("estimator", "batch_size", "eval_episodes", "eval_max_steps", "save_buffer"):
        setattr(data, name, value)
        assert outcome(run, data) == expected
    else:
        with pytest.raises(SettingError, match=f"RLDataModule.{name} cannot change"):
            setattr(data, name, value)


@pytest.mark.parametrize("run, name", cases(REFUSED))
def test_an_argument_without_effect_is_refused(run, name):
    with pytest.raises(SettingError, match=name):
        outcome(run, RLDataModule(**run() | {name: REFUSED[run][name]}))


@pytest.mark.parametrize("name", argument_defaults(RLDataModule))
def test_no_attribute_of_the_datamodule_takes_nonsense(name):
    data = RLDataModule(**replay())
    before = getattr(data, name)
    with pytest.raises(SettingError, match=name):
        setattr(data, name, "nonsense")
    assert getattr(data, name) is before


def test_a_change_that_could_not_be_followed_is_refused():
    with pytest.raises(SettingError, match="number of updates"):
        RLDataModule(**on_policy()).batch_size = 2
    with pytest.raises(SettingError, match="'cost'"):
        RLDataModule(**replay()).estimator = Streams(NStep(1, 0.5), cost=Stream(NStep(1, 0.5), Info("cost")))
    with pytest.raises(SettingError, match="warmup_steps has no effect offline"):
        RLDataModule.offline(recorded(), NStep(1, 0.5), updates=2, warmup_steps=5)


def test_an_offline_run_plays_its_eval_env_at_the_end():
    data = RLDataModule.offline(recorded(), Draw(4, NStep(1, 0.5)), updates=5, eval_env=Counting, eval_episodes=1)
    fit(Probe(), data)
    assert (data.metrics.latest["eval/return"], data.metrics.evaluations) == (1 + 2, 1)


PARTS = [
    NStep(2, 0.5),
    MonteCarlo(0.5),
    ReturnToGo(),
    *(kind(0.5, 0.5) for kind in (GAE, TDLambda, Retrace, VTrace)),
    Stream(NStep(1, 0.5)),
    Draw(4),
]


@pytest.mark.parametrize("part", PARTS, ids=lambda part: type(part).__name__)
def test_no_attribute_of_an_estimator_or_a_draw_takes_nonsense(part):
    for name in argument_defaults(type(part)):
        with pytest.raises((SettingError, dataclasses.FrozenInstanceError), match=name):
            setattr(part, name, "nonsense")


def test_a_buffers_device_is_checked_in_python_too():
    with pytest.raises(SettingError, match="device=gpu is no device of torch's"):
        NStepBuffer(device="gpu")
