"""What people expect of any `nn.Module` and any LightningModule holds for the reference agents."""

import io
import warnings
from collections import Counter
from pathlib import Path

import lightning as L
import pytest
import torch
from agent_toys import KlOnOneRank, Manual, build, weights
from gymnasium import spaces
from lightning.pytorch.callbacks import LambdaCallback, LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from toys import fit

from rl_data.agents import A2C, DQN, PPO, R2D2, REINFORCE, SAC
from rl_data.settings import SettingError

FIXTURES = Path(__file__).parents[1] / "fixtures"
BOX = spaces.Box(-1, 1, (3,))


def linears(module):
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]


def after_each_batch(function):
    return LambdaCallback(on_train_batch_end=lambda trainer, agent, outputs, *_: function(trainer, agent, outputs))


def saving_after(updates, path):
    return after_each_batch(lambda trainer, *_: trainer.global_step == updates and trainer.save_checkpoint(path))


# As with any nn.Module


@pytest.mark.parametrize("kind", [DQN, R2D2, SAC, PPO])
def test_a_forward_hook_on_each_linear_layer_fires(kind):
    agent, data = build(kind, steps=16)
    called = set()
    for layer in linears(agent):
        layer.register_forward_hook(lambda layer, *_: called.add(layer))
    fit(agent, data)
    assert called == set(linears(agent))


def test_a_gradient_penalty_on_the_value():
    agent = PPO(BOX, spaces.Discrete(2), hidden=[5])
    first, last = agent.critic.layers
    obs = torch.randn(4, 3, requires_grad=True)
    (slope,) = torch.autograd.grad(agent.value(obs).sum(), obs, create_graph=True)
    by_hand = ((1 - (obs @ first.weight.T + first.bias).tanh() ** 2) * last.weight) @ first.weight
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), first.weight) for each in (slope, by_hand)))


@pytest.mark.parametrize("whole_layer", [False, True])
def test_a_replaced_layer_is_used_and_followed(whole_layer):
    agent = DQN(BOX, spaces.Discrete(2), hidden=[])
    obs = torch.randn(4, 3)
    agent.act(obs)
    layers, new = agent.online[1].layers, nn.Linear(3, 2)
    if whole_layer:
        layers[0] = new
    else:
        layers[0].weight, layers[0].bias = new.weight, new.bias
    agent.target.follow(1.0)
    torch.testing.assert_close((agent.online(obs), agent.target.network(obs)), (new(obs), new(obs)))


def test_the_target_stays_in_eval_mode_and_takes_the_running_statistics():
    class Regularised(DQN):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.online = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
            self.target = type(self.target)(self.online)

        def loss(self, batch):
            assert self.online.training and not any(module.training for module in self.target.modules())
            return super().loss(batch)

    agent, data = build(Regularised, target_every=4)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*in eval mode")
        fit(agent, data)
    assert agent.online[1].running_mean.any()
    torch.testing.assert_close(agent.target.network.state_dict(), agent.online.state_dict())


# As with any optimizer


def test_a_second_parameter_group_steps_as_under_adam():
    class TwoRates(DQN):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            self.extra = nn.Parameter(torch.ones(3))
            optimizer.add_param_group({"params": [self.extra], "lr": 0.03})
            return optimizer

        def loss(self, batch):
            return {"loss": super().loss(batch)["loss"] + self.extra.square().sum()}

    agent, data = build(TwoRates, final_lr=0.0)
    trainer = fit(agent, data)
    expected = nn.Parameter(torch.ones(3))
    adam = torch.optim.Adam([expected], 0.03)
    for _ in range(16):
        adam.zero_grad()
        expected.square().sum().backward()
        adam.step()
    torch.testing.assert_close(agent.extra, expected)
    assert [group["lr"] for group in trainer.optimizers[0].param_groups] == [0.0, 0.03]


class Halving(DQN):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), "interval": "step"}]


