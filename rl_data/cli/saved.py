"""Opens a saved run: finds its checkpoint, reads its config, and rebuilds its agent."""

import contextlib
import os
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import lightning as L

from rl_data import nest
from rl_data.agents import Agent
from rl_data.agents.saving import SPACES_KEY, check_spaces
from rl_data.cli import trust as checks
from rl_data.cli.arguments import key_of
from rl_data.cli.build import Builder
from rl_data.cli.config import typed
from rl_data.collect import spaces
from rl_data.formats import check_version
from rl_data.lightning import checkpoint
from rl_data.lightning.checkpoint import ORIGIN_KEY, RUN_KEY
from rl_data.lightning.run.folder import folder_of
from rl_data.migrations import format1
from rl_data.protocols import State
from rl_data.settings import SettingError

_WEIGHTS_AND_RUN = ("state_dict", RUN_KEY, ORIGIN_KEY, SPACES_KEY)
_OPPONENTS = ("none", "random")
_RELATIVE_PATHS = (("demos", "dataset"), ("eval", "opponent"), ("buffer", "directory"))  # Relative to the run's cwd.


def load_agent(path: str | Path, *, trust: bool = False) -> Any:
    """Load the agent of a run from the command line, on the CPU and in eval mode.

    Args:
        path: a checkpoint, or a run folder for its `best.ckpt`.
        trust: build whatever the checkpoint names, also from code in the run's own folder.
    """
    return rebuild(Path(path), ("agent",), trust)[2]


def find_opponent(builder: Builder, name: str | None, trust: bool, named_by: Path | None) -> None:
    """Set the builder's opponent: `random`, `none`, or the agent of the run or checkpoint of that `name`.

    `named_by` is the folder of the saved run that is being opened, whose code the opponent may not import either.
    """
    if name is None or name in _OPPONENTS:
        builder.opponent = "random" if name == "random" else None
    elif not Path(str(name)).expanduser().exists():
        raise SettingError(f"the opponent must be random, a run folder or a checkpoint, and {name} does not exist")
    else:
        builder.opponent = rebuild(Path(name), ("agent",), trust, named_by=named_by)[2]


def checkpoint_in(path: Path, default: str) -> Path:
    """The checkpoint that `path` means: the file itself, or a folder's `default` checkpoint, or else its last."""
    path = path.expanduser()
    run = folder_of(path)  # `checkpoints` may be a link to another disk, so that part is not resolved.
    path = run.resolve() / path.relative_to(run) if run else path.resolve()
    if not path.is_dir():
        return path
    folder = path / "checkpoints" if (path / "checkpoints").is_dir() else path
    return folder / default if (folder / default).exists() else folder / "last.ckpt"


@dataclass
class SavedRun:
    """A checkpoint that has been read.

    Attributes:
        path: the file.
        folder: the folder that came with the file. Without trust, no code in it is imported.
        weights: the agent's `state_dict`.
        record: the run's config, overrides and spaces.
        trusted: whether it may run any code.
    """

    path: Path
    folder: Path | None
    weights: State
    record: State
    trusted: bool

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
    if RUN_KEY not in saved:
        raise SettingError(
            f"{path} is not a checkpoint of an rl-data run: try loading its weights alone, weights={path}"
        )
    check_version(saved[RUN_KEY]["format"])
    record = format1.upgrade_config(saved[RUN_KEY])
    for section, name in _RELATIVE_PATHS if record.get("cwd", os.getcwd()) != os.getcwd() else ():
        value = record["config"][section].get(name)
        if value and value not in _OPPONENTS and os.path.exists(Path(record["cwd"], value)):
            record["config"][section][name] = str(Path(record["cwd"], value))
    return SavedRun(path, _accompanying_folder(named.expanduser(), path), saved["state_dict"], record, trust)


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
    try:
        agent.load_state_dict(saved["state_dict"])
    except RuntimeError as error:
        raise SettingError(f"{path} does not fit this agent and environment. {error}") from None


def rebuild(
    path: Path, built: Collection[str], trust: bool, env_id: str | None = None, named_by: Path | None = None
) -> tuple[SavedRun, Builder, L.LightningModule]:
    """The saved run, its builder and its agent. Only the config sections in `built` are cleared for building."""
    saved = read_run(path, "best.ckpt", trust)
    run = saved.record
    with contextlib.suppress(SettingError):  # The run may need no module from an untrusted folder.
        saved.import_from_config_dir(named_by)
    if not trust:
        checks.check_config(run["config"], saved.folder, built, named_by=named_by)
    builder = Builder(typed(run["config"]), set(map(key_of, run["overrides"])))
    builder.is_new = False
    own_spaces = [spaces.from_plain(space) for space in nest.unpack(run["spaces"])]
    if env_id:
        _give_env(builder, env_id, own_spaces)
    agent = builder.agent(*own_spaces)
    agent.load_state_dict(saved.weights)
    return saved, builder, agent.eval()


def _give_env(builder: Builder, env_id: str, own_spaces: list[gym.Space[Any]]) -> None:
    """The agent keeps its dataset's spaces, whose action range may be a guess that is narrower than the true one."""
    if builder.config.env.named:
        raise SettingError("--env is for a run that had no environment, and this one has its own")
    builder.config.env.id = env_id
    _, observation_space, action_space = builder.env().probe(1)
    own_observations, own_actions = own_spaces
    if spaces.includes(action_space, own_actions):
        own_actions = action_space
    names = "the run", env_id
    spaces.require_same(
        (own_observations, own_actions), (observation_space, action_space), names, "Choose another --env", cast=True
    )
