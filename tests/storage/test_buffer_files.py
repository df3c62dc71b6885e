"""Who may write a memmap file, and what a load refuses."""

import copy
import gc
import os
import pickle
import shutil
import signal
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from commands import contents
from lightning.pytorch.callbacks import LambdaCallback
from reference import STORAGES, World, feed, in_another_process

from rl_data import MonteCarlo, NStep, NStepBuffer, Prioritized, RLDataModule, RolloutBuffer, SequenceBuffer
from rl_data.agents import DQN
from rl_data.storage.payload.memmap import STAMP_BYTES

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("error:Dropped")


def in_run(folder, resume=None, capacity=20, storage="memmap", **options):
    """A buffer as a run in `folder` sets it up."""
    buffer = NStepBuffer(capacity, Prioritized(), storage=storage, **options)
    buffer.attach(0, Path(folder, "buffer"), CPU)
    if resume:
        buffer.resumed_from = Path(resume, "checkpoints/last.ckpt")
        buffer.load_state_dict(torch.load(buffer.resumed_from, weights_only=True))
    return buffer


def save(buffer, folder):
    Path(folder, "checkpoints").mkdir(parents=True, exist_ok=True)
    torch.save(buffer.state_dict(), Path(folder, "checkpoints/last.ckpt"))


def finished_run(folder="run", **options):
    save(fill(in_run(folder, **options), range(30)), folder)


def fill(buffer, values, start=0):
    """Rewards are kept in memory, so each value is the action too, which is kept in the file."""
    return feed(buffer, values, start=start, action=values)


def rewards(buffer):
    episodes = list(buffer.episodes())
    assert all(np.array_equal(episode["actions"], episode["rewards"]) for episode in episodes)
    return [reward for episode in episodes for reward in episode["rewards"].tolist()]


def files(folder):
    return sorted(Path(folder).rglob("*.bin"))


def go_on(buffer):
    assert rewards(buffer) == list(range(10, 30))
    assert rewards(fill(buffer, range(100, 115), start=30)) == [*range(25, 30), *range(100, 115)]
    return buffer


@pytest.mark.parametrize("directory", [None, "shared"])
def test_a_resume_in_place_goes_on_in_its_file(directory):
    finished_run(directory=directory)
    before = files(".")
    save(go_on(in_run("run", resume="run", directory=directory)), "run")
    assert files(".") == before and len(before) == 1


@pytest.mark.parametrize("directory", [None, "shared"])
@pytest.mark.parametrize("copied", [False, True], ids=["branch", "cp -r"])
def test_a_run_elsewhere_leaves_its_source_as_it_was(directory, copied):
    finished_run(directory=directory)
    before = contents(".")
    if copied:
        shutil.copytree("run", "other")
    save(go_on(in_run("other", resume="other" if copied else "run", directory=directory)), "other")
    assert before.items() <= contents(".").items() and len(files(".")) == 2
    assert rewards(in_run("other", resume="other", directory=directory))[-1] == 114
    go_on(in_run("run", resume="run", directory=directory))


@pytest.mark.parametrize("folder", ["moved", "branch"])
def test_a_moved_folder_brings_its_file(folder):
    finished_run()
    shutil.move("run", "moved")
    save(go_on(in_run(folder, resume="moved")), folder)
    assert len(files(folder)) == 1 and not Path("run").exists()


def test_a_checkpoint_finds_the_file_that_a_later_run_set_aside():
    finished_run()
    Path("run/earlier-runs/1").mkdir(parents=True)
    shutil.move("run/buffer", "run/earlier-runs/1")
    before = contents("run/earlier-runs")
    go_on(in_run("run", resume="run"))
    assert contents("run/earlier-runs") == before


def test_a_branch_of_a_copy_reads_the_copy():
    finished_run()
    shutil.copytree("run", "backup")
    go_on(in_run("run", resume="run"))
    go_on(in_run("branch", resume="backup"))


@pytest.mark.parametrize("storage", ["ram", "device"])
def test_a_memmap_checkpoint_resumes_in_any_storage(storage):
    finished_run()
    before = contents("run")
    go_on(in_run("run", resume="run", storage=storage))
    assert contents("run") == before


def test_two_ranks_share_a_folder():
    ranks = [fill(in_run("run"), [rank] * 5) for rank in range(2)]
    states = [buffer.state_dict() for buffer in ranks]
    ranks = [in_run("run"), in_run("run")]
    for buffer, state in zip(ranks, states, strict=True):
        buffer.load_state_dict(state)
    assert [rewards(buffer) for buffer in ranks] == [[0] * 5, [1] * 5] and len(files("run")) == 2


def test_one_state_in_two_buffers():
    finished_run()
    first, second = in_run("run", resume="run"), in_run("run", resume="run")
    fill(second, [-1] * 20)
    go_on(first)
    assert rewards(second) == [-1] * 20


