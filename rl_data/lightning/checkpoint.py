"""Checkpoint files: written atomically with no copy in memory, and read without running code."""

import os
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from rl_data.formats import VERSION_KEY
from rl_data.settings import SettingError


class AtomicCheckpointIO(TorchCheckpointIO):
    """`before_save` and `after_load` may change the checkpoint. Remote paths go Lightning's own way."""

    def __init__(self) -> None:
        self.before_save: Callable[[dict[str, Any]], None] | None = None
        self.after_load: Callable[[dict[str, Any]], None] | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "optimizer_states" not in checkpoint:  # Lightning adds the DataModule's state to weights-only saves too.
            checkpoint = {key: value for key, value in checkpoint.items() if not is_run_state(value)}
        if self.before_save:
            self.before_save(checkpoint)
        if "://" in str(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        write_atomically(Path(path), lambda file: torch.save(checkpoint, file))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        if "://" in str(path) or weights_only is False:
            checkpoint = super().load_checkpoint(path, weights_only=weights_only is not False)
        else:
            checkpoint = read(Path(path))
        if self.after_load:
            self.after_load(checkpoint)
        return checkpoint


def is_run_state(entry: Any) -> bool:
    return isinstance(entry, dict) and VERSION_KEY in entry


def find_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The DataModule's state. Lightning files it under the class's name, which a subclass or a rename changes."""
    for state in filter(is_run_state, checkpoint.values()):
        return state
    raise SettingError(
        "the checkpoint holds weights, but no run to go on with. Resume from last.ckpt, or load the weights alone: "
        "weights=<checkpoint> on the command line, load_from_checkpoint in Python"
    )


def write_atomically(path: Path, write: Callable[[Any], Any]) -> None:
    """Stream to a neighbour, then rename. The next save reuses a neighbour that a kill left behind."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        # After a failed write, torch's zip writer raises an error of its own on top.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, f"cannot save {path}: {cause.strerror}. Any earlier file is unchanged") from None
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> dict[str, Any]:
    """Tensors are mapped from the file, so a large buffer is not held twice."""
    if not path.is_file():
        raise SettingError(f"the checkpoint {path} does not exist")
    if not zipfile.is_zipfile(path):
        raise SettingError(f"{path} is cut off, or is not a checkpoint")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise SettingError(
            f"{path} holds objects other than tensors and plain values, so opening it could run code: it is not an "
            "rl_data checkpoint, or its agent saved such objects"
        ) from error
    except RuntimeError as error:
        raise SettingError(f"{path} is damaged, or is not a checkpoint") from error
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise SettingError(f"{path} is not an rl_data checkpoint")
    return checkpoint
