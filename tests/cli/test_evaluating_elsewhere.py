"""`eval.env`, `eval.explore` and `rl-data eval --env`; and opening checkpoints that were saved in Python."""

import re
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning as L
import pytest
import torch
from commands import TINY, Command, checkpoint, contents, metrics, result, train
from game_toys import Crowd
from gymnasium.spaces import Box, Discrete
from toys import fit

from rl_data import GAE, NStep, NStepBuffer, RLDataModule, RolloutBuffer, SettingError, load_agent
from rl_data.agents import DQN, PPO
from rl_data.cli import arguments, dispatch
from rl_data.cli.build import Builder
from rl_data.cli.config import to_plain, typed
from rl_data.cli.trust import check_config
from rl_data.collect.seeds import seed_globals

HERE = __name__


class Pays(gym.Env):
    """Episodes of four steps. A step pays `pay`, and one more for action 1."""

    observation_space = Box(-1, 1, (1,))

    def __init__(self, pay=0.0, actions=2):
        self.pay, self.action_space = pay, Discrete(actions)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observation_space.low.copy(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.low.copy(), self.pay + action, self.steps == 4, False, {}


class Switches(L.LightningModule):
    """Takes `greedy` without exploring, and the other action with it."""

    def __init__(self, observation_space, action_space, greedy=0):
        super().__init__()
        self.save_hyperparameters(ignore=["observation_space", "action_space"])
        self.weight = torch.nn.Parameter(torch.zeros(action_space.n))
        self.note = None

    def act(self, obs, state, explore):
        return torch.zeros_like(obs[:, 0], dtype=torch.long) + (self.hparams.greedy ^ explore)

    def training_step(self, batch, batch_idx):
        return -self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = "kept"

    def on_load_checkpoint(self, checkpoint):
        self.note = checkpoint["note"]


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, kwargs in {"Pays-v0": {}, "PaysMore-v0": {"pay": 10}}.items():
        monkeypatch.setitem(gym.registry, name, gym.envs.registration.EnvSpec(name, Pays, kwargs=kwargs))


def evaluated(*overrides):
    """The training and the evaluation return of a run with these overrides."""
    agent = f"agent._target_={HERE}.Switches"
    command = arguments.read([*TINY, agent, "eval.every=64", "eval.episodes=2", *overrides])
    with arguments.composer(None) as compose:
        config = typed(to_plain(compose(command.overrides)))
    data, agent = Builder(config, set(map(arguments.key_of, command.overrides))).run()
    fit(agent, data)
    return data.metrics.latest["train/return"], data.metrics.latest["eval/return"]


SCALE = "{_target_:gymnasium.wrappers.ClipReward,min_reward:2}"
ELSEWHERE = {
    "env.id=Pays-v0": (4, 0),
    "env.id=Pays-v0 eval.explore=true": (4, 4),
    "env.id=Pays-v0 eval.env.id=PaysMore-v0": (4, 40),
    "env.id=Pays-v0 env.kwargs.pay=1 eval.env.kwargs.pay=2": (8, 8),
    "env.id=Pays-v0 env.kwargs.pay=1 eval.env.kwargs.actions=2": (8, 4),
    f"env.id=Pays-v0 eval.env.wrappers=[{SCALE}]": (4, 8),
    f"env.id=Pays-v0 env.wrappers=[{SCALE}] eval.env.wrappers=[]": (8, 0),
    f"env._target_={HERE}.Pays env.pay=1 eval.env.pay=3": (8, 12),
    f"env._target_={HERE}.Pays env.pay=1 eval.env.id=Pays-v0": (8, 0),
    f"env.id=Pays-v0 env.kwargs.pay=1 eval.env._target_={HERE}.Pays": (8, 0),
}


@pytest.mark.parametrize("overrides", ELSEWHERE)
def test_eval_env_changes_only_the_evaluation(overrides):
    assert evaluated(*overrides.split()) == ELSEWHERE[overrides]


REFUSED = {
    "eval.env.kwarg.pay=1": "Did you mean kwargs",
    "eval.env.info_keys=[a]": "eval.env.info_keys has no effect",
    "eval.env.id=a eval.env._target_=a.b": "exclude each other",
    "eval.env=pendulum": "eval.env must be a group",
    "eval.env.kwargs.actions=3": "action has the size 2 in training, but 3",
    "eval.explore=sometimes": "must be true or false",
}


@pytest.mark.parametrize("overrides", REFUSED)
def test_a_wrong_eval_env_is_refused(overrides):
    with pytest.raises(SettingError, match=REFUSED[overrides]):
        evaluated("env.id=Pays-v0", *overrides.split())


def test_exploring_in_evaluation_does_not_change_a_runs_course():
    def weights(**evaluation):
        data = RLDataModule(
            "Pendulum-v1", RolloutBuffer(), GAE(0.9, 0.9), total_steps=12, collect_steps=3, **evaluation
        )
        seed_globals(0)
        fit(agent := PPO(data.observation_space, data.action_space, hidden=[4], smooth_steps=5), data)
        return agent.state_dict()

    explored = weights(eval_every=6, eval_episodes=1, eval_explore=True)
    torch.testing.assert_close(explored, weights(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "config",
    [
        {"eval": {"env": {"_target_": "os.makedirs", "name": "x"}}},
        {"eval": {"env": {"id": "this:CartPole-v1"}}},
        {"eval": {"env": {"wrappers": ["builtins.print"]}}},
    ],
)
def test_a_saved_eval_env_is_checked_like_env(config):
    with pytest.raises(SettingError, match="the saved config has"):
        check_config(config)


@pytest.mark.slow
def test_a_run_evaluates_elsewhere_resumes_and_saves_no_secret():
    elsewhere = "eval.env.kwargs.sutton_barto_reward=true", "eval.env.kwargs.render_mode=${oc.env:MODE}"
    short = "trainer.accelerator=cpu", "eval.episodes=2", *TINY, "hydra.run.dir=run"
    Command(*short, *elsewhere, "eval.every=32", MODE="rgb_array").wait()
    Command("resume=run", "total_steps=96", MODE="rgb_array").wait()
    assert {float(row["eval/return"]) for row in metrics("run") if row["eval/return"]} == {-1}
    assert result("run")["eval_return"] == -1 and not any(b"rgb_array" in data for data in contents("run").values())
    assert "mean return -1.0" in Command("eval", "run", MODE="rgb_array").wait()
    assert "mean return -1.0" not in Command("eval", "run", "--env", "CartPole-v1").wait()
    assert "Exploring return" in train("other", *TINY, "eval.explore=true")
    assert checkpoint("other")["rl_data_run"]["config"]["eval"]["explore"]


@pytest.mark.slow
def test_the_best_score_starts_anew_when_a_resume_changes_the_evaluation():
    train("run", *TINY)
    best = Path("run/checkpoints/best.ckpt").read_bytes()
    assert result("run")["best_eval_return"] > 1
    assert "Evaluation has changed" in Command("resume=run", "eval.env.kwargs.sutton_barto_reward=true").wait()
    assert result("run")["best_eval_return"] == checkpoint("run", "best")["rl_data_run"]["best_return"] <= 0
    assert Path("run/earlier-runs/1/checkpoints/best.ckpt").read_bytes() == best
    assert "Evaluation has changed" not in Command("resume=run", "eval.episodes=3").wait()


# Checkpoints from Python


def save(env="Pays-v0", make=Switches, weights_only=False, **options):
    data = RLDataModule(env, NStepBuffer(99), NStep(1, 0.5), total_steps=3, **options)
    agent = make(data.observation_space, data.action_space)
    fit(agent, data).save_checkpoint("run.ckpt", weights_only=weights_only)
    return agent


@pytest.fixture
def score(capsys):
    def score(*options):
        dispatch(["eval", "run.ckpt", "--episodes", "2", *options])
        return float(re.search(r"mean return (\S+)", capsys.readouterr().out)[1])

    return score


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_checkpoint_that_names_its_agent_and_env_needs_nothing_else(weights_only, score):
    trained = save(make=partial(Switches, greedy=1), weights_only=weights_only)
    agent = load_agent("run.ckpt")
    assert (type(agent), agent.hparams.greedy, agent.note, agent.training) == (Switches, 1, "kept", False)
    assert agent.weight.tolist() == trained.weight.tolist() == [3, 3]
    assert (score(), score("--explore"), score("eval.explore=true")) == (4, 0, 0)
    assert (score("--env", "PaysMore-v0"), score("eval.env.kwargs.pay=2")) == (44, 12)
    with pytest.raises(SettingError, match="action has the size 2 in the run, but 3"):
        score("eval.env.kwargs.actions=3")
    with pytest.raises(SettingError, match=r"eval takes eval\.env"):
        score("gamma=0.5")
    with pytest.raises(SettingError, match="Resume it in Python"):
        dispatch(["resume=run.ckpt"])


class ReadsItsRun(Switches):
    def act(self, obs, state, explore):
        data = self.trainer.datamodule
        found = data.env_steps, data.updates_done, data.progress, data.action_space.n, self.global_step, self.logger
        return torch.full((len(obs),), int(found == (3, 3, 1, 2, 3, None)))


def test_a_saved_agent_reads_how_far_its_run_had_come(score):
    save(make=ReadsItsRun, weights_only=True)
    assert score("--explore") == score() == 4


def test_a_typed_argument_that_its_short_form_would_hide_is_refused(score):
    save()
    with pytest.raises(SettingError, match=r"eval\.env\.kwargs\.pay has no effect beside eval\.env\.pay"):
        score("--env", f"{HERE}.Pays", "eval.env.pay=7", "eval.env.kwargs.pay=3")


@pytest.mark.slow
def test_a_hidden_argument_is_refused_in_a_new_run_and_in_a_resume():
    pays = "env._target_=pool_settings.Pays", *TINY
    assert "no effect beside env.pay" in train("both", *pays, "env.pay=null", "env.kwargs.pay=null", code=1)
    train("run", *pays, "eval.env.pay=null")
    assert "no effect beside eval.env.pay" in Command("resume=run", "eval.env.kwargs.pay=null").wait(1)


def test_what_the_file_cannot_name_is_asked_for(score):
    class Local(Switches):
        pass

    save(partial(Pays, pay=1), Local)
    with pytest.raises(SettingError, match="--agent"):
        load_agent("run.ckpt")
    assert type(load_agent("run.ckpt", agent=Local)) is Local
    with pytest.raises(SettingError, match="name one with --env"):
        score("--agent", f"{HERE}.Switches")
    assert score("--agent", f"{HERE}.Switches", "--env", f"{HERE}.Pays", "eval.env.pay=1") == 4


def test_arguments_that_were_not_saved_are_named():
    save(make=partial(Switches, greedy=1))
    torch.save({k: v for k, v in torch.load("run.ckpt").items() if not k.startswith(("hyper", "hparams"))}, "run.ckpt")
    with pytest.warns(UserWarning, match="Switches gets its default greedy"):
        assert load_agent("run.ckpt").hparams.greedy == 0


def test_an_older_checkpoint_takes_its_spaces_from_the_env(score):
    save(weights_only=True)
    torch.save({k: v for k, v in torch.load("run.ckpt").items() if k != "rl_data_origin"}, "run.ckpt")
    with pytest.raises(SettingError, match="does not name its agent's class"):
        load_agent("run.ckpt")
    with pytest.raises(SettingError, match=r"observation_space.*env="):
        load_agent("run.ckpt", agent=Switches)
    assert load_agent("run.ckpt", agent=Switches, env=Pays).weight.tolist() == [3, 3]
    assert score("--agent", f"{HERE}.Switches", "--env", "PaysMore-v0") == 40


def test_several_agents_are_evaluated_as_they_trained(score):
    save(Crowd, partial(DQN, hidden=[4]), global_state=True)
    assert "state" in load_agent("run.ckpt").observation_space.spaces
    assert score("--env", "game_toys.Crowd") == score("--env", "game_toys.Crowd", "--no-explore")


@pytest.mark.parametrize(
    "origin, hyperparameters",
    [
        ({"agent": "os.makedirs"}, {"name": "ran"}),
        ({"agent": "gift.own.Agent"}, {}),
        ({"env_id": "gift.own:CartPole-v1"}, {}),
        ({}, {"greedy": {"_target_": "os.makedirs", "name": "ran"}}),
    ],
)
def test_a_strangers_checkpoint_from_python_runs_no_code(origin, hyperparameters):
    save()
    saved = torch.load("run.ckpt")
    saved["rl_data_origin"] |= origin
    saved["hyper_parameters"] |= hyperparameters
    Path("gift").mkdir()
    Path("gift/own.py").write_text("import os\nos.makedirs('ran')\n")
    torch.save(saved, "gift/epoch=0.ckpt")
    with pytest.raises(SettingError, match="the saved config has"):
        dispatch(["eval", "gift"])
    assert not Path("ran").exists()


@pytest.mark.slow
def test_export():
    agent = save("CartPole-v1", partial(DQN, hidden=[4]))
    Command("export", "run.ckpt", "policy.pt2").wait()
    obs = torch.randn(9, 4)
    assert (
        torch.export.load("policy.pt2").module()({"obs": obs})["action"].tolist() == agent.act(obs)["action"].tolist()
    )
