"""One small run of each kind, by name. `test_resume.py` resumes every one, so a new feature with state adds a row."""

from functools import partial

import gymnasium as gym
import lightning as L
import torch
from draw_toys import Threefold, three_draws
from game_toys import Crowd, Table
from offline_toys import Validating, recorded
from stream_toys import StreamCritic, Toll, three_streams

from rl_data import (
    GAE,
    Anneal,
    Draw,
    EpisodeBuffer,
    Hindsight,
    MonteCarlo,
    NStep,
    NStepBuffer,
    Prioritized,
    RLDataModule,
    RolloutBuffer,
    SelfPlay,
    SequenceBuffer,
    returns,
)
from rl_data.agents import DQN, IQL, PPO, R2D2, REINFORCE, SAC, TD3, Groups
from rl_data.collect import presets
from rl_data.collect.envs import EnvRecipe
from rl_data.collect.hover import Hover
from rl_data.collect.tasks import BitFlip

SIZES = {"total_steps": 96, "num_envs": 2, "collect_steps": 8, "batch_size": 6, "eval_episodes": 2}
CARTPOLE, PENDULUM, HOVER = "CartPole-v1", "Pendulum-v1", partial(Hover, device="cpu", max_steps=7)
SPREAD = partial(presets.pettingzoo, "mpe/simple_spread-v4", max_cycles=5)
SPEAKER_LISTENER = partial(presets.pettingzoo, "mpe/simple_speaker_listener-v4", max_cycles=5)
CONNECT_FOUR = partial(presets.pettingzoo, "classic/connect_four-v3")
VMAS = partial(presets.vmas, "navigation", max_steps=5, n_agents=2)
SPEAKER_GROUPS = {"groups": {"speaker": ["speaker_0"], "listener": ["listener_0"]}}
TWO_GROUPS = {"groups": {"few": ["agent_1"], "many": ["agent_2", "agent_0"]}}
STATE = {"global_state": True}
SELF_PLAY = {"self_play": SelfPlay(2, 24, 0.3), "eval_opponent": "random"}


def small(kind, **options):
    """A constructor of a reference agent with one narrow layer."""
    return partial(kind, hidden=[8], normalize_obs=True, **options)


def off_policy(env, make_agent, buffer=None, estimator=None, **options):
    """The agent's constructor and the DataModule's arguments. The default buffer wraps around in the fourth round."""
    parts = {"buffer": NStepBuffer(60) if buffer is None else buffer, "estimator": estimator or NStep(3, 0.9)}
    return make_agent, {"env": env, **parts, **SIZES, "updates": 3, "warmup_steps": 20, **options}


def on_policy(env, make_agent, buffer=None, estimator=None, **options):
    parts = {"buffer": RolloutBuffer() if buffer is None else buffer, "estimator": estimator or GAE(0.9, 0.9)}
    return make_agent, {"env": env, **parts, **SIZES, "passes": 2, **options}


def prioritized(storage="ram"):
    """A memmap has room for the whole run: its checkpoint refers to its file, which later steps would overwrite."""
    return NStepBuffer(900 if storage == "memmap" else 60, Prioritized(), storage=storage)


def named_draws(storage):
    buffer = NStepBuffer(60, storage=storage)
    episode = {"observations": torch.ones(7, 4).cumsum(0), "actions": [0] * 6, "rewards": [2] * 6}
    buffer.add_demonstrations([episode | dict.fromkeys(["terminations", "truncations"], [False] * 6)], share=0.4)
    schedule = {"total_steps": 96, "num_envs": 2, "collect_steps": 8, "updates": 3, "eval_episodes": 2}
    return Threefold, {"env": CARTPOLE, "buffer": buffer, "draws": three_draws(), **schedule}


def goals_and_chunks(storage):
    make_agent, arguments = named_draws(storage)
    critic = Draw(4, NStep(3, 0.9), repeat=2, future=0.9, share=Anneal(0.6, 0.1, 12))
    chunks = Draw(3, length=4, full=True, future=0.9, sampler=Prioritized())
    return make_agent, arguments | {"draws": arguments["draws"] | {"critic": critic, "model": chunks}}


def offline(make_buffer, storage):
    parts = {"episodes": recorded(), "draws": NStep(2, 0.5), "buffer": make_buffer(storage=storage)}
    return Validating, {**parts, "batch_size": 4, "updates": 16, "holdout": 0.25}


