"""Opens a saved run: finds its checkpoint, reads its config, and rebuilds its agent."""

import contextlib
import os
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import lightning as L

from rl_data.agents import Agent
from rl_data.agents.saving import SPACE_NAMES, SPACES_KEY, check_spaces, constructor_spaces_in
from rl_data.cli import from_python
from rl_data.cli import trust as checks
from rl_data.cli.arguments import key_of
from rl_data.cli.build import Builder
from rl_data.cli.config import typed
from rl_data.cli.from_python import GIVE_AGENT, MakeAgent
from rl_data.cli.imports import locate
from rl_data.collect import spaces
from rl_data.collect.config import agent_spaces
from rl_data.collect.envs import EnvRecipe, VectorEnvAdapter
from rl_data.formats import check_version
from rl_data.lightning import checkpoint
from rl_data.lightning.checkpoint import ORIGIN_KEY, RUN_KEY
from rl_data.lightning.run.folder import folder_of
from rl_data.lightning.stubs import Stub, stub_trainer
from rl_data.migrations import format1, format2
from rl_data.protocols import State
from rl_data.settings import SettingError

EnvSource = str | Callable[[], Any]
_WEIGHTS_AND_RUN = ("state_dict", RUN_KEY, ORIGIN_KEY, SPACES_KEY, "global_step", "epoch")
_OPPONENTS = ("none", "random")
_RELATIVE_PATHS = (("demos", "dataset"), ("eval", "opponent"), ("buffer", "directory"))  # Relative to the run's cwd.


def load_agent(
    path: str | Path, *, agent: MakeAgent | None = None, env: EnvSource | None = None, trust: bool = False
) -> Any:
    """Load a checkpoint's agent, on the CPU and in eval mode. The run may be from the command line or from Python.

    Args:
        path: a checkpoint, or a run folder for its `best.ckpt`.
        agent: for a checkpoint from Python, the agent's class, if the one that it names cannot be imported; or a
            function that builds the agent. It gets the spaces and the saved hyperparameters that it takes.
        env: a Gymnasium id or a function that makes the environment, for a checkpoint that holds no spaces.
        trust: build whatever the checkpoint names, also from code in the run's own folder.
    """
    return open_run(Path(path), ("agent",), trust, agent=agent, env=env).agent


def find_opponent(builder: Builder, name: str | None, trust: bool, named_by: Path | None) -> None:
    """Set the builder's opponent: `random`, `none`, or the agent of the run or checkpoint of that `name`.

    `named_by` is the folder of the saved run that is being opened, whose code the opponent may not import either.
    """
    if name is None or name in _OPPONENTS:
        builder.opponent = "random" if name == "random" else None
    elif not Path(str(name)).expanduser().exists():
        raise SettingError(f"the opponent must be random, a run folder or a checkpoint, and {name} does not exist")
    else:
        builder.opponent = open_run(Path(name), ("agent",), trust, named_by=named_by).player()


def checkpoint_in(path: Path, default: str) -> Path:
    """The checkpoint that `path` means: that file, or a folder's only checkpoint, `default` or else `last.ckpt`."""
    path = path.expanduser()
    run = folder_of(path)  # `checkpoints` may be a link to another disk, so that part is not resolved.
    path = run.resolve() / path.relative_to(run) if run else path.resolve()
    if not path.is_dir():
        return path
    folder = path / "checkpoints" if (path / "checkpoints").is_dir() else path
    found = list(folder.glob("*.ckpt"))
    if len(found) == 1:
        return found[0]
    return folder / default if (folder / default).exists() else folder / "last.ckpt"


@dataclass
class SavedRun:
    """A checkpoint that has been read.

    Attributes:
        path: the file.
        folder: the folder that came with the file. Without trust, no code in it is imported.
        entries: those that were read. They include the weights, as `state_dict`.
        record: the run's config and overrides.
        trusted: whether it may run any code.
    """

    path: Path
    folder: Path | None
    entries: State
    record: State
    trusted: bool

    @property
    def is_from_python(self) -> bool:
        """Whether it has no config of its own, so that `record` holds the defaults."""
        return RUN_KEY not in self.entries

    def import_from_config_dir(self, named_by: Path | None = None) -> str | None:
        """Add the run's `--config-dir` to `sys.path`, and return that folder."""
        config_dir: str | None = self.record["config_dir"]
        if config_dir and config_dir not in sys.path:
            if not self.trusted:
                checks.check_config_dir(config_dir, self.folder, named_by)
            sys.path.append(config_dir)
        return config_dir


def read_run(named: Path, default: str, trust: bool) -> SavedRun:
    """Read the checkpoint that `checkpoint_in` finds."""
    path = checkpoint_in(named, default)
    saved = checkpoint.read(path, _WEIGHTS_AND_RUN, trust)
    folder = _accompanying_folder(named.expanduser(), path)
    if RUN_KEY not in saved:
        saved = checkpoint.read(path, trust=trust)  # The agent's `on_load_checkpoint` may need any entry.
        return SavedRun(path, folder, saved, from_python.record_of(saved), trust)
    check_version(saved[RUN_KEY]["format"])
    record = format2.upgrade_config(format1.upgrade_config(saved[RUN_KEY]))
    for section, name in _RELATIVE_PATHS if record.get("cwd", os.getcwd()) != os.getcwd() else ():
        value = record["config"][section].get(name)
        if value and value not in _OPPONENTS and os.path.exists(Path(record["cwd"], value)):
            record["config"][section][name] = str(Path(record["cwd"], value))
    return SavedRun(path, folder, saved, record, trust)


