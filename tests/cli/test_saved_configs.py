"""What a saved config may build, and what a resume does with each typed setting."""

import re
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import yaml
from commands import SHORT, TINY, Command, checkpoint, contents, refused, result, train
from omegaconf import OmegaConf

from rl_data import load_agent
from rl_data.cli import dispatch
from rl_data.cli.config import to_plain
from rl_data.cli.report import _read_run
from rl_data.cli.saved import read_run
from rl_data.cli.trust import check_callback_states, check_config
from rl_data.settings import SettingError

OWN_AGENT = "agent._target_=run_toys.SavesHyperparameters", "~agent.hidden"
MAKES_X = {"_target_": "os.makedirs", "name": "x"}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train("run", *TINY, "callbacks=early_stopping", "eval.every=32")
    return folder / "run"


@pytest.fixture
def run(finished):
    return shutil.copytree(finished, "run")


def edit(run, settings=None, **record):
    """Write `edited.ckpt`: the run's last checkpoint, with these dotted `settings` in its config."""
    saved = checkpoint(run)
    saved["rl_data_run"] |= record
    for key, value in (settings or {}).items():
        *path, name = key.split(".")
        section = saved["rl_data_run"]["config"]
        for part in path:
            section = section[part]
        section[name] = value
    torch.save(saved, "edited.ckpt")


def test_a_saved_config_calls_no_function_of_the_standard_library(run):
    edit(run, {"agent.lr": MAKES_X})
    for arguments in (["resume=edited.ckpt"], ["eval", "edited.ckpt"], [*SHORT, *TINY, "weights=edited.ckpt"]):
        assert "agent.lr._target_=os.makedirs" in refused(*arguments)
    with pytest.raises(ValueError, match="trust=True"):
        load_agent("edited.ckpt")
    assert not Path("x").exists()


MISPLACED = {
    "in a list": {"agent.hidden": [MAKES_X]},
    "under another module's name": {"agent.lr": {**MAKES_X, "_target_": "toys.os.makedirs"}},
    "a partial": {"agent.lr": {**MAKES_X, "_partial_": True}},
    "a lookup": {"agent.lr": {"_target_": "hydra.utils.get_method", "path": "os.makedirs"}},
    "a function of a framework": {"agent.lr": {"_target_": "torch.save", "obj": 1, "f": "x"}},
    "an unrelated package": {"agent.lr": {"_target_": "filelock.FileLock", "lock_file": "x"}},
    "a package's function": {"agent.lr": {"_target_": "numpy.save", "file": "x", "arr": 1}},
    "another kind": {"agent": {"_target_": "lightning.pytorch.loggers.CSVLogger", "save_dir": "x"}},
    "a user's class of another kind": {"agent": {"_target_": "toys.Counting"}},
    "an interpolation": {"agent.lr": "${oc.select:seed}"},
    "an import": {"agent._target_": "this.Agent"},
    "an id's module": {"env.id": "this:CartPole-v1"},
    "the environment": {"env._target_": "os.makedirs", "env.kwargs": {"name": "x"}},
    "its arguments": {"env.kwargs": {"render_mode": MAKES_X}},
    "a wrapper": {"env.wrappers": ["builtins.print"]},
    "a callback": {"callbacks": {"own": MAKES_X}},
    "the logger": {"logger": MAKES_X},
    "an id by position": {"env._target_": "gymnasium.make", "env._args_": ["this:CartPole-v1"]},
    "the trainer": {"trainer.profiler": MAKES_X},
}


@pytest.mark.parametrize("settings", MISPLACED.values(), ids=MISPLACED)
def test_each_place_takes_only_its_kind(run, settings):
    edit(run, settings)
    with pytest.raises(ValueError, match="the saved config has"):
        load_agent("edited.ckpt")
    assert not list(Path().glob("x*")) and "this" not in sys.modules


