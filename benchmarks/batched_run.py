"""One run of PPO on the simulator `Hover`, by rl_data, rsl_rl or Stable-Baselines3. Prints a JSON line.

All have the settings of `experiment=ppo_batched`, and clip values as rsl_rl does: ELU networks on their own observation
groups, 24 steps a round, 5 passes of 4 batches. The peers are spared episodes' last observations, and log nothing.
"""

import argparse
import copy
import gc
import json
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from benchmarks.memory import status
from rl_data.collect.hover import Hover

STEPS, PASSES, BATCHES = 24, 5, 4
Tick = Callable[[], None]  # To be called once a round, always at the same point.
Policy = Callable[[dict[str, torch.Tensor]], torch.Tensor]


def simulator(args: argparse.Namespace, num_envs: int, final_obs: bool = False) -> Hover:
    return Hover(num_envs, args.device, *args.sizes, final_obs=final_obs)


def run_rl_data(args: argparse.Namespace, tick: Tick) -> None:
    import lightning as L

    from rl_data import GAE, RLDataModule, RolloutBuffer
    from rl_data.agents import PPO

    class Ticks(L.Callback):
        def on_train_batch_start(self, *_: Any) -> None:
            if data.updates_done % (PASSES * BATCHES) == 0:
                tick()

    steps = args.envs * STEPS
    data = RLDataModule(
        lambda: simulator(args, args.envs, final_obs=True),
        RolloutBuffer(storage=args.storage),
        GAE(0.99, 0.95),
        total_steps=args.rounds * steps,
        collect_steps=STEPS,
        batch_size=steps // BATCHES,
        passes=PASSES,
        seed=args.seed,
    )
    agent = PPO(
        data.observation_space,
        data.action_space,
        hidden=args.hidden,
        activation="elu",
        actor_obs=["policy"],
        critic_obs=["critic"],
        clip_value=True,
        desired_kl=0.01,
        lr=1e-3,
        entropy_weight=0.005,
        value_weight=1.0,
        max_grad_norm=1.0,
        normalize_obs=args.normalize,
        compile="auto" if args.graphs else False,
    )
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    L.Trainer(accelerator=args.device, devices=1, max_epochs=-1, callbacks=[Ticks()], **quiet).fit(agent, data)


