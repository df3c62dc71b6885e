"""Ray itself, and DDP across nodes, on machines that are network namespaces with no route out."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from actor_toys import check_replay, diaries
from commands import ROOT, SHORT, checkpoint, metrics, result, wait_for
from isolation import SUPPORT, machines

from benchmarks.namespaces import start_cluster
from rl_data import NStepBuffer
from rl_data.lightning.checkpoint import find_state

pytestmark = pytest.mark.slow
TRAIN = [sys.executable, str(ROOT / "train.py")]
QUIET = [*SHORT, "trainer.enable_progress_bar=false", "eval.every=0"]
ON_DIARY = ["+env._target_=actor_toys.Diary", "agent.normalize_obs=true", "warmup_steps=0", "updates=1"]


def start(machine, *command, **options):
    log = Path(f"{machine.address}.log")
    with log.open("w") as file:
        process = machine.start(*command, stdout=file, stderr=subprocess.STDOUT, **options)
    return process, log


def finish(process, log, code=0):
    assert process.wait(300) == code, log.read_text()
    return log.read_text()


def until(condition, process, log):
    wait_for(lambda: process.poll() is not None or condition())
    assert process.poll() is None, log.read_text()


def saved_buffer(folder, rank=0):
    buffer = NStepBuffer(200_000)
    buffer.load_state_dict(find_state(checkpoint(folder))["ranks"][rank]["buffer"])
    return buffer


def attempts_to_leave(machine):
    """The kernel's count of packets and connections for which there was no route."""
    text = machine.run("cat", "/proc/net/snmp")
    names, counts = (line.split() for line in text.splitlines() if line.startswith("Ip:"))
    over_ipv6 = re.findall(r"Ip6OutNoRoutes\s+(\d+)", machine.run("sh", "-c", "cat /proc/net/snmp6 || true"))
    return sum(map(int, [counts[names.index("OutNoRoutes")], *over_ipv6]))


def test_a_local_ray_replaces_actors_stays_on_loopback_and_leaves_nothing():
    with machines() as (machine,):
        assert not machine.run("ip", "route")
        found = json.loads(machine.run(sys.executable, str(SUPPORT / "ray_script.py"), timeout=300).splitlines()[-1])
        assert not machine.processes() and not found["children"]
        assert attempts_to_leave(machine) == 0
    told = re.findall(r"Actor \d (\w+)\. It is replaced", " ".join(found["told"]))
    assert sorted(told) == ["died", "hangs"]
    assert found["short"] <= 2 + 2 and found["steps"][0] == found["steps"][1] and found["evaluated"] >= 1
    assert len(found["listening"]) > 4 and all("127.0.0.1" in address for address in found["listening"])


def test_sigterm_to_every_process_saves_and_a_resume_has_other_actors():
    arguments = *QUIET, *ON_DIARY, "+env.kwargs.seconds=0.005", "num_envs=2", "total_steps=100_000", "hydra.run.dir=run"
    with machines() as (machine,):
        run = start(machine, *TRAIN, *arguments, "actors=2")
        until(lambda: Path("run/checkpoints/last.ckpt").exists() and len(diaries()) > 50, *run)
        for process in machine.processes():
            process.send_signal(signal.SIGTERM)
        output = finish(*run, code=143)
        assert "Stopped and saved" in output and "replaced" not in output and not machine.processes()
        steps = len(saved_buffer("run"))
        assert steps > 200
        finish(*start(machine, *TRAIN, "resume=run", "actors=1", f"total_steps={steps + 160}"))
        assert not machine.processes()
    buffer = saved_buffer("run")
    assert check_replay(buffer)[1] <= 2 * 2 and len(buffer) == steps + 160 == result("run")["env_steps"]


def test_two_nodes_train_one_run_and_one_is_killed():
    arguments = *QUIET, *ON_DIARY, "+env.kwargs.seconds=0.01", f"+env.kwargs.folder={os.getcwd()}", "hydra.run.dir=run"
    with machines(2) as (head, node):
        address = start_cluster(head, node, 2, 1)
        sizes = "actors=2", "num_envs=4", "total_steps=2560", "ray.max_lag=1000"
        run = start(head, *TRAIN, *arguments, *sizes, f"ray.address={address}")
        until(lambda: sum(step[4] == node.identity for steps in diaries().values() for step in steps) > 300, *run)
        node.kill_all()
        output = finish(*run)
    assert re.search(r"Actor \d died. It is replaced", output), output
    buffer = saved_buffer("run")
    lengths, short = check_replay(buffer)
    assert short <= 4 + 2 and len(buffer) == 2560 and result("run")["updates"] == 2560 // 32
    written = diaries()
    assert sum(length for episode, length in lengths.items() if written[episode][0][4] == node.identity) > 250
    assert {written[episode][0][4] for episode in lengths} == {head.identity, node.identity}


def test_ddp_on_two_nodes_by_the_recipe_in_the_docs_with_actors_for_each_rank():
    (recipe,) = re.findall(
        r"^.*torchrun --nnodes 2 .*\\\n.*$", (ROOT / "docs/how-to/clusters.md").read_text(), re.MULTILINE
    )
    recipe = re.sub(r"(per-node |devices=)4", r"\g<1>1", recipe.replace("\\\n", ""))
    recipe = recipe.replace("torchrun", f"{sys.executable} -m torch.distributed.run").replace("train.py", TRAIN[1])
    watch = "+callbacks.watch._target_=toys.Fingerprint"
    more = [*QUIET, "+env._target_=actor_toys.Diary", "num_envs=2", "collect_steps=16", "total_steps=256", "passes=2"]
    command = f"{recipe} {shlex.join([*more, watch, 'actors=1', 'hydra.run.dir=run'])}"
    with machines(2) as nodes:
        places = [{"NODE": str(number), "FIRST_NODE": nodes[0].address} for number in range(2)]
        runs = [start(node, "sh", "-c", command, env=place) for node, place in zip(nodes, places, strict=True)]
        for run in runs:
            finish(*run)
        assert not any(node.processes() for node in nodes)
    ranks = [torch.load(f"rank{rank}.pt") for rank in range(2)]
    torch.testing.assert_close(ranks[0]["weights"], ranks[1]["weights"], rtol=0, atol=0)
    assert ranks[0]["updates"] == ranks[1]["updates"] == 8 and result("run")["env_steps"] == 256
    written = diaries()
    for rank, node in zip(ranks, nodes, strict=True):
        assert {written[episode][0][4] for episode in rank["obs"][:, 0].long().tolist()} == {node.identity}
    assert any(row["actors/lag"] for row in metrics("run"))
