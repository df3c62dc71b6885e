"""`storage=device` on the simulated accelerator. Importing that changes torch for good, so each test is a fork."""

import functools
import types
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from reference import Critic, World, feed
from simulated_fork import simulated, waits

from rl_data import GAE, NStep, NStepBuffer, Prioritized, RolloutBuffer, SequenceBuffer, nest, transfer

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="a real accelerator does not survive a fork")
EPISODE = {
    "observations": np.array([[-3.0], [-2.0], [-1.0]]),
    "actions": [7, 8],
    "rewards": [1, 1],
    "terminations": [False] * 2,
    "truncations": [False] * 2,
}


@simulated
def test_without_float64_the_rows_are_those_of_the_host(sim):
    sim.allow_float64(False)
    warnings.simplefilter("ignore")

    def make(**storage):
        return SequenceBuffer(40, 3, 1, sampler=Prioritized(), seed=0, **storage)

    worlds = [World(make(**storage), 2, 0, state=True) for storage in ({}, {"storage": "device", "device": sim.DEVICE})]
    for world in worlds:
        world.fresh = lambda rng=world.rng: rng.random((1, 2))  # float64, like the states
    for turn in range(4):
        host, device = (world.run(9).buffer.sample(16, NStep(3, 0.9)) for world in worlds)
        assert (device.obs.device, device.obs.dtype, host.obs.dtype) == (sim.DEVICE, torch.float32, torch.float64)
        torch.testing.assert_close(vars(device.to("cpu")), vars(host), check_dtype=False, rtol=1e-5, atol=1e-5)
        for world in worlds:
            world.buffer.update_priorities(host.index, host.action[1] % 7)
        if turn < 2:  # First its own state, then the host's.
            worlds[1].buffer.load_state_dict(worlds[1 - turn].buffer.state_dict())


@simulated
def test_a_large_float32_tree_reaches_rare_rows(sim):
    from rl_data.storage.ops.device_tree import DeviceTree

    sim.allow_float64(False)
    tree = DeviceTree(100_000, sim.DEVICE)
    tree.load_state_dict({"slots": np.array([0, 99_998, 99_999]), "masses": np.array([2.0**24, 2.0, 6.0])})
    # Only eight float32 fractions lie in the last two leaves, where 4,000 are drawn.
    slots = nest.to_numpy(tree.find(1 - np.random.default_rng(0).random(4000) * 7 / 2**24)[0])
    assert (slots == 99_998).mean() == pytest.approx(0.25, abs=0.03) and (slots >= 99_998).all()


@simulated
def test_demonstrations_wait_in_ram_for_the_runs_device(sim):
    buffers = [NStepBuffer(8, Prioritized(), storage="device") for _ in range(3)]
    for buffer in buffers:
        buffer.add_demonstrations([EPISODE])
        buffer.check_demonstrations(np.empty((0, 1), np.float32), np.empty(0, np.int64))
    buffers[0].attach(0, Path("buffer"), torch.device("cpu"))
    assert feed(buffers[0], [0]).sample(4, NStep(1, 1)).obs.is_cpu and not sim.events
    buffers[1].attach(0, Path("buffer"), sim.DEVICE)
    for buffer in buffers[1:]:  # The last has no run, and takes the current accelerator.
        batch = buffer.sample(20, NStep(2, 1))
        assert batch.obs.device == sim.DEVICE and set(batch.to("cpu").returns.tolist()) == {1, 2}


@simulated
def test_room_is_checked_on_the_device_and_for_a_checkpoint(sim):
    with pytest.raises(ValueError, match=r"buffer\.capacity=1,000,000,000 needs .* of memory on sim:0"):
        feed(NStepBuffer(1e9, storage="device", device=sim.DEVICE), [0])
    psutil.virtual_memory = lambda: types.SimpleNamespace(available=2000)
    buffer = NStepBuffer(100, storage="device", device=sim.DEVICE)
    with pytest.warns(UserWarning, match="no room to save it"):
        feed(buffer, [0] * 100, wide=np.zeros((100, 50)))
    with pytest.raises(ValueError, match=r"saving the buffer from sim:0 needs .* checkpoint\.buffer=false"):
        buffer.state_dict()


