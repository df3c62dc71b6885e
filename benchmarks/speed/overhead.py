"""What rl_data adds to a run whose agent does nothing: beside the bare environments, and beside Lightning's loop."""

import itertools
import logging
import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import lightning as L
import numpy as np
import torch

from benchmarks.race import OURS, Race, interleave
from rl_data import NStep, NStepBuffer, RLDataModule

ENVS, BATCH, STEPS, UPDATES = 8, 64, 2000, 500
ACTIONS = np.random.default_rng(0).integers(2, size=(STEPS, ENVS))
ESTIMATOR = NStep(3, 0.99)
QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)


class IdleAgent(L.LightningModule):
    """Returns precomputed actions, trains one weight, and records the CPU time at each update."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.actions = itertools.cycle(list(torch.from_numpy(ACTIONS)))
        self.times: list[float] = []

    def act(self, obs: torch.Tensor, state: None, explore: bool) -> torch.Tensor:
        return next(self.actions)

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        self.times.append(time.process_time())
        return 1 * self.weight

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())


def races(rounds: int) -> Iterator[Race]:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    envs = gym.make_vec("CartPole-v1", ENVS, vectorization_mode="sync")
    envs.reset(seed=0)
    data = make_datamodule(8, 2)
    microseconds_per_update(2, datamodule=data)  # Loads the kernels.
    batch = data.buffer.sample(BATCH, ESTIMATOR)

    def bare_step() -> float:
        started = time.process_time()
        for action in ACTIONS:
            envs.step(action)
        return 1e6 * (time.process_time() - started) / STEPS

    def ours(collect_steps: int, updates: int, in_all: int) -> float:
        return microseconds_per_update(in_all, datamodule=make_datamodule(collect_steps, updates))

    def ready_batches(steps: bool) -> Iterator[Any]:
        for action in ACTIONS:
            if steps:
                envs.step(action)
            yield batch

    def lightning(steps: bool) -> float:
        return microseconds_per_update(UPDATES, train_dataloaders=ready_batches(steps))

    cases = {
        "a step of 8 CartPoles": {OURS: lambda: ours(STEPS, 1, 2) / STEPS, "bare": bare_step},
        "an update in a long round": {
            OURS: partial(ours, 64, UPDATES, UPDATES),
            "Lightning": partial(lightning, False),
        },
        "a step and an update": {OURS: partial(ours, 1, 1, UPDATES), "Lightning, bare": partial(lightning, True)},
    }
    for work, entrants in cases.items():
        yield Race(work, "µs", interleave(entrants, rounds))


def make_datamodule(collect_steps: int, updates: int) -> RLDataModule:
    """A run as long as the default one, so that it logs as often."""
    schedule = {"num_envs": ENVS, "collect_steps": collect_steps, "updates": updates, "batch_size": BATCH}
    return RLDataModule("CartPole-v1", NStepBuffer(), ESTIMATOR, total_steps=150_000, eval_every=0, **schedule)


def microseconds_per_update(updates: int, **data: Any) -> float:
    """The µs from one update to the next, leaving out the fit's start and end."""
    agent = IdleAgent()
    L.Trainer(accelerator="cpu", max_epochs=-1, max_steps=updates, **QUIET).fit(agent, **data)
    return 1e6 * (agent.times[-1] - agent.times[0]) / (updates - 1)
