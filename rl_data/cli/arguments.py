"""Parses the command line, normalises its overrides for Hydra, and composes configs before the app starts."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Transformer
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf

from rl_data.cli import sources
from rl_data.cli.config import Section, check_key, explained
from rl_data.settings import SettingError

_PACKAGE = Path(__file__).resolve().parents[1]
# Prefer the checkout's `conf/`: an editable install's copy inside the package goes stale.
CONF = _PACKAGE.parent / "conf" if (_PACKAGE.parent / "conf/schedule").is_dir() else _PACKAGE / "conf"
# Keys in these sections are constructor arguments, which are checked later. So none needs Hydra's leading `+`.
OPEN_SECTIONS = ("agent", "buffer", "callbacks", "env", "estimator", "logger", "sampler", "trainer", "transforms")
_PATH_KEYS = (
    "resume",
    "weights",
    "demos.dataset",
    "eval.opponent",
    "buffer.directory",
    "hydra.run.dir",
    "hydra.sweep.dir",
)
# Hydra's own flags. They are parsed here only to tell them from overrides, and are passed on.
_SWITCHES = ("--help -h", "--hydra-help", "--version", "--resolve", "--run -r", "--multirun -m")
_OPTIONS = ("--cfg -c", "--package -p", "--config-path -cp", "--config-name -cn", "--config-dir -cd")
_ONLY_SHOW = ("help", "hydra_help", "version", "cfg", "info", "shell_completion")

# YAML reads these words as booleans, but Hydra's command line reads them as strings, which are all truthy.
_YAML_WORDS = {"yes": "true", "on": "true", "no": "false", "off": "false"}

Compose = Callable[[Sequence[str]], DictConfig]


@dataclass
class Command:
    """A parsed command line. `flags` holds Hydra's own flags, under their `argparse` names."""

    overrides: list[str]
    config_dir: str | None
    flags: dict[str, str | bool]
    multirun: bool

    @property
    def trains(self) -> bool:
        """False if it just shows help or a config."""
        return not any(name in self.flags for name in _ONLY_SHOW)

    def argv(self, overrides: Sequence[str]) -> list[str]:
        """The arguments of this command, with `overrides` instead of its own."""
        words = ["--config-dir", self.config_dir] if self.config_dir else []
        for name, value in self.flags.items():
            words.append(f"--{name.replace('_', '-')}")
            if isinstance(value, str):
                words.append(value)
        return [*words, *overrides]

    def value_of(self, key: str) -> Any:
        """The last value that was typed for `key`, or None."""
        given = [override for override in self.overrides if key_of(override) == key]
        return parse(given[-1]).value() if given else None

    def values_of(self, key: str) -> list[str]:
        """Every value that was typed for `key`, including each choice of a sweep."""
        values: list[str] = []
        for override in (parse(text) for text in self.overrides if key_of(text) == key):
            is_sweep = override.is_discrete_sweep()
            values += map(str, override.sweep_iterator(Transformer.encode) if is_sweep else [override.value()])
        return values


