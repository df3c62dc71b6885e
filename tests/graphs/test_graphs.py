"""The law of `compile="auto"`, on the simulated device: every program gives what it gives with `compile=False`."""

import contextlib
import io
import random
from functools import cache, partial

import lightning as L
import numpy as np
import simulated_checks
import torch
from game_toys import Crowd
from lightning.pytorch.callbacks import LambdaCallback
from toys import fit, short_cartpole

from rl_data import GAE, NStep, NStepBuffer, Prioritized, RLDataModule, RolloutBuffer, SequenceBuffer, graphs, nest
from rl_data.agents import A2C, DQN, IQL, PPO, R2D2, SAC, TD3, ApeX, Groups
from rl_data.collect.hover import Hover

if __name__ == "__main__":
    import simulated_device as sim


def hover():
    return Hover(2, sim.DEVICE, max_steps=7)


RUNS = {  # The environment, the buffer, the estimator and the agent.
    "dqn": lambda: (short_cartpole, NStepBuffer(30), NStep(3, 0.9), partial(DQN, target_every=3, final_lr=1e-4)),
    "apex": lambda: (short_cartpole, NStepBuffer(30, Prioritized(), storage="device"), NStep(3, 0.9), ApeX),
    "r2d2": lambda: (short_cartpole, SequenceBuffer(60, 3, 1, 1, Prioritized(), storage="device"), NStep(2, 0.9), R2D2),
    "sac": lambda: (hover, NStepBuffer(30, Prioritized()), NStep(3, 0.9), SAC),
    "td3": lambda: (hover, NStepBuffer(30), NStep(3, 0.9), partial(TD3, policy_delay=3)),
    "iql": lambda: (hover, NStepBuffer(30), NStep(1, 0.9), IQL),
    "ppo": lambda: (hover, RolloutBuffer(), GAE(0.9, 0.9), partial(PPO, desired_kl=0.01, final_clip=0.1)),
    "crowd": lambda: (Crowd, NStepBuffer(60), NStep(3, 0.9), DQN),
    "a2c": lambda: (short_cartpole, RolloutBuffer(), GAE(0.9, 0.9), partial(A2C, final_lr=0.0)),
}


def program(name, compile, agent=None, prepare=None, each_update=None, ckpt_path=None, data=(), **trainer):
    """All that a run gives: its weights, its optimizer's state, its metrics, and what it `saw` on the way."""
    env, buffer, estimator, make_agent = RUNS[name]()
    schedule = {"passes": 2} if buffer.on_policy else {"updates": 4, "warmup_steps": 8}
    settings = {"total_steps": 96, "num_envs": 2, "collect_steps": 6, "batch_size": 6, "eval_episodes": 2}
    module = RLDataModule(env, buffer, estimator, **settings | schedule | dict(data), compile=compile)
    L.seed_everything(0, verbose=False)
    spaces = module.observation_space, module.action_space
    learner = (agent or make_agent)(*spaces, hidden=[8], normalize_obs=True, compile=compile)
    saw = []
    if prepare:
        prepare(learner, saw)

    def watch(trainer, agent, outputs, batch, _):
        if each_update:
            each_update(trainer.datamodule.updates_done, trainer, agent, outputs, batch, saw)

    callbacks = [LambdaCallback(on_train_batch_end=watch), *(make(saw) for make in trainer.pop("callbacks", ()))]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        done = fit(learner, module, ckpt_path, callbacks=callbacks, **sim.trainer_options(), **trainer)
    metrics = {key: value for key, value in module.metrics.latest.items() if not key.startswith("time/")}
    result = {
        "weights": learner.state_dict(),
        "optimizer": done.optimizers[0].state_dict()["state"],
        "metrics": metrics,
        "steps": done.global_step,
        "saw": tuple(saw),
    }
    leaves = {key: torch.as_tensor(leaf).cpu() for key, leaf in nest.named_leaves(result)}
    return leaves, module.graphs.status, printed.getvalue()


def obeys(name, captured=(), eager=(), **options):
    """`eager` maps a part to some words of the reason. Gives what the run gave."""
    expected, _, silence = program(name, False, **options)
    actual, status, said = program(name, "auto", **options)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert not silence and said.count("\n") == 1, said
    for part in captured:
        assert status[part] is None, said
    for part, reason in dict(eager).items():
        assert reason in (status[part] or "") and reason in said, said
    return actual


@cache
def unchanged(name):
    return program(name, False)[0]