def test_a_subclass_keeps_its_own_scheduler_also_over_a_resume(tmp_path):
    path = tmp_path / "6.ckpt"
    whole = fit(*build(Halving, lr=0.01, final_lr=0.005), callbacks=[saving_after(6, path)])
    resumed = fit(*build(Halving, lr=0.01, final_lr=0.005), path)
    assert [run.optimizers[0].param_groups[0]["lr"] for run in (whole, resumed)] == [0.01 * 0.5**16] * 2


def test_the_monitor_sees_the_rate_of_the_update_before(tmp_path):
    monitor, logger = LearningRateMonitor("step"), CSVLogger(tmp_path)
    fit(*build(A2C, lr=0.4, final_lr=0.0), callbacks=[monitor], logger=logger, log_every_n_steps=1)
    assert monitor.lrs["lr-Adam"] == pytest.approx([0.4] + [0.3] * 4 + [0.2] * 4 + [0.1] * 4 + [0.0] * 3)


@pytest.mark.filterwarnings("error::UserWarning:lightning")
def test_lightning_has_nothing_to_warn_of():
    fit(*build(DQN))


@pytest.mark.parametrize("kind", [DQN, SAC, PPO])
def test_lightnings_hooks_fire_at_every_update(kind):
    hooks = ["on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"]
    calls = Counter()
    callback = LambdaCallback(**{hook: lambda *_, hook=hook: calls.update([hook]) for hook in hooks})
    fit(*build(kind, steps=16), callbacks=[callback])
    assert calls == dict.fromkeys(hooks, 4)


def gradient_norm(agent):
    return float(torch.cat([weight.grad.flatten() for weight in agent.parameters() if weight.requires_grad]).norm())


CLIPPING = {  # class, its options, the Trainer's
    "the_agents": (DQN, {"max_grad_norm": 0.01}, {}),
    "manual": (Manual, {"max_grad_norm": 0.01}, {}),
    "the_trainers": (DQN, {}, {"gradient_clip_val": 0.01}),
    "the_tighter": (PPO, {}, {"gradient_clip_val": 0.01}),
    "bf16": (DQN, {}, {"gradient_clip_val": 0.01, "precision": "bf16-mixed"}),
}


@pytest.mark.parametrize("kind, options, trainer_options", CLIPPING.values(), ids=CLIPPING)
def test_clipping(kind, options, trainer_options):
    norms = []
    watch = after_each_batch(lambda _, agent, __: norms.append(gradient_norm(agent)))
    fit(*build(kind, steps=16, **options), callbacks=[watch], **trainer_options)
    assert norms == pytest.approx([0.01] * 4, rel=1e-3)


def test_scaled_float16_is_unscaled_before_clipping_and_resumes_in_float32(tmp_path):
    def first_norm(**options):
        norms = []
        watch = after_each_batch(lambda _, agent, __: norms.append(gradient_norm(agent)))
        fit(*build(DQN, max_grad_norm=1e3), callbacks=[watch, saving_after(6, tmp_path / "6.ckpt")], **options)
        return norms[0]

    scaled = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024.0))
    assert first_norm() == pytest.approx(first_norm(plugins=[scaled]), rel=0.02)
    optimizer = fit(*build(DQN), tmp_path / "6.ckpt").optimizers[0]
    assert optimizer.param_groups[0]["fused"]
    assert {float(state["step"]) for state in optimizer.state.values()} == {16}


def test_accumulated_batches_make_one_update():
    counts = []

    class Counting(DQN):
        def after_update(self, updates_done):
            counts.append(updates_done)

    trainer = fit(*build(Counting), accumulate_grad_batches=2)
    assert trainer.global_step == 8 and counts == list(range(1, 9))


def test_manual_optimisation_learns_the_same():
    runs = [fit(*build(kind, final_lr=0.0, target_every=3)).lightning_module for kind in (DQN, Manual)]
    assert torch.equal(*map(weights, runs))


