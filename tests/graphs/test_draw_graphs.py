"""Draws and their feedback as graphs, on the simulated device: they serve what eager calls and the host serve."""

from functools import partial

import lightning as L
import numpy as np
import pytest
import simulated_checks
import torch
from lightning.pytorch.callbacks import LambdaCallback
from toys import Counting, fit

from rl_data import (
    Anneal,
    Draw,
    NStep,
    NStepBuffer,
    Prioritized,
    Recent,
    Retrace,
    RLDataModule,
    SequenceBuffer,
    Stream,
    Streams,
    TDLambda,
    nest,
    returns,
)

if __name__ == "__main__":
    import simulated_device as sim

EPISODE = {
    "observations": np.arange(18.0).reshape(6, 3),
    "actions": [1] * 5,
    "rewards": [-1, -2, -3, -4, -5],
    "terminations": [False] * 4 + [True],
    "truncations": [False] * 5,
}


class Scripted(L.LightningModule):
    """Its priorities, and what it writes back, depend on all of its batch. `spoils` makes the priorities NaN."""

    capturable = True

    def __init__(self, recurrent=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.spoils = False
        if recurrent:
            self.initial_state = lambda num_envs: torch.zeros(num_envs, 2, device=self.device)

    def act(self, obs, state, explore):
        chosen = {"action": (obs[:, 2] % 2).long(), "log_prob": -obs[:, 2] / 4, "latent": obs[:, 1]}
        return chosen if state is None else {**chosen, "state": state + obs[:, 1:]}

    def value(self, obs, state):
        return obs.sum(-1) + self.weight

    def evaluate(self, steps):
        value = self.value(steps.obs, None)
        return {"value": value, "q": value, "next_value": self.value(steps.next_obs, None), "log_prob": -value / 99}

    def training_step(self, batch, batch_idx):
        def errors(own):
            return own and own.returns + own.extras["latent"] + (torch.nan if self.spoils else 1)

        def written(own):
            return own and {"latent": own.extras["latent"] + 1}

        fed = {"priority": errors, "write": written}
        if isinstance(batch, dict):
            return {"loss": -self.weight} | {key: {n: f(own) for n, own in batch.items()} for key, f in fed.items()}
        return {"loss": -self.weight} | {key: f(batch) for key, f in fed.items()}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def with_demos(buffer, **options):
    buffer.add_demonstrations([EPISODE], **options)
    return buffer


def named_draws():
    return {
        "critic": Draw(4, NStep(3, 0.5), repeat=2, sampler=Prioritized()),
        "actor": Draw(5, every=2),
        "model": Draw(3, length=3, cross_episodes=True, last_obs=True, sampler=Recent(12)),
    }


def steps(sampler=None, **options):
    return partial(NStepBuffer, 24, sampler, **options)


def sequences(sampler=None):
    return partial(SequenceBuffer, 24, 3, 1, 1, sampler)


CAPTURED = {  # What makes the buffer, and the estimator or the draws.
    "nstep": lambda: (steps(), NStep(3, 0.5)),
    "prioritized": lambda: (steps(Prioritized()), NStep(3, 0.5)),
    "recent": lambda: (steps(Recent(6)), NStep(2, 0.5)),
    "sequences": lambda: (sequences(Prioritized()), NStep(2, 0.5)),
    "recent_sequences": lambda: (sequences(Recent(6)), Retrace(0.5, 0.5, horizon=2)),
    "named": lambda: (steps(), named_draws()),
    "demos": lambda: (lambda **place: with_demos(steps(Prioritized())(**place), share=0.4, bonus=1), NStep(2, 0.5)),
    "future_and_full": lambda: (
        lambda **place: with_demos(steps()(**place), share=0.5),
        {
            "goals": Draw(4, NStep(2, 0.5), future=0.7, share=Anneal(0.45, 0.1, 30), sampler=Prioritized()),
            "chunks": Draw(4, length=3, full=True, future=0.7),
        },
    ),
    "td_lambda": lambda: (
        steps(steps=True),
        TDLambda(0.5, 0.5, [returns.Normalize("reward", running=True)], horizon=3),
    ),
    "streams": lambda: (steps(), Streams(NStep(2, 0.5), other=Stream(NStep(3, 0.25), episodic=False))),
}


class Doubling(NStepBuffer):
    def draw(self, draw, agent=None):
        self.calls = vars(self).get("calls", 0) + 1
        return self.sample(draw.size + self.calls // 20, draw.estimator, agent)


class Newest:
    def draw(self, held, n, rng):
        return held.newest(4).at(rng.random(n)), None


EAGER = {  # Likewise, and the reason.
    "subclass": lambda: (partial(Doubling, 24), NStep(2, 0.5), "Doubling does not declare"),
    "own_sampler": lambda: (steps(Newest()), NStep(2, 0.5), "Newest does not declare"),
    "no_replacement": lambda: (steps(replace=False), NStep(2, 0.5), "replace=False"),
    "any_share": lambda: (lambda **place: with_demos(steps()(**place)), NStep(2, 0.5), "without a fixed share"),
}


def served(make_buffer, reading, storage, compile, changes=(), rounds=5):
    """Each update's batch, and the DataModule. One of `changes` is made after every 8 updates."""
    buffer = make_buffer(storage=storage)
    given = {"draws": reading} if isinstance(reading, dict) else {"estimator": reading, "batch_size": 6}
    schedule = {"total_steps": 12 * rounds, "num_envs": 2, "collect_steps": 6, "updates": 8}
    data = RLDataModule(partial(Counting, 4), buffer, **given, **schedule, compile=compile)
    batches = []
    waiting = list(changes)

    def keep(trainer, agent, outputs, batch, batch_idx):
        batches.append(batch)
        if waiting and data.updates_done % 8 == 7:
            waiting.pop(0)(data)

    fit(Scripted(buffer.sequential), data, callbacks=[LambdaCallback(on_train_batch_end=keep)], **sim.trainer_options())
    assert len(batches) == 8 * rounds and not waiting
    return [dict(nest.named_leaves(batch)) for batch in batches], data


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def is_replayed_and_changes_nothing(name):
    graphed, data = served(*CAPTURED[name](), "device", "auto")
    assert data.graphs.status["draw"] is data.graphs.status["feedback"] is None, data.graphs.report()
    eager, eager_data = served(*CAPTURED[name](), "device", False)
    assert_same(graphed, eager)
    ages = [{name: age for name, age in each.metrics.latest.items() if "/age" in name} for each in (data, eager_data)]
    assert ages[0] == ages[1] != {}


def serves_the_rows_of_the_host(name):
    on_host, data = served(*CAPTURED[name](), "ram", "auto")
    assert data.graphs.status["draw"] == "the steps are stored on the host"
    graphed, _ = served(*CAPTURED[name](), "device", "auto")
    assert_same([batch["index"] for batch in graphed], [batch["index"] for batch in on_host])


def runs_eagerly(name):
    *_, reason = EAGER[name]()
    graphed, data = served(*EAGER[name]()[:2], "device", "auto")
    assert reason in data.graphs.status["draw"], data.graphs.report()
    assert_same(graphed, served(*EAGER[name]()[:2], "device", False)[0])


def changes_apply_at_once(group):
    def one_row_more(data):
        sample = data.buffer.sample
        data.buffer.draw = lambda draw, agent: sample(draw.size + 1, draw.estimator, agent)

    changes = {
        "buffer": [
            lambda data: setattr(data.buffer, "rng", np.random.default_rng(5)),
            lambda data: data.buffer.rng.random(3),
            lambda data: setattr(data.buffer, "demo_share", 0.7),
            lambda data: setattr(data.buffer, "demo_bonus", 9.0),
            lambda data: setattr(data.buffer, "serve_steps", True),
            one_row_more,
        ],
        "sampler": [
            lambda data: setattr(data.buffer.sampler, "final_beta", 0.1),
            lambda data: setattr(data.buffer.sampler, "eps", 5.0),
            lambda data: setattr(data.buffer, "sampler", Prioritized(beta=0.9)),
            lambda data: setattr(data.buffer, "sampler", Recent(4)),
            lambda data: setattr(data.buffer.sampler, "window", 8),
        ],
        "draw": [
            lambda data: setattr(data, "batch_size", 9),
            lambda data: setattr(data.estimator, "n", 4),
            lambda data: data.estimator.transforms.append(returns.Scale(2.0)),
            lambda data: setattr(data, "estimator", NStep(1, 0.25)),
            lambda data: data.buffer.load_state_dict(data.buffer.state_dict()),
        ],
    }[group]
    sim.CUDAGraph.replays = 0
    graphed, eager = (served(*CAPTURED["demos"](), "device", how, changes, 7)[0] for how in ("auto", False))
    assert sim.CUDAGraph.replays > 40
    assert_same(graphed, eager)


def bad_priorities_are_found_in_a_replay():
    changes = [lambda data: None, lambda data: setattr(data.agent, "spoils", True)]
    with pytest.raises(ValueError, match="6 were NaN or infinite"):
        served(*CAPTURED["prioritized"](), "device", "auto", changes)


CHECKS = {
    **{f"replayed-{name}": partial(is_replayed_and_changes_nothing, name) for name in CAPTURED},
    **{f"as_on_the_host-{name}": partial(serves_the_rows_of_the_host, name) for name in ("nstep", "recent")},
    **{f"eager-{name}": partial(runs_eagerly, name) for name in EAGER},
    **{f"changes-{group}": partial(changes_apply_at_once, group) for group in ("buffer", "sampler", "draw")},
    "bad_priorities": bad_priorities_are_found_in_a_replay,
}
test_on_the_simulated_device = simulated_checks.as_test(__file__, CHECKS)

if __name__ == "__main__":
    simulated_checks.main(CHECKS)
