"""Each rank's simulator is on that rank's GPU. The machine's GPUs are pretended, and nothing computes on them."""

import os
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import gymnasium as gym
import pytest
import stand_ins as sims
import torch

from rl_data.collect import placement, presets
from rl_data.collect.envs import EnvRecipe, close


@pytest.fixture
def four_gpus(monkeypatch):
    """Gives the list of the GPUs that were made current."""
    selected = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    monkeypatch.setattr(torch.accelerator, "device_index", lambda index: selected.append(index) or nullcontext())
    return selected


def test_auto_follows_the_trainers_devices_on_every_node(four_gpus):
    assert [placement.device_for("auto", rank).index for rank in range(4)] == [0, 1, 2, 3]
    with placement.using_devices([2, 3]):
        assert [placement.device_for("auto", rank).index for rank in range(4)] == [2, 3, 2, 3]


@pytest.mark.parametrize("device, built", [("auto", ["cuda:1", "cuda:3"]), ("cuda:3", ["cuda:3"]), ("cpu", ["cpu"])])
def test_a_simulator_built_before_the_trainer_moves_to_the_ranks_gpu(four_gpus, monkeypatch, device, built):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    devices = []

    def make(num_envs, rank):
        assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
        simulator = sims.SameStep(num_envs)
        simulator.device = placement.device_for(device, rank) if device == "auto" else device
        devices.append(str(simulator.device))
        return simulator

    recipe = EnvRecipe(make)
    recipe.probe(3, rank=1)
    with placement.using_devices([2, 3]):
        close(recipe.build(3, rank=1))
    assert devices == built and four_gpus == [1, 3][: len(built)]


def test_maniskill_simulates_and_renders_on_the_ranks_gpu(four_gpus, monkeypatch):
    vector = SimpleNamespace(ManiSkillVectorEnv=lambda env, ignore_terminations: env)
    monkeypatch.setitem(sys.modules, "mani_skill.envs", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "mani_skill.vector.wrappers.gymnasium", vector)
    monkeypatch.setattr(gym, "make", lambda spec, **kwargs: kwargs)
    backends = {"sim_backend": "physx_cuda:1", "render_backend": "sapien_cuda:1"}
    assert presets.maniskill("CartPole-v1", 8, rank=1) == {"num_envs": 8, **backends}


JAX_RANK = """
import jax, torch
from rl_data.collect import presets
from rl_data.collect.envs import EnvRecipe

envs = EnvRecipe(presets.gymnax, {"task": "CartPole-v1"}).build(2, rank=1)
envs.reset(seed=0)
envs.step(torch.zeros(2, dtype=torch.int32))
print({device.id for leaf in jax.tree.leaves(envs.simulator.env_state) for device in leaf.devices()})
"""


@pytest.mark.slow
def test_gymnax_runs_on_the_ranks_jax_device():
    pytest.importorskip("gymnax")
    two_devices = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    run = subprocess.run([sys.executable, "-c", JAX_RANK], env=two_devices, capture_output=True, text=True)
    assert run.stdout.splitlines()[-1:] == ["{1}"], run.stderr
