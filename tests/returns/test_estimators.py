"""Estimators as people handle them: changed after they were built, extended, and read from a config."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch

from rl_data import (
    GAE,
    Estimator,
    MonteCarlo,
    NStep,
    NStepBuffer,
    ObservationNormalizer,
    Retrace,
    RolloutBuffer,
    SequenceBuffer,
    TDLambda,
    VTrace,
    returns,
)


class Tens:
    """V is ten times the observation, and Q a hundred times."""

    def value(self, obs, state):
        return 10 * obs[:, 0]

    def evaluate(self, steps):
        return {"next_value": 10 * steps.next_obs[..., 0], "q": 100 * steps.obs[..., 0]}


def filled(buffer):
    """An open episode that shows 0 to 4, and pays 1, 2, 4, 8."""
    for t in range(4):
        buffer.add(np.float32([[t]]), [0], [2**t], np.float32([[t + 1]]), [False], [False])
    return buffer


def draw(estimator, storage="ram"):
    """All four steps, as lists in the order of time."""
    options = {"storage": storage, "device": "cpu"} if storage == "device" else {}
    batch = filled(NStepBuffer(8, replace=False, **options)).sample(4, estimator, Tens())
    order = batch.obs[:, 0].argsort()
    fields = {"returns": batch.returns, "discount": batch.discount, **batch.extras}
    return {name: values[order].tolist() for name, values in fields.items()}


@pytest.mark.parametrize("storage", ["ram", "device"])
def test_an_appended_transform_applies_until_it_is_removed(storage):
    estimator = NStep(2, 0.5)
    assert draw(estimator, storage)["returns"] == [2, 4, 8, 8]
    estimator.transforms.append(returns.Clip())
    assert draw(estimator, storage)["returns"] == [1.5, 1.5, 1.5, 1]
    estimator.transforms.clear()
    assert draw(estimator, storage)["returns"] == [2, 4, 8, 8]
    estimator.transforms = (returns.Scale(2),)
    assert draw(estimator, storage)["returns"] == [4, 8, 16, 16]


def test_an_appended_transform_applies_to_sequences_and_within_a_round():
    estimator = NStep(1, 0.0)
    sequences = filled(SequenceBuffer(8, 4, 0, 0))
    rollout = filled(RolloutBuffer())
    assert sorted(rollout.sample(4, estimator, Tens()).returns.tolist()) == [1, 2, 4, 8]
    estimator.transforms.append(returns.Clip(high=3))
    assert sequences.sample(1, estimator).returns[:4, 0].tolist() == [1, 2, 3, 3]
    assert sorted(rollout.sample(4, estimator, Tens()).returns.tolist()) == [1, 2, 3, 3]


def test_an_appended_transform_of_the_returns_makes_nstep_bootstrap():
    estimator = NStep(1, 0.5)
    estimator.transforms.append(returns.Baseline())
    assert (estimator.needs, estimator.critic) == (("value",), "v")
    assert draw(estimator) == {"returns": [6, 12, 19, 28], "discount": [0] * 4, "advantage": [6, 2, -1, -2]}
    estimator.transforms[0].critic = "q"
    assert estimator.needs == ("value", "evaluate")
    assert draw(estimator)["advantage"] == [6, -88, -181, -272]


def test_a_changed_critic_applies():
    estimator = NStep(1, 0.5)
    estimator.critic = "v"
    assert draw(estimator) == {"returns": [6, 12, 19, 28], "discount": [0] * 4}
    estimator.critic = "q"
    assert draw(estimator)["returns"] == [51, 102, 154, 28]
    assert estimator.needs == ("evaluate",)
    estimator.critic = None
    assert draw(estimator) == {"returns": [1, 2, 4, 8], "discount": [0.5] * 4}


def test_one_step_can_be_turned_on():
    estimator = NStep(2, 0.5)
    estimator.one_step = True
    drawn = draw(estimator)
    assert (drawn["one_step_returns"], drawn["one_step_next_obs"]) == ([1, 2, 4, 8], [[1], [2], [3], [4]])


def test_a_changed_key_applies():
    estimator = NStep(1, 0.5, [returns.Scale(2)])
    estimator.transforms[0].key = "returns"
    assert draw(estimator)["returns"] == [12, 24, 38, 56]


@pytest.mark.parametrize(
    "name, value, message",
    [
        ("gamma", 1.5, "gamma must be"),
        ("lam", -1, "lam must be"),
        ("horizon", 0, "horizon must be"),
        ("horizon", 1e12, "horizon=1,000,000,000,000 is above the limit"),
        ("n", 1e12, "n=1,000,000,000,000 is above the limit"),
        ("critic", "w", "critic must be"),
        ("transforms", [abs], "transforms must"),
    ],
)
def test_a_bad_setting_is_refused_whenever_it_comes(name, value, message):
    kind, settings = (TDLambda, {"lam": 0.5}) if name in ("lam", "horizon") else (NStep, {"n": 2})
    with pytest.raises(ValueError, match=message):
        kind(**{"gamma": 0.5, **settings, name: value})
    estimator = kind(gamma=0.5, **settings)
    before = draw(estimator)
    with pytest.raises(ValueError, match=message):
        setattr(estimator, name, value)
    assert draw(estimator) == before


def test_what_is_appended_must_be_a_transform():
    estimator = NStep(1, 0.5)
    estimator.transforms.append(abs)
    with pytest.raises(ValueError, match="transforms must"):
        draw(estimator)


def test_a_transform_of_the_users_sees_observations():
    class Shaped(returns.Transform):
        def __call__(self, values, steps, critic):
            return values + steps.next_obs[..., 0]

    estimator = NStep(1, 0.5)
    estimator.transforms.append(Shaped("reward"))
    assert draw(estimator)["returns"] == [2, 4, 7, 12]


def test_a_subclass_may_set_what_it_needs():
    class Modelled(GAE):
        def __init__(self):
            super().__init__(0.5, 0.5)
            self.needs += ("predict",)
            self.critic = torch.nn.Identity()

    assert Modelled().needs == ("value", "predict")


@pytest.mark.parametrize("kind", [GAE, MonteCarlo, NStep, Retrace, TDLambda, VTrace])
def test_lightnings_parser_reads_the_constructors(kind):
    parser = pytest.importorskip("jsonargparse").ArgumentParser(exit_on_error=False)
    parser.add_argument("estimator", type=Estimator)
    transforms = [
        {"class_path": "rl_data.returns.Clip", "init_args": {"high": 3}},
        {"class_path": "rl_data.returns.Normalize", "init_args": {"running": True}},
    ]
    own = {NStep: {"n": 2, "critic": "q"}, MonteCarlo: {}}.get(kind, {"lam": 0.25})
    section = {"class_path": f"rl_data.{kind.__name__}", "init_args": {"gamma": 0.5, "transforms": transforms, **own}}
    estimator = parser.instantiate(parser.parse_object({"estimator": section})).estimator
    assert type(estimator) is kind
    assert {name: getattr(estimator, name) for name in own} == own
    assert (estimator.transforms[0].high, estimator.transforms[1].running) == (3, True)


def normalizer_of(*values, size=1):
    normalizer = ObservationNormalizer(gym.spaces.Box(-np.inf, np.inf, (size,), np.float64))
    normalizer.update(np.array(values, np.float64).reshape(-1, size))
    return normalizer


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_of_a_normalizer_has_statistics_of_its_own(clone):
    first = normalizer_of(1, 3)
    second = clone(first)
    assert second(torch.tensor([4.0])) == 2
    second.load_state_dict(normalizer_of(10, 30).state_dict())
    assert (first(torch.tensor([4.0])), second(torch.tensor([40.0]))) == (2, 2)


def test_a_normalizer_stays_exact_in_a_module_that_is_cast():
    normalizer = normalizer_of(1e9 + 1, 1e9 + 3).float()
    assert normalizer(torch.tensor([1e9 + 4], dtype=torch.float64)) == 2


def test_statistics_that_do_not_fit_are_refused():
    with pytest.raises(RuntimeError, match=r"size mismatch for moments\.0\.mean"):
        normalizer_of(1, 2, size=2).load_state_dict(normalizer_of(1).state_dict())
    with pytest.raises(RuntimeError, match=r"Missing key.*moments\.0\.count"):
        normalizer_of(1).load_state_dict({})
