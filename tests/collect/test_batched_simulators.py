"""Batched simulators, through scripted stand-ins. The real libraries are in `test_simulator_libraries.py`."""

import re
import sys
from collections import Counter
from contextlib import closing, nullcontext
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import stand_ins as sims
import torch
from batched_toys import SPOILS, Spoiled, hovering, replay, windows
from commands import Command, assert_same_weights, metrics, result, train, train_on_two_ranks
from lightning.pytorch.callbacks import LambdaCallback
from reference import STORAGES, nstep_of
from stand_ins import Player, Script, scripted_steps
from toys import fit

from rl_data import GAE, NStep, NStepBuffer, RLDataModule, RolloutBuffer, check_env
from rl_data.agents import PPO, SAC
from rl_data.collect import presets
from rl_data.collect.envs import EnvRecipe, VectorEnvAdapter
from rl_data.collect.hover import Hover
from rl_data.conversion import DataError
from rl_data.settings import SettingError

SHAPES = {  # The simulator, and how its steps depart from the script.
    "same_step": (sims.SameStep, {}),
    "hidden": (EnvRecipe(partial(sims.SameStep, final_obs=False), final_obs=False), {"hidden": True}),
    "ignored": (EnvRecipe(sims.SameStep, final_obs=False), {"hidden": True}),
    "overwritten": (EnvRecipe(sims.AliasesFinalObs, final_obs=False), {"hidden": True}),
    "wrapped": (lambda: gym.wrappers.OrderEnforcing(sims.SameStep()), {}),
    "only_batched_spaces": (sims.OnlyBatchedSpaces, {}),
    "never_resets": (EnvRecipe(sims.NeverResets, autoreset="disabled"), {}),
    "next_step": (EnvRecipe(sims.NextStep, autoreset="next_step"), {}),
    "numpy": (sims.InNumPy, {}),
    "vector_of_tensors": (sims.TensorVector, {}),
    "isaaclab": (sims.IsaacLab, {}),
    "isaaclab_hidden": (EnvRecipe(sims.IsaacLabByMask, final_obs=False), {"hidden": True}),
    "isaaclab_finite": (partial(sims.IsaacLab, is_finite_horizon=True), {"finite_horizon": True}),
    "mjlab": (sims.MjLab, {}),
    "mjlab_auto_reset": (partial(sims.MjLab, auto_reset=True), {}),
    "maniskill": (sims.ManiSkillVector, {}),
    "maniskill_no_auto_reset": (partial(sims.ManiSkillVector, auto_reset=False), {}),
    "maniskill_task": (sims.ManiSkillTask, {}),
}
shapes = pytest.mark.parametrize("env, departures", SHAPES.values(), ids=SHAPES)
storages = pytest.mark.parametrize("storage", STORAGES[::2], ids=lambda options: options["storage"])


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    for name, module in sims.MANISKILL_MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    EnvRecipe("CartPole-v1").probe(None)  # Closes a simulator that an earlier test built and never ran.
    Script._built = Script._open = 0


def opened(env, **options):
    return closing(VectorEnvAdapter(env if isinstance(env, EnvRecipe) else EnvRecipe(env), 3, **options))


@shapes
@storages
def test_replayed_rows_equal_the_reference(env, departures, storage):
    data = replay(env, NStepBuffer(300, **storage), info_keys=["t"])
    fit(Player(), data)
    batch = data.buffer.sample(1500, data.estimator)
    rows = {tuple(obs): row for row, obs in enumerate(batch.obs["policy"].tolist())}
    expected = windows(20, 2, reset_steps=env is SHAPES["next_step"][0], **departures)
    assert rows.keys() == expected.keys()
    for obs, row in rows.items():
        returns, discount, next_obs = nstep_of(expected[obs], 0.5)
        assert (batch.returns[row], batch.discount[row]) == (returns, discount)
        assert batch.next_obs["policy"][row].tolist() == next_obs.tolist()
        assert (batch.action[row], batch.extras["t"][row]) == (obs[2] / 4, obs[2] + 1)
    assert (Script._built, Script._open) == (1, 0)


