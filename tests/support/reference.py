"""A slow, obvious model of a buffer: Python lists of whole steps. It shares no code with the package."""

import multiprocessing
from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import strategies as st

STORAGES = [{"storage": "ram"}, {"storage": "memmap"}, {"storage": "device", "device": "cpu"}]
if torch.accelerator.is_available():
    STORAGES.append({"storage": "device", "device": torch.accelerator.current_accelerator().type})
COMPRESSED = [{"storage": "ram", "compress": True}, {"storage": "memmap", "compress": True}]


@dataclass
class Step:
    id: int
    obs: np.ndarray
    next_obs: np.ndarray
    reward: float
    terminated: bool
    truncated: bool
    age: int

    @property
    def ends(self):
        return self.terminated or self.truncated


class World:
    """Feeds a buffer random episodes, and remembers every step. A step's action and state are its id."""

    def __init__(self, buffer, lanes, seed, end_rate=0.25, frames=1, ragged=False, state=False):
        self.buffer, self.rng, self.end_rate, self.frames = buffer, np.random.default_rng(seed), end_rate, frames
        self.ragged, self.state = ragged, state
        self.lanes = [[] for _ in range(lanes)]
        self.where = {}
        self.restarts = set()  # Lanes whose next step comes after a reset, whatever the dice say.

    def fresh(self):
        return self.rng.integers(0, 2**20, (self.frames, 2)).astype(np.float32)

    def run(self, steps):
        for _ in range(steps):
            self.step()
        return self

    def step(self):
        rows, targets = [], np.arange(len(self.lanes))
        for number, lane in enumerate(self.lanes):
            skipped = self.ragged and self.rng.random() < 0.3
            last = lane[-1] if lane else None
            cut = self.rng.random() < self.end_rate / 4
            # Most ends bring a reset; some, like a lost life, go on from the same observation.
            resets = last is None or cut or number in self.restarts or (last.ends and self.rng.random() < 0.8)
            obs = self.fresh() if resets else last.next_obs
            flags = self.rng.random(2) < self.end_rate / 2
            age = 0 if resets or last.ends else last.age + 1
            next_obs = np.concatenate([obs[1:], self.fresh()[:1]])
            rows.append(Step(len(self.where), obs, next_obs, float(np.float32(self.rng.normal())), *flags, age))
            if skipped:
                targets[number] = -1
                continue
            if last and resets and not last.ends:
                last.truncated = True
            self.restarts.discard(number)
            self.where[rows[-1].id] = number, len(lane)
            lane.append(rows[-1])
        names = "obs", "id", "reward", "next_obs", "terminated", "truncated"
        columns = [np.array([getattr(row, name) for row in rows]) for name in names]
        extras = {"state": (columns[1] * 1.0, {"twice": columns[1] * 2})} if self.state else {}
        if self.ragged:
            self.buffer.add_to(targets, *columns, extras)
        else:
            self.buffer.add(*columns, **extras)

    def cut(self):
        self.buffer.cut()
        for lane in self.lanes:
            if lane and not lane[-1].terminated:
                lane[-1].truncated = True

    def held(self, keep):
        return [step for lane in self.lanes for step in lane[-keep:]]

    def following(self, id, limit):
        """The step and those after it in its episode."""
        lane, t = self.where[id]
        steps = []
        for step in self.lanes[lane][t : t + limit]:
            steps.append(step)
            if step.ends:
                break
        return steps


def nstep_of(window, gamma):
    """The n-step return, the bootstrap discount and the observation to bootstrap from, for a list of steps."""
    returns = sum(gamma**k * step.reward for k, step in enumerate(window))
    return returns, 0.0 if window[-1].terminated else gamma ** len(window), window[-1].next_obs


def drawable(world, keep, length, burn_in, stride):
    """The sequences that may be drawn. By the id of the first learning step: the burn-in steps, and the rest."""
    found = {}
    for lane in world.lanes:
        for t, step in enumerate(lane):
            learning, first_row = world.following(step.id, length), t - min(burn_in, step.age)
            if (
                step.age % stride == 0
                and first_row >= len(lane) - keep
                and (len(learning) == length or learning[-1].ends)
            ):
                found[step.id] = lane[first_row:t], learning
    return found


def value_of(obs):
    return obs.reshape(len(obs), -1)[:, -1] / 2**20


class Critic:
    def value(self, obs, state):
        return value_of(obs)


def advantage_of(window, gamma, lam):
    """GAE of the first step of `window`, as the forward sum of TD errors."""

    def delta(step):
        ahead = 0 if step.terminated else gamma * value_of(step.next_obs[None])[0]
        return step.reward + ahead - value_of(step.obs[None])[0]

    return sum((gamma * lam) ** k * delta(step) for k, step in enumerate(window))


def feed(buffer, rewards, terminated=(), truncated=(), start=0, **extras):
    """One environment whose step i goes from observation `start + i` to the next, with action i."""
    for i, reward in enumerate(rewards):
        obs = np.array([[start + i]], np.float32)
        given = {name: [values[i]] for name, values in extras.items()}
        action = given.pop("action", [i])
        buffer.add(obs, action, [reward], obs + 1, [i in terminated], [i in truncated], **given)
    return buffer


def in_another_process(function):
    """The exit code of a fork that calls `function`."""
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join()
    return process.exitcode


def row_at(batch, obs):
    """The first row of `batch` whose observation starts with `obs`."""
    return int((batch.obs[:, 0] == obs).nonzero()[0])


seeds = st.integers(0, 2**16)
gammas = st.sampled_from([0.0, 0.5, 0.99, 1.0])
end_rates = st.sampled_from([0.0, 0.1, 0.5, 2.0])
