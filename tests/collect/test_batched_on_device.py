"""A batched simulator on the simulated accelerator, which needs a process of its own: this file, as a script."""

import subprocess
import sys
from functools import partial

import pytest
import stand_ins as sims
import torch
from batched_toys import SPOILS, Spoiled, hovering, replay, windows
from reference import nstep_of
from stand_ins import Player
from toys import make_trainer

from rl_data import EnvRecipe, NStepBuffer, check_env
from rl_data.agents import PPO
from rl_data.conversion import DataError

if __name__ == "__main__":
    import simulated_device as sim


def run(agent, data, ckpt_path=None):
    trainer = make_trainer(**sim.trainer_options())
    trainer.fit(agent, datamodule=data, ckpt_path=ckpt_path)
    return trainer


def rows_and_metrics_are_the_hosts():
    hides = partial(sims.SameStep, final_obs=False)
    for env, storage in [
        (sims.SameStep, "device"),
        (hides, "device"),
        (sims.AliasesFinalObs, "device"),
        (sims.SameStep, "ram"),
    ]:
        hidden = env is not sims.SameStep
        make = partial(env, device=sim.DEVICE)
        if hidden:
            with pytest.raises(DataError, match=r"env\.final_obs=false"):
                run(Player(), replay(make, NStepBuffer(300, storage=storage)))
        data = replay(EnvRecipe(make, final_obs=not hidden), NStepBuffer(300, storage=storage), info_keys=["t"])
        run(Player(), data)
        batch, expected = data.buffer.sample(900, data.estimator).to("cpu"), windows(20, 2, hidden=hidden)
        for row, obs in enumerate(batch.obs["policy"].tolist()):
            returns, discount, next_obs = nstep_of(expected[tuple(obs)], 0.5)
            assert (batch.returns[row], batch.discount[row], batch.extras["t"][row]) == (returns, discount, obs[2] + 1)
            assert batch.next_obs["policy"][row].tolist() == next_obs.tolist()
        episodes = [(obs[0], steps) for obs, steps in windows(20, 3).items() if obs[2] == 0 and steps[-1].ends]
        totals = {
            "train/return": sum(step.reward for _, steps in episodes for step in steps),
            "train/discounted_return": sum(nstep_of(steps, 0.5)[0] for _, steps in episodes),
            "train/length": sum(len(steps) for _, steps in episodes),
            "train/success_rate": sum(lane == 0 for lane, _ in episodes),
        }
        for name, total in totals.items():
            assert data.metrics.latest[name] == pytest.approx(total / len(episodes)), name
        assert (data.metrics.latest["env/height"], data.metrics.latest["env/level"]) == (1, 7)


def bad_data_is_refused_within_its_round_and_never_saved():
    for message, spoil in SPOILS.items():
        data = replay(partial(Spoiled, spoil, sim.DEVICE), NStepBuffer(99, storage="device"), collect_steps=4)
        with pytest.raises(DataError, match=message):
            run(Player(), data)
        assert data.env_steps <= 12
        if data.env_steps:
            with pytest.raises(DataError, match=message):
                data.trainer.save_checkpoint("spoiled.ckpt")


def a_resume_is_exact_and_evaluation_leaves_no_trace():
    build = partial(hovering, PPO, storage="device", device=sim.DEVICE)
    whole, data = build()
    run(whole, data)
    run(*build(total_steps=48)).save_checkpoint("saved.ckpt")
    resumed, data = build(seed=1, eval_every=16)
    run(resumed, data, "saved.ckpt")
    assert "eval/success_rate" in data.metrics.latest
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def check_env_reads_the_devices_checks():
    assert check_env(partial(sims.Saving, device=sim.DEVICE), steps=9).exact_resume
    message, spoil = next(iter(SPOILS.items()))
    assert message in check_env(partial(Spoiled, spoil, sim.DEVICE), steps=9).faults[0]


@pytest.mark.slow
def test_on_the_simulated_device():
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    rows_and_metrics_are_the_hosts()
    bad_data_is_refused_within_its_round_and_never_saved()
    a_resume_is_exact_and_evaluation_leaves_no_trace()
    check_env_reads_the_devices_checks()
