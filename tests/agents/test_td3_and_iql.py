"""TD3 and IQL: their losses against the papers' formulas, row by row, and their runs."""

from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from agent_toys import weights
from commands import checkpoint, metrics, result, train
from gymnasium import spaces
from lightning.pytorch.callbacks import LambdaCallback
from loss_reference import CHOICES, OBS, B, assert_same_loss, mean, perceptron, scrambled, transitions
from resuming import saving_at
from torch.distributions import Categorical, Normal
from toys import Fingerprint, Spaces, fit

from examples import record_mixed
from rl_data import NStep, NStepBuffer, RLDataModule, TDLambda
from rl_data.agents import IQL, TD3
from rl_data.settings import SettingError

BOX = spaces.Box(-1, 5, (2,))


def both(weights, name, s, a):
    return [perceptron(weights, f"{name}.{which}", torch.cat([s, a]))[0] for which in ("first", "second")]


@pytest.mark.parametrize("due", [True, False])
def test_td3s_loss(monkeypatch, due):
    agent, weights = scrambled(TD3, BOX, target_noise=0.4, target_noise_clip=0.3)
    agent.actor_is_due = due
    batch, noise = transitions(6 * torch.rand(B, 2) - 1), torch.randn(B, 2)
    monkeypatch.setattr(torch, "randn_like", lambda _: noise)
    constant = {name: weight.detach() for name, weight in weights.items()}
    rows, errors = [], []
    for i, (s, later) in enumerate(zip(batch.obs, batch.next_obs, strict=True)):
        smoothed = perceptron(constant, "target_actor.network.1", later).tanh() + (0.4 * noise[i]).clip(-0.3, 0.3)
        y = batch.returns[i] + batch.discount[i] * min(both(constant, "target.network", later, smoothed.clip(-1, 1)))
        deltas = [q - y for q in both(weights, "critics", s, (batch.action[i] - 2) / 3)]
        q_1, _ = both(constant, "critics", s, perceptron(weights, "actor.1", s).tanh())
        rows.append(batch.weight[i] * (deltas[0] ** 2 + deltas[1] ** 2) - due * q_1)
        errors.append(mean([delta.abs() for delta in deltas]))
    outputs = agent.loss(batch)
    assert_same_loss(agent, outputs["loss"], mean(rows))
    torch.testing.assert_close(outputs["priority"], torch.stack(errors))


@pytest.mark.parametrize("beta", [0.0, 0.8])
@pytest.mark.parametrize("space", [BOX, CHOICES], ids=["box", "discrete"])
def test_iqls_loss(space, beta):
    agent, weights = scrambled(IQL, space, expectile=0.8, beta=beta, cap=2.0)
    batch = transitions(torch.randn(B, 2) if space is BOX else torch.arange(B) % 4)
    constant = {name: weight.detach() for name, weight in weights.items()}
    codes = batch.action if space is BOX else torch.eye(4)[batch.action]
    gaps = [
        min(both(constant, "target.network", *row)) - perceptron(constant, "v.1", row[0])[0]
        for row in zip(batch.obs, codes, strict=True)
    ]
    # Move V into the middle of Q, so that both sides of the expectile and of the cap are met.
    weights["v.1.layers.1.bias"].data += sorted(gaps)[2] + 0.01
    rows, errors, advantages = [], [], []
    for i, (s, a, later) in enumerate(zip(batch.obs, codes, batch.next_obs, strict=True)):
        u = min(both(constant, "target.network", s, a)) - perceptron(weights, "v.1", s)[0]
        l_v = abs(0.8 - float(u < 0)) * u**2
        y = batch.returns[i] + batch.discount[i] * perceptron(constant, "v.1", later)[0]
        deltas = [y - q for q in both(weights, "critics", s, a)]
        out = perceptron(weights, "actor.1", s)
        pi = Normal(out, weights["policy.log_std"].exp()) if space is BOX else Categorical(logits=out)
        l_pi = -min(np.exp(beta * u.item()), 2.0) * pi.log_prob(batch.action[i]).sum()
        rows.append(batch.weight[i] * (l_v + deltas[0] ** 2 + deltas[1] ** 2 + l_pi))
        errors.append(mean([delta.abs() for delta in deltas]))
        advantages.append(u.item())
    assert min(advantages) < 0 and np.exp(0.8 * max(advantages)) > 2
    outputs = agent.loss(batch)
    assert_same_loss(agent, outputs["loss"], mean(rows))
    torch.testing.assert_close(outputs["priority"], torch.stack(errors))


