"""Whole runs with the simulator, the store and the agent on a real GPU. The CPU runs those that it can."""

import warnings

import lightning as L
import pytest
import torch
from hover_toys import SIMULATOR_RUNS, simulator_runs
from lightning.pytorch.callbacks import LambdaCallback
from toys import fit

from rl_data import GAE, NStep, NStepBuffer, RLDataModule, RolloutBuffer
from rl_data.agents import DQN, PPO, SAC

DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available()
BATCHES = 4  # of a round
ROUNDS = 8

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ON_HOST = {
    "dqn": lambda: ("CartPole-v1", NStepBuffer(30), NStep(3, 0.9), DQN),
    "sac": lambda: ("Pendulum-v1", NStepBuffer(30), NStep(3, 0.9), SAC),
    "ppo": lambda: ("CartPole-v1", RolloutBuffer(), GAE(0.9, 0.9), PPO),
}
CAPTURED = {  # `Switches` is a subclass of Hover, and so runs between two graphs.
    **dict.fromkeys(ON_HOST, ("act", "update")),
    "dqn_simulator": ("act", "record", "draw", "update"),
    "sac_simulator": ("step", "draw", "update"),
    "ppo_simulator": ("step", "draw", "update"),
}


def train(name, device, ckpt_path=None, compile=False, **hooks):
    """The weights, and what was captured."""
    env, buffer, estimator, make_agent = ON_HOST[name]() if name in ON_HOST else simulator_runs(device)[name]
    schedule = {"passes": BATCHES // 2} if buffer.on_policy else {"updates": BATCHES}
    sizes = {"total_steps": 12 * ROUNDS, "collect_steps": 6, "batch_size": 6, "eval_every": 0, "eval_episodes": 1}
    data = RLDataModule(env, buffer, estimator, num_envs=2, compile=compile, **sizes, **schedule)
    L.seed_everything(0, verbose=False)
    agent = make_agent(data.observation_space, data.action_space, hidden=[8], normalize_obs=True, compile=compile)
    fit(agent, data, ckpt_path, accelerator=device, callbacks=[LambdaCallback(**hooks)])
    assert data.updates_done == ROUNDS * BATCHES
    assert name in ON_HOST or buffer.store.device.type == device
    return agent.state_dict(), data.graphs.status


def save_in_mid_round(trainer, *_):
    if trainer.datamodule.updates_done == BATCHES + 1:
        trainer.save_checkpoint("saved.ckpt")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SIMULATOR_RUNS)
def test_a_run_on_a_simulator_resumes(name, device):
    whole, _ = train(name, device, on_train_batch_end=save_in_mid_round)
    torch.testing.assert_close(train(name, device, "saved.ckpt")[0], whole, atol=1e-5, rtol=1e-4)


@needs_gpu
@pytest.mark.parametrize("name", SIMULATOR_RUNS)
def test_a_checkpoint_from_the_gpu_goes_on_without_one(name):
    train(name, "cuda", on_train_batch_end=save_in_mid_round)
    train(name, "cpu", "saved.ckpt")


@needs_gpu
@pytest.mark.parametrize("name", CAPTURED)
def test_graphs_are_replayed_and_change_no_bit(name):
    weights, status = train(name, "cuda", compile="auto")
    assert all(status.get(part, "never ran") is None for part in CAPTURED[name]), status
    torch.testing.assert_close(weights, train(name, "cuda")[0], atol=0, rtol=0)


@needs_gpu
@pytest.mark.parametrize("name", SIMULATOR_RUNS)
def test_a_run_with_graphs_resumes_with_the_same_bits(name):
    whole, _ = train(name, "cuda", compile="auto", on_train_batch_end=save_in_mid_round)
    torch.testing.assert_close(train(name, "cuda", "saved.ckpt", compile="auto")[0], whole, atol=0, rtol=0)


@needs_gpu
@pytest.mark.parametrize("compile", [False, "auto"])
@pytest.mark.parametrize("name", SIMULATOR_RUNS)
def test_a_round_waits_for_the_gpu_at_most_twice(name, compile):
    rounds = []

    def watch(trainer, *_):
        if trainer.datamodule.updates_done % BATCHES == 0:
            rounds.append([f"{each.filename}:{each.lineno}" for each in caught if "synchronizing" in str(each.message)])
            caught.clear()
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")

    with warnings.catch_warnings(record=True) as caught:
        try:
            train(name, "cuda", compile=compile, on_train_batch_start=watch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    # The first rounds make the optimizer's state. Each must read its figures, so no wait at all means a blind test.
    assert len(rounds) == ROUNDS
    assert all(1 <= len(waits) <= 2 for waits in rounds[2:]), rounds