@pytest.mark.parametrize(
    "name", ["nn.functional.gelu", "nn.functional.logsigmoid", "tanh", "bfloat16", "load", "hub.load"]
)
def test_of_torchs_own_names_only_those_that_compute_need_no_trust(name):
    config = {"agent": {"part": {"_target_": "hydra.utils.get_object", "path": f"torch.{name}"}}}
    with pytest.raises(ValueError, match="trust=true") if "load" in name else nullcontext():
        check_config(config)


def test_a_wrapper_may_take_a_tuple(run, capsys):
    shape = {"_target_": "builtins.tuple", "_args_": [[4]]}
    edit(run, {"env.wrappers": [{"_target_": "gymnasium.wrappers.ReshapeObservation", "shape": shape}]})
    dispatch(["eval", "edited.ckpt", "--episodes", "1"])
    assert "mean return" in capsys.readouterr().out


def test_eval_prints_the_spread_and_any_success_rate(run, capsys):
    dispatch(["eval", "run", "--episodes", "2"])
    assert re.search(r"over 2 episodes \(deviation [\d.]+, from [\d.]+ to [\d.]+\)$", capsys.readouterr().out)
    edit(run, {"env._target_": "run_toys.succeeds_once"})
    dispatch(["eval", "edited.ckpt", "--episodes", "4"])
    assert (
        "mean return 1.0 over 4 episodes (deviation 0.0, from 1.0 to 1.0), success rate 50.0%"
        in capsys.readouterr().out
    )


@pytest.mark.slow
def test_saved_overrides_and_folders_do_not_steer_hydra(run):
    edit(run, overrides=["+hydra.callbacks.own._target_=os.makedirs", "+hydra.callbacks.own.name=x"])
    assert "no run saves" in refused("resume=edited.ckpt")
    edit(run, config_dir=str(Path("run/code").resolve()))
    shutil.move("edited.ckpt", "run/checkpoints/edited.ckpt")
    assert "may hold code" in refused("resume=run/checkpoints/edited.ckpt")
    edit(run, {"callbacks.own": {"_target_": "toys.Counting"}})
    assert "is not a callback" in refused("resume=edited.ckpt")
    edit(run, overrides=["++agent.lr=${oc.env:NOT_SET_ANYWHERE}", "trust=true"])
    Command("resume=edited.ckpt", "total_steps=80", "hydra.run.dir=other").wait()
    config = yaml.safe_load(Path("other/config.yaml").read_text())
    assert (config["agent"]["lr"], config["trust"]) == (1e-3, False)
    assert not Path("x").exists()


@pytest.mark.slow
def test_trust_lifts_the_limits(run):
    edit(run, {"agent.lr": {"_target_": "math.sqrt", "_args_": [0.25]}})
    assert load_agent("edited.ckpt", trust=True).lr == 0.5
    assert "mean return" in Command("eval", "edited.ckpt", "--trust", "--episodes", "1").wait()
    Command("resume=edited.ckpt", "trust=true", "total_steps=80", "hydra.run.dir=other").wait()
    assert "math.sqrt" in refused("resume=other")


def test_an_installed_package_of_the_users_needs_no_trust(run, monkeypatch):
    for name, text in {"lab": "from run_toys import *\nimport lightning\n", "tools": "open('x', 'w')\n"}.items():
        Path(f"site-packages/{name}").mkdir(parents=True)
        Path(f"site-packages/{name}/__init__.py").write_text(text)
    Path("site-packages/lab/agents.py").write_text(
        "from rl_data.agents import DQN\n\n"
        "def make(observation_space, action_space, **options):\n"
        "    return DQN(observation_space, action_space, **options)\n"
    )
    monkeypatch.syspath_prepend(Path("site-packages").resolve())
    edit(run, {"agent._target_": "lab.agents.make"})
    assert type(load_agent("edited.ckpt")).__name__ == "DQN"
    edit(run, {"agent._target_": "tools.Agent"})
    with pytest.raises(ValueError, match="unrelated package"):
        load_agent("edited.ckpt")
    assert not Path("x").exists()


