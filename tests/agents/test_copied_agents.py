"""The manual has users copy an agent's file, so what any release's files import must stay."""

import pkgutil

import pytest

IMPORTED = {
    "rl_data": "nest",
    "rl_data.agents.a2c": "A2C",
    "rl_data.agents.base": "Agent Outputs",
    "rl_data.agents.distributions": (
        "Bounds discrete_actions epsilon_greedy explained_variance gaussian_log_prob "
        "greedy_evaluation legal_actions masked masked_mean pick policy_for standardized "
    ),
    "rl_data.agents.dqn": "DQN",
    "rl_data.agents.networks": (
        "Critics Encoder Keys MLP Memories Memory Pair QHead State Target "
        "observation_group observation_groups orthogonal select with_frozen_weights "
    ),
    "rl_data.agents.smooth": "SmoothActor SmoothGaussian",
    "rl_data.batch": "Samples Sequences Steps Transitions",
    "rl_data.buffers.replay": "Replay",
    "rl_data.buffers.sequence": "SequenceBuffer",
    "rl_data.collect.spaces": "describe",
    "rl_data.nest": "Nest",
    "rl_data.settings": "SettingError count positive within",
}


@pytest.mark.parametrize("module", IMPORTED)
def test_a_copied_agent_finds_its_imports(module):
    for name in IMPORTED[module].split():
        assert pkgutil.resolve_name(f"{module}.{name}") is not None
