"""The code for accelerators, on the simulated one of `simulated_device.py`."""

import sys
from collections import Counter
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import simulated_checks
import torch
from game_toys import Crowd, Table
from hover_toys import SIMULATOR_RUNS, simulator_runs
from lightning.pytorch.callbacks import LambdaCallback
from toys import Counting, Probe, fit

from rl_data import (
    GAE,
    EpisodeBuffer,
    Hindsight,
    MonteCarlo,
    NStep,
    NStepBuffer,
    ObservationNormalizer,
    Prioritized,
    Retrace,
    RLDataModule,
    RolloutBuffer,
    SequenceBuffer,
    TDLambda,
    VTrace,
    nest,
    returns,
)
from rl_data.agents import A2C, DQN, PPO, R2D2, REINFORCE, SAC, TD3, DQfD
from rl_data.collect.tasks import BitFlip

if __name__ == "__main__":
    import simulated_device as sim


def short(name):
    return gym.make(name, max_episode_steps=7)


def in_float64(name):
    env = short(name)
    space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape, np.float64)
    return gym.wrappers.TransformObservation(env, lambda obs: obs.astype(np.float64) / 3, space)


def pictures():
    space = gym.spaces.Box(0, 255, (36, 36), np.uint8)
    env = gym.wrappers.TransformObservation(
        short("CartPole-v1"), lambda obs: np.resize(obs.view(np.uint8), space.shape), space
    )
    return gym.wrappers.FrameStackObservation(env, 2)


def with_demonstrations(buffer):
    rng = np.random.default_rng(0)
    episode = {
        "observations": rng.normal(size=(7, 4)),
        "actions": rng.integers(2, size=6),
        "rewards": np.ones(6),
        "terminations": np.arange(6) == 5,
        "truncations": np.zeros(6, bool),
    }
    buffer.add_demonstrations([episode], share=0.25, bonus=0.5)
    return buffer


POLE = partial(short, "CartPole-v1")
POLE64 = partial(in_float64, "CartPole-v1")
PENDULUM64 = partial(in_float64, "Pendulum-v1")
RUNS = {
    **{name: lambda name=name: simulator_runs(sim.DEVICE)[name] for name in SIMULATOR_RUNS},
    "dqn": lambda: (POLE64, NStepBuffer(30), NStep(3, 0.9), DQN),
    "dqn_device": lambda: (POLE64, NStepBuffer(30, Prioritized(), storage="device"), NStep(3, 0.9), DQN),
    "dqn_memmap": lambda: (POLE, NStepBuffer(99, Prioritized(), storage="memmap"), TDLambda(0.9, 0.8, horizon=3), DQN),
    "dqn_retrace": lambda: (POLE, NStepBuffer(30, storage="device"), Retrace(0.9, 0.8, horizon=3), DQN),
    "dqn_pictures": lambda: (pictures, NStepBuffer(30, frame_stack=2, storage="device"), NStep(2, 0.9), DQN),
    "dqn_hindsight": lambda: (
        partial(BitFlip, 4),
        NStepBuffer(30, hindsight=Hindsight(), storage="device"),
        NStep(2, 0.9),
        DQN,
    ),
    "dqfd": lambda: (
        POLE,
        with_demonstrations(NStepBuffer(40, Prioritized(), storage="device")),
        NStep(3, 0.9, one_step=True),
        DQfD,
    ),
    "sac": lambda: (PENDULUM64, NStepBuffer(30), NStep(1, 0.9, [returns.Normalize("reward", running=True)]), SAC),
    "sac_device": lambda: (PENDULUM64, NStepBuffer(30, storage="device"), NStep(2, 0.9, [returns.Scale(0.1)]), SAC),
    "r2d2": lambda: (POLE64, SequenceBuffer(40, 3, 1, 1, Prioritized()), Retrace(0.9, 0.8, horizon=2), R2D2),
    "r2d2_device": lambda: (
        POLE64,
        SequenceBuffer(40, 3, 1, 1, Prioritized(), storage="device"),
        NStep(2, 0.9, [returns.Clip()]),
        R2D2,
    ),
    "r2d2_memmap": lambda: (POLE, SequenceBuffer(99, 3, 1, 1, storage="memmap"), VTrace(0.9, 0.8), R2D2),
    "ppo": lambda: (PENDULUM64, RolloutBuffer(recompute=True), GAE(0.9, 0.9, [returns.ScaleByReturn(0.9)]), PPO),
    "ppo_device": lambda: (POLE64, RolloutBuffer(3, storage="device"), GAE(0.9, 0.9), partial(PPO, memory=4)),
    "a2c": lambda: (POLE, RolloutBuffer(storage="device"), VTrace(0.9, 0.9, [returns.Normalize()]), A2C),
    "a2c_nstep": lambda: (POLE, RolloutBuffer(), NStep(3, 0.9), A2C),
    "reinforce": lambda: (
        POLE64,
        EpisodeBuffer(),
        MonteCarlo(0.9, [returns.Baseline(), returns.Normalize(running=True), returns.Exponentiate()]),
        REINFORCE,
    ),
    "reinforce_device": lambda: (
        POLE64,
        EpisodeBuffer(storage="device"),
        MonteCarlo(0.9, [returns.EpisodeReturn()]),
        REINFORCE,
    ),
    "several_agents": lambda: (Crowd, NStepBuffer(60, Prioritized(), storage="device"), NStep(3, 0.9), DQN),
    "turns": lambda: (Table, RolloutBuffer(3, storage="device"), GAE(0.9, 0.9), partial(PPO, memory=4)),
    "reinforce_lambda": lambda: (POLE, EpisodeBuffer(), TDLambda(0.9, 0.8), REINFORCE),
}
READERS = {
    "nstep": lambda storage: (NStepBuffer(30, storage=storage), NStep(3, 0.5)),
    "sequence": lambda storage: (SequenceBuffer(30, 3, 1, 1, Prioritized(), storage=storage), NStep(2, 0.5)),
    "rollout": lambda storage: (RolloutBuffer(storage=storage), GAE(0.5, 0.5, [returns.ScaleByReturn(0.5)])),
    "episode": lambda storage: (EpisodeBuffer(storage=storage), MonteCarlo(0.5, [returns.Normalize(running=True)])),
}