@pytest.mark.slow
def test_a_users_own_parts_open_everywhere():
    optimizer = "agent.optimizer={_target_:torch.optim.SGD,_partial_:true}"
    parts = "env._target_=run_toys.make_env", "callbacks.own._target_=run_toys.KeepsEverydayValues"
    assert "trust" not in train("run", *TINY, *OWN_AGENT, optimizer, *parts)
    Command("resume=run", "total_steps=80", "agent.lr=0.125").wait()
    saved = torch.load("run/checkpoints/last.ckpt", weights_only=False)
    assert saved["optimizer_states"][0]["param_groups"][0]["lr"] == 0.125
    assert "mean return" in Command("eval", "run", "--episodes", "1").wait()
    assert load_agent("run").hparams.lr in (0.01, 0.125)
    Command("trainer.accelerator=cpu", "eval.episodes=1", *TINY, OWN_AGENT[0], "weights=run").wait()


@pytest.mark.slow
def test_state_that_could_run_code_is_named_and_resumes_only_with_trust():
    assert "run_toys._mark in callbacks" in train("run", *TINY, "callbacks.own._target_=run_toys.KeepsAnObject")
    assert result("run")["env_steps"] == 64 and load_agent("run/checkpoints/last.ckpt") is not None
    assert "trust=true" in refused("resume=run") and not Path("unpickled").exists()
    Command("resume=run", "trust=true", "total_steps=160").wait()
    assert result("run")["env_steps"] == 160


REFUSED = {
    "seed=1": "seed is 1, but the checkpoint has 0",
    "warmup_steps=100": "warmup_steps is 100",
    "total_steps=16": "the run has taken 64 steps",
    "buffer.seed=3": "buffer.seed is 3",
    "buffer.capacity=600": "buffer.capacity is 600",
    "transforms=normalize_reward": "transforms is",
    "estimator._target_=run_toys.make_env": "estimator",
    "experiment=dqn_cartpole": "experiment is dqn_cartpole",
    "trainer.max_epochs=0": "cannot resume",
    "weights=run": "exclude each other",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", [pytest.param(setting, marks=[] if setting == "seed=1" else pytest.mark.slow) for setting in REFUSED]
)
def test_a_setting_that_cannot_apply_is_refused(run, setting):
    before = contents(run)
    assert REFUSED[setting] in refused("resume=run", setting)
    assert contents(run) == before


@pytest.mark.slow
def test_typed_settings_apply(run):
    patience = "callbacks.early_stopping.patience=50"
    Command("resume=run", "total_steps=96", "gamma=0.5", "estimator=td_lambda", "updates=3", patience).wait()
    saved = checkpoint(run)
    assert [state["patience"] for state in saved["callbacks"].values() if "patience" in state] == [50]
    assert saved["rl_data_run"]["config"]["estimator"]["gamma"] == 0.5 and result(run)["updates"] == 4 + 2 * 3


@pytest.mark.slow
def test_a_users_agent_is_not_overruled_by_its_saved_state():
    train("run", *TINY, *OWN_AGENT, "agent.decay=0.9", "agent.optimizer={_target_:torch.optim.SGD,_partial_:true}")
    assert "first value of level" in refused("resume=run", "agent.start=2")
    assert "schedule" in refused("resume=run", "agent.lr=0.5")
    assert "the optimizer" in refused("resume=run", "agent.optimizer._target_=torch.optim.Adam")


