"""A round whose observations stay in the store, and checkpoints of many environments."""

import copy
import dataclasses
import gc
import io
import pickle
import weakref
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback
from marks import fewer_examples
from reference import STORAGES, Critic, World, advantage_of, end_rates, seeds
from toys import Counting, Probe, fit

from rl_data import GAE, EpisodeBuffer, MonteCarlo, NStep, NStepBuffer, RLDataModule, RolloutBuffer, nest, returns
from rl_data.agents import PPO
from rl_data.batch import Samples
from rl_data.collect.hover import Hover
from rl_data.storage.ops.device import DeviceStore
from rl_data.storage.ops.host import HostStore

ON_POLICY_STORAGES = [storage for storage in STORAGES if storage["storage"] != "memmap"]


def successors(world, batch):
    return np.stack([world.following(id, 1)[0].next_obs for id in batch.action.tolist()])


@pytest.mark.parametrize("storage", ON_POLICY_STORAGES, ids=str)
@fewer_examples(2)
@given(
    kind=st.sampled_from([RolloutBuffer, EpisodeBuffer]),
    seed=seeds,
    end_rate=end_rates,
    ragged=st.booleans(),
    frames=st.sampled_from([1, 2]),
    planned=st.sampled_from([1, 5, 6]),
)
def test_batches_that_are_kept_equal_the_reference(storage, kind, seed, end_rate, ragged, frames, planned):
    buffer = kind(frame_stack=frames, seed=0, **storage)
    buffer.expect(planned)
    world, kept = World(buffer, 3, seed, end_rate, frames, ragged), []
    for _ in range(4):
        world.run(6)
        if not buffer.can_serve(1, 1):
            continue
        kept += buffer.batches(4, GAE(0.9, 0.8), Critic())
        for id, advantage in zip(kept[-1].action.tolist(), kept[-1].advantage.tolist(), strict=True):
            assert advantage == pytest.approx(advantage_of(world.following(id, 999), 0.9, 0.8), abs=1e-4)
    due = [id for id in world.where if kind is RolloutBuffer or world.following(id, 999)[-1].ends]
    assert sorted(id for batch in kept for id in batch.action.tolist()) == sorted(due)
    for batch in kept:  # Only now, when the store has moved on.
        assert np.array_equal(batch.obs.cpu(), [world.following(id, 1)[0].obs for id in batch.action.tolist()])
        assert np.array_equal(batch.next_obs.cpu(), successors(world, batch))


def saved_and_loaded(batch):
    file = io.BytesIO()
    torch.save(batch, file)
    with torch.serialization.safe_globals([Samples]):
        return torch.load(io.BytesIO(file.getvalue()))


