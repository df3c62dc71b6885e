"""Each argument of a buffer, a draw, a sampler or `Hindsight` has its effect, or is refused."""

import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from reference import STORAGES, feed
from toys import Probe, fit

from rl_data import (
    GAE,
    Draw,
    EpisodeBuffer,
    Hindsight,
    NStep,
    NStepBuffer,
    Prioritized,
    Recent,
    Retrace,
    ReturnToGo,
    RLDataModule,
    RolloutBuffer,
    SequenceBuffer,
    SettingError,
    TDLambda,
    VTrace,
)
from rl_data.agents import PPO
from rl_data.attributes import argument_defaults
from rl_data.collect.tasks import BitFlip
from rl_data.storage.ops.host import HostStore

every_storage = pytest.mark.parametrize("storage", STORAGES, ids=str)


def with_demos(buffer, steps=40, actions=None, **options):
    """Demonstration step i pays 1 and shows -1 - i."""
    flags = dict.fromkeys(["terminations", "truncations"], [False] * steps)
    observations = -1 - np.arange(steps + 1, dtype=np.float32)[:, None]
    episode = {"observations": observations, "actions": actions or [0] * steps, "rewards": [1] * steps, **flags}
    buffer.add_demonstrations([episode], **options)
    return buffer


@every_storage
@pytest.mark.parametrize(
    "options",
    [{}, {"sampler": Prioritized()}, {"replace": False}],
    ids=["uniform", "prioritized", "without replacement"],
)
def test_a_share_of_less_than_a_row_is_served_on_average(storage, options):
    buffer = feed(with_demos(NStepBuffer(99, seed=0, **options, **storage), share=1 / 256), [0] * 40)
    counts = [int(buffer.sample(32, NStep(1, 0.5)).extras["demo"].sum()) for _ in range(400)]
    assert set(counts) == {0, 1} and 30 <= sum(counts) <= 70  # 50 are expected, with a deviation of 6.6.


@pytest.mark.parametrize("estimator", [NStep(2, 0.5), ReturnToGo()])
@pytest.mark.parametrize("length", [None, 2])
def test_each_batch_with_a_fractional_share_has_the_right_rows_and_weights(estimator, length):
    buffer = feed(with_demos(NStepBuffer(99, Prioritized(), seed=0), steps=9), [2] * 9)
    buffer.update_priorities(torch.arange(-9, 9), torch.arange(1.0, 19))
    batch = buffer.draw(Draw(4, estimator, share=0.3, repeat=200, length=length))
    counts = (batch.index < 0).sum(1)
    assert set(counts.tolist()) == {1, 2} and counts.float().mean() == pytest.approx(1.2, abs=0.1)
    assert batch.weight.amax(1).tolist() == [1] * 200
    for number in range(10):
        expected = buffer.read(batch.index[number], estimator, length)
        for field in ("obs", "returns", "discount"):
            assert torch.equal(getattr(batch, field)[number], getattr(expected, field))


def test_return_to_go_gathers_only_the_observations_that_it_serves(monkeypatch):
    buffer = feed(with_demos(NStepBuffer(99, seed=0), share=0.5), [2] * 40)
    gathered = []
    gather = HostStore.gather

    def counting(store, slots=None, obs_at=None, next_obs_at=None):
        gathered.extend(at.numel() for at in (obs_at, next_obs_at) if at is not None)
        return gather(store, slots, obs_at, next_obs_at)

    monkeypatch.setattr(HostStore, "gather", counting)
    batch = buffer.sample(32, ReturnToGo())
    assert sum(gathered) == 2 * 32
    is_demo, shown = batch.extras["demo"], batch.obs[:, 0]
    assert torch.equal(batch.returns, torch.where(is_demo, 41 + shown, 2 * (40 - shown)))
    assert torch.equal(batch.next_obs[:, 0], torch.where(is_demo, -41.0, 40.0))


@pytest.mark.parametrize("estimator, actions", [(VTrace(0.5, 0.5), [0] * 4), (Retrace(0.5, 0.5), [0.5] * 4)])
def test_importance_ratios_are_not_made_up_for_demonstrations(estimator, actions):
    buffer = with_demos(SequenceBuffer(99, 2), 4, actions)
    with pytest.raises(SettingError, match="log_prob of each action, which the demonstrations do not hold"):
        feed(buffer, [0] * 4, action=actions, log_prob=[-1.0] * 4).sample(4, estimator, object())


class Recording(PPO):
    def on_train_start(self):
        self.sequences = {}

    def on_train_batch_start(self, batch, batch_idx):
        self.sequences.setdefault(self.trainer.datamodule.env_steps, []).append(batch.mask.sum(0).tolist())


