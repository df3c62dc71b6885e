"""The Hydra app."""

import gc
import os
import sys
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from rl_data.cli import arguments, sweep
from rl_data.cli.arguments import CONF, Command


def train_command(argv: list[str]) -> None:
    command = arguments.read(argv)
    if command.config_dir:
        sys.path.append(command.config_dir)
    pinned: dict[str, Any] = {}
    if command.trains and command.multirun:
        sweep.prepare(command)
    elif command.value_of("resume"):
        from rl_data.cli.resume import carry_on

        pinned = carry_on(command)
    launched = os.environ.get("TORCHELASTIC_RUN_ID") and int(os.environ.get("RANK", 0))
    if launched:  # Each process would otherwise make a folder named after its own start time.
        command.overrides += ["hydra.run.dir=.", "hydra.output_subdir=null"]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Errors reach `main`, which knows which ones need a traceback.
    sys.argv[1:] = command.argv()
    hydra.main(str(CONF), "config", version_base="1.3")(lambda composed: _job(composed, command, pinned))()


def _job(composed: Any, command: Command, pinned: dict[str, Any]) -> float | None:
    """Gives the run's score, for sweepers."""
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        return sweep.run_job(composed, command)
    gc.disable()  # What the imports make never dies, so searching it for garbage only costs time.
    from rl_data.cli.run import train

    gc.freeze()
    gc.enable()
    return train(composed, command, pinned)
