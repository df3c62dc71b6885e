"""Runs the command line. Processes fork from a server that has done the slow imports once."""

import csv
import json
import multiprocessing
import os
import re
import socket
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
SHORT = ["trainer.accelerator=cpu", "eval.episodes=2", "agent.hidden=[8]"]
TINY = ["total_steps=64", "warmup_steps=0", "num_envs=2", "updates=1", "batch_size=8", "buffer.capacity=500"]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["preload"])


def _child(arguments, environment, folder, log):
    from rl_data.cli import main

    os.setsid()
    os.chdir(folder)
    os.environ.update(environment)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = ["rl-data", *arguments]
    main()


class Command:
    """The command line in a process of its own. `wait` checks its exit code and returns its output."""

    _count = 0  # Private, or a pool would refuse every test module that imports this one.

    def __init__(self, *arguments, **environment):
        Command._count += 1
        self.log = Path(f"command{Command._count}.log").resolve()
        self.process = _context.Process(target=_child, args=(arguments, environment, os.getcwd(), self.log))
        self.process.start()

    def wait(self, code=0):
        self.process.join(300)
        self.process.kill()
        output = self.log.read_text()
        assert self.process.exitcode == code or (code is None and self.process.exitcode), output
        return output


def train(folder, *arguments, code=0):
    """Run a small training command in `folder`, and return its output."""
    return Command(*SHORT, *arguments, f"hydra.run.dir={folder}").wait(code)


def printed(capsys):
    """The figures that an example prints, each as `name: number`."""
    return {name: float(number) for name, number in re.findall(r"^(.+): (-?[\d.]+)$", capsys.readouterr().out, re.M)}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def ranks(folder, *arguments):
    """Two processes, started as torchrun would."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    arguments = *SHORT, "trainer=ddp", "trainer.devices=2", *arguments, f"hydra.run.dir={folder}"
    return [Command(*arguments, **shared, RANK=rank, LOCAL_RANK=rank) for rank in "01"]


def train_on_two_ranks(folder, *arguments):
    """What each rank printed. Both must succeed."""
    return [rank.wait() for rank in ranks(folder, *arguments)]


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def metrics(folder):
    path = Path(folder) / "metrics.csv"
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def result(folder):
    return json.loads((Path(folder) / "result.json").read_text())


def checkpoint(folder, name="last"):
    return torch.load(Path(folder) / f"checkpoints/{name}.ckpt", weights_only=True)


def assert_same_weights(first, second):
    torch.testing.assert_close(checkpoint(first)["state_dict"], checkpoint(second)["state_dict"], rtol=0, atol=0)


def contents(folder):
    """The bytes of every file under `folder`, by relative path."""
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def damage(path):
    """Overwrite 3 kB in the middle."""
    data = bytearray(Path(path).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 3000] = b"\x55" * 3000
    Path(path).write_bytes(data)


def refused(*arguments, **environment):
    """The one line that a command fails with."""
    output = Command(*arguments, **environment).wait(1)
    assert "Traceback" not in output, output
    return output