@pytest.mark.parametrize("kind", [RolloutBuffer, EpisodeBuffer])
def test_batch_size_limits_the_sequences_of_an_on_policy_batch(kind):
    sizes = {"total_steps": 2048, "num_envs": 8, "collect_steps": 128, "batch_size": 4}
    data = RLDataModule("CartPole-v1", kind(128), GAE(0.9, 0.9), **sizes)
    agent = Recording(data.observation_space, data.action_space, hidden=[4], memory=2)
    fit(agent, data)
    assert len(agent.sequences) == 2 and data.updates_done <= data.rounds.schedule.total_updates
    for batches in agent.sequences.values():
        lengths = [length for batch in batches for length in batch]
        assert max(map(len, batches)) == 4 and len(batches) == -(-len(lengths) // 4)
        assert sum(lengths) == 1024 or (kind is EpisodeBuffer and sum(lengths) > 1024)


def test_a_rank_with_fewer_sequences_than_batches_repeats_some():
    buffer = feed(RolloutBuffer(2), [1] * 4)
    buffer.start_round(estimator := ReturnToGo(), None)
    served = [buffer.next_batch(3, estimator, None).index.tolist() for _ in range(3)]
    assert set(map(len, served)) == {1} and {index for [index] in served} == {0, 1} and buffer.passes == 1


class Remembers(Probe):
    """Its state is one step of 1/8 for each step of the episode: along the imaginary axis, if it has one."""

    def __init__(self, dtype):
        super().__init__()
        self.step = torch.tensor(0.125j if dtype.is_complex else 0.125, dtype=dtype)

    def initial_state(self, num_envs):
        return {"odd": self.step.new_zeros(num_envs, 2), "plain": torch.zeros(num_envs)}

    def act(self, obs, state, explore):
        assert state["odd"].dtype == self.step.dtype
        later = {"odd": state["odd"] + self.step, "plain": state["plain"] + 1}
        return {"action": torch.zeros(len(obs), dtype=torch.long), "state": later}

    def value(self, obs, state):
        assert state["odd"].dtype == self.step.dtype
        return state["plain"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex64], ids=str)
@pytest.mark.parametrize("storage", ["ram", "device"])
@pytest.mark.parametrize("on_policy", [False, True])
def test_a_recurrent_state_keeps_its_dtype(dtype, storage, on_policy):
    parts = (RolloutBuffer, GAE(0.9, 0.9)) if on_policy else (partial(SequenceBuffer, 99), NStep(2, 0.9))
    data = RLDataModule("CartPole-v1", parts[0](2, storage=storage), parts[1], total_steps=16, collect_steps=8)
    fit(agent := Remembers(dtype), data)
    for state in (batch.state for batch in agent.batches):
        assert (state["odd"].dtype, state["plain"].dtype) == (dtype, torch.float32) and state["plain"].any()
        assert torch.equal(state["odd"], state["plain"][:, None].expand(-1, 2).to(dtype) * agent.step)


@every_storage
@pytest.mark.parametrize("value", [torch.tensor([1.5], dtype=torch.bfloat16), torch.tensor([1 + 2j])], ids=str)
def test_it_also_does_so_in_your_own_loop_after_a_write_and_a_load(storage, value):
    buffer = with_demos(SequenceBuffer(20, 1, **storage), 2)
    for t in range(3):
        buffer.add(np.float32([[t]]), [0], [0], np.float32([[t + 1]]), [False], [False], state=value * t)
    buffer.write([1], {"state": value * 4})
    state = pickle.loads(pickle.dumps(buffer)).read([1, 2, -1]).state
    assert state.dtype == value.dtype and torch.equal(state, torch.cat([value * 4, value * 2, value * 0]))


class TwoValues:
    def value(self, obs, state):
        return {"cost": -obs[:, 0], "reward": 10 * obs[:, 0]}


def test_a_plain_estimator_takes_the_value_of_the_stream_reward():
    batch = feed(NStepBuffer(), [1, 1]).read([0, 1], TDLambda(0.5, 0.0), agent=TwoValues())
    assert batch.returns.tolist() == [1 + 0.5 * 10, 1 + 0.5 * 20]


def relabelled(env, hindsight):
    """The set of (whether the goal is reached, reward) that a run serves."""

    class Flipping(Probe):
        def act(self, obs, state, explore):
            return torch.randint(3, (len(obs["achieved_goal"]),))

    torch.manual_seed(0)
    buffer = NStepBuffer(hindsight=hindsight)
    fit(agent := Flipping(), RLDataModule(env, buffer, NStep(1, 0.5), total_steps=30, collect_steps=30, batch_size=200))
    [batch] = agent.batches
    reached = (batch.next_obs["achieved_goal"] == batch.next_obs["desired_goal"]).all(-1)
    return set(zip(reached.tolist(), batch.returns.tolist(), strict=True))


def wrapped(change):
    return lambda: gym.wrappers.TransformReward(BitFlip(3), change)


