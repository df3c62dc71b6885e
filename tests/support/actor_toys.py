"""An environment that writes down all that it does, an agent that keeps what it is served, and a check of the two."""

import json
import os
import time
import uuid
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from toys import Probe

from rl_data import NStep


def pause(seconds):
    time.sleep(seconds)


def die():
    os._exit(9)


def hang():
    pause(1e6)


def stall():
    pause(1)


def fail():
    raise ZeroDivisionError("the simulator broke")


def slow_down():
    """A fault that makes every later step of the environment slow."""
    return 1.0


def claim(folder, name):
    """True only for the first caller among all processes."""
    try:
        Path(folder, name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Diary(gym.Env):
    """Observes (episode, t), with episodes numbered at random, and appends each step to a file of its own in `folder`.

    `faults` maps a number of steps to one of the functions above, which the first environment to get so far calls; or
    every one, if `always`.
    """

    observation_space = gym.spaces.Box(0, 2**53, (2,), np.float64)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, folder=".", faults=None, always=False, seconds=0.0):
        self.folder, self.faults, self.always, self.seconds = folder, faults or {}, always, seconds
        self.file, self.steps = Path(folder, f"diary-{uuid.uuid4().hex}"), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = int(self.np_random.integers(2**52)), 0
        return np.array([self.episode, 0.0]), {}

    def step(self, action):
        self.steps += 1
        if self.steps in self.faults and (self.always or claim(self.folder, f"fault-{self.steps}")):
            self.seconds = globals()[self.faults[self.steps]]() or self.seconds
        pause(self.seconds)
        self.t += 1
        reward = int(self.np_random.integers(8)) + 0.25 * int(action)
        terminated, truncated = bool(self.np_random.random() < 0.1), self.t == 12
        with self.file.open("a") as file:
            print(json.dumps([self.episode, int(action), reward, terminated, truncated, _network()]), file=file)
        return np.array([self.episode, self.t], np.float64), reward, terminated, truncated, {"t": self.t}


def _network():
    return os.readlink("/proc/self/ns/net") if os.path.exists("/proc/self/ns/net") else None


def diaries(folder="."):
    """By episode, its steps as (action, reward, terminated, truncated, network namespace)."""
    episodes = {}
    for path in Path(folder).glob("diary-*"):
        for line in path.read_text().split("\n")[:-1]:
            episode, *step = json.loads(line)
            episodes.setdefault(episode, []).append(tuple(step))
    return episodes


class VersionedAgent(Probe):
    """Acts at random, and stores its rank and its weight with each step. The weight counts its updates."""

    def __init__(self, observation_space=None, action_space=None, seconds=0.0):
        super().__init__()
        self.seconds = seconds

    def act(self, obs, state, explore):
        action = torch.randint(3, (len(obs),)) if explore else obs[:, 1].long() % 3
        rank = torch.full((len(obs),), self.global_rank)
        return {"action": action, "weights": self.weight.expand(len(obs)), "rank": rank}

    def training_step(self, batch, batch_idx):
        pause(self.seconds)
        return super().training_step(batch, batch_idx)


class RecurrentAgent(VersionedAgent):
    """A recurrent agent whose state is the (episode, t) of the next observation, or zeros at an episode's start."""

    def initial_state(self, num_envs):
        return torch.zeros(num_envs, 2, dtype=torch.float64)

    def act(self, obs, state, explore):
        return {**super().act(obs, state, explore), "state": torch.stack([obs[:, 0], state[:, 1] + 1], 1)}


def check_replay(buffer, folder=".", gamma=0.5, n=3):
    """Every held step is the diaries', no episode has a gap, and every n-step window is right.

    Gives the stored episodes' lengths, and how many of them stop short of their end.
    """
    written = diaries(folder)
    lengths, short = {}, 0
    for stored in buffer.episodes():
        episode, length = int(stored["observations"][0, 0]), len(stored["rewards"])
        assert episode not in lengths, "an episode is stored in pieces"
        lengths[episode] = length
        assert stored["observations"].tolist() == [[episode, t] for t in range(length + 1)]
        actions, rewards, terminated, truncated, _ = map(list, zip(*written[episode][:length], strict=True))
        assert stored["actions"].tolist() == actions and stored["rewards"].tolist() == rewards
        assert stored["terminations"].tolist() == terminated
        if not terminated[-1]:
            assert stored["truncations"].tolist() == [False] * (length - 1) + [True]
            short += not truncated[-1]
        if "weights" in stored["extras"] and "policy_version" in stored["extras"]:
            assert stored["extras"]["policy_version"].tolist() == stored["extras"]["weights"].tolist()
    assert sum(lengths.values()) == len(buffer) > 0
    if buffer.sequential:
        return lengths, short
    index = buffer.store.index
    held = index.host_index(np.arange(index.slots))
    batch = buffer.read(held[index.host_slots(held) >= 0], NStep(n, gamma))
    assert len(batch.obs) == len(buffer)
    rows = batch.obs.long().tolist(), batch.returns.tolist(), batch.discount.tolist(), batch.next_obs.tolist()
    for (episode, t), returns, discount, next_obs in zip(*rows, strict=True):
        window = written[episode][t : min(t + n, lengths[episode])]
        assert returns == sum(gamma**k * step[1] for k, step in enumerate(window))
        assert discount == (0 if window[-1][2] else gamma ** len(window))
        assert next_obs == [episode, t + len(window)]
    return lengths, short