ASYMMETRIC = {"actor_obs": ["policy"], "critic_obs": ["critic"]}
FIXED_TEMPERATURE = {"temperature": 0.5, "learn_temperature": False}
MAPPO = small(PPO, critic_obs=["state"], final_lr=0.0, target_kl=1e-5)
RUNS = {
    "uniform": lambda: off_policy(CARTPOLE, small(DQN)),
    "same_step": lambda: off_policy(EnvRecipe(PENDULUM, autoreset="same_step"), small(SAC), estimator=NStep(1, 0.9)),
    "native_vector": lambda: off_policy(partial(gym.make_vec, CARTPOLE, 2), small(DQN)),
    "hindsight": lambda: off_policy(partial(BitFlip, 4), small(DQN), NStepBuffer(60, hindsight=Hindsight())),
    "sequences": lambda: off_policy(CARTPOLE, small(R2D2), SequenceBuffer(60, 4, 2, 1, Prioritized()), NStep(2, 0.9)),
    "rollout": lambda: on_policy(
        CARTPOLE, small(PPO), RolloutBuffer(recompute=True), GAE(0.9, 0.9, [returns.ScaleByReturn(0.9)])
    ),
    "recurrent": lambda: on_policy(CARTPOLE, small(PPO, memory=4), RolloutBuffer(3)),
    "episodes": lambda: on_policy(
        CARTPOLE, small(REINFORCE), EpisodeBuffer(), MonteCarlo(0.9, [returns.Normalize(running=True)])
    ),
    # A round has 8 steps, so noise that lasts 4 is drawn anew at each checkpoint, and noise that lasts 5 is not.
    "gsde_sac-4": lambda: off_policy(PENDULUM, small(SAC, smooth_steps=4, **FIXED_TEMPERATURE)),
    "gsde_sac-5": lambda: off_policy(PENDULUM, small(SAC, smooth_steps=5, **FIXED_TEMPERATURE)),
    "gsde_ppo-4": lambda: on_policy(PENDULUM, small(PPO, smooth_steps=4)),
    "gsde_ppo-5": lambda: on_policy(PENDULUM, small(PPO, smooth_steps=5)),
    "named_draws-ram": lambda: named_draws("ram"),
    "named_draws-device": lambda: named_draws("device"),
    "goals_and_chunks-ram": lambda: goals_and_chunks("ram"),
    "goals_and_chunks-device": lambda: goals_and_chunks("device"),
    "mappo": lambda: on_policy(SPREAD, MAPPO, **STATE),
    "mappo_groups": lambda: on_policy(SPEAKER_LISTENER, MAPPO, **STATE, **SPEAKER_GROUPS),
    "mappo_vmas": lambda: on_policy(VMAS, MAPPO, **STATE),
    "td3_groups": lambda: off_policy(partial(SPEAKER_LISTENER, continuous_actions=True), small(TD3), **SPEAKER_GROUPS),
    "deaths-ram": lambda: off_policy(Crowd, small(DQN), prioritized(), **STATE, **TWO_GROUPS),
    "deaths-device": lambda: off_policy(Crowd, small(DQN), NStepBuffer(60, storage="device"), **STATE),
    "deaths-memmap": lambda: off_policy(Crowd, small(DQN), NStepBuffer(900, storage="memmap"), **STATE, **TWO_GROUPS),
    "teams": lambda: on_policy(Crowd, small(PPO), teams=True),
    "turns_sequences": lambda: off_policy(
        Table, small(R2D2), SequenceBuffer(120, 4, 2, 1, Prioritized()), NStep(2, 0.9), **TWO_GROUPS
    ),
    "turns_episodes": lambda: on_policy(Table, small(REINFORCE), EpisodeBuffer(), MonteCarlo(0.9)),
    "self_play": lambda: on_policy(CONNECT_FOUR, small(PPO, memory=4), RolloutBuffer(3), **SELF_PLAY),
    "self_play_groups": lambda: off_policy(Table, small(DQN), **SELF_PLAY, **TWO_GROUPS),
}
_ON_ANY_STORAGE = {
    "prioritized": lambda storage: off_policy(CARTPOLE, small(DQN), prioritized(storage)),
    "td3": lambda storage: off_policy(PENDULUM, small(TD3), prioritized(storage)),
    "iql": lambda storage: off_policy(PENDULUM, small(IQL), prioritized(storage)),
    "streams": lambda storage: off_policy(Toll, StreamCritic, NStepBuffer(storage=storage), three_streams(False)),
    "offline": partial(offline, NStepBuffer),
    "offline_prioritized": lambda storage: offline(partial(NStepBuffer, sampler=Prioritized()), storage),
    "offline_sequences": lambda storage: offline(partial(SequenceBuffer, length=3, sampler=Prioritized()), storage),
}
_IN_RAM_OR_ON_A_DEVICE = {
    "streams_rollout": lambda storage: on_policy(
        Toll, StreamCritic, RolloutBuffer(storage=storage), three_streams(True)
    ),
    "simulator_ppo": lambda storage: on_policy(HOVER, small(PPO, **ASYMMETRIC), RolloutBuffer(storage=storage)),
    "simulator_sac": lambda storage: off_policy(HOVER, small(SAC, **ASYMMETRIC), NStepBuffer(60, storage=storage)),
}
for _runs, _storages in (_ON_ANY_STORAGE, ["ram", "device", "memmap"]), (_IN_RAM_OR_ON_A_DEVICE, ["ram", "device"]):
    RUNS |= {f"{name}-{storage}": partial(run, storage) for name, run in _runs.items() for storage in _storages}


def agent_for(data, make_agent, **options):
    """One agent for the DataModule's spaces, or one for each of its groups."""
    observed, actions = data.observation_space, data.action_space
    if len(data.buffers) < 2:
        return make_agent(observed, actions, **options)
    return Groups({name: make_agent(observed[name], actions[name], **options) for name in actions})


def build(run, seed=0, kind=RLDataModule, **options):
    """The agent and the DataModule of a run: a name in `RUNS`, or what one of its rows returns."""
    make_agent, arguments = RUNS[run]() if isinstance(run, str) else run
    data = (kind if "env" in arguments else kind.offline)(**arguments | options)
    assert data.action_space is not None  # Builds an environment, which may use the global generators: seed afterwards.
    L.seed_everything(seed, verbose=False)
    return agent_for(data, make_agent), data