def test_a_buffer_reloads_its_own_file_and_leaves_no_other():
    buffer = fill(in_run("run"), range(30))
    buffer.load_state_dict(buffer.state_dict())
    copy.deepcopy(buffer)
    gc.collect()
    save(go_on(buffer), "run")
    assert len(files("run")) == 1


def test_a_second_process_is_refused_but_may_branch():
    writer = fill(in_run("run"), range(30))
    save(writer, "run")

    def second():
        with pytest.raises(RuntimeError, match=r"another process is writing .*steps-.*\.bin"):
            in_run("run", resume="run")
        go_on(in_run("branch", resume="run"))

    assert in_another_process(second) == 0
    go_on(writer)


@pytest.mark.parametrize("directory", [None, "shared"])
def test_a_forked_rank_takes_its_own_copy(directory):
    buffer = fill(NStepBuffer(20, storage="memmap", directory=directory), range(30))

    def rank():
        with pytest.raises(RuntimeError, match="forked process"):
            fill(buffer, [0])
        buffer.attach(0, Path("run/buffer"), CPU)
        go_on(buffer)

    assert in_another_process(rank) == 0
    assert [episode["observations"][:, 0].tolist() for episode in buffer.episodes()] == [list(range(10, 31))]


@pytest.mark.parametrize("later, kept", [(300, 700), (1500, 0)])
def test_a_kill_after_the_ring_wrapped(later, kept):
    def killed():
        buffer = fill(in_run("run", capacity=1000), range(1200))
        batch = buffer.sample(64, NStep(1, 1))
        buffer.update_priorities(batch.index, batch.returns)
        save(buffer, "run")
        fill(buffer, [-1] * later, start=1200)
        os.kill(os.getpid(), signal.SIGKILL)

    assert in_another_process(killed) == -signal.SIGKILL
    with pytest.warns(UserWarning, match=f"Dropped {1000 - kept:,} steps") as caught:
        buffer = in_run("run", resume="run", capacity=1000)
    assert (len(caught), len(buffer), buffer.can_serve(1)) == (1, kept, bool(kept))
    batch = fill(buffer, [1200], start=1200).sample(5000, NStep(1, 1))
    assert batch.returns.min() >= 1200 - kept and batch.returns.max() == 1200
    assert torch.equal(batch.obs[:, 0], batch.returns) and torch.equal(batch.next_obs, batch.obs + 1)


def fit(after_batch, checkpoint=None):
    buffer = NStepBuffer(1000, Prioritized(), storage="memmap")
    options = {"total_steps": 2400, "num_envs": 4, "collect_steps": 100, "updates": 4, "eval_episodes": 1}
    data = RLDataModule("CartPole-v1", buffer, NStep(3, 0.9), **options)
    callback = LambdaCallback(on_train_batch_end=lambda trainer, *_: after_batch(trainer, data))
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = L.Trainer(accelerator="cpu", max_epochs=-1, default_root_dir="run", callbacks=callback, **quiet)
    trainer.fit(DQN(data.observation_space, data.action_space, hidden=[8]), datamodule=data, ckpt_path=checkpoint)
    return data


@pytest.mark.slow
def test_a_run_goes_on_though_a_kill_took_every_step():
    def save_in_mid_round_and_die_later(trainer, data):
        if data.updates_done == 6:
            trainer.save_checkpoint("run/last.ckpt")
        if data.env_steps >= 2000:
            os.kill(os.getpid(), signal.SIGKILL)

    assert in_another_process(lambda: fit(save_in_mid_round_and_die_later)) == -signal.SIGKILL
    with pytest.warns(UserWarning) as caught:
        data = fit(lambda *_: None, "run/last.ckpt")
    assert sum("Dropped" in str(warning.message) for warning in caught) == 1
    assert (data.env_steps, len(data.buffer), len(files("run"))) == (2400, 1000, 1)


def test_buffers_that_format_1_pickled_whole_go_on():
    """Each was pickled beside the batch that it served next, after four more steps."""
    for pickled, expected in pickle.loads((Path(__file__).parents[1] / "fixtures/format1_buffers.pickle").read_bytes()):
        buffer = feed(pickle.loads(pickled), [1, 2, 3, 4], terminated=[3], start=12, state=[1.0] * 4)
        batch = buffer.sample(16, MonteCarlo(0.5) if buffer.on_policy else NStep(2, 0.5))
        torch.testing.assert_close({name: getattr(batch, name).numpy() for name in expected}, expected)