@pytest.mark.parametrize(
    "kind", [DQN, pytest.param(PPO, marks=pytest.mark.slow), pytest.param(SAC, marks=pytest.mark.slow)]
)
def test_a_compiled_agent_compiles_once_and_learns_the_same(kind):
    graphs, counts = [], []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    options = {"final_lr": 0.0} | ({"final_clip": 0.0} if kind is PPO else {})
    agent, data = build(kind, **options)
    watch = after_each_batch(lambda *_: counts.append(len(graphs)))
    fit(torch.compile(agent, backend=backend), data, callbacks=[watch])
    assert counts[0] and counts == counts[:1] * 16
    torch.testing.assert_close(weights(agent), weights(fit(*build(kind, **options)).lightning_module))


# What they log

COMMON = {"loss", "grad_norm", "lr"}
ON_POLICY = COMMON | {"policy_loss", "value_loss", "entropy", "explained_variance"}
LOGGED = {
    DQN: COMMON | {"q", "td_error", "epsilon"},
    R2D2: COMMON | {"q", "td_error", "epsilon"},
    SAC: COMMON | {"q", "critic_loss", "actor_loss", "temperature", "entropy"},
    PPO: ON_POLICY | {"approx_kl", "clip_fraction"},
    A2C: ON_POLICY,
    REINFORCE: ON_POLICY,
}


@pytest.mark.parametrize("kind", LOGGED)
def test_the_diagnostics_reach_the_trainer(kind):
    metrics = fit(*build(kind, steps=32, lr=0.25)).callback_metrics
    assert all(metrics[f"train/{name}"].isfinite() for name in LOGGED[kind])
    assert metrics["train/lr"] == 0.25 and metrics["train/grad_norm"] > 0


# target_kl


def steps_taken(agent, data, path=None, callbacks=()):
    """For each batch, its KL and whether the weights moved."""
    seen, before = [], []
    note = LambdaCallback(on_train_batch_start=lambda *_: before.append(weights(agent)))
    watch = after_each_batch(
        lambda _, __, outputs: seen.append((float(outputs["approx_kl"]), not torch.equal(before[-1], weights(agent))))
    )
    fit(agent, data, path, callbacks=[note, watch, *callbacks])
    return seen


def test_target_kl_skips_the_rest_of_a_round():
    seen = steps_taken(*build(PPO, passes=6, lr=0.02, target_kl=0.002))
    for start in range(0, 48, 12):
        kls, moved = zip(*seen[start : start + 12], strict=True)
        assert list(moved) == [max(kls[: at + 1]) <= 0.003 for at in range(12)]
        assert moved[0]
    assert not all(moved for _, moved in seen)


def test_a_stopped_round_stays_stopped_over_a_resume(tmp_path):
    class Spike(PPO):
        def loss(self, batch):
            return super().loss(batch) | {"approx_kl": torch.tensor(float(self.data.updates_done == 5))}

    whole = build(Spike, target_kl=0.1)
    seen = steps_taken(*whole, callbacks=[saving_after(6, tmp_path / "6.ckpt")])
    resumed = build(Spike, target_kl=0.1)
    assert [at for at, (_, moved) in enumerate(seen) if not moved] == [5, 6, 7]
    assert steps_taken(*resumed, tmp_path / "6.ckpt") == seen[6:]
    assert torch.equal(weights(whole[0]), weights(resumed[0]))