def run_rsl_rl(args: argparse.Namespace, tick: Tick) -> Policy:
    from rsl_rl.env import VecEnv
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    class Envs(VecEnv):
        def __init__(self) -> None:
            self.hover = simulator(args, args.envs)
            self.num_envs, self.num_actions, self.device, self.cfg = args.envs, 2, args.device, {}
            self.max_episode_length = self.hover.max_steps
            self.obs = self.hover.reset(seed=args.seed)[0]
            self.steps = 0

        def get_observations(self) -> TensorDict:
            return TensorDict(self.obs, [self.num_envs])

        def step(self, actions: torch.Tensor) -> tuple[TensorDict, torch.Tensor, torch.Tensor, dict[str, Any]]:
            if self.steps % STEPS == 0:
                tick()
            self.steps += 1
            self.obs, reward, terminated, truncated, _ = self.hover.step(actions)
            return self.get_observations(), reward, terminated | truncated, {"time_outs": truncated & ~terminated}

    model = {"class_name": "MLPModel", "hidden_dims": args.hidden, "obs_normalization": args.normalize}
    config = {
        "num_steps_per_env": STEPS,
        "obs_groups": {"actor": ["policy"], "critic": ["critic"]},
        "algorithm": {"class_name": "PPO", "entropy_coef": 0.005},  # Its defaults are the other settings.
        "actor": {**model, "distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": model,
    }
    runner = OnPolicyRunner(Envs(), config, device=args.device)
    runner.learn(args.rounds)
    policy = runner.get_inference_policy()
    return lambda obs: policy(TensorDict(obs, [len(obs["policy"])]))


def run_sb3(args: argparse.Namespace, tick: Tick) -> None:
    from stable_baselines3 import PPO
    from stable_baselines3.common.policies import ActorCriticPolicy
    from stable_baselines3.common.torch_layers import MlpExtractor, create_mlp
    from stable_baselines3.common.vec_env import VecEnv

    class Envs(VecEnv):
        get_attr = set_attr = env_method = env_is_wrapped = close = lambda *_: [None]

        def __init__(self) -> None:
            self.hover = simulator(args, args.envs)
            self.steps = 0
            super().__init__(
                args.envs, gym.spaces.Box(-np.inf, np.inf, (sum(args.sizes),)), gym.spaces.Box(-1, 1, (2,))
            )

        def reset(self) -> np.ndarray:
            return torch.cat(list(self.hover.reset(seed=args.seed)[0].values()), 1).cpu().numpy()

        def step_async(self, actions: np.ndarray) -> None:
            self.actions = torch.as_tensor(actions, device=args.device)

        def step_wait(self) -> tuple[Any, ...]:
            if self.steps % STEPS == 0:
                tick()
            self.steps += 1
            obs, reward, terminated, truncated, _ = self.hover.step(self.actions)
            results = torch.cat(list(obs.values()), 1), reward, terminated | truncated
            return *(result.cpu().numpy() for result in results), [{}] * self.num_envs

    class Groups(MlpExtractor):
        def forward_actor(self, features: torch.Tensor) -> torch.Tensor:
            return self.policy_net(features[:, : args.sizes[0]])

        def forward_critic(self, features: torch.Tensor) -> torch.Tensor:
            return self.value_net(features[:, args.sizes[0] :])

    class GroupPolicy(ActorCriticPolicy):
        def _build_mlp_extractor(self) -> None:
            self.mlp_extractor = Groups(1, args.hidden, torch.nn.ELU)
            layers = (torch.nn.Sequential(*create_mlp(size, 0, args.hidden, torch.nn.ELU)) for size in args.sizes)
            self.mlp_extractor.policy_net, self.mlp_extractor.value_net = layers

    steps = args.envs * STEPS
    settings = {"clip_range_vf": 0.2, "ent_coef": 0.005, "vf_coef": 1.0, "max_grad_norm": 1.0, "device": args.device}
    PPO(GroupPolicy, Envs(), 1e-3, STEPS, steps // BATCHES, PASSES, **settings).learn(args.rounds * steps)


ENTRANTS = {"rl_data": run_rl_data, "rsl_rl": run_rsl_rl, "SB3": run_sb3}


@torch.no_grad()
def greedy_return(policy: Policy, hover: Hover, seed: int) -> float:
    """The mean over each environment's first episode."""
    obs = hover.reset(seed=seed)[0]
    total = torch.zeros(hover.num_envs, device=hover.device)
    playing = torch.ones_like(total, dtype=torch.bool)
    while playing.any():
        obs, reward, terminated, truncated, _ = hover.step(policy(obs))
        total += reward * playing
        playing &= ~(terminated | truncated)
    return total.mean().item()


def measure(args: argparse.Namespace) -> dict[str, Any]:
    """Each whole round's `seconds`, and how many `bytes` the run took at its peak, on its device."""
    run = ENTRANTS[args.entrant]
    gpu = args.device == "cuda"
    small = copy.copy(args)
    small.envs, small.rounds = 8, 2
    run(small, lambda: None)  # Libraries and kernels are loaded before the memory is counted.
    gc.collect()
    if gpu:
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = torch.cuda.memory_allocated() if gpu else status("VmRSS")
    ticks = []

    def tick() -> None:
        if gpu:
            torch.cuda.synchronize()
        ticks.append(time.process_time() if args.cpu_time else time.perf_counter())

    torch.manual_seed(args.seed)
    policy = run(args, tick)
    peak = torch.cuda.max_memory_allocated() if gpu else status("VmHWM")
    result = {"seconds": np.diff(ticks).tolist(), "bytes": peak - before}
    return result | ({"eval_return": greedy_return(policy, simulator(args, 256), args.seed + 1)} if policy else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entrant", choices=ENTRANTS)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--envs", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--sizes", type=int, nargs=2, default=[48, 235], help="floats for the actor and the critic")
    parser.add_argument("--hidden", type=int, nargs="+", default=[64, 64])
    parser.add_argument("--normalize", action="store_true", help="observations; not for SB3")
    parser.add_argument("--storage", default="auto", help="of rl_data")
    parser.add_argument("--graphs", action="store_true", help="rl_data's compile=auto")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print(json.dumps(measure(parser.parse_args())))


if __name__ == "__main__":
    main()
