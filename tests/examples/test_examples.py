"""Each example does what it is there to show."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import ROOT, checkpoint, printed, result, train

from examples import (
    curiosity,
    my_agent,
    plain_loop,
    record_demonstrations,
    record_mixed,
    rlpd,
    world_model,
)
from rl_data import Steps, load_minari


def last_number(output):
    return float(re.findall(r"-?\d+\.\d+", output)[-1])


@pytest.mark.slow
def test_my_agent_learns_to_balance(capsys):
    my_agent.main(total_steps=20_000)
    assert last_number(capsys.readouterr().out) > 80  # Random actions score about 22.


@pytest.mark.slow
def test_my_agent_trains_from_the_command_line():
    train("run", "agent._target_=examples.my_agent.MyAgent", "~agent.hidden", "total_steps=1100")
    weights = checkpoint("run")["state_dict"]
    assert result("run")["updates"] == 48
    assert not torch.equal(weights["q.0.weight"], weights["target.0.weight"])


def test_the_plain_loop_finds_the_value_of_the_start(capsys):
    plain_loop.main()
    assert last_number(capsys.readouterr().out) == pytest.approx(0.95**5, abs=0.02)  # The sixth step pays 1.


class Worthless:
    def value(self, obs, state):
        return torch.zeros(len(obs))


def walk_through(*cells):
    """One episode that pays nothing."""
    next_obs = torch.tensor(cells, dtype=torch.float32)[:, None, None]
    never = torch.zeros(len(cells), 1, dtype=torch.bool)
    return Steps(
        obs=next_obs.roll(1, 0),
        action=never.long(),
        reward=never.float(),
        next_obs=next_obs,
        terminated=never,
        truncated=never,
        first=never,
        valid=~never,
        on_policy=True,
    )


def test_the_curiosity_bonus_falls_with_visits_and_reaches_the_advantage():
    curious = curiosity.Curious(gamma=0.5, lam=1.0, bonus=1.0, cell=1.0)
    targets = curious(walk_through(0, 1), Worthless())
    assert targets["bonus"][:, 0].tolist() == [1, 1]
    assert targets["advantage"][:, 0].tolist() == [1.5, 1]

    resumed = curiosity.Curious(gamma=0.5, lam=1.0, bonus=1.0, cell=1.0)
    resumed.load_state_dict(curious.state_dict())
    targets = resumed(walk_through(0, 0, 0.5, 2), Worthless())
    assert targets["bonus"][:, 0].tolist() == [0.5, 0.5, 0.5, 1]
    assert targets["advantage"][:, 0].tolist() == [1, 1, 1, 1]


@pytest.mark.slow
def test_curiosity_counts_every_step_of_a_run_over_a_resume():
    Path("counted.py").write_text(
        "from examples.curiosity import Curious\n"
        "class Counted(Curious):\n"
        "    def __call__(self, steps, agent):\n"
        "        targets = super().__call__(steps, agent)\n"
        "        print('visits', self.visits.total())\n"
        "        return targets\n"
    )
    short = "buffer=rollout", "passes=1", "num_envs=2", "collect_steps=16", "batch_size=32", "total_steps=64"
    output = train("run", *short, "estimator._target_=counted.Counted", "estimator.bonus=0.1")
    output += train("run", "resume=run", "total_steps=128")
    assert re.findall(r"visits (\d+)", output) == ["32", "64", "96", "128"]


@pytest.fixture
def dataset(monkeypatch, tmp_path):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    record_demonstrations.main()
    return tmp_path / "mountaincar/scripted-v0"


def test_the_demonstrations_reach_the_goal(dataset):
    episodes = load_minari(dataset)
    assert len(episodes) == 20
    for episode in episodes:
        assert episode.observations[-1, 0] >= 0.5
        assert np.flatnonzero(episode.terminations).tolist() == [len(episode) - 1]


@pytest.mark.slow
@pytest.mark.parametrize("total_steps, updates", [(0, 600), (640, 760)], ids=["offline", "online"])
def test_the_demonstrations_teach_dqfd_to_reach_the_goal(dataset, total_steps, updates):
    settings = f"demos.dataset={dataset}", "demos.updates=600", f"total_steps={total_steps}", "agent.hidden=[64]"
    train("run", "experiment=dqfd_mountaincar", *settings)
    assert (result("run")["env_steps"], result("run")["updates"]) == (total_steps, updates)
    assert result("run")["eval_return"] > -170  # An episode that misses the goal scores -200.


@pytest.mark.slow
def test_the_demonstrations_are_refused_for_another_environment(dataset):
    output = train("run", "experiment=dqfd_mountaincar", f"demos.dataset={dataset}", "env.id=CartPole-v1", code=1)
    assert "the spaces differ" in output


@pytest.mark.slow
def test_the_own_app_applies_overrides():
    overrides = "data.total_steps=1088", "data.updates=3", "data.env=Acrobot-v1", "+data.eval_episodes=1"
    trainer = "+trainer.accelerator=cpu", "trainer.enable_checkpointing=true"
    app = [sys.executable, ROOT / "examples/own_app/app.py", *overrides, "+agent.hidden=[5]", *trainer]
    output = subprocess.run(app, capture_output=True, text=True, check=True).stdout
    assert -500 <= last_number(output) < 0  # Each step of Acrobot costs 1, and each of CartPole pays 1.
    [saved] = [torch.load(path, weights_only=True) for path in Path().rglob("*.ckpt")]
    assert saved["global_step"] == 6  # Two rounds after the warm-up.
    assert (5, 6) in [weight.shape for weight in saved["state_dict"].values()]


@pytest.mark.slow
def test_the_world_model_plans_better_than_chance(capsys):
    world_model.main(total_steps=3_000)
    assert printed(capsys)["return"] > 50  # Random actions score about 22.


@pytest.mark.slow
def test_rlpd_swings_up_within_three_episodes(capsys, monkeypatch, tmp_path):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    record_mixed.main()
    rlpd.main(total_steps=600)
    assert printed(capsys)["return"] > -700  # Random actions score about -1,200.