@pytest.mark.parametrize("change", [lambda reward: reward + 1, lambda reward: reward / 10])
def test_hindsight_refuses_a_reward_that_compute_reward_does_not_explain(change):
    with pytest.raises(SettingError, match=r"compute_reward gives -1 .* buffer\.hindsight\.additive=true"):
        relabelled(wrapped(change), Hindsight())


def test_additive_hindsight_keeps_what_a_wrapper_adds():
    assert relabelled(wrapped(lambda reward: reward + 1), Hindsight(additive=True)) == {(False, 0), (True, 1)}


def test_a_run_keeps_the_compute_terminated_that_it_was_given():
    never = Hindsight(compute_terminated=lambda achieved, goal, info: np.zeros(len(goal)))
    given = never.compute_terminated
    assert relabelled(partial(BitFlip, 3), never) == {(False, -1), (True, 0)}
    assert never.compute_terminated is given


def goal_buffer(compute_reward, steps, **options):
    """A step is its reward, the place that it reaches, and the goals before and after it."""
    buffer = NStepBuffer(hindsight=Hindsight("final", 1, compute_reward, **options), seed=0)
    place = 0.0
    for reward, reached, *goals in steps:
        obs, next_obs = (
            {"achieved_goal": np.float32([[at]]), "desired_goal": np.float32([[goal]])}
            for at, goal in zip((place, reached), goals, strict=True)
        )
        buffer.add(obs, [0], [reward], next_obs, [False], [False])
        place = reached
    return buffer


def test_a_crash_is_never_free():
    def parking(achieved, goal, info):
        return -np.abs(achieved - goal)[:, 0]

    steps = [(-1.0, 0.5, 1.5, 1.5), (-5.4, 1.1, 1.5, 1.5)]
    with pytest.raises(SettingError, match=r"paid -5\.4, where compute_reward gives -0\.4"):
        goal_buffer(parking, steps).sample(50, NStep(1, 0.5))
    returns = goal_buffer(parking, steps, additive=True).sample(50, NStep(1, 0.5)).returns
    assert returns.unique().tolist() == pytest.approx([-5, -0.6])


def test_rounding_at_the_threshold_or_a_new_goal_on_success_is_no_reason_to_refuse():
    def sparse(achieved, goal, info):
        return -1.0 * (np.abs(achieved.astype(float) - goal)[:, 0] > 0.05)

    assert sparse(np.float32([[0.05]]), np.zeros((1, 1)), {}) == -1  # The environment computed 0, in float64.
    steps = [(0.0, 0.05, 0.0, 0.0), (0.0, 0.0, 0.0, 9.0), (-1.0, 3.0, 9.0, 9.0)]
    assert goal_buffer(sparse, steps).sample(50, NStep(1, 0.5)).returns.unique().tolist() == [-1, 0]


def test_a_device_is_followed_or_refused():
    assert not feed(NStepBuffer(device="cpu"), [1]).store.on_host
    for options in ({"storage": "ram"}, {"storage": "memmap"}, {"compress": True}):
        with pytest.raises(SettingError, match="storage="):
            NStepBuffer(device="cpu", **options)


MAKERS = NStepBuffer, SequenceBuffer, RolloutBuffer, EpisodeBuffer, Hindsight, Prioritized, partial(Recent, 5)
ARGUMENTS = [(make, name) for make in MAKERS for name in argument_defaults(type(make()))]


@pytest.mark.parametrize("make, name", [each for each in ARGUMENTS if not each[1].startswith("compute_")])
def test_no_attribute_takes_nonsense(make, name):
    with pytest.raises((SettingError, AttributeError)):
        setattr(make(), name, "nonsense")


@pytest.mark.parametrize("make", [*MAKERS[:5], partial(Draw, 4, length=2)])
def test_no_switch_takes_text(make):
    switches = [name for name, default in argument_defaults(type(make())).items() if isinstance(default, bool)]
    assert switches
    for name in switches:
        with pytest.raises(SettingError, match=name):
            make(**{name: "no"})


def test_an_assignment_that_a_filled_buffer_cannot_follow_is_refused():
    buffer = feed(SequenceBuffer(20, 2, sampler=Prioritized()), [1] * 6)
    for name, value in {"capacity": 40, "length": 3, "sampler": None, "storage": "memmap"}.items():
        with pytest.raises(SettingError, match=f"{name} cannot change"):
            setattr(buffer, name, value)


def test_a_new_sampler_is_told_of_the_steps_that_are_held():
    class Listening(Recent):
        heard = ()

        def added(self, index):
            self.heard += tuple(index)

    buffer = feed(NStepBuffer(), [1] * 2)
    buffer.sampler = Listening(1)
    assert feed(buffer, [1], start=2).sampler.heard == (0, 1, 2)
    assert buffer.sample(9, NStep(1, 0.5)).index.unique().tolist() == [2]