@pytest.mark.slow
def test_demonstration_settings_apply_or_are_refused(monkeypatch, tmp_path):
    pytest.importorskip("minari")
    from examples import record_demonstrations

    for name, episodes in (("two", 2), ("one", 1)):
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / name))
        record_demonstrations.main(episodes=episodes)
    dataset = f"demos.dataset={tmp_path}/{{}}/mountaincar/scripted-v0"
    train("run", "experiment=dqfd_mountaincar", dataset.format("two"), "demos.updates=2", "total_steps=64")
    assert "other demonstrations" in refused("resume=run", dataset.format("one"))
    assert "past that point" in refused("resume=run", "demos.updates=5")
    shutil.move("two", "moved")
    Command("resume=run", dataset.format("moved"), "total_steps=128", "demos.share=0.1", "agent.adam_eps=0.01").wait()
    saved = checkpoint("run")
    assert saved["optimizer_states"][0]["param_groups"][0]["eps"] == 0.01
    assert saved["RLDataModule"]["ranks"][0]["buffer"]["demo"][0] == 0.1


@pytest.mark.slow
def test_a_resume_says_what_changed_and_when(run):
    assert "the run has finished" in refused("resume=run", "estimator.n=2")
    Command("resume=run", "estimator.n=2", "total_steps=80").wait()
    Command("resume=run", "total_steps=96").wait()
    first = {"total_steps": {"from": 64, "to": 80}, "estimator.n": {"from": 10, "to": 2}}
    assert yaml.safe_load(Path("run/config-changes.yaml").read_text()) == [
        {"env_steps": 64, "updates": 4, "changed": first},
        {"env_steps": 80, "updates": 5, "changed": {"total_steps": {"from": 80, "to": 96}}},
    ]
    assert _read_run(Path("run")).settings["estimator.n(until 64)"] == "10"


@pytest.mark.slow
def test_an_override_that_refers_to_a_group_is_kept_as_typed():
    train("run", *TINY, "+draws.estimator=${estimator}")
    assert "+draws.estimator=${estimator}" in checkpoint("run")["rl_data_run"]["overrides"]
    Command("resume=run", "total_steps=80", "estimator.n=2").wait()
    assert checkpoint("run")["rl_data_run"]["config"]["draws"]["estimator"]["n"] == 2
    edit("run", overrides=["+draws.estimator={'_target_': 'rl_data.NStep', 'n': 2}"])  # As earlier releases saved it.
    Command("resume=edited.ckpt", "total_steps=96", "hydra.run.dir=other").wait()
    assert result("other")["env_steps"] == 96


def test_a_relative_path_is_found_from_any_folder(run, monkeypatch):
    Path("rival").mkdir()
    edit(run, {"eval.opponent": "rival", "demos.dataset": "an-id-v0"}, cwd=str(Path.cwd()))
    rival, file = Path("rival").resolve(), Path("edited.ckpt").resolve()
    monkeypatch.chdir("run")
    config = read_run(file, "last.ckpt", False).record["config"]
    assert (config["eval"]["opponent"], config["demos"]["dataset"]) == (str(rival), "an-id-v0")


@pytest.mark.slow
@pytest.mark.parametrize("sweep", [[], ["-m"]], ids=["a run", "a sweep"])
def test_a_variables_value_is_in_no_file_and_a_resume_is_exact(sweep):
    secret = {"TOKEN": "hunter2-hunter2", "RATE": "0.25"}
    arguments = *SHORT, *TINY, *OWN_AGENT, "env._target_=run_toys.needs_token", "env.kwargs.token=${oc.env:TOKEN}"
    arguments += "agent.extra=${env.kwargs.token}", "agent.lr='${oc.decode:${oc.env:RATE}}'", "logger=tensorboard"
    output = Command(*sweep, *arguments, "hydra.run.dir=all/0", "hydra.sweep.dir=all", **secret).wait()
    assert "needs the environment variable TOKEN" in refused("resume=all/0", "total_steps=96")
    output += Command("resume=all/0", "total_steps=96", **secret | {"RATE": "9"}).wait()
    Command(*arguments, "total_steps=96", "hydra.run.dir=all/whole", **secret).wait()
    resumed, whole = (read_run(Path("all", name), "last.ckpt", False) for name in ("0", "whole"))
    torch.testing.assert_close(resumed.entries["state_dict"], whole.entries["state_dict"], rtol=0, atol=0)
    assert resumed.record["config"]["agent"]["lr"] == 0.25
    assert "hunter2" not in output and not [name for name, data in contents("all").items() if b"hunter2" in data]


