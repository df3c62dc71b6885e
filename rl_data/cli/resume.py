"""`resume=` starts from the checkpoint's own settings; the command line changes them.

What a typed setting changes, through interpolations and groups, is the difference between the run's overrides composed
with it and without it. All else keeps its saved value, whatever the defaults are today.
"""

import contextlib
import re
from pathlib import Path
from typing import Any

from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from rl_data.cli import trust, variables
from rl_data.cli.arguments import Command, composer, is_for_hydra, key_of, parse, unresolved
from rl_data.cli.config import (
    EITHER_OR,
    ONE_START_KEYS,
    Job,
    Section,
    differences,
    explained,
    flatten,
    is_under,
    map_texts,
    steers,
    to_plain,
)
from rl_data.cli.saved import read_run
from rl_data.lightning.run.folder import read_result
from rl_data.settings import SettingError

_SINGLE_GROUPS = ("estimator", "trainer", "logger")
_CALLS_RESOLVER = re.compile(r"\$\{.*:", re.DOTALL)


class Resume:
    """The run in `path`, a checkpoint or a run folder, and what `command` changes about it."""

    def __init__(self, command: Command, path: Path, trusted: bool) -> None:
        if command.value_of("weights") and command.value_of("resume") not in (None, "auto"):
            raise SettingError(EITHER_OR)
        self.run = read_run(path, "last.ckpt", trusted)
        record = self.run.record
        self.saved: Section = record["config"]
        self.config_dir = command.config_dir or self.run.import_from_config_dir()
        for override in filter(is_for_hydra, [*record["overrides"], *self.saved]):
            raise SettingError(f"{self.run.path} has {override}, which no run saves: load it with weights=")
        typed = [override for override in command.overrides if _is_kept(override)]
        self.typed = {key_of(override) for override in typed}
        self.choices = record["choices"] | {name: command.value_of(name) for name in self.typed & {*record["choices"]}}
        # The settings of a part that is replaced go with it.
        earlier = [override for override in record["overrides"] if _is_kept(override)]
        replaced = [group for group in _SINGLE_GROUPS if self.choices.get(group) != record["choices"].get(group)]
        kept = [text for text in earlier if key_of(text) not in self.typed and not is_under(key_of(text), replaced)]
        self.overrides = [*kept, *typed]
        with composer(self.config_dir, command) as compose:
            # These two need what an earlier override has added.
            self.given = compose([text for text in typed if not text.startswith(("draws.", "~"))])
            self.unchanged = compose([*filter(_can_repeat, earlier)]) if typed else OmegaConf.create()
            self.changed = compose([*filter(_can_repeat, kept), *typed]) if typed else OmegaConf.create()
        self._pin_resolved(earlier, kept)

    def is_other_run(self, job: Job, in_sweep: bool) -> bool:
        """Whether `job`, which the command describes in full, would be reported with what the saved run learned.

        A single run that has steps left takes changed settings. A sweep's folders are only numbered, so there another
        job takes the place of a finished one, and is refused in the place of one that would lose its progress.
        """
        if not in_sweep and not _has_reached(job.folder, job.settings):
            return False
        record = self.run.record
        keys = self.typed | ({*map(key_of, record["overrides"])} if in_sweep else set())
        groups = keys & record["choices"].keys() - {"transforms", "callbacks"}  # Of a list, Hydra keeps one choice.
        regrouped = [group for group in groups if job.choices.get(group) != record["choices"][group]]
        changed = differences(map_texts(variables.read, self.saved), map_texts(variables.read, job.settings))
        steering = [*filter(steers, [*regrouped, *(key for key in changed if is_under(key, keys - groups))])]
        if steering and in_sweep and not _has_reached(job.folder, self.saved):
            raise SettingError(
                f"{job.folder} holds an unfinished job with another {', '.join(steering)}. Repeat the sweep as it was, "
                f"choose another hydra.sweep.dir, or change that job with resume={job.folder}"
            )
        return bool(steering)

    def settings(self) -> Section:
        """The resolved config to go on with."""
        settings: Section = self._merged(self.saved, to_plain(self.unchanged), to_plain(self.changed), "")
        if not self.run.trusted:
            given = unresolved(self.given)
            with contextlib.suppress(SettingError):  # It may refer to a key that only the saved run has.
                given = to_plain(self.given)
            trust.check_config(settings, self.run.folder, given=given)
        return {**settings, "resume": str(self.run.path), "weights": None, "trust": self.run.trusted}

    def as_config(self) -> DictConfig:
        """The settings, for a `hydra.run.dir` that is named after some."""
        return self.changed or OmegaConf.create(_escaped(self.saved))

    def _pin_resolved(self, earlier: list[str], kept: list[str]) -> None:
        """What a resolver gave when the run began stays, and the resolver is not called again."""
        before = flatten(unresolved(self.unchanged))
        after = flatten(unresolved(self.changed))
        in_files = [key for key, value in before.items() if _CALLS_RESOLVER.search(str(value))]
        for config, overrides, keys, typed in (
            (self.unchanged, earlier, in_files, set()),
            (self.changed, kept, [key for key in in_files if after.get(key) == before[key]], self.typed),
        ):
            keys = [*keys, *(key_of(override) for override in overrides if not _can_repeat(override))]
            for key, value in flatten(self.saved).items():
                if config and key not in typed and is_under(key, keys):
                    with explained():
                        OmegaConf.update(config, key, _escaped(value), merge=False, force_add=True)

    def _merged(self, saved: Any, unchanged: Any, changed: Any, key: str) -> Any:
        if unchanged == changed and not self._typed_within(key):
            return saved
        if not all(isinstance(value, dict) for value in (saved, unchanged, changed)):
            return changed
        merged = {}
        for name, value in changed.items():
            inner = f"{key}.{name}".lstrip(".")
            if name in saved and name in unchanged:
                merged[name] = self._merged(saved[name], unchanged[name], value, inner)
            elif name not in unchanged or unchanged[name] != value or self._typed_within(inner):
                merged[name] = value
        return merged | {name: saved[name] for name in saved if name not in unchanged and name not in changed}

    def _typed_within(self, key: str) -> bool:
        return not key or any(is_under(typed, [key]) for typed in self.typed)


def _has_reached(folder: Path, settings: Section) -> bool:
    """Whether the run there ended with all that `settings` ask for. A Trainer's limit also ends it with a result."""
    result = read_result(folder)
    if result is None:
        return False
    return bool(result.env_steps >= settings["total_steps"] and result.updates >= settings["demos"]["updates"])


def _is_kept(override: str) -> bool:
    return key_of(override) not in ONE_START_KEYS and not is_for_hydra(override)


def _can_repeat(override: str) -> bool:
    """Earlier releases saved `${estimator}` as the text of its value, which Hydra cannot read."""
    try:
        parse(override)
    except HydraException:
        return False
    return not _CALLS_RESOLVER.search(override)


def _escaped(value: Any) -> Any:
    """Saved text is final, so OmegaConf must not interpolate it."""
    return map_texts(lambda key, text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text), value)
