"""A run's folder: its lock, its result, and moving an earlier run's files to `earlier-runs`."""

import itertools
import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from rl_data.locks import is_held, sole_writer
from rl_data.settings import SettingError

EARLIER = "earlier-runs"
CHANGES = "config-changes.yaml"
RESULT = "result.json"  # Only a finished run has one.
# Moved in this order, so that after a kill in mid-move `metrics.csv` still marks the folder as a run's.
_SUMMARIES = ("config.yaml", CHANGES, RESULT, "curve.png", "metrics.csv")
_EXPORTS = ("policy.pt2", "policy.onnx", "policy-group-*.pt2", "policy-group-*.onnx")
_REPLACED = ("checkpoints/last.ckpt", "checkpoints/best.ckpt", ".hydra/*.yaml", *_EXPORTS, *_SUMMARIES)
_STEPS = "buffer/steps-*.bin"
_OTHERS = (
    "buffer/steps-*.lock",
    "checkpoints/epoch=*.ckpt",
    "checkpoints/last-v*.ckpt",
    "hpc_ckpt_*.ckpt",
    "tensorboard/events.*",
    "tensorboard/hparams.yaml",
)


def folder_of(checkpoint: Path) -> Path | None:
    """The run folder that a checkpoint lies in, if it does."""
    return checkpoint.parents[1] if checkpoint.parent.name == "checkpoints" else None


class Result(NamedTuple):
    """The content of `result.json`. The returns are None for a run with no environment."""

    env_steps: int
    updates: int
    eval_return: float | None
    best_eval_return: float | None
    seconds: float


def read_result(folder: Path) -> Result | None:
    """The result of the run in `folder`. None if it has not finished, or the file is damaged."""
    try:
        content = json.loads((folder / RESULT).read_bytes())
        return Result(*(content[name] for name in Result._fields))
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


class RunFolder:
    """The files of a run. `source` is the checkpoint that it resumes from."""

    def __init__(self, path: Path, source: Path | None = None) -> None:
        self.path = path.resolve()
        self.source = source
        self.last = self.path / "checkpoints/last.ckpt"
        self.best = self.path / "checkpoints/best.ckpt"
        self._found: list[Path] = []

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Lock the folder against other processes. No file in it changes until `make_room`."""
        with sole_writer(self.path, self.path / ".run.lock", "choose another hydra.run.dir"):
            if self._holds_run():
                self._found = self._matching(*_REPLACED, _STEPS, *_OTHERS)  # Now, before this run adds its own.
            elif foreign := self._matching(*_SUMMARIES):
                raise SettingError(
                    f"the run would overwrite {foreign[0]}, which no run wrote: move it, or choose another "
                    "hydra.run.dir"
                )
            yield

    def make_room(self, env_steps: int, updates: int) -> None:
        """Move to `earlier-runs` the files that a run starting at these counts would overwrite, and print where."""
        if self.source is None or self.path not in (folder_of(self.source), self.source.parent):
            # Memmap files that this run has open are copied: a checkpoint from elsewhere may name them.
            in_use = [file for file in self._found if file.suffix == ".bin" and is_held(file.with_suffix(".lock"))]
            left = {*in_use, *(file.with_suffix(".lock") for file in in_use)}
            moved = [file for file in self._found if file not in left and file.exists()]
            self.set_aside(moved, in_use, "The earlier run in this folder")
        elif self.source != self.last or self._finished_beyond(env_steps, updates):
            replaced = [file for file in self._matching(*_REPLACED) if file != self.source]
            self.set_aside(replaced, self._matching(_STEPS), "The run's state from after this checkpoint")
        (self.path / RESULT).unlink(missing_ok=True)
        (self.path / CHANGES).unlink(missing_ok=True)  # It is written anew from the checkpoint's record.

    def _holds_run(self) -> bool:
        if self.last.is_file() or self.best.is_file():
            return True
        if not (self.path / "metrics.csv").is_file():
            return False
        with (self.path / "metrics.csv").open(encoding="utf-8-sig", errors="replace") as file:
            return file.readline().startswith("env_steps,updates")

    def _finished_beyond(self, env_steps: int, updates: int) -> bool:
        result = read_result(self.path)
        return result is not None and (result.env_steps, result.updates) > (env_steps, updates)

    def _matching(self, *patterns: str) -> list[Path]:
        return [file for pattern in patterns for file in sorted(self.path.glob(pattern))]

    def set_aside(self, moved: list[Path], copied: list[Path], what: str) -> None:
        """Put these files in a new folder under `earlier-runs`, and print that `what` is there."""
        if not moved:
            return
        places = (self.path / EARLIER / str(number) for number in itertools.count(1))
        aside = next(place for place in places if not place.exists())
        # Copies first: a full disk then stops the run before anything has moved.
        for file in [*copied, *moved]:
            target = aside / file.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            if file in copied:
                shutil.copyfile(file, target)
            else:
                shutil.move(file, target)
        tqdm.write(f"{what} was moved to {aside}", file=sys.stderr)  # The progress bar may be open.