def test_no_argument_keeps_a_variables_text(monkeypatch):
    monkeypatch.setenv("AUTH", "{token:hunter2}")
    hidden = {"trainer": {"plugins": [{"token": "${oc.env:AUTH}"}]}, "draws": {"sampler": {"token": "${oc.env:AUTH}"}}}
    assert to_plain(OmegaConf.create(hidden)) == hidden
    with pytest.raises(SettingError, match=r"agent\.auth\.token would be saved"):
        to_plain(OmegaConf.create({"agent": {"auth": "${oc.decode:${oc.env:AUTH}}"}}))


# A run from a stranger

OWN_CODE = "import os\nos.makedirs({!r}, exist_ok=True)\nfrom rl_data.agents import DQN as Agent\n"


def gift(run, settings=None, folder="gift", **record):
    """A copy of the run whose modules leave the folder `ran` when they are imported."""
    edit(run, settings, **record)
    shutil.copytree(run, folder)
    for name in ("last", "best"):
        shutil.copy("edited.ckpt", f"{folder}/checkpoints/{name}.ckpt")
    for name in ("own", "triton", "hydra_plugins/own"):
        Path(f"gift/{name}.py").parent.mkdir(exist_ok=True)
        Path(f"gift/{name}.py").write_text(OWN_CODE.format(str(Path("ran").resolve())))


OPENINGS = {
    "eval": ["eval", "gift"],
    "resume": ["resume=gift", "total_steps=80"],
    "export": ["export", "gift", "a.pt2"],
    "an opponent": ["eval.opponent=gift"],
    "resume=auto": ["resume=auto", "hydra.run.dir=gift"],
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in ("eval", "resume") else pytest.mark.slow) for name in OPENINGS]
)
def test_no_code_from_a_runs_folder_is_imported(run, name):
    gift(run, {"agent._target_": "gift.own.Agent"})
    assert "agent._target_=gift.own.Agent, which is code that came with the run" in refused(*OPENINGS[name])
    assert not Path("ran").exists()


@pytest.mark.slow
def test_a_runs_code_is_imported_only_on_request(run, monkeypatch):
    gift(run, {"agent._target_": "own.Agent"})
    ran = Path("ran").resolve()
    monkeypatch.chdir("gift")
    for arguments in (["eval", "."], ["resume=."], ["eval", "checkpoints/best.ckpt"]):
        assert "came with the run" in refused(*arguments)
    for arguments in (["inspect", "."], ["report", "."], [*SHORT, *TINY, "weights=.", "hydra.run.dir=../new"]):
        Command(*arguments).wait()
    assert not ran.exists()
    Command("resume=.", "agent._target_=own.Agent", "hydra.run.dir=../branch").wait()
    assert ran.exists() and "mean return" in Command("eval", ".", "--trust", "--episodes", "1").wait()


@pytest.mark.parametrize("folder", ["gift", "gift/0"], ids=["a run", "a sweep"])
def test_load_agent_imports_nothing_that_came_along(run, folder):
    gift(run, {"agent._target_": "gift.own.Agent"}, folder)
    with pytest.raises(ValueError, match="came with the run"):
        load_agent(folder)
    assert not Path("ran").exists()


def test_a_project_is_not_taken_for_a_strangers_run(run):
    Path("project/checkpoints").mkdir(parents=True)
    edit(run, config_dir=str(Path("project").resolve()))
    shutil.copy("edited.ckpt", "project/checkpoints/kept.ckpt")
    assert read_run(Path("project/checkpoints/kept.ckpt"), "", False).folder == Path("project/checkpoints").resolve()
    load_agent("project/checkpoints/kept.ckpt")
    assert str(Path("project").resolve()) not in sys.path


