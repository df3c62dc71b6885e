"""One run of PPO or SAC on the simulator `Hover`, by rl_data, rsl_rl or Stable-Baselines3. Prints a JSON line.

PPO has the settings of `experiment=ppo_batched`, and clips values as rsl_rl does: ELU networks on their own observation
groups, 24 steps a round, 5 passes of 4 batches. The peers do not store final observations. A round of SAC is one
step, and 8 updates of the actor and two plain critics on 3-step returns. Logging is off.
"""

import argparse
import copy
import gc
import json
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from benchmarks.race import QUIET, READY
from benchmarks.speed.memory import status
from rl_data.collect.hover import Hover

STEPS, PASSES, BATCHES = 24, 5, 4
SAC_UPDATES, SAC_STEPS_HELD, SAC_GAMMA = 8, 128, 0.95
Tick = Callable[[], None]  # To be called once a round, always at the same point.
Policy = Callable[[dict[str, torch.Tensor]], torch.Tensor]


class Uncapturable(Hover):
    """A subclass is not capturable, so this stands for any simulator that runs between two graphs."""


def simulator(args: argparse.Namespace, num_envs: int, final_obs: bool = False) -> Hover:
    return (Uncapturable if args.uncapturable else Hover)(num_envs, args.device, *args.sizes, final_obs=final_obs)


