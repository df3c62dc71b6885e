"""A memmap checkpoint names its file, yet later writes do not reach it, and a kill leaves no file behind."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from rl_data import Draw, NStep, NStepBuffer

STEPS = 6


def filled(directory="steps"):
    buffer = NStepBuffer(8, storage="memmap", directory=directory)
    for t in range(STEPS):
        buffer.add([[1000.0 + t]], [0], [1.0], [[1001.0 + t]], [False], [False], z=np.zeros(1, np.float32))
    return buffer


def write_z(buffer, value):
    assert buffer.write(torch.arange(STEPS), {"z": torch.full((STEPS,), value)}) == STEPS


def loaded(file, **options):
    buffer = NStepBuffer(8, **options)
    buffer.load_state_dict(torch.load(file))
    return buffer


def served_z(buffer):
    return buffer.draw(Draw(64, NStep(1, gamma=0.9))).extras["z"].unique().tolist()


@pytest.mark.parametrize(
    "options",
    [{"storage": "memmap", "directory": "steps"}, {"storage": "ram"}, {"storage": "device"}, {"compress": True}],
    ids=str,
)
def test_each_checkpoint_has_the_extras_of_its_own_time(options):
    buffer = filled()
    for z in (0.0, 1.0, 2.0):
        torch.save(buffer.state_dict(), f"{z}.pt")
        write_z(buffer, z + 1)
    del buffer
    for z in (0.0, 2.0, 1.0):
        assert served_z(loaded(f"{z}.pt", **options)) == [z]


def test_a_changed_observation_is_refused_after_a_write_to_every_row():
    buffer = filled()
    write_z(buffer, 1.0)
    torch.save(buffer.state_dict(), "saved.pt")
    obs = next(buffer.episodes())["observations"][3]
    [file] = Path("steps").glob("*.bin")
    file.write_bytes(file.read_bytes().replace(obs.tobytes(), (obs + 50).tobytes()))
    with pytest.raises(ValueError, match="is damaged: 1 steps"):
        loaded("saved.pt")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_process_leaves_only_the_files_that_a_checkpoint_names():
    alive = filled()
    if (child := os.fork()) == 0:
        try:
            saved, _unsaved = filled(), filled()
            torch.save(saved.state_dict(), "saved.pt")
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    assert len(list(Path("steps").glob("*.bin"))) == 3
    later = filled()
    assert served_z(alive) == served_z(later) == served_z(loaded("saved.pt")) == [0.0]
    assert len(list(Path("steps").glob("*.bin"))) == 3
    del alive, later
    named = Path(torch.load("saved.pt")["live"]["store"]["file"])
    assert {path.name for path in Path("steps").iterdir()} == {named.name, named.with_suffix(".lock").name}
