"""One Stable-Baselines3 run with the settings of the RL Zoo or CleanRL. Prints a JSON line like our `result.json`."""

import argparse
import gc
import json
import time

import numpy as np
import torch
import torch._dynamo  # Imported before the clock starts, or SB3's first optimizer would pay for it.
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from benchmarks.learning import scoring
from benchmarks.learning.published import PUBLISHED

SMALL_DQN = {
    "learning_rate": 6.3e-4,
    "batch_size": 128,
    "buffer_size": 50_000,
    "learning_starts": 0,
    "target_update_interval": 250,
    "train_freq": 4,
    "gradient_steps": -1,
    "exploration_fraction": 0.12,
    "exploration_final_eps": 0.1,
    "policy_kwargs": {"net_arch": [256, 256]},
}
# SB3's defaults are CleanRL's but for these, and for normalised observations and rewards.
CLEANRL_PPO = {"learning_rate": lambda left: 3e-4 * left, "clip_range_vf": 0.2, "vf_coef": 0.25}
RUNS = {
    "ppo_cartpole": (
        PPO,
        "CartPole-v1",
        8,
        {
            "n_steps": 32,
            "batch_size": 256,
            "n_epochs": 20,
            "gae_lambda": 0.8,
            "gamma": 0.98,
            "learning_rate": lambda left: 1e-3 * left,
            "clip_range": lambda left: 0.2 * left,
        },
    ),
    "dqn_cartpole": (
        DQN,
        "CartPole-v1",
        1,
        {
            "learning_rate": 2.3e-3,
            "batch_size": 64,
            "buffer_size": 100_000,
            "learning_starts": 1000,
            "target_update_interval": 10,
            "train_freq": 256,
            "gradient_steps": 128,
            "exploration_fraction": 0.16,
            "exploration_final_eps": 0.04,
            "policy_kwargs": {"net_arch": [256, 256]},
        },
    ),
    "sac_pendulum": (SAC, "Pendulum-v1", 1, {"learning_rate": 1e-3}),
    "sac_mujoco": (SAC, "HalfCheetah-v5", 1, {"learning_starts": 10_000}),
    "a2c_cartpole": (A2C, "CartPole-v1", 8, {}),
    "td3_pendulum": (
        TD3,
        "Pendulum-v1",
        1,
        {"gamma": 0.98, "learning_starts": 10_000, "action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.1))},
    ),
    "ppo_pendulum": (
        PPO,
        "Pendulum-v1",
        4,
        {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4},
    ),
    "ppo_lunarlander": (
        PPO,
        "LunarLander-v3",
        16,
        {"n_steps": 1024, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01},
    ),
    "dqn_acrobot": (DQN, "Acrobot-v1", 1, SMALL_DQN),
    "dqn_lunarlander": (DQN, "LunarLander-v3", 1, SMALL_DQN),
    "dqn_mountaincar": (
        DQN,
        "MountainCar-v0",
        1,
        SMALL_DQN
        | {"learning_rate": 4e-3, "buffer_size": 10_000, "learning_starts": 1000, "gamma": 0.98}
        | {"target_update_interval": 600, "train_freq": 16, "gradient_steps": 8}
        | {"exploration_fraction": 0.2, "exploration_final_eps": 0.07},
    ),
    "sac_mountaincar": (
        SAC,
        "MountainCarContinuous-v0",
        1,
        {"buffer_size": 50_000, "batch_size": 512, "ent_coef": 0.1, "train_freq": 32, "gradient_steps": 32}
        | {"gamma": 0.9999, "tau": 0.01, "learning_starts": 0, "use_sde": True}
        | {"policy_kwargs": {"log_std_init": -3.67, "net_arch": [64, 64]}},
    ),
    "ppo_halfcheetah": (PPO, "HalfCheetah-v4", 1, CLEANRL_PPO),
    "ppo_hopper": (PPO, "Hopper-v4", 1, CLEANRL_PPO),
    "ppo_walker2d": (PPO, "Walker2d-v4", 1, CLEANRL_PPO),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=RUNS)
    parser.add_argument("steps", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    for size in "--num-envs", "--n-steps", "--batch-size":
        parser.add_argument(size, type=int, help="in place of the experiment's")
    parser.add_argument("--subprocesses", action="store_true", help="SubprocVecEnv, forked, which starts soonest")
    parser.add_argument("--score", action="store_true", help="add the training curve, and the score as its source's")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    gc.freeze()  # As our command line does after its imports.
    algorithm, env_id, num_envs, settings = RUNS[args.experiment]
    sizes = {name: size for name in ("n_steps", "batch_size") if (size := vars(args)[name])}
    vector = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}} if args.subprocesses else {}
    # Like our `seconds`, this covers making the environments and starting the device.
    started = time.perf_counter()
    envs = make_vec_env(env_id, args.num_envs or num_envs, **vector)
    stepped = VecNormalize(envs) if settings is CLEANRL_PPO else envs
    model = algorithm("MlpPolicy", stepped, seed=args.seed, device=args.device, **settings | sizes)
    model.learn(args.steps)
    result = {"seconds": time.perf_counter() - started, "env_steps": model.num_timesteps, "updates": model._n_updates}
    if args.score:
        reports = sorted(
            (num_envs * steps, total, length)
            for monitor in envs.envs
            for steps, total, length in zip(
                np.cumsum(monitor.episode_lengths), monitor.episode_returns, monitor.episode_lengths, strict=True
            )
        )
        result["curve"] = scoring.thinned(reports)
        if episodes := PUBLISHED[args.experiment].episodes:
            result["score"] = scoring.greedy_return(
                lambda obs: model.predict(obs, deterministic=True)[0], env_id, episodes
            )
        else:
            result["score"] = scoring.training_return(reports)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