def datamodule(env, buffer, estimator, **options):
    schedule = {"passes": 2} if buffer.on_policy else {"updates": 3}
    settings = {"total_steps": 48, "num_envs": 2, "collect_steps": 6, "batch_size": 6, "eval_episodes": 1}
    return RLDataModule(env, buffer, estimator, **settings | schedule | options)


def build(name, seed=0, compile=False, **options):
    env, buffer, estimator, make_agent = RUNS[name]()
    data = datamodule(env, buffer, estimator, **options)
    L.seed_everything(seed, verbose=False)
    agent = make_agent(data.observation_space, data.action_space, hidden=[8], normalize_obs=True, compile=compile)
    return agent, data


def train(agent, data, ckpt_path=None, **hooks):
    return fit(agent, data, ckpt_path, callbacks=[LambdaCallback(**hooks)], **sim.trainer_options())


def save_in_mid_round(trainer, agent, outputs, batch, batch_idx):
    assert batch.returns.device == next(agent.parameters()).device == sim.DEVICE
    if trainer.datamodule.updates_done == 5:
        trainer.save_checkpoint("saved.ckpt")


def count(kind):
    return {site: times for (seen, site), times in sim.events.items() if seen == kind}


def next_line():
    return f"{Path(__file__).name}:{sys._getframe(1).f_lineno + 1}"


# The checks


def resumes(name):
    whole, data = build(name, eval_every=24)
    untrained = [parameter.detach().clone() for parameter in whole.parameters()]
    train(whole, data, on_train_batch_end=save_in_mid_round)
    assert not all(map(torch.equal, untrained, whole.parameters()))
    assert all(parameter.isfinite().all() for parameter in whole.parameters())

    resumed, resumed_data = build(name, seed=1, eval_every=24)
    train(resumed, resumed_data, "saved.ckpt")
    assert resumed_data.updates_done == data.updates_done > 5
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def moves_between_devices(name):
    train(*build(name), on_train_batch_end=save_in_mid_round)
    agent, data = build(name)
    fit(agent, data, "saved.ckpt").save_checkpoint("from_host.ckpt")
    agent, data = build(name, total_steps=72)
    train(agent, data, "from_host.ckpt")
    assert data.env_steps == 72


def graphs_change_nothing(name):
    eager, data = build(name)
    train(eager, data)
    sim.CUDAGraph.replays = 0
    graphed, data = build(name, compile="auto")
    train(graphed, data)
    assert sim.CUDAGraph.replays >= 12
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), rtol=0, atol=0)


def collects_in_the_background():
    train(*build("dqn_device", background=True), on_train_batch_end=save_in_mid_round)
    agent, data = build("dqn_device", background=True)
    train(agent, data, "saved.ckpt")
    assert (data.env_steps, data.updates_done) == (48, 12)


def serves_as_on_the_host(kind, storage):
    host = Probe()
    fit(host, datamodule(partial(Counting, 4), *READERS[kind]("ram")))
    device = Probe()
    train(device, datamodule(partial(Counting, 4), *READERS[kind](storage)))
    assert len(host.batches) >= 9
    for actual, expected in zip(device.batches, host.batches, strict=True):
        torch.testing.assert_close(dict(nest.named_leaves(actual)), dict(nest.named_leaves(expected)))


