"""`compress=True` serves what an uncompressed buffer does."""

import copy
import itertools
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from commands import TINY, Command, train, train_on_two_ranks
from reference import COMPRESSED, World, feed, in_another_process
from resuming import assert_same_bits, saving_at
from toys import fit

from rl_data import Draw, NStep, NStepBuffer, Prioritized, RLDataModule, SequenceBuffer, nest
from rl_data.agents import DQN
from rl_data.settings import RunError, SettingError
from rl_data.storage import room, store
from rl_data.storage.ops import host
from rl_data.storage.payload import compressed

places = pytest.mark.parametrize("place", COMPRESSED, ids=lambda place: place["storage"])


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(compressed, "SMALLEST_SEGMENT", 500)


def assert_same(first, second):
    first, second = (dict(nest.named_leaves(each)) for each in (first, second))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def saved_bytes(buffer):
    return sum(leaf.nbytes for leaf in nest.leaves(buffer.state_dict()) if isinstance(leaf, torch.Tensor))


@pytest.mark.slow
@places
@pytest.mark.parametrize("game", ["Pong", "Breakout"])
def test_atari_frames_come_back_exactly_from_few_bytes(game, place):
    gym.register_envs(pytest.importorskip("ale_py"))
    envs = gym.make_vec(f"ALE/{game}-v5", 1, autoreset_mode="SameStep")
    envs.action_space.seed(0)
    buffer = NStepBuffer(800, replace=False, frame_stack=4, **place)
    seen = []
    obs, _ = envs.reset(seed=0)
    for _ in range(800):
        action = envs.action_space.sample()
        later, reward, terminated, truncated, info = envs.step(action)
        next_obs = info["final_obs"] if terminated[0] else later
        buffer.add(obs, action, reward, next_obs, terminated, truncated)
        seen.append(np.concatenate([obs, next_obs]))
        obs = later
    batch = buffer.sample(800, NStep(1, 0.99))
    assert np.array_equal(torch.stack([batch.obs, batch.next_obs], 1), np.array(seen)[batch.index])
    assert saved_bytes(buffer) / 800 < 450


@places
@pytest.mark.parametrize("frames", [1, 3])
def test_every_kind_of_draw_equals_the_uncompressed_one(place, frames, small_segments):
    draws = [
        Draw(20, NStep(3, 0.9)),
        Draw(20),
        Draw(6, NStep(2, 0.9), length=5),
        Draw(6, length=5, cross_episodes=True, last_obs=True, repeat=2),
    ]
    buffers = [NStepBuffer(60, Prioritized(), frame_stack=frames, seed=0, **options) for options in ({}, place)]
    worlds = [World(buffer, 3, 0, frames=frames, ragged=True) for buffer in buffers]
    for buffer in buffers:
        buffer.set_draws({str(number): draw for number, draw in enumerate(draws)})
    for _ in range(6):
        for draw in draws:
            assert_same(*(world.run(8).buffer.draw(draw) for world in worlds))
    assert_same(*(list(buffer.episodes()) for buffer in buffers))


@places
def test_demonstrations_dicts_written_extras_and_wider_dtypes(place):
    rng = np.random.default_rng(0)
    seen = {"pixels": rng.integers(256, size=(12, 9, 9), dtype=np.uint8), "joints": rng.random((12, 3))}
    never = np.zeros(5, bool)
    shown = {"actions": np.arange(5), "rewards": np.ones(5), "terminations": never, "truncations": never}
    batches = []
    for buffer in NStepBuffer(20, seed=0), NStepBuffer(20, seed=0, **place):
        buffer.add_demonstrations([shown | {"observations": nest.apply(lambda leaf: leaf[:6], seen)}], share=0.5)
        for t in range(6, 11):
            obs, next_obs = ({key: leaf[at : at + 1] for key, leaf in seen.items()} for at in (t, t + 1))
            buffer.add(obs, [t], [t], next_obs, [False], [False], note=[0.5 if t == 9 else t])
        buffer.write(torch.tensor([1]), {"note": [-7.0]})
        batches.append(buffer.sample(100, NStep(2, 0.5)))
    assert_same(*batches)
    assert {-7, 0.5} <= set(batches[1].extras["note"].tolist())


