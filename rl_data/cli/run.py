"""One training run, and its folder."""

import json
import logging
import os
import signal
import sys
import warnings
from pathlib import Path
from typing import Any

import lightning as L
import torch
from hydra.core.hydra_config import HydraConfig
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.warnings import PossibleUserWarning
from omegaconf import OmegaConf
from threadpoolctl import threadpool_limits

from rl_data.cli import saved
from rl_data.cli.arguments import Command, key_of
from rl_data.cli.build import Builder
from rl_data.cli.callbacks import Progress, Saver, Stopped
from rl_data.cli.config import Config, parameters_of, to_plain, typed
from rl_data.cli.logger import RunLogger, make_backend
from rl_data.formats import check_same
from rl_data.lightning.checkpoint import AtomicCheckpointIO, find_state, write_atomically
from rl_data.settings import SettingError


def train(composed: Any, command: Command, pinned: dict[str, Any]) -> float:
    hydra = HydraConfig.get()
    for key, value in pinned.items():
        OmegaConf.update(composed, key, value, merge=False, force_add=True)
    plain = to_plain(composed)
    config, folder = typed(plain), Path(hydra.runtime.output_dir)
    quieten()
    if config.threads:
        torch.set_num_threads(config.threads)
        threadpool_limits(config.threads, "blas")
    overrides = [override for override in hydra.overrides.task if key_of(override) not in ("resume", "weights")]
    builder = Builder(config, {key_of(override) for override in overrides})
    data, agent = builder.run()
    record: dict[str, Any] = {
        "config": {**plain, "resume": None, "weights": None},
        "overrides": overrides,
        "choices": dict(hydra.runtime.choices),
        "config_dir": command.config_dir,
        "id": os.urandom(4).hex(),
        "seconds": 0.0,
    }
    earlier = saved.read_run(Path(config.resume), "last.ckpt")[1] if config.resume else None
    if earlier:
        record |= {key: earlier[saved.RUN_KEY][key] for key in ("id", "seconds")}
    logger = RunLogger(folder, plain, make_backend(builder, folder, record["id"]))
    saver = Saver(folder, config, record, logger)
    trainer = make_trainer(builder, folder, logger, saver)
    _check_trainer(trainer, config, agent)
    if earlier:
        data.check_state(find_state(earlier), trainer.world_size)
        check_same(_task(typed(earlier[saved.RUN_KEY]["config"])), _task(config))
        del earlier
    if source := config.resume or config.weights:
        saved.load_weights(agent, Path(source))
    if config.compile is True and "compile" not in parameters_of(type(agent))[0]:
        agent = torch.compile(agent)
    try:
        trainer.fit(agent, datamodule=data, ckpt_path=config.resume)
    except Stopped as stop:
        _exit_after_signal(trainer, stop.signal, saver)
    except BaseException:
        if trainer.is_global_zero and hasattr(trainer.strategy.launcher, "procs"):
            trainer.strategy.launcher.kill(signal.SIGKILL)  # They may be waiting for this rank.
        raise
    if trainer.is_global_zero:
        _finish(folder, saver.result)
    return saver.result["eval_return"]


def quieten() -> None:
    for name in ("lightning.pytorch", "lightning.fabric", "matplotlib"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*(LeafSpec|GPU available but not used)")
    warnings.filterwarnings("ignore", message="Be aware that when using `ckpt_path`")


def make_trainer(builder: Builder, folder: Path, logger: RunLogger | None, saver: Saver | None) -> Any:
    config: Config = builder.config
    check_devices(config.trainer)
    io = AtomicCheckpointIO()
    io.before_save = saver.annotate if saver else None
    callbacks = [*builder.several("callbacks", config.callbacks), *([saver] if saver else [])]
    section = {"_target_": "lightning.Trainer", **config.trainer}
    if section.get("enable_progress_bar", True):
        callbacks.append(Progress())
    section["enable_progress_bar"] = False
    if section.get("accelerator") == "auto" and torch.backends.mps.is_available():
        section["accelerator"] = "cpu"  # Apple's GPUs have no float64, which running statistics need.
    stock_saver = any(isinstance(callback, L.pytorch.callbacks.Checkpoint) for callback in callbacks)
    own = {"default_root_dir": str(folder), "logger": logger, "callbacks": callbacks, "plugins": [io]}
    try:
        return builder.make("trainer", section, **own, enable_checkpointing=stock_saver, enable_model_summary=False)
    except (MisconfigurationException, ValueError) as error:
        raise SettingError(f"trainer: {error}") from None


def check_devices(trainer: dict[str, Any]) -> None:
    accelerator, devices = trainer.get("accelerator", "auto"), trainer.get("devices", 1)
    if accelerator not in ("gpu", "cuda") and not (accelerator == "auto" and torch.cuda.is_available()):
        return
    wanted = max(devices, default=0) + 1 if isinstance(devices, list) else devices if isinstance(devices, int) else 1
    found = torch.cuda.device_count() or int(torch.backends.mps.is_available())
    if max(wanted, 1) > found:
        raise SettingError(
            f"trainer.devices={devices} with trainer.accelerator={accelerator} needs {max(wanted, 1)} GPU(s), and this "
            f"machine has {found}. Lower trainer.devices, or set trainer.accelerator=cpu"
        )


def _task(config: Config) -> dict[str, Any]:
    """The settings that decide which steps the environments give."""
    return {f"env.{key}": value for key, value in vars(config.env).items() if key not in ("vector", "autoreset")}


def _check_trainer(trainer: Any, config: Config, agent: Any) -> None:
    if trainer.gradient_clip_val and not agent.automatic_optimization:
        raise SettingError("trainer.gradient_clip_val does not apply to manual optimisation: set agent.max_grad_norm")
    for callback in trainer.callbacks:
        if getattr(callback, "monitor", None) == "eval/return" and not config.eval.every:
            raise SettingError(f"{type(callback).__name__} monitors eval/return, which needs eval.every above 0")


def _exit_after_signal(trainer: Any, number: int, saver: Saver) -> None:
    launcher = trainer.strategy.launcher
    own_children = launcher is not None and not trainer.strategy.cluster_environment.creates_processes_externally
    if trainer.is_global_zero:
        print(f"Stopped and saved. Go on with resume={saver.last}", file=sys.stderr)
    for child in getattr(launcher, "procs", ()) if own_children else ():
        child.wait()
    # Lightning's launcher kills rank 0 if a child exits with anything but 0.
    is_child = "train_ddp_process" in HydraConfig.get().job.name
    sys.exit(0 if is_child else 128 + number)


def _finish(folder: Path, result: dict[str, Any]) -> None:
    from rl_data.cli.curves import plot_run

    write_atomically(folder / "result.json", lambda file: file.write(json.dumps(result, indent=2).encode()))
    plot_run(folder)
    print(
        f"Greedy return {result['eval_return']:.1f} (best {result['best_eval_return']:.1f}) after "
        f"{result['env_steps']:,} steps and {result['updates']:,} updates, in {result['seconds']:.1f} s.\n"
        f"Files: {folder}"
    )