class Uploading:
    """Stands before a buffer, and hands it each step as tensors on a device."""

    def __init__(self, buffer, device):
        self.buffer, self.device = buffer, device

    def add_to(self, targets, *step):
        self.buffer.add_to(targets, *transfer.upload(step, self.device))

    def add(self, *step):
        self.add_to(None, *step, {})


@pytest.mark.slow
@simulated
def test_steps_on_the_device_are_stored_as_on_the_host_without_a_wait(sim):
    for frames, ragged, end_rate in (1, False, 0.25), (3, True, 0.5), (1, True, 2.0):
        for make in functools.partial(NStepBuffer, 30, Prioritized()), RolloutBuffer:
            host, device = (make(frame_stack=frames, seed=0, storage=storage) for storage in ("ram", "device"))
            worlds = [World(each, 3, 0, end_rate, frames, ragged) for each in (host, Uploading(device, sim.DEVICE))]
            estimator = GAE(0.9, 0.8) if host.on_policy else NStep(3, 0.9)
            for turn in range(5):
                expected, actual = (
                    world.run(7) and buffer.sample(16, estimator, Critic())
                    for world, buffer in zip(worlds, (host, device), strict=True)
                )
                assert waits(sim) == 0 or turn == 0
                transfer.sync_pending(device.pending_reads())
                torch.testing.assert_close(vars(actual.to("cpu")), vars(expected))
                if turn == 2:
                    device.load_state_dict(device.state_dict())
                waits(sim)
            torch.testing.assert_close(list(device.episodes()), list(host.episodes()))


@pytest.mark.slow
@simulated
def test_room_for_first_observations_stays_small_if_nobody_reads_the_checks(sim):
    buffer = NStepBuffer(2000, storage="device")
    World(Uploading(buffer, sim.DEVICE), 1, 0, end_rate=0).run(600)
    assert buffer.store.index.free.size < 400 and waits(sim) <= 4


@simulated
def test_bad_values_on_the_device_raise_later_and_are_never_saved(sim):
    obs, flags = np.zeros((2, 2, 1), np.float32), np.zeros(2, bool)
    shifted = obs + np.array([0, 1], np.float32)[:, None, None]
    for reward, next_obs, message in (
        ([0, 1e300], obs, "reward of environment 1 is infinite"),
        ([0.0, 0.0], shifted, "next_obs of environment 1 is not obs shifted"),
    ):
        buffer = NStepBuffer(8, frame_stack=2, storage="device")
        adding = Uploading(buffer, sim.DEVICE)
        adding.add(obs, flags, np.zeros(2), obs, flags, flags)
        sound = buffer.state_dict()
        adding.add(obs, flags, np.array(reward), next_obs, flags, flags)
        for look in functools.partial(transfer.sync_pending, buffer.pending_reads()), buffer.state_dict:
            with pytest.raises(ValueError, match=message):
                look()
        buffer.load_state_dict(sound)
        assert len(buffer) == 2 and buffer.state_dict()


@simulated
def test_auto_takes_the_device_only_in_a_run_whose_steps_and_agent_are_there(sim):
    def place(agent, steps, **options):
        buffer = NStepBuffer(30, **options)
        World(buffer, 2, 0).run(2)
        if agent is not None:
            buffer.attach(0, Path("buffer"), agent)
        World(Uploading(buffer, steps), 2, 1).run(2)
        assert len(buffer) == 8
        return buffer.store.device.type

    assert place(sim.DEVICE, sim.DEVICE) == "sim"
    assert place(sim.DEVICE, sim.DEVICE, storage="ram") == place(None, sim.DEVICE) == "cpu"
    assert place(sim.DEVICE, nest.CPU) == place(nest.CPU, sim.DEVICE) == "cpu"
