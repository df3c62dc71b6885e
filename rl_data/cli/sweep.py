"""Sweeps. Each job is a fresh single run in a process of its own, so it gives what it would give alone."""

import contextlib
import itertools
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import Any, cast

import psutil
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from rl_data.cli.arguments import Command, composer, is_for_hydra, key_of, quoted, unresolved
from rl_data.cli.config import Section, explained, to_plain, typed
from rl_data.cli.own_classes import inherited_keys, without_inherited
from rl_data.lightning.run.folder import read_result
from rl_data.lightning.run.signals import STOPS
from rl_data.locks import sole_writer, try_lock
from rl_data.settings import RunError, SettingError

_PLUGINS = {"joblib": "hydra_joblib_launcher", "optuna": "hydra_optuna_sweeper"}
JOB_MARK = "hydra.job.name=sweep_job"
_held = contextlib.ExitStack()  # Holds the sweep's lock. The callback cannot, because launchers pickle it.


class OwnFolder(Callback):
    """Locks a sweep's folder before Hydra writes to it."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Exit if another sweep has the folder. Hydra would turn any other error into a warning."""
        folder = Path(config.hydra.sweep.dir).resolve()
        try:
            _held.enter_context(sole_writer(folder, folder / ".sweep.lock", "choose another hydra.sweep.dir"))
        except RunError as error:
            sys.exit(f"Error: {error}")
        except OSError as error:
            sys.exit(f"Error: {folder} cannot be written: {error.strerror}. Choose another hydra.sweep.dir")


@contextlib.contextmanager
def prepared(command: Command) -> Iterator[list[str]]:
    """Check every job before any starts, and pass signals on to the jobs. Yields the overrides for Hydra."""
    for extra in (command.value_of("hydra/launcher"), command.value_of("hydra/sweeper")):
        if extra in _PLUGINS and not (find_spec("hydra_plugins") and find_spec(f"hydra_plugins.{_PLUGINS[extra]}")):
            raise SettingError(f'the {extra} extra is not installed. From the checkout: pip install ".[{extra}]"')
    _check_jobs(command)
    for number in (*STOPS, signal.SIGINT):
        signal.signal(number, _stop_jobs)
    with _held:
        yield [*command.overrides, f"++hydra.callbacks.own_folder._target_={__name__}.OwnFolder"]


def run_job(composed: DictConfig, command: Command) -> float:
    """Run one job in a new process, and return its score for the sweeper. NaN if it has none."""
    hydra = HydraConfig.get()
    folder = Path(hydra.runtime.output_dir)
    overrides = unresolved(cast(DictConfig, hydra.overrides))["task"]
    single = replace(command, flags={name: value for name, value in command.flags.items() if name != "multirun"})
    own = [f"hydra.run.dir={quoted(folder)}", "hydra.mode=RUN", JOB_MARK]
    paths = [str(Path(__file__).resolve().parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    with _free_gpus(composed.trainer) as gpus:
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        # -P: the job itself decides whether the working folder may be imported from.
        argv = [sys.executable, "-P", "-m", "rl_data", *single.argv([*overrides, *own])]
        code = subprocess.run(argv, env=environment, cwd=hydra.runtime.cwd, check=False).returncode
    if code:
        raise RunError(f"the job {' '.join(overrides)} failed with exit code {code}; see above. Its folder is {folder}")
    result = read_result(folder)  # A later rank may come here before the first has written it.
    return math.nan if result is None or result.eval_return is None else float(result.eval_return)


def is_later_rank() -> bool:
    """Whether torchrun or srun started this process, and not as the first."""
    return int(os.environ.get("RANK" if "TORCHELASTIC_RUN_ID" in os.environ else "SLURM_PROCID", 0)) > 0


def _check_jobs(command: Command) -> None:
    import_module("rl_data.cli.trainer")  # Once, before the forks.
    runs_here = not str(command.value_of("hydra/launcher")).startswith("submitit")
    built = set()
    with composer(command.config_dir, command, with_hydra=True) as compose:
        for job in _grid(command):
            try:
                composed = compose(job)
                inherited = inherited_keys(compose, job, composed)
                plain = to_plain(OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"]))
                config = typed(plain)
                settings = tuple(text for text in job if key_of(text) != "seed")
                if settings not in built and config.resume in (None, "auto"):
                    built.add(settings)
                    # A simulator may hold a GPU or a licence until its process ends.
                    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                        process.submit(_try_to_build, plain, inherited, set(map(key_of, job)), runs_here).result()
            except SettingError as error:
                raise SettingError(f"no job was started, because of the job {' '.join(job)}: {error}") from None


def _try_to_build(plain: Section, inherited: set[str], typed_keys: set[str], runs_here: bool) -> None:
    from rl_data.cli.build import Builder
    from rl_data.cli.trainer import check_devices
    from rl_data.collect import envs

    config = typed(without_inherited(plain, inherited))
    data, _ = Builder(config, typed_keys).run()
    if data.has_env:  # Close the simulator that was built to read the spaces.
        envs.close(data.recipe.build(1, for_training=False, in_process=True))
    if runs_here:
        check_devices(config.trainer)


def _grid(command: Command) -> Iterator[tuple[str, ...]]:
    """Each job's overrides. A continuous range belongs to a sweeper such as Optuna, and its jobs are not known yet."""
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    axes = []
    with explained():
        for override in parser.parse_overrides([text for text in command.overrides if not is_for_hydra(text)]):
            if override.is_discrete_sweep():
                axes.append([f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()])
            elif not override.is_sweep_override():
                axes.append([str(override.input_line)])
    return itertools.product(*axes)


@contextlib.contextmanager
def _free_gpus(trainer: DictConfig) -> Iterator[list[str]]:
    """Under joblib, wait for as many GPUs as the job needs. The system frees a lock when its holder dies."""
    hydra = HydraConfig.get()
    if "joblib" not in hydra.launcher._target_ or trainer.get("accelerator") == "cpu":
        yield []
        return
    import torch

    found = torch.accelerator.device_count()
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(found)))).split(",")[:found]
    devices = trainer.get("devices", 1)
    wanted = min(devices, found) if isinstance(devices, int) and devices > 0 else found
    while True:
        with contextlib.ExitStack() as locks:
            taken: list[str] = []
            for number, name in enumerate(names):
                if len(taken) < wanted and (lock := try_lock(Path(hydra.sweep.dir) / f".gpu{number}.lock")):
                    locks.callback(lock.release)
                    taken.append(name)
            if len(taken) == wanted:
                yield taken
                return
        time.sleep(0.2 + hydra.job.num % 10 / 50)  # Uneven, so that two jobs do not keep blocking each other.


def _stop_jobs(number: int, frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_IGN)
    jobs = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if JOB_MARK in process.cmdline():
                process.terminate()
                jobs.append(process)
            elif "popen_loky" in " ".join(process.cmdline()):  # A joblib worker, which would start the next job.
                process.kill()
    for job in jobs:
        with contextlib.suppress(psutil.Error):
            while job.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.1)
    sys.exit(128 + number)
