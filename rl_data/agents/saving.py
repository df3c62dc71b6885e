"""How the reference agents save and load their spaces and their optimizer's state."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import lightning as L
import torch
from gymnasium.spaces import Space
from torch import Tensor

from rl_data import nest
from rl_data.collect.spaces import from_plain, require_same, to_plain
from rl_data.lightning.checkpoint import SPACES_DIFFER, AtomicCheckpointIO, saved_spaces
from rl_data.protocols import State
from rl_data.settings import SettingError

Source = str | Path | IO[bytes]

SPACES_KEY = "rl_data_spaces"
SPACE_NAMES = ("observation_space", "action_space")


def save_spaces(checkpoint: State, observation_space: Space[Any], action_space: Space[Any]) -> None:
    """Save the spaces as plain values, which `weights_only=True` can load, under the constructor's argument names."""
    hyperparameters = checkpoint.get("hyper_parameters", {})
    spaces = _constructor_spaces(hyperparameters, observation_space, action_space)
    if any(isinstance(value, Space) for value in hyperparameters.values()):
        checkpoint["hyper_parameters"] = {k: v for k, v in hyperparameters.items() if not isinstance(v, Space)}
    checkpoint[SPACES_KEY] = nest.pack({name: to_plain(space) for name, space in spaces.items()})


def constructor_spaces_in(checkpoint: State) -> dict[str, Space[Any]]:
    """What `save_spaces` saved. Empty for an agent that does not call it."""
    return {name: from_plain(space) for name, space in nest.unpack(checkpoint.get(SPACES_KEY, {})).items()}


def check_spaces(
    checkpoint: State, hyperparameters: Mapping[str, Any], observation_space: Space[Any], action_space: Space[Any]
) -> None:
    """Refuse a checkpoint of an agent that was built for other spaces."""
    saved = constructor_spaces_in(checkpoint)
    own = _constructor_spaces(hyperparameters, observation_space, action_space)
    if len(saved) == len(SPACE_NAMES) and saved.keys() == own.keys():
        first, second = SPACE_NAMES if saved.keys() == set(SPACE_NAMES) else saved
        names = "the checkpoint", "this agent"
        require_same((saved[first], saved[second]), (own[first], own[second]), names, SPACES_DIFFER)


def _constructor_spaces(
    hyperparameters: Mapping[str, Any], observation_space: Space[Any], action_space: Space[Any]
) -> dict[str, Space[Any]]:
    """A subclass that calls `save_hyperparameters()` may have its own names for the spaces."""
    spaces = {name: value for name, value in hyperparameters.items() if isinstance(value, Space)}
    if len(spaces) < len(SPACE_NAMES):
        spaces |= {"observation_space": observation_space, "action_space": action_space}
    return spaces


def load_spaces(kind: type, source: Source, weights_only: bool | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` arguments of the class `kind`, with the checkpoint's spaces where they lack any.

    A file's checksums are verified here, because Lightning's `load_from_checkpoint` does not read them.
    """
    if isinstance(source, (str, Path)):
        checkpoint = AtomicCheckpointIO().load_checkpoint(source, weights_only=weights_only)
    else:
        start = source.tell()
        checkpoint = torch.load(source, map_location="cpu", weights_only=weights_only)
        source.seek(start)
    if sum(isinstance(value, Space) for value in given.values()) >= len(SPACE_NAMES):
        return dict(given)
    if SPACES_KEY in checkpoint:
        return constructor_spaces_in(checkpoint) | dict(given)
    if trained_in := saved_spaces(checkpoint):
        return dict(zip(SPACE_NAMES, trained_in, strict=True)) | dict(given)
    wanted = set(SPACE_NAMES) & set(inspect.signature(kind).parameters)
    if len(wanted - set(checkpoint.get("hyper_parameters", ()))) == len(SPACE_NAMES):
        raise SettingError(f"{source} holds no spaces: give load_from_checkpoint observation_space= and action_space=")
    return dict(given)


def with_present_settings(trainer: L.Trainer, optimizer: torch.optim.Optimizer, saved: State) -> State:
    """A saved optimizer state, with the hyperparameters of the `optimizer` that loads it.

    Otherwise torch restores the saved `lr`, `eps` and `fused`, and a resumed run could not change them.
    """
    # What a scheduler controls must keep its saved value.
    scheduled = {"lr", "initial_lr", "betas"} if trainer.lr_scheduler_configs else set()
    groups = [dict(group) for group in saved["param_groups"]]
    for group, present in zip(groups, optimizer.param_groups, strict=False):  # Torch refuses unequal numbers.
        group.update({key: value for key, value in present.items() if key != "params" and key not in scheduled})
    state = {index: dict(moments) for index, moments in saved["state"].items()}
    for moments in state.values():
        if isinstance(moments.get("step"), Tensor):
            # Copied, because in format 1 all parameters share one tensor. Torch moves it to the device if `fused`.
            moments["step"] = moments["step"].to("cpu", copy=True)
    return {**saved, "state": state, "param_groups": groups}
