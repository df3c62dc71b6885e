"""No value is narrowed, no field is replaced, batches keep one layout, and sizes have limits."""

import sys

import numpy as np
import pytest
import torch
from numba.core.dispatcher import Dispatcher
from reference import STORAGES, feed
from torch.overrides import TorchFunctionMode

from rl_data import (
    EpisodeBuffer,
    Hindsight,
    MonteCarlo,
    NStep,
    NStepBuffer,
    Prioritized,
    RolloutBuffer,
    SequenceBuffer,
    TDLambda,
    nest,
    returns,
)

ONE_STEP = NStep(1, 0.5)
FILES = {"storage": "memmap", "directory": "steps"}


def add(buffer, obs, action=0, **extras):
    buffer.add(np.array([[obs]]), np.array([action]), [0], np.array([[obs]]), [False], [False], **extras)
    return buffer


def demonstration(steps=3, actions=0, reward=1):
    return {
        "observations": np.linspace(-9, -1, steps + 1)[:, None],
        "actions": np.full(steps, actions),
        "rewards": [reward] * steps,
        "terminations": [False] * steps,
        "truncations": [False] * steps,
    }


def with_demos(buffer, episode=None, **options):
    buffer.add_demonstrations([episode or demonstration()], **options)
    return buffer


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize(
    "first, later",
    [(np.float32(1), 1e39), (np.float16(1), np.float32(7e4)), (np.float32(1), 2**24 + 1), (1.0, 2**53 + 1)],
)
def test_an_observation_or_action_is_never_narrowed(storage, first, later):
    buffer = add(NStepBuffer(4, **storage), first, first)
    with pytest.raises(ValueError, match=r"obs of environment 0 .* does not fit"):
        add(buffer, later, first)
    with pytest.raises(ValueError, match=r"action of environment 0 .* does not fit"):
        add(buffer, first, later)
    assert len(add(buffer, 0.1, 2)) == 2


def test_a_value_beyond_float32_is_refused():
    with pytest.raises(ValueError, match="value of environment 0"):
        add(NStepBuffer(4), 0.0, value=[1e39])


def test_demonstrations_are_never_narrowed():
    buffer = with_demos(NStepBuffer(8), demonstration(actions=300))
    with pytest.raises(ValueError, match=r"demonstrations .* action .* does not fit int8"):
        add(buffer, 0.0, np.int8(1))
    assert len(add(buffer, 0.0, np.int16(1))) == 4


def test_a_relabelled_goal_is_never_narrowed():
    buffer = NStepBuffer(4, hindsight=Hindsight("final", 1, lambda achieved, goal, info: achieved[:, 0]))
    obs = {"achieved_goal": [[0.5]], "desired_goal": [[1]]}
    buffer.add(obs, [0], [0], obs, [False], [False])
    with pytest.raises(ValueError, match="desired_goal"):
        buffer.sample(1, ONE_STEP)


@pytest.mark.parametrize("storage", [*STORAGES, FILES], ids=str)
@pytest.mark.parametrize("values", [(0, 3, 0.5), (False, True, 2, 0.25), (np.float32(1.5), 1e39), (np.int8(1), 300)])
def test_an_extra_widens(storage, values):
    def make():
        return NStepBuffer(8, Prioritized(), frame_stack=1, seed=0, **storage)

    buffer = feed(make(), range(len(values)), cost=values, other=[np.uint8(7)] * 4)
    loaded = make()
    loaded.load_state_dict(buffer.state_dict())
    batch = loaded.sample(100, ONE_STEP).to("cpu")
    assert dict(zip(batch.action.tolist(), batch.extras["cost"].tolist(), strict=True)) == dict(enumerate(values))
    assert torch.equal(batch.obs[:, 0], batch.returns) and batch.extras["other"].dtype == torch.uint8
    assert (batch.extras["other"] == 7).all()


@pytest.mark.parametrize("storage", [STORAGES[0], STORAGES[2]], ids=str)
def test_extras_of_a_round_and_states_widen(storage):
    batch = feed(RolloutBuffer(**storage), [0] * 20, cost=[0] * 19 + [0.5]).sample(20, MonteCarlo(1))
    assert batch.extras["cost"][batch.action.argsort()].tolist() == [0] * 19 + [0.5]
    batch = feed(SequenceBuffer(8, 1, seed=0, **storage), [0, 0], state=[3, 0.5]).sample(20, ONE_STEP)
    assert set(zip(batch.action[0].tolist(), batch.state.tolist(), strict=True)) == {(0, 3), (1, 0.5)}