def differs(result, name):
    """So that the change under test is known to have had an effect."""
    plain = unchanged(name)
    assert any(not torch.equal(result[key], plain[key]) for key in plain if key.startswith("weights"))


CAPTURED = {
    "dqn": ["act", "update"],
    "a2c": ["act", "draw", "update"],
    **{name: ["act", "record", "draw", "update", "feedback"] for name in ("apex", "r2d2")},
    **{name: ["step", "draw", "update", "feedback"] for name in ("sac", "td3", "iql", "ppo")},
}


def same(name):
    obeys(name, CAPTURED[name], data={"eval_every": 48})


def resumes(name):
    def save(update, trainer, *_):
        if update == 14:
            trainer.save_checkpoint("saved.ckpt")

    expected = program(name, False, data={"total_steps": 120})[0]
    program(name, "auto", each_update=save, data={"total_steps": 120})
    for compile in "auto", False:
        actual = program(name, compile, ckpt_path="saved.ckpt", data={"total_steps": 120})[0]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def set_rate(trainer, agent):
    trainer.optimizers[0].param_groups[0]["lr"] = 0.1


def replace_layer(trainer, agent):
    agent.actor.layers[0] = torch.nn.Linear(14, 8).to(sim.DEVICE).requires_grad_(False)


CHANGES = {
    "attribute": ("ppo", lambda trainer, agent: setattr(agent, "entropy_weight", 0.5)),
    "inner_attribute": ("sac", lambda trainer, agent: setattr(agent.normalizer, "clip", 0.1)),
    "noise": ("td3", lambda trainer, agent: setattr(agent, "noise", 0.9)),
    "epsilon": ("dqn", lambda trainer, agent: setattr(agent, "final_epsilon", 1.0)),
    "rate": ("sac", set_rate),
    "betas": ("sac", lambda trainer, agent: trainer.optimizers[0].param_groups[0].update(betas=(0.1, 0.5))),
    "moments": ("sac", lambda trainer, agent: trainer.optimizers[0].state.clear()),
    "clipping": ("sac", lambda trainer, agent: setattr(trainer, "gradient_clip_val", 1e-4)),
    "frozen": ("sac", lambda trainer, agent: agent.actor.requires_grad_(False)),
    "weights": (
        "sac",
        lambda trainer, agent: setattr(agent.actor.layers[0].bias, "data", agent.actor.layers[0].bias * 0),
    ),
    "layer": ("sac", replace_layer),
    "hook": ("sac", lambda trainer, agent: agent.actor.register_forward_hook(lambda _, x, y: y * random.random())),
    "method": ("sac", lambda trainer, agent: setattr(agent, "see", lambda obs: obs)),
    "gamma": ("sac", lambda trainer, agent: setattr(trainer.datamodule.estimator, "gamma", 0.1)),
    "lam": ("ppo", lambda trainer, agent: setattr(trainer.datamodule.estimator, "lam", 0.1)),
    "estimator": ("apex", lambda trainer, agent: setattr(trainer.datamodule, "estimator", NStep(1, 0.5))),
    "batch_size": ("sac", lambda trainer, agent: setattr(trainer.datamodule, "batch_size", 3)),
    "alpha": ("sac", lambda trainer, agent: setattr(trainer.datamodule.buffer.sampler, "alpha", 2.0)),
    "generator": ("sac", lambda trainer, agent: setattr(trainer.datamodule.buffer, "rng", np.random.default_rng(5))),
    "seed": ("ppo", lambda trainer, agent: torch.manual_seed(7)),
}


def follows_a_change(change):
    name, make = CHANGES[change]

    def each_update(update, trainer, agent, *_):
        if update == 14:
            make(trainer, agent)

    differs(obeys(name, each_update=each_update), name)


def follows_a_change_at_every_update():
    def each_update(update, trainer, agent, *_):
        agent.entropy_weight = update / 100

    differs(obeys("ppo", ["draw"], each_update=each_update), "ppo")


def kept_batches_and_outputs_stay_right(name):
    def keep(update, trainer, agent, outputs, batch, saw):
        saw.append(
            (batch, outputs, tuple(weight.grad.clone() for weight in agent.parameters() if weight.grad is not None))
        )

    obeys(name, ["draw", "update"], each_update=keep)


def a_hook_sees_every_backward_pass():
    def norms(saw):
        return LambdaCallback(on_after_backward=lambda _, agent: saw.append(agent.log_temperature.grad.clone()))

    result = obeys("sac", ["step", "draw"], {"update": "on_after_backward"}, callbacks=[norms])
    assert sum(key.startswith("saw") for key in result) == result["steps"]


