"""Whole runs on `env.vector=pool`: under a Trainer, from the command line, on two ranks and in Ray actors."""

import signal
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from commands import (
    ROOT,
    SHORT,
    TINY,
    Command,
    assert_same_weights,
    checkpoint,
    result,
    train,
    train_on_two_ranks,
    wait_for,
)
from isolation import machines
from resuming import assert_same_bits, saving_at
from runs import RUNS, build
from toys import fit

from rl_data.cli import run as cli_run
from rl_data.collect.envs import EnvRecipe
from rl_data.collect.envs.pool import usable_cores

slow = pytest.mark.slow
POOL = "env.vector=pool", "env.workers=2"


def on(vector, name, **options):
    """The run `name`, with its environments in `vector`."""
    make_agent, arguments = RUNS[name]()
    recipe = arguments["env"] if isinstance(arguments["env"], EnvRecipe) else EnvRecipe(arguments["env"])
    return build((make_agent, arguments), env=replace(recipe, vector=vector), **options)


@slow
@pytest.mark.parametrize("name", ["uniform", "hindsight", "mappo_groups", "self_play"])
def test_training_and_evaluation_equal_syncs_and_each_resumes_under_the_other(name):
    reference, reference_data = on("sync", name, eval_every=48)
    fit(reference, reference_data, callbacks=[saving_at(3)])
    for vector, source in ("pool", None), ("sync", "3.ckpt"):
        agent, data = on(vector, name, eval_every=48)
        fit(agent, data, source, callbacks=[] if source else [saving_at(3)])
        assert_same_bits(agent, reference)
        assert data.metrics.latest["eval/return"] == reference_data.metrics.latest["eval/return"]
    fit(*on("sync", name, eval_every=48), callbacks=[saving_at(3)])
    agent, data = on("pool", name, eval_every=48)
    fit(agent, data, "3.ckpt")
    assert_same_bits(agent, reference)


@slow
def test_a_background_thread_steps_the_pool():
    agent, data = on("pool", "uniform", background=True, eval_every=48)
    fit(agent, data)
    assert data.env_steps == 96 and len(data.buffer) > 50


@slow
def test_a_run_that_is_signalled_in_every_process_saves_and_resumes_under_sync():
    arguments = *TINY, "total_steps=3000", "updates=1", "collect_steps=16", "checkpoint.every=320", "eval.every=0"
    train("whole", *arguments)
    run = Command(*SHORT, *arguments, *POOL, "env.worker_timeout=290", "hydra.run.dir=parts")
    wait_for(Path("parts/checkpoints/last.ckpt").exists)
    parent = psutil.Process(run.process.pid)
    workers = parent.children()
    for process in *workers, parent:
        process.send_signal(signal.SIGTERM)
    assert "Stopped and saved" in run.wait(143)
    assert len(workers) == 2 and not any(worker.is_running() for worker in workers)
    assert "Warning" not in Command("resume=parts", "env.vector=sync").wait()
    assert_same_weights("whole", "parts")


@slow
def test_a_dead_worker_ends_the_run_in_one_line_and_the_last_checkpoint_resumes():
    env = "env._target_=pool_toys.Faulty", "env.kwargs.fault=exit", "env.kwargs.trigger=now", "eval.max_steps=2"
    run = Command(*SHORT, *TINY, *env, *POOL, "total_steps=1e6", "checkpoint.every=64", "hydra.run.dir=run")
    wait_for(Path("run/checkpoints/last.ckpt").exists)
    Path("now").touch()
    output = run.wait(1)
    assert "died: it exited with code 3" in output and "Traceback" not in output
    Path("now").unlink()
    steps = checkpoint("run")["RLDataModule"]["ranks"][0]["loop"]["position"]["env_steps"] + 64
    assert "not exact" not in Command("resume=run", f"total_steps={steps}", "trust=true").wait()
    assert result("run")["env_steps"] >= steps


@slow
def test_two_ranks_share_the_cores():
    env = "env._target_=pool_toys.Census", "env.vector=pool", "eval.every=0", "eval.max_steps=1"
    train_on_two_ranks("run", *TINY, *env)
    for rank in "01":  # The training pool, and one worker for the rank's one evaluation episode.
        assert len(list(Path().glob(f"rank{rank}-*"))) == min(2, max(1, usable_cores() // 2)) + 1


@slow
def test_a_ray_actor_has_a_worker_for_each_of_its_cpus():
    env = "env._target_=pool_toys.Census", "env.vector=pool", "eval.every=0", "eval.max_steps=1", "eval.episodes=1"
    ray = "actors=1", "ray.cpus=3", "num_envs=4", "hydra.run.dir=run"
    with machines() as (machine,):
        machine.run(sys.executable, str(ROOT / "train.py"), *SHORT, *TINY, *env, *ray, timeout=400)
        assert not machine.processes()
    assert result("run")["env_steps"] >= 64 and len(list(Path().glob("rank0-*"))) == 3 + 1


@pytest.mark.parametrize(
    "name, options, cores, seconds, is_hinted",
    [
        ("uniform", {}, 8, 10, True),
        ("uniform", {}, 8, 20, False),
        ("uniform", {}, 1, 10, False),
        ("uniform", {"num_envs": 1}, 8, 10, False),
        ("uniform", {"env": EnvRecipe("CartPole-v1", vector="pool")}, 8, 10, False),
        ("native_vector", {}, 8, 10, False),
    ],
    ids=["slow-environments", "slow-learner", "one-core", "one-environment", "pool", "ready-vector"],
)
def test_the_summary_names_the_pool_only_where_it_would_help(name, options, cores, seconds, is_hinted, monkeypatch):
    monkeypatch.setattr(cli_run, "usable_cores", lambda: cores)
    _, data = build(name, **options)
    data.metrics.parts["environment"] = 7.0
    line = "The environments took 70% of the time, on one of 8 cores. env.vector=pool runs them on all cores."
    assert cli_run.pool_hint(data, seconds) == (line if is_hinted else None)


@slow
@pytest.mark.skipif(usable_cores() < 2, reason="no core is idle")
def test_a_run_that_waits_for_its_environments_prints_the_hint():
    env = "env._target_=pool_toys.Faulty", "env.kwargs.fault=dawdle", "eval.max_steps=1"
    assert "env.vector=pool" in train("run", *TINY, *env, "total_steps=100")