@storages
@pytest.mark.parametrize("name", ["same_step", "hidden", "overwritten", "isaaclab_finite", "mjlab", "maniskill"])
def test_advantages_equal_the_reference(name, storage):
    env, departures = SHAPES[name]
    data = RLDataModule(env, RolloutBuffer(**storage), GAE(0.5, 0.5), total_steps=42, collect_steps=7, batch_size=21)
    fit(agent := Player(), data)
    assert len(agent.batches) == 2
    for number, batch in enumerate(agent.batches):
        expected = windows(7 * (number + 1), 3, **departures)
        assert len(batch.obs["policy"].unique(dim=0)) == 21
        for obs, advantage in zip(batch.obs["policy"].tolist(), batch.advantage.tolist(), strict=True):
            deltas = [s.reward + (not s.terminated) * s.next_obs[2] / 2 - s.obs[2] for s in expected[tuple(obs)]]
            assert advantage == pytest.approx(sum(delta / 4**k for k, delta in enumerate(deltas)))


@pytest.mark.parametrize("name", ["same_step", "numpy", "mjlab", "maniskill", "maniskill_task"])
def test_metrics_count_every_episode_and_carry_the_log(name):
    data = replay(SHAPES[name][0], num_envs=30, total_steps=180, collect_steps=6)
    reports = []
    data.metrics.publish = reports.append
    fit(Player(), data)
    lanes = [scripted_steps(lane, 6) for lane in range(30)]
    reports = [report for report in reports if report["env_steps"]]
    assert len(reports) == 6
    for t, report in enumerate(reports):
        ended = [(lane, steps[t - steps[t].age : t + 1]) for lane, steps in enumerate(lanes) if steps[t].ends]
        assert report["train/return"] == pytest.approx(np.mean([sum(s.reward for s in e) for _, e in ended]))
        assert report["train/length"] == pytest.approx(np.mean([len(episode) for _, episode in ended]))
        assert report["train/success_rate"] == pytest.approx(np.mean([lane == 0 for lane, _ in ended]))
        assert (report["env/height"], report["env/level"]) == (14.5, 7)


class ResetsTo50(gym.Env):
    """Two environments with tensor flags. Overwrites its observation, truncates at 2, and hides that."""

    num_envs = 2
    observation_space = gym.spaces.Box(0, 99, (2, 1))
    action_space = gym.spaces.Box(-1, 1, (2, 1))

    def reset(self, *, seed=None, options=None):
        self.obs = torch.zeros(2, 1)
        return self.obs, {}

    def step(self, action):
        self.obs += 1
        truncated = self.obs[:, 0] == 2
        self.obs[truncated] = 50
        return self.obs, torch.ones(2), torch.zeros(2, dtype=torch.bool), truncated, {}


def fit_on(env):
    data = RLDataModule(env, NStepBuffer(20), NStep(1, 0.5), total_steps=8, collect_steps=4, batch_size=2)
    fit(SAC(data.observation_space, data.action_space, hidden=[4]), data)
    return data


def test_a_hidden_last_observation_is_refused():
    with pytest.raises(DataError, match=r"gives no info\['final_obs'\].*env\.final_obs=false"):
        fit_on(ResetsTo50)


def test_final_obs_false_is_refused_where_it_has_no_effect():
    with pytest.raises(SettingError, match="only for a batched simulator"):
        fit_on(EnvRecipe("Pendulum-v1", final_obs=False))


def test_with_final_obs_false_the_last_observation_is_the_one_acted_on():
    data = fit_on(EnvRecipe(ResetsTo50, final_obs=False))
    batch = data.buffer.sample(200, data.estimator)
    assert set(zip(batch.obs[:, 0].tolist(), batch.next_obs[:, 0].tolist(), strict=True)) == {
        (0, 1),
        (1, 1),
        (50, 51),
        (51, 52),
    }
    assert data.num_envs == 2 and (batch.discount == 0.5).all()