@pytest.mark.slow
def test_all_ranks_stop_together(tmp_path):
    agent, data = build(KlOnOneRank, target_kl=0.1)
    agent.folder = tmp_path
    fit(agent, data, devices=2, strategy="ddp_spawn", default_root_dir=tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["steps"] == 5  # Of two rounds of four, the first stops at its second batch.


# Checkpoints


class Renamed(DQN):
    def __init__(self, sees, does, scale=1.0, **options):
        super().__init__(sees, does, **options)
        self.save_hyperparameters()
        self.scale = scale


class Forwarding(PPO):
    def __init__(self, *args, scale=1.0, **options):
        super().__init__(*args, **options)
        self.scale = scale


@pytest.mark.parametrize("kind", [R2D2, SAC, REINFORCE, Renamed, Forwarding])
def test_load_from_checkpoint_needs_no_spaces(kind, tmp_path):
    own = {"scale": 3.0} if kind in (Renamed, Forwarding) else {}
    agent, data = build(kind, steps=16, normalize_obs=True, **own)
    path = tmp_path / "weights.ckpt"
    fit(agent, data).save_checkpoint(path, weights_only=True)
    for source in (path, io.BytesIO(path.read_bytes())):
        loaded = kind.load_from_checkpoint(source, weights_only=True)
        assert (loaded.observation_space, loaded.action_space) == (data.observation_space, data.action_space)
        assert all(getattr(loaded, name) == value for name, value in own.items())
        torch.testing.assert_close(loaded.state_dict(), agent.state_dict())


def test_spaces_that_are_given_are_compared_and_missing_ones_are_asked_for(tmp_path):
    agent, data = build(DQN, steps=16)
    path = tmp_path / "last.ckpt"
    fit(agent, data).save_checkpoint(path)
    shifted = spaces.Discrete(2, start=5)
    with pytest.raises(SettingError, match="the spaces differ"):
        DQN.load_from_checkpoint(path, action_space=shifted)
    saved = torch.load(path)
    torch.save({key: saved[key] for key in ("state_dict", "hyper_parameters", "pytorch-lightning_version")}, path)
    with pytest.raises(SettingError, match="holds no spaces"):
        DQN.load_from_checkpoint(path)
    assert DQN.load_from_checkpoint(path, observation_space=data.observation_space, action_space=shifted).actions == 2


def test_a_command_line_checkpoint_of_format_1_has_its_spaces():
    path = FIXTURES / "format1_nstep.ckpt"
    agent = DQN.load_from_checkpoint(path)
    assert agent.action_space == spaces.Discrete(2) and agent.observation_space.shape == (4,)
    torch.testing.assert_close(dict(agent.state_dict()), dict(torch.load(path)["state_dict"]))


def test_a_resume_takes_the_new_settings_of_the_optimizer(tmp_path):
    fit(*build(DQN), callbacks=[saving_after(6, tmp_path / "6.ckpt")])
    group = fit(*build(DQN, lr=0.02, adam_eps=0.01), tmp_path / "6.ckpt").optimizers[0].param_groups[0]
    assert (group["lr"], group["eps"]) == (0.02, 0.01)


def test_a_checkpoint_from_manual_optimisation_with_one_shared_count_goes_on(tmp_path):
    path = tmp_path / "6.ckpt"
    whole = fit(*build(Manual), callbacks=[saving_after(6, path)])
    saved = torch.load(path)
    shared = torch.tensor(6.0)
    for state in saved["optimizer_states"][0]["state"].values():
        state["step"] = shared
    torch.save(saved, path)
    resumed = fit(*build(DQN), path)
    assert (resumed.global_step, resumed.current_epoch) == (16, whole.current_epoch)
    assert torch.equal(weights(resumed.lightning_module), weights(whole.lightning_module))


def test_negligible_moments_are_cleared_and_the_weights_stay_the_same(monkeypatch):
    class Dying(DQN):
        def on_after_backward(self):
            if self.data.updates_done >= 2:
                next(self.parameters()).grad.zero_()

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            optimizer.param_groups[0]["betas"] = (0.35, 0.999)  # Subnormal after about 80 updates.
            return optimizer

    def run(every):
        monkeypatch.setattr("rl_data.agents.base.CLEAR_EVERY", every)
        agent, data = build(Dying, steps=336)
        fit(agent, data)
        return weights(agent), agent.trainer.optimizers[0].state[next(agent.parameters())]["exp_avg"]

    cleared_weights, cleared = run(20)
    plain_weights, plain = run(10**9)
    assert plain.any()
    assert not cleared.any()
    assert torch.equal(cleared_weights, plain_weights)
