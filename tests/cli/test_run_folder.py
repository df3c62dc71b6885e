"""A run owns its folder: nothing that another run or the user put there is lost."""

import csv
import os
import shutil
import signal
from pathlib import Path

import pytest
from commands import (
    SHORT,
    TINY,
    Command,
    assert_same_weights,
    checkpoint,
    contents,
    damage,
    metrics,
    refused,
    result,
    train,
    train_on_two_ranks,
    wait_for,
)

from rl_data import load_agent
from rl_data.lightning.run.folder import RunFolder

MEMMAP = "buffer.storage=memmap"


@pytest.mark.slow
def test_a_second_run_keeps_the_first_and_says_where():
    Path("run/checkpoints").mkdir(parents=True)
    Path("run/notes.txt").write_text("mine")
    Path("run/checkpoints/mine.ckpt").write_text("mine")
    mine = contents("run")
    train("run", *TINY, MEMMAP)
    first = contents("run")
    for wrong in ("gamma=2", "buffer.capacity=1"):  # The second is found at the first step.
        train("run", *TINY, wrong, code=1)
        assert contents("run") == first
    output = train("run", *TINY, "seed=1", "weights=run")
    assert str(Path("run/earlier-runs/1").resolve()) in output
    assert contents("run/earlier-runs/1") | mine == first and mine.items() <= contents("run").items()
    assert not mine.keys() & contents("run/earlier-runs/1").keys()
    assert checkpoint("run")["rl_data_run"]["config"]["seed"] == 1
    assert "Warning" not in Command("resume=run/earlier-runs/1", "total_steps=80").wait()


@pytest.mark.slow
def test_the_working_folder_can_be_the_runs():
    Path("config.yaml").write_text("mine: 1")
    assert "config.yaml, which no run wrote" in train(".", *TINY, code=1)
    Path("config.yaml").rename("mine.yaml")
    for _ in range(2):
        train(".", *TINY)
    assert Path("mine.yaml").exists() and result("earlier-runs/1")["env_steps"] == result(".")["env_steps"] == 64
    assert "   1  " in Command("report", ".").wait()


@pytest.mark.parametrize("saved", [[], ["checkpoints/last.ckpt"]], ids=["before a save", "after one"])
@pytest.mark.parametrize("moves", range(3))
def test_a_kill_in_mid_move_loses_no_file_and_blocks_no_run(moves, saved, monkeypatch):
    def start():
        folder = RunFolder(Path("run"))
        with folder.owned():
            folder.make_room(0, 0)

    def move_until_killed(*paths):
        if len(contents("run/earlier-runs")) == moves:
            raise SystemExit
        os.rename(*paths)

    names = [*saved, "config.yaml", "metrics.csv", "result.json"]
    Path("run/checkpoints").mkdir(parents=True)
    for name in names:
        Path("run", name).write_text("env_steps,updates")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(shutil, "move", move_until_killed)
        start()
    start()
    assert sorted("/".join(path.parts[1:]) for path in contents("run/earlier-runs")) == names


@pytest.mark.slow
def test_checkpoints_may_be_linked_to_another_disk():
    for name in ("run", "scratch"):
        Path(name).mkdir()
    Path("run/checkpoints").symlink_to(Path("scratch").resolve())
    train("run", *TINY)
    first = metrics("run")[0]
    Command("resume=run", "total_steps=80").wait()
    assert metrics("run")[0]["time/seconds"] == first["time/seconds"] and not Path("run/earlier-runs").exists()


@pytest.mark.slow
def test_a_live_run_keeps_its_folder():
    Path("wait").touch()
    first = Command(*SHORT, *TINY, "callbacks.own._target_=run_toys.Waits", "hydra.run.dir=run")
    wait_for(Path("waiting").exists)
    before = contents("run")
    try:
        assert "is in use" in refused(*SHORT, *TINY, "seed=1", "hydra.run.dir=run")
        assert contents("run") == before
    finally:
        Path("wait").unlink()
    first.wait()