class SharesAGroup(ResetsTo50):
    """Copies one group for `final_obs`. The other is float64, and constant unless it `moves`."""

    observation_space = gym.spaces.Dict(copied=ResetsTo50.observation_space, shared=ResetsTo50.observation_space)

    def __init__(self, moves, convert):
        self.moves, self.convert = moves, convert
        self.shared = torch.zeros(2, 1, dtype=torch.float64)

    def groups(self, copied):
        return {"copied": self.convert(copied), "shared": self.convert(self.shared)}

    def reset(self, *, seed=None, options=None):
        return self.groups(super().reset()[0]), {}

    def step(self, action):
        final = self.groups(self.obs + 1)
        obs, *rest, _ = super().step(action)
        self.shared.copy_(self.moves * obs)
        return self.groups(obs), *rest, {"final_obs": final}


@pytest.mark.parametrize("convert", [torch.as_tensor, torch.Tensor.numpy], ids=["torch", "numpy"])
@pytest.mark.parametrize("moves", [False, True])
def test_a_last_observation_that_the_reset_overwrote_is_refused_unless_it_is_constant(moves, convert):
    recipe = EnvRecipe(partial(SharesAGroup, moves, convert))
    with closing(VectorEnvAdapter(recipe, 2)) as stepper:
        stepper.reset([0])
        stepper.step(torch.zeros(2, 1))
        if moves:
            with pytest.raises(DataError, match=r"shares its memory.*env\.final_obs=false"):
                stepper.step(torch.zeros(2, 1))
        else:
            last = stepper.step(torch.zeros(2, 1)).next_obs
            assert {key: leaf[0].item() for key, leaf in last.items()} == {"copied": 2, "shared": 0}


@pytest.mark.parametrize("message", SPOILS)
def test_bad_data_is_refused_by_name(message):
    with pytest.raises(DataError, match=message):
        fit(Player(), replay(partial(Spoiled, SPOILS[message])))
    assert Script._open == 0


def test_a_vector_reward_gives_returns_for_each_part():
    def split(results):
        results[1] = torch.stack([results[1], -2 * results[1]], 1)

    data = replay(partial(Spoiled, split))
    fit(Player(), data)
    batch, expected = data.buffer.sample(100, data.estimator), windows(20, 2)
    sums = torch.tensor([nstep_of(expected[tuple(obs)], 0.5)[0] for obs in batch.obs["policy"].tolist()])
    assert torch.equal(batch.returns, torch.stack([sums, -2 * sums], 1))


def test_an_unknown_info_key_is_refused_at_the_first_step():
    with pytest.raises(DataError, match=r"no 'succes' at the first step.*success"):
        fit(Player(), replay(sims.SameStep, info_keys=["succes"]))


def test_a_wrapper_for_one_environment_is_refused():
    stack = partial(gym.wrappers.FrameStackObservation, stack_size=2)
    with pytest.raises(SettingError, match="does not fit a batched simulator"):
        VectorEnvAdapter(EnvRecipe(sims.SameStep, wrappers=[stack]), 3)


def test_a_factory_learns_its_size_seed_and_rank():
    told = []

    def make(num_envs, seed, rank):
        told.append((num_envs, seed, rank))
        return sims.SameStep(num_envs)

    for seed in (1, 2, 1):
        fit(Player(), replay(make, num_envs=5, seed=seed))
    assert told[0] == told[2] != told[1] and {(size, rank) for size, _, rank in told} == {(5, 0)}
    with pytest.raises(SettingError, match="env asks for num_envs"):
        replay(make, num_envs=None)


def test_evaluation_borrows_the_one_simulator_and_no_return_crosses_it():
    data = replay(sims.OneInstance, collect_steps=4, total_steps=36, eval_every=36, eval_episodes=6)
    fit(Player(), data, callbacks=[LambdaCallback(on_train_batch_end=lambda _, agent, *__: data.evaluate(agent))])
    assert Script._built == 1
    first_two = [step for lane in range(3) for step in scripted_steps(lane, 6) if step.obs[1] < 2]
    assert data.metrics.latest["eval/return"] == pytest.approx(sum(step.reward for step in first_two) / 6)
    assert data.metrics.latest["eval/success_rate"] == pytest.approx(1 / 3)
    batch, expected = data.buffer.sample(500, data.estimator), windows(4, 2)
    for row, obs in enumerate(batch.obs["policy"].tolist()):
        returns, discount, next_obs = nstep_of(expected[tuple(obs)], 0.5)
        assert (batch.returns[row], batch.discount[row]) == (returns, discount)
        assert batch.next_obs["policy"][row].tolist() == next_obs.tolist()


