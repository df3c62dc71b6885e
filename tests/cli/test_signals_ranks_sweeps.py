"""Signals, ranks, sweeps and damaged checkpoints, through real processes."""

import csv
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from commands import (
    ROOT,
    SHORT,
    TINY,
    Command,
    assert_same_weights,
    checkpoint,
    free_port,
    metrics,
    ranks,
    refused,
    result,
    train,
    train_on_two_ranks,
    wait_for,
)
from run_toys import Opaque

from rl_data import load_agent
from rl_data.cli.report import interquartile_mean, summarise

pytestmark = pytest.mark.slow

FINGERPRINT = "callbacks.own._target_=toys.Fingerprint"
RUNS = {
    "prioritized": ("sampler=prioritized", "total_steps=3000", "buffer.capacity=1000"),
    "memmap": ("buffer.storage=memmap", "total_steps=3000", "buffer.capacity=1000"),
    "sequence": ("buffer=sequence", "total_steps=3000", "agent.memory=8"),
    "episode": ("buffer=episode", "total_steps=6000", "collect_steps=16"),
}


def untimed(folder):
    return [{key: value for key, value in row.items() if not key.startswith("time/")} for row in metrics(folder)]


def is_halfway(folder):
    return len(metrics(folder)) > 45


@pytest.mark.parametrize("name", RUNS)
def test_a_signal_saves_and_the_resumed_run_has_the_same_bits(name):
    arguments, number = (*RUNS[name], "eval.every=1000"), signal.SIGINT if name == "memmap" else signal.SIGTERM
    train("whole", *arguments)
    stopped = Command(*SHORT, *arguments, "hydra.run.dir=parts")
    wait_for(lambda: is_halfway("parts"))
    os.kill(stopped.process.pid, number)
    stopped.wait(128 + number)
    assert not Path("parts/result.json").exists()
    shutil.move("parts", "moved")
    assert "Warning" not in Command("resume=moved/checkpoints/last.ckpt").wait()
    assert_same_weights("whole", "moved")
    assert untimed("whole") == untimed("moved") and result("whole") | {"seconds": 0} == result("moved") | {"seconds": 0}


def test_a_signal_to_the_group_leaves_no_worker():
    run = Command(*SHORT, "env.vector=async", "num_envs=1", "warmup_steps=1e5", "total_steps=2e5", "hydra.run.dir=run")
    wait_for(lambda: metrics("run"))
    workers = psutil.Process(run.process.pid).children()
    os.killpg(run.process.pid, signal.SIGTERM)
    run.wait(143)
    assert workers and not psutil.wait_procs(workers, 5)[1]
    saved = checkpoint("run")["RLDataModule"]["ranks"][0]["loop"]
    assert saved["source"]["envs"]["episodes"] and saved["position"]["env_steps"] < 1e5


def test_a_kill_in_mid_save_leaves_the_previous_checkpoint():
    arguments = "total_steps=2000", "checkpoint.every=600"
    train("whole", *arguments)
    run = Command(*SHORT, *arguments, "callbacks.own._target_=toys.StuckSave", "hydra.run.dir=killed")
    wait_for(Path("stuck").exists)
    run.process.kill()
    run.wait(-9)
    Command("resume=killed", "callbacks.own._target_=lightning.Callback", "hydra.run.dir=other").wait()
    assert_same_weights("whole", "other")
    assert untimed("whole") == untimed("other")


def test_a_nan_loss_keeps_the_good_checkpoint():
    agent = "agent._target_=toys.Probe", "agent.nan_at=40", "checkpoint.every=1"
    assert "the loss is NaN" in Command(*agent, "trainer.accelerator=cpu", "hydra.run.dir=run").wait(1)
    assert checkpoint("run")["state_dict"]["weight"] == 32


def test_bad_resumes_name_the_cause_and_harm_nothing():
    train("run", "total_steps=1100")
    saved = checkpoint("run")
    Path("cut.ckpt").write_bytes(Path("run/checkpoints/last.ckpt").read_bytes()[:9000])
    torch.save({"state_dict": {}}, "foreign.ckpt")
    torch.save(saved | {"code": Opaque()}, "code.ckpt")
    torch.save(saved | {"rl_data_run": saved["rl_data_run"] | {"format": 99}}, "newer.ckpt")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    for arguments, message in {
        "resume=cut.ckpt": "cut off",
        "resume=foreign.ckpt": "not a checkpoint of an rl-data run",
        "resume=code.ckpt": "could run code",
        "resume=newer.ckpt": "format 99",
        "resume=run/checkpoints/best.ckpt": "weights=<checkpoint>",
        "resume=run num_envs=2": "num_envs is 2, but the checkpoint has 8",
        "resume=run env.id=Acrobot-v1": "env.id is Acrobot-v1",
        "resume=run env.kwargs.sutton_barto_reward=true": "env.kwargs is",
        "resume=run buffer=rollout": "buffer is rollout",
        "resume=run agent.hidden=[9]": "does not fit",
        "resume=run trainer=ddp trainer.devices=2": "ranks (trainer.devices) is 2",
        "weights=run env.id=Acrobot-v1": "obs has the shape [4] in the checkpoint, but [6]",
    }.items():
        output = Command(*arguments.split()).wait(1)
        assert message in output and "Traceback" not in output, arguments
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    train(
        "fresh", "weights=run/checkpoints/last.ckpt", "num_envs=2", "total_steps=16", "warmup_steps=0", "agent.lr=1e-30"
    )
    torch.testing.assert_close(checkpoint("fresh")["state_dict"], saved["state_dict"])


