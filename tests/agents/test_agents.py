from functools import partial

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning.pytorch.callbacks import LambdaCallback
from toys import Spaces, fit

from rl_data import (
    GAE,
    ActionMask,
    EpisodeBuffer,
    MonteCarlo,
    NStep,
    NStepBuffer,
    Prioritized,
    Retrace,
    RLDataModule,
    RolloutBuffer,
    SequenceBuffer,
    TDLambda,
    VTrace,
    nest,
)
from rl_data.agents import A2C, DQN, PPO, R2D2, REINFORCE, SAC, DQfD, r2d2
from rl_data.agents.distributions import Categorical, Gaussian, masked_mean

DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available()
ESTIMATORS = {
    "nstep": partial(NStep, 3, 0.9),
    "monte_carlo": partial(MonteCarlo, 0.9),
    **{name: partial(kind, 0.9, 0.8) for name, kind in {"td_lambda": TDLambda, "retrace": Retrace}.items()},
    **{name: partial(kind, 0.9, 0.8) for name, kind in {"gae": GAE, "vtrace": VTrace}.items()},
}
SETUPS = {
    "dqn": (partial(DQN, dueling=True), partial(NStepBuffer, 500), ["nstep", "td_lambda", "retrace"]),
    "sac": (SAC, partial(NStepBuffer, 500), ["nstep", "td_lambda"]),
    "r2d2": (
        partial(R2D2, memory=8),
        partial(SequenceBuffer, 500, 4, 2, 1),
        ["nstep", "td_lambda", "retrace", "vtrace"],
    ),
    **{
        f"{name}-{kind.kind}": (agent, partial(kind, length), ["gae", "monte_carlo", "nstep", "td_lambda", "vtrace"])
        for name, agent, length in [
            ("ppo", PPO, None),
            ("a2c", A2C, None),
            ("reinforce", REINFORCE, None),
            ("ppo_lstm", partial(PPO, memory=8, clip_value=True), 4),
        ]
        for kind in (RolloutBuffer, EpisodeBuffer)
    },
    "rwr": (partial(REINFORCE, baseline=False, beta=1.0), EpisodeBuffer, ["monte_carlo"]),
}


def train(setup, env, estimator=None, buffer_options=(), agent_options=(), steps=64, **options):
    make_agent, make_buffer, estimators = SETUPS[setup]
    L.seed_everything(0, verbose=False)
    estimator, buffer = ESTIMATORS[estimator or estimators[0]](), make_buffer(**dict(buffer_options))
    data = RLDataModule(env, buffer, estimator, total_steps=steps, num_envs=2, collect_steps=8, batch_size=8)
    agent = make_agent(data.observation_space, data.action_space, hidden=[8], **dict(agent_options))
    before, seen = [parameter.detach().clone() for parameter in agent.parameters()], []
    note = LambdaCallback(on_train_batch_end=lambda _, __, outputs, batch, ___: seen.append((outputs["loss"], batch)))
    fit(agent, data, callbacks=[note], **options)
    assert seen and all(loss.isfinite() for loss, _ in seen)
    assert all(parameter.isfinite().all() for parameter in agent.parameters())
    assert any(not torch.equal(*pair) for pair in zip(before, agent.parameters(), strict=True))
    return agent, data, [batch for _, batch in seen]


def task(setup):
    return "Pendulum-v1" if setup == "sac" else "CartPole-v1"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("setup, estimator", [(setup, name) for setup in SETUPS for name in SETUPS[setup][2]])
def test_every_pairing_trains(setup, estimator, device):
    train(setup, task(setup), estimator, accelerator=device)