WAYS = {
    "vars": lambda batch: vars(batch)["next_obs"],
    "asdict": lambda batch: dataclasses.asdict(batch)["next_obs"],
    "replace": lambda batch: dataclasses.replace(batch).next_obs,
    "to": lambda batch: batch.to("cpu").next_obs,
    "copy": lambda batch: copy.copy(batch).next_obs,
    "deepcopy": lambda batch: copy.deepcopy(batch).next_obs,
    "pickle": lambda batch: pickle.loads(pickle.dumps(batch)).next_obs,
    "torch.save": lambda batch: saved_and_loaded(batch).next_obs,
    "leaves": lambda batch: dict(nest.named_leaves(batch))["next_obs"],
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_next_obs_is_a_plain_tensor_however_it_is_read(way):
    world = World(RolloutBuffer(), 2, 0).run(4)
    batch = world.buffer.sample(4, MonteCarlo(0.5))
    copy.deepcopy(world.buffer)
    found = way(batch)
    assert type(found) is torch.Tensor and np.array_equal(found, successors(world, batch))
    batch.next_obs = 7
    assert batch.next_obs == vars(batch)["next_obs"] == 7


def test_a_compiled_loss_stays_whole_and_leaves_next_obs_alone():
    loss = torch.compile(lambda batch: batch.obs.sum() + batch.returns.sum(), backend="eager", fullgraph=True)
    first, batch = World(RolloutBuffer(), 2, 0).run(4).buffer.batches(4, MonteCarlo(0.5))
    loss(first)  # The compiler itself looks at every field.
    with mock.patch.object(HostStore, "gather", side_effect=AssertionError):
        assert loss(batch) == batch.obs.sum() + batch.returns.sum()


def test_a_compiled_loss_reads_each_batchs_own_next_obs():
    successor = torch.compile(lambda batch: batch.next_obs + 0, backend="eager")
    world = World(RolloutBuffer(), 2, 0)
    for _ in range(3):
        for batch in world.run(4).buffer.batches(4, MonteCarlo(0.5)):
            assert np.array_equal(successor(batch), successors(world, batch))


def test_a_kept_batch_does_not_keep_its_round():
    world = World(RolloutBuffer(), 2, 0).run(4)
    batch = world.buffer.sample(4, MonteCarlo(0.5))
    world.run(1)
    store = weakref.ref(world.buffer.store)
    world.buffer = None
    gc.collect()
    assert store() is None
    assert np.array_equal(batch.next_obs, successors(world, batch))


@pytest.mark.parametrize("storage", ON_POLICY_STORAGES, ids=str)
def test_batches_from_before_and_after_a_load_in_mid_round_are_right(storage):
    world = World(RolloutBuffer(seed=0, **storage), 3, 0).run(16)
    before = world.buffer.sample(24, MonteCarlo(0.5))
    world.buffer.load_state_dict(world.buffer.state_dict())
    after = world.buffer.sample(24, MonteCarlo(0.5))
    world.run(16)
    assert sorted(before.action.tolist() + after.action.tolist()) == sorted(world.where)[:48]
    for batch in before, after:
        assert np.array_equal(batch.next_obs.cpu(), successors(world, batch))


class Hoarder(Probe):
    """Keeps its batches without looking at them."""

    corrects_lag = True

    def training_step(self, batch, batch_idx):
        self.batches.append(batch)
        return 0 * self.weight


@pytest.mark.parametrize("background", [False, True])
def test_batches_that_are_read_after_the_run_are_those_that_are_read_at_once(background):
    def served(**hooks):
        agent = Hoarder()
        schedule = {"total_steps": 48, "num_envs": 2, "collect_steps": 6, "batch_size": 6, "background": background}
        data = RLDataModule(partial(Counting, 4), RolloutBuffer(), GAE(0.5, 0.5), eval_episodes=1, **schedule)
        fit(agent, data, callbacks=[LambdaCallback(**hooks)])
        assert len(agent.batches) == 8
        return [vars(batch) for batch in agent.batches]

    at_once = served(on_train_batch_start=lambda trainer, agent, batch, number: batch.next_obs)
    torch.testing.assert_close(served(), at_once, rtol=0, atol=0)


class Curious(returns.Transform):
    def __call__(self, values, steps, critic):
        return values + steps.next_obs[..., 0, 0] / 2**20


@pytest.mark.parametrize(
    "estimator",
    [
        NStep(2, 0.5),
        NStep(2, 0.5, one_step=True),
        MonteCarlo(0.5, [returns.Baseline()]),
        GAE(0.5, 0.5, [Curious("reward")]),
    ],
)
def test_any_estimator_gives_what_it_gives_for_whole_steps(estimator):
    buffer = World(RolloutBuffer(seed=0), 3, 0).run(9).buffer
    buffer.sample(27, estimator, Critic())
    torch.testing.assert_close(buffer.targets, estimator(buffer.steps, Critic()), rtol=0, atol=0)


@pytest.mark.parametrize("storage", ["ram", "device"])
def test_ppo_reads_each_observation_once_a_pass_and_once_for_its_value(storage):
    buffer = RolloutBuffer(storage=storage)
    schedule = {"total_steps": 96, "num_envs": 4, "collect_steps": 8, "batch_size": 16, "passes": 2}
    data = RLDataModule(lambda: Hover(4, max_steps=99), buffer, GAE(0.9, 0.9), eval_episodes=1, **schedule)
    kind = HostStore if storage == "ram" else DeviceStore
    with mock.patch.object(kind, "gather", autospec=True, side_effect=kind.gather) as gather:
        fit(PPO(data.observation_space, data.action_space, hidden=[8]), data)
    assert buffer.store.index.keep == 8
    rows = sum(len(call.kwargs.get("obs_at", ())) for call in gather.call_args_list)
    assert 3 * 96 < rows <= 3 * 96 + 3 * 4  # And the successors of each round's last steps.


def test_the_round_after_a_cut_starts_an_episode_though_the_observation_is_the_same():
    buffer = RolloutBuffer()
    for _ in range(2):
        buffer.end_round()
        buffer.cut()
        buffer.add([[0.0]], [0], [1.0], [[0.0]], [False], [False])
        buffer.sample(1, MonteCarlo(0.5))
        assert buffer.steps.first.all() and len(buffer) == 1


@pytest.mark.parametrize("storage", [*STORAGES, {"storage": "memmap", "directory": "steps"}], ids=str)
@pytest.mark.parametrize("steps", [3, 12])
def test_a_checkpoint_has_no_array_for_each_environment(storage, steps):
    buffer = World(NStepBuffer(500, seed=0, **storage), 100, 0, ragged=True).run(steps).buffer
    state = buffer.state_dict()
    assert sum(isinstance(leaf, torch.Tensor) for leaf in nest.leaves(state)) < 20
    loaded = NStepBuffer(500)
    loaded.load_state_dict(state)
    torch.testing.assert_close(*(vars(each.sample(900, NStep(3, 0.5)).to("cpu")) for each in (loaded, buffer)))
