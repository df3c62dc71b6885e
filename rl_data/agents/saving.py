"""What the reference agents put into a checkpoint, and what they take from one."""

import inspect
from pathlib import Path
from typing import IO, Any

import lightning as L
import torch
from gymnasium.spaces import Space
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor

from rl_data import nest
from rl_data.collect.spaces import from_plain, to_plain
from rl_data.protocols import State
from rl_data.settings import SettingError

Source = str | Path | IO[bytes]

SPACES_KEY = "rl_data_spaces"
SPACE_NAMES = ("observation_space", "action_space")


def save_spaces(checkpoint: State, observation_space: Space[Any], action_space: Space[Any]) -> None:
    """Keep the spaces as plain values, which `weights_only=True` opens, under the constructor's names for them."""
    saved = checkpoint.get("hyper_parameters", {})
    # A subclass's own `save_hyperparameters()` puts them there as objects.
    spaces = {name: value for name, value in saved.items() if isinstance(value, Space)}
    if spaces:
        checkpoint["hyper_parameters"] = {name: value for name, value in saved.items() if name not in spaces}
    if len(spaces) < len(SPACE_NAMES):
        spaces |= {"observation_space": observation_space, "action_space": action_space}
    checkpoint[SPACES_KEY] = nest.pack({name: to_plain(space) for name, space in spaces.items()})


def load_spaces(kind: type, source: Source, weights_only: bool | None) -> dict[str, Space[Any]]:
    """The spaces in a checkpoint, as arguments for the constructor of `kind`."""
    if isinstance(source, (str, Path)):
        checkpoint = TorchCheckpointIO().load_checkpoint(source, weights_only=weights_only)
    else:
        start = source.tell()
        checkpoint = torch.load(source, map_location="cpu", weights_only=weights_only)
        source.seek(start)
    plain = checkpoint.get(SPACES_KEY)
    if plain is None and "rl_data_run" in checkpoint:  # The command line keeps them for any agent.
        plain = dict(zip(SPACE_NAMES, checkpoint["rl_data_run"]["spaces"], strict=True))
    if plain is not None:
        return {name: from_plain(space) for name, space in nest.unpack(plain).items()}
    wanted = set(SPACE_NAMES) & set(inspect.signature(kind).parameters)
    if len(wanted - set(checkpoint.get("hyper_parameters", ()))) == len(SPACE_NAMES):
        raise SettingError(f"{source} holds no spaces: give load_from_checkpoint observation_space= and action_space=")
    return {}


def with_present_settings(trainer: L.Trainer, optimizer: torch.optim.Optimizer, saved: State) -> State:
    """A saved optimizer's moments, under the settings of the one that loads them.

    Torch would restore the old `lr`, `eps` and `fused` over those of a resumed run that changes them, or its precision.
    """
    # A scheduler goes on from the rate and the momentum that it left.
    scheduled = {"lr", "initial_lr", "betas"} if trainer.lr_scheduler_configs else set()
    groups = [dict(group) for group in saved["param_groups"]]
    for group, present in zip(groups, optimizer.param_groups, strict=False):  # Torch refuses unequal numbers.
        group.update({key: value for key, value in present.items() if key != "params" and key not in scheduled})
    state = {index: dict(moments) for index, moments in saved["state"].items()}
    for moments in state.values():
        if isinstance(moments.get("step"), Tensor):
            # A copy, as format 1 shares one count between all parameters. Torch moves it if `fused` needs that.
            moments["step"] = moments["step"].to("cpu", copy=True)
    return {**saved, "state": state, "param_groups": groups}
