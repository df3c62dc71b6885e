"""Applies or refuses each setting that a resume changes, so that loading the checkpoint never silently undoes one.

The DataModule and its buffer refuse changes to the meaning of saved steps. This module covers all other settings.
"""

from dataclasses import replace
from typing import Any, NoReturn

import lightning as L
import numpy as np
import torch
import yaml
from lightning_utilities.core.apply_func import apply_to_collection
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rl_data.agents import Agent, Groups
from rl_data.cli import trust
from rl_data.cli.build import Builder, draw_sections, members
from rl_data.cli.config import Config, Job, Section, affects_learning, differences, is_under, typed
from rl_data.collect import seeds
from rl_data.formats import check_same
from rl_data.lightning.run.folder import CHANGES
from rl_data.lightning.run.saver import Saver
from rl_data.migrations import format2
from rl_data.protocols import State
from rl_data.settings import SettingError

_FIXED_GROUPS = ("buffer", "agent", "env", "sampler", "experiment")
_SCORING = ("eval.env", "eval.explore", "eval.opponent", "eval.max_steps")


def check_fixed(earlier: State, job: Job) -> None:
    """Refuse a change to a setting that the saved state replaces or depends on. `earlier` is the saved record."""
    saved = typed(earlier["config"])
    check_same(_fixed(saved, earlier["choices"], saved), _fixed(typed(job.settings), job.choices, saved))


def scores_compare(earlier: State, job: Job) -> bool:
    """Whether the resumed `job` evaluates as the saved run did. `earlier` is the saved record."""
    changed = differences(earlier["config"], job.settings)
    return not (any(is_under(key, _SCORING) for key in changed) or format2.has_scaled_scores(earlier))


class Changes(L.Callback):
    """Applies changed settings after the checkpoint is loaded. It is the first callback of a resumed run.

    Args:
        earlier: the checkpoint's record of its run.
        job, builder: hold the resumed run's config.
        saver: keeps the list of all changes, in the folder and in each checkpoint.
        callbacks: the config's callbacks, before the checkpoint is loaded.
    """

    def __init__(self, earlier: State, job: Job, builder: Builder, saver: Saver, callbacks: list[L.Callback]) -> None:
        self.saved = typed(earlier["config"])
        self.job = job
        self.config = builder.config
        self.typed_keys = builder.typed_keys
        self.saver = saver
        self.data = saver.data
        self.changed = differences(earlier["config"], job.settings)
        self.agent_keys = [key for key in self.changed if is_under(key, ["agent"]) and key != "agent._target_"]
        self.callback_settings = self._settings_in_state(callbacks)
        self.optimizer_settings: list[list[Section]] = []

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Find where the agent's changed settings end up, by building it with and without them."""
        if not self.agent_keys:
            return
        before = self._agent(self.saved)
        after = self._agent(self.config)
        again = self._agent(self.config).state_dict()
        first_weights = before.state_dict()
        for name, value in after.state_dict().items():
            if _same(value, again[name]) and not _same(value, first_weights.get(name)):
                self._refuse_agent(f"the first value of {name}, which the saved weights replace")
        # The reference agents' optimizers keep their present settings by themselves.
        if type(after).configure_optimizers not in (Agent.configure_optimizers, Groups.configure_optimizers):
            self.optimizer_settings = self._changed_in_optimizers(trainer, before, after)

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """Refuse changes that come too late, and apply again those that loading the checkpoint overwrote."""
        saved = self.saved
        config = self.config
        if config.total_steps < min(saved.total_steps, self.data.env_steps):
            _refuse(f"total_steps={config.total_steps:,}", f"the run has taken {self.data.env_steps:,} steps")
        too_late = self.data.env_steps or config.demos.updates < self.data.updates_done
        if config.demos.updates != saved.demos.updates and too_late:
            _refuse(f"demos.updates={config.demos.updates:,}", "the run is past that point")
        learning_keys = [key for key in self.changed if affects_learning(key) and key != "agent._target_"]
        if learning_keys and self.data.rounds.schedule.finished:
            _refuse(
                self._shown(learning_keys), "the run has finished, and only a larger total_steps would learn with it"
            )
        self._keep_history()
        for optimizer, groups in zip(trainer.optimizers, self.optimizer_settings, strict=False):
            for group, settings in zip(optimizer.param_groups, groups, strict=True):
                group.update(settings)
        for callback, settings in self.callback_settings:
            callback.load_state_dict(callback.state_dict() | settings)

    def _keep_history(self) -> None:
        history = self.saver.record["changes"]
        if self.changed:
            settings = {key: {"from": old, "to": new} for key, (old, new) in self.changed.items()}
            history.append({"env_steps": self.data.env_steps, "updates": self.data.updates_done, "changed": settings})
        if history:
            self.saver.texts[CHANGES] = yaml.safe_dump(history, sort_keys=False)

    def _shown(self, keys: list[str]) -> str:
        return ", ".join(f"{key}={self.changed[key][1]}" for key in keys)

    def _settings_in_state(self, callbacks: list[L.Callback]) -> list[tuple[L.Callback, Section]]:
        """The entries of each callback's state that its changed arguments set, such as early stopping's patience."""
        found = []
        earlier = members("callbacks", self.saved.callbacks)
        for key, callback in zip(members("callbacks", self.config.callbacks), callbacks, strict=True):
            if any(is_under(name, [key]) for name in self.changed) and f"{key}._target_" not in self.changed:
                self._check_saved(key, earlier[key])
                before = Builder(self.saved, self.typed_keys).make(key, earlier[key]).state_dict()
                state = callback.state_dict()
                found.append(
                    (callback, {name: state[name] for name in state if not _same(state[name], before.get(name))})
                )
        return found

    def _agent(self, config: Config) -> L.LightningModule:
        section = {**config.agent, "_target_": self.config.agent["_target_"]}  # A class may have been renamed.
        if config is self.saved:
            self._check_saved("agent", section)
        seeds.seed_globals(0)  # The checkpoint's generators are restored later.
        builder = Builder(replace(self.config, agent=section), self.typed_keys)
        return builder.agent(self.data.observation_space, self.data.action_space)

    def _check_saved(self, name: str, section: Section) -> None:
        """Check a saved section before it is built for comparison. Only the new config has been checked so far."""
        if not self.config.trust:
            group, _, member = name.partition(".")
            saved = {group: {member: section} if member else section}
            trust.check_config(saved, self.job.source_folder, given=self.job.settings)

    def _changed_in_optimizers(
        self, trainer: L.Trainer, before: L.LightningModule, after: L.LightningModule
    ) -> list[list[Section]]:
        """For each optimizer and parameter group, the values that differ."""
        old_optimizers, old_schedules = _optimization(trainer, before)
        optimizers, schedules = _optimization(trainer, after)
        if [(type(o), len(o.param_groups)) for o in optimizers] != [
            (type(o), len(o.param_groups)) for o in old_optimizers
        ]:
            self._refuse_agent("the optimizer, whose saved state would not fit")
        if not _same(schedules, old_schedules):
            self._refuse_agent("the learning rate's schedule, which the saved one replaces")
        changed = []
        for old, new in zip(old_optimizers, optimizers, strict=True):
            groups = zip(old.state_dict()["param_groups"], new.state_dict()["param_groups"], strict=True)
            changed.append([{key: now[key] for key in now if not _same(now[key], was.get(key))} for was, now in groups])
        return changed

    def _refuse_agent(self, what: str) -> NoReturn:
        _refuse(self._shown(self.agent_keys), f"it sets {what}")