def test_one_recipe_for_training_and_evaluation_is_one_simulator():
    recipe = EnvRecipe(sims.OneInstance)
    fit(Player(), data := replay(recipe, eval_env=recipe, eval_episodes=3))
    assert Script._built == 1 and "eval/return" in data.metrics.latest


def test_background_collection_shares_the_simulator_with_evaluation():
    data = replay(sims.Saving, collect_steps=4, eval_every=12, eval_episodes=3, background=True)
    fit(Player(), data)
    held = {tuple(obs) for obs in data.buffer.sample(1500, data.estimator).obs["policy"].tolist()}
    assert held == set(windows(20, 1)) and Script._built == 1 and "eval/return" in data.metrics.latest


@pytest.mark.parametrize("env, exact", [(sims.SameStep, True), (sims.Saving, True), (sims.IsaacLab, False)])
def test_only_a_simulator_that_needs_a_replay_and_allows_it_keeps_an_action_log(env, exact):
    with opened(env) as stepper:
        stepper.reset([0])
        for _ in range(4):
            stepper.step(torch.zeros(3, 1))
        state = stepper.state_dict()
    assert (state["actions"] is not None) == (env is sims.SameStep)
    with opened(env) as stepper:
        assert stepper.restore(state) == exact
        assert not exact or stepper.obs["policy"].tolist() == [scripted_steps(n, 5)[4].obs.tolist() for n in range(3)]


def test_a_resume_without_a_replay_truncates_the_open_episodes():
    fit(Player(), replay(sims.IsaacLab, total_steps=12, collect_steps=4)).save_checkpoint("saved.ckpt")
    data = replay(sims.IsaacLab, total_steps=24, collect_steps=4)
    with pytest.warns(UserWarning, match="could not be restored"):
        fit(Player(), data, "saved.ckpt")
    batch, expected = data.buffer.sample(300, data.estimator), windows(4, 2)
    for row, obs in enumerate(batch.obs["policy"].tolist()):
        assert (batch.returns[row], batch.discount[row]) == nstep_of(expected[tuple(obs)], 0.5)[:2]


@pytest.mark.parametrize("kind", [PPO, SAC])
def test_no_python_loop_runs_over_the_environments(kind):
    def lines_run(num_envs):
        lines = Counter()

        def trace(frame, event, argument):
            if not re.search("/rl_data/(collect|loop)/", frame.f_code.co_filename):
                return None
            lines[frame.f_code.co_filename, frame.f_lineno] += 1
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            sizes = {"num_envs": num_envs, "total_steps": 8 * num_envs, "batch_size": 2 * num_envs}
            agent, data = hovering(kind, eval_every=8 * num_envs, capacity=8 * num_envs, **sizes)
            fit(agent, data).save_checkpoint("saved.ckpt")
            fit(*hovering(kind, capacity=8 * num_envs, **sizes | {"total_steps": 12 * num_envs}), "saved.ckpt")
        finally:
            sys.settrace(before)
        return lines

    few, many = lines_run(16), lines_run(400)
    assert not {place: times for place, times in (many - few).items() if times > 300}


@shapes
def test_check_env_passes_each_shape(env, departures):
    report = check_env(env, num_envs=3, steps=12, info_keys=["t"])
    assert report.faults == [] and report.reuses_arrays
    assert report.autoreset == ("next_step" if env is SHAPES["next_step"][0] else "same_step")
    assert report.exact_resume != ("cannot be replayed" in str(report))
    assert Script._open == 0 and (report.exact_resume or Script._built == 1)


def test_a_simulator_that_resets_within_the_step_is_refused_as_disabled():
    with pytest.raises(DataError, match=r"Set env\.autoreset=same_step"):
        fit(Player(), replay(EnvRecipe(sims.SameStep, autoreset="disabled")))


@pytest.mark.parametrize("missing", ["num_envs", "single_observation_space", "single_action_space"])
def test_an_incomplete_simulator_is_told_the_contract(missing):
    parts = {"num_envs": 3, "single_observation_space": sims.OBS, "single_action_space": sims.ACTION, "step": print}
    del parts[missing]
    with pytest.raises(SettingError, match=f"A batched simulator has .*{missing}"):
        EnvRecipe(lambda: SimpleNamespace(**parts)).probe(None)


