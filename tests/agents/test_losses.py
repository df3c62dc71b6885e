"""Each reference agent's loss against its paper's formula, worked out row by row from the saved weights."""

import math
from types import SimpleNamespace

import pytest
import torch
from gymnasium import spaces
from loss_reference import CHOICES, OBS, B, assert_same_loss, mean, perceptron, scrambled, transitions
from torch.distributions import Categorical, Normal

from rl_data.agents import A2C, DQN, PPO, R2D2, REINFORCE, SAC, DQfD
from rl_data.batch import Samples, Sequences


def q_values(weights, name, x, dueling):
    out = perceptron(weights, name, x)
    return out[0] + out[1:] - out[1:].mean() if dueling else out


def lstm(weights, name, x, h, c):
    gates = weights[f"{name}.lstm.weight_ih_l0"] @ torch.cat([x, torch.ones(1)])
    i, f, g, o = (gates + weights[f"{name}.lstm.weight_hh_l0"] @ h).chunk(4)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def huber(error):
    return error**2 / 2 if abs(error) <= 1 else abs(error) - 0.5


def bootstrap(weights, obs, double, dueling):
    target = q_values(weights, "target.network.1", obs, dueling)
    chooser = q_values(weights, "online.1", obs, dueling) if double else target
    return target[chooser.argmax()]


@pytest.mark.parametrize("dueling", [False, True])
@pytest.mark.parametrize("double", [False, True])
def test_dqn(double, dueling):
    agent, weights = scrambled(DQN, CHOICES, double=double, dueling=dueling)
    batch = transitions(torch.arange(B) % 4)
    errors = []
    for i in range(B):
        y = batch.returns[i] + batch.discount[i] * bootstrap(weights, batch.next_obs[i], double, dueling)
        errors.append(q_values(weights, "online.1", batch.obs[i], dueling)[batch.action[i]] - y)
    outputs = agent.loss(batch)
    assert_same_loss(agent, outputs["loss"], mean([w * huber(e) for w, e in zip(batch.weight, errors, strict=True)]))
    torch.testing.assert_close(outputs["priority"].abs(), torch.stack(errors).abs())
    torch.testing.assert_close(outputs["td_error"], torch.stack(errors).abs().mean())


def test_dqfd():
    agent, weights = scrambled(DQfD, CHOICES, margin=0.7, margin_weight=2.0, l2=0.01)
    one = {"returns": torch.randn(B), "discount": torch.rand(B), "next_obs": torch.randn(B, 3)}
    demo = torch.arange(B) < 7
    batch = transitions(torch.arange(B) % 4, demo=demo, **{f"one_step_{key}": value for key, value in one.items()})
    rows = []
    for i, a in enumerate(batch.action):
        q = q_values(weights, "online.1", batch.obs[i], False)
        y_1 = one["returns"][i] + one["discount"][i] * bootstrap(weights, one["next_obs"][i], True, False)
        y_n = batch.returns[i] + batch.discount[i] * bootstrap(weights, batch.next_obs[i], True, False)
        j_e = max(q[other] + 0.7 * (other != a) for other in range(4)) - q[a] if demo[i] else 0
        rows.append(batch.weight[i] * (huber(q[a] - y_1) + huber(q[a] - y_n) + 2.0 * j_e))
    j_l2 = sum((weight**2).sum() for name, weight in weights.items() if name.startswith("online"))
    assert_same_loss(agent, agent.loss(batch)["loss"], mean(rows) + 0.01 * j_l2)


def sequences(valid, mask, state, **fields):
    shape = valid.shape
    never = torch.zeros(shape, dtype=torch.bool)
    return Sequences(
        obs=torch.randn(*shape, 3),
        action=torch.randint(4, shape),
        reward=torch.zeros(shape),
        returns=3 * torch.randn(shape),
        discount=torch.rand(shape),
        extras={},
        valid=valid,
        mask=mask,
        first=never,
        terminated=never,
        state=state,
        weight=torch.rand(shape[1]),
        index=torch.arange(shape[1]),
        **fields,
    )


def h(x):
    return math.copysign(math.sqrt(abs(x) + 1) - 1, x) + 1e-3 * x


def h_inverse(x):
    return math.copysign(((math.sqrt(1 + 4e-3 * (abs(x) + 1 + 1e-3)) - 1) / 2e-3) ** 2 - 1, x)


