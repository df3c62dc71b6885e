"""What earlier releases stored opens, and goes on with the rows that they would have served."""

import io
import json
import math
import multiprocessing
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import scripted
import torch
from commands import Command, checkpoint, metrics, result

import rl_data
from rl_data import load_agent
from rl_data.formats import FORMAT_VERSION

VERSIONS = sorted(int(path.name.removeprefix("format")) for path in scripted.FOLDER.glob("format*") if path.is_dir())
COMPUTED = {"returns", "discount", "advantage", "value", "state", "weight", "latent"}  # The rest is exact.
every_version = pytest.mark.parametrize("version", VERSIONS)


def cases(fixtures):
    return [
        (version, name)
        for version in VERSIONS
        for name, each in fixtures.items()
        if each.since <= version <= each.until
    ]


every_run = pytest.mark.parametrize("version, name", cases(scripted.RUNS))


def assert_serves_as_recorded(served, path, exact=True):
    """Hover's own arithmetic differs in its last bits between processors, so its floats are not `exact`."""
    recorded = np.load(path)
    assert max(len(shapes) for name, shapes in recorded.items() if name.endswith(".shapes")) >= 8
    for name, expected in recorded.items():
        if expected.dtype.kind == "f" and (not exact or COMPUTED.intersection(name.split("."))):
            np.testing.assert_allclose(served[name], expected, rtol=1e-4, atol=1e-5, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(served[name], expected, err_msg=name, strict=True)


def saved_in(path, name="last"):
    return checkpoint(path, name) if Path(path).is_dir() else torch.load(path, "cpu", weights_only=True)


@pytest.mark.parametrize("version, name", cases(scripted.BUFFERS))
def test_a_saved_buffer_goes_on_with_the_same_rows(version, name):
    assert_serves_as_recorded(scripted.go_on_with_buffer(version, name), scripted.record_path(version, name))


@pytest.mark.parametrize("version, name", [case for case in cases(scripted.BUFFERS) if case[0] > 1])
def test_a_pickled_buffer_goes_on_with_the_same_rows(version, name):
    served = scripted.go_on_with_buffer(version, name, pickled=True)
    assert_serves_as_recorded(served, scripted.record_path(version, name))


@pytest.mark.slow
@every_run
def test_a_run_goes_on_with_the_same_rows(version, name):
    if "demos.dataset" in scripted.RUNS[name].overrides:
        pytest.importorskip("minari")
    output = scripted.go_on(multiprocessing.get_context("forkserver"), version, name)
    warning = scripted.RUNS[name].warning
    assert warning in output if warning else "Warning" not in output
    for rank in range(scripted.RUNS[name].ranks):
        exact = "env=hover" not in scripted.RUNS[name].overrides
        assert_serves_as_recorded(np.load(f"served{rank}.npz"), scripted.record_path(version, name, rank), exact)
    assert result("run")["env_steps"] >= 192 or name == "offline"
    if scripted.RUNS[name].whole_folder:
        before = metrics(scripted.fixture_path(version, name) / "run")
        steps = [float(row["env_steps"]) for row in metrics("run") if row["env_steps"]]
        assert {float(row["env_steps"]) for row in before if row["env_steps"]} < set(steps)
        assert steps == sorted(steps)


@every_run
def test_load_agent_gives_the_saved_weights(version, name):
    path = scripted.copy_here(version, name)
    agent = load_agent(path)
    assert type(agent).__name__ == scripted.RUNS[name].agent.rpartition(".")[2]
    torch.testing.assert_close(agent.state_dict(), saved_in(path, "best")["state_dict"], rtol=0, atol=0)


@pytest.mark.slow
@every_run
def test_eval_and_weights_open_it(version, name):
    if "demos.dataset" in scripted.RUNS[name].overrides:
        pytest.importorskip("minari")
    path = scripted.copy_here(version, name)
    if name == "normalized":  # Its statistics were never saved.
        assert "NormalizeObservation keeps" in Command("eval", path).wait(1)
        return
    score = re.search(r"mean return (\S+) over 2 episodes", Command("eval", path, "--episodes", "2").wait())
    assert math.isfinite(float(score[1]))
    if name == "draws":  # Its agent has no learning rate to set, so a new run would move its weights.
        return
    if scripted.RUNS[name].until < FORMAT_VERSION:
        return

    saved = saved_in(path, "best")
    run = saved["rl_data_run"]
    typed = [text for text in run["overrides"] if not re.match(r"\W*(trainer|agent\.)", text)]
    # A new run takes today's defaults, which may give a network of another shape.
    agent = {**run["config"]["agent"], "lr": 1e-30}
    typed += [f"++agent.{key}={json.dumps(value)}" for key, value in agent.items() if key != "_target_"]
    Command(*typed, "trainer.accelerator=cpu", f"weights={path}", "hydra.run.dir=new").wait()
    # Statistics and target networks move on, even at that learning rate.
    for key, weight in checkpoint("new")["state_dict"].items():
        if not re.search("normalizer|target", key):
            torch.testing.assert_close(weight, saved["state_dict"][key], msg=key)


@pytest.mark.slow
@every_version
def test_report_reads_a_run_folder(version):
    scripted.copy_here(version, "folder")
    score = result("run")["eval_return"]
    assert f"{score:.1f}" in Command("report", ".").wait()
    assert Path("report.png").stat().st_size


@pytest.mark.slow
def test_report_groups_an_old_run_with_its_resumed_copy_and_a_new_seed():
    scripted.copy_here(2, "folder")
    shutil.copytree("run", "copy")
    Command("resume=copy").wait()
    Command(*checkpoint("run")["rl_data_run"]["overrides"], "seed=5", "hydra.run.dir=new").wait()
    assert re.search(r"all runs +3 ", Command("report", ".").wait())


@pytest.mark.slow
def test_a_best_score_in_scaled_rewards_is_set_aside():
    scripted.copy_here(2, "folder")
    saved = checkpoint("run")
    saved["rl_data_run"]["config"]["env"]["wrappers"] = ["gymnasium.wrappers.NormalizeReward"]
    torch.save(saved, "run/checkpoints/last.ckpt")
    Command("resume=run").wait()
    assert Path("run/earlier-runs/1/checkpoints/best.ckpt").exists()


def test_the_first_fixtures_hold_what_their_names_say():
    def ranks(name):
        return torch.load(scripted.fixture_path(1, name) / "last.ckpt", weights_only=True)["RLDataModule"]["ranks"]

    assert len(ranks("background")[0]["loop"]["source"]["ready"]) == 8
    assert len(ranks("mid_round")[0]["queue"]) == 3
    assert ranks("mid_pass")[0]["loop"]["position"]["batches_left"] == 3
    assert ranks("demonstrations")[0]["buffer"]["demos"]
    assert len(ranks("two_ranks")) == 2
    assert len(list(scripted.fixture_path(1, "memmap").glob("run/buffer/*.bin"))) == 1


def test_the_second_fixtures_hold_what_their_names_say():
    def saved(name):
        return saved_in(scripted.copy_here(2, name))["RLDataModule"]["ranks"][0]

    assert len(saved("mid_round")["queue"]) == 3
    assert saved("unseen")["unseen_obs"]["steps"]
    assert saved("device_agent")["priorities"]
    assert saved("device_sequences")["buffer"]["on_device"]
    assert saved("device_sequences")["buffer"]["live"]["states"]
    assert saved("device_ppo")["loop"]["random"]["device_type"] == "sim"
    assert "digest" in saved("offline")["buffer"]["demos"]["store"]


class OwnBuffer(rl_data.NStepBuffer):
    def __init__(self, label):
        super().__init__(24, Listener(), seed=0)
        self.label = label


class Listener(rl_data.Recent):
    heard = 0

    def __init__(self):
        super().__init__(4)

    def added(self, index):
        self.heard += len(index)


@pytest.mark.parametrize("name", scripted.BUFFERS)
def test_a_pickle_of_today_names_only_public_classes_and_goes_on_with_the_same_rows(name):
    named = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("rl_data"):
                named.add(name)
            return super().find_class(module, name)

    buffer = scripted.fill_buffer(name)
    twin = Unpickler(io.BytesIO(pickle.dumps(buffer))).load()
    assert type(buffer).__name__ in named <= set(rl_data.__all__)
    served = [scripted.draw_and_add(each, range(23, 40), scripted.BUFFERS[name].pixels) for each in (buffer, twin)]
    np.testing.assert_equal(*served)


def test_a_pickle_keeps_a_subclass_and_its_sampler_as_they_are():
    buffer = OwnBuffer("mine")
    scripted.add_steps(buffer, range(15), pixels=False)
    twin = pickle.loads(pickle.dumps(buffer))
    assert (type(twin), twin.label, len(twin), twin.sampler.heard) == (OwnBuffer, "mine", 24, 30)
