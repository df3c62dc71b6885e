"""Carries out one training run: builds its parts, fits, and writes its result."""

import json
import logging
import os
import signal
import sys
import warnings
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn, cast

import lightning as L
import psutil
import torch
import yaml
from hydra.core.hydra_config import HydraConfig
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.loggers import Logger
from threadpoolctl import threadpool_limits

from rl_data.cli import saved, trust
from rl_data.cli.arguments import key_of
from rl_data.cli.build import Builder
from rl_data.cli.changes import Changes, check_fixed, scores_compare
from rl_data.cli.config import Config, Job, parameters_of, typed, without
from rl_data.cli.curves import plot_run
from rl_data.cli.own_classes import without_inherited
from rl_data.cli.trainer import make_trainer
from rl_data.cli.variables import VARIABLE
from rl_data.collect.envs.pool import usable_cores
from rl_data.datamodule import RLDataModule
from rl_data.lightning import checkpoint, internals
from rl_data.lightning.run.folder import RESULT, Result, RunFolder
from rl_data.lightning.run.logger import RunLogger
from rl_data.lightning.run.saver import Saver, SaveSettings
from rl_data.lightning.run.signals import Stopped
from rl_data.protocols import State
from rl_data.settings import SettingError, require

_LOGGER_EXTRAS = {"TensorBoardLogger": "tensorboard", "WandbLogger": "wandb"}
_CHILD_RANK = "train_ddp_process"  # Part of the Hydra job name of each rank that Lightning launches.


def train(job: Job) -> None:
    """Build and check everything, then train in the job's folder."""
    job.settings = without_inherited(job.settings, job.inherited)
    config = typed(job.settings)
    quieten()
    if config.threads:
        torch.set_num_threads(config.threads)
        threadpool_limits(config.threads, "blas")
    run = saved.read_run(Path(config.resume), "last.ckpt", config.trust) if config.resume else None
    source, earlier = (run.path, run.record) if run else (None, None)
    if earlier:
        check_fixed(earlier, job)
    builder = Builder(config, {key_of(override) for override in job.overrides})
    saved.find_opponent(builder, config.eval.opponent, config.trust, job.source_folder)
    data, agent = builder.run()
    folder = RunFolder(job.folder, source)
    record = _record(job, earlier)
    make_backend = partial(_make_backend, builder, folder.path, record["id"])
    make_backend(None)  # Fail on a wrong logger setting now, before the folder is touched.
    logger = RunLogger(folder.path, job.settings, make_backend)
    texts = {**job.texts, "config.yaml": yaml.safe_dump(without(job.settings, builder.left_out), sort_keys=False)}
    saver = Saver(
        data, folder, SaveSettings(**vars(config.checkpoint)), record, logger, texts, partial(plot_run, folder.path)
    )
    callbacks = builder.several("callbacks", config.callbacks)
    saver.shows_progress = config.trainer.get("enable_progress_bar", True)
    writer = checkpoint.AtomicCheckpointIO()
    writer.before_save = partial(_annotate, saver, config)
    trainer = make_trainer(builder, folder.path, logger, [*callbacks, saver], writer)
    _check_trainer(trainer, config, agent)
    if source and earlier:
        _check_checkpoint(checkpoint.read(source, trust=config.trust), data, trainer, config.trust)
        saver.keeps_best = scores_compare(earlier, job)
        trainer.callbacks.insert(0, Changes(earlier, job, builder, saver, callbacks))  # type: ignore[attr-defined]
    else:
        internals.ignore_slurm_checkpoints(trainer)
        if trainer.is_global_zero and not config.trust:
            _note_need_for_trust(job)
    if weights := source or config.weights:
        saved.load_weights(
            agent, (data.observation_space, data.action_space), Path(weights), config.trust, check_config=not source
        )
    if config.compile is True and "compile" not in parameters_of(type(agent))[0]:
        agent = cast(L.LightningModule, torch.compile(agent))
    with folder.owned() if trainer.is_global_zero else nullcontext():
        try:
            trainer.fit(agent, datamodule=data, ckpt_path=source, weights_only=not config.trust)
        except Stopped as stop:
            _exit_after_signal(trainer, stop.signal, folder)
        except BaseException:
            for rank in _ranks_started_here():  # They may be waiting for this one.
                with suppress(psutil.Error):
                    rank.send_signal(signal.SIGKILL)
            raise
        if trainer.is_global_zero and saver.result:
            _finish(folder, saver.result, config.eval.explore)
            if hint := pool_hint(data, saver.result.seconds):
                print(hint)


def pool_hint(data: RLDataModule, seconds: float) -> str | None:
    """A line for the summary, if environments on one core took most of the run's `seconds` while others were idle."""
    cores = usable_cores() // data.ranks.count
    in_environments = data.metrics.parts["environment"]
    can_gain = data.recipe.vector == "sync" and data.probe.is_single and not data.actors
    if not can_gain or min(cores, data.num_envs) < 2 or not in_environments > seconds / 2 > 0:
        return None
    return (
        f"The environments took {in_environments / seconds:.0%} of the time, on one of {cores} cores. "
        "env.vector=pool runs them on all cores."
    )