def _fixed(config: Config, choices: Section, saved: Config) -> dict[str, Any]:
    fixed = {group: choices.get(group) for group in _FIXED_GROUPS}
    may_change = ("vector", "workers", "worker_timeout", "autoreset")
    fixed |= {f"env.{key}": value for key, value in vars(config.env).items() if key not in may_change}
    if not saved.env.named:  # A run that had no environment can continue in any.
        fixed = {key: value for key, value in fixed.items() if not is_under(key, ["env"])}
    fixed["seed"] = config.seed
    fixed["buffer.seed"] = config.buffer.get("seed")
    drawn = {f"{key}.": section.get("estimator") or {} for key, section in draw_sections(config.draws).items()}
    for prefix, estimator in (drawn or {"": config.estimator}).items():
        target = str(estimator.get("_target_", "rl_data."))
        fixed[f"{prefix}estimator._target_"] = "a built-in one" if target.startswith("rl_data.") else target
        transforms = [*members("transforms", config.transforms).values(), *(estimator.get("transforms") or [])]
        identity = ("_target_", "key", "running")  # These decide what a transform's saved statistics mean.
        fixed[f"{prefix}transforms"] = [{key: each[key] for key in identity if key in each} for each in transforms]
    if saved.checkpoint.buffer:  # Without its buffer, a run warms up again.
        fixed["warmup_steps"] = config.warmup_steps if saved.total_steps else None
        fixed["demos.dataset"] = "set" if config.demos.dataset else None
    return fixed


def _optimization(trainer: L.Trainer, agent: L.LightningModule) -> tuple[list[Optimizer], list[Section]]:
    """The optimizers and the schedulers' states, from any of the forms that `configure_optimizers` may give."""
    agent.trainer = trainer
    optimizers: list[Optimizer] = []
    schedulers: list[LRScheduler] = []
    configured = agent.configure_optimizers()
    apply_to_collection(configured, Optimizer, optimizers.append)
    apply_to_collection(configured, LRScheduler, schedulers.append)
    return optimizers, [scheduler.state_dict() for scheduler in schedulers]


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return torch.equal(first.cpu(), second.cpu())
    return callable(first) or bool(np.array_equal(first, second))


def _refuse(setting: str, reason: str) -> NoReturn:
    raise SettingError(
        f"cannot resume with {setting}: {reason}. Leave it as it was, or start a new run with weights=<checkpoint>"
    )
