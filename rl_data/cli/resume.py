"""Works out the config of a resumed run: the checkpoint's settings, changed by the overrides that are typed.

One override can change many keys, through interpolations and groups. To find them, the run's overrides are composed
twice: `unchanged` without the new ones, and `changed` with them. Keys that differ take the new value. All others keep
their saved value, even if the defaults have changed since.
"""

import contextlib
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from rl_data.cli import config as schema
from rl_data.cli import trust, variables
from rl_data.cli.arguments import Command, composer, is_for_hydra, key_of, parse, unresolved
from rl_data.cli.config import (
    PER_COMMAND_KEYS,
    RESUME_OR_WEIGHTS,
    Job,
    Section,
    affects_learning,
    differences,
    explained,
    flatten,
    is_under,
    map_strings,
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
            raise SettingError(RESUME_OR_WEIGHTS)
        self.run = read_run(path, "last.ckpt", trusted)
        if self.run.is_from_python:
            raise SettingError(
                f"{self.run.path} is not a checkpoint of an rl-data run, so it has no config. Resume it in Python with "
                f"ckpt_path=, or start from its weights: weights={self.run.path}"
            )
        record = self.run.record
        self.saved: Section = record["config"]
        self.config_dir = command.config_dir or self.run.import_from_config_dir()
        for override in filter(is_for_hydra, [*record["overrides"], *self.saved]):
            raise SettingError(f"{self.run.path} has {override}, which no run saves: load it with weights=")
        typed = [override for override in command.overrides if _is_kept(override)]
        self.typed = {key_of(override) for override in typed}
        self.choices = record["choices"] | {name: command.value_of(name) for name in self.typed & {*record["choices"]}}
        # Choosing another estimator, trainer or logger drops the earlier overrides for the old one.
        earlier = [override for override in record["overrides"] if _is_kept(override)]
        replaced = [group for group in _SINGLE_GROUPS if self.choices.get(group) != record["choices"].get(group)]
        kept = [text for text in earlier if key_of(text) not in self.typed and not is_under(key_of(text), replaced)]
        self.overrides = [*kept, *typed]
        with composer(self.config_dir, command) as compose:
            # `draws.*` and `~key` can be composed only after the earlier override that added the key.
            self.given = compose([text for text in typed if not text.startswith(("draws.", "~"))])
            self.unchanged = compose([*filter(_can_repeat, earlier)]) if typed else OmegaConf.create()
            self.changed = compose([*filter(_can_repeat, kept), *typed]) if typed else OmegaConf.create()
        self._pin_resolved(earlier, kept)

    def is_other_run(self, job: Job, in_sweep: bool) -> bool:
        """For `resume=auto`: whether `job` is a different experiment from the saved run, and so must start anew.

        All settings that affect learning are compared, whether they are typed or come from a file. A single run with
        steps left resumes, and takes the typed changes. Otherwise a different job replaces only a finished run.
        """
        goes_on = not in_sweep and not _has_reached(job.folder, job.settings)
        compared = self.settings() if goes_on else self.saved, job.settings
        run, wanted = (asdict(schema.typed(map_strings(variables.read, settings))) for settings in compared)
        dropped = {*job.inherited} - flatten(self.saved).keys()  # The saved run's own classes did not take these.
        changed = [key for key in differences(run, wanted) if affects_learning(key) and key not in dropped]
        if changed and (goes_on or (in_sweep and not _has_reached(job.folder, self.saved))):
            raise SettingError(
                f"{job.folder} holds an unfinished job with another {', '.join(changed)}. Repeat its command as it "
                f"was, choose another hydra.{'sweep' if in_sweep else 'run'}.dir, or go on with resume={job.folder}"
            )
        return bool(changed)

    def settings(self) -> Section:
        """The resolved config of the resumed run."""
        settings: Section = self._merged(self.saved, to_plain(self.unchanged), to_plain(self.changed), "")
        if not self.run.trusted:
            given = unresolved(self.given)
            with contextlib.suppress(SettingError):  # It may refer to a key that only the saved run has.
                given = to_plain(self.given)
            trust.check_config(settings, self.run.folder, given=given)
        return {**settings, "resume": str(self.run.path), "weights": None, "trust": self.run.trusted}

    def as_config(self) -> DictConfig:
        """The settings as a config, to resolve a `hydra.run.dir` that refers to them."""
        return self.changed or OmegaConf.create(_escaped(self.saved))

    def _pin_resolved(self, earlier: list[str], kept: list[str]) -> None:
        """Replace each call of a resolver by its saved result, so that no resolver is called again."""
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
    """Whether the run in `folder` has all the steps that `settings` ask for. A Trainer's limit may end it sooner."""
    result = read_result(folder)
    if result is None:
        return False
    return bool(result.env_steps >= settings["total_steps"] and result.updates >= settings["demos"]["updates"])


def _is_kept(override: str) -> bool:
    return key_of(override) not in PER_COMMAND_KEYS and not is_for_hydra(override)


def _can_repeat(override: str) -> bool:
    """Whether a saved override can be composed again. Some that formats 1 and 2 hold cannot be parsed."""
    try:
        parse(override)
    except HydraException:
        return False
    return not _CALLS_RESOLVER.search(override)


def _escaped(value: Any) -> Any:
    """Escape `${` in saved strings, which are already resolved."""
    return map_strings(lambda key, text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text), value)