@pytest.mark.slow
def test_a_resume_elsewhere_leaves_its_source_alone():
    train("run", *TINY, MEMMAP, "buffer.capacity=40")
    before = contents("run")
    for _ in range(2):
        Command("resume=run", "total_steps=128", "hydra.run.dir=branch").wait()
        assert contents("run") == before
    assert_same_weights("branch", "branch/earlier-runs/1")
    shutil.copy("run/checkpoints/last.ckpt", "copy.ckpt")  # Its steps stay in the folder that it goes on in.
    Command("resume=copy.ckpt", "total_steps=128", "hydra.run.dir=run").wait()
    assert_same_weights("branch", "run")
    for folder in ("run", "run/earlier-runs/1"):
        assert "Warning" not in Command(f"resume={folder}", "total_steps=144").wait()


@pytest.mark.slow
def test_going_back_in_place_keeps_what_came_later():
    train("run", *TINY, "callbacks.own._target_=run_toys.SavesEarly")
    before = contents("run")
    assert "earlier-runs/1" in Command("resume=run/checkpoints/early.ckpt", "total_steps=48").wait()
    early = Path("checkpoints/early.ckpt")
    assert contents("run/earlier-runs/1") | {early: contents("run")[early]} == before
    assert max(int(row["env_steps"]) for row in metrics("run")) == result("run")["env_steps"] == 48


@pytest.mark.slow
def test_resume_auto_starts_and_then_goes_on():
    train("run", *TINY, "resume=auto")
    first = checkpoint("run")["rl_data_run"]["id"]
    train("run", *TINY, "resume=auto", "total_steps=96")
    assert checkpoint("run")["rl_data_run"]["id"] == first and result("run")["env_steps"] == 96
    assert not Path("run/earlier-runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "where", [["-m", "hydra.sweep.dir=sweep"], ["hydra.run.dir=sweep/0"]], ids=["a sweep", "a run"]
)
@pytest.mark.parametrize("typed", [["gamma=0.1"], []], ids=["typed", "left out"])
def test_resume_auto_never_reports_one_runs_score_as_anothers(where, typed):
    train("sweep/0", *TINY, "gamma=0.9")
    Path("sweep/0/policy.pt2").write_text("of gamma 0.9")
    first = contents("sweep/0")
    Command(*where, *SHORT, *TINY, *typed, "resume=auto").wait()
    assert contents("sweep/0/earlier-runs/1") == first
    train("alone", *TINY, *typed)
    assert_same_weights("sweep/0", "alone")


@pytest.mark.slow
def test_resume_auto_sees_an_edited_experiment_file():
    file = Path("own/experiment/mine.yaml")
    file.parent.mkdir(parents=True)
    command = "--config-dir", "own", "experiment=mine", *SHORT, *TINY, "resume=auto", "hydra.run.dir=run"
    for gamma in (0.9, 0.9, 0.1):
        file.write_text(f"gamma: {gamma}")
        Command(*command).wait()
        assert checkpoint("run")["rl_data_run"]["config"]["gamma"] == gamma
    assert os.listdir("run/earlier-runs") == ["1"]
    file.write_text("gamma: 0.5")
    assert "with another gamma" in refused(*command, "total_steps=96")


@pytest.mark.slow
def test_resume_auto_never_drops_the_progress_of_an_unfinished_run():
    train("sweep/0", *TINY, "trainer.max_steps=2")
    first = checkpoint("sweep/0")["rl_data_run"]["id"]
    sweep = "-m", *SHORT, *TINY, "resume=auto", "hydra.sweep.dir=sweep"
    assert "holds an unfinished job with another gamma" in refused(*sweep, "gamma=0.1")
    Command(*sweep, "trainer.max_steps=3", "trainer.log_every_n_steps=7").wait()
    train("sweep/0", *TINY, "resume=auto", "trainer.max_steps=-1", "agent.lr=0.0001")
    assert checkpoint("sweep/0")["rl_data_run"]["id"] == first and result("sweep/0")["env_steps"] == 64
    assert not Path("sweep/0/earlier-runs").exists()


@pytest.mark.slow
def test_a_sweeps_parent_holds_no_simulator():
    arguments = "experiment=ppo_batched", "env._target_=run_toys.OneAtATime", "~env.kwargs.device", "num_envs=2"
    Command("-m", *SHORT, *arguments, "collect_steps=2", "total_steps=4", "seed=0", "hydra.sweep.dir=sweep").wait()
    assert result("sweep/0")["env_steps"] == 4