def functions_agree_with_the_host():
    generator = torch.Generator().manual_seed(0)
    floats = torch.randn(4, 11, 3, generator=generator)
    flags = torch.rand(2, 11, 3, generator=generator) < 0.15

    def everything(device):
        reward, value, next_value, log_ratio = floats.to(device)
        ends = flags.to(device)
        sim.events.clear()
        return [
            returns.discounted(reward, *ends, gamma=0.9, next_value=next_value),
            returns.nstep(reward, next_value, *ends, gamma=0.9, n=5),
            returns.td_lambda(reward, next_value, *ends, gamma=0.9, lam=0.8),
            returns.retrace(reward, value, next_value, log_ratio, *ends, gamma=0.9, lam=0.8),
            *returns.gae(reward, value, next_value, *ends, gamma=0.9, lam=0.8),
            *returns.vtrace(reward, value, next_value, log_ratio, *ends, gamma=0.9, lam=0.8),
        ]

    actual = everything(sim.DEVICE)
    assert not sim.events
    torch.testing.assert_close([result.cpu() for result in actual], everything("cpu"))


def statistics_keep_float64():
    normalizer = ObservationNormalizer(gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)).to(sim.DEVICE)
    normalizer.update(np.array([[1e9 + 1], [1e9 + 3]]))
    saved = {key: value.cpu().tolist() for key, value in normalizer.state_dict().items()}
    assert saved == {"moments.0.count": 2, "moments.0.mean": [1e9 + 2], "moments.0.variance": [1]}
    if sim.rules.float64:
        assert normalizer(torch.tensor([[1e9 + 4]], dtype=torch.float64).to(sim.DEVICE)).item() == 2
    assert normalizer.cpu()(torch.tensor([[1e9 + 4]], dtype=torch.float64)).item() == 2


def updates_do_not_wait(name):
    """From a round's second batch to its last but one: drawing, learning and priorities."""
    rounds = []

    def watch(trainer, *_):
        place = trainer.datamodule.updates_done % 8
        if place == 1:
            sim.events.clear()
        if place == 7:
            rounds.append(count("wait"))

    train(*build(name, updates=8), on_train_batch_start=watch)
    assert rounds[1:] == [{}, {}, {}], rounds