def run_rl_data(args: argparse.Namespace, tick: Tick) -> None:
    import lightning as L

    from rl_data import GAE, NStep, NStepBuffer, RLDataModule, RolloutBuffer
    from rl_data.agents import PPO, SAC

    class RoundTimer(L.Callback):
        def on_train_batch_start(self, *_: Any) -> None:
            if data.updates_done % (SAC_UPDATES if args.sac else PASSES * BATCHES) == 0:
                tick()

    if args.sac:
        steps = args.envs
        parts = NStepBuffer(SAC_STEPS_HELD * steps, storage=args.storage), NStep(3, SAC_GAMMA)
        schedule = {"collect_steps": 1, "batch_size": steps // 2, "updates": SAC_UPDATES}
        kind, settings = SAC, {"lr": 3e-4, "tau": 0.01, "temperature": 0.1}
    else:
        steps = args.envs * STEPS
        parts = RolloutBuffer(storage=args.storage), GAE(0.99, 0.95)
        schedule = {"collect_steps": STEPS, "batch_size": steps // BATCHES, "passes": PASSES}
        kind, settings = PPO, {"lr": 1e-3, "activation": "elu", "clip_value": True, "desired_kl": 0.01}
        settings |= {"entropy_weight": 0.005, "value_weight": 1.0, "max_grad_norm": 1.0}
    compile = {"false": False, "auto": "auto", "true": True}[args.compile]
    data = RLDataModule(
        lambda: simulator(args, args.envs, final_obs=True),
        *parts,
        total_steps=args.rounds * steps,
        seed=args.seed,
        compile=compile,
        **schedule,
    )
    agent = kind(
        data.observation_space,
        data.action_space,
        hidden=args.hidden,
        actor_obs=["policy"],
        critic_obs=["critic"],
        normalize_obs=args.normalize,
        compile=compile,
        **settings,
    )
    options = {"accelerator": args.device, "devices": 1, "precision": "bf16-mixed" if args.bf16 else "32-true"}
    L.Trainer(max_epochs=-1, callbacks=[RoundTimer()], **options, **QUIET).fit(agent, data)
    args.eager = {name: reason for name, reason in data.graphs.status.items() if reason}


def run_rsl_rl(args: argparse.Namespace, tick: Tick) -> Policy:
    from rsl_rl.env import VecEnv
    from rsl_rl.runners import OffPolicyRunner, OnPolicyRunner
    from tensordict import TensorDict

    steps = 1 if args.sac else STEPS

    class Envs(VecEnv):
        def __init__(self) -> None:
            self.hover = simulator(args, args.envs, final_obs=args.sac)
            self.num_envs, self.num_actions, self.device, self.cfg = args.envs, 2, args.device, {}
            self.max_episode_length = self.hover.max_steps
            self.obs = self.hover.reset(seed=args.seed)[0]
            self.steps = 0

        def get_observations(self) -> TensorDict:
            return TensorDict(self.obs, [self.num_envs])

        def step(self, actions: torch.Tensor) -> tuple[TensorDict, torch.Tensor, torch.Tensor, dict[str, Any]]:
            if self.steps % steps == 0:
                tick()
            self.steps += 1
            self.obs, reward, terminated, truncated, info = self.hover.step(actions)
            extras = {"time_outs": truncated & ~terminated}
            if args.sac:
                extras["final_obs"] = TensorDict(info["final_obs"], [self.num_envs])
            return self.get_observations(), reward, terminated | truncated, extras

    model = {"class_name": "MLPModel", "hidden_dims": args.hidden, "obs_normalization": args.normalize}
    if args.sac:
        model["activation"] = "relu"
        algorithm = {
            "class_name": "SAC",
            "num_updates": SAC_UPDATES,
            "batch_size": args.envs // 2,
            "gamma": SAC_GAMMA,
            "replay_buffer_capacity": SAC_STEPS_HELD * args.envs,
            "num_warmup_transitions": 0,
            "init_alpha": 0.1,
            "target_entropy": -2.0,
            "use_cuda_graph": args.compile != "false" and args.device == "cuda",
            # These turn its own additions off, so that both do the same work.
            "actor_update_interval": 1,
            "critic_loss_type": "mse",
            "exploration_type": "gaussian",
            "reward_normalization": False,
        }
    else:
        algorithm = {"class_name": "PPO", "entropy_coef": 0.005}  # Its defaults are the other settings.
    config = {
        "num_steps_per_env": steps,
        "obs_groups": {"actor": ["policy"], "critic": ["critic"]},
        "algorithm": {**algorithm, "use_mixed_precision": args.bf16},
        "actor": {**model, "distribution_cfg": {"class_name": f"{'Squashed' * args.sac}GaussianDistribution"}},
        "critic": {**model, "class_name": "QMLPModel"} if args.sac else model,
        "torch_compile_mode": "default" if args.compile == "true" else None,
    }
    runner = (OffPolicyRunner if args.sac else OnPolicyRunner)(Envs(), config, device=args.device)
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
    """The greedy policy's return, averaged over the first episode of each environment."""
    obs = hover.reset(seed=seed)[0]
    total = torch.zeros(hover.num_envs, device=hover.device)
    playing = torch.ones_like(total, dtype=torch.bool)
    while playing.any():
        obs, reward, terminated, truncated, _ = hover.step(policy(obs))
        total += reward * playing
        playing &= ~(terminated | truncated)
    return total.mean().item()


def measure(args: argparse.Namespace) -> dict[str, Any]:
    """The `seconds` of each round, the peak `bytes` on the device, and the parts that ran `eager`, with no graph."""
    run = ENTRANTS[args.entrant]
    gpu = args.device == "cuda"
    small = copy.copy(args)
    small.envs, small.rounds, small.compile = 8, 2, "false"
    run(small, lambda: None)  # Libraries and kernels are loaded before the memory is counted.
    gc.collect()
    if gpu:
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = torch.cuda.memory_allocated() if gpu else status("VmRSS")
    ticks = []

    def tick() -> None:
        if len(ticks) == args.wait_after:
            print(READY, flush=True)
            sys.stdin.readline()
        if gpu:
            torch.cuda.synchronize()
        ticks.append(time.process_time() if args.cpu_time else time.perf_counter())

    torch.manual_seed(args.seed)
    policy = run(args, tick)
    peak = torch.cuda.max_memory_allocated() if gpu else status("VmHWM")
    result = {"seconds": np.diff(ticks[args.wait_after or 0 :]).tolist(), "bytes": peak - before, "eager": args.eager}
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
    parser.add_argument("--sac", action="store_true", help="in the place of PPO; not for SB3")
    parser.add_argument(
        "--compile",
        default="auto",
        choices=("false", "auto", "true"),
        help="auto: CUDA graphs, which rsl_rl has only for SAC; true: also torch.compile",
    )
    parser.add_argument("--bf16", action="store_true", help="mixed precision; not for SB3")
    parser.add_argument("--uncapturable", action="store_true", help="keep the simulator out of rl_data's graphs")
    parser.add_argument("--wait-after", type=int, help="this many rounds warm up; a line of input starts the others")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("--seed", type=int, default=0)
    parser.set_defaults(eager={})
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print(json.dumps(measure(parser.parse_args())))


if __name__ == "__main__":
    main()
