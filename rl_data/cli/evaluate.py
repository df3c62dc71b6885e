"""`rl-data eval`: plays episodes with a checkpoint's agent, and can record a video."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

import gymnasium as gym
import lightning as L

from rl_data.cli.build import Builder
from rl_data.cli.config import parameters_of
from rl_data.cli.imports import use_working_folder
from rl_data.cli.saved import find_opponent, rebuild
from rl_data.collect import evaluation, seeds
from rl_data.collect.collector import Collector
from rl_data.collect.envs import VectorEnvAdapter
from rl_data.collect.envs.adapter import SUCCESS_KEYS
from rl_data.collect.envs.agent_groups import Reports
from rl_data.collect.multiagent.collector import MultiAgentOptions
from rl_data.datamodule import MAX_EVAL_EPISODES
from rl_data.lightning.policy import ModulePolicy, as_opponent
from rl_data.settings import SettingError, count, require


def eval_command(args: argparse.Namespace) -> None:
    """Print the mean return and its spread."""
    episodes = count("--episodes", args.episodes, 1, MAX_EVAL_EPISODES)
    seed = count("--seed", args.seed, 0)
    if args.video and args.video.suffix.lower() not in (".mp4", ".gif"):
        raise SettingError(f"--video must end in .mp4 or .gif; got {args.video}")
    use_working_folder(*() if args.trust else (args.run, args.opponent))
    run, builder, agent = rebuild(args.run, ("agent", "env"), args.trust, args.env)
    if not builder.config.env.named:
        raise SettingError("this run had no environment: name one with --env")
    config = builder.config
    find_opponent(builder, args.opponent or config.eval.opponent, args.trust, run.folder)
    rules = MultiAgentOptions(config.teams, config.sides, opponent=as_opponent(builder.opponent))
    num_envs = min(episodes, builder.config.num_envs or 1)
    with contextlib.closing(VectorEnvAdapter(builder.env(), num_envs, exact=False, info_keys=SUCCESS_KEYS)) as envs:
        env_seeds = seeds.for_envs(envs.num_envs, seed, 0, seeds.FINAL_EVALUATION, 0)
        if isinstance(envs.observation_space, Reports):
            rules.check(envs.observation_space)
        elif args.opponent:
            raise SettingError("--opponent needs an environment of several agents")
        played = evaluation.play(
            Collector(envs, rules), ModulePolicy(agent), episodes, env_seeds, config.eval.max_steps
        )
    found = evaluation.summary([played])
    rates = {name.removesuffix("_rate"): value for name, value in found.items() if name.endswith("_rate")}
    shares = "".join(f", {name.replace('_win', ' win')} rate {value:.1%}" for name, value in rates.items())
    print(
        f"{run.path}: mean return {found['return']:.1f} over {episodes} episodes "
        f"(deviation {found['return_std']:.1f}, from {found['return_min']:.1f} to {found['return_max']:.1f}){shares}"
    )
    if args.video:
        _record_video(builder, agent, rules, env_seeds, args.video)
        print(f"Video: {args.video}")


def _record_video(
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
    with contextlib.closing(VectorEnvAdapter(recipe, 1, exact=False)) as envs:
        rate = envs.envs.metadata.get("render_fps", 30)
        options = {"duration": 1000 / rate} if path.suffix.lower() == ".gif" else {"fps": rate, "macro_block_size": 2}
        with imageio.get_writer(path, **options) as writer:

            def add_frame() -> None:
                try:  # ALE's vector class cannot render, so the video shows the agent's observations.
                    frames: Any = envs.obs[:, -1] if native else envs.envs.render()
                except gym.error.DependencyNotInstalled as error:
                    raise SettingError(f"{error}. The video extra covers classic control") from None
                except NotImplementedError:
                    frames = None
                if frames is None or frames[0] is None:
                    raise SettingError(cannot)
                writer.append_data(frames[0])

            seeds_used = env_seeds[:1] * envs.num_envs
            limit = builder.config.eval.max_steps
            evaluation.play(Collector(envs, rules), ModulePolicy(agent), 1, seeds_used, limit, add_frame)