def test_check_env_finds_a_wrong_mode_and_an_incomplete_state():
    assert "Set env.autoreset=disabled" in check_env(sims.NeverResets, steps=12).faults[-1]
    assert "env.final_obs=false" in check_env(sims.AliasesFinalObs, steps=12).faults[0]
    assert "set env.autoreset=next_step" in str(check_env(sims.NextStep, steps=12))
    forgetful = type("Forgetful", (sims.Saving,), {"load_state_dict": lambda self, state: None})
    assert "state_dict() leaves out" in str(check_env(forgetful, steps=12))


def test_the_isaaclab_preset_starts_the_runtime_and_asks_for_last_observations(monkeypatch):
    calls = []

    def parse_env_cfg(task, device, num_envs):
        return SimpleNamespace(compute_final_obs=False, num_envs=num_envs)

    def launch_simulation(cfg, launcher_args):
        calls.append(launcher_args)
        return nullcontext()

    monkeypatch.setitem(sys.modules, "isaaclab_tasks", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "isaaclab_tasks.utils", SimpleNamespace(parse_env_cfg=parse_env_cfg))
    monkeypatch.setitem(sys.modules, "isaaclab.app", SimpleNamespace(launch_simulation=launch_simulation))
    spec = gym.envs.registration.EnvSpec(
        "Isaac-Script", lambda cfg: sims.IsaacLab(**vars(cfg)), disable_env_checker=True
    )
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with opened(EnvRecipe(presets.isaaclab, {"task": spec.id, "device": "cpu"}), seed=5) as stepper:
        stepper.reset([0])
        assert stepper.step(torch.zeros(3, 1)).next_obs["policy"][0].tolist() == [0, 0, 1]
        assert stepper.envs.simulator.unwrapped.cfg.seed == 5 and calls == [{"device": "cpu"}]
    with pytest.raises(SettingError, match="Did you mean Isaac-Script"):
        presets.isaaclab("Isaac-Scrpt", 3)


SMALL = "num_envs=8", "batch_size=16", "env.device=cpu", "env.max_steps=5"


@pytest.mark.slow
@pytest.mark.parametrize("env", ["OneInstance", "OneInstanceUnbatched"])
def test_a_simulator_that_allows_one_instance_ends_with_a_result(env):
    arguments = "buffer=rollout", f"env._target_=stand_ins.{env}", "num_envs=1", "collect_steps=4", "passes=1"
    train("run", *arguments, "total_steps=8", "eval.every=0")
    assert result("run")["eval_return"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("experiment, more", [("ppo", "collect_steps=4"), ("sac", "warmup_steps=0")])
def test_the_experiments_train_resume_and_evaluate(experiment, more):
    arguments = f"experiment={experiment}_batched", more, *SMALL
    train("whole", *arguments, "total_steps=96")
    train("parts", *arguments, "total_steps=64")
    Command("resume=parts", "total_steps=96").wait()
    assert_same_weights("whole", "parts")
    assert all(any(row[key] for row in metrics("whole")) for key in ("env/distance", "train/success_rate"))
    assert "success rate" in Command("eval", "whole", "--episodes", "2").wait()
    assert "Resume: exact\nNo fault" in Command("check", *arguments, "total_steps=96").wait()


@pytest.mark.slow
def test_two_ranks_step_different_episodes_and_share_their_weights():
    watch = "+callbacks.fingerprint._target_=toys.Fingerprint"
    train_on_two_ranks("run", "experiment=ppo_batched", "collect_steps=4", *SMALL, "total_steps=128", watch)
    first, second = torch.load("rank0.pt"), torch.load("rank1.pt")
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert not torch.isin(first["obs"]["critic"][:, 6], second["obs"]["critic"][:, 6]).any()  # Each episode's wind.


def test_a_device_that_torch_does_not_know_is_refused_by_name():
    with pytest.raises(SettingError, match=r"device=gpu cannot be used here .* auto, cpu"):
        Hover(2, "gpu")