@pytest.mark.slow
def test_sigusr1_saves_and_plots_and_a_new_run_under_slurm_starts_anew():
    slurm = {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "job", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    stopped = Command(*SHORT, *TINY, "total_steps=1e8", "eval.every=16", "hydra.run.dir=run", **slurm)
    wait_for(lambda: sum(bool(row.get("eval/return")) for row in metrics("run")) >= 2)
    os.kill(stopped.process.pid, signal.SIGUSR1)
    assert "Stopped and saved" in stopped.wait(128 + signal.SIGUSR1)
    assert Path("run/curve.png").read_bytes().startswith(b"\x89PNG")
    shutil.copy("run/checkpoints/last.ckpt", "run/hpc_ckpt_1.ckpt")  # As Lightning's own handler leaves it.
    Command(*SHORT, *TINY, "seed=1", "hydra.run.dir=run", **slurm).wait()
    train("alone", *TINY, "seed=1")
    assert_same_weights("run", "alone")


@pytest.mark.slow
def test_resume_auto_on_two_ranks():
    for steps in (64, 128):
        train_on_two_ranks("run", *TINY, "resume=auto", f"total_steps={steps}")
    assert result("run")["env_steps"] == 128 and not Path("run/earlier-runs").exists()


@pytest.mark.slow
def test_a_sweep_has_one_writer_and_resumes_each_job():
    sweep = "-m", *SHORT, *TINY, "resume=auto", "callbacks.own._target_=run_toys.Waits", "hydra.sweep.dir=sweep"
    Path("wait").touch()
    first = Command(*sweep)
    wait_for(Path("waiting").exists)
    before = contents("sweep")
    try:
        assert "is in use" in refused(*sweep, "seed=1")
        assert contents("sweep") == before
    finally:
        Path("wait").unlink()
    first.wait()
    Command(*sweep, "total_steps=96").wait()
    assert result("sweep/0")["env_steps"] == 96 and not Path("sweep/0/earlier-runs").exists()


@pytest.mark.slow
def test_damage_is_refused_by_every_reader():
    train("run", *TINY, "agent.hidden=[256]")
    shutil.copy("run/checkpoints/last.ckpt", "broken.ckpt")
    damage("broken.ckpt")
    for arguments in (["resume=broken.ckpt"], ["weights=broken.ckpt", "agent.hidden=[256]"], ["eval", "broken.ckpt"]):
        assert "broken.ckpt is damaged" in refused(*arguments)
    with pytest.raises(ValueError, match=r"broken\.ckpt is damaged"):
        load_agent("broken.ckpt")


@pytest.mark.slow
def test_metrics_are_numbers_and_their_names_are_text():
    train("run", *TINY, "callbacks.own._target_=run_toys.LogsOddly")
    Command("resume=run", "total_steps=80").wait()
    logged = [(float(row["mine"]), float(row["'=1+1"])) for row in metrics("run") if row["mine"]]
    assert logged == [(0.5, 2.0)] * 5 and "=1+1" not in metrics("run")[0]
    Command("report", "run", "--metric", "=1+1", "--x", "updates").wait()
    table = list(csv.reader(Path("run/report.csv").read_text().splitlines()))
    assert table[0] == ["settings", "runs", "iqm", "low", "high", "metric", "spread"]
    assert table[1:] == [["all runs", "1", "2.0", "", "", "'=1+1", ""]]


@pytest.mark.slow
def test_sigterm_ends_a_run_whose_environment_hangs():
    arguments = *SHORT, *TINY, "total_steps=1e8", "checkpoint.every=64", "env.wrappers=[run_toys.Hangs]"
    run = Command(*arguments, "checkpoint.grace=1", "hydra.run.dir=run")
    wait_for(Path("run/checkpoints/last.ckpt").exists)
    Path("hang").touch()
    wait_for(Path("hanging").exists)
    os.kill(run.process.pid, signal.SIGTERM)
    assert "checkpoint.grace=1" in run.wait(143)
    assert load_agent("run") is not None and checkpoint("run")["global_step"] > 0
