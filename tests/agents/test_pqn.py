"""PQN's loss in a real run, against Q(lambda) worked out step by step from the saved weights."""

from functools import partial

import gymnasium as gym
import lightning as L
import pytest
import torch
from gymnasium import spaces
from toys import fit

from rl_data import RLDataModule, RolloutBuffer, TDLambda
from rl_data.agents import PQN

GAMMA, LAM = 0.9, 0.65


def q_values(weights, obs):
    def affine(name):
        return weights[f"online.1.{name}.weight"], weights[f"online.1.{name}.bias"]

    (w0, b0), (gain, shift), (w1, b1) = map(affine, ["layers.0", "norms.0", "layers.1"])
    x = w0 @ obs + b0
    x = (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt() * gain + shift
    return w1 @ x.relu() + b1


def reference_loss(weights, steps):
    length, lanes = steps.reward.shape
    errors = []
    for lane in range(lanes):
        target = None
        for t in reversed(range(length)):
            best = q_values(weights, steps.next_obs[t, lane]).max().detach()
            if steps.terminated[t, lane]:
                ahead = 0.0
            elif steps.truncated[t, lane] or t == length - 1:
                ahead = best
            else:
                ahead = (1 - LAM) * best + LAM * target
            target = steps.reward[t, lane] + GAMMA * ahead
            errors.append(q_values(weights, steps.obs[t, lane])[steps.action[t, lane]] - target)
    return torch.stack(errors).square().mean()


class Compared(PQN):
    def loss(self, batch):
        outputs = super().loss(batch)
        weights = dict(self.named_parameters())
        losses = outputs["loss"], reference_loss(weights, batch.steps)
        torch.testing.assert_close(*losses)
        gradients = [torch.autograd.grad(loss, list(weights.values()), retain_graph=True) for loss in losses]
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
        self.rounds.append(batch.steps)
        return outputs


@pytest.mark.parametrize(("radam", "optimizer"), [(True, torch.optim.RAdam), (False, torch.optim.Adam)])
def test_the_loss_and_its_gradient_are_those_of_q_lambda(radam, optimizer):
    L.seed_everything(0, verbose=False)
    env = partial(gym.make, "CartPole-v1", max_episode_steps=14)
    sizes = {"total_steps": 240, "num_envs": 4, "collect_steps": 20, "batch_size": 80, "passes": 1}
    data = RLDataModule(env, RolloutBuffer(steps=True), TDLambda(GAMMA, LAM), **sizes)
    agent = Compared(data.observation_space, data.action_space, hidden=[5], lr=0.1, radam=radam)
    agent.rounds = []
    fit(agent, data)
    assert type(agent.trainer.optimizers[0]) is optimizer
    assert len(agent.rounds) == 3
    assert any(steps.terminated.any() for steps in agent.rounds)
    assert any((steps.truncated & ~steps.terminated)[:-1].any() for steps in agent.rounds)


def test_the_value_and_the_action_are_the_best_legal_ones():
    space = spaces.Dict(observation=spaces.Box(-9, 9, (3,)), action_mask=spaces.MultiBinary(4))
    agent = PQN(space, spaces.Discrete(4, start=-1), hidden=[5])
    obs = {"observation": torch.randn(1, 3), "action_mask": torch.ones(1, 4)}
    q, order = q_values(agent.state_dict(), obs["observation"][0]).sort(descending=True)
    obs["action_mask"][0, order[0]] = 0
    torch.testing.assert_close(agent.value(obs), q[1:2])
    assert agent.act(obs)["action"] == order[1] - 1