def test_r2d2():
    burn_in, steps = 2, 6
    agent, weights = scrambled(R2D2, CHOICES, memory=4)
    agent.trainer = SimpleNamespace(datamodule=SimpleNamespace(buffer=SimpleNamespace(burn_in=burn_in)))
    # The second column's episode starts within the burn-in, and the third's ends early.
    valid = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]]).T.bool()
    mask = torch.tensor([[0, 0, 1, 1, 1, 0], [0, 0, 1, 1, 1, 0], [0, 0, 1, 0, 0, 0]]).T.bool()
    next_index = torch.minimum(torch.arange(steps)[:, None] + 2, torch.tensor([5, 5, 3]))
    state = tuple(torch.randn(3, 4) * valid[0, :, None] for _ in range(2))
    batch = sequences(valid, mask, state, next_index=next_index)

    def unroll(name, b):
        memory, q = (state[0][b], state[1][b]), {}
        for t in valid[:, b].nonzero()[:, 0].tolist():
            torso = weights[f"{name}.torso.1.layers.0.weight"], weights[f"{name}.torso.1.layers.0.bias"]
            memory = lstm(weights, f"{name}.memory", (torso[0] @ batch.obs[t, b] + torso[1]).relu(), *memory)
            if t < burn_in:
                memory = memory[0].detach(), memory[1].detach()
            q[t] = q_values(weights, f"{name}.head", memory[0], True)
        return q

    errors, rows = [], []
    for t, b in mask.nonzero().tolist():
        online, target, later = unroll("online", b), unroll("target.network", b), int(next_index[t, b])
        ahead = h_inverse(float(target[later][online[later].argmax()]))
        errors.append(online[t][batch.action[t, b]] - h(float(batch.returns[t, b] + batch.discount[t, b] * ahead)))
        rows.append(batch.weight[b] * huber(errors[-1]))
    outputs = agent.loss(batch)
    assert_same_loss(agent, outputs["loss"], mean(rows))
    torch.testing.assert_close(outputs["priority"][mask].abs(), torch.stack(errors).abs())


def test_sac(monkeypatch):
    agent, weights = scrambled(SAC, spaces.Box(-1, 5, (2,)), target_entropy=-1.5)
    batch, noise = transitions(6 * torch.rand(B, 2) - 1), torch.randn(B, 2)
    monkeypatch.setattr(torch, "randn_like", lambda _: noise)
    constant = {name: weight.detach() for name, weight in weights.items()}
    alpha = constant["log_temperature"].exp()

    def policy(weights, s, epsilon):
        mu, log_sigma = perceptron(weights, "actor", s).double().chunk(2)
        sigma = log_sigma.clamp(-20, 2).exp()
        u = mu + sigma * epsilon
        return u.tanh().float(), (Normal(mu, sigma).log_prob(u) + 2 * u.cosh().log()).sum().float()

    def both(weights, name, s, a):
        return [perceptron(weights, f"{name}.{which}", torch.cat([s, a]))[0] for which in ("first", "second")]

    rows, errors = [], []
    for i, (s, later) in enumerate(zip(batch.obs, batch.next_obs, strict=True)):
        a, log_pi = policy(constant, later, noise[i])
        y = batch.returns[i] + batch.discount[i] * (min(both(constant, "target.network", later, a)) - alpha * log_pi)
        deltas = [q - y for q in both(weights, "critics", s, (batch.action[i] - 2) / 3)]
        j_q = batch.weight[i] * sum(delta**2 / 2 for delta in deltas)
        a, log_pi = policy(weights, s, noise[i])
        j_pi = alpha * log_pi - min(both(constant, "critics", s, a))
        j_alpha = -weights["log_temperature"] * (log_pi.detach() - 1.5)
        rows.append(j_q + j_pi + j_alpha)
        errors.append(mean([abs(delta) for delta in deltas]))
    outputs = agent.loss(batch)
    assert_same_loss(agent, outputs["loss"], mean(rows))
    torch.testing.assert_close(outputs["priority"], torch.stack(errors), rtol=1e-4, atol=1e-4)


def ppo_surrogate(log_pi, old_log_pi, advantage):
    r = (log_pi - old_log_pi).exp()
    return min(r * advantage, r.clamp(0.7, 1.3) * advantage)


def plain_gradient(log_pi, old_log_pi, advantage):
    return log_pi * advantage


def weighted_regression(log_pi, old_log_pi, advantage):
    return log_pi * min(math.exp(advantage / 0.5), 3.0)


ON_POLICY = {  # class, options, what the policy maximises
    "ppo": (PPO, {"clip": 0.3}, ppo_surrogate),
    "ppo_clipped_value": (PPO, {"clip": 0.3, "clip_value": True}, ppo_surrogate),
    "ppo_raw_advantage": (PPO, {"clip": 0.3, "normalize_advantage": False}, ppo_surrogate),
    "a2c": (A2C, {}, plain_gradient),
    "reinforce": (REINFORCE, {}, plain_gradient),
    "reinforce_no_baseline": (REINFORCE, {"baseline": False}, plain_gradient),
    "reinforce_exponentiated": (REINFORCE, {"beta": 0.5, "cap": 3.0}, weighted_regression),
}
WEIGHTS = {"value_weight": 0.4, "entropy_weight": 0.2}


