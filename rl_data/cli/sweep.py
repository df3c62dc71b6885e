"""Sweeps. Each job is a fresh single run in a process of its own, so it gives what it would give alone."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser

from rl_data.cli.arguments import Command, composer, key_of, quoted
from rl_data.cli.config import to_plain, typed
from rl_data.settings import RunError, SettingError

_PLUGINS = {"joblib": "hydra_joblib_launcher", "optuna": "hydra_optuna_sweeper"}
_JOB_MARK = "hydra.job.name=sweep_job"


def prepare(command: Command) -> None:
    """Check every job before any starts, and pass signals on to the jobs."""
    from hydra.core.global_hydra import GlobalHydra

    from rl_data.cli.build import Builder
    from rl_data.cli.run import check_devices

    for extra in (command.value_of("hydra/launcher"), command.value_of("hydra/sweeper")):
        if extra in _PLUGINS and not find_spec(
            f"hydra_plugins.{_PLUGINS[extra]}" if find_spec("hydra_plugins") else "_"
        ):
            raise SettingError(f'the {extra} extra is not installed. From the checkout: pip install ".[{extra}]"')
    with composer(command.config_dir) as compose:
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        overrides = parser.parse_overrides([text for text in command.overrides if not key_of(text).startswith("hydra")])
        # A continuous range belongs to a sweeper such as Optuna, and its jobs are not known yet.
        known = [override for override in overrides if not override.is_interval_sweep()]
        checked = set()
        for job in BasicSweeper.split_arguments(known, None)[0]:
            try:
                config = typed(to_plain(compose(list(job))))
                settings = tuple(text for text in job if key_of(text) != "seed")
                if settings not in checked and not config.resume:
                    checked.add(settings)
                    Builder(config, set(map(key_of, job))).run()
                    if not str(command.value_of("hydra/launcher")).startswith("submitit"):
                        check_devices(config.trainer)
            except SettingError as error:
                raise SettingError(f"no job was started, because of the job {' '.join(job)}: {error}") from None
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _stop_jobs)


def run_job(composed: Any, command: Command) -> float:
    hydra = HydraConfig.get()
    folder, overrides = Path(hydra.runtime.output_dir), list(hydra.overrides.task)
    flags = ["--config-dir", command.config_dir] if command.config_dir else []
    argv = [sys.executable, "-m", "rl_data", *flags, *overrides, f"hydra.run.dir={quoted(folder)}", _JOB_MARK]
    paths = [str(Path(__file__).resolve().parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    with _free_gpus(composed.trainer, hydra) as gpus:
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        code = subprocess.run(argv, env=environment, cwd=hydra.runtime.cwd, check=False).returncode
    if code:
        raise RunError(f"the job {' '.join(overrides)} failed with exit code {code}; see above. Its folder is {folder}")
    return json.loads((folder / "result.json").read_text(encoding="utf-8"))["eval_return"]


@contextlib.contextmanager
def _free_gpus(trainer: Any, hydra: Any) -> Iterator[list[str]]:
    """Under joblib, wait for as many GPUs as the job needs. The system frees a lock when its holder dies."""
    if "joblib" not in hydra.launcher._target_ or trainer.get("accelerator") == "cpu":
        yield []
        return
    import fcntl

    import torch

    found = torch.cuda.device_count()
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(found)))).split(",")[:found]
    devices = trainer.get("devices", 1)
    wanted = min(devices, found) if isinstance(devices, int) and devices > 0 else found
    while True:
        with contextlib.ExitStack() as locks:
            taken: list[str] = []
            for number, name in enumerate(names):
                if len(taken) < wanted:
                    lock = locks.enter_context((Path(hydra.sweep.dir) / f".gpu{number}.lock").open("w"))
                    with contextlib.suppress(BlockingIOError):
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        taken.append(name)
            if len(taken) == wanted:
                yield taken
                return
        time.sleep(0.2 + hydra.job.num % 10 / 50)  # Uneven, so that two jobs do not keep blocking each other.


def _stop_jobs(number: int, frame: Any) -> None:
    signal.signal(number, signal.SIG_IGN)
    descendants, jobs = psutil.Process().children(recursive=True), []
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            if _JOB_MARK in process.cmdline():
                process.terminate()
                jobs.append(process)
            elif "popen_loky" in " ".join(process.cmdline()):  # Or it would start the next job.
                process.kill()
    for job in jobs:
        with contextlib.suppress(psutil.Error):
            while job.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.1)
    sys.exit(128 + number)
