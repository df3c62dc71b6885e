"""Validation of settings, and the two errors that the command line shows without a traceback."""

import math
from collections.abc import Collection
from difflib import get_close_matches
from importlib import import_module
from numbers import Real
from types import ModuleType
from typing import TypeGuard, TypeVar

Option = TypeVar("Option")


class SettingError(ValueError):
    """A setting is wrong. The message names the setting, and says how to correct it."""


class RunError(RuntimeError):
    """A run cannot continue. The message gives the whole reason."""


def count(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> int:
    """Check that `value` is a whole number in range, and return it as an int. It may be written as `3e3`."""
    if not _is_number(value) or not -math.inf < value < math.inf or value != int(value) or value < minimum:
        raise SettingError(f"{name} must be a whole number, {minimum} or more; got {value!r}")
    if maximum is not None and value > maximum:
        raise SettingError(f"{name}={int(value):,} is above the limit of {maximum:,}")
    return int(value)


def within(name: str, value: object, low: float = 0.0, high: float = 1.0) -> float:
    """Check that `value` is a number from `low` to `high`, and return it as a float."""
    if not _is_number(value) or not low <= value <= high:
        raise SettingError(f"{name} must be a number in [{low:g}, {high:g}]; got {value!r}")
    return float(value)


def positive(name: str, value: object) -> float:
    """Check that `value` is a number above 0, and return it as a float."""
    if not _is_number(value) or not value > 0:
        raise SettingError(f"{name} must be a number above 0; got {value!r}")
    return float(value)


def choice(name: str, value: Option, choices: Collection[object]) -> Option:
    """Check that `value` is one of `choices`, and return it."""
    if value not in list(choices):
        raise SettingError(f"{name} must be one of {', '.join(map(str, choices))}; got {value!r}")
    return value


def switch(name: str, value: object) -> bool:
    """Check that `value` is True or False. Text such as "no" would otherwise count as True."""
    return bool(choice(name, value, (True, False)))


def suggestion(word: str, choices: Collection[str]) -> str:
    """A "Did you mean" sentence with the choice nearest to `word`, or an empty string if none is near."""
    by_lower_case = {option.lower(): option for option in choices}
    close = get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional `module`, or say which `extra` installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise SettingError(
            f'{module} is not installed. Install the {extra} extra, from the checkout: pip install ".[{extra}]"'
        ) from error


def readable_size(nbytes: float) -> str:
    """A size as text, such as `7.1 GB`."""
    power = min(int(math.log(max(nbytes, 1), 1000)), 5)
    return f"{nbytes / 1000**power:,.1f} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"


def _is_number(value: object) -> TypeGuard[float]:
    return type(value) in (int, float) or (isinstance(value, Real) and not isinstance(value, bool))
