"""What the tests of losses share: agents with random weights, and their networks written out by hand."""

import torch
from gymnasium import spaces

from rl_data.batch import Transitions

OBS = spaces.Box(-9, 9, (3,))


CHOICES = spaces.Discrete(4)


B = 12


def scrambled(kind, action_space, **options):
    """An agent with random weights, so that its target networks differ too, and those weights by name."""
    torch.manual_seed(0)
    agent = kind(OBS, action_space, hidden=[5], **options)
    for parameter in agent.parameters():
        parameter.data.normal_(0, 0.7)
    return agent, dict(agent.named_parameters())


def perceptron(weights, name, x, activation=torch.relu):
    hidden = activation(weights[f"{name}.layers.0.weight"] @ x + weights[f"{name}.layers.0.bias"])
    return weights[f"{name}.layers.1.weight"] @ hidden + weights[f"{name}.layers.1.bias"]


def mean(values):
    return sum(values) / len(values)


def assert_same_loss(agent, actual, expected):
    """Compare the values, and the gradients, which show what is detached."""
    learned = [parameter for parameter in agent.parameters() if parameter.requires_grad]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    gradients = [torch.autograd.grad(loss, learned, materialize_grads=True) for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def transitions(action, **extras):
    return Transitions(
        obs=torch.randn(B, 3),
        action=action,
        returns=torch.randn(B),
        discount=torch.tensor([0.9, 0.0, 0.5] * 4),
        next_obs=torch.randn(B, 3),
        weight=torch.rand(B),
        index=torch.arange(B),
        extras=extras,
    )
