"""Opening a stranger's run runs none of their code, and writes nowhere else."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from commands import SHORT, TINY, Command, checkpoint, contents, refused, train

from rl_data import SettingError, load_agent
from rl_data.cli.trust import check_config

pytestmark = pytest.mark.slow
# Modules that Python, Hydra, torch or Lightning would import if they found them, and one that a config may name.
TRAPS = ("own", "triton", "sitecustomize", "hydra_plugins/own", "torchvision/__init__", "tensorboardX")


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("honest")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train("run", *TINY)
    return folder / "run"


@pytest.fixture
def gift(honest, tmp_path):
    """A run whose modules each leave the folder `home/ran` when they are imported."""
    folder = shutil.copytree(honest, tmp_path / "home/gift")
    code = f"import os\nos.makedirs({str(folder.parent / 'ran')!r})\nfrom rl_data.agents import DQN as Agent\n"
    for name in TRAPS:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.py").write_text(code)
    (folder.parent / "precious").write_text("mine")
    return folder


def rewrite(run, path, change):
    saved = checkpoint(run)
    change(saved["rl_data_run"]["config"])
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(saved, path)


def test_no_command_runs_its_code_or_writes_outside_it(gift, monkeypatch):
    monkeypatch.chdir(gift)
    commands = "eval . --episodes 1", "inspect .", "resume=. total_steps=80", "export ."
    for command in commands:
        if command == "export .":
            for name in ("policy.pt2", "policy.onnx", "report.png", "report.csv"):
                Path(name).symlink_to("../precious")
        Command(*command.split()).wait()
    Command("report", ".").wait()
    Command("-m", *SHORT, *TINY, "weights=.", "hydra.sweep.dir=sweep").wait()
    load_agent(".")
    assert {path.name for path in gift.parent.iterdir()} == {"gift", "precious"}
    assert contents(gift.parent)[Path("precious")] == b"mine" and not Path("policy.pt2").is_symlink()


@pytest.mark.parametrize("opponent", ["rival.ckpt", "rival/checkpoints/best.ckpt"])
def test_nor_does_the_opponent_that_it_names(gift, opponent, monkeypatch):
    rewrite(gift, gift / opponent, lambda config: config["agent"].update(_target_="own.Agent"))
    for name in ("best", "last"):
        rewrite(gift, gift / f"checkpoints/{name}.ckpt", lambda config: config["eval"].update(opponent=opponent))
    monkeypatch.chdir(gift)
    for command in ("eval .", "resume=. total_steps=80"):
        assert "own.Agent, which is code that came with the run" in refused(*command.split())
    assert not (gift.parent / "ran").exists()


def test_an_import_in_a_docstring_does_not_make_a_package_one_for_rl(monkeypatch):
    Path("site-packages").mkdir()
    Path("site-packages/janitor.py").write_text('"""For example:\n\nimport torch\n"""\n')
    monkeypatch.syspath_prepend(Path("site-packages").resolve())
    with pytest.raises(SettingError, match="unrelated package"):
        check_config({"agent": {"_target_": "janitor.Agent"}})
    assert "janitor" not in sys.modules
