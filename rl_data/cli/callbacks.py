"""The run's checkpoints, signals and result, and its progress bar."""

import math
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from tqdm import tqdm

from rl_data import nest
from rl_data.cli.config import Config
from rl_data.cli.logger import RunLogger
from rl_data.cli.saved import RUN_KEY
from rl_data.collect import spaces
from rl_data.formats import FORMAT_VERSION
from rl_data.lightning import checkpoint
from rl_data.settings import RunError

# Periodic saves take at most about this share of a run's time, however large the buffer.
SAVING_SHARE = 0.05


class Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.signal = number


class Saver(Callback):
    """A signal only sets a flag. All ranks agree on it between rounds, then save together."""

    def __init__(self, folder: Path, config: Config, record: dict[str, Any], logger: RunLogger) -> None:
        self.last, self.best = folder / "checkpoints/last.ckpt", folder / "checkpoints/best.ckpt"
        self.config, self.record, self.logger = config, record, logger
        self.signal, self.best_return = 0, -math.inf
        self.result: dict[str, Any] = {}
        self.began = time.perf_counter()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.trainer, self.data = trainer, trainer.datamodule
        rounds = self.data.rounds
        self.saved_at, self.seen_evaluation = rounds.schedule.clock, self.data.metrics.evaluations
        self.next_save = time.perf_counter() + self.config.checkpoint.seconds
        if trainer.is_global_zero:
            self._take_over_folder()
        self.best_return = self.data.ranks.gather(self.best_return)[0]
        rounds.listeners.append(self.between_batches)
        # Lightning installs its own handler after on_fit_start, and that one can hang under DDP.
        self.interrupt_handler = signal.signal(signal.SIGINT, self._flag)
        signal.signal(signal.SIGTERM, self._flag)

    def between_batches(self) -> None:
        rounds, ranks, every = self.data.rounds, self.data.ranks, self.config.checkpoint.every
        if rounds.position.batches_left and ranks.count > 1:
            return
        self._keep_best()
        stop, overdue = ranks.largest(self.signal, time.perf_counter() > self.next_save)
        if stop or overdue or (every and rounds.schedule.clock // every > self.saved_at // every):
            self._save_last()
        if stop:
            raise Stopped(stop)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        seconds, data = self._seconds(), self.data
        self._keep_best()
        self._save_last()
        signal.signal(signal.SIGINT, self.interrupt_handler)
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        score = data.evaluate(pl_module, final=True)
        self._offer_best(score)
        self.logger.log_metrics({"eval/final_return": score})
        self.result = {
            "env_steps": data.env_steps,
            "updates": data.updates_done,
            "eval_return": score,
            "best_eval_return": self.best_return,
            "seconds": seconds,
        }

    def annotate(self, saved: dict[str, Any]) -> None:
        """What `resume=`, `eval` and `load_agent` need to rebuild the run."""
        own_spaces = [spaces.to_plain(space) for space in (self.data.observation_space, self.data.action_space)]
        now = {"seconds": self._seconds(), "best_return": self.best_return, "spaces": nest.pack(own_spaces)}
        saved[RUN_KEY] = {**self.record, **now, "format": FORMAT_VERSION}

    def _flag(self, number: int, frame: Any) -> None:
        if self.signal == number == signal.SIGINT:  # A second Ctrl-C does not wait for the save.
            raise KeyboardInterrupt
        self.signal = number

    def _seconds(self) -> float:
        return self.record["seconds"] + time.perf_counter() - self.began

    def _take_over_folder(self) -> None:
        """Only now, when a resume has passed every check, may files change."""
        earlier = Path(self.config.resume).resolve().parents[1] if self.config.resume else None
        self.logger.open(self.data, earlier)
        (self.last.parents[1] / "result.json").unlink(missing_ok=True)  # It marks a finished run.
        best = earlier and earlier / "checkpoints/best.ckpt"
        if best and best.is_file() and (run := checkpoint.read(best).get(RUN_KEY, {})).get("id") == self.record["id"]:
            self.best_return = run["best_return"]
            if best != self.best.resolve():
                self.best.parent.mkdir(exist_ok=True)
                shutil.copyfile(best, self.best)

    def _keep_best(self) -> None:
        metrics = self.data.metrics
        if metrics.evaluations != self.seen_evaluation:
            self.seen_evaluation = metrics.evaluations
            self._offer_best(metrics.latest["eval/return"])

    def _offer_best(self, score: float) -> None:
        if score >= self.best_return:
            self.best_return = score
            self._save(self.best, weights_only=True)

    def _save_last(self) -> None:
        started = time.perf_counter()
        self._save(self.last, weights_only=False)
        self.saved_at, ended = self.data.rounds.schedule.clock, time.perf_counter()
        self.next_save = ended + max(self.config.checkpoint.seconds, (ended - started) / SAVING_SHARE)

    def _save(self, path: Path, weights_only: bool) -> None:
        if not all(torch.isfinite(parameter).all() for parameter in self.data.agent.parameters()):
            raise RunError("the weights are NaN or infinite. The run stops, and no checkpoint is replaced")
        self.data.save_buffer = self.config.checkpoint.buffer and not weights_only  # Or ranks would send theirs.
        try:
            self.trainer.save_checkpoint(path, weights_only=weights_only)
        except OSError as error:
            raise RunError(str(error)) from error
        finally:
            self.data.save_buffer = self.config.checkpoint.buffer


class Progress(Callback):
    def __init__(self) -> None:
        self.bar: Any = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.is_global_zero:
            self.data = trainer.datamodule
            self.rounds = self.data.rounds
            schedule = self.rounds.schedule
            self.bar = tqdm(
                total=schedule.length,
                initial=schedule.clock,
                unit=" steps" if schedule.total_steps else " updates",
                unit_scale=True,
                dynamic_ncols=True,
                mininterval=0.2 if sys.stderr.isatty() else 10,  # A log file keeps every refresh.
            )
            self.rounds.listeners.append(self.refresh)

    def refresh(self) -> None:
        if steps := min(self.rounds.schedule.clock, self.bar.total) - self.bar.n:
            latest = self.data.metrics.latest
            shown = [(label, latest.get(f"{kind}/return")) for label, kind in (("return", "train"), ("eval", "eval"))]
            self.bar.postfix = ", ".join(f"{label} {value:.1f}" for label, value in shown if value is not None)
            self.bar.update(steps)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self.bar is not None:
            self.refresh()
            self.bar.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)
