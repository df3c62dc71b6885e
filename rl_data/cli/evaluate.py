"""`rl-data eval`: plays episodes with a checkpoint's agent, and can record a video."""

import argparse
import contextlib
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
import lightning as L
from omegaconf import DictConfig, OmegaConf

from rl_data.cli.arguments import key_of, unresolved
from rl_data.cli.build import Builder
from rl_data.cli.config import EvalConfig, coerce, explained, parameters_of, refuse_shadowed_arguments
from rl_data.cli.imports import use_working_folder
from rl_data.cli.saved import find_opponent, open_run
from rl_data.collect import evaluation, seeds, spaces
from rl_data.collect.collector import Collector
from rl_data.collect.config import agent_spaces
from rl_data.collect.envs import VectorEnvAdapter, simulators
from rl_data.collect.envs.adapter import SUCCESS_KEYS
from rl_data.collect.envs.agent_groups import Reports
from rl_data.collect.multiagent.collector import MultiAgentOptions
from rl_data.datamodule import MAX_EVAL_EPISODES
from rl_data.lightning import checkpoint
from rl_data.lightning.policy import ModulePolicy, as_opponent
from rl_data.settings import SettingError, count, require


def eval_command(args: argparse.Namespace) -> None:
    """Print the mean return and its spread."""
    episodes = count("--episodes", args.episodes, 1, MAX_EVAL_EPISODES)
    seed = count("--seed", args.seed, 0)
    if args.video and args.video.suffix.lower() not in (".mp4", ".gif"):
        raise SettingError(f"--video must end in .mp4 or .gif; got {args.video}")
    use_working_folder(*() if args.trust else (args.run, args.opponent))
    run = open_run(args.run, ("agent", "env"), args.trust, agent=args.agent, env=args.env)
    builder, agent, config = run.builder, run.player(), run.builder.config
    had_env = checkpoint.origin_of(run.saved.entries).get("has_env", config.env.named or run.saved.is_from_python)
    _apply_changes(config.eval, args.changes)
    if args.explore is not None:
        config.eval.explore = args.explore
    if not (config.env.named or config.eval.env):
        raise SettingError(f"{run.saved.path} does not say how to build an environment: name one with --env")
    find_opponent(builder, args.opponent or config.eval.opponent, args.trust, run.saved.folder)
    rules = MultiAgentOptions(config.teams, config.sides, opponent=as_opponent(builder.opponent))
    recipe = builder.eval_env()
    num_envs = min(episodes, builder.config.num_envs or 1)
    with contextlib.closing(VectorEnvAdapter(recipe, num_envs, for_training=False, info_keys=SUCCESS_KEYS)) as envs:
        simulators.refuse_observation_statistics(envs.envs)  # Also with `legacy_defaults`: the score would be wrong.
        env_seeds = seeds.for_envs(envs.num_envs, seed, 0, seeds.FINAL_EVALUATION, 0)
        if isinstance(envs.observation_space, Reports):
            rules.check(envs.observation_space)
        elif args.opponent:
            raise SettingError("--opponent needs an environment of several agents")
        if run.spaces is not None:
            _check_spaces(run.spaces, agent_spaces(envs, config.teams), had_env)
        collector = Collector(envs, rules)
        played = evaluation.play(
            collector, ModulePolicy(agent), episodes, env_seeds, config.eval.max_steps, explore=config.eval.explore
        )
    found = evaluation.summary([played])
    rates = {name.removesuffix("_rate"): value for name, value in found.items() if name.endswith("_rate")}
    shares = "".join(f", {name.replace('_win', ' win')} rate {value:.1%}" for name, value in rates.items())
    print(
        f"{run.saved.path}: mean return {found['return']:.1f} over {episodes} episodes "
        f"(deviation {found['return_std']:.1f}, from {found['return_min']:.1f} to {found['return_max']:.1f}){shares}"
    )
    if args.video:
        _record_video(builder, agent, rules, env_seeds, args.video)
        print(f"Video: {args.video}")


def _apply_changes(settings: EvalConfig, overrides: list[str]) -> None:
    for override in overrides:
        if not override.startswith(("eval.env.", "eval.explore=")) or "=" not in override:
            raise SettingError(f"eval takes eval.env.<key>=<value> and eval.explore=true; got {override}")
    with explained():
        current = {"eval": {"env": settings.env, "explore": settings.explore}}
        changed = unresolved(cast(DictConfig, OmegaConf.merge(current, OmegaConf.from_dotlist(overrides))))["eval"]
    refuse_shadowed_arguments({"eval": changed}, [key_of(override) for override in overrides])
    settings.env = changed["env"]
    settings.explore = coerce("eval.explore", changed["explore"], bool)


def _check_spaces(trained_in: spaces.Spaces, found: spaces.Spaces, had_env: bool) -> None:
    """An agent that learned from a dataset alone keeps its spaces, whose action range may be a guess and too narrow."""
    if not had_env and spaces.includes(found[1], trained_in[1]):
        trained_in = trained_in[0], found[1]
    names = "the run", "this environment"
    spaces.require_same(trained_in, found, names, "Choose one with the spaces of training", cast=not had_env)


def _record_video(
    builder: Builder, agent: L.LightningModule, rules: MultiAgentOptions, env_seeds: list[int], path: Path
) -> None:
    imageio = require("imageio.v2", "video")
    recipe = builder.eval_env()
    native = recipe.vector == "native" and str(recipe.name).startswith("ALE/")
    if not native:
        recipe = builder.eval_env(render_mode="rgb_array")
    cannot = "this run's environment cannot render: a video needs render_mode=rgb_array and render(). Leave out --video"
    hints, takes_more = parameters_of(recipe.source) if callable(recipe.source) else ({}, True)
    if "render_mode" not in hints and not takes_more:
        raise SettingError(cannot)
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(VectorEnvAdapter(recipe, 1, for_training=False)) as envs:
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
            limit, explore = builder.config.eval.max_steps, builder.config.eval.explore
            evaluation.play(Collector(envs, rules), ModulePolicy(agent), 1, seeds_used, limit, add_frame, explore)