def build(kind, env="Pendulum-v1", buffer=None, estimator=None, seed=0, **options):
    """12 updates."""
    sizes = {"total_steps": 64, "num_envs": 2, "collect_steps": 8, "batch_size": 8, "updates": 3}
    data = RLDataModule(env, NStepBuffer(99) if buffer is None else buffer, estimator or NStep(2, 0.9), **sizes)
    L.seed_everything(seed, verbose=False)
    return kind(data.observation_space, data.action_space, hidden=[8], **options), data


@pytest.mark.parametrize("accumulated", [1, 2])
def test_td3_moves_its_actor_and_its_targets_only_at_every_dth_step(accumulated):
    agent, data = build(TD3, policy_delay=3, tau=0.25)
    parts = agent.critics, agent.actor, agent.target, agent.target_actor
    history = [[weights(part) for part in parts]]
    watch = LambdaCallback(on_train_batch_end=lambda *_: history.append([weights(part) for part in parts]))
    fit(agent, data, callbacks=[watch], accumulate_grad_batches=accumulated)
    assert len(history) == 13
    for batch in range(1, 13):
        before, after = history[batch - 1 : batch + 1]
        due = batch % (3 * accumulated) == 0
        moved = [not torch.equal(*pair) for pair in zip(before, after, strict=True)]
        assert moved == [batch % accumulated == 0, due, due, due]
        for online in range(2 * due):
            torch.testing.assert_close(after[online + 2], 0.75 * before[online + 2] + 0.25 * after[online])


def test_td3_explores_around_its_action_within_the_bounds():
    torch.manual_seed(0)
    obs = torch.zeros(4000, 3)
    agent = TD3(OBS, BOX, hidden=[8], noise=0.05)
    noise = agent.act(obs, None, True)["action"] - agent.act(obs)["action"]
    assert noise.std().item() == pytest.approx(0.05 * 3, rel=0.05) and noise.mean().abs() < 0.01
    wild = TD3(OBS, BOX, hidden=[8], noise=9.0).act(obs, None, True)["action"]
    assert (wild.min(), wild.max()) == (-1, 5)


def test_td3_acts_evenly_during_the_warm_up():
    data = RLDataModule("Pendulum-v1", NStepBuffer(999), NStep(1, 0.9), total_steps=404, warmup_steps=400, num_envs=4)
    L.seed_everything(0, verbose=False)
    fit(TD3(data.observation_space, data.action_space, hidden=[8]), data)
    actions = np.concatenate([episode["actions"] for episode in data.buffer.episodes()])
    assert np.histogram(actions, 4, (-2, 2))[0].min() > 70


LOGGED = {
    TD3: {"critic_loss", "actor_loss", "q", "td_error"},
    IQL: {"value_loss", "critic_loss", "actor_loss", "q", "v", "action_weight", "entropy"},
}


@pytest.mark.parametrize("kind", LOGGED)
def test_a_run_logs_and_its_checkpoint_loads(kind):
    logged = fit(*build(kind), callbacks=[saving_at(5)]).callback_metrics
    assert all(logged[f"train/{name}"].isfinite() for name in LOGGED[kind])
    assert kind.load_from_checkpoint("5.ckpt").hparams.hidden == [8]


@pytest.mark.parametrize("kind", LOGGED)
def test_another_estimator_in_mixed_precision(kind):
    agent, data = build(kind, estimator=TDLambda(0.9, 0.8, horizon=3))
    before = weights(agent.actor)
    fit(agent, data, precision="bf16-mixed")
    assert weights(agent).isfinite().all() and not torch.equal(before, weights(agent.actor))


