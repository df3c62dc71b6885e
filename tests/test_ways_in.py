"""The same bad value gets the same answer on every way into a buffer.

Each case is a random episode of one environment, with one value spoiled. `expected` says what must come of it.
"""

import warnings
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from simulated_fork import simulated
from toys import Probe, make_trainer

from rl_data import GAE, Draw, Info, NStep, NStepBuffer, RLDataModule, RolloutBuffer, Stream, Streams, nest, transfer
from rl_data.conversion import DataError

WIDTH = 3
OBS = spaces.Dict(
    level=spaces.Discrete(3, start=1),
    t=spaces.Discrete(9),
    x=spaces.Box(-9, 9, (WIDTH,)),
    action_mask=spaces.MultiBinary(4),
)
ACTIONS = {"box": spaces.Box(-1, 1, (2,)), "choices": spaces.MultiDiscrete([2, 2])}
ESTIMATOR = Streams(NStep(1, 0.5), cost=Stream(NStep(1, 0.5), Info("cost")))
SPOILS = [  # The field, the value, and where: at any step, or at an end of that kind.
    ("x", 1.5, "any"),
    *[("x", value, place) for value in (np.nan, np.inf) for place in ("first", "inner", "terminated", "truncated")],
    *[(field, value, "any") for field in ("reward", "cost") for value in (np.nan, -np.inf)],
    *[("box", value, "any") for value in (np.nan, np.inf, 5)],
    *[("choices", value, "any") for value in (5, -1)],
    *[("action_mask", 0, place) for place in ("first", "inner", "truncated")],
    ("terminated", 0.5, "any"),
    *[("mask_part", 0, place) for place in ("first", "inner", "truncated")],
    *[("level", value, place) for value in (0, 4) for place in ("first", "inner", "terminated", "truncated")],
    ("forbidden", 0, "any"),
    *[(field, np.nan, "any") for field in ("log_prob", "value")],
]


