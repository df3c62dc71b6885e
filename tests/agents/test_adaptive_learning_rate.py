"""PPO's `desired_kl`."""

import pytest
import torch
from agent_toys import ScriptedKl, build, weights
from lightning.pytorch.callbacks import LambdaCallback
from toys import fit

from rl_data.agents import PPO


def rates_of(agent, data, path=None, save_at=None, **options):
    rates = []

    def watch(trainer, *_):
        rates.append(float(trainer.optimizers[0].param_groups[0]["lr"]))
        if data.updates_done == save_at:
            trainer.save_checkpoint("saved.ckpt")

    fit(agent, data, path, callbacks=[LambdaCallback(on_train_batch_end=watch)], **options)
    return rates


def scripted(*script, **options):
    agent, data = build(ScriptedKl, steps=32, desired_kl=0.01, **options)
    agent.script = script
    return agent, data


RULES = {  # options, each batch's KL, each step's rate
    "both_ways": ({"lr": 9e-4}, [0, 0.021, 0.019, 0.03, 0.006, 0.004, 1e-6, 1e-13], [9, 6, 6, 4, 4, 6, 9, 9]),
    "ceiling": ({"lr": 4e-3}, [0.001] * 7 + [1], [60, 90, 100, 100, 100, 100, 100, 100 / 1.5]),
    "floor": ({"lr": 1.8e-5}, [1] * 7 + [0.001], [0.12] + [0.1] * 6 + [0.15]),
    "rests_in_a_stopped_round": ({"lr": 9e-4, "target_kl": 0.1}, [0, 1, 1, 1, 0, 0.03, 0, 0], [9] + [6] * 4 + [4] * 3),
}


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("options, kls, rates", RULES.values(), ids=RULES)
def test_the_rule(options, kls, rates, precision):
    actual = rates_of(*scripted(kls, **options), precision=precision)
    assert actual == pytest.approx([rate * 1e-4 for rate in rates], rel=1e-5)


def test_a_batchs_own_kl_sets_its_step():
    """Adam's first step moves a weight by the rate."""
    agent, data = scripted([1.0], lr=9e-3, adam_eps=1e-12)
    before = weights(agent)
    fit(agent, data, max_steps=1)
    assert (weights(agent) - before).abs().max() == pytest.approx(6e-3, rel=1e-3)


def test_a_resume_goes_on_to_the_bit_unless_it_sets_another_rate():
    whole = build(PPO, desired_kl=1e-4)
    rates = rates_of(*whole, save_at=6)
    assert rates[0] == pytest.approx(3e-4) and rates[5] > 2 * rates[0]
    resumed = build(PPO, desired_kl=1e-4)
    assert rates_of(*resumed, "saved.ckpt") == rates[6:]
    assert torch.equal(weights(whole[0]), weights(resumed[0]))
    assert rates_of(*build(PPO, desired_kl=1e-4, lr=2e-5), "saved.ckpt")[0] <= 3.01e-5
    assert set(rates_of(*build(PPO), "saved.ckpt")) == {3e-4}


@pytest.mark.slow
def test_all_ranks_follow_their_mean_kl(tmp_path):
    # The means are 0.025, 0.015 and 0.004, twice; rank 0 alone would raise the rate at the first two.
    agent, data = scripted([0.001, 0.001, 0.007, 0.007], [0.049, 0.029, 0.001, 0.001], lr=6e-4)
    fit(agent, data, devices=2, strategy="ddp_spawn", default_root_dir=tmp_path)
    first, second = (torch.load(f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["rate"] == pytest.approx(9e-4)