def hooks_on_tensors_and_optimizers_run():
    def on_weight(agent, saw):
        agent.log_temperature.register_hook(lambda gradient: saw.append(1))

    def on_optimizer(saw):
        def register(trainer, _):
            trainer.optimizers[0].register_step_post_hook(lambda *_: saw.append(1))

        return LambdaCallback(on_train_start=register)

    obeys("sac", ["draw"], {"update": "hooks"}, prepare=on_weight)
    obeys("sac", ["step", "draw"], {"update": "hooks"}, callbacks=[on_optimizer])


def a_subclass_is_not_captured_but_its_data_is():
    class Late(SAC):
        def loss(self, batch):
            return super().loss(batch) | ({} if next(turns) % 9 else {"loss": self.log_temperature * 1})

    def prepare(*_):
        nonlocal turns
        turns = iter(range(1000))

    turns = None
    undeclared = "Late does not declare"
    obeys("sac", ["record", "draw"], {"act": undeclared, "update": undeclared}, agent=Late, prepare=prepare)


def counted(self, loss):
    self.calls = getattr(self, "calls", 0) + 1
    return loss * (self.calls > 20)


def carried(self, loss):
    self.mean = loss.detach() + getattr(self, "mean", 0)
    return loss / (1 + self.mean.abs())


def turns(self, loss):
    self.turn = (getattr(self, "turn", 0) + 1) % 2
    return loss * self.turn


def own_generator(self, loss):
    return loss * (vars(self).setdefault("rng", np.random.default_rng(0)).random() < 0.9)


def logged(self, loss):
    self.log("own", loss, on_epoch=True)
    return loss


BROKEN_PROMISES = {
    "counter": counted,
    "carried": carried,
    "log": logged,
    "turns": turns,
    "own_generator": own_generator,
    "rate": lambda self, loss: loss * self.trainer.optimizers[0].param_groups[0]["lr"],
    "trainers_step": lambda self, loss: loss * (self.trainer.global_step % 10 > 0),
    "python_random": lambda self, loss: loss * (random.random() < 0.9),
    "numpy_random": lambda self, loss: loss * (np.random.random() < 0.9),
    "host_random": lambda self, loss: loss * float(torch.rand(()) < 0.9),
    "item": lambda self, loss: loss * (loss.item() > -1),
    "progress": lambda self, loss: loss * (self.progress > 0.7),
    "global_step": lambda self, loss: loss * (self.global_step > 20),
    "updates_done": lambda self, loss: loss * (self.data.updates_done > 20),
}


def a_broken_promise_is_noticed(how):
    class Copied(SAC):
        capturable = True

        def loss(self, batch):
            outputs = super().loss(batch)
            return outputs | {"loss": BROKEN_PROMISES[how](self, outputs["loss"])}

    obeys("sac", ["draw"], agent=partial(Copied, final_lr=1e-5))


def batch_idx_is_followed():
    class Skipping(SAC):
        capturable = True

        def training_step(self, batch, batch_idx):
            outputs = super().training_step(batch, batch_idx)
            return outputs | {"loss": outputs["loss"] * (batch_idx % 10 > 0)}

    obeys("sac", ["step"], {"update": "batch_idx"}, agent=Skipping)


def a_rate_that_the_agent_sets_stays(hook):
    def decay(self, *args):
        getattr(SAC, hook)(self, *args)
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

    def note(update, trainer, agent, outputs, batch, saw):
        assert abs(float(trainer.optimizers[0].param_groups[0]["lr"]) / (3e-4 * 0.9**update) - 1) < 1e-5
        saw.append(agent.global_step)

    obeys(
        "sac", ["step", "update"], agent=type("Decaying", (SAC,), {"capturable": True, hook: decay}), each_update=note
    )


def a_foreign_submodule_is_not_captured():
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return x * (next(calls) % 11 > 0)

    def prepare(agent, saw):
        nonlocal calls
        calls = iter(range(10_000))
        agent.online.append(Noisy())

    calls = None
    obeys("dqn", [], dict.fromkeys(["act", "update"], "Noisy does not declare"), prepare=prepare)


def groups_are_captured():
    def agent(observation_space, action_space, **options):
        return Groups({name: DQN(observation_space[name], action_space[name], **options) for name in action_space})

    obeys("crowd", ["update"], agent=agent, data={"groups": {"one": "agent_0", "two": ["agent_1", "agent_2"]}})


