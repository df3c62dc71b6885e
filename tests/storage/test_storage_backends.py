"""The store's torch backend against the numba one, and its graphs against its eager calls."""

from functools import partial

import numpy as np
import pytest
import torch
from marks import slow_except
from reference import World
from simulated_fork import simulated, waits

from rl_data import NStepBuffer, Prioritized, SequenceBuffer, graphs, nest, transfer

on_the_simulated_device = pytest.mark.skipif(torch.accelerator.is_available(), reason="it does not survive a fork")
same = partial(torch.testing.assert_close, rtol=0, atol=0)


def tensors(values):
    return nest.apply(lambda leaf: torch.as_tensor(leaf).cpu(), values)


def read(buffer, rng):
    """Draws with every reading operation of the store, and changes the priorities of what was drawn."""
    store, tree, states = buffer.store, buffer.live.tree, buffer.live.states
    index = store.index
    chosen = index.draw(index.fractions(rng, 9))
    batch = store.nstep(chosen, 3, 0.9)
    window = index.window(nest.as_tensor(chosen), 2, 3, 6)
    found = [chosen, vars(batch), window, store.gather(window.slots, window.addresses)]
    if states is not None:
        found.append(states.get(nest.as_tensor(index.slots_of(chosen))))
    if tree is not None and not tree.empty:
        slots, masses = tree.find(index.fractions(rng, 9))
        errors = batch.returns.numpy() if store.on_host else batch.returns  # Equal slots get different ones.
        tree.update(slots, errors, 0.25, 1.0)
        found += [index.index_of(slots), masses]
    return tuple(found)


@pytest.mark.parametrize("seed", slow_except(range(24), range(4)))
def test_both_backends_give_the_same_rows(seed):
    dice = np.random.default_rng(seed)
    lanes, length, frames = dice.integers(1, [4, 6, 4]).tolist()
    burn_in, overlap, spare = dice.integers(0, [6, length, 8]).tolist()
    end_rate = dice.choice([0.05, 0.3, 0.8])
    capacity = lanes * (burn_in + length + spare)
    make = partial(SequenceBuffer, capacity, length, burn_in, overlap, Prioritized(), cross_episodes=seed % 4 == 0)
    if seed % 4 == 1:
        make = partial(NStepBuffer, capacity, Prioritized())
    buffers = make(frame_stack=frames), make(frame_stack=frames, storage="device", device="cpu")
    worlds = [World(buffer, lanes, seed, end_rate, frames, ragged=seed % 3 > 0, state=True) for buffer in buffers]
    for step in range(45):
        for world in worlds:
            world.cut() if step % 11 == 10 else world.step()
        host, device = (buffer.live.tree for buffer in buffers)
        same(device.state_dict(), host.state_dict())
        assert device.empty == host.empty
        same(buffers[1].store.index.device_cursor.numpy(), buffers[0].store.index.cursor)
        same(buffers[1].store.index.cursor, buffers[0].store.index.cursor)
        if len(buffers[0]):
            expected, actual = (tensors(read(buffer, np.random.default_rng(step))) for buffer in buffers)
            same(actual, expected)


class Recorder:
    """Stands before a buffer, and adds each step in the graph `record`. The lanes to skip stay in one array."""

    def __init__(self, buffer, device):
        self.buffer, self.device, self.targets = buffer, device, None

    def add(self, *step, **extras):
        self.add_to(None, *step, extras)

    def add_to(self, targets, *step):
        if self.targets is None:
            self.targets = targets
        else:
            self.targets[:] = targets
        graphs.run("record", partial(self.buffer.add_to, self.targets), *transfer.upload(step, self.device))

    def cut(self):
        self.buffer.cut()


def life(sim, make, capture, **options):
    """What is drawn, and the last state, through wrap-around, growth, a cut and a reload."""
    buffer = make(storage="device", frame_stack=options.get("frames"))
    world = World(Recorder(buffer, sim.DEVICE), 3, 0, **options)
    rng = np.random.default_rng(0)
    run = graphs.Graphs(sim.DEVICE, capture)
    drawn = []
    with run.active():
        world.run(12)
        for step in range(60):
            world.run(1)
            drawn.append(graphs.run("draw", lambda: read(buffer, rng)))
            if step % 3 == 0:
                assert waits(sim) == 0 or step in (0, 21, 33)
                transfer.sync_pending(buffer.pending_reads())
                waits(sim)
            if step == 20:
                world.cut()
            if step == 30:
                buffer.load_state_dict(buffer.state_dict())
        assert not capture or run.status == {"record": None, "draw": None}, run.report()
    return tensors(drawn), tensors(list(buffer.episodes()))