def on_policy_loss(weights, options, objective, batch, inputs):
    """`inputs` has what the actor and the critic see, by the index of each row that is learned from."""
    advantages = torch.stack([batch.advantage[i] for i in inputs])
    if options.get("normalize_advantage", True):
        advantages = (advantages - advantages.mean()) / advantages.std(correction=0)
    rows = []
    for (i, (for_actor, for_critic)), advantage in zip(inputs.items(), advantages, strict=True):
        out = perceptron(weights, "actor", for_actor, torch.tanh)
        pi = Normal(out, weights["policy.log_std"].exp()) if "policy.log_std" in weights else Categorical(logits=out)
        row = -objective(pi.log_prob(batch.action[i]).sum(), batch.log_prob[i], advantage) - 0.2 * pi.entropy().sum()
        if options.get("baseline", True):
            values = [perceptron(weights, "critic", for_critic, torch.tanh)[0]]
            if options.get("clip_value"):
                values.append(values[0].clamp(batch.value[i] - 0.3, batch.value[i] + 0.3))
            row = row + 0.4 * max((value - batch.returns[i]) ** 2 for value in values)
        rows.append(row)
    return mean(rows)


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("kind, options, objective", ON_POLICY.values(), ids=ON_POLICY)
def test_on_policy(kind, options, objective, continuous):
    agent, weights = scrambled(kind, spaces.Box(-1, 1, (2,)) if continuous else CHOICES, **options, **WEIGHTS)
    obs = torch.randn(B, 3)
    with torch.no_grad():
        acted = agent.act(obs, None, True)
    batch = Samples(
        obs=obs,
        action=acted["action"],
        returns=torch.randn(B),
        discount=torch.zeros(B),
        next_obs=obs,
        advantage=torch.tensor([2.0, -1.0] * 6) * torch.rand(B),
        log_prob=acted["log_prob"] + torch.linspace(-0.8, 0.8, B),  # Ratios below, within and above the clip.
        value=torch.randn(B),
        extras={},
    )
    expected = on_policy_loss(weights, options, objective, batch, {i: (obs[i], obs[i]) for i in range(B)})
    assert_same_loss(agent, agent.loss(batch)["loss"], expected)


@pytest.mark.parametrize("name", ["ppo", "ppo_clipped_value", "a2c", "reinforce"])
def test_recurrent_on_policy(name):
    kind, options, objective = ON_POLICY[name]
    agent, weights = scrambled(kind, CHOICES, memory=4, **options, **WEIGHTS)
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 1, 1, 0]]).T.bool()
    state = tuple((torch.randn(3, 4), torch.randn(3, 4)) for _ in range(2))
    stored = {"log_prob": -3 * torch.rand(4, 3), "value": torch.randn(4, 3), "advantage": torch.randn(4, 3)}
    batch = sequences(mask, mask, state, next_index=None, **stored)
    inputs = {}
    for b in range(3):
        memories = [(hidden[b], cell[b]) for hidden, cell in state]
        for t in range(int(mask[:, b].sum())):
            memories = [lstm(weights, f"memories.{k}", batch.obs[t, b], *memories[k]) for k in range(2)]
            inputs[t, b] = memories[0][0], memories[1][0]
    assert_same_loss(agent, agent.loss(batch)["loss"], on_policy_loss(weights, options, objective, batch, inputs))


@pytest.mark.parametrize("padding", [0, 2])
def test_the_diagnostics_of_ppo(padding):
    """A uniform policy and a value of `obs[0]`, on four rows whose ratios are 1/2, 1, 1.1 and 2."""
    agent = PPO(OBS, CHOICES, hidden=[], clip=0.2, normalize_advantage=False)
    agent.actor.layers[0].weight.data.zero_()
    agent.critic.layers[0].weight.data = torch.tensor([[1.0, 0, 0]])
    mask = (torch.arange(4 + padding) < 4)[:, None]

    def column(*values):
        return torch.tensor([*values, *[9.0] * padding])[:, None]

    log_prob = (0.25 / column(0.5, 1, 1.1, 2)).log()
    batch = sequences(mask, mask, None, next_index=None, log_prob=log_prob, advantage=column(1.0, 1, 1, 1))
    batch.obs[..., 0], batch.returns = column(1.0, 1, 3, 3), column(0.0, 2, 2, 4)
    if not padding:
        flat = {name: getattr(batch, name)[:, 0] for name in ("obs", "action", "returns", "advantage", "log_prob")}
        batch = Samples(**flat, discount=None, next_obs=None, value=None, extras={})
    expected = {
        "loss": -0.95 + 0.5,
        "policy_loss": -(0.5 + 1 + 1.1 + 1.2) / 4,
        "value_loss": 1.0,
        "entropy": math.log(4),
        "approx_kl": mean([r - 1 - math.log(r) for r in (0.5, 1, 1.1, 2)]),
        "clip_fraction": 0.5,
        "explained_variance": 1 - 1 / 2,
    }
    assert {name: value.item() for name, value in agent.loss(batch).items()} == pytest.approx(expected, rel=1e-5)
