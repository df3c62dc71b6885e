"""Adding and drawing: 1M transitions of 17 floats and 6 action floats, from 8 environments, ending in torch tensors.

Where a peer has a cheaper way that does less (no truncations, no returns), it gets that way.
"""

import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import cpprb
import flashbax
import jax
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers as sb3
from tensordict import TensorDict
from tianshou.algorithm import Algorithm
from tianshou.data import Batch, PrioritizedVectorReplayBuffer, VectorReplayBuffer
from torchrl import data as torchrl

from benchmarks.race import OURS, Race, interleave, microseconds
from benchmarks.speed.workload import ACTION, BATCH, CAPACITY, ENVS, GAMMA, LENGTH, OBS, SEQUENCES, Workload, adder
from rl_data import NStep, NStepBuffer, Prioritized, SequenceBuffer

Calls = dict[str, Callable[[], Any]]
WORK = {
    "add": "add a vector step",
    "draw": "draw 256, 3-step",
    "prioritized": "prioritized draw and update, 256",
    "sequences": "64 sequences of 80, with returns",
}
ERRORS = np.random.default_rng(0).exponential(size=BATCH).astype(np.float32)


def races(rounds: int) -> Iterator[Race]:
    work = Workload()
    entrants = {
        OURS: ours(work),
        "SB3": stable_baselines(work),
        "cpprb": cpp_replay_buffer(work),
        "TorchRL": torch_rl(work),
        "Tianshou": tianshou(work),
        "flashbax": flash_bax(work),
    }
    for key, title in WORK.items():
        calls = {
            name + found.removeprefix(key): microseconds(call)
            for name, own in entrants.items()
            for found, call in own.items()
            if found.startswith(key)
        }
        yield Race(title, "µs", interleave(calls, rounds))