@pytest.mark.parametrize("path", sorted((ROOT / "tests/fixtures").glob("*.ckpt")), ids=lambda path: path.stem)
def test_checkpoints_of_every_format_still_open(path):
    assert load_agent(path).act(
        torch.zeros(1, 4), load_agent(path).initial_state(1) if "sequence" in path.stem else None
    )
    output = Command(f"resume={path}", "total_steps=200", "hydra.run.dir=run").wait()
    assert result("run")["env_steps"] >= 200 and "Warning" not in output


ON_TWO_RANKS = {
    "dqn": ("sampler=prioritized", "total_steps=1300", "agent.normalize_obs=true"),
    "sac": ("experiment=sac_pendulum", "total_steps=130"),
    "ppo": ("buffer=rollout", "total_steps=512", "collect_steps=16", "transforms=scale_by_return"),
    "r2d2": ("buffer=sequence", "total_steps=1300", "agent.memory=8"),
    "uneven": (
        "buffer=episode",
        "env._target_=toys.uneven",
        "num_envs=1",
        "collect_steps=8",
        "batch_size=4",
        "total_steps=1",
    ),
}


@pytest.mark.parametrize("name", ON_TWO_RANKS)
def test_ranks_have_other_data_and_equal_weights(name):
    train_on_two_ranks("run", *ON_TWO_RANKS[name], FINGERPRINT)
    first, second = torch.load("rank0.pt"), torch.load("rank1.pt")
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert not torch.equal(first["obs"], second["obs"])
    assert first["updates"] == second["updates"] == result("run")["updates"] > 0
    if name == "uneven":  # The one report averages the ranks' episodes, of 8 and 12 steps.
        assert first["updates"] == 2
        assert [row["train/length"] for row in metrics("run") if row["train/length"]] == ["10.0"]


def test_two_ranks_stop_together_and_resume_exactly():
    arguments = "buffer=rollout", "total_steps=6000", "collect_steps=16", "passes=4", "transforms=scale_by_return"
    train_on_two_ranks("whole", *arguments)
    stopped = ranks("parts", *arguments, "callbacks.own._target_=run_toys.RecordsShutdown")
    wait_for(lambda: is_halfway("parts"))
    os.kill(stopped[1].process.pid, signal.SIGTERM)
    for rank in stopped:
        rank.wait(143)
    assert Path("left0").exists() and Path("left1").exists()  # Or under NCCL each would wait for the other.
    train_on_two_ranks("parts", "resume=parts")
    assert_same_weights("whole", "parts")


def test_large_buffers_of_other_ranks_are_saved_whole():
    arguments = "env._target_=toys.wide", "num_envs=1", "total_steps=128", "warmup_steps=120", "buffer.capacity=99"
    train_on_two_ranks("run", *arguments)
    for rank, saved in enumerate(checkpoint("run")["RLDataModule"]["ranks"]):
        rows = saved["buffer"]["live"]["store"]["payload"][0]["__array__"]
        assert len(rows) == 64 and (rows[:, :20_000] == rank + 1).all()


def test_a_dead_rank_ends_the_run():
    first, second = ranks("run", "env._target_=toys.Counting", "env.die_at=100")
    second.wait(9)
    assert "Traceback" in first.wait(None)


def test_lightnings_launcher_exits_143():
    arguments = [*SHORT, "buffer=rollout", "trainer=ddp", "trainer.devices=2", "hydra.run.dir=run"]
    process = psutil.Popen([sys.executable, ROOT / "train.py", *arguments], start_new_session=True)
    wait_for(lambda: metrics("run") or process.poll())
    children = process.children(recursive=True)
    os.killpg(process.pid, signal.SIGTERM)
    assert process.wait(60) == 143 and children and not psutil.wait_procs(children, 5)[1]
    assert len(checkpoint("run")["RLDataModule"]["ranks"]) == 2


def slurm(tasks, rank=0):
    counts = {"SLURM_NTASKS": str(tasks), "SLURM_NTASKS_PER_NODE": str(tasks), "SLURM_NODEID": "0"}
    return counts | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank), "MASTER_ADDR": "127.0.0.1"}


