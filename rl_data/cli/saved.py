"""Opens what a run saved: `load_agent`, and `rl-data eval`."""

import argparse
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
from rl_data.cli.config import parameters_of, typed
from rl_data.cli.imports import use_working_folder
from rl_data.collect import evaluation, seeds, spaces
from rl_data.collect.collector import Collector
from rl_data.collect.envs import VectorEnvAdapter
from rl_data.collect.envs.adapter import SUCCESS_KEYS
from rl_data.collect.envs.agent_groups import Reports
from rl_data.collect.multiagent.collector import MultiAgentOptions
from rl_data.datamodule import MAX_EVAL_EPISODES
from rl_data.formats import check_version
from rl_data.lightning import checkpoint
from rl_data.lightning.checkpoint import ORIGIN_KEY, RUN_KEY
from rl_data.lightning.policy import ModulePolicy, as_opponent
from rl_data.lightning.run.folder import folder_of
from rl_data.migrations import format1
from rl_data.protocols import State
from rl_data.settings import SettingError, count, require

_WEIGHTS_AND_RUN = ("state_dict", RUN_KEY, ORIGIN_KEY, SPACES_KEY)
_OPPONENTS = ("none", "random")
_RELATIVE_PATHS = (("demos", "dataset"), ("eval", "opponent"), ("buffer", "directory"))  # To where the run began.


def load_agent(path: str | Path, *, trust: bool = False) -> Any:
    """The agent of a run from the command line: on the CPU, in eval mode.

    Args:
        path: a checkpoint, or a run folder for its `best.ckpt`.
        trust: build whatever the checkpoint names, also from code in the run's own folder.
    """
    return _rebuild(Path(path), ("agent",), trust)[2]


def find_opponent(builder: Builder, name: str | None, trust: bool, named_by: Path | None) -> None:
    """Give `builder` the opponent that is `random`, `none`, or the agent of the run or checkpoint of that `name`."""
    if name is None or name in _OPPONENTS:
        builder.opponent = "random" if name == "random" else None
    elif not Path(str(name)).expanduser().exists():
        raise SettingError(f"the opponent must be random, a run folder or a checkpoint, and {name} does not exist")
    else:
        builder.opponent = _rebuild(Path(name), ("agent",), trust, named_by=named_by)[2]


def checkpoint_in(path: Path, default: str) -> Path:
    """`path` if it is a file. Of a folder, its `default` checkpoint, or else its last."""
    path = path.expanduser()
    run = folder_of(path)  # Its `checkpoints` may be a link to another disk, which would lead out of the run.
    path = run.resolve() / path.relative_to(run) if run else path.resolve()
    if not path.is_dir():
        return path
    folder = path / "checkpoints" if (path / "checkpoints").is_dir() else path
    return folder / default if (folder / default).exists() else folder / "last.ckpt"


@dataclass
class SavedRun:
    """A checkpoint's `weights` and `record` of its run. `folder` holds all that came with the file at `path`."""

    path: Path
    folder: Path | None
    weights: State
    record: State
    trusted: bool

    def import_from_config_dir(self, named_by: Path | None = None) -> str | None:
        """Let modules be found in the run's `--config-dir`, and give that folder."""
        config_dir: str | None = self.record["config_dir"]
        if config_dir and config_dir not in sys.path:
            if not self.trusted:
                checks.check_config_dir(config_dir, self.folder, named_by)
            sys.path.append(config_dir)
        return config_dir


def read_run(named: Path, default: str, trust: bool) -> SavedRun:
    """The run in the file that `checkpoint_in` finds."""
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
    return SavedRun(path, _came_in(named.expanduser(), path), saved["state_dict"], record, trust)


def _came_in(named: Path, checkpoint: Path) -> Path | None:
    """The folder that was handed over with a checkpoint. A single file among the user's own brought nothing."""
    run = folder_of(checkpoint)
    if run and (named.resolve() == run or (run / "metrics.csv").exists()):
        return run
    return None if not named.is_dir() and Path.cwd().is_relative_to(checkpoint.parent) else checkpoint.parent


def load_weights(agent: L.LightningModule, present: spaces.Spaces, path: Path, trust: bool, check_config: bool) -> None:
    """Nothing is built from the checkpoint's config. `check_config` still refuses one that no honest run has."""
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


