"""Opens what a run saved: `load_agent`, and `rl-data eval`."""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from rl_data import nest
from rl_data.cli.arguments import key_of
from rl_data.cli.build import Builder
from rl_data.cli.config import typed
from rl_data.collect import evaluation, seeds, spaces
from rl_data.collect.envs import Stepper
from rl_data.formats import check_version
from rl_data.lightning import checkpoint
from rl_data.lightning.actor import ModuleActor
from rl_data.settings import SettingError, count, require

RUN_KEY = "rl_data_run"


def load_agent(path: str | Path) -> Any:
    """The agent of a checkpoint from the command line, or of a run folder's `best.ckpt`: on the CPU, in eval mode.

    It builds the class that the checkpoint's config names, so load only runs that you trust.
    """
    return _agent(read_run(Path(path), "best.ckpt")[1])[1]


def read_run(path: Path, default: str) -> tuple[Path, dict[str, Any]]:
    path = _file(path, default)
    saved = checkpoint.read(path)
    if RUN_KEY not in saved:
        raise SettingError(
            f"{path} is not a checkpoint of an rl-data run: try loading its weights alone, weights={path}"
        )
    check_version(saved[RUN_KEY]["format"])
    return path, saved


def load_weights(agent: Any, path: Path) -> None:
    try:
        agent.load_state_dict(checkpoint.read(_file(path, "best.ckpt"))["state_dict"])
    except RuntimeError as error:
        raise SettingError(f"{path} does not fit this agent and environment. {error}") from None


def eval_command(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("rl-data eval", description="Score a checkpoint with greedy episodes.")
    parser.add_argument("run", type=Path, help="a checkpoint, or a run folder (its best.ckpt)")
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--video", type=Path, metavar="FILE", help="also record one episode, as .mp4 or .gif")
    args = parser.parse_args(argv)
    episodes, seed = count("--episodes", args.episodes), count("--seed", args.seed, 0)
    if args.video and args.video.suffix.lower() not in (".mp4", ".gif"):
        raise SettingError(f"--video must end in .mp4 or .gif; got {args.video}")
    path, saved = read_run(args.run, "best.ckpt")
    builder, agent = _agent(saved)
    limit = builder.config.eval.max_steps
    with contextlib.closing(
        Stepper(builder.env(), min(episodes, builder.config.num_envs or 1), exact=False)
    ) as stepper:
        env_seeds = seeds.for_envs(stepper.num_envs, seed, 0, seeds.FINAL_EVALUATION, 0)
        returns = np.array(evaluation.play(ModuleActor(agent), stepper, episodes, env_seeds, limit).returns)
    print(
        f"{path}: mean return {returns.mean():.1f} over {episodes} episodes "
        f"(deviation {returns.std():.1f}, from {returns.min():.1f} to {returns.max():.1f})"
    )
    if args.video:
        _record(builder, agent, env_seeds, args.video)
        print(f"Video: {args.video}")


def _file(path: Path, default: str) -> Path:
    path = path.expanduser().resolve()
    if not path.is_dir():
        return path
    folder = path / "checkpoints" if (path / "checkpoints").is_dir() else path
    return folder / default if (folder / default).exists() else folder / "last.ckpt"


def _agent(saved: dict[str, Any]) -> tuple[Builder, Any]:
    run = saved[RUN_KEY]
    if run["config_dir"] and run["config_dir"] not in sys.path:
        sys.path.append(run["config_dir"])
    builder = Builder(typed(run["config"]), set(map(key_of, run["overrides"])))
    agent = builder.agent(*map(spaces.from_plain, nest.unpack(run["spaces"])))
    agent.load_state_dict(saved["state_dict"])
    return builder, agent.eval()


def _record(builder: Builder, agent: Any, env_seeds: list[int], path: Path) -> None:
    imageio = require("imageio.v2", "video")
    native = builder.config.env.vector == "native" and str(builder.config.env.id).startswith("ALE/")
    recipe = builder.env() if native else builder.env(render_mode="rgb_array")
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(Stepper(recipe, 1, exact=False)) as stepper:
        rate = stepper.envs.metadata.get("render_fps", 30)
        options = {"duration": 1000 / rate} if path.suffix.lower() == ".gif" else {"fps": rate, "macro_block_size": 2}
        with imageio.get_writer(path, **options) as writer:

            def add_frame() -> None:
                try:  # ALE's vector class cannot render, so its video is what the agent saw.
                    writer.append_data(stepper.obs[0, -1] if native else stepper.envs.render()[0])
                except gym.error.DependencyNotInstalled as error:
                    raise SettingError(f"{error}. The video extra covers classic control") from None

            seeds_used = env_seeds[:1] * stepper.num_envs
            evaluation.play(ModuleActor(agent), stepper, 1, seeds_used, builder.config.eval.max_steps, add_frame)
