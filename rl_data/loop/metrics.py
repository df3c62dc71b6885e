"""Gathers metrics over all ranks, and hands them to the Trainer's loggers and callbacks."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_data.loop.ranks import Ranks
from rl_data.settings import RunError

_EPISODE_METRICS = ("train/return", "train/length", "train/discounted_return")


class Metrics:
    """`self.log` costs about a millisecond a key, so this keeps the last batch's outputs and reports rarely."""

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self.outputs: dict[str, Any] = {}
        self.logged: dict[str, Any] = {}
        self.losses: list[Tensor] = []
        self.evaluations = 0

    def observe(self, outputs: dict[str, Any], updates_done: int) -> None:
        self.outputs = outputs
        if isinstance(loss := outputs.get("loss"), Tensor):
            self.losses.append(loss.detach())
            if loss.is_cpu:  # On a GPU, looking would wait, so that happens once a round.
                self.check_losses(updates_done)

    def check_losses(self, updates_done: int) -> None:
        if self.losses:
            total = self.losses[0] if len(self.losses) == 1 else torch.stack(self.losses)
            if not math.isfinite(total.sum() if total.ndim else total):
                raise RunError(
                    f"the loss is NaN or infinite at or shortly before update {updates_done:,}. The run stops, and no "
                    "checkpoint is replaced. A lower learning rate often helps"
                )
            self.losses = []

    def report(
        self, trainer: Any, ranks: Ranks, step: int, episodes: list[list[float]], known: dict[str, float]
    ) -> None:
        scalars = {
            f"train/{key}": float(value.detach() if isinstance(value, Tensor) else value)
            for key, value in (self.logged | self.outputs).items()
            if key != "priority" and (isinstance(value, float) or (isinstance(value, Tensor) and value.ndim == 0))
        }
        gathered = ranks.gather((episodes, scalars))
        metrics = dict(known)
        if episodes := [episode for found, _ in gathered for episode in found]:
            metrics |= zip(_EPISODE_METRICS, np.mean(episodes, 0).tolist(), strict=True)
        for key, own in scalars.items():
            metrics[key] = sum(found.get(key, own) for _, found in gathered) / ranks.count
        self.evaluations += "eval/return" in known
        self.publish(trainer, metrics)
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=step)
            logger.save()

    def publish(self, trainer: Any, metrics: dict[str, float]) -> None:
        self.latest |= metrics
        trainer.callback_metrics.update({key: torch.tensor(value) for key, value in metrics.items()})
