"""gSDE in SAC and PPO."""

import pytest
import runs
import torch
from commands import TINY, assert_same_weights, train_on_two_ranks
from gymnasium import spaces
from torch.distributions import Normal
from toys import fit

from rl_data.agents import PPO, SAC
from rl_data.settings import SettingError

OBS = spaces.Box(-1, 1, (3,))
ACTIONS = spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize("kind", [SAC, PPO])
@torch.no_grad()
def test_each_environment_keeps_its_noise_for_so_many_steps(kind):
    agent = kind(OBS, ACTIONS, hidden=[8], smooth_steps=3)
    obs = torch.ones(2, 3)
    actions = []
    for _ in range(7):
        actions.append(agent.act(obs, None, True)["action"])
        agent.act(torch.ones(5, 3), None, False)  # An evaluation in between is no step.
    kept = [torch.equal(now, before) for now, before in zip(actions[1:], actions, strict=False)]
    assert kept == [True, True, False, True, True, False]
    assert not torch.equal(*actions[0])


@torch.no_grad()
def test_ppos_log_prob_is_the_density_of_the_actions_that_it_takes():
    torch.manual_seed(0)
    agent = PPO(OBS, ACTIONS, hidden=[8], smooth_steps=4)
    agent.actor.log_std.uniform_(-2, 0)
    obs = torch.tensor([[0.5, -1.0, 0.2]]).expand(40_000, -1)
    acted = agent.act(obs, None, True)
    seen = Normal(acted["action"].mean(0), acted["action"].std(0))
    assert (acted["log_prob"] - seen.log_prob(acted["action"]).sum(-1)).abs().mean() < 0.02
    _, entropy = agent.policy.score(agent.actor(obs[:1]), None, acted["action"][:1])
    assert entropy.item() == pytest.approx(seen.entropy().sum().item(), abs=0.02)
    torch.testing.assert_close(agent.act(obs[:1])["action"][0], seen.mean, atol=0.02, rtol=0)


@torch.no_grad()
def test_sac_learns_from_the_distribution_that_it_acts_with():
    torch.manual_seed(0)
    agent = SAC(OBS, ACTIONS, hidden=[8], smooth_steps=4, log_std=-1)
    obs = torch.tensor([[0.5, -1.0, 0.2]]).expand(40_000, -1)
    acted = agent.act(obs, None, True)["action"]
    torch.testing.assert_close(torch.std_mean(acted, 0), torch.std_mean(agent.sample(obs)[0], 0), atol=0.01, rtol=0)


@pytest.mark.parametrize("run", ["gsde_sac-5", "gsde_ppo-5"])
def test_the_noise_is_learned_and_a_fixed_temperature_is_not(run):
    agent, data = runs.build(run, total_steps=32)
    initial = agent.actor.log_std.clone()
    fit(agent, data)
    assert (agent.actor.log_std != initial).any()
    assert isinstance(agent, PPO) or agent.log_temperature.exp().item() == pytest.approx(0.5)


@pytest.mark.slow
def test_each_rank_resumes_with_its_own_noise():
    settings = "agent=sac", "env.id=Pendulum-v1", "agent.smooth_steps=5", "collect_steps=8", *TINY
    train_on_two_ranks("whole", *settings, "total_steps=128")
    train_on_two_ranks("parts", *settings)
    train_on_two_ranks("parts", "resume=parts", "total_steps=128")
    assert_same_weights("whole", "parts")


def test_bad_settings_are_named():
    with pytest.raises(SettingError, match="smooth_steps needs Box actions"):
        PPO(OBS, spaces.Discrete(2), smooth_steps=4)
    with pytest.raises(SettingError, match="smooth_steps must be a whole number"):
        SAC(OBS, ACTIONS, smooth_steps=-1)