@pytest.mark.slow
@on_the_simulated_device
@simulated
def test_graphs_store_and_draw_what_eager_calls_do(sim):
    for make, options in (
        (partial(NStepBuffer, 120), {"end_rate": 0.6}),
        (partial(NStepBuffer, 30, Prioritized()), {"frames": 3, "ragged": True}),
        (partial(SequenceBuffer, 45, 4, 2, 2, Prioritized()), {"state": True, "ragged": True}),
        (partial(SequenceBuffer, 45, 3, 1, cross_episodes=True), {"state": True}),
    ):
        replays = sim.CUDAGraph.replays
        same(life(sim, make, True, **options), life(sim, make, False, **options))
        assert sim.CUDAGraph.replays - replays > 50


def add(buffer, reward, **extras):
    obs, flags = reward.new_zeros(len(reward), 1), torch.zeros_like(reward, dtype=torch.bool)
    buffer.add(obs, flags, reward, obs, flags, flags, **extras)


@on_the_simulated_device
@simulated
def test_a_replay_sets_error_flags(sim):
    for bad, message in (([1, np.inf], "reward of environment 1 is infinite"), ([-1, 1], "weight of row 0 must")):
        buffer = NStepBuffer(8, storage="device")
        run = graphs.Graphs(sim.DEVICE)
        with run.active(), pytest.raises(ValueError, match=message):
            for reward in [[1, 1]] * 12 + [bad, [1, 1]]:
                given = torch.tensor(reward, dtype=torch.float32).to(sim.DEVICE)
                graphs.run("record", lambda reward, buffer=buffer: add(buffer, reward, weight=reward.sign()), given)
            assert run.status == {"record": None} and len(buffer) == 8
            transfer.sync_pending(buffer.pending_reads())


@on_the_simulated_device
@simulated
def test_a_wider_extra_ends_the_graphs_of_the_old_store(sim):
    buffer = NStepBuffer(8, storage="device")
    slots = torch.arange(5).to(sim.DEVICE)
    with graphs.Graphs(sim.DEVICE).active():
        for step in range(20):
            note = torch.full((2,), step if step < 14 else step + 0.5, device=sim.DEVICE)
            graphs.run("record", lambda note: add(buffer, note.float(), note=note), note)
            held = graphs.run("draw", lambda: buffer.store.gather(slots)[0]["note"])
            assert held.max().item() == note[0].item()


@on_the_simulated_device
@simulated
def test_what_a_graph_cannot_hold_is_added_eagerly(sim):
    class Own(NStepBuffer):
        pass

    class Listener:
        def __init__(self):
            self.heard = []

        def draw(self, held, n, rng):
            return held.at(rng.random(n)), None

        def added(self, index):
            self.heard += index.tolist()

    listener = Listener()
    for buffer, reason in (
        (NStepBuffer(40), "the steps are stored on the host"),
        (Own(40, storage="device"), "Own does not declare capturable = True"),
        (NStepBuffer(40, listener, storage="device"), "Listener.added must see each step"),
    ):
        run = graphs.Graphs(sim.DEVICE)
        with run.active():
            for _ in range(9):
                graphs.run("record", partial(add, buffer), torch.ones(2, device=sim.DEVICE))
        assert len(buffer) == 18 and run.status["record"] == reason
    assert listener.heard == list(range(18))


@on_the_simulated_device
@simulated
def test_two_adds_are_not_one_graph(sim):
    buffer = NStepBuffer(80, storage="device")
    run = graphs.Graphs(sim.DEVICE)
    with run.active():
        for step in range(9):
            graphs.run(
                "record", lambda x: (add(buffer, x), add(buffer, -x)), torch.full((2,), 1.0 + step).to(sim.DEVICE)
            )
    assert run.status["record"] == "it adds two steps to one buffer" and len(buffer) == 36


@on_the_simulated_device
@simulated
def test_a_graph_takes_nested_steps_of_other_dtypes(sim):
    def episodes(capture, **storage):
        rng = np.random.default_rng(0)
        buffer = NStepBuffer(400, **storage)
        run = graphs.Graphs(sim.DEVICE, capture)
        with run.active():
            for step in range(30):
                obs = {"pixels": rng.integers(0, 9, (2, 3), np.uint8), "goal": (rng.random((2, 2)),)}
                action = rng.integers(0, 9, 2, np.int64 if step else np.int16)
                arrays = obs, action, rng.random((2, 3)).round(), obs, rng.random(2) < 0.2, np.zeros(2)
                given = transfer.upload((*arrays, {"log_prob": rng.random(2)}), sim.DEVICE)
                graphs.run("record", partial(buffer.add_to, None), *given)
        assert not capture or run.status == {"record": None}, run.report()
        transfer.sync_pending(buffer.pending_reads())
        return list(buffer.episodes())

    same(episodes(True, storage="device"), episodes(False))
