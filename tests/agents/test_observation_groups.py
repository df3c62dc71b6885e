"""`actor_obs` and `critic_obs`: each network reads its own keys, and no others."""

from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces
from toys import Spaces, fit

from rl_data import GAE, NStep, NStepBuffer, RLDataModule, RolloutBuffer, SequenceBuffer, VTrace
from rl_data.agents import A2C, DQN, IQL, PPO, R2D2, REINFORCE, SAC, TD3
from rl_data.settings import SettingError

OBS = spaces.Dict(
    camera=spaces.Box(0, 255, (8, 8), np.uint8),
    joints=spaces.Box(-1, 1, (3,)),
    map=spaces.Box(0, 255, (9, 9), np.uint8),
    secret=spaces.Box(-1, 1, (5,)),
    unused=spaces.Box(-1, 1, (2,)),
)
BOX = spaces.Box(-1, 2, (2,))
GROUPS = {"actor_obs": ["joints", "camera"], "critic_obs": ["secret", "map"]}
SETUPS = {
    "ppo": lambda: (PPO, RolloutBuffer(), GAE(0.9, 0.9)),
    "ppo_clipped_value": lambda: (partial(PPO, clip_value=True), RolloutBuffer(storage="device"), GAE(0.9, 0.9)),
    "ppo_lstm": lambda: (partial(PPO, memory=4), RolloutBuffer(4), GAE(0.9, 0.9)),
    "a2c": lambda: (A2C, RolloutBuffer(), VTrace(0.9, 0.9)),
    "sac": lambda: (SAC, NStepBuffer(99), NStep(2, 0.9)),
    "td3": lambda: (TD3, NStepBuffer(99), NStep(2, 0.9)),
    "iql": lambda: (IQL, NStepBuffer(99), NStep(2, 0.9)),
}


def observations(seed, keys=OBS):
    OBS.seed(seed)
    samples = [OBS.sample() for _ in range(6)]
    return {key: torch.as_tensor(np.stack([sample[key] for sample in samples])) for key in keys}


def keys_that_change(function):
    def result(obs):
        torch.manual_seed(0)
        return function(obs)

    obs, other = observations(0), observations(1)
    return {key for key in OBS if not torch.equal(result(obs), result(obs | {key: other[key]}))}


def second_action(agent, explore, obs):
    """A recurrent agent might carry a key over in its state."""
    state = agent.initial_state(6) if hasattr(agent, "initial_state") else None
    return agent.act(obs, agent.act(obs, state, explore).get("state"), explore)["action"]


@pytest.mark.parametrize("setup", SETUPS)
def test_each_network_learns_and_reads_only_its_keys(setup):
    L.seed_everything(0, verbose=False)
    kind, buffer, estimator = SETUPS[setup]()
    sizes = {"total_steps": 32, "num_envs": 2, "collect_steps": 8, "batch_size": 8}
    agent = kind(OBS, BOX, hidden=[8], normalize_obs=True, **GROUPS)
    before = {name: weight.clone() for name, weight in agent.named_parameters() if weight.requires_grad}
    fit(agent, RLDataModule(partial(Spaces, OBS, BOX), buffer, estimator, **sizes))
    assert not [name for name, weight in before.items() if torch.equal(weight, agent.get_parameter(name))]
    for explore in (False, True):
        assert keys_that_change(partial(second_action, agent, explore)) == {"joints", "camera"}
    if isinstance(agent, (PPO, A2C)):
        assert keys_that_change(lambda obs: agent.value(obs, agent.initial_state(6))) == {"secret", "map"}
    else:
        assert keys_that_change(agent.critics.encoder) == {"secret", "map"}


@pytest.mark.parametrize("kind", [PPO, A2C, SAC, TD3, IQL])
def test_acting_needs_only_the_actors_keys(kind):
    agent = kind(OBS, BOX, normalize_obs=True, **GROUPS)
    few = observations(0, GROUPS["actor_obs"])
    assert torch.equal(agent.act(few)["action"], agent.act(observations(0))["action"])


def test_q_reads_only_the_actors_keys():
    assert keys_that_change(DQN(OBS, spaces.Discrete(3), actor_obs=["secret"]).value) == {"secret"}
    agent = R2D2(OBS, spaces.Discrete(3), actor_obs=["joints"])
    assert keys_that_change(lambda obs: agent.act(obs, agent.initial_state(6))["state"][0]) == {"joints"}
    data = RLDataModule(
        partial(Spaces, OBS, spaces.Discrete(3)), SequenceBuffer(99, 2), NStep(1, 0.9), total_steps=16, collect_steps=8
    )
    assert fit(agent, data).global_step == 2


def test_a_group_of_one_vector_is_not_copied():
    obs = observations(0)
    for_actor, for_critic = PPO(OBS, BOX, actor_obs=["joints"], critic_obs=["secret"]).features(obs)
    assert for_actor is obs["joints"] and for_critic is obs["secret"]


@pytest.mark.parametrize(
    "typed, clean",
    [("joints", ["joints"]), (("secret", "joints", "secret"), ["joints", "secret"]), (list(OBS)[::-1], None)],
)
def test_the_spelling_of_a_group_does_not_matter(typed, clean):
    def action(keys):
        torch.manual_seed(0)
        return PPO(OBS, BOX, actor_obs=keys).act(observations(0))["action"]

    assert torch.equal(action(typed), action(clean))


REFUSALS = {
    "misspelt": (PPO, OBS, {"actor_obs": ["joint"]}, "actor_obs has 'joint'.*Did you mean joints.*camera, joints, map"),
    "the_critics": (SAC, OBS, {"critic_obs": ["map", "height"]}, "critic_obs has 'height'"),
    "empty": (A2C, OBS, {"actor_obs": []}, "actor_obs needs one or more"),
    "no_dict": (PPO, BOX, {"actor_obs": ["policy"]}, r"needs a Dict observation, but env has Box"),
    "no_critic": (REINFORCE, OBS, {"baseline": False, "critic_obs": ["map"]}, "critic_obs needs a critic"),
}


@pytest.mark.parametrize("kind, space, options, message", REFUSALS.values(), ids=REFUSALS)
def test_refusals(kind, space, options, message):
    with pytest.raises(SettingError, match=message):
        kind(space, BOX, **options)
