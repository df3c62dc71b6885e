"""Every option of a reference agent has an effect, or is refused."""

import inspect

import pytest
import torch
from agent_toys import build, weights
from gymnasium import spaces
from toys import fit

from rl_data import SettingError
from rl_data.agents import A2C, DQN, IQL, PPO, PQN, R2D2, REINFORCE, SAC, TD3, Agent, ApeX, DQfD
from rl_data.cli import arguments
from rl_data.cli.build import Builder
from rl_data.cli.config import to_plain, typed

BOX = spaces.Box(-1, 1, (2,))
DISCRETE = spaces.Discrete(2)
UNUSED = {  # the option: the agent, its action space, and the options that leave it without effect
    "ppo-final_lr": (PPO, DISCRETE, {"desired_kl": 0.01}),
    "ppo-log_std": (PPO, DISCRETE, {}),
    "iql-log_std": (IQL, DISCRETE, {}),
    "sac-log_std": (SAC, BOX, {}),
    "sac-target_entropy": (SAC, BOX, {"learn_temperature": False}),
    "reinforce-cap": (REINFORCE, DISCRETE, {}),
    "reinforce-value_weight": (REINFORCE, DISCRETE, {"baseline": False}),
}


@pytest.mark.parametrize("case", UNUSED)
def test_an_option_without_effect_is_refused(case):
    option = case.partition("-")[2]
    kind, action_space, others = UNUSED[case]
    kind(BOX, action_space, hidden=[4], **others).refuse_unused_options()
    with pytest.raises(SettingError, match=f"{option} has no effect"):
        kind(BOX, action_space, hidden=[4], **others, **{option: 0.25}).refuse_unused_options()


def test_a_new_run_refuses_it_and_a_saved_run_goes_on():
    options = {"desired_kl": 0.01, "final_lr": 0.0}
    agent, data = build(PPO, **options)
    with pytest.raises(SettingError, match="final_lr has no effect beside desired_kl"):
        fit(agent, data)
    assert data.env_steps == 0

    fit(*build(PPO, desired_kl=0.01), max_steps=6).save_checkpoint("saved.ckpt")
    resumed = [fit(*build(PPO, **given), "saved.ckpt").lightning_module for given in (options, {"desired_kl": 0.01})]
    assert torch.equal(*map(weights, resumed))


def built(*overrides):
    command = arguments.read(list(overrides))
    with arguments.composer(None) as compose:
        config = typed(to_plain(compose(command.overrides)))
    return Builder(config, map(arguments.key_of, command.overrides)).run()


def test_the_command_line_refuses_only_what_was_typed():
    _, agent = built("buffer=rollout", "+agent.desired_kl=0.01")
    assert agent.final_lr == 0
    agent.refuse_unused_options()
    with pytest.raises(SettingError, match="final_lr has no effect"):
        built("buffer=rollout", "+agent.desired_kl=0.01", "agent.final_lr=1e-5")
    with pytest.raises(SettingError, match="horizon has no effect on-policy"):
        built("buffer=rollout", "estimator=td_lambda", "estimator.horizon=3")


def numeric_options(kind):
    for base in (base for base in kind.__mro__ if issubclass(base, Agent)):
        for name, parameter in inspect.signature(base.__init__).parameters.items():
            if parameter.annotation in (int, float, float | None):
                yield name


@pytest.mark.parametrize("kind", [DQN, DQfD, ApeX, R2D2, PQN, SAC, TD3, IQL, PPO, A2C, REINFORCE])
def test_every_numeric_option_refuses_nan(kind):
    action_space = DISCRETE if kind in (DQN, DQfD, ApeX, R2D2, PQN) else BOX
    others = {"smooth_steps": 4} if kind is SAC else {}
    for option in numeric_options(kind):
        with pytest.raises(SettingError, match=option):
            kind(BOX, action_space, hidden=[4], **others | {option: float("nan")})


def test_a_target_of_a_replaced_network_is_refused():
    agent, data = build(DQN)
    agent.online = torch.nn.Linear(4, 2)
    with pytest.raises(SettingError, match=r"DQN\.target follows a network that was replaced"):
        fit(agent, data)
