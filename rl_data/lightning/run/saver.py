"""The callback that saves a command-line run's checkpoints, stops it on a signal, and computes its result."""

import math
import shutil
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from rl_data.formats import FORMAT_VERSION
from rl_data.lightning import checkpoint, internals
from rl_data.lightning.checkpoint import RUN_KEY
from rl_data.lightning.run.folder import Result, RunFolder, folder_of
from rl_data.lightning.run.logger import RunLogger
from rl_data.lightning.run.progress import ProgressBar
from rl_data.lightning.run.signals import Signals, Stopped
from rl_data.lightning.run.table import Row, read_metrics
from rl_data.protocols import State
from rl_data.settings import RunError, SettingError

if TYPE_CHECKING:
    from rl_data.datamodule import RLDataModule

SAVING_SHARE = 0.05  # Periodic saves take at most about this share of a run's time, however large the buffer.
PLOT_SECONDS = 120  # A plot takes a few tenths of a second.


@dataclass
class SaveSettings:
    """The config's `checkpoint` section."""

    seconds: float
    every: int
    buffer: bool
    grace: float


class Saver(Callback):
    """Saves `last.ckpt` and `best.ckpt`. All ranks agree between rounds whether to save or stop.

    Args:
        data: the run's DataModule.
        folder: where to save. It is left alone until the run has passed every check.
        saving: when to save.
        record: goes into each checkpoint under `RUN_KEY`. It has the run's `id`, `seconds` and `best_return` so far.
        logger: the Trainer's.
        texts: files that describe the run, by their path in the folder.
        plot: draws `curve.png`. It is called every few minutes, so that a killed run has a curve too.

    Attributes:
        shows_progress: whether the first rank has a progress bar.
        keeps_best: False if a resumed run evaluates in another way, so that its best score so far says nothing.
    """

    shows_progress = True
    keeps_best = True

    def __init__(
        self,
        data: "RLDataModule",
        folder: RunFolder,
        saving: SaveSettings,
        record: State,
        logger: RunLogger,
        texts: dict[str, str],
        plot: Callable[[], None],
    ) -> None:
        self.data = data
        self.folder = folder
        self.saving = saving
        self.record = record
        self.logger = logger
        self.texts = texts
        self.plot = plot
        self.signals = Signals(saving.grace)
        self.best_return = -math.inf
        self.result: Result | None = None
        self.began = time.perf_counter()
        self.has_folder = False
        self.in_own_save = False
        self.check_due = False
        self.first_save_due = folder.source is None
        self.bar: ProgressBar | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start the timers, the signal handlers and the progress bar."""
        self.trainer = trainer
        self.saved_at = self.data.rounds.schedule.clock
        self.seen_evaluations = self.data.metrics.evaluations
        self.next_save = time.perf_counter() + self.saving.seconds
        self.next_plot = time.perf_counter() + PLOT_SECONDS
        if trainer.is_global_zero:
            self.logger.start(self.data, self._take_over_folder)
        if self.folder.source:  # A new run waits, because its first steps may still be refused.
            self._take_over_folder()
        self.best_return = self.data.ranks.gather(self.best_return)[0]
        self.data.rounds.listeners.append(self._between_batches)
        self.signals.listen()
        if self.shows_progress and trainer.is_global_zero:
            self.bar = ProgressBar(self.data)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save, then evaluate the final weights, if there is an environment."""
        seconds = self._seconds()
        self._check_new_evaluation()
        self._save_last()
        self.signals.stop_listening()
        self.data.rounds.source.end_training()
        score = self.data.evaluate(pl_module, final=True) if self.data.has_env else None
        if score is not None:
            self._save_if_best(score)
            self.logger.log_metrics({"eval/final_return": score})
        best = None if score is None else self.best_return
        self.result = Result(self.data.env_steps, self.data.updates_done, score, best, seconds)
        if self.bar is not None:
            self.bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Close the bar before the error is shown, and plot the run so far."""
        if self.bar is not None:
            self.bar.close()
        if self.has_folder:
            with suppress(OSError):  # A full disk must not hide the first error.
                self.plot()

    def annotate(self, saved: State) -> None:
        """Add what `resume=`, `eval` and `load_agent` need to rebuild the run. Called before each save."""
        self._take_over_folder()
        self.signals.writing = self.in_own_save
        saved[RUN_KEY] = {
            **self.record,
            "seconds": self._seconds(),
            "best_return": self.best_return,
            **checkpoint.pack_spaces((self.data.observation_space, self.data.action_space)),
            "format": FORMAT_VERSION,
        }

    def _between_batches(self) -> None:
        data = self.data
        batches_left = data.rounds.position.batches_left
        if batches_left or data.env_steps:
            self._take_over_folder()
        self.check_due |= not batches_left or data.ranks.count == 1  # Several ranks agree only once a round.
        self._check_new_evaluation()
        if not self.check_due or internals.is_accumulating(self.trainer):  # A save would lose summed gradients.
            return
        self.check_due = False
        stop, overdue = data.ranks.largest(self.signals.received, time.perf_counter() > self.next_save)
        every = self.saving.every
        on_count = every and data.rounds.schedule.clock // every > self.saved_at // every
        first = self.first_save_due and data.updates_done  # Save early, so that a failure to save shows early.
        if stop or overdue or on_count or first:
            self._save_last()
        if overdue and self.has_folder and time.perf_counter() > self.next_plot:
            self.plot()
            self.next_plot = time.perf_counter() + PLOT_SECONDS
        if stop:
            raise Stopped(stop)

    def _seconds(self) -> float:
        return float(self.record["seconds"]) + time.perf_counter() - self.began

    def _take_over_folder(self) -> None:
        """Start writing to the folder. A resumed run brings along its earlier metrics and best weights."""
        if self.has_folder or not self.trainer.is_global_zero:
            return
        self.has_folder = True
        source = self.folder.source
        earlier = folder_of(source) if source else None
        rows = self._rows_so_far(earlier) if earlier else []
        best = earlier / "checkpoints/best.ckpt" if earlier else None
        carried = self.folder.best.with_name(".best.ckpt.carried")
        carries = best is not None and self.keeps_best and self._adopt_best(best)
        if best and carries:
            carried.parent.mkdir(exist_ok=True)
            carried.unlink(missing_ok=True)
            shutil.copyfile(best, carried)
        self.folder.make_room(self.data.env_steps, self.data.updates_done)
        if carries:
            carried.replace(self.folder.best)
        elif not self.keeps_best and self.folder.best.is_file():
            self.folder.set_aside([self.folder.best], [], "Evaluation has changed, so the earlier best.ckpt")
        self.logger.open(rows, self.data.rounds.schedule.clock + 1 if source else None)
        for name, text in self.texts.items():
            checkpoint.write_atomically(self.folder.path / name, methodcaller("write", text.encode()))

    def _rows_so_far(self, earlier: Path) -> list[Row]:
        rows = read_metrics(earlier) if (earlier / "metrics.csv").is_file() else []
        reached = self.data.env_steps, self.data.updates_done
        return [row for row in rows if (row.get("env_steps", math.inf), row.get("updates", 0)) <= reached]

    def _adopt_best(self, best: Path) -> bool:
        """Whether the checkpoint `best` is this run's best so far. If so, its score becomes `best_return`."""
        if not best.is_file():
            return False
        try:
            run = checkpoint.read(best, ["state_dict", RUN_KEY]).get(RUN_KEY, {})
        except SettingError as error:
            warnings.warn(f"The run goes on without its best weights so far: {error}", stacklevel=1)
            return False
        from_last = self.folder.source == best.with_name("last.ckpt")
        if run.get("id") != self.record["id"] or not (from_last or run["best_return"] == self.record["best_return"]):
            return False
        self.best_return = run["best_return"]
        return True

    def _check_new_evaluation(self) -> None:
        if self.data.has_env and self.data.metrics.evaluations != self.seen_evaluations:
            self.seen_evaluations = self.data.metrics.evaluations
            self._save_if_best(self.data.metrics.latest["eval/return"])

    def _save_if_best(self, score: float) -> None:
        if score >= self.best_return:
            self.best_return = score
            self._save(self.folder.best, weights_only=True)

    def _save_last(self) -> None:
        started = time.perf_counter()
        self._save(self.folder.last, weights_only=False)
        ended = time.perf_counter()
        self.saved_at = self.data.rounds.schedule.clock
        self.first_save_due = self.first_save_due and not self.data.updates_done
        self.signals.save_seconds = ended - started
        self.next_save = ended + max(self.saving.seconds, (ended - started) / SAVING_SHARE)

    def _save(self, path: Path, weights_only: bool) -> None:
        if not all(torch.isfinite(parameter).all() for parameter in self.trainer.lightning_module.parameters()):
            raise RunError("the weights are NaN or infinite. The run stops, and no checkpoint is replaced")
        self.data.save_buffer = self.saving.buffer and not weights_only  # Or ranks would gather their buffers.
        self.in_own_save = True
        try:
            self.trainer.save_checkpoint(path, weights_only=weights_only)
        except OSError as error:
            raise RunError(f"{error}. Once it can be written, go on with resume=") from error
        finally:
            self.data.save_buffer = self.saving.buffer
            self.in_own_save = False
            self.signals.writing = False
