"""Reads the command line as people type it, and hands Hydra what it expects."""

import argparse
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import MissingConfigException, OverrideParseException

from rl_data.cli.config import NO_HEADER, unknown_key
from rl_data.settings import SettingError, suggestion

_PACKAGE = Path(__file__).resolve().parents[1]
# An editable install also has a copy inside the package, which goes stale.
CONF = _PACKAGE.parent / "conf" if (_PACKAGE.parent / "conf/schedule").is_dir() else _PACKAGE / "conf"
# Their keys are a constructor's arguments, checked against it later, so none needs Hydra's leading `+`.
OPEN_SECTIONS = ("agent", "buffer", "callbacks", "env", "estimator", "logger", "sampler", "trainer", "transforms")
_PATH_KEYS = ("resume", "weights", "demos.dataset", "buffer.directory", "hydra.run.dir", "hydra.sweep.dir")


@dataclass
class Command:
    overrides: list[str]
    config_dir: str | None
    flags: list[str]
    multirun: bool
    trains: bool  # and does not just show help or a config

    def argv(self) -> list[str]:
        return [*self.flags, *(["--config-dir", self.config_dir] if self.config_dir else []), *self.overrides]

    def value_of(self, key: str) -> Any:
        given = [override for override in self.overrides if key_of(override) == key]
        return parse(given[-1]).value() if given else None


def read(argv: list[str]) -> Command:
    parser: argparse.ArgumentParser = get_args_parser()
    args = parser.parse_intermixed_args(argv)
    config_dir = args.config_dir and str(Path(args.config_dir).expanduser().resolve())
    if config_dir and not Path(config_dir).is_dir():
        raise SettingError(f"--config-dir {args.config_dir} is not a folder")
    flags = []
    for name, value in vars(args).items():
        if value and name not in ("overrides", "config_dir"):
            flags += [f"--{name.replace('_', '-')}", *([] if value is True else [value])]
    multirun = args.multirun or "hydra.mode=MULTIRUN" in args.overrides
    trains = not (args.help or args.hydra_help or args.cfg or args.info or args.shell_completion)
    return Command([_tidy(override, multirun) for override in args.overrides], config_dir, flags, multirun, trains)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def parse(override: str) -> Any:
    return OverridesParser.create().parse_override(override)


def quoted(path: Any) -> str:
    return "'" + str(path).replace("'", "\\'") + "'"


@contextmanager
def composer(config_dir: str | None) -> Iterator[Any]:
    """Gives a function from overrides to a config, for use before the app starts."""
    own = [f"hydra.searchpath=[{quoted(f'file://{config_dir}')}]"] if config_dir else []
    with initialize_config_dir(str(CONF), version_base="1.3"):
        yield lambda overrides: compose("config", [*overrides, *own])


def explain(error: Exception) -> str:
    """Hydra's message, without its search path and with a way out."""
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={name} does not exist.{suggestion(name, error.options)} Choices: {', '.join(error.options)}"
    if re.match(r"In 'experiment/.*Could not override '\w+@experiment\.", str(error)):
        return NO_HEADER
    if found := re.match(r"Could not override '([^']*)'", str(error)):
        return unknown_key(found[1])
    return str(error).partition("\nConfig search path")[0].strip()


def _tidy(override: str, multirun: bool) -> str:
    key, equals, value = override.partition("=")
    if not equals and not key.startswith("~"):
        raise SettingError(f"cannot read {override!r}: write settings as key=value, with no spaces around the =")
    if key in _PATH_KEYS and value not in ("", "null") and not re.match("['\"]", value) and "${" not in value:
        parts = value.split(",") if multirun and not key.startswith("hydra.") else [value]
        value = ",".join(quoted(Path(part).expanduser()) for part in parts)
    if "." in key and key.partition(".")[0] in OPEN_SECTIONS:
        key = f"++{key}"
    tidy = f"{key}{equals}{value}"
    try:
        sweeps = parse(tidy).is_sweep_override()
    except OverrideParseException:
        raise SettingError(f"cannot read {override!r}: put quotes around the value, like \"{key}='...'\"") from None
    if sweeps and not multirun:
        raise SettingError(
            f"{override} gives several values. Write decimals with a point (0.99), large numbers as 10_000 or 1e4, "
            "and lists in brackets ([64,64]); or add -m to run a sweep"
        )
    return tidy