def eval_command(argv: list[str]) -> None:
    """`rl-data eval`."""
    parser = argparse.ArgumentParser("rl-data eval", description="Score a checkpoint with greedy episodes.")
    parser.add_argument("run", type=Path, help="a checkpoint, or a run folder (its best.ckpt)")
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--env", metavar="ID", help="a Gymnasium id, for a run that had no environment")
    parser.add_argument("--opponent", help="random, none, or another run; default: the run's eval.opponent")
    parser.add_argument("--video", type=Path, metavar="FILE", help="also record one episode, as .mp4 or .gif")
    parser.add_argument("--trust", action="store_true", help="let the checkpoint run any code")
    args = parser.parse_args(argv)
    episodes = count("--episodes", args.episodes, 1, MAX_EVAL_EPISODES)
    seed = count("--seed", args.seed, 0)
    if args.video and args.video.suffix.lower() not in (".mp4", ".gif"):
        raise SettingError(f"--video must end in .mp4 or .gif; got {args.video}")
    use_working_folder(*() if args.trust else (args.run, args.opponent))
    run, builder, agent = _rebuild(args.run, ("agent", "env"), args.trust, args.env)
    if not builder.config.env.named:
        raise SettingError("this run had no environment: name one with --env")
    config = builder.config
    find_opponent(builder, args.opponent or config.eval.opponent, args.trust, run.folder)
    rules = MultiAgentOptions(config.teams, config.sides, opponent=as_opponent(builder.opponent))
    num_envs = min(episodes, builder.config.num_envs or 1)
    with contextlib.closing(VectorEnvAdapter(builder.env(), num_envs, exact=False, info_keys=SUCCESS_KEYS)) as stepper:
        env_seeds = seeds.for_envs(stepper.num_envs, seed, 0, seeds.FINAL_EVALUATION, 0)
        if isinstance(stepper.observation_space, Reports):
            rules.check(stepper.observation_space)
        elif args.opponent:
            raise SettingError("--opponent needs an environment of several agents")
        played = evaluation.play(
            Collector(stepper, rules), ModulePolicy(agent), episodes, env_seeds, config.eval.max_steps
        )
    found = evaluation.summary([played])
    rates = {name.removesuffix("_rate"): value for name, value in found.items() if name.endswith("_rate")}
    shares = "".join(f", {name.replace('_win', ' win')} rate {value:.1%}" for name, value in rates.items())
    print(
        f"{run.path}: mean return {found['return']:.1f} over {episodes} episodes "
        f"(deviation {found['return_std']:.1f}, from {found['return_min']:.1f} to {found['return_max']:.1f}){shares}"
    )
    if args.video:
        _record(builder, agent, rules, env_seeds, args.video)
        print(f"Video: {args.video}")


def _rebuild(
    path: Path, built: Collection[str], trust: bool, env_id: str | None = None, named_by: Path | None = None
) -> tuple[SavedRun, Builder, L.LightningModule]:
    """The checkpoint's file, a builder that may be asked for the sections in `built`, and the agent."""
    saved = read_run(path, "best.ckpt", trust)
    run = saved.record
    with contextlib.suppress(SettingError):  # It is left out. Only a module that is then missing is an error.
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


def _record(
    builder: Builder, agent: L.LightningModule, rules: MultiAgentOptions, env_seeds: list[int], path: Path
) -> None:
    imageio = require("imageio.v2", "video")
    native = builder.config.env.vector == "native" and str(builder.config.env.id).startswith("ALE/")
    recipe = builder.env() if native else builder.env(render_mode="rgb_array")
    cannot = "this run's environment cannot render: a video needs render_mode=rgb_array and render(). Leave out --video"
    hints, takes_more = parameters_of(recipe.source) if callable(recipe.source) else ({}, True)
    if "render_mode" not in hints and not takes_more:
        raise SettingError(cannot)
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(VectorEnvAdapter(recipe, 1, exact=False)) as stepper:
        rate = stepper.envs.metadata.get("render_fps", 30)
        options = {"duration": 1000 / rate} if path.suffix.lower() == ".gif" else {"fps": rate, "macro_block_size": 2}
        with imageio.get_writer(path, **options) as writer:

            def add_frame() -> None:
                try:  # ALE's vector class cannot render, so its video is what the agent saw.
                    frames: Any = stepper.obs[:, -1] if native else stepper.envs.render()
                except gym.error.DependencyNotInstalled as error:
                    raise SettingError(f"{error}. The video extra covers classic control") from None
                except NotImplementedError:
                    frames = None
                if frames is None or frames[0] is None:
                    raise SettingError(cannot)
                writer.append_data(frames[0])

            seeds_used = env_seeds[:1] * stepper.num_envs
            limit = builder.config.eval.max_steps
            evaluation.play(Collector(stepper, rules), ModulePolicy(agent), 1, seeds_used, limit, add_frame)