def ours(work: Workload) -> Calls:
    uniform, prioritized = (NStepBuffer(CAPACITY, sampler) for sampler in (None, Prioritized()))
    sequences = SequenceBuffer(CAPACITY, length=LENGTH, overlap=LENGTH // 2)
    for buffer in (uniform, prioritized, sequences):
        work.fill(buffer.add, CAPACITY)
    estimator, errors = NStep(n=3, gamma=GAMMA), torch.from_numpy(ERRORS)
    return {
        "add": adder(uniform.add, work.steps),
        "draw": lambda: uniform.sample(BATCH, estimator),
        "prioritized": lambda: prioritized.update_priorities(prioritized.sample(BATCH, estimator).index, errors),
        "sequences": lambda: sequences.sample(SEQUENCES, estimator),
    }


def stable_baselines(work: Workload) -> Calls:
    arguments = CAPACITY, spaces.Box(-1, 1, (OBS,)), spaces.Box(-1, 1, (ACTION,))
    plain = sb3.ReplayBuffer(*arguments, device="cpu", n_envs=ENVS, handle_timeout_termination=False)
    usual = sb3.ReplayBuffer(*arguments, device="cpu", n_envs=ENVS)
    nstep = sb3.NStepReplayBuffer(*arguments, device="cpu", n_envs=ENVS, n_steps=3, gamma=GAMMA)
    steps = [
        (obs, next_obs, action, reward, ended | cut, [{"TimeLimit.truncated": flag} for flag in cut])
        for obs, action, reward, next_obs, ended, cut in work.steps
    ]
    for step in itertools.islice(itertools.cycle(steps), CAPACITY // ENVS):
        plain.add(*step)
        usual.add(*step)
        nstep.add(*step)
    return {
        "add": adder(usual.add, steps),
        "add (no truncations)": adder(plain.add, steps),
        "draw": lambda: nstep.sample(BATCH),
        "draw (1-step)": lambda: plain.sample(BATCH),
    }


def cpp_replay_buffer(work: Workload) -> Calls:
    fields = {"obs": {"shape": OBS}, "action": {"shape": ACTION}, "reward": {}, "next_obs": {"shape": OBS}, "done": {}}
    uniform, prioritized = cpprb.ReplayBuffer(CAPACITY, fields), cpprb.PrioritizedReplayBuffer(CAPACITY, fields)
    for buffer in (uniform, prioritized):
        buffer.add(**work.columns(CAPACITY))

    def draw_and_update() -> Any:
        batch = prioritized.sample(BATCH, beta=0.4)
        prioritized.update_priorities(batch.pop("indexes"), ERRORS)
        return [torch.from_numpy(array) for array in batch.values()]

    return {
        "add": adder(lambda step: uniform.add(**step), [(step,) for step in work.named_steps()]),
        "draw (1-step)": lambda: [torch.from_numpy(array) for array in uniform.sample(BATCH).values()],
        "prioritized": draw_and_update,
    }


def torch_rl(work: Workload) -> Calls:
    """TorchRL. Its prioritized sampler needs a compiled extension, which does not load under the pinned torch."""
    logging.getLogger("torchrl").setLevel(logging.WARNING)

    def filled(sampler: Any, batch_size: int) -> Any:
        storage = torchrl.LazyTensorStorage(CAPACITY)
        buffer = torchrl.ReplayBuffer(storage=storage, sampler=sampler, batch_size=batch_size)
        buffer.extend(TensorDict(work.columns(CAPACITY), [CAPACITY]))
        return buffer

    uniform = filled(torchrl.RandomSampler(), BATCH)
    slicer = torchrl.SliceSampler(slice_len=LENGTH, end_key="done", cache_values=True, truncated_key=None)
    sequences = filled(slicer, SEQUENCES * LENGTH)
    return {
        "add": adder(uniform.extend, [(TensorDict(step, [ENVS]),) for step in work.named_steps()]),
        "draw (1-step)": uniform.sample,
        "sequences (no returns)": sequences.sample,
    }


def tianshou(work: Workload) -> Calls:
    uniform, prioritized = (
        VectorReplayBuffer(CAPACITY, ENVS),
        PrioritizedVectorReplayBuffer(CAPACITY, ENVS, alpha=0.6, beta=0.4),
    )
    names = "obs", "act", "rew", "obs_next", "terminated", "truncated"
    steps = [(Batch(dict(zip(names, step, strict=True))),) for step in work.steps]
    for step in itertools.islice(itertools.cycle(steps), CAPACITY // ENVS):
        uniform.add(*step)
        prioritized.add(*step)
    no_value = torch.zeros(BATCH)

    def draw() -> Any:
        batch, index = uniform.sample(BATCH)
        batch = Algorithm.compute_nstep_return(batch, uniform, index, lambda *_: no_value, GAMMA, 3)
        return [torch.as_tensor(batch[name]) for name in ("obs", "act", "returns", "obs_next")]

    def draw_and_update() -> Any:
        batch, index = prioritized.sample(BATCH)
        prioritized.update_weight(index, ERRORS)
        return [torch.as_tensor(batch[name]) for name in (*names[:5], "weight")]

    return {"add": adder(uniform.add, steps), "draw": draw, "prioritized": draw_and_update}


def flash_bax(work: Workload) -> Calls:
    """Flashbax. It keeps no `next_obs`, and serves the next row in its place."""
    columns = {name: array for name, array in work.columns(CAPACITY).items() if name != "next_obs"}
    lanes = jax.tree.map(lambda array: array.reshape(ENVS, -1, *array.shape[1:]), columns)
    example = jax.tree.map(lambda array: array[0], columns)
    flat = flashbax.make_flat_buffer(CAPACITY, 2, BATCH, add_sequences=True, add_batch_size=ENVS)
    runs = flashbax.make_trajectory_buffer(ENVS, SEQUENCES, LENGTH, LENGTH // 2, LENGTH, None, CAPACITY // ENVS)
    ranked = flashbax.make_prioritised_flat_buffer(CAPACITY, 2, BATCH, add_sequences=True, add_batch_size=ENVS)

    def looped(buffer: Any, step: Callable[..., Any]) -> Callable[..., Any]:
        """One compiled call, with the state donated, so that it is updated in place."""
        carried = [buffer.add(buffer.init(example), lanes), jax.random.key(0)]

        def advance(state: Any, key: Any, *given: Any) -> Any:
            key, used = jax.random.split(key)
            return key, *step(state, used, *given)

        compiled = jax.jit(advance, donate_argnums=0)

        def call(*given: Any) -> Any:
            carried[1], carried[0], served = compiled(*carried, *given)
            return [torch.from_dlpack(leaf) for leaf in jax.tree.leaves(served)]

        return call

    def drawer(buffer: Any) -> Callable[[], Any]:
        state, sample = buffer.add(buffer.init(example), lanes), jax.jit(buffer.sample)
        keys = itertools.cycle(list(jax.random.split(jax.random.key(0), 5000)))
        return lambda: [torch.from_dlpack(leaf) for leaf in jax.tree.leaves(sample(state, next(keys)))]

    def draw_and_update(state: Any, key: Any) -> Any:
        batch = ranked.sample(state, key)
        return ranked.set_priorities(state, batch.indices, ERRORS), batch

    held, add = [flat.add(flat.init(example), lanes)], jax.jit(flat.add, donate_argnums=0)
    steps = [({name: step[name][:, None] for name in columns},) for step in work.named_steps()]
    return {
        "add": adder(lambda step: held.append(add(held.pop(), step)), steps),
        "draw (1-step)": drawer(flat),
        "prioritized": looped(ranked, draw_and_update),
        "sequences (no returns)": drawer(runs),
    }
