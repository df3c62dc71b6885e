"""`check_env` and `rl-data check`."""

import sys
from functools import partial

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from odd_envs import Counter, Counters, forked
from toys import Counting

from rl_data import ActionMask, check_env
from rl_data.cli import main
from rl_data.collect.envs import EnvRecipe


def masked():
    mask = {"action_mask": [0, 1]}
    return ActionMask(Counter(at_reset=mask, info=mask, reward=lambda env: [np.nan, 1][env.action]))


SOUND = {  # the environment, its mode, and whether it reuses its array
    "cartpole": ("CartPole-v1", "next_step", False),
    "native": (EnvRecipe("CartPole-v1", vector="native"), "next_step", False),
    "masked": (masked, "next_step", False),
    "reusing": (Counting, "next_step", True),
    "same_step": (partial(Counters, "same_step", AutoresetMode.SAME_STEP), "same_step", True),
    "disabled": (EnvRecipe(partial(Counters, "disabled", lengths=(2, 3)), autoreset="disabled"), "disabled", True),
}


@pytest.mark.parametrize("env, mode, reuses", SOUND.values(), ids=SOUND)
def test_a_sound_environment_passes(env, mode, reuses):
    report = check_env(env, steps=60)
    assert (report.faults, report.notes) == ([], [])
    assert (report.autoreset, report.reuses_arrays, report.exact_resume) == (mode, reuses, True)


FAULTY = {
    "outside": (partial(Counter, obs=[77]), "environment 0 is 77.0 at [0], outside its space"),
    "nan": (partial(Counter, obs=[np.nan]), "is NaN"),
    "undeclared_same_step": (partial(Counters, "same_step"), "behaves as same_step"),
    "hidden_last_obs": (partial(Counters, "same_step", final_key=None), "gives no info['final_obs']"),
    "never_resets": (partial(Counters, "disabled", AutoresetMode.NEXT_STEP), "behaves as disabled"),
    "ignores_the_mask": (
        partial(Counters, "disabled", AutoresetMode.DISABLED, lengths=(2, 3), obeys_mask=False),
        "outside the mask",
    ),
    "overwritten_last_obs": (lambda: forked(Counting(), mode="SameStep"), "Return a new array"),
}


@pytest.mark.parametrize("env, fault", FAULTY.values(), ids=FAULTY)
def test_a_fault_is_reported(env, fault):
    report = check_env(env, steps=10)
    assert not report.ok and fault in str(report)


def test_an_absent_info_key_is_a_fault():
    (fault,) = check_env(partial(Counter, info={"a": 1}), steps=5, info_keys=["a", "b"]).faults
    assert "has no 'b'" in fault


def test_what_is_no_fault_is_noted():
    report = check_env(partial(Counter, length=99, obs=lambda env: [np.random.default_rng().random()]), steps=5)
    assert report.ok and report.exact_resume is False
    assert "No episode ended" in str(report) and "self.np_random" in str(report)


def test_the_command(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["rl-data", "check", "env.id=Pendulum-v1", "total_steps=420"])
    main()
    assert capsys.readouterr().out.endswith("Resume: exact\nNo fault found.\n")
    monkeypatch.setattr(
        sys, "argv", ["rl-data", "check", "env._target_=odd_envs.Counter", "env.kwargs.reward=[[1,2],[3,4]]"]
    )
    with pytest.raises(SystemExit, match="1"):
        main()
    assert "Fault: the reward of environment 0 has shape [2, 2]" in capsys.readouterr().out
