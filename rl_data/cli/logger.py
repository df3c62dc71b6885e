"""`metrics.csv`, and optionally a second logger. Whoever logs, the axis is environment steps."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch.loggers import Logger, WandbLogger

from rl_data.cli.build import Builder
from rl_data.cli.curves import read_metrics
from rl_data.lightning.checkpoint import write_atomically
from rl_data.settings import require

_EXTRAS = {"TensorBoardLogger": "tensorboard", "WandbLogger": "wandb"}


def make_backend(builder: Builder, folder: Path, run_id: str) -> Any:
    section = builder.config.logger or {}
    if extra := _EXTRAS.get(str(section.get("_target_")).rpartition(".")[2]):
        require(extra, extra)
    return builder.make("logger", section, save_dir=str(folder), id=run_id)


class RunLogger(Logger):
    def __init__(self, folder: Path, config: dict[str, Any], backend: Any) -> None:
        super().__init__()
        self.folder, self.config, self.backend = folder, config, backend
        self.path, self.columns = folder / "metrics.csv", ["env_steps", "updates"]
        self.data: Any = None  # Set on rank 0 alone, once the run may write.

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.folder)

    @property
    def experiment(self) -> Any:
        return self.backend and self.data and self.backend.experiment

    def open(self, data: Any, earlier: Path | None) -> None:
        """After a resume, keep the rows of the `earlier` folder up to the checkpoint."""
        self.data = data
        rows = read_metrics(earlier) if earlier and (earlier / "metrics.csv").is_file() else []
        reached = data.env_steps, data.updates_done
        self._rewrite([row for row in rows if (row["env_steps"], row["updates"]) <= reached])
        (self.folder / "config.yaml").write_text(yaml.safe_dump(self.config, sort_keys=False), encoding="utf-8")
        if self.backend:
            if hasattr(self.backend, "_kwargs") and earlier:  # TensorBoard then hides what a kill left beyond here.
                self.backend._kwargs["purge_step"] = data.rounds.schedule.clock + 1
            self.backend.log_hyperparams(self.config)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        pass  # The resolved config covers them.

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self.data is None:
            return
        row = {**metrics, "env_steps": self.data.env_steps, "updates": self.data.updates_done}
        if row.keys() <= set(self.columns):
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self.columns).writerow(row)
        else:
            self._rewrite([*read_metrics(self.folder), row])
        if self.backend:
            self.backend.log_metrics(row, self.data.rounds.schedule.clock)

    def finalize(self, status: str) -> None:
        if self.backend and self.data:
            self.backend.finalize(status)
            if isinstance(self.backend, WandbLogger):  # It would flush only at the interpreter's exit.
                self.backend.experiment.finish(exit_code=int(status != "success"))

    def _rewrite(self, rows: list[dict[str, float]]) -> None:
        self.columns = list(dict.fromkeys([*self.columns, *(key for row in rows for key in row)]))
        text = io.StringIO()
        writer = csv.DictWriter(text, self.columns)
        writer.writeheader()
        writer.writerows(rows)
        write_atomically(self.path, lambda file: file.write(text.getvalue().encode()))
