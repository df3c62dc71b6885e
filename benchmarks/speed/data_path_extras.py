"""`data_path` with extras, such as log-probabilities, in each step. The peers are the two fastest at adding."""

import itertools
from collections.abc import Iterator
from typing import Any

import cpprb
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers as sb3

from benchmarks.race import OURS, Race, interleave, microseconds
from benchmarks.speed.workload import ACTION, BATCH, CAPACITY, ENVS, GAMMA, LENGTH, OBS, Workload, adder
from rl_data import NStep, NStepBuffer, SequenceBuffer

MEMORY = 64
ACTED = {"log_prob": torch.rand(ENVS), "value": torch.rand(ENVS)}  # Tensors, as from a network.
STATE = torch.rand(ENVS, MEMORY), torch.rand(ENVS, MEMORY)


def races(rounds: int) -> Iterator[Race]:
    work = Workload()
    steps, sequences = NStepBuffer(CAPACITY), SequenceBuffer(CAPACITY, length=LENGTH, overlap=LENGTH // 2)
    plain, recurrent = _cpprb(work, {}), _cpprb(work, {"h": {"shape": MEMORY}, "c": {"shape": MEMORY}})
    named = [(step,) for step in work.named_steps()]

    def arrays(**more: torch.Tensor) -> dict[str, np.ndarray]:
        return {name: tensor.numpy() for name, tensor in (ACTED | more).items()}

    adds = {
        OURS: adder(lambda *step: steps.add(*step, **ACTED), work.steps),
        "SB3": _sb3_add(work),
        "cpprb": adder(lambda step: plain.add(**step, **arrays()), named),
    }
    recurrent_adds = {
        OURS: adder(lambda *step: sequences.add(*step, **ACTED, state=STATE), work.steps),
        "cpprb": adder(lambda step: recurrent.add(**step, **arrays(h=STATE[0], c=STATE[1])), named),
    }
    for add, _ in itertools.product([adds[OURS], adds["SB3"], recurrent_adds[OURS]], range(CAPACITY // ENVS)):
        add()
    estimator = NStep(3, GAMMA)
    draws = {
        OURS: lambda: steps.sample(BATCH, estimator),
        "cpprb (1-step)": lambda: [torch.from_numpy(array) for array in plain.sample(BATCH).values()],
    }
    cases = {
        "add, with log-probability and value": adds,
        "add to sequences, also with a state": recurrent_adds,
        "draw 256, 3-step, with those two": draws,
    }
    for title, calls in cases.items():
        yield Race(title, "µs", interleave({name: microseconds(call) for name, call in calls.items()}, rounds))


def _sb3_add(work: Workload) -> Any:
    """Of SB3's buffers only the rollout buffer holds extras. It keeps no `next_obs`, and here it is never cleared."""
    buffer = sb3.RolloutBuffer(
        CAPACITY // ENVS, spaces.Box(-1, 1, (OBS,)), spaces.Box(-1, 1, (ACTION,)), "cpu", n_envs=ENVS
    )

    def add(obs: Any, action: Any, reward: Any, _: Any, starts: Any, __: Any) -> None:
        buffer.pos %= buffer.buffer_size
        buffer.add(obs, action, reward, starts, ACTED["value"], ACTED["log_prob"])

    return adder(add, work.steps)


def _cpprb(work: Workload, state: dict[str, dict[str, int]]) -> Any:
    fields = {"obs": {"shape": OBS}, "action": {"shape": ACTION}, "reward": {}, "next_obs": {"shape": OBS}, "done": {}}
    extras = {"log_prob": {}, "value": {}, **state}
    buffer = cpprb.ReplayBuffer(CAPACITY, fields | extras)
    ones = {name: np.ones((CAPACITY, extra.get("shape", 1)), np.float32) for name, extra in extras.items()}
    buffer.add(**work.columns(CAPACITY), **ones)
    return buffer