@places
@pytest.mark.parametrize("rarity", [1, 40])
def test_overwritten_frames_give_their_room_back(place, rarity, small_segments):
    """Noise does not compress. A lane that seldom steps would keep every segment alive with one frame."""
    buffer = NStepBuffer(100, replace=False, **place)
    film = np.random.default_rng(0).integers(256, size=(2001, 2, 100), dtype=np.uint8)
    counts = np.zeros(2, int)
    for t in range(2000):
        targets = np.array([0, 1 if t % rarity == 0 else -1])
        buffer.add_to(targets, film[counts, [0, 1]], counts, [0, 0], film[counts + 1, [0, 1]], [0, 0], [0, 0], {})
        counts = counts + (targets >= 0)
    batch = buffer.sample(100, NStep(1, 1))
    assert np.array_equal(batch.next_obs, film[batch.action + 1, batch.index % 2])
    assert saved_bytes(buffer) < 3 * 100 * 100 + 100 * 60


def test_a_capacity_too_large_for_raw_frames_fits_until_memory_runs_out(monkeypatch, small_segments):
    monkeypatch.setattr(room, "free_memory", lambda device=None: 10**6)
    film = np.random.default_rng(0).integers(256, size=(5, 1, 5000), dtype=np.uint8)

    def add(buffer, t):
        buffer.add(film[t], [t], [0], film[t + 1], [False], [False])

    with pytest.raises(SettingError, match="capacity=1,000 needs"):
        add(NStepBuffer(1000), 0)
    buffer = NStepBuffer(1000, compress=True)
    for t in range(3):
        add(buffer, t)
    monkeypatch.setattr(room, "free_memory", lambda device=None: 100)
    with pytest.raises(SettingError, match="compressed buffer's next part"):
        add(buffer, 3)
    assert np.array_equal(next(buffer.episodes())["observations"], film[:4, 0])


def test_a_disk_needs_room_for_the_next_segment_and_no_more(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=2 * compressed.SMALLEST_SEGMENT))
    assert len(feed(NStepBuffer(8, storage="memmap", compress=True), [1, 2])) == 2
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=compressed.SMALLEST_SEGMENT // 2))
    with pytest.raises(SettingError, match=r"next part .* needs 1\.0 MB of disk"):
        feed(NStepBuffer(8, storage="memmap", compress=True), [1, 2])


def test_long_demonstrations_take_less_disk_than_their_raw_frames(small_segments):
    film = np.zeros((20, 101, 2000), np.uint8)
    film[..., :20] = np.random.default_rng(0).integers(256, size=(20, 101, 20))
    rest = dict.fromkeys(["actions", "rewards", "terminations", "truncations"], np.zeros(100, int))
    buffer = NStepBuffer(2000, storage="memmap", compress=True)
    buffer.add_demonstrations([{"observations": frames, **rest} for frames in film])
    assert np.array_equal([episode["observations"] for episode in buffer.episodes()], film)
    assert sum(segment.memory.nbytes for segment in buffer.demos.store.payload.segments.values()) < film.nbytes / 8


def interrupted(call, lines):
    """Whether `call` got so many lines into the store and its payload, where it then met a Ctrl-C."""
    countdown = itertools.count(lines, -1)

    def trace(frame, event, _):
        if event == "line" and not next(countdown):
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename in (store.__file__, host.__file__, compressed.__file__) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.slow
@pytest.mark.parametrize("steps", [2, 9], ids=["filling", "full"])
def test_an_add_that_is_interrupted_at_any_line_is_made_wholly_or_not_at_all(steps, monkeypatch):
    monkeypatch.setattr(compressed, "SMALLEST_SEGMENT", 1)
    film = np.random.default_rng(0).integers(256, size=(30, 2, 300), dtype=np.uint8)

    def add(buffer, t):
        buffer.add(film[t], [t, t], [t, t], film[t + 1], [False, False], [False, False])

    for lines in itertools.count():
        buffer = NStepBuffer(8, replace=False, compress=True)
        for t in range(steps):
            add(buffer, t)
        if not interrupted(partial(add, buffer, steps), lines):
            break
        for t in range(steps + 1, steps + 7):
            loaded = NStepBuffer(8, replace=False)
            loaded.load_state_dict(buffer.state_dict())
            batch = loaded.sample(len(buffer), NStep(1, 1))
            assert batch.action.tolist() == batch.returns.tolist()
            assert np.array_equal(batch.next_obs, film[batch.action + 1, batch.index % 2])
            add(buffer, t)
    assert lines > 50