def trips(agent, data):
    """The events of each step, and of the rest of each round: its updates, and its report. Not of the first round."""
    marks = []
    act = agent.act

    def marking(*args):
        marks.append(Counter(kind for kind, _ in sim.events.elements()))
        sim.events.clear()
        return act(*args)

    agent.act = marking
    train(agent, data)
    # Mark `n` holds what followed the choice before it. A round has six steps, and the run's evaluation comes last.
    rounds = [marks[first : first + 6] for first in range(7, data.env_steps // 2 - 5, 6)]
    assert len(rounds) >= 2
    return [step for each in rounds for step in each[:5]], [each[5] - each[0] for each in rounds]


def a_step_waits_once(name, uploads):
    """With environments on the host: once a step, for the actions, and once for the round's figures."""
    env, buffer, _, make_agent = RUNS[name]()
    if name != "dqn_device":
        buffer = RolloutBuffer() if buffer.on_policy else NStepBuffer(30, Prioritized())
    data = datamodule(env, buffer, GAE(0.9, 0.9) if buffer.on_policy else NStep(3, 0.9), eval_every=0)
    steps, rests = trips(make_agent(data.observation_space, data.action_space, hidden=[8]), data)
    assert {(step["wait"], step["download"]) for step in steps} == {(1, 1)}, steps
    assert uploads is None or {step["upload"] for step in steps} == {uploads}, steps
    assert {rest["wait"] for rest in rests} == {1}, rests


def a_simulator_waits_once_a_round(name):
    """Nothing but the read of the round's figures, which follows its last batch."""
    agent, data = build(name, total_steps=96, eval_every=0)
    steps, rests = trips(agent, data)
    assert data.buffer.store.device == sim.DEVICE, "storage=auto follows the simulator"
    assert {(step["wait"], step["download"]) for step in steps} == {(0, 0)}, steps
    assert {(rest["wait"], rest["download"]) for rest in rests} == {(1, 1)}, rests


OTHER_WAITS = {  # On a simulator: buffer, estimator, agent; the waits of a step, and of the rest of a round.
    "a2c": lambda: (RolloutBuffer(), GAE(0.9, 0.9), A2C, 0, 1),
    "td3": lambda: (NStepBuffer(30), NStep(3, 0.9), TD3, 0, 1),
    "memory": lambda: (RolloutBuffer(3), GAE(0.9, 0.9), partial(PPO, memory=4), 0, 2),
    "target_kl": lambda: (RolloutBuffer(), GAE(0.9, 0.9), partial(PPO, target_kl=9.0), 0, 4 + 1),
    "r2d2": lambda: (SequenceBuffer(40, 3, 1, 1, Prioritized()), NStep(2, 0.9), R2D2, 0, 1),
    "ram": lambda: (NStepBuffer(30, storage="ram"), NStep(3, 0.9), SAC, 1, 1),
}


def other_runs_wait_as_the_manual_says(name):
    buffer, estimator, make_agent, a_step, a_round = OTHER_WAITS[name]()
    env = RUNS["dqn_simulator" if make_agent is R2D2 else "sac_simulator"]()[0]
    data = datamodule(env, buffer, estimator, eval_every=0)
    steps, rests = trips(make_agent(data.observation_space, data.action_space, hidden=[8]), data)
    assert ({step["wait"] for step in steps}, {rest["wait"] for rest in rests}) == ({a_step}, {a_round}), (steps, rests)


def mixed_devices_are_refused():
    there = torch.ones(2, 2, device=sim.DEVICE)
    here = torch.ones(2, 2)
    for mix in (torch.add, torch.matmul, lambda *both: torch.cat(both), lambda there, here: here[there.long()]):
        with pytest.raises(RuntimeError, match="same device"):
            mix(there, here)
    with pytest.raises(TypeError, match="to numpy"):
        there.numpy()

    class Forgetful(Probe):
        def training_step(self, batch, batch_idx):
            return (self.weight * batch.returns - torch.ones(len(batch.returns))).sum()

    with pytest.raises(RuntimeError, match="same device"):
        train(Forgetful(), datamodule(Counting, *READERS["nstep"]("ram")))


def copies_and_waits_are_counted_by_line():
    sim.events.clear()
    pinned = next_line()
    values = nest.to_device(np.ones(3, np.float32), sim.DEVICE)
    plain = next_line()
    torch.ones(3).to(sim.DEVICE)
    read = next_line()
    assert values.sum().item() == 3
    masked = next_line()
    values[values > 0]
    fetched = next_line()
    values.cpu()
    assert count("upload") == {pinned: 1, plain: 1}
    assert count("download") == {fetched: 1}
    assert count("wait") == {plain: 1, read: 1, masked: 1, fetched: 1}


def float64_arrives_as_float32_with_one_warning():
    with pytest.raises(TypeError, match="float64"):
        torch.ones(1, dtype=torch.float64).to(sim.DEVICE)
    with pytest.warns(UserWarning, match="has no float64") as caught:
        arrived = [nest.to_device(np.full(2, 0.5), sim.DEVICE) for _ in range(2)]
    assert len(caught) == 1
    assert [(values.dtype, values.cpu().tolist()) for values in arrived] == [(torch.float32, [0.5, 0.5])] * 2


def all_checks():
    """Each check, and whether the device has float64, by name."""
    checks = {"warns-float32": (float64_arrives_as_float32_with_one_warning, False)}  # First, as it warns once.
    plain = [
        mixed_devices_are_refused,
        copies_and_waits_are_counted_by_line,
        functions_agree_with_the_host,
        statistics_keep_float64,
        collects_in_the_background,
    ]
    either = {check.__name__: check for check in plain}
    either |= {f"resumes-{name}": partial(resumes, name) for name in RUNS}
    either |= {f"moves-{name}": partial(moves_between_devices, name) for name in ("r2d2_device", "ppo")}
    either |= {f"no_waits-{name}": partial(updates_do_not_wait, name) for name in ("dqn", "dqn_device", "sac_device")}
    for kind in READERS:
        for storage in ("ram", "memmap", "device") if kind in ("nstep", "sequence") else ("ram", "device"):
            either[f"serves-{kind}-{storage}"] = partial(serves_as_on_the_host, kind, storage)
    for name, check in either.items():
        checks[f"{name}-float64"] = check, True
        checks[f"{name}-float32"] = check, False
    for name in "dqn", "sac", "r2d2", "ppo", "ppo_device":
        checks[f"graphs-{name}-float64"] = partial(graphs_change_nothing, name), True
    # DQN also uploads the noise of its exploration. What a store on the device uploads depends on its priorities.
    for name, uploads in {"dqn": 2, "sac": 1, "ppo": 1, "dqn_device": None}.items():
        checks[f"one_wait-{name}-float64"] = partial(a_step_waits_once, name, uploads), True
    for name in OTHER_WAITS:
        checks[f"other_waits-{name}-float64"] = partial(other_runs_wait_as_the_manual_says, name), True
    for name in SIMULATOR_RUNS:
        checks[f"round_wait-{name}-float64"] = partial(a_simulator_waits_once_a_round, name), True
    return checks


CHECKS = all_checks()


def run_check(name):
    check, has_float64 = CHECKS[name]
    sim.allow_float64(has_float64)
    check()


test_on_the_simulated_device = simulated_checks.as_test(__file__, CHECKS)

if __name__ == "__main__":
    simulated_checks.main({name: partial(run_check, name) for name in CHECKS})
