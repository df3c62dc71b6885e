"""Several agents from the command line."""

import re
from pathlib import Path

import imageio.v2 as imageio
import pytest
import torch
from commands import ROOT, Command, assert_same_weights, checkpoint, metrics, ranks, refused, result, train

from examples import value_decomposition

SHORT = ["num_envs=2", "collect_steps=16", "batch_size=16", "passes=1", "eval.every=0"]
TALK = ["experiment=mappo_speaker_listener", "env.max_cycles=7", "agent.normalize_obs=true", *SHORT]
FOUR = ["experiment=selfplay_connect_four", "self_play.every=32", "agent.final_lr=null", *SHORT]


@pytest.mark.slow
def test_a_run_of_two_groups_is_logged_inspected_scored_and_exported():
    train("run", *TALK, "total_steps=64", "eval.every=32")
    logged = {name for row in metrics("run") for name in row if row[name]}
    assert {"train/return", "train/speaker_return", "train/listener/entropy", "eval/listener_return"} <= logged
    assert re.search("Live steps of speaker: 32.*Live steps of listener: 32", Command("inspect", "run").wait(), re.S)
    assert "mean return -" in Command("eval", "run", "--episodes=2").wait()
    assert "--group must be one of speaker, listener" in refused("export", "run", "policy.pt2")
    sizes = {"speaker": 3, "listener": 11}
    for group in sizes:
        Command("export", "run", "--group", group).wait()
    for group, size in sizes.items():
        policy = torch.export.load(f"run/policy-group-{group}.pt2").module()
        assert policy({"obs.obs": torch.zeros(2, size)})["action"].shape == (2,)


@pytest.mark.slow
def test_self_play_is_scored_against_chance_and_against_another_run_and_filmed():
    train("first", *FOUR, "total_steps=64")
    printed = Command("eval", "first", "--episodes=4", "--video=game.gif").wait()
    assert re.search(r"win rate \d.*draw rate \d.*player_0 win rate \d.*player_1 win rate \d", printed)
    assert len(imageio.mimread("game.gif", memtest=False)) >= 7
    # Against itself, an agent wins from one seat exactly when it loses from the other.
    printed = Command("eval", "first", "--episodes=4", "--opponent=first").wait()
    assert "mean return 0.0" in printed
    train("second", *FOUR, "total_steps=64", "eval.every=32", "eval.opponent=first")
    assert any(row["eval/player_1_win_rate"] for row in metrics("second"))
    assert "nowhere does not exist" in refused(*FOUR, "eval.opponent=nowhere")


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        TALK,
        FOUR,
        [
            *("env._target_=game_toys.Crowd", "groups={few:[agent_1],many:[agent_0,agent_2]}", "global_state=true"),
            *("sampler=prioritized", "agent.normalize_obs=true", "warmup_steps=0"),
            *("sampler.beta=1", "agent.exploration=0", "agent.final_lr=null"),  # No schedule follows total_steps.
            *("num_envs=2", "updates=2", "batch_size=8", "buffer.capacity=400", "eval.every=0"),
        ],
    ],
    ids=["groups", "self-play", "deaths"],
)
def test_two_ranks_stay_in_step_and_resume_with_the_same_bits(arguments):
    def run(folder, *more):
        for rank in ranks(folder, *arguments, "callbacks.mark._target_=game_toys.Weights", *more):
            assert "not exact" not in rank.wait()

    run("whole", "total_steps=256")
    torch.testing.assert_close(torch.load("rank0.pt"), torch.load("rank1.pt"), rtol=0, atol=0)
    states = checkpoint("whole")["RLDataModule"]["ranks"]
    first, second = (state["loop"]["source"]["envs"]["seeds"] for state in states)
    assert not set(first) & set(second)
    run("part", "total_steps=128")
    run("part", "total_steps=256", "resume=part")
    assert result("part")["updates"] == result("whole")["updates"] > 0
    assert_same_weights("whole", "part")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("env=pettingzoo env.task=mpe/simple_spread_v4", "Did you mean mpe/simple_spread-v4?"),
        ("env=pettingzoo frame_stack=4", "are for one agent"),
        ("env=pettingzoo self_play.every=5", "self_play.every has no effect without self_play.pool"),
        ("env=pettingzoo self_play.pool=2 self_play.latest=2", "self_play.latest must be a number in [0, 1]"),
    ],
)
def test_a_wrong_setting_gets_one_clear_error(arguments, message):
    assert message in refused(*arguments.split())


def test_value_decomposition_sums_the_members_that_are_present(capsys):
    value_decomposition.main(total_steps=1100, episodes=2)
    assert "return: -" in capsys.readouterr().out
    obs = {"obs": torch.tensor([[[1.0, 2.0], [30.0, 40.0], [500.0, 600.0]]]), "present": torch.tensor([[1, 0, 1]])}
    assert value_decomposition.team_q(lambda x: x, obs, torch.tensor([[1, 1, 0]])) == 502


@pytest.mark.filterwarnings("ignore:The number of training batches")  # The run is shortened here.
def test_the_manuals_program_prints_a_win_rate(capsys):
    program = re.search(r"```python\n(.*?)```", Path(ROOT, "docs/how-to/multi-agent.md").read_text(), re.S)[1]
    exec(re.sub(r"\d+_000", "256", program), {})
    assert 0 < float(capsys.readouterr().out.split()[-1]) <= 1