MAIN = ["dqn", "sac", "r2d2", "ppo-rollout", "ppo_lstm-rollout", "reinforce-episode"]
NESTED = spaces.Dict(
    image=spaces.Box(0, 255, (10, 10, 3), np.uint8),
    parts=spaces.Tuple([spaces.Discrete(3, start=2), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
    vector=spaces.Box(-1, 1, (2, 2), np.float64),
)
BOX = spaces.Box(np.array([0, -5, 1.0]), np.array([0.1, 30, 1.0]), dtype=np.float64)


@pytest.mark.filterwarnings("ignore:.*Box")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("storage", ["ram", "device"])
@pytest.mark.parametrize("setup", MAIN)
def test_nested_observations_and_shifted_actions(setup, storage, device):
    env = partial(Spaces, NESTED, BOX if setup == "sac" else spaces.Discrete(4, start=5))
    buffer = {"storage": storage} | ({"sampler": Prioritized()} if setup in MAIN[:3] else {})
    batch = train(setup, env, None, buffer, {"normalize_obs": True}, accelerator=device)[2][-1]
    assert (batch.obs["image"].dtype, batch.obs["vector"].dtype) == (torch.uint8, torch.float64)


@pytest.mark.filterwarnings("ignore:.*Box")
@pytest.mark.parametrize("setup", ["ppo-rollout", "ppo_lstm-rollout"])
@pytest.mark.parametrize(
    "space", [BOX, spaces.MultiDiscrete([2, 5], start=[-1, 3]), spaces.MultiBinary((2, 2))], ids=str
)
def test_ppo_stores_the_action_whose_probability_it_took(setup, space):
    agent, _, batches = train(setup, partial(Spaces, BOX, space), agent_options={"lr": 1e-9})
    batch = batches[-1]
    features = agent.encoder(batch.obs)
    if agent.memories:
        features = agent.memories[0](features, batch.state[0], batch.valid)[0]
    log_prob = agent.policy.score(agent.actor(features), None, batch.action, False)[0]
    rows = getattr(batch, "mask", slice(None))
    torch.testing.assert_close(log_prob[rows], batch.log_prob[rows])
    assert space is not BOX or (batch.action[..., 0] < 0).any()


def test_the_third_output_of_a_shifted_space():
    agent, obs = DQN(BOX, spaces.Discrete(4, start=5), epsilon=1), torch.zeros(200, 3)
    agent.online[1].layers[-1].bias.data = torch.tensor([0, 0, 99.0, 0])
    assert set(agent.act(obs, None, False)["action"].tolist()) == {7}
    assert set(agent.act(obs, None, True)["action"].tolist()) == {5, 6, 7, 8}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("setup", MAIN)
def test_mixed_precision_leaves_the_data_in_float32(setup, device):
    batch = train(setup, task(setup), precision="bf16-mixed", accelerator=device)[2][-1]
    assert {leaf.dtype for leaf in nest.leaves(batch) if leaf.is_floating_point()} == {torch.float32}


class Strict(gym.Wrapper):
    def step(self, action):
        assert self.unwrapped.action_mask(self.unwrapped.s)[action]
        return self.env.step(action)


def taxi():
    return ActionMask(
        Strict(gym.make(max(name for name in gym.registry if name.startswith("Taxi")), max_episode_steps=20))
    )


@pytest.mark.parametrize("setup", [setup for setup in MAIN if setup != "sac"])
def test_a_masked_agent_takes_no_illegal_action(setup):
    agent, data, _ = train(setup, taxi, steps=400)
    assert data.evaluate(agent) > -21  # An illegal pick-up would cost 10.


@pytest.mark.parametrize("double", [False, True])
def test_the_bootstrap_ignores_illegal_actions(double):
    agent = DQN(spaces.Dict(x=BOX, action_mask=spaces.MultiBinary(3)), spaces.Discrete(3), hidden=[], double=double)
    agent.online[1].layers[0].bias.data = torch.tensor([1.0, 9.0, 2.0])
    agent.target.follow(1)
    assert agent.value({"x": torch.zeros(1, 3), "action_mask": torch.tensor([[1, 0, 1]])}) == 2


def test_unrolling_a_served_sequence_gives_what_acting_saw():
    class Recording(R2D2):
        def choose(self, obs, state, explore):
            result = super().choose(obs, state, explore)
            return result | {"q": self.online.head(result["state"][0])}

    data = RLDataModule(
        "CartPole-v1", SequenceBuffer(900, 6, 5, 2), NStep(2, 1), total_steps=600, num_envs=3, collect_steps=200
    )
    agent = Recording(data.observation_space, data.action_space, lr=1e-30)
    fit(agent, data)
    batch = data.buffer.sample(300, data.estimator)
    unrolled = agent.online(batch.obs, batch.state, batch.valid, 5)
    assert not batch.valid[0].all() and batch.state[0].any()
    torch.testing.assert_close(unrolled[batch.mask[5:]], batch.extras["q"][batch.mask])


def test_each_environment_has_its_own_epsilon():
    np.testing.assert_allclose(R2D2(BOX, spaces.Discrete(2)).epsilons(8), 0.4 ** np.arange(1, 9))


def test_value_rescaling_inverts():
    values = torch.tensor([-1e4, -3, 0, 1e-2, 500])
    torch.testing.assert_close(r2d2.unscale(r2d2.rescale(values)), values)


def test_padding_is_left_out_of_the_mean():
    assert masked_mean(torch.tensor([3.0, 5, 0, torch.nan]), torch.tensor([True, True, False, False])) == 4


def test_dqfd_prefers_the_demonstrated_action():
    steps = 20
    episode = {"observations": np.zeros((steps + 1, 4)), "actions": [1] * steps, "rewards": [0] * steps}
    buffer = NStepBuffer(99, Prioritized())
    buffer.add_demonstrations([episode | {"terminations": [False] * steps, "truncations": [False] * steps}], bonus=1)
    data = RLDataModule("CartPole-v1", buffer, NStep(3, 0.5, one_step=True), total_steps=0, offline_updates=100)
    agent = DQfD(data.observation_space, data.action_space, lr=1e-2)
    fit(agent, data)
    q = agent.online(torch.zeros(1, 4))[0]
    assert q[1] - q[0] > 0.7


def test_policies_match_torch_distributions():
    torch.manual_seed(0)
    out, legal = torch.randn(1, 5).expand(20_000, 5), torch.tensor([True, True, True, False, True])
    policy = Categorical(spaces.MultiDiscrete([2, 3]))
    action, log_prob = policy.sample(out, legal, True)
    parts = [
        torch.distributions.Categorical(logits=part) for part in out.masked_fill(~legal, -torch.inf).split([2, 3], 1)
    ]
    expected = sum(part.log_prob(action[:, i]) for i, part in enumerate(parts)), sum(part.entropy() for part in parts)
    torch.testing.assert_close((log_prob, *policy.score(out, legal, action, True)), (expected[0], *expected))
    torch.testing.assert_close(action[:, 1].bincount() / 20_000, parts[1].probs[0], atol=0.01, rtol=0)
    policy, normal = Gaussian(spaces.Box(-1, 1, (5,)), -0.5), torch.distributions.Normal(out, np.exp(-0.5))
    action, log_prob = policy.sample(out, None, True)
    expected = normal.log_prob(action).sum(1), normal.entropy().sum(1)
    torch.testing.assert_close((log_prob, *policy.score(out, None, action, True)), (expected[0], *expected))


@pytest.mark.slow
@pytest.mark.parametrize("setup", ["dqn", "ppo-rollout", "sac"])
def test_compiling_changes_nothing(setup):
    graphs = []

    def backend(graph, _):  # Runs the traced graph as it is: generating code takes minutes.
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        runs = [train(setup, task(setup), None, (), {"compile": mode}) for mode in (True, False)]
    assert graphs
    torch.testing.assert_close(*(agent.state_dict() for agent, _, _ in runs), atol=1e-4, rtol=1e-3)


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@needs_gpu
@pytest.mark.parametrize("setup", ["dqn", "r2d2", "ppo-rollout", "sac"])
def test_cuda_graphs_change_nothing(setup):
    runs = [train(setup, task(setup), None, (), {"compile": mode}, 320, accelerator="cuda") for mode in ("auto", False)]
    torch.testing.assert_close(*(agent.state_dict() for agent, _, _ in runs), atol=1e-4, rtol=1e-3)


@needs_gpu
@pytest.mark.parametrize("storage", ["ram", "device"])
@pytest.mark.parametrize("setup", MAIN[:4])
def test_nothing_waits_for_the_gpu_within_a_round(setup, storage):
    make_agent, make_buffer, estimators = SETUPS[setup]
    replay = setup != "ppo-rollout"
    buffer = make_buffer(storage=storage, **({"sampler": Prioritized()} if replay and storage == "device" else {}))
    schedule = {"total_steps": 128, "collect_steps": 32, "batch_size": 32, "updates" if replay else "passes": 5}
    data = RLDataModule(task(setup), buffer, ESTIMATORS[estimators[0]](), **schedule)

    def watch(*_):
        torch.cuda.set_sync_debug_mode("error" if data.updates_done > 10 and data.updates_done % 5 in (1, 2, 3) else 0)

    try:
        agent = make_agent(data.observation_space, data.action_space)
        fit(agent, data, accelerator="cuda", callbacks=[LambdaCallback(on_train_batch_start=watch)])
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert data.updates_done == 20


@pytest.mark.parametrize("shape", [(4, 3, 16, 16), (4, 16, 16, 3), (3, 16, 16), (16, 16, 3)])
def test_images_may_have_their_channels_first_or_last(shape):
    agent = DQN(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2))
    assert agent.online[0].parts[0].picture == (16, 16)
    assert agent.value(torch.zeros(5, *shape, dtype=torch.uint8)).shape == (5,)


def test_an_integer_box_stores_the_action_that_was_scored():
    env = partial(Spaces, spaces.Box(-1, 1, (2,)), spaces.Box(0, 9, (1,), np.uint8))
    data = RLDataModule(env, RolloutBuffer(), GAE(0.9, 0.9), total_steps=32, collect_steps=32)
    ratios = []

    def score(trainer, agent, batch, batch_idx):
        ratios.append((agent.policy.score(agent.actor(batch.obs), None, batch.action, False)[0] - batch.log_prob).exp())

    agent = PPO(data.observation_space, data.action_space)
    fit(agent, data, callbacks=[LambdaCallback(on_train_batch_start=score)])
    torch.testing.assert_close(ratios[0], torch.ones(32))
