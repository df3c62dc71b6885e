"""The Hydra app that trains.

Whether a command starts, resumes or sweeps is decided before Hydra is launched, because Hydra writes files early.
"""

import gc
import os
import signal
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, cast

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from rl_data.cli import arguments, imports, sources, sweep
from rl_data.cli.arguments import CONF, Command, composer, is_for_hydra, key_of, quoted, unresolved
from rl_data.cli.config import PER_COMMAND_KEYS, Job, coerce, explained, refuse_shadowed_arguments, to_plain, typed
from rl_data.cli.own_classes import inherited_keys
from rl_data.lightning.run.folder import folder_of
from rl_data.settings import SettingError

if TYPE_CHECKING:
    from rl_data.cli.resume import Resume

_WRITE_NOTHING = "hydra.output_subdir=null"  # The run writes `.hydra/` itself, once it has locked its folder.


def train_command(argv: list[str]) -> None:
    """Train, sweep, or show help or a config."""
    command = arguments.read(argv)
    opened = [path for key in ("resume", "weights", "eval.opponent") for path in command.values_of(key)]
    imports.use_working_folder(*() if command.value_of("trust") is True else opened)
    if not command.trains:
        _show(command)
    elif command.multirun:
        _sweep(command)
    elif command.value_of("resume") in (None, "", "auto"):
        _start(command)
    else:
        _resume_run(command)


def _show(command: Command) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly under `| head`.
    if command.flags.get("cfg") == "job" and command.value_of("resume") not in (None, "", "auto"):
        print(yaml.safe_dump(_open_run(command, Path(command.value_of("resume"))).settings(), sort_keys=False))
        return
    if not command.multirun:
        with composer(command.config_dir, command, with_hydra=True) as compose:
            compose(command.overrides)  # Raises a clearer error than Hydra would.
    with explained():
        _launch(command, command.overrides, lambda composed: None)


def _sweep(command: Command) -> None:
    _announce("Checking each job of the sweep")
    with sweep.prepared(command) as overrides, explained():  # Each job's code runs in another process.
        _launch(command, [*overrides, _WRITE_NOTHING], lambda composed: sweep.run_job(composed, command))


def _start(command: Command) -> None:
    """Start a new run. With `resume=auto`, resume the one in its folder if there is one."""
    with composer(command.config_dir, command, with_hydra=True) as compose:
        composed = compose(command.overrides)
        inherited = inherited_keys(compose, command.overrides, composed)
    if composed.hydra.mode == RunMode.MULTIRUN:
        return _sweep(command)
    folder = _run_dir(composed)
    with explained():
        automatic = composed.get("resume") == "auto"
    resume = None
    if automatic and (folder / "checkpoints/last.ckpt").is_file():
        resume = _open_run(command, folder, composed.get("trust"))
    elif automatic and "${now:" in str(OmegaConf.to_container(composed.hydra.run)):
        raise SettingError(
            "resume=auto would never find this run, whose folder is named by the time: set hydra.run.dir"
        )
    _run(command, command.overrides, folder, composed.hydra.output_subdir, resume, inherited)


def _resume_run(command: Command) -> None:
    """Resume a run. Hydra gets only the `hydra.*` overrides of this command, so a checkpoint cannot configure it."""
    resume = _open_run(command, Path(command.value_of("resume")))
    hydra_settings = [override for override in command.overrides if is_for_hydra(override)]
    with composer(command.config_dir, command, with_hydra=True) as compose:
        composed = compose(hydra_settings)
    typed_dir = command.value_of("hydra.run.dir")
    if typed_dir and OmegaConf.is_interpolation(composed.hydra.run, "dir"):  # The folder may be named after a setting.
        with explained(), open_dict(composed):
            composed.merge_with(resume.as_config())
    in_place = None if typed_dir else folder_of(resume.run.path)
    if in_place and not resume.run.trusted:
        from rl_data.cli.trust import check_links

        check_links(in_place)
    _run(command, hydra_settings, in_place or _run_dir(composed), composed.hydra.output_subdir, resume)


