"""Builds a run's Trainer, and refuses to run on fewer devices than were asked for."""

import os
from pathlib import Path

import lightning as L
import torch
from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.strategies import ParallelStrategy

from rl_data.cli.build import Builder
from rl_data.cli.config import Section
from rl_data.settings import SettingError


def make_trainer(
    builder: Builder, folder: Path, logger: Logger, callbacks: list[L.Callback], writer: CheckpointIO
) -> L.Trainer:
    """Build the Trainer. The config's `trainer.callbacks` and `trainer.plugins` add to `callbacks` and `writer`."""
    section = {"_target_": "lightning.Trainer", **builder.config.trainer, "enable_progress_bar": False}
    check_devices(section)
    callbacks = [*builder.listed("trainer.callbacks", section.pop("callbacks", None)), *callbacks]
    plugins = [*builder.listed("trainer.plugins", section.pop("plugins", None)), writer]
    if _alone_under_slurm(section) and not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
        plugins.append(LightningEnvironment())  # Otherwise Lightning expects Slurm to start the other ranks.
    try:
        trainer: L.Trainer = builder.make(
            "trainer",
            section,
            default_root_dir=str(folder),
            logger=logger,
            callbacks=callbacks,
            plugins=plugins,
            enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
            enable_model_summary=False,
        )
        if isinstance(trainer.strategy, ParallelStrategy) and trainer.strategy.cluster_environment:
            trainer.strategy.cluster_environment.validate_settings(trainer.num_devices, trainer.num_nodes)
    except (MisconfigurationException, ValueError, RuntimeError) as error:
        raise SettingError(f"trainer: {error}") from None
    if trainer.world_size != trainer.num_devices * trainer.num_nodes:
        raise SettingError(
            f"trainer.devices={trainer.num_devices} on trainer.num_nodes={trainer.num_nodes} needs a process for each "
            f"device, and the launcher started {trainer.world_size}. Under Slurm, set --nodes and --ntasks-per-node"
        )
    return trainer


def check_devices(trainer: Section) -> None:
    """Refuse more GPUs than the machine has, in plainer words than Lightning's."""
    accelerator = trainer.get("accelerator", "auto")
    devices = trainer.get("devices", 1)
    found = torch.accelerator.device_count()
    if accelerator not in ("gpu", "cuda") and not (accelerator == "auto" and found):
        return
    wanted = 1
    if isinstance(devices, list):
        wanted = max(devices, default=0) + 1
    elif isinstance(devices, int):
        wanted = max(devices, 1)
    if wanted > found:
        raise SettingError(
            f"trainer.devices={devices} with trainer.accelerator={accelerator} needs {wanted} GPU(s), and this "
            f"machine has {found}. Lower trainer.devices, or set trainer.accelerator=cpu"
        )


def _alone_under_slurm(trainer: Section) -> bool:
    """Whether Slurm started a single task, although the run may use several devices of one node."""
    several = trainer.get("devices", "auto") != 1 and trainer.get("num_nodes", 1) == 1
    return several and os.environ.get("SLURM_NTASKS") == "1" and not TorchElasticEnvironment.detect()
