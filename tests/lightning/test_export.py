"""An exported policy, loaded as a user would, gives an environment the actions that the agent does."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import onnxruntime
import pytest
import torch
from commands import TINY, Command, refused, train
from gymnasium import spaces

from rl_data import export_policy, load_agent, nest
from rl_data.agents import A2C, DQN, IQL, PPO, R2D2, REINFORCE, SAC, TD3, DQfD
from rl_data.settings import SettingError

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

VECTOR = spaces.Box(-np.inf, np.inf, (3,))
FAR = spaces.Box(1e9, 1e9 + 4, (3,), np.float64)  # Only float64 tells these apart.
GROUPS = spaces.Dict(policy=VECTOR, secret=spaces.Box(-1, 1, (5,)))
MASKED = spaces.Dict(action_mask=spaces.MultiBinary(4), observation=spaces.Discrete(5, start=2))
NESTED = spaces.Dict(
    image=spaces.Box(0, 255, (10, 10, 3), np.uint8), parts=spaces.Tuple([spaces.MultiDiscrete([2, 3]), VECTOR])
)
BOX = spaces.Box(-0.5, 2, (2,))
CHOICES = spaces.Discrete(4, start=5)
ACTOR = {"actor_obs": ["policy"]}
AGENTS = {  # the agent, and the file's inputs
    "dqn": (partial(DQN, MASKED, CHOICES, dueling=True), ["obs.action_mask", "obs.observation"]),
    "dqfd": (partial(DQfD, NESTED, CHOICES), ["obs.image", "obs.parts.0", "obs.parts.1"]),
    "r2d2": (partial(R2D2, VECTOR, CHOICES, memory=8), ["obs", "state.0", "state.1"]),
    "ppo": (partial(PPO, FAR, BOX, activation="elu"), ["obs"]),
    "ppo_lstm": (partial(PPO, GROUPS, BOX, memory=4, **ACTOR), ["obs.policy", "state.0.0", "state.0.1"]),
    "a2c": (partial(A2C, VECTOR, spaces.MultiDiscrete([2, 5], start=[-1, 3])), ["obs"]),
    "reinforce": (partial(REINFORCE, VECTOR, spaces.MultiBinary(3), baseline=False), ["obs"]),
    "sac": (partial(SAC, GROUPS, BOX, **ACTOR), ["obs.policy"]),
    "td3": (partial(TD3, GROUPS, BOX), ["obs.policy", "obs.secret"]),
    "iql": (partial(IQL, GROUPS, spaces.Box(-3, 3, (2,), np.int32), **ACTOR), ["obs.policy"]),
}
QUICK = {("ppo", ".pt2")}


def observations(space, rows):
    return nest.apply(lambda *each: torch.as_tensor(np.stack(each)), *(space.sample() for _ in range(rows)))


def opened(path):
    if Path(path).suffix == ".pt2":
        return torch.export.load(path).module()
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: {
        name: torch.as_tensor(output)
        for name, output in zip(names, session.run(None, nest.apply(np.asarray, inputs)), strict=True)
    }


@pytest.mark.parametrize(
    "name, suffix",
    [
        pytest.param(name, suffix, marks=() if (name, suffix) in QUICK else pytest.mark.slow)
        for name in AGENTS
        for suffix in (".pt2", ".onnx")
    ],
)
def test_every_reference_agent(name, suffix):
    make, names = AGENTS[name]
    torch.manual_seed(0)
    agent = make(hidden=[8], normalize_obs=True)
    seen, allowed = agent.observation_space, agent.action_space
    seen.seed(0)
    agent.normalizer.update(observations(seen, 9))
    for weight in agent.parameters():
        weight.data.normal_(0, 2 / weight[0].numel() ** 0.5 if weight.ndim > 1 else 0.1)
    example = export_policy(agent, f"policy{suffix}", seen, allowed)
    assert list(example) == names
    assert agent.training and next(agent.parameters()).requires_grad

    policy = opened(f"policy{suffix}")
    for rows in (1, 33):
        state = agent.initial_state(rows) if hasattr(agent, "initial_state") else None
        carried = {key: torch.zeros(rows, *leaf.shape[1:]) for key, leaf in example.items() if "state" in key}
        for _ in range(4):
            obs = observations(seen, rows)
            with torch.no_grad():
                chosen = agent.act(obs, state)
            state, expected = chosen.get("state"), chosen["action"].numpy()
            if isinstance(allowed, spaces.Box):
                expected = np.clip(expected.round() if name == "iql" else expected, allowed.low, allowed.high)
            given = carried | {key: leaf for key, leaf in reversed(list(nest.named_leaves(obs, "obs"))) if key in names}
            outputs = policy(given)
            carried = {key: outputs[f"next_{key}"] for key in carried}
            np.testing.assert_allclose(outputs["action"], expected, atol=1e-4)
            assert all(action in allowed for action in outputs["action"].numpy())
    assert len(np.unique(expected, axis=0)) > 1


class Own(L.LightningModule):
    def __init__(self, choose):
        super().__init__()
        self.choose = choose

    def act(self, obs, state, explore):
        return self.choose(obs)


class StartsWarm(Own):
    def initial_state(self, num_envs):
        return torch.ones(num_envs, 2)


REFUSALS = {
    "branches": (Own(lambda obs: obs[:, :2] if obs.sum() > 0 else -obs[:, :2]), "a.pt2", "Own.act cannot be exported"),
    "numpy": (Own(lambda obs: obs.numpy()[:, :2]), "a.pt2", "it may use only torch"),
    "random": (Own(lambda obs: torch.rand_like(obs[:, :2])), "a.pt2", "action differs from Own's"),
    "diverged": (Own(lambda obs: obs[:, :2] * torch.nan), "a.pt2", "must be finite"),
    "warm_state": (StartsWarm(None), "a.pt2", "state starts at zero"),
    "no_act": (L.LightningModule(), "a.pt2", "has no act"),
    "suffix": (Own(None), "a.pt", r"must end in \.pt2 or \.onnx"),
    "folder": (Own(lambda obs: obs[:, :2]), "a.pt2/b.pt2", "cannot be written"),
}


@pytest.mark.parametrize("agent, path, message", REFUSALS.values(), ids=REFUSALS)
def test_a_refusal_leaves_the_earlier_file(agent, path, message, capfd):
    Path("a.pt2").write_text("earlier")
    with pytest.raises(SettingError, match=message):
        export_policy(agent, path, VECTOR, BOX)
    assert [path.read_text() for path in Path().iterdir()] == ["earlier"]
    assert "def forward" not in capfd.readouterr().err


@pytest.mark.parametrize("suffix", [".pt2", pytest.param(".onnx", marks=pytest.mark.slow)])
def test_act_may_build_a_distribution(suffix, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # torch.compile leaves it off.
    agent = Own(lambda obs: torch.distributions.Categorical(logits=obs).mode)
    export_policy(agent, f"a{suffix}", VECTOR, spaces.Discrete(3))
    assert opened(f"a{suffix}")({"obs": torch.tensor([[1.0, 7, 5], [2, 0, 1]])})["action"].tolist() == [1, 0]
    with pytest.raises(ValueError, match="constraint"):  # Torch's checks are on again.
        torch.distributions.Normal(0.0, -1.0)


def test_an_agent_that_fixes_its_batch_size_needs_it_given():
    agent = Own(lambda obs: obs[:, :2].reshape(len(obs), 2))
    with pytest.raises(SettingError, match="give a batch size"):
        export_policy(agent, "a.pt2", VECTOR, BOX)
    export_policy(agent, "a.pt2", VECTOR, BOX, batch_size=1)
    assert opened("a.pt2")({"obs": torch.tensor([[1.0, 3, 5]])})["action"].tolist() == [[1, 2]]


def test_onnx_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(SettingError, match="Install the onnx extra"):
        export_policy(Own(None), "a.onnx", VECTOR, BOX)


ALONE = """
import sys, torch
sys.modules.update(rl_data=None, lightning=None, gymnasium=None)
print(torch.export.load("run/policy.pt2").module()({"obs": torch.tensor([[0.6, 0.8, -1.0]])})["action"].item())
"""


@pytest.mark.slow
def test_the_command():
    train("run", "experiment=sac_pendulum", *TINY, "agent.normalize_obs=true")
    assert Command("export", "run").wait().count("  obs: float32 [batch, 3]\n") == 2
    obs = torch.tensor([[0.6, 0.8, -1.0]])
    expected = pytest.approx(load_agent("run").act(obs)["action"].item(), abs=1e-5)
    assert opened("run/policy.onnx")({"obs": obs})["action"].item() == expected
    assert onnxruntime.InferenceSession("run/policy.onnx").get_inputs()[0].shape == ["batch", 3]
    assert float(subprocess.check_output([sys.executable, "-c", ALONE])) == expected

    Command("export", "run/checkpoints/last.ckpt", "--batch-size", "1", "robot/one.onnx").wait()
    assert onnxruntime.InferenceSession("robot/one.onnx").get_inputs()[0].shape == [1, 3]
    assert "nowhere" in refused("export", "nowhere")