@pytest.mark.parametrize(
    "space",
    [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 5], start=[-1, 3]), spaces.MultiBinary((2, 2))],
    ids=str,
)
def test_iql_takes_every_space(space):
    agent, data = build(IQL, partial(Spaces, OBS, space))
    before = weights(agent.actor)
    fit(agent, data)  # The environment refuses an action outside its space.
    assert weights(agent).isfinite().all() and not torch.equal(before, weights(agent.actor))


def test_iql_prefers_the_rare_good_action_where_cloning_takes_the_common_one():
    """One step, in which a fifth of the data takes the action that pays."""
    episodes = [
        {
            "observations": np.zeros((2, 3), np.float32),
            "actions": np.array([action]),
            "rewards": np.array([action == 2], np.float32),
            "terminations": np.ones(1, bool),
            "truncations": np.zeros(1, bool),
        }
        for action in (0, 0, 0, 1, 2)
    ]

    def learned(beta):
        L.seed_everything(0, verbose=False)
        data = RLDataModule.offline(episodes, NStep(1, 0.9), updates=160)
        agent = IQL(data.observation_space, data.action_space, hidden=[], beta=beta, lr=0.03, final_lr=0.0, tau=0.5)
        fit(agent, data)
        return agent.act(torch.zeros(1, 3))["action"].item(), agent.value(torch.zeros(1, 3)).item()

    expectile = pytest.approx(0.7 * 0.2 / (0.7 * 0.2 + 0.3 * 0.8), abs=0.05)
    assert learned(3.0) == (2, expectile)
    assert learned(0.0) == (0, expectile)


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOGGED)
def test_two_ranks_keep_the_same_weights(kind, tmp_path):
    fit(*build(kind), devices=2, strategy="ddp_spawn", default_root_dir=tmp_path, callbacks=[Fingerprint()])
    first, second = (torch.load(f"rank{rank}.pt") for rank in range(2))
    assert first["updates"] == 6 and not torch.equal(first["obs"], second["obs"])
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)


@pytest.mark.slow
def test_td3s_experiment():
    train("run", "experiment=td3_pendulum", "total_steps=20", "warmup_steps=10", "agent.policy_delay=5")
    assert result("run")["updates"] == 10
    assert sum(bool(row["train/actor_loss"]) for row in metrics("run")) == 2


@pytest.mark.slow
def test_iqls_experiment_goes_on_online(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    record_mixed.main(episodes=4)
    small = "experiment=iql_pendulum", "demos.updates=6", f"demos.dataset={tmp_path}/pendulum/mixed-v0"
    train("run", *small)
    assert (result("run")["updates"], result("run")["env_steps"]) == (6, 0)
    offline = checkpoint("run")["state_dict"]
    train("run", "resume=run", "total_steps=10", "demos.share=0.5")
    assert (result("run")["updates"], result("run")["env_steps"]) == (16, 10)
    assert not torch.equal(offline["policy.log_std"], checkpoint("run")["state_dict"]["policy.log_std"])


REFUSALS = {
    "td3_discrete": (TD3, CHOICES, {}, "TD3 needs Box actions"),
    "td3_unbounded": (TD3, spaces.Box(0, np.inf, (1,)), {}, "TD3 needs finite action bounds"),
    "delay": (TD3, BOX, {"policy_delay": 0}, "policy_delay must be a whole number"),
    "noise": (TD3, BOX, {"noise": -0.1}, "noise must be"),
    "expectile": (IQL, BOX, {"expectile": 70}, r"expectile must be a number in \[0, 1\]"),
    "beta": (IQL, BOX, {"beta": -1}, "beta must be"),
}


@pytest.mark.parametrize("kind, space, options, message", REFUSALS.values(), ids=REFUSALS)
def test_refusals(kind, space, options, message):
    with pytest.raises(SettingError, match=message):
        kind(OBS, space, **options)
