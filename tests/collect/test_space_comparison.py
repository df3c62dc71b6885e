"""Weights, resumes, datasets, groups, opponents and evaluation all compare spaces in the same way."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import damage
from game_toys import Crowd
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from toys import Probe, Spaces, fit, make_trainer

from rl_data import Draw, EnvRecipe, NStep, NStepBuffer, RLDataModule, SettingError, export_minari
from rl_data.agents import DQN, SAC, TD3
from rl_data.cli.saved import load_weights
from rl_data.collect.envs.agent_groups import AgentGroups, Reports
from rl_data.collect.multiagent.collector import MultiAgentOptions
from rl_data.collect.spaces import difference
from rl_data.lightning.policy import ModulePolicy

UNIT, TWO = Box(-1, 1, (2,)), Discrete(2)
CUE_FIRST, NOISE_FIRST = Dict([("cue", UNIT), ("noise", UNIT)]), Dict([("noise", UNIT), ("cue", UNIT)])
# The spaces of training, those that are met later, and what the refusal says.
PAIRS = {
    "kind": ((UNIT, TWO), (MultiBinary(2), TWO), "obs has the kind Box"),
    "shape": ((UNIT, TWO), (Box(-1, 1, (1, 2)), TWO), r"obs has the shape \[2\]"),
    "dtype": ((UNIT, TWO), (Box(-1, 1, (2,), np.float64), TWO), "obs has the dtype float32"),
    "bounds": ((UNIT, TWO), (Box(-2, 2, (2,)), TWO), r"obs has the lower bound -1.0 in .*, but -2.0"),
    "size": ((UNIT, TWO), (UNIT, Discrete(3)), "action has the size 2 in .*, but 3"),
    "start": ((UNIT, TWO), (UNIT, Discrete(2, start=-1)), "action has the start 0"),
    "sizes": ((MultiDiscrete([2, 3]), TWO), (MultiDiscrete([3, 2]), TWO), r"obs has the size \[2 3\]"),
    "order": ((CUE_FIRST, TWO), (NOISE_FIRST, TWO), r"obs has the key order \['cue', 'noise'\]"),
    "keys": ((CUE_FIRST, TWO), (Dict([("cue", UNIT), ("other", UNIT)]), TWO), "obs has the keys"),
    "nested": ((Tuple([UNIT, TWO]), TWO), (Tuple([UNIT, Discrete(3)]), TWO), r"obs\.1 has the size 2"),
}


class Idle(Probe):
    def __init__(self, observation_space=None, action_space=None):
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space

    def act(self, obs, state, explore):
        return torch.zeros(1, dtype=torch.long)


class Seeded(Spaces):
    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(0)
        return super().reset(seed=seed)


class Declared(list):
    """Episodes that declare their spaces, as a Minari dataset does."""

    def __init__(self, observation_space, action_space):
        samples = [observation_space.sample() for _ in range(5)]
        if isinstance(observation_space, Dict):
            observations = {key: np.stack([each[key] for each in samples]) for key in observation_space}
        else:
            is_tuple = isinstance(observation_space, Tuple)
            observations = tuple(map(np.stack, zip(*samples, strict=True))) if is_tuple else np.stack(samples)
        actions = np.stack([action_space.sample() for _ in range(4)])
        ends = {"terminations": np.arange(4) == 3, "truncations": np.zeros(4, bool)}
        super().__init__([{"observations": observations, "actions": actions, "rewards": np.ones(4), **ends}])
        self.observation_space, self.action_space = observation_space, action_space


def run_in(spaces, total_steps=2, **options):
    env = partial(Seeded, *spaces)
    return RLDataModule(env, NStepBuffer(99), NStep(1, 0.5), total_steps=total_steps, eval_episodes=1, **options)


def saved(spaces, weights_only=False):
    fit(Idle(), run_in(spaces)).save_checkpoint("run.ckpt", weights_only=weights_only)
    return "run.ckpt"


def as_weights(first, second):
    load_weights(Idle(), second, Path(saved(first, weights_only=True)), trust=False, check_config=True)


def as_opponent(first, second):
    reports = Reports({"a": second, "b": second}, AgentGroups(), None, False)
    MultiAgentOptions(opponent=ModulePolicy(Idle(*first))).check(reports)


WAYS = {
    "weights": as_weights,
    "validate": lambda first, second: make_trainer().validate(
        Idle(), run_in(second), ckpt_path=saved(first, weights_only=True), verbose=False
    ),
    "resume": lambda first, second: fit(Idle(), run_in(second, 4), saved(first)),
    "dataset": lambda first, second: run_in(second).add_dataset(Declared(*first)),
    "group": lambda first, second: Reports({"a": first, "b": second}, AgentGroups(), None, False),
    "opponent": as_opponent,
    "evaluation": lambda first, second: run_in(first, eval_env=partial(Spaces, *second)).evaluate(Idle()),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("pair", PAIRS)
def test_every_way_gives_the_same_answer(way, pair):
    first, second, message = PAIRS[pair]
    if way == "dataset" and pair in ("dtype", "order"):  # Its arrays are looked up by key, and cast.
        WAYS[way](first, second)
        return
    with pytest.raises(SettingError, match=message) as error:
        WAYS[way](first, second)
    assert "\n" not in str(error.value)


@pytest.mark.filterwarnings("ignore:The environments could not be restored")  # `Spaces` observes at random.
@pytest.mark.parametrize("way", WAYS)
def test_equal_spaces_pass_and_so_do_bounds_for_an_unbounded_observation(way):
    WAYS[way]((Dict([("b", Box(-np.inf, np.inf, (2,))), ("a", UNIT)]), TWO), (Dict([("b", UNIT), ("a", UNIT)]), TWO))


def test_unbounded_actions_differ_from_bounded_ones():
    assert "lower bound -inf" in difference((UNIT, Box(-np.inf, np.inf, (2,))), (UNIT, UNIT), ("a", "b"))


def test_a_reference_agent_refuses_weights_for_another_key_order():
    fit(DQN(CUE_FIRST, TWO, hidden=[4]), run_in((CUE_FIRST, TWO))).save_checkpoint("run.ckpt")
    assert list(DQN.load_from_checkpoint("run.ckpt").observation_space) == ["cue", "noise"]
    with pytest.raises(SettingError, match="key order"):
        DQN.load_from_checkpoint("run.ckpt", observation_space=NOISE_FIRST, action_space=TWO)


@pytest.mark.parametrize("kind", [TD3, SAC])
def test_a_policy_for_narrow_actions_is_not_stretched_to_pendulums(kind):
    episodes = list(Declared(Box(-1, 1, (3,)), Box(-0.5, 0.5, (1,))))
    episodes[0]["actions"][:2, 0] = -0.5, 0.5

    def offline(**options):
        data = RLDataModule.offline(episodes, Draw(4, NStep(1, 0.9)), updates=2, **options)
        fit(kind(data.observation_space, data.action_space, hidden=[4]), data).save_checkpoint("offline.ckpt")

    def go_online():
        draw = Draw(4, NStep(1, 0.9))
        data = RLDataModule("Pendulum-v1", NStepBuffer(99), draws=draw, total_steps=2, offline_updates=2)
        data.add_dataset(episodes)
        fit(kind(data.observation_space, data.action_space, hidden=[4]), data, "offline.ckpt")
        return data

    offline()
    with pytest.raises(SettingError, match=r"action has the lower bound -0.5 in the checkpoint, but -2.0"):
        go_online()
    offline(spaces=(Box(-np.inf, np.inf, (3,)), Box(-2, 2, (1,))))
    assert go_online().env_steps == 2


@pytest.mark.parametrize(
    "declared, own", [(TWO, Discrete(3)), (Box(-1, 1, (1,)), Box(-2, 2, (1,)))], ids=["Discrete", "Box"]
)
def test_a_minari_dataset_must_declare_the_environments_spaces(declared, own, monkeypatch, tmp_path):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    buffer = NStepBuffer()
    buffer.add_demonstrations(Declared(NOISE_FIRST, declared))
    export_minari(buffer, "toy-v0", NOISE_FIRST, declared)
    run_in((NOISE_FIRST, declared)).add_dataset("toy-v0")
    with pytest.raises(SettingError, match=r"action has the .* in the dataset"):
        run_in((NOISE_FIRST, own)).add_dataset("toy-v0")


def test_validate_and_load_from_checkpoint_verify_the_checksums():
    fit(DQN(UNIT, TWO, hidden=[128, 128]), run_in((UNIT, TWO))).save_checkpoint("run.ckpt", weights_only=True)
    damage("run.ckpt")
    with pytest.raises(SettingError, match="is damaged"):
        make_trainer().validate(DQN(UNIT, TWO, hidden=[128, 128]), run_in((UNIT, TWO)), ckpt_path="run.ckpt")
    with pytest.raises(SettingError, match="is damaged"):
        DQN.load_from_checkpoint("run.ckpt", observation_space=UNIT, action_space=TWO)


def test_a_moved_memmap_run_resumes_from_a_file_url(tmp_path):
    def run(total_steps):
        return RLDataModule("CartPole-v1", NStepBuffer(99, storage="memmap"), NStep(1, 0.5), total_steps=total_steps)

    fit(Idle(), run(4), default_root_dir="first").save_checkpoint("first/checkpoints/last.ckpt")
    shutil.move("first", "moved")
    fit(Idle(), data := run(6), f"file://{tmp_path}/moved/checkpoints/last.ckpt", default_root_dir="elsewhere")
    assert len(data.buffer) == 6


def test_a_run_of_an_older_format_keeps_its_group_across_bounds():
    class Unequal(Crowd):
        def observation_space(self, agent):
            return Box(0, 1e7 * (1 + int(agent[-1])), (3,))

    def module(legacy_defaults):
        env = EnvRecipe(Unequal, legacy_defaults=legacy_defaults)
        return RLDataModule(env, NStepBuffer(99), NStep(1, 0.5), total_steps=2, num_envs=1)

    with pytest.raises(SettingError, match="cannot share a policy"):
        _ = module(False).observation_space
    assert module(True).observation_space.shape == (3,)