def quieten() -> None:
    """Hide Lightning's advice, which is about other kinds of training."""
    for name in ("lightning.pytorch", "lightning.fabric", "matplotlib"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*(LeafSpec|GPU available but not used)")
    warnings.filterwarnings("ignore", message="Be aware that when using `ckpt_path`")


def _record(job: Job, earlier: State | None) -> State:
    """The record of the run that goes into each checkpoint. `earlier` is that of the checkpoint being resumed."""
    so_far = earlier or {"id": os.urandom(4).hex(), "seconds": 0.0, "best_return": None}
    if not str(so_far["id"]).isalnum():  # A logger names a folder after it.
        raise SettingError(f"the checkpoint is damaged: its run's id is {so_far['id']!r}")
    return {
        "config": {**job.settings, "resume": None, "weights": None, "trust": False},
        "overrides": job.overrides,
        "choices": job.choices,
        "config_dir": job.config_dir,
        "cwd": os.getcwd(),
        "changes": list(so_far.get("changes", ())),
        **{key: so_far[key] for key in ("id", "seconds", "best_return")},
    }


def _annotate(saver: Saver, config: Config, state: State) -> None:
    """Add the run's record to a checkpoint, and take secrets out of what `save_hyperparameters()` put there."""
    saver.annotate(state)
    kept = state.get("hyper_parameters", {})
    if secret := {key: value for key, value in config.agent.items() if key in kept and VARIABLE.search(str(value))}:
        state["hyper_parameters"] = {**kept, **secret}


def _check_checkpoint(state: State, data: RLDataModule, trainer: L.Trainer, trusted: bool) -> None:
    data.check_state(checkpoint.find_state(state), trainer.world_size)
    if trainer.max_epochs is not None and 0 <= trainer.max_epochs < state["epoch"]:
        raise SettingError(f"cannot resume: the run is in epoch {state['epoch']}, so raise trainer.max_epochs")
    if not trusted:
        trust.check_callback_states(state.get("callbacks", {}))


def _make_backend(builder: Builder, folder: Path, run_id: str, first_new_step: int | None) -> Logger | None:
    section = builder.config.logger or {}
    extra = _LOGGER_EXTRAS.get(str(section.get("_target_")).rpartition(".")[2])
    if extra:
        require(extra, extra)
    if extra == "tensorboard" and first_new_step:  # Hide what a killed run logged after its last checkpoint.
        section = {**section, "purge_step": first_new_step}
        builder = Builder(builder.config, {*builder.typed_keys, "logger.purge_step"})
    return cast(Logger | None, builder.make("logger", section, save_dir=str(folder), id=run_id))


def _note_need_for_trust(job: Job) -> None:
    try:
        trust.check_config(job.settings, job.folder)
    except SettingError as error:
        print(f"Note for when this run is opened again: {error}.", file=sys.stderr)


def _check_trainer(trainer: L.Trainer, config: Config, agent: L.LightningModule) -> None:
    if trainer.gradient_clip_val and not agent.automatic_optimization:
        raise SettingError("trainer.gradient_clip_val does not apply to manual optimisation: set agent.max_grad_norm")
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if getattr(callback, "monitor", None) == "eval/return" and not config.eval.every:
            raise SettingError(f"{type(callback).__name__} monitors eval/return, which needs eval.every above 0")


def _ranks_started_here() -> list[psutil.Process]:
    ranks = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any(_CHILD_RANK in word for word in child.cmdline()):
                ranks.append(child)
    return ranks


def _exit_after_signal(trainer: L.Trainer, number: int, folder: RunFolder) -> NoReturn:
    if trainer.is_global_zero:
        print(f"Stopped and saved. To continue: rl-data resume={folder.path}", file=sys.stderr)
    # NCCL's ranks must leave their group together. Leaving at exit would hang, as rank 0 waits for the others to exit.
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    psutil.wait_procs(_ranks_started_here())
    # Lightning's launcher kills the first rank if another exits with anything but 0.
    sys.exit(0 if _CHILD_RANK in HydraConfig.get().job.name else 128 + number)


def _finish(folder: RunFolder, result: Result, explored: bool) -> None:
    text = json.dumps(result._asdict(), indent=2)
    checkpoint.write_atomically(folder.path / RESULT, lambda file: file.write(text.encode()))
    plot_run(folder.path)
    score, best = result.eval_return, result.best_eval_return
    kind = "Exploring" if explored else "Greedy"
    outcome = "Finished" if score is None else f"{kind} return {score:.1f} (best evaluation {best:.1f})"
    print(
        f"{outcome} after {result.env_steps:,} steps and {result.updates:,} updates, "
        f"in {result.seconds:.1f} s.\nFiles: {folder.path}"
    )