def _open_run(command: Command, path: Path, trust: object = None) -> "Resume":
    if command.trains:
        _announce(f"Opening {path}")
    from rl_data.cli.resume import Resume

    return Resume(command, path, coerce("trust", trust or command.value_of("trust") or False, bool))


def _run_dir(composed: DictConfig) -> Path:
    HydraConfig.instance().set_config(composed)  # For `${hydra:...}`.
    with explained():
        return Path(composed.hydra.run.dir).resolve()


def _run(
    command: Command,
    overrides: list[str],
    folder: Path,
    subdir: str | None,
    resume: "Resume | None",
    inherited: Collection[str] = (),
) -> None:
    def task(composed: DictConfig) -> None:
        sys.argv[1:] = command.argv(command.overrides)  # Lightning launches the other ranks with `sys.argv`.
        hydra_settings = HydraConfig.get()
        as_typed = unresolved(cast(DictConfig, hydra_settings.overrides))["task"]
        kept = [override for override in as_typed if key_of(override) not in PER_COMMAND_KEYS]
        job = Job(to_plain(composed), kept, dict(hydra_settings.runtime.choices), command.config_dir, folder)
        job.inherited = inherited
        automatic = job.settings.get("resume") == "auto"
        if resume and not (automatic and resume.is_other_run(job, sweep.JOB_MARK in command.overrides)):
            job = Job(resume.settings(), resume.overrides, resume.choices, resume.config_dir, folder)
            job.source_folder = resume.run.folder
        refuse_shadowed_arguments(job.settings, [key_of(override) for override in command.overrides])
        if job.settings.get("resume") in ("auto", ""):
            job.settings["resume"] = None
        if subdir:
            job.texts[f"{subdir}/config.yaml"] = OmegaConf.to_yaml(
                job.settings if job.settings.get("resume") else composed
            )
            job.texts[f"{subdir}/hydra.yaml"] = OmegaConf.to_yaml({"hydra": hydra_settings})
            job.texts[f"{subdir}/overrides.yaml"] = yaml.safe_dump(job.overrides)
        _announce(_plan(job))
        gc.disable()  # Imported objects live until exit, so scanning them for garbage only costs time.
        from rl_data.cli.run import train

        gc.freeze()
        gc.enable()
        train(job)

    failures: list[Exception] = []

    def quiet_task(composed: DictConfig) -> None:
        try:
            task(composed)
        except Exception as error:  # Raised again below, since Hydra would print every override above it.
            failures.append(error)

    # Each rank of torchrun or srun would otherwise make a folder named after its own start time.
    made = Path() if sweep.is_later_rank() else folder
    try:
        made.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingError(f"{made} cannot be made: {error.strerror}. Choose another hydra.run.dir") from None
    _launch(command, [*overrides, f"hydra.run.dir={quoted(made)}", _WRITE_NOTHING], quiet_task)
    if failures:
        raise failures[0]


def _plan(job: Job) -> str:
    config = typed(job.settings)
    id_was_typed = "env.id" in map(key_of, job.overrides)  # It then replaces the `_target_`.
    agent = str(config.agent.get("_target_")).rpartition(".")[2]
    env = config.env
    task = env.id if id_was_typed else env.kwargs.get("task") or env._target_ or env.id or config.demos.dataset
    length = f"{config.total_steps:,} steps" if config.total_steps else f"{config.demos.updates:,} updates"
    return f"{'Resuming' if config.resume else 'Starting'} {agent} on {task} for {length}, in {job.folder}"


def _announce(line: str) -> None:
    """Say what is starting, on the first rank. Importing torch and Lightning takes seconds."""
    if not sweep.is_later_rank() and os.environ.get("LOCAL_RANK", "0") == "0":
        print(line, flush=True)


def _launch(command: Command, overrides: list[str], task: Callable[[DictConfig], float | None]) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Errors reach `main`, which knows which ones need a traceback.
    sys.argv[1:] = command.argv(overrides)
    sources.install()
    hydra.main(str(CONF), "config", version_base="1.3")(task)()