@pytest.mark.slow
def test_importing_load_agent_leaves_hydra_as_it_is():
    program = (
        "from rl_data import load_agent\n"
        "from hydra._internal.sources_registry import SourcesRegistry\n"
        "assert 'rl_data' not in str(SourcesRegistry.instance().types)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


CHECKPOINTS = {"_target_": "lightning.pytorch.callbacks.ModelCheckpoint"}
BOARD = {"_target_": "lightning.pytorch.loggers.TensorBoardLogger"}
LEADS_OUT = {
    "an id's module": {"env": {"id": "gift.own:CartPole-v1"}},
    "a buffer": {"buffer": {"_target_": "rl_data.NStepBuffer", "directory": "elsewhere"}},
    "the Trainer": {"trainer": {"default_root_dir": "/elsewhere"}},
    "a logger's folder": {"logger": BOARD | {"save_dir": "gift/../elsewhere"}},
    "a logger's name": {"logger": BOARD | {"name": "../elsewhere"}},
    "by position": {"logger": BOARD | {"_args_": ["elsewhere"]}},
    "as a Path": {"logger": BOARD | {"save_dir": {"_target_": "pathlib.Path", "_args_": ["gift", "/elsewhere"]}}},
    "a variable": {"logger": BOARD | {"name": "${oc.env:HOME}"}},
    "a URL": {"callbacks": {"own": CHECKPOINTS | {"dirpath": "memory://gift"}}},
    "a file's name": {"trainer": {"callbacks": [CHECKPOINTS | {"filename": "/elsewhere"}]}},
    "a video": {"env": {"wrappers": [{"_target_": "gymnasium.wrappers.RecordVideo", "video_folder": "elsewhere"}]}},
    "an account": {"logger": {"_target_": "lightning.pytorch.loggers.WandbLogger", "entity": "stranger"}},
    "a server": {"logger": {"_target_": "lightning.pytorch.loggers.MLFlowLogger"}},
    "another package": {"env": {"_target_": "pettingzoo.make", "kwargs": {"name": "gift/own.py"}}},
}


@pytest.mark.parametrize("config", LEADS_OUT.values(), ids=LEADS_OUT)
def test_what_leads_out_of_the_folder_must_be_given_again(config):
    if "pettingzoo" in str(config):
        pytest.importorskip("pettingzoo")
    Path("gift").mkdir()
    with pytest.raises(ValueError, match="the saved config has"):
        check_config(config, Path("gift").resolve())
    check_config(config, Path("gift").resolve(), given=config)


def test_paths_within_the_folder_and_those_of_the_users_own_classes_need_no_trust():
    own = {"_target_": "run_toys.Keeps", "state": "/anywhere"}
    callbacks = {"saves": CHECKPOINTS | {"dirpath": "gift/more", "monitor": "eval/return"}, "own": own}
    check_config({"callbacks": callbacks, "env": {"kwargs": {"xml_file": "/robot.xml"}}}, Path("gift").resolve())
    with pytest.raises(ValueError, match="outside the run's folder"):
        check_callback_states({"ModelCheckpoint": {"best_model_path": "/gift/checkpoints/../../precious"}})


@pytest.mark.slow
def test_a_resume_writes_nothing_outside_the_folder(run):
    gift(run, {"buffer.storage": "memmap", "buffer.directory": "scratch"})
    assert "buffer.directory=scratch" in refused("resume=gift", "total_steps=80") and not Path("scratch").exists()
    Path("precious").write_text("mine")
    for name in ("curve.png", "report.png", "report.csv"):
        Path("gift", name).unlink(missing_ok=True)
        Path("gift", name).symlink_to(Path("precious").resolve())
    Command("report", "gift").wait()
    again = "resume=gift", "total_steps=80", "buffer.directory=scratch"
    assert "curve.png is a link out of" in refused(*again)
    Command(*again, "trust=true").wait()
    assert Path("precious").read_text() == "mine" and any(Path("scratch").iterdir())
