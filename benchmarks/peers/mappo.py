"""MAPPO on MPE's simple_spread, by rl_data and by TorchRL, with the settings of `experiment=mappo_spread`.

Both have the same layers, first weights by the same rule, and the same loss, batches and optimizer. Neither logs or
saves. Their final greedy policies are scored by one function, on the same episodes of the bare environment.
"""

import argparse
import json
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.race import OURS, print_header, print_row, python
from rl_data.agents.networks import MLP
from rl_data.collect.presets import pettingzoo

ENVS, STEPS, PASSES, BATCHES, AGENTS = 16, 50, 10, 4, 3
GAMMA, LAMBDA, RATE, ENTROPY = 0.9, 0.9, 1e-3, 0.01
EPISODES = 200
Policy = Callable[[Tensor], Tensor]  # From observations `[agents, 18]` to greedy actions `[agents]`.
Run = Callable[[int, int], Policy]  # Takes the steps and the seed.


def spread() -> Any:
    return pettingzoo("mpe/simple_spread-v4")


def rl_data_run() -> Run:
    import lightning as L

    from rl_data import GAE, RLDataModule, RolloutBuffer
    from rl_data.agents import PPO

    def run(steps: int, seed: int) -> Policy:
        sizes = {"num_envs": ENVS, "collect_steps": STEPS, "batch_size": ENVS * STEPS * AGENTS // BATCHES}
        options = {"total_steps": steps, "passes": PASSES, "seed": seed, "global_state": True}
        data = RLDataModule(spread, RolloutBuffer(), GAE(GAMMA, LAMBDA), **sizes, **options)
        agent = PPO(data.observation_space, data.action_space, lr=RATE, entropy_weight=ENTROPY, critic_obs=["state"])
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        L.Trainer(accelerator="cpu", max_epochs=-1, **quiet).fit(agent, data)
        return lambda obs: agent.act({"obs": obs})["action"]

    return run


class Centralised(nn.Module):
    """One value for all agents from their joined observations, which are MPE's state. It runs once a step."""

    def __init__(self) -> None:
        super().__init__()
        self.network = MLP(18 * AGENTS, [64, 64], 1, "tanh").orthogonal(1.0)

    def forward(self, obs: Tensor) -> Tensor:
        return self.network(obs.flatten(-2)).unsqueeze(-2).expand(*obs.shape[:-1], 1)


def torchrl_run() -> Run:
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import Collector
    from torchrl.envs import PettingZooWrapper, SerialEnv
    from torchrl.modules import ProbabilisticActor
    from torchrl.objectives.multiagent import MAPPOLoss

    def run(steps: int, seed: int) -> Policy:
        envs = SerialEnv(ENVS, lambda: PettingZooWrapper(spread()))
        envs.set_seed(seed * 1000)
        network = MLP(18, [64, 64], 5, "tanh").orthogonal(0.01)
        keys = {name: ("agent", name) for name in ("action", "reward", "done", "terminated", "value")}
        obs, logits = ("agent", "observation"), ("agent", "logits")
        actor = ProbabilisticActor(
            TensorDictModule(network, [obs], [logits]),
            in_keys=[logits],
            out_keys=[keys["action"]],
            distribution_class=torch.distributions.Categorical,
            return_log_prob=True,
        )
        critic = TensorDictModule(Centralised(), [obs], [keys["value"]])
        loss = MAPPOLoss(actor, critic, entropy_coeff=ENTROPY, critic_coeff=0.5, loss_critic_type="l2")
        loss.set_keys(**keys)
        loss.make_value_estimator(gamma=GAMMA, lmbda=LAMBDA)
        optimizer = torch.optim.Adam(loss.parameters(), RATE, eps=1e-5, fused=True)
        for steps_taken in Collector(envs, actor, frames_per_batch=ENVS * STEPS, total_frames=steps):
            with torch.no_grad():
                loss.value_estimator(steps_taken, params=loss.critic_network_params, target_params=None)
            frames = steps_taken.exclude("next", "collector").reshape(-1)
            for _ in range(PASSES):
                for chosen in torch.randperm(len(frames)).chunk(BATCHES):
                    losses = loss(frames[chosen])
                    optimizer.zero_grad()
                    (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
                    nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                    optimizer.step()
        return lambda obs: network(obs).argmax(-1)

    return run


ENTRANTS = {OURS: rl_data_run, "TorchRL": torchrl_run}


@torch.no_grad()
def team_return(policy: Policy) -> float:
    env = spread()
    total = 0.0
    for episode in range(EPISODES):
        obs, _ = env.reset(seed=10**6 + episode)
        while env.agents:
            actions = policy(torch.from_numpy(np.stack([obs[agent] for agent in env.agents])))
            obs, rewards, *_ = env.step(dict(zip(env.agents, actions.tolist(), strict=True)))
            total += sum(rewards.values())
    return total / EPISODES


def measure(entrant: str, steps: int, seed: int) -> dict[str, float]:
    """The times leave out imports and the scoring."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    run = ENTRANTS[entrant]()
    torch.manual_seed(seed)
    wall, cpu = time.perf_counter(), time.process_time()
    policy = run(steps, seed)
    return {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu, "return": team_return(policy)}


def report(steps: int, seeds: int) -> None:
    print_header(f"MAPPO on simple_spread, {steps:,} steps", "Entrant", "Seed", "Team return", "Wall, s", "CPU, s")
    results: dict[str, list[dict[str, float]]] = {name: [] for name in ENTRANTS}
    for seed in range(seeds):
        for name in list(ENTRANTS)[:: -1 if seed % 2 else 1]:
            printed = python("-m", "benchmarks.peers.mappo", f"--only={name}", f"--steps={steps}", f"--seed={seed}")
            results[name].append(found := json.loads(printed.splitlines()[-1]))
            print_row(name, str(seed), *(f"{found[key]:.1f}" for key in ("return", "wall", "cpu")))
    for name, runs in results.items():
        means = (statistics.mean(run[key] for run in runs) for key in ("return", "wall", "cpu"))
        print_row(name, "mean", *(f"{mean:.1f}" for mean in means))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.peers.mappo", description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", choices=ENTRANTS, help="one run in this process, which prints a JSON line")
    parser.add_argument("--seed", type=int, default=0, help="of that run")
    args = parser.parse_args()
    if args.only:
        print(json.dumps(measure(args.only, args.steps, args.seed)))
    else:
        report(args.steps, args.seeds)


if __name__ == "__main__":
    main()