def test_one_slurm_task_starts_all_its_ranks():
    arguments = *SHORT, *TINY, "trainer=ddp", "trainer.devices=2", "hydra.run.dir=run"
    subprocess.run([sys.executable, ROOT / "train.py", *arguments], env=os.environ | slurm(1), check=True)
    assert len(checkpoint("run")["RLDataModule"]["ranks"]) == 2
    assert "--ntasks-per-node=3" in refused(*arguments, **slurm(3))
    assert "the launcher started 1" in refused(*arguments, "trainer.devices=1", "trainer.num_nodes=2", **slurm(1))


def test_the_ranks_of_srun_share_one_folder():
    arguments = *SHORT, *TINY, "trainer=ddp", "trainer.devices=2"
    port = free_port()
    for rank in [Command(*arguments, **slurm(2, rank), MASTER_PORT=port) for rank in (0, 1)]:
        rank.wait()
    (folder,) = Path("outputs").glob("*/*")
    assert len(checkpoint(folder)["RLDataModule"]["ranks"]) == 2


def test_two_torchrun_nodes():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    arguments = [*SHORT, "trainer=ddp", "trainer.devices=1", "trainer.num_nodes=2", "total_steps=1200"]
    port = f"--master-port={free_port()}"
    nodes = [
        subprocess.Popen([*torchrun, port, f"--node-rank={node}", ROOT / "train.py", *arguments]) for node in (0, 1)
    ]
    assert [node.wait(180) for node in nodes] == [0, 0]
    (folder,) = Path("outputs").glob("*/*")
    assert result(folder)["env_steps"] == 1280


def test_a_sweep_on_two_ranks():
    arguments = *SHORT, "total_steps=1200", "trainer=ddp", "trainer.devices=2"
    Command("-m", *arguments, "estimator.n=1,3", "hydra.sweep.dir=sweep").wait()
    assert sorted(path.name for path in Path("sweep").iterdir() if path.is_dir()) == ["0", "1"]
    train_on_two_ranks("alone", "total_steps=1200", "estimator.n=3")
    assert_same_weights("sweep/1", "alone")
    assert [checkpoint(f"sweep/{job}")["rl_data_run"]["config"]["estimator"]["n"] for job in "01"] == [1, 3]


def test_a_parallel_sweep_survives_a_failed_job():
    pytest.importorskip("joblib")
    arguments = *SHORT, "env._target_=toys.Counting", "env.fail_at=5,null", "total_steps=1100"
    launcher = "-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweep.dir=sweep"
    # Not forked: a child of multiprocessing would wait for joblib's idle workers at its exit.
    done = subprocess.run([sys.executable, ROOT / "train.py", *launcher, *arguments], capture_output=True, text=True)
    assert done.returncode == 1 and "env.fail_at=5" in done.stderr.splitlines()[-1]
    assert result("sweep/1")["env_steps"] == 1152
    assert "Left out sweep/0" in Command("report", "sweep").wait()


def test_optuna_gets_the_score():
    pytest.importorskip("optuna")
    arguments = "experiment=tune_dqn", "hydra.sweeper.n_trials=1", "total_steps=1100", "hydra.sweep.dir=sweep"
    Command("-m", *SHORT, *arguments).wait()
    assert f"best_value: {result('sweep/0')['eval_return']}" in Path("sweep/optimization_results.yaml").read_text()


def test_the_report_groups_by_what_differs():
    for number, arguments in enumerate(["gamma=0.9 seed=0", "gamma=0.9 seed=1", "gamma=0.5 seed=0"]):
        train(f"runs/{number}", "total_steps=1100", *arguments.split())
    lines = [line.split() for line in Command("report", "runs", "--each").wait().splitlines()]
    assert all([f"{result(run)['eval_return']:.1f}", run] in lines for run in ("runs/0", "runs/1", "runs/2"))
    mean = (result("runs/0")["eval_return"] + result("runs/1")["eval_return"]) / 2
    assert [lines[1][:2], lines[2][:3]] == [["gamma=0.5", "1"], ["gamma=0.9", "2", f"{mean:.1f}"]]
    assert Path("runs/report.png").exists()
    Command("report", "runs", "--metric", "train/length", "--x", "time", "--output", "length.png").wait()
    lengths = [[float(row["train/length"]) for row in metrics(f"runs/{n}") if row["train/length"]][-1] for n in "01"]
    row = list(csv.DictReader(Path("length.csv").read_text().splitlines()))[1]
    assert (row["settings"], float(row["iqm"])) == ("gamma=0.9", pytest.approx(sum(lengths) / 2))
    assert "Did you mean train/length?" in refused("report", "runs", "--metric", "train/lenght")


def test_the_interquartile_mean_ignores_outliers():
    scores = np.array([[-1000], [2], [3], [4], [5], [1], [6], [9000.0]])
    middle, low, high = summarise(scores)[:, 0]
    assert interquartile_mean(scores) == middle == 3.5 and low < middle < high
