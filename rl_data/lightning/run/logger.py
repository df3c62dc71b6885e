"""Writes `metrics.csv`, and forwards to an optional second logger. The x axis is always environment steps."""

import warnings
from collections.abc import Callable, Mapping
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from lightning.pytorch.loggers import Logger, WandbLogger
from torch import Tensor

from rl_data.lightning.checkpoint import write_atomically
from rl_data.lightning.run.table import Row, read_metrics, to_csv

if TYPE_CHECKING:
    from rl_data.datamodule import RLDataModule


class RunLogger(Logger):
    """The logger of a command-line run. It writes nothing until `start`, which only the first rank calls.

    Args:
        folder: the run's folder.
        settings: the resolved config, for the second logger.
        make_backend: builds the second logger, if any. After a resume it gets the first step that is logged again.
    """

    def __init__(
        self, folder: Path, settings: dict[str, Any], make_backend: Callable[[int | None], Logger | None]
    ) -> None:
        super().__init__()
        self._folder = folder
        self._settings = settings
        self._make_backend = make_backend
        self._backend: Logger | None = None
        self._columns = ["env_steps", "updates"]
        self._data: RLDataModule | None = None
        self._before_writing: Callable[[], None] = lambda: None

    @property
    def name(self) -> str:
        """Empty, so that Lightning's own files go straight into the folder."""
        return ""

    @property
    def version(self) -> str:
        """Empty, like `name`."""
        return ""

    @property
    def save_dir(self) -> str:
        """The run's folder."""
        return str(self._folder)

    @property
    def experiment(self) -> Any:
        """The second logger's `experiment`, such as TensorBoard's writer."""
        self._before_writing()
        return getattr(self._backend, "experiment", None)  # Lightning's base class does not declare it.

    def start(self, data: "RLDataModule", before_writing: Callable[[], None]) -> None:
        """Accept metrics. `before_writing` makes sure that `open` has been called."""
        self._data = data
        self._before_writing = before_writing

    def open(self, rows: list[Row], first_new_step: int | None) -> None:
        """Begin the file with these earlier `rows`."""
        self._rewrite(rows)
        self._backend = self._make_backend(first_new_step)
        if self._backend:
            self._backend.log_hyperparams(self._settings)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the resolved config holds the hyperparameters."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Add a row of numbers, which may be tensors or arrays of one element."""
        if self._data is None:
            return
        self._before_writing()
        numbers = _numbers(metrics)
        counts = {"env_steps": self._data.env_steps, "updates": self._data.updates_done}
        # A user's own metric named like one of these columns gets a column of its own.
        renamed = {f"agent_{name}": numbers[name] for name, own in counts.items() if numbers.get(name, own) != own}
        row = numbers | renamed | counts
        if row.keys() <= set(self._columns):
            path = self._folder / "metrics.csv"
            try:
                with path.open("ab") as file:
                    file.write(to_csv([[row.get(name) for name in self._columns]]))
            except OSError as error:  # Add the path, which a failed write does not report.
                raise OSError(error.errno, error.strerror, str(path)) from None
        else:
            self._rewrite([*read_metrics(self._folder), row])
        if self._backend:
            self._backend.log_metrics({**metrics, **row}, self._data.rounds.schedule.clock)

    def finalize(self, status: str) -> None:
        """Flush the second logger."""
        if self._backend:
            self._backend.finalize(status)
        if isinstance(self._backend, WandbLogger):  # It would flush only at the interpreter's exit.
            self._backend.experiment.finish(exit_code=int(status != "success"))

    def _rewrite(self, rows: list[Row]) -> None:
        self._columns = list(dict.fromkeys([*self._columns, *(name for row in rows for name in row)]))
        cells = [[row.get(name) for name in self._columns] for row in rows]
        write_atomically(self._folder / "metrics.csv", lambda file: file.write(to_csv([self._columns, *cells])))


def _numbers(metrics: Mapping[str, Any]) -> Row:
    row: Row = {}
    for name, value in metrics.items():
        try:
            number = value.item() if isinstance(value, (Tensor, np.ndarray)) else value
            row[str(name)] = int(number) if isinstance(number, Integral) else float(number)
        except (TypeError, ValueError, RuntimeError):
            warnings.warn(f"The metric {name} is not one number, so metrics.csv leaves it out.", stacklevel=1)
    return row
