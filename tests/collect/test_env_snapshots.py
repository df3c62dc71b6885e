from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import Command, assert_same_weights, metrics, train
from toys import Probe, fit

from rl_data import NStep, NStepBuffer, RLDataModule, SequenceBuffer
from rl_data.collect.envs import EnvRecipe, VectorEnvAdapter


class Recorder(gym.vector.VectorWrapper):
    """Keeps the stacks that the environments gave, by the number of the step."""

    def reset(self, **options):
        self.obs, info = self.env.reset(**options)
        self.stacks = []
        return self.obs, info

    def step(self, action):
        obs, _, terminated, truncated, info = result = self.env.step(action)
        final = [
            info["final_obs"][i] if "final_obs" in info and done else obs[i]
            for i, done in enumerate(terminated | truncated)
        ]
        self.stacks.append((self.obs.copy(), np.stack(final)))
        self.obs = obs
        return result


class Numbering(Probe):
    steps = -1

    def act(self, obs, state, explore):
        self.steps += 1
        return {"action": torch.randint(4, (2,)), "place": torch.tensor([[self.steps, 0], [self.steps, 1]])}


@pytest.mark.slow
@pytest.mark.parametrize("game, mode", [("Pong", "SameStep"), ("Breakout", "SameStep"), ("Breakout", "NextStep")])
@pytest.mark.parametrize("kind", [NStepBuffer, partial(SequenceBuffer, length=5)], ids=["nstep", "sequence"])
def test_served_stacks_are_those_that_atari_gave(game, mode, kind):
    pytest.importorskip("ale_py")
    made = []

    def make():
        options = {"autoreset_mode": mode, "max_num_frames_per_episode": 360, "reward_clipping": False}
        made.append(Recorder(gym.make_vec(f"ALE/{game}-v5", 2, **options)))
        return made[-1]

    torch.manual_seed(0)
    buffer = kind(300, frame_stack=4)
    data = RLDataModule(make, buffer, NStep(1, 1), num_envs=2, total_steps=440, collect_steps=220, life_key="lives")
    fit(Numbering(), data)
    batch, stacks = buffer.sample(500, data.estimator), np.array(made[-1].stacks)
    rows = getattr(batch, "mask", slice(None))
    next_obs = batch.obs[batch.next_index, torch.arange(500)] if buffer.sequential else batch.next_obs
    step, env = batch.extras["place"][rows].T.numpy()
    assert np.array_equal(batch.obs[rows], stacks[step, 0, env]) and np.array_equal(
        next_obs[rows], stacks[step, 1, env]
    )
    assert len(list(buffer.episodes())) > 2 and buffer.store.payload.shape[1] < 7100


@pytest.mark.slow
@pytest.mark.parametrize("experiment, schedule", [("dqn", "warmup_steps=40"), ("ppo", "collect_steps=8")])
def test_atari_experiments_train_and_resume(experiment, schedule):
    pytest.importorskip("ale_py")
    sizes = ["buffer.capacity=500"] * (experiment == "dqn") + ["num_envs=2", "threads=1", "eval.episodes=1"]
    short = "env.kwargs.max_num_frames_per_episode=200", "agent.final_lr=null"
    arguments = f"experiment={experiment}_atari", schedule, *sizes, *short
    train("whole", *arguments, "total_steps=96")
    train("parts", *arguments, "total_steps=64")
    assert "could not be restored" not in Command("resume=parts", "total_steps=96").wait()
    assert np.isfinite(float(metrics("parts")[-2]["train/loss"]))
    if experiment == "ppo":  # DQN's exploration follows the run's length.
        assert_same_weights("whole", "parts")


@pytest.mark.slow
def test_mujoco_resumes_exactly():
    pytest.importorskip("mujoco")
    arguments = "experiment=sac_mujoco", "warmup_steps=20", "eval.max_steps=1000", "eval.episodes=1"
    train("whole", *arguments, "total_steps=40")
    train("parts", *arguments, "total_steps=30")
    Command("resume=parts", "total_steps=40").wait()
    assert_same_weights("whole", "parts")


@pytest.mark.filterwarnings("error:This resume is not exact")
def test_mujoco_needs_only_its_open_episodes():
    pytest.importorskip("mujoco")
    action = np.ones((1, 3))
    with (
        closing(VectorEnvAdapter(EnvRecipe("Hopper-v5"), 1)) as whole,
        closing(VectorEnvAdapter(EnvRecipe("Hopper-v5"), 1)) as resumed,
    ):
        whole.reset([0])
        assert sum(whole.step(action).terminated.item() for _ in range(80)) > 1
        assert resumed.restore(whole.state_dict() | {"actions": None})
        for _ in range(40):
            assert np.array_equal(whole.step(action).next_obs, resumed.step(action).next_obs)