@dataclass
class Case:
    field: str
    value: float
    place: str
    seed: int

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)
        self.steps = steps = int(rng.integers(2, 6))
        self.action_space = ACTIONS.get(self.field, ACTIONS["choices"])
        last = np.arange(steps) == steps - 1
        terminates = self.place == "terminated" or (self.place != "truncated" and rng.random() < 0.5)
        self.obs = {
            "action_mask": np.ones((steps + 1, 4), np.int8),
            "level": rng.integers(1, 4, steps + 1),
            "t": np.arange(steps + 1),
            "x": rng.normal(size=(steps + 1, WIDTH)).astype(np.float32),
        }
        self.action = rng.integers(2, size=(steps, 2)).astype(self.action_space.dtype)
        self.reward, self.cost, log_prob, value = rng.normal(size=(4, steps)).astype(np.float32)
        self.extras = {"cost": self.cost, "log_prob": log_prob, "value": value}
        self.terminated, self.truncated = (last & terminates).astype(np.float32), last & (not terminates)
        rows = {"first": 0, "inner": rng.integers(1, steps), "any": rng.integers(steps)}
        arrays = {**self.obs, **vars(self), **self.extras, "box": self.action, "choices": self.action}
        at, part = rows.get(self.place, steps), 2 * rng.integers(2)
        if self.field == "mask_part":
            self.obs["action_mask"][at, part : part + 2] = 0
        elif self.field == "forbidden":
            self.obs["action_mask"][at, part + self.action[at, part // 2]] = 0
        else:
            row = arrays[self.field][at:][:1].reshape(-1)
            row[slice(None) if self.field == "action_mask" else rng.integers(len(row))] = self.value

    def seen(self, t):
        return {key: rows[t] for key, rows in self.obs.items()}

    def outcome(self, t):
        return self.seen(t + 1), self.reward[t], self.terminated[t], self.truncated[t], {"cost": self.cost[t]}

    def episode(self):
        names = "observations", "actions", "rewards", "terminations", "truncations", "infos"
        arrays = self.obs, self.action, self.reward, self.terminated, self.truncated, self.extras
        return dict(zip(names, arrays, strict=True))

    def expected(self):
        """None for a refusal. Otherwise each step's `next_obs`, and whether a warning names an infinite one."""
        next_obs = {key: rows[1:].copy() for key, rows in self.obs.items()}
        if self.field == "x" and self.place == "terminated":
            next_obs["x"][~np.isfinite(next_obs["x"])] = 0
        elif self.field == "action_mask" and self.place == "truncated":
            next_obs["action_mask"][-1] = 1
        elif (self.field, self.place) in (("level", "terminated"), ("mask_part", "truncated")):
            pass  # No action is chosen there, and no value is read from a terminal observation.
        elif not ((self.field == "x" and not np.isnan(self.value)) or (self.field, self.value) == ("box", 5)):
            return None
        return {key: rows.tolist() for key, rows in next_obs.items()}, bool(
            np.isinf(next_obs["x"]).any() or np.isinf(self.obs["x"][0]).any()
        )


class Env(gym.Env):
    observation_space = OBS

    def __init__(self, case):
        self.case, self.action_space = case, case.action_space

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.case.seen(0), {}

    def step(self, action):
        self.t += 1
        return self.case.outcome(self.t - 1)


class Simulator:
    num_envs = 1
    single_observation_space = OBS

    def __init__(self, case, device):
        self.env, self.single_action_space = Env(case), case.action_space
        self.batched = partial(nest.apply, lambda value: torch.tensor(np.array([value])).to(device))

    def reset(self, *, seed=None, options=None):
        return self.batched(self.env.reset())

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        first = self.env.reset()[0] if self.env.t == self.env.case.steps else obs
        return self.batched((first, reward, terminated, truncated, info | {"final_obs": obs}))


class Game(ParallelEnv):
    possible_agents = ("player",)
    metadata = {}  # noqa: RUF012

    def __init__(self, case):
        self.env = Env(case)

    def observation_space(self, agent):
        return OBS

    def action_space(self, agent):
        return self.env.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["player"]
        return tuple({"player": part} for part in self.env.reset())

    def step(self, actions):
        result = self.env.step(actions)
        self.agents = ["player"] * (self.env.t < self.env.case.steps)
        return tuple({"player": part} for part in result)


class Player(Probe):
    def __init__(self, case):
        super().__init__()
        self.register_buffer("actions", torch.from_numpy(case.action))

    def act(self, obs, state, explore):
        return self.actions[obs["t"]]


def live(make, case, trainer_options=dict):
    steps = {"total_steps": case.steps, "collect_steps": case.steps}
    data = RLDataModule(partial(make, case), NStepBuffer(9), ESTIMATOR, num_envs=1, batch_size=2, **steps)
    make_trainer(**trainer_options()).fit(Player(case), datamodule=data)
    return data.buffer


def dataset(case):
    given, both = iter([case.episode()]), (OBS, case.action_space)
    return RLDataModule.offline(given, Draw(2, ESTIMATOR), updates=1, info_keys=list(case.extras), spaces=both).buffer


def demonstrations(case):
    buffer = NStepBuffer(9)
    buffer.add_demonstrations([case.episode()], info_keys=list(case.extras))
    data = RLDataModule(partial(Env, case), buffer, ESTIMATOR, num_envs=1, total_steps=0, offline_updates=1)
    make_trainer().fit(Player(case), datamodule=data)
    return buffer


def in_a_run(buffer, case):
    RLDataModule(partial(Env, case), buffer, ESTIMATOR, num_envs=1, total_steps=1).check(Player(case))
    return buffer


def added(case, convert=np.array, run=False, **storage):
    buffer = NStepBuffer(9, **storage)
    if run:
        in_a_run(buffer, case)
    for t in range(case.steps):
        next_obs, reward, terminated, truncated, _ = case.outcome(t)
        info = {key: rows[t] for key, rows in case.extras.items()}
        step = case.seen(t), case.action[t], reward, next_obs, terminated, truncated
        step, info = nest.apply(lambda value: convert(np.array([value])), (step, info))
        buffer.add(*step, **info)
    transfer.sync_pending(buffer.pending_reads())
    return buffer


def written(case):
    buffer = added(Case("x", 0, "any", case.seed), run=True)
    buffer.write(np.arange(case.steps), case.extras)
    return buffer


def answer(way, case):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            buffer = way(case)
        except ValueError as error:
            assert "\n" not in str(error) and (isinstance(error, DataError) or "does not fit" in str(error)), error
            return None
    stored = next(buffer.episodes())["observations"]
    said = [warning for warning in caught if "turn infinity into NaN" in str(warning.message)]
    return {key: rows[1:].tolist() for key, rows in stored.items()}, bool(said)


def check(way, seeds, fields):
    for seed in seeds:
        for number, spoil in enumerate(SPOILS):
            if spoil[0] in fields:
                case = Case(*spoil, seed=100 * seed + number)
                before = nest.copy(case.episode())
                assert answer(way, case) == case.expected(), case
                np.testing.assert_equal(case.episode(), before)  # The caller's arrays are never changed.


FIELDS = {spoil[0] for spoil in SPOILS}
LIVE = FIELDS - {"forbidden", "log_prob", "value"}  # The agent gives these. The environment judges its action.
UNNAMED_DRAW = FIELDS - {
    "choices",
    "level",
    "mask_part",
    "forbidden",
    "cost",
}  # A lone buffer knows no spaces and no streams.
WAYS = {
    "environment": (partial(live, Env), LIVE),
    "simulator": (partial(live, partial(Simulator, device="cpu")), LIVE),
    "pettingzoo": (partial(live, Game), LIVE),
    "dataset": (dataset, FIELDS),
    "demonstrations": (demonstrations, FIELDS),
    "add": (added, UNNAMED_DRAW),
    "add_tensors": (partial(added, convert=torch.from_numpy), UNNAMED_DRAW),
    "add_to_memmap": (partial(added, storage="memmap"), UNNAMED_DRAW),
    "add_before_a_run": (lambda case: in_a_run(added(case), case), FIELDS),
    "add_in_a_run": (partial(added, run=True), FIELDS),
    "add_to_device": (partial(added, run=True, storage="device", device="cpu"), FIELDS),
    "write": (written, {"cost", "log_prob", "value"}),
}


@pytest.mark.parametrize("seeds", [[0], pytest.param([1, 2, 3], marks=pytest.mark.slow)], ids=["one", "more"])
@pytest.mark.parametrize("way, fields", WAYS.values(), ids=WAYS)
def test_every_way_in_gives_the_same_answer(way, fields, seeds):
    check(way, seeds, fields)


@pytest.mark.slow
@simulated
def test_a_simulator_on_the_device_gives_the_same_answer(sim):
    check(partial(live, partial(Simulator, device=sim.DEVICE), trainer_options=sim.trainer_options), [0], LIVE)


@pytest.mark.slow
@simulated
def test_add_on_the_device_gives_the_same_answer(sim):
    way = partial(added, convert=lambda array: torch.from_numpy(array).to(sim.DEVICE), run=True, storage="device")
    check(way, [0, 1], FIELDS)


@pytest.mark.parametrize("source", ["act", "value"])
def test_an_agents_nan_value_gives_no_batch(source):
    class Diverged(Player):
        def act(self, obs, state, explore):
            stored = {"value": torch.full((1,), torch.nan)} if source == "act" else {}
            return {"action": super().act(obs, state, explore), **stored}

        def value(self, obs, state=None):
            return torch.full((len(obs["t"]),), torch.nan if source == "value" else 0.0)

    case = Case("x", 0, "any", 0)
    data = RLDataModule(partial(Env, case), RolloutBuffer(), GAE(0.9, 0.9), total_steps=4, collect_steps=4)
    with pytest.raises(DataError, match="return of time step 0 is NaN"):
        make_trainer().fit(Diverged(case), datamodule=data)