@pytest.mark.parametrize("storage", [*STORAGES, {"storage": "memmap", "directory": "steps"}], ids=str)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))], ids=["deep", "pickle"])
def test_a_copy_keeps_its_own_rows(storage, duplicate):
    original = fill(NStepBuffer(8, Prioritized(), **storage), [1, 2])
    twin = duplicate(original)
    fill(original, [3], start=2)
    fill(twin, [4, 5], start=2)
    saved = [copy.deepcopy(buffer.state_dict()) for buffer in (original, twin)]
    del original, twin
    for state, expected in zip(saved, ([1, 2, 3], [1, 2, 4, 5]), strict=True):
        loaded = NStepBuffer(8, Prioritized(), **storage)
        loaded.load_state_dict(state)
        assert rewards(loaded) == expected


@pytest.mark.parametrize("folder", ["run", "branch"])
def test_damage_to_the_file_is_refused(folder):
    finished_run()
    save(fill(in_run("run", resume="run"), [0], start=30), "run")  # Old checksums must survive a resume.
    [file] = files("run")
    data = bytearray(file.read_bytes())
    data[-len(data) // 21 + STAMP_BYTES] ^= 1  # The last of 21 rows starts with its observation.
    file.write_bytes(data)
    with pytest.raises(ValueError, match=r"steps-.*\.bin is damaged: 1 steps"):
        in_run(folder, resume="run")
    file.write_bytes(data[:-1])
    with pytest.raises(ValueError, match="cut off"):
        in_run(folder, resume="run")
    file.unlink()
    with pytest.raises(ValueError, match="is missing"):
        in_run(folder, resume="run")


def saved_part(state, path):
    for key in path.split("."):
        state = state[int(key) if key.isdigit() else key]
    return state


def put(path, place, value):
    def damage(state):
        saved_part(state, path)["__array__"][place] = value

    return damage


def shorten(path):
    def damage(state):
        saved_part(state, path)["__array__"] = saved_part(state, path)["__array__"][:-1]

    return damage


DAMAGE = {
    "negative_count": (put("live.store.cursor", (0, 0), -5), "cursor"),
    "too_many_held": (put("live.store.cursor", (1, 1), 0), "cursor"),
    "last_written": (put("live.store.cursor", (2, 0), 10**9), "cursor"),
    "short_marks": (shorten("live.store.marks.0"), "marks"),
    "link_outside": (put("live.store.marks.0", (3, 2), 1 << 28), "links|boundaries"),
    "link_negative": (put("live.store.marks.0", (slice(None), 2), -4), "links|boundaries"),
    "no_first_observations": (shorten("live.store.starts"), "links"),
    "ages": (put("live.store.marks.0", (slice(None), 1), 7), "episode boundaries"),
    "nan_reward": (put("live.store.marks.0", (slice(None), 0), -1), "rewards"),
    "short_rows": (shorten("live.store.payload.0"), "steps"),
    "short_newest": (shorten("live.store.newest"), "newest observations"),
    "tree_slot": (put("live.tree.slots", 0, 10**9), "tree slots"),
    "negative_slot": (put("live.tree.slots", 0, -1), "tree slots"),
    "nan_priority": (put("live.tree.masses", 0, np.nan), "priorities"),
    "state_place": (put("live.states.places", 0, 10**6), "state places"),
    "short_pool": (shorten("live.states.pools.1"), "states"),
    "missing_key": (lambda state: state["live"]["store"].pop("cursor"), "cursor"),
    "generator": (lambda state: state["rng"].pop("state"), "state"),
}


@pytest.mark.parametrize("storage", [STORAGES[0], STORAGES[2]], ids=str)
@pytest.mark.parametrize("damage, name", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_state_is_refused_and_changes_nothing(storage, damage, name):
    def filled(seed):
        buffer = SequenceBuffer(24, 2, 1, sampler=Prioritized(), seed=seed, **storage)
        return World(buffer, 2, seed, state=True).run(20).buffer

    state, buffer, untouched = filled(0).state_dict(), filled(1), filled(1)
    damage(state)
    with pytest.raises(ValueError, match=f"damaged.*({name})"):
        buffer.load_state_dict(state)
    torch.testing.assert_close(*(vars(each.sample(20, NStep(2, 0.5))) for each in (buffer, untouched)))


@pytest.mark.parametrize(
    "damage",
    [put("taken", 0, 7), put("order.0", 0, 6), lambda state: state["targets"].update(returns=torch.zeros(5, 1))],
    ids=["taken", "order", "targets"],
)
def test_a_damaged_round_is_refused(damage):
    source, buffer = fill(RolloutBuffer(), range(6)), fill(RolloutBuffer(), [9])
    source.sample(2, MonteCarlo(1))
    state = source.state_dict()
    damage(state)
    with pytest.raises(ValueError, match="damaged"):
        buffer.load_state_dict(state)
    assert buffer.sample(2, MonteCarlo(1)).returns.tolist() == [9]