def _accompanying_folder(named: Path, checkpoint: Path) -> Path | None:
    """The folder that a stranger may have sent with a checkpoint. None for a lone file in the working folder."""
    run = folder_of(checkpoint)
    if run and (named.resolve() == run or (run / "metrics.csv").exists()):
        return run
    return None if not named.is_dir() and Path.cwd().is_relative_to(checkpoint.parent) else checkpoint.parent


def load_weights(agent: L.LightningModule, present: spaces.Spaces, path: Path, trust: bool, check_config: bool) -> None:
    """Load only the weights. With `check_config`, refuse a checkpoint whose config is plainly malicious."""
    saved = checkpoint.read(checkpoint_in(path, "best.ckpt"), _WEIGHTS_AND_RUN, trust)
    if check_config and not trust and RUN_KEY in saved:
        checks.check_config(saved[RUN_KEY]["config"], built=())
    checkpoint.check_spaces(saved, present)
    if isinstance(agent, Agent):
        check_spaces(saved, agent.hparams, agent.observation_space, agent.action_space)
    _load_state_dict(agent, saved, path)


@dataclass
class OpenedRun:
    """A `saved` run, with its `builder`, its `agent`, and the `spaces` that the agent was trained in, if known."""

    saved: SavedRun
    builder: Builder
    agent: L.LightningModule
    spaces: spaces.Spaces | None

    def player(self) -> L.LightningModule:
        """The agent, whose `act` can read how far its run had come. Older checkpoints count as finished."""
        entries = self.saved.entries
        progress = checkpoint.origin_of(entries).get("progress", {"progress": 1.0, "warming_up": False})
        named_spaces = dict(zip(SPACE_NAMES, self.spaces or (), strict=False))
        trainer = stub_trainer(Stub(**progress, **named_spaces, log_scalars=lambda **_: None))
        trainer.global_step, trainer.current_epoch = entries.get("global_step", 0), entries.get("epoch", 0)
        self.agent.trainer = cast(L.Trainer, trainer)
        return self.agent


def open_run(
    path: Path,
    built: Collection[str],
    trust: bool,
    *,
    agent: MakeAgent | str | None = None,
    env: EnvSource | None = None,
    named_by: Path | None = None,
) -> OpenedRun:
    """Read a run, and rebuild its agent.

    Args:
        path: a checkpoint, or a run folder for its `best.ckpt`.
        built: the config sections that the caller will build. Only these are cleared for that.
        trust: skip the checks of the saved config.
        agent: what builds the agent of a checkpoint from Python, or its dotted name.
        env: replaces the run's evaluation environment. A string is a Gymnasium id or the dotted name of a function.
        named_by: see `find_opponent`.
    """
    saved = read_run(path, "best.ckpt", trust)
    config = saved.record["config"]
    if agent is not None:
        if not saved.is_from_python:
            raise SettingError(f"{saved.path} has a config that builds its agent, so no other can be given")
        config["agent"]["_target_"] = None
    if env is not None:
        config["eval"]["env"] = {}
    with contextlib.suppress(SettingError):  # The run may need no module from an untrusted folder.
        saved.import_from_config_dir(named_by)
    try:
        if not trust:
            checks.check_config(config, saved.folder, built, named_by=named_by)
        if saved.is_from_python and agent is None and config["agent"]["_target_"]:
            agent = locate("agent._target_", config["agent"]["_target_"])
    except SettingError as error:
        raise SettingError(f"{error}. Or give the agent: {GIVE_AGENT}") if saved.is_from_python else error from None

    builder = Builder(typed(config), set(map(key_of, saved.record["overrides"])))
    builder.is_new = False
    if isinstance(env, str):
        is_function = "." in env and all(map(str.isidentifier, env.split(".")))
        builder.config.eval.env = {"_target_" if is_function else "id": env}
    trained_in = _saved_spaces(saved.entries)
    if trained_in is None and env is not None:
        recipe = builder.eval_env() if isinstance(env, str) else EnvRecipe(env)
        with contextlib.closing(VectorEnvAdapter(recipe, 1, for_training=False)) as envs:
            trained_in = agent_spaces(envs, builder.config.teams)

    if not saved.is_from_python:
        assert trained_in is not None
        module = builder.agent(*trained_in)
    elif agent is None:
        raise SettingError(f"{saved.path} does not name its agent's class. Give it: {GIVE_AGENT}")
    else:
        make = locate("--agent", agent) if isinstance(agent, str) else agent
        module = from_python.build_agent(make, saved.entries, trained_in, saved.path)
    _load_state_dict(module, saved.entries, saved.path)
    return OpenedRun(saved, builder, module.eval(), trained_in)


def _saved_spaces(entries: State) -> spaces.Spaces | None:
    """An older checkpoint from Python has them only if its agent saved them."""
    own = constructor_spaces_in(entries)
    from_agent = (own[SPACE_NAMES[0]], own[SPACE_NAMES[1]]) if own.keys() >= set(SPACE_NAMES) else None
    return checkpoint.saved_spaces(entries) or from_agent


def _load_state_dict(agent: L.LightningModule, entries: State, path: Path) -> None:
    try:
        agent.load_state_dict(entries["state_dict"])
    except RuntimeError as error:
        raise SettingError(f"{path} does not fit this agent and environment. {' '.join(str(error).split())}") from None
