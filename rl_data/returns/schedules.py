"""An estimator's numeric settings, which are checked when assigned, can follow schedules, and are checkpointed."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple

from rl_data.protocols import Progress, State
from rl_data.returns.info import Info
from rl_data.settings import SettingError, count, positive, switch, within

Schedule = Callable[[Progress], float]
Checks = dict[str, Callable[[str, Any], object]]
_INTEGERS = ("n", "horizon")
_SCHEDULABLE = ("gamma", "lam", *_INTEGERS)
_FUNCTION = "a function"


@dataclass(frozen=True)
class Anneal:
    """A schedule that goes from `start` to `end`, linearly or exponentially, and then stays there.

    Args:
        start: the value for the first batch.
        end: the value once `updates` batches have been learned from.
        updates: the length of the ramp, in updates of one rank.
        period: restart at `start` after this many updates.
        exponential: change by the same factor at each update. `start` and `end` must then be above 0.
    """

    start: float
    end: float
    updates: int
    period: int | None = None
    exponential: bool = False

    def __post_init__(self) -> None:
        within("start", self.start, -math.inf, math.inf)
        within("end", self.end, -math.inf, math.inf)
        count("updates", self.updates)
        if self.period is not None:
            count("period", self.period)
        if switch("exponential", self.exponential):
            positive("start of an exponential Anneal", self.start)
            positive("end of an exponential Anneal", self.end)

    def __call__(self, progress: Progress) -> float:
        """The value for the next batch."""
        done = progress.updates_done if self.period is None else progress.updates_done % self.period
        if done >= self.updates:
            return self.end
        if self.exponential:
            return self.start * math.pow(self.end / self.start, done / self.updates)
        return self.start + (self.end - self.start) * done / self.updates


class StartOfRun(NamedTuple):
    """The `Progress` before the first step."""

    env_steps: int = 0
    updates_done: int = 0
    progress: float = 0.0
    warming_up: bool = False


class Tunable:
    """Checks each setting when it is assigned. `gamma`, `lam`, `n` and `horizon` take a number or a schedule."""

    _checks: ClassVar[Checks] = {}
    # These are replaced, never modified in place, so that a shallow copy of an estimator is independent.
    _built_with: Mapping[str, object] = {}  # What the constructor was given.
    _schedules: Mapping[str, Schedule] = {}
    _changed: frozenset[str] = frozenset()  # The settings that were assigned after the constructor.

    def __setattr__(self, name: str, value: Any) -> None:
        check = self._checks.get(name)
        if check is None or name not in _SCHEDULABLE:
            return super().__setattr__(name, value if check is None else check(name, value))
        schedules = {other: schedule for other, schedule in self._schedules.items() if other != name}
        if callable(value) and not isinstance(value, Info):
            schedules[name] = value
            if isinstance(value, Anneal):
                check(name, _rounded(name, value.end))
            value = _rounded(name, value(StartOfRun()))
        value = check(name, value)
        if name not in self._built_with:
            self._built_with = {**self._built_with, name: _as_plain(schedules.get(name, value))}
        elif name not in self._changed and (value != vars(self)[name] or schedules != self._schedules):
            self._changed |= {name}
        super().__setattr__(name, value)
        self._schedules = schedules

    def follow(self, progress: Progress) -> None:
        """Give each setting that has a schedule its value at `progress`. `RLDataModule` calls this."""
        for name, schedule in self._schedules.items():
            if schedule is _unsaved_function:
                raise SettingError(
                    f"{name} followed a function that was assigned during the run, which a checkpoint cannot hold. "
                    f"Assign it to estimator.{name} again, before the fit or in on_train_start"
                )
            try:
                self._set_scheduled_value(name, _rounded(name, schedule(progress)))
            except SettingError as error:
                raise SettingError(f"{error}, from its schedule at update {progress.updates_done:,}") from None

    def _tuning(self) -> tuple[object, ...]:
        raise NotImplementedError

    def _set_scheduled_value(self, name: str, value: object) -> None:
        schedules = self._schedules
        setattr(self, name, value)
        self._schedules = schedules

    def _saved_settings(self) -> State:
        """The settings that have a schedule, or that were assigned after the constructor."""
        return {
            name: {
                "built_with": built,
                "value": _as_plain(vars(self)[name]),
                "schedule": _as_plain(self._schedules.get(name)),
            }
            for name, built in self._built_with.items()
            if name in self._changed or name in self._schedules
        }

    def _load_settings(self, settings: State) -> None:
        for name, saved in settings.items():
            if saved["built_with"] != self._built_with.get(name, ...):
                continue  # The resumed run was built with another value, which takes precedence.
            schedule = Anneal(**saved["schedule"]) if isinstance(saved["schedule"], dict) else None
            value = Info(**saved["value"]) if isinstance(saved["value"], dict) else saved["value"]
            if saved["schedule"] == _FUNCTION and _as_plain(self._schedules.get(name)) != _FUNCTION:
                self._schedules = {**self._schedules, name: _unsaved_function}
            elif saved["schedule"] != _FUNCTION:
                setattr(self, name, schedule or value)
            self._set_scheduled_value(name, value)
            self._changed |= {name}


def _unsaved_function(progress: Progress) -> float:
    """Marks a schedule that a checkpoint could not hold, until it is assigned again."""
    raise NotImplementedError


def _rounded(name: str, value: object) -> object:
    """Round a schedule's value for an integer setting. Anything but a finite float is left to the setting's check."""
    if name in _INTEGERS and isinstance(value, float) and math.isfinite(value):
        return math.floor(value + 0.5)
    return value


def _as_plain(setting: object) -> object:
    """`setting` as a checkpoint holds it."""
    if isinstance(setting, Info):
        return {"key": setting.key, "default": None if setting.default is None else float(setting.default)}
    if isinstance(setting, Anneal) and type(setting) is Anneal:
        numbers = asdict(setting)
        shape = {"exponential": True} if numbers.pop("exponential") else {}  # A linear one is stored without the key.
        return {name: None if value is None else float(value) for name, value in numbers.items()} | shape
    return _FUNCTION if callable(setting) else setting