def read(argv: list[str]) -> Command:
    """Parse `argv`, normalise its overrides, and add its `--config-dir` to `sys.path`."""
    parser = argparse.ArgumentParser("rl-data", add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--info", "-i", nargs="?", const="all")
    parser.add_argument("--shell-completion", "-sc", action="store_true")
    parser.add_argument("--experimental-rerun")
    for names in _SWITCHES:
        parser.add_argument(*names.split(), action="store_true")
    for names in _OPTIONS:
        parser.add_argument(*names.split())
    flags = {name: value for name, value in vars(parser.parse_intermixed_args(argv)).items() if value}
    overrides = flags.pop("overrides", [])
    typed_dir = flags.pop("config_dir", None)
    if typed_dir and not Path(typed_dir).expanduser().is_dir():
        raise SettingError(f"--config-dir {typed_dir} is not a folder")
    config_dir = str(Path(typed_dir).expanduser().resolve()) if typed_dir else None
    if config_dir:
        sys.path.append(config_dir)
    multirun = "multirun" in flags or "hydra.mode=MULTIRUN" in overrides
    return Command([_normalized(override, multirun) for override in overrides], config_dir, flags, multirun)


def key_of(override: str) -> str:
    """The key of an override: `agent.lr` for `++agent.lr=1`."""
    return override.partition("=")[0].lstrip("+~")


def is_for_hydra(override: str) -> bool:
    """Whether an override sets one of Hydra's own keys or groups."""
    return key_of(override).replace("/", ".").replace("@", ".").partition(".")[0] == "hydra"


def parse(override: str) -> Override:
    """Parse one override by Hydra's grammar."""
    return OverridesParser.create().parse_override(override)


def quoted(path: str | Path) -> str:
    """`path`, quoted so that it can be the value of an override."""
    return "'" + str(path).replace("'", "\\'") + "'"


@contextmanager
def composer(config_dir: str | None, command: Command | None = None, with_hydra: bool = False) -> Iterator[Compose]:
    """Yield a function that composes a config from overrides, for use before the app starts.

    Args:
        config_dir: a folder with more config files.
        command: its `--config-path`, `--config-name` and `hydra.searchpath` are obeyed.
        with_hydra: keep Hydra's own settings in the config.
    """
    flags = command.flags if command else {}
    places = [*((command and command.value_of("hydra.searchpath")) or [])]
    if config_dir:
        places.append(f"file://{config_dir}")
    search = [f"hydra.searchpath=[{','.join(map(quoted, places))}]"] if places else []

    def by_hydra(overrides: Sequence[str]) -> DictConfig:
        return compose(str(flags.get("config_name", "config")), [*overrides, *search], with_hydra)

    def composed(overrides: Sequence[str]) -> DictConfig:
        with explained():
            try:
                return by_hydra(overrides)
            except MissingConfigException:
                raise
            except ConfigCompositionException:
                _name_unknown_key(overrides, by_hydra)
                raise

    sources.install()  # Not at import time, which would affect a user's Hydra app that calls `load_agent`.
    with initialize_config_dir(str(Path(str(flags.get("config_path", CONF))).resolve()), version_base="1.3"):
        yield composed


def unresolved(config: DictConfig) -> Section:
    """`config` as plain dicts and lists, with its interpolations left unresolved."""
    return cast(Section, OmegaConf.to_container(config))


def _name_unknown_key(overrides: Sequence[str], compose: Compose) -> None:
    """Find the override that Hydra rejected, by composing each in turn. Hydra's error has no field for it."""
    groups = GlobalHydra.instance().config_loader().list_groups("")
    chosen = [text for text in overrides if key_of(text) in groups or text.startswith("+")]
    config = unresolved(compose(chosen))
    for text in overrides:
        if text not in chosen and not is_for_hydra(text) and not text.startswith("~"):
            check_key(key_of(text), config)
            try:
                compose([*chosen, text])
            except ConfigCompositionException:
                raise SettingError(f"the config has no {key_of(text)}: to add it, write +{text}") from None


def _normalized(override: str, multirun: bool) -> str:
    key, equals, value = override.partition("=")
    if not equals and not key.startswith("~"):
        raise SettingError(f"cannot read {override!r}: write settings as key=value, with no spaces around the =")
    if key in _PATH_KEYS and value not in ("", "null") and value[0] not in "'\"" and "${" not in value:
        parts = value.split(",") if multirun and not key.startswith("hydra.") else [value]
        # A folder named `auto` is written `./auto`.
        value = ",".join(quoted(part if part.startswith("./") else Path(part).expanduser()) for part in parts)
    for word in value.split(",") if "." in key and not is_for_hydra(key) else ():
        if meant := _YAML_WORDS.get(word.lower()):
            raise SettingError(f"{override} is ambiguous: write {meant}, or \"{key}='{word}'\" for that text")
    if ("." in key and key.partition(".")[0] in OPEN_SECTIONS) or key.startswith("eval.env."):
        key = f"++{key}"
    normalized = f"{key}{equals}{value}"
    try:
        sweeps = parse(normalized).is_sweep_override()
    except HydraException:
        raise SettingError(f"cannot read {override!r}: put quotes around the value, like \"{key}='...'\"") from None
    if sweeps and not multirun:
        raise SettingError(
            f"{override} gives several values. Write decimals with a point (0.99), large numbers as 10_000 or 1e4, "
            "and lists in brackets ([64,64]); or add -m to run a sweep"
        )
    return normalized


def default_config() -> dict[str, Any]:
    """The settings in `config.yaml`, unresolved, without its groups and Hydra's own."""
    config: dict[str, Any] = yaml.safe_load((CONF / "config.yaml").read_bytes())
    del config["defaults"], config["hydra"]
    return config
