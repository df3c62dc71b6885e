"""The table of published scores: how a run is scored and judged, and the MinAtar paper's agent."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from benchmarks.learning import published, scoring
from benchmarks.learning.published import SB3, Result
from benchmarks.race import OURS
from rl_data.agents.minatar import MinAtarDQN
from rl_data.collect.envs.registry import find_spec
from rl_data.settings import SettingError


def results(experiment, scores, library=OURS):
    return [Result(experiment, seed, library, score, "", 1, []) for seed, score in enumerate(scores)]


@pytest.mark.parametrize("episodes", [3, scoring.AT_ONCE + 2])
def test_the_greedy_return_is_that_of_episodes_played_one_by_one(episodes):
    def policy(obs):
        return (obs[..., 2] > 0).astype(np.int64)

    env = gym.make("CartPole-v1")
    lengths = []
    for episode in range(episodes):
        obs, _ = env.reset(seed=scoring.FIRST_SEED + episode)
        lengths.append(0)
        over = False
        while not over:
            obs, _, over, _, _ = env.step(policy(obs))
            lengths[-1] += 1
    assert len(set(lengths)) > 1
    assert scoring.greedy_return(policy, "CartPole-v1", episodes) == pytest.approx(np.mean(lengths))


def test_the_training_return_weighs_the_last_episodes():
    reports = [(100, 1000.0, 10), (200, 10.0, 25), (300, 40.0, 50)]  # 10, 4 and 2 episodes
    assert scoring.training_return(reports, episodes=3) == pytest.approx((10 + 2 * 40) / 3)


def test_only_the_seeds_without_a_result_are_run():
    done = results("ppo_pendulum", [-170]) + results("ppo_pendulum", [-170] * 3, SB3)
    assert published.missing(done, ["ppo_pendulum"], OURS) == [("ppo_pendulum", 1), ("ppo_pendulum", 2)]


VERDICTS = [  # Ours and SB3's, beside a published -172.2
    ("not run", [], []),
    ("2 of 3 seeds run", [-100, -100], []),
    ("yes", [-100, -200, -268], []),
    ("no", [-100, -200, -269], [-300, -300]),
    ("no", [-100, -200, -269], [-189] * 3),
    ("no", [-208] * 3, [-190] * 3),
    ("no, nor by SB3", [-207] * 3, [-190] * 3),
    ("no, nor by SB3", [-207] * 3, [-300] * 3),
]


@pytest.mark.parametrize(("verdict", "ours", "theirs"), VERDICTS)
def test_a_row_is_judged_by_the_mean_of_all_its_seeds(verdict, ours, theirs):
    score_page = pytest.importorskip("benchmarks.learning.score_page")
    table = score_page.table(results("ppo_pendulum", ours) + results("ppo_pendulum", theirs, SB3))
    [row] = [line for line in table.splitlines() if "ppo_pendulum" in line]
    assert row.endswith(f"| {verdict} |")


def test_the_page_shows_the_file_of_results():
    score_page = pytest.importorskip("benchmarks.learning.score_page")
    assert score_page.table(published.read(published.RESULTS)) in score_page.PAGE.read_text()


def test_minatars_agent_has_the_papers_network():
    pytest.importorskip("minatar")
    env = gym.make(find_spec("MinAtar/Breakout-v0"))
    agent = MinAtarDQN(env.observation_space, env.action_space)
    shapes = [list(weight.shape) for weight in agent.online.parameters()]
    assert shapes == [[16, 4, 3, 3], [16], [128, 1024], [128], [6, 128], [6]]
    grids = torch.rand(2, 3, 10, 10, 4) < 0.5
    torch.testing.assert_close(agent.online(grids)[1, 2], agent.online(grids[1, 2:])[0])


def test_minatars_agent_refuses_what_is_no_grid():
    with pytest.raises(SettingError, match="reads grids"):
        MinAtarDQN(gym.spaces.Box(0, 1, (4,)), gym.spaces.Discrete(2))
