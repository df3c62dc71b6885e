"""One Stable-Baselines3 run with the RL Zoo's settings. Prints a JSON line like our `result.json`."""

import argparse
import json
import time

import torch
import torch._dynamo  # Imported before the clock starts, or SB3's first optimizer would pay for it.
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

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
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=RUNS)
    parser.add_argument("steps", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--evaluate", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    algorithm, env_id, num_envs, settings = RUNS[args.experiment]
    # Like our `seconds`, this covers making the environments and starting the device.
    started = time.perf_counter()
    model = algorithm("MlpPolicy", make_vec_env(env_id, num_envs), seed=args.seed, device=args.device, **settings)
    model.learn(args.steps)
    result = {"seconds": time.perf_counter() - started, "env_steps": model.num_timesteps, "updates": model._n_updates}
    if args.evaluate:
        result["eval_return"] = float(evaluate_policy(model, make_vec_env(env_id, 1, seed=args.seed + 1), 20)[0])
    print(json.dumps(result))


if __name__ == "__main__":
    main()