def test_widening_loses_nothing_and_a_bad_step_widens_nothing():
    buffer = add(NStepBuffer(4), 0.0, big=[2**53 + 1], small=[0])
    with pytest.raises(ValueError, match=r"big of stored row 0 .* does not fit float64"):
        add(buffer, 0.0, big=[0.5], small=[0])
    with pytest.raises(ValueError, match="action of environment 0"):
        add(buffer, 0.0, 0.5, big=[0], small=[0.5])
    extras = buffer.sample(1, ONE_STEP).extras
    assert (len(buffer), extras["big"].item(), extras["small"].dtype) == (1, 2**53 + 1, torch.int64)


class Zero:
    def value(self, obs, state):
        return torch.zeros(len(obs))


WAYS = {
    "fused": (lambda: NStepBuffer(4), ONE_STEP),
    "transformed": (lambda: NStepBuffer(4), NStep(1, 0.5, [returns.Clip()])),
    "whole_target": (lambda: NStepBuffer(4), TDLambda(0.5, 1)),
    "sequence": (lambda: SequenceBuffer(4, 1), ONE_STEP),
    "rollout": (RolloutBuffer, MonteCarlo(0.5)),
}


@pytest.mark.parametrize("make, estimator", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("name", ["discount", "returns", "advantage", "span", "demo", "index", "mask"])
def test_an_extra_replaces_no_field(make, estimator, name):
    plain, batch = (feed(make(), [1], **extras).sample(1, estimator, Zero()) for extras in ({}, {name: [7.0]}))
    assert batch.extras.pop(name).flatten()[0] == 7
    torch.testing.assert_close(vars(batch), vars(plain))


def test_an_extra_with_a_taken_name_is_refused():
    with pytest.raises(ValueError, match="extra cannot be named 'demo'"):
        feed(with_demos(NStepBuffer(8)), [0], demo=[1])
    with pytest.raises(ValueError, match="extra cannot be named 'action'"):
        NStepBuffer(8).add_to(None, [[0.0]], [0], [0], [[1.0]], [False], [False], {"action": [5]})
    for buffer in NStepBuffer(4), SequenceBuffer(4, 1), RolloutBuffer():
        with pytest.raises(ValueError, match="extra named 'one_step_returns'"):
            feed(buffer, [1], one_step_returns=[7]).sample(1, NStep(1, 1, one_step=True), Zero())


def layout(batch):
    return tuple((name, leaf.dtype) for name, leaf in sorted(nest.named_leaves(batch)) if torch.is_tensor(leaf))


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize("kind", [NStepBuffer, lambda capacity, **options: SequenceBuffer(capacity, 1, **options)])
def test_one_layout_whichever_rows_were_drawn(storage, kind):
    buffer = with_demos(kind(300, seed=0, **storage), demonstration(200, np.int32(1)))
    feed(buffer, [0] * 5, cost=[0.5] * 5, log_prob=[-1] * 5, state=[2.0] * 5)
    batches = [buffer.sample(32, ONE_STEP) for _ in range(100)]
    assert {bool((batch.index < 0).all()) for batch in batches} == {True, False}
    [only] = set(map(layout, batches))
    assert {("obs", torch.float32), ("action", torch.int64), ("extras.cost", torch.float64)} <= set(only)


def test_offline_batches_have_the_environments_dtypes():
    buffer = with_demos(NStepBuffer(8, seed=0), demonstration(actions=np.int8(1)))
    buffer.check_demonstrations(np.empty((0, 1), np.float32), np.empty(0, np.int64))
    offline = buffer.sample(4, ONE_STEP)
    assert (offline.obs.dtype, offline.action.dtype) == (torch.float32, torch.int64)
    assert layout(add(buffer, 0.5, np.int32(0)).sample(40, ONE_STEP)) == layout(offline)


def test_a_load_keeps_the_share_and_bonus_that_were_given():
    def make(**options):
        return with_demos(NStepBuffer(6, Prioritized(1, 0), seed=0), **options)

    def share(buffer):
        return buffer.sample(4000, ONE_STEP).extras["demo"].float().mean()

    state = feed(make(share=0.5), [0] * 3).state_dict()
    typed, bonus, untyped = make(share=0.1), make(bonus=2), NStepBuffer(6, Prioritized(1, 0))
    for buffer in typed, bonus, untyped:
        buffer.load_state_dict(state)
    bonus.update_priorities(range(-3, 3), [1] * 6)
    assert [share(typed), share(bonus), share(untyped)] == pytest.approx([0.1, 0.75, 0.5], abs=0.03)


@pytest.mark.parametrize("saved, message", [(demonstration(reward=2), "other"), (None, "no")])
def test_a_load_does_not_swap_the_demonstrations(saved, message):
    source, buffer = with_demos(NStepBuffer(6), saved) if saved else NStepBuffer(6), with_demos(NStepBuffer(6))
    with pytest.raises(ValueError, match=f"the checkpoint has {message} demonstrations"):
        buffer.load_state_dict(feed(source, [0]).state_dict())
    assert buffer.sample(9, ONE_STEP).returns.tolist() == [1] * 9


@pytest.mark.parametrize("share", [None, 0, 0.25, 0.9, 1])
@pytest.mark.parametrize("live", [0, 2, 9])
def test_can_serve_tells_the_truth_without_replacement(share, live):
    buffer = feed(with_demos(NStepBuffer(20, replace=False), share=share), [0] * live)
    for size in range(1, 14):
        if buffer.can_serve(size):
            assert len(buffer.sample(size, ONE_STEP).index.unique()) == size
        else:
            with pytest.raises(ValueError, match="without replacement"):
                buffer.sample(size, ONE_STEP)
    assert buffer.can_serve(1)


@pytest.mark.parametrize("kind", [RolloutBuffer, EpisodeBuffer])
def test_can_serve_promises_no_empty_batch(kind):
    buffer = feed(kind(), [0, 0], terminated=[1])
    assert [buffer.can_serve(batches, 2) for batches in (1, 2, 3)] == [True, True, False]


def test_an_episode_that_was_cut_is_served_from_its_start():
    buffer = feed(EpisodeBuffer(), [1, 0])
    buffer.cut()
    batch = feed(buffer, [1, 0, 0], terminated=[2], start=10).sample(9, MonteCarlo(1, [returns.EpisodeReturn()]))
    assert batch.returns.tolist() == [1] * 5


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda: NStepBuffer(8, frame_stack=1e12), "frame_stack=.* limit of 10,000"),
        (lambda: SequenceBuffer(8, length=1e12), "length=.* limit"),
        (lambda: SequenceBuffer(8, burn_in=1e12), "burn_in=.* limit"),
        (lambda: RolloutBuffer(length=1e12), "length=.* limit"),
        (lambda: NStep(1e12, 1), "n=.* limit"),
        (lambda: TDLambda(1, 1, horizon=1e12), "horizon=.* limit"),
        (lambda: feed(NStepBuffer(8), [0]).sample(1e12, ONE_STEP), "batch_size=.* limit"),
        (lambda: feed(SequenceBuffer(8, 1), [0]).sample(1e12, ONE_STEP), "batch_size=.* limit"),
        (lambda: add(NStepBuffer(2), np.zeros(10**5)).sample(1e8, ONE_STEP), "batch_size=.* TB of memory"),
        (lambda: feed(NStepBuffer(8, steps=True), [0]).sample(1000, NStep(1e9, 1)), r"\(see n, .* TB of memory"),
        (lambda: feed(SequenceBuffer(1e6, 1e6), [0], [0]).sample(1e6, ONE_STEP), "length.* TB of memory"),
    ],
)
def test_a_size_past_its_limit_is_refused_by_name(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


class Work(TorchFunctionMode):
    """Counts the numbers that torch calls give, and the lines of Python that run."""

    done = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.done += result.numel() if torch.is_tensor(result) else 0
        return result

    def trace(self, frame, event, argument):
        self.done += 1
        return self.trace


def goal_buffer(**options):
    buffer = NStepBuffer(500, hindsight=Hindsight("future", 1, lambda achieved, *_: achieved[:, 0]), **options)
    obs = {"achieved_goal": np.zeros((1, 1)), "desired_goal": np.zeros((1, 1))}
    for _ in range(450):
        buffer.add(obs, [0], [0], obs, [False], [False])
    return buffer


def long(buffer):
    return feed(buffer, [1] * 450)


PATHS = {
    "transform": (lambda: long(NStepBuffer(500)), {"transforms": [returns.Clip()]}),
    "one_step": (lambda: long(NStepBuffer(500)), {"one_step": True}),
    "critic": (lambda: long(NStepBuffer(500)), {"critic": "v"}),
    "hindsight": (goal_buffer, {}),
    "demonstrations": (lambda: long(with_demos(NStepBuffer(500))), {"transforms": [returns.Clip()]}),
    "steps": (lambda: long(NStepBuffer(500, steps=True)), {}),
    "device": (lambda: long(NStepBuffer(500, storage="device", device="cpu")), {}),
    "sequence": (lambda: long(SequenceBuffer(500, 4)), {}),
}


@pytest.mark.parametrize("make, options", PATHS.values(), ids=PATHS)
def test_a_draws_work_is_linear_in_n(monkeypatch, make, options):
    buffer = make()
    for name, value in vars(returns.scan).items():
        if isinstance(value, Dispatcher):  # Uncompiled, its lines can be counted.
            monkeypatch.setattr(returns.scan, name, value.py_func)

    def work(n):
        before = sys.gettrace()
        with Work() as counter:
            sys.settrace(counter.trace)
            try:
                buffer.sample(2, NStep(n, 0.99, **options), Zero())
            finally:
                sys.settrace(before)
        return counter.done

    buffer.sample(2, NStep(1, 0.99, **options), Zero())
    small, medium, large = work(25), work(100), work(400)
    assert 0 < large - medium < 5 * (medium - small)  # 4 if linear, and 16 if quadratic.
