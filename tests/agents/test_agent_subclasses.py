"""Subclasses of the reference agents, as the manual describes them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from agent_toys import build, weights
from toys import fit

from rl_data.agents import A2C, DQN, PPO, R2D2, REINFORCE, SAC, DQfD


def trained(kind, **options):
    agent, data = build(kind, **options)
    before = weights(agent)
    trainer = fit(agent, data)
    assert trainer.global_step == data.updates_done == 16
    assert not torch.equal(before, weights(agent))
    return agent, data


def test_a_loss_of_ones_own_that_gives_nothing_else():
    class Rewritten(DQN):
        def loss(self, batch):
            q = self.online(self.see(batch.obs)).gather(1, batch.action[:, None])[:, 0]
            with torch.no_grad():
                ahead = self.target.network(self.see(batch.next_obs)).amax(1)
            return {"loss": F.huber_loss(q, batch.returns + batch.discount * ahead)}

    options = {"double": False, "normalize_obs": True, "target_every": 3}
    torch.testing.assert_close(weights(trained(Rewritten, **options)[0]), weights(trained(DQN, **options)[0]))


@pytest.mark.parametrize("kind", [DQN, R2D2, SAC, PPO, A2C, REINFORCE])
def test_a_loss_that_extends_the_inherited_one_by_progress(kind):
    seen = []

    class Decayed(kind):
        def loss(self, batch):
            seen.append((self.progress, self.data.updates_done))
            decay = sum(weight.square().sum() for weight in self.parameters() if weight.requires_grad)
            return {"loss": super().loss(batch)["loss"] + 1e4 * self.progress * decay}

    assert weights(trained(Decayed)[0]).norm() < weights(trained(kind)[0]).norm()
    assert seen == [((1 + update // 4) / 4, update) for update in range(16)]


def test_choose_gives_the_greedy_index_and_act_explores_around_it():
    class Left(DQN):
        def choose(self, obs, state, explore):
            return {"action": torch.zeros(len(obs), dtype=torch.long)}

    agent, _ = trained(Left, epsilon=0.5)
    obs = torch.zeros(2000, 4)
    assert not agent.act(obs, None, False)["action"].any()
    acted = agent.act(obs, None, True)
    assert 0.2 < acted["action"].float().mean() < 0.3
    torch.testing.assert_close(acted["log_prob"].exp(), 0.75 - 0.5 * acted["action"])


@pytest.mark.parametrize("kind", [DQN, R2D2, SAC, PPO, A2C])
def test_see_stands_before_every_network(kind):
    class Blind(kind):
        def see(self, obs):
            return 0 * super().see(obs)

    agent, data = build(Blind)
    first = next(module for module in agent.modules() if isinstance(module, torch.nn.Linear)).weight
    columns = slice(data.observation_space.shape[0])
    before = first[:, columns].clone()
    fit(agent, data)
    assert data.updates_done == 16 and torch.equal(first[:, columns], before)


def test_after_update_sees_the_new_weights_and_moves_the_target():
    calls = []

    class Soft(DQN):
        def after_update(self, updates_done):
            expected = 0.75 * weights(self.target.network) + 0.25 * weights(self.online)
            self.target.follow(0.25)
            torch.testing.assert_close(weights(self.target.network), expected)
            calls.append((updates_done, weights(self.online)))

    agent, _ = trained(Soft)
    assert [count for count, _ in calls] == list(range(1, 17))
    assert torch.equal(calls[-1][1], weights(agent.online))


@pytest.mark.parametrize("kind", [PPO, A2C, REINFORCE])
@pytest.mark.parametrize("part, idle", [("policy_loss", "actor"), ("value_loss", "critic")])
def test_each_part_of_an_on_policy_loss_can_be_replaced(kind, part, idle):
    def nothing(self, *args):
        return 0 * getattr(kind, part)(self, *args)

    changed = type("Changed", (kind,), {part: nothing})
    before = weights(getattr(build(changed)[0], idle))
    assert torch.equal(weights(getattr(trained(changed)[0], idle)), before)


@pytest.mark.parametrize("kind", [DQN, PPO])
def test_a_training_step_that_calls_super_and_hooks_that_do_not(kind):
    class Watching(kind):
        def training_step(self, batch, batch_idx):
            outputs = super().training_step(batch, batch_idx)
            self.outputs.append(outputs["loss"].item())
            return outputs

        def on_fit_start(self):
            self.outputs = []

        def on_train_batch_start(self, batch, batch_idx):
            pass

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert outputs["loss"] == self.outputs[-1]

    options = {"final_lr": 0.0, "max_grad_norm": 0.01}
    assert torch.equal(weights(trained(Watching, **options)[0]), weights(trained(kind, **options)[0]))


def test_the_inherited_training_step_has_stepped_when_it_returns():
    class Projecting(DQN):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            self.online[1].layers[0].bias.data.zero_()

    agent = trained(Projecting)[0]
    assert not agent.online[1].layers[0].bias.any()
    assert not torch.equal(agent.online[1].layers[0].weight, build(Projecting)[0].online[1].layers[0].weight)


def test_a_training_step_that_steps_the_optimizer_itself():
    class ByHand(SAC):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            outputs = self.loss(batch)
            self.optimizers().zero_grad()
            self.manual_backward(outputs["loss"])
            self.optimizers().step()
            self.after_update(self.data.updates_done + 1)
            return {"loss": outputs["loss"].detach()}

    torch.testing.assert_close(weights(trained(ByHand)[0]), weights(trained(SAC)[0]))


def test_a_trained_agent_can_be_copied():
    agent, _ = trained(DQN)
    twin = copy.deepcopy(agent)
    twin.online[1].layers[0].bias.data += 1
    twin.target.follow(1.0)
    assert torch.equal(weights(twin.target), weights(twin.online))
    assert not torch.equal(weights(twin.online), weights(agent.online))


def test_dqfd_is_a_dqn():
    assert issubclass(DQfD, DQN)
