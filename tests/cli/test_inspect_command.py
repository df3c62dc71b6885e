"""`rl-data inspect` tells what a checkpoint's buffer holds, and touches nothing."""

import re
import shutil
from argparse import Namespace
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from commands import ROOT, SHORT, TINY, Command, contents, damage, refused, wait_for
from hypothesis import given
from hypothesis import strategies as st
from offline_toys import Learner, recorded
from toys import Counting, Probe, fit

from rl_data import Draw, EpisodeBuffer, MonteCarlo, NStep, NStepBuffer, Prioritized, RLDataModule, RolloutBuffer
from rl_data.buffers.summary import summarise
from rl_data.cli import inspect
from rl_data.settings import SettingError

FORMAT1 = ROOT / "tests/fixtures/format1"


def saved(buffer, estimator=None, path="run.ckpt", agent=None, module=RLDataModule, **options):
    """Ten steps of `Counting`: two episodes pay 1, 2 and terminate, and two pay 1, 2, 3 and are truncated."""
    data = module(Counting, buffer, estimator or NStep(1, 0.5), **{"total_steps": 10, "batch_size": 2, **options})
    trainer = L.Trainer(
        max_epochs=-1, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(agent or Probe(), data)
    trainer.save_checkpoint(path)
    return path


@pytest.fixture
def shown(capsys):
    def show(path):
        capsys.readouterr()
        inspect.inspect_command(Namespace(run=Path(path)))
        return re.sub(" +", " ", capsys.readouterr().out)

    return show


@pytest.mark.parametrize("storage", ["ram", "memmap", "device"])
def test_the_figures_of_a_known_run(shown, storage):
    path = saved(NStepBuffer(100, Prioritized(), storage=storage), total_steps=11)
    before = contents(".")
    text = shown(path)
    assert contents(".") == before
    assert "Saved after 11 steps and 11 updates" in text
    assert "Episodes: 2 terminated, 2 truncated, 1 open, 0 partly overwritten" in text
    assert " return 4.5 3 3 4.5 6 6\n length 2.5 2 2 2.5 3 3\n" in text
    assert " age 5 0 1 5 9 10\n priority 1 1 1 1 1 1\n" in text
    assert " obs float32 [3] 132.0 B\n action int64 [] 88.0 B\n version float32 [] 44.0 B\n" in text
    assert " first observations 60.0 B\n rewards and flags 132.0 B\n all 456.0 B\n" in text
    assert ("steps-" in text) == (storage == "memmap")


@given(st.lists(st.lists(st.tuples(st.integers(-3, 3), st.sampled_from("..TX")), min_size=2, max_size=2), min_size=1))
def test_the_summary_equals_a_count_by_hand(rows):
    buffer = NStepBuffer(12)
    obs = np.zeros((2, 1))
    for row in rows:
        buffer.add(obs, [0, 0], [r for r, _ in row], obs, [e == "T" for _, e in row], [e == "X" for _, e in row])
    kinds, returns = [], []
    for lane in zip(*rows, strict=True):
        start = 0
        for t, (_, end) in enumerate(lane):
            if end != "." and t >= len(lane) - 6:
                whole = start >= len(lane) - 6
                kinds.append({"T": "terminated", "X": "truncated"}[end] if whole else "partly overwritten")
                returns += [sum(reward for reward, _ in lane[start : t + 1])] * whole
            start = start if end == "." else t + 1
        kinds += ["open"] * (lane[-1][1] == ".")
    summary = summarise(buffer.store.index, buffer.store.schema)
    assert summary["episodes"] == {kind: kinds.count(kind) for kind in summary["episodes"]}
    expected = [np.mean(returns), *np.quantile(returns, [0, 0.1, 0.5, 0.9, 1])] if returns else []
    assert summary["spreads"]["return"] == pytest.approx(expected)
    assert summary["spreads"]["age"][-1] == min(len(rows), 6) - 1


@pytest.mark.parametrize("kind", [RolloutBuffer, EpisodeBuffer])
def test_on_policy_buffers(shown, kind):
    text = shown(saved(kind(), MonteCarlo(0.5), collect_steps=5))
    assert f"buffer: {kind.kind}" in text
    assert re.search("Live steps: [05]\n", text)
    assert "priority" not in text


@pytest.mark.parametrize(
    "name, expected",
    [
        ("demonstrations/last.ckpt", "Demonstrations: 20\n Episodes: 2 terminated"),
        ("memmap/run", "Live steps: 60, in "),
        ("two_ranks/last.ckpt", "Live steps of rank 1: 48"),
        ("mid_pass/last.ckpt", "buffer: rollout"),
        ("../format1_sequence.ckpt", "recurrent states 992.0 B"),
        ("../format1_episode.ckpt", "return 31 31"),
    ],
)
def test_format_1(shown, name, expected):
    assert expected in shown(FORMAT1 / name)


@pytest.mark.parametrize("storage", ["ram", "memmap", "device"])
def test_a_dataset_and_the_priorities_of_each_draw(shown, storage):
    class Erring(Learner):
        def training_step(self, batch, batch_idx):
            return {**super().training_step(batch, batch_idx), "priority": {"critic": torch.full((512,), 4.0)}}

    draws = {"critic": Draw(512, sampler=Prioritized(alpha=0.5)), "actor": Draw(4)}
    data = RLDataModule.offline(recorded(), draws, updates=3, info_keys="cost", buffer=NStepBuffer(storage=storage))
    fit(Erring(), data).save_checkpoint("run.ckpt")
    text = shown("run.ckpt")
    returns = [episode["rewards"].sum() for episode in recorded()]
    steps = sum(len(episode["rewards"]) for episode in recorded())
    assert f"Demonstrations: {steps}, which the checkpoint leaves in their dataset" in text
    assert "Episodes: 4 terminated, 8 truncated, 0 open" in text
    assert f" return {np.mean(returns):.4g} {min(returns):g} " in text
    assert " priority of critic 2 2 2 2 2 2\n" in text
    assert f" cost float64 [] {8 * steps}.0 B\n" in text


def test_what_holds_no_buffer_is_refused(shown):
    shutil.copy(FORMAT1 / "sac/last.ckpt", "damaged.ckpt")
    damage("damaged.ckpt")
    for path, message in [
        (FORMAT1 / "folder/run/checkpoints/best.ckpt", "holds only weights"),
        (saved(NStepBuffer(100), save_buffer=False), "checkpoint.buffer=false"),
        ("nowhere", "does not exist"),
        ("damaged.ckpt", "damaged"),
    ]:
        with pytest.raises(SettingError, match=message):
            shown(path)


def make_folder():
    Path("made").mkdir()


class MakesFolder:
    def __reduce__(self):
        return make_folder, ()


class Renamed(RLDataModule):
    pass


def test_no_code_is_run(shown):
    state = torch.load(saved(NStepBuffer(100)))
    torch.save({**state, "mine": MakesFolder()}, "beside.ckpt")
    state["RLDataModule"]["ranks"][0]["buffer"]["rng"] = MakesFolder()
    torch.save(state, "within.ckpt")
    assert "Live steps: 10" in shown("beside.ckpt")
    with pytest.raises(SettingError, match="could run code"):
        shown("within.ckpt")
    assert not Path("made").exists()
    assert "Live steps: 10" in shown(saved(NStepBuffer(100), module=Renamed))


def test_a_checkpoint_that_is_replaced_meanwhile_is_read_again(shown, monkeypatch):
    saved(NStepBuffer(100))
    newer = Path(saved(NStepBuffer(100), path="newer.ckpt", total_steps=12))
    read = inspect.checkpoint.read

    def read_and_replace(path, entries):
        found = read(path, entries)
        if newer.exists():
            newer.replace(path)
        return found

    monkeypatch.setattr(inspect.checkpoint, "read", read_and_replace)
    assert "Live steps: 12" in shown("run.ckpt")


@pytest.mark.slow
def test_the_command_works_beside_a_live_run():
    endless = "total_steps=1e9", "buffer.storage=memmap", "checkpoint.seconds=0.1", "hydra.run.dir=run"
    run = Command(*SHORT, *TINY, *endless)
    try:
        wait_for(Path("run/checkpoints/last.ckpt").exists)
        assert "Live steps: " in Command("inspect", "run").wait()
        assert run.process.is_alive()
    finally:
        run.process.kill()
    assert "does not exist" in refused("inspect", "elsewhere")