def flip(array):
    array[len(array) // 2] ^= 1


DAMAGE = {
    "frame": lambda saved: flip(saved["segments"][1]["__array__"]),
    "reference": lambda saved: flip(saved["reference"]["__array__"]),
    "address": lambda saved: saved["addresses"][0]["__array__"][:, 1].add_(3),
    "segment": lambda saved: saved["segments"].clear(),
    "columns": lambda saved: saved["columns"].pop(),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_is_refused_and_changes_nothing(damage):
    buffer = NStepBuffer(8, compress=True)
    film = np.random.default_rng(0).integers(256, size=(2, 1, 64), dtype=np.uint8)
    for t in range(4):
        buffer.add(film[t % 2], [t], [0], film[1 - t % 2], [False], [False])
    state = copy.deepcopy(buffer.state_dict())
    damage(state["live"]["store"]["compressed"])
    with pytest.raises(SettingError, match="damaged"):
        buffer.load_state_dict(state)
    assert np.array_equal(next(buffer.episodes())["observations"], film[[0, 1, 0, 1, 0], 0])


def test_bad_settings_are_named(monkeypatch):
    with pytest.raises(SettingError, match="needs storage=ram or memmap"):
        SequenceBuffer(storage="device", compress=True)
    with pytest.raises(SettingError, match="compress must be one of True, False; got 'zstd'"):
        NStepBuffer(compress="zstd")
    monkeypatch.setitem(sys.modules, "zstandard", None)
    with pytest.raises(SettingError, match="Install the compress extra"):
        NStepBuffer(compress=True)


def test_on_disk_it_leaves_no_file_and_a_fork_cannot_add():
    buffer = feed(NStepBuffer(8, storage="memmap", directory="steps", compress=True), [1, 2])
    buffer.state_dict()
    assert not list(Path("steps").iterdir())

    def add():
        with pytest.raises(RunError, match="forked process"):
            feed(buffer, [3], start=2)

    assert in_another_process(add) == 0
    assert next(feed(buffer, [4], start=2).episodes())["observations"].ravel().tolist() == [0, 1, 2, 3]


@places
def test_a_run_and_its_resume_end_with_the_bits_of_an_uncompressed_run(place):
    def run(*checkpoint, callbacks=(), **options):
        schedule = {"total_steps": 160, "num_envs": 2, "collect_steps": 8, "updates": 3, "eval_episodes": 1}
        data = RLDataModule("CartPole-v1", NStepBuffer(60, Prioritized(), **options), NStep(3, 0.9), **schedule)
        L.seed_everything(0, verbose=False)
        agent = DQN(data.observation_space, data.action_space, hidden=[8])
        fit(agent, data, *checkpoint, callbacks=list(callbacks))
        return agent

    plain = run()
    assert_same_bits(plain, run(callbacks=[saving_at(13)], **place))
    assert_same_bits(plain, run("13.ckpt", **place))
    assert_same_bits(plain, run("13.ckpt"))


@pytest.mark.slow
def test_the_command_line_turns_it_on_at_a_resume_on_two_ranks():
    for arguments in TINY, ["resume=run", "total_steps=128", "buffer.compress=true"], ["resume=run", "total_steps=192"]:
        train_on_two_ranks("run", *arguments)
    for saved in torch.load("run/checkpoints/last.ckpt")["RLDataModule"]["ranks"]:
        assert "compressed" in saved["buffer"]["live"]["store"]
    assert "Live steps of rank 1: 96, compressed" in Command("inspect", "run").wait()
    assert "needs storage=ram" in train("bad", "buffer.compress=true", "buffer.storage=device", code=None)