def a_loss_may_read_next_obs_of_a_round():
    class Curious(PPO):
        capturable = True

        def loss(self, batch):
            outputs = super().loss(batch)
            return outputs | {"loss": outputs["loss"] + self.value(batch.next_obs).square().mean()}

    obeys("ppo", ["step", "draw"], agent=Curious)


def a_scheduler_leads_the_rate():
    class Scheduled(SAC):
        capturable = True

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    differs(obeys("sac", ["step", "update"], agent=Scheduled), "sac")


def gradients_accumulate():
    obeys("sac", ["step", "draw"], {"update": "accumulated"}, accumulate_grad_batches=3)


def mixed_precision():
    from lightning.pytorch.plugins.precision import MixedPrecision

    def plugins():
        return [MixedPrecision("bf16-mixed", "sim")]

    expected = program("sac", False, plugins=plugins())[0]
    actual, status, _ = program("sac", "auto", plugins=plugins())
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert status["update"] is None, status
    differs(actual, "sac")


def options_that_need_python_run_eagerly():
    obeys("ppo", ["step", "draw"], agent=partial(PPO, target_kl=1e-4))
    obeys("ppo", ["draw"], agent=partial(PPO, smooth_steps=3))
    obeys("a2c", ["act", "draw"], agent=partial(A2C, rmsprop=True))


def a_failed_capture_goes_on_eagerly():
    real = sim.module.graph

    @contextlib.contextmanager
    def failing(*args, **kwargs):
        with real(*args, **kwargs):
            yield
        raise RuntimeError("out of luck")

    sim.module.graph = failing
    try:
        obeys("sac", [], dict.fromkeys(["record", "draw", "update"], "out of luck"))
    finally:
        sim.module.graph = real


def work_that_keeps_changing_stops_being_captured():
    captures = []
    scale = 0

    def work(x):
        captures.append(graphs.is_capturing())
        return x * graphs.depends_on(lambda: scale)

    ones = torch.ones(1, device=sim.DEVICE)
    run = graphs.Graphs(sim.DEVICE)
    with run.active():
        for call in range(500):
            scale = call // 5
            assert graphs.run("scaling", work, ones).item() == scale
    assert 1 <= sum(captures) <= 10 and "keep changing" in run.status["scaling"]


def launches_are_counted():
    ones = torch.ones(3, device=sim.DEVICE)
    flags = ones > 0
    counts = []
    with graphs.Graphs(sim.DEVICE).active():
        for _ in range(5):
            sim.launches.clear()
            total, both = graphs.run("sums", lambda x, y: ((x + 1).exp().neg().sum(), y & y), ones, flags)
            counts.append(sim.launches.total())
    assert counts[:3] == [5, 5, 5] and counts[4] == 3  # A copy in, the replay, and a copy out.
    torch.testing.assert_close((total.cpu(), both.cpu()), (torch.tensor(-3 * np.e**2), torch.ones(3, dtype=bool)))


CHECKS = {
    **{f"same-{name}": partial(same, name) for name in CAPTURED},
    **{f"resumes-{name}": partial(resumes, name) for name in ("dqn", "r2d2", "sac", "td3", "ppo")},
    **{f"change-{name}": partial(follows_a_change, name) for name in CHANGES},
    **{f"kept-{name}": partial(kept_batches_and_outputs_stay_right, name) for name in ("td3", "ppo")},
    **{f"rate-{hook}": partial(a_rate_that_the_agent_sets_stays, hook) for hook in ("after_update", "optimizer_step")},
    **{f"promise-{name}": partial(a_broken_promise_is_noticed, name) for name in BROKEN_PROMISES},
    **{
        check.__name__: check
        for check in (
            follows_a_change_at_every_update,
            a_hook_sees_every_backward_pass,
            hooks_on_tensors_and_optimizers_run,
            a_subclass_is_not_captured_but_its_data_is,
            a_loss_may_read_next_obs_of_a_round,
            a_scheduler_leads_the_rate,
            batch_idx_is_followed,
            a_foreign_submodule_is_not_captured,
            groups_are_captured,
            gradients_accumulate,
            mixed_precision,
            options_that_need_python_run_eagerly,
            a_failed_capture_goes_on_eagerly,
            work_that_keeps_changing_stops_being_captured,
            launches_are_counted,
        )
    },
}

test_graphs = simulated_checks.as_test(__file__, CHECKS)

if __name__ == "__main__":
    simulated_checks.main(CHECKS)
