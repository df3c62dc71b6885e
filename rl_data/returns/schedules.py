"""An estimator's numbers during a run: checked whenever they are set, led by schedules, and saved."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple

from rl_data.protocols import Progress, State
from rl_data.settings import SettingError, count, within

Schedule = Callable[[Progress], float]
Checks = dict[str, Callable[[str, Any], object]]
_WHOLE = ("n", "horizon")
_NUMBERS = ("gamma", "lam", *_WHOLE)
_FUNCTION = "a function"


@dataclass(frozen=True)
class Anneal:
    """A schedule that goes in a straight line from `start` to `end`, and then stays there.

    Args:
        start: the value for the first batch.
        end: the value once `updates` batches have been learned from.
        updates: counted on one rank.
        period: begin again at `start` after this many updates.
    """

    start: float
    end: float
    updates: int
    period: int | None = None

    def __post_init__(self) -> None:
        within("start", self.start, -math.inf, math.inf)
        within("end", self.end, -math.inf, math.inf)
        count("updates", self.updates)
        if self.period is not None:
            count("period", self.period)

    def __call__(self, progress: Progress) -> float:
        """The value for the next batch."""
        done = progress.updates_done if self.period is None else progress.updates_done % self.period
        return self.end if done >= self.updates else self.start + (self.end - self.start) * done / self.updates


class _Beginning(NamedTuple):
    env_steps: int = 0
    updates_done: int = 0
    progress: float = 0.0
    warming_up: bool = False


class Tunable:
    """Checks each setting as it is assigned. `gamma`, `lam`, `n` and `horizon` take a number or a schedule."""

    _checks: ClassVar[Checks] = {}
    # Replaced and never changed in place, so that a copy of an estimator goes its own way.
    _built_with: Mapping[str, object] = {}
    _schedules: Mapping[str, Schedule] = {}
    _changed: frozenset[str] = frozenset()

    def __setattr__(self, name: str, value: Any) -> None:
        check = self._checks.get(name)
        if check is None or name not in _NUMBERS:
            return super().__setattr__(name, value if check is None else check(name, value))
        schedules = {other: schedule for other, schedule in self._schedules.items() if other != name}
        if callable(value):
            schedules[name] = value
            if isinstance(value, Anneal):
                check(name, _rounded(name, value.end))
            value = _rounded(name, value(_Beginning()))
        value = check(name, value)
        if name not in self._built_with:
            self._built_with = {**self._built_with, name: _described(schedules.get(name, value))}
        elif name not in self._changed and (value != vars(self)[name] or schedules != self._schedules):
            self._changed |= {name}
        super().__setattr__(name, value)
        self._schedules = schedules

    def follow(self, progress: Progress) -> None:
        """Give each setting that has a schedule its value at `progress`. `RLDataModule` does this by itself."""
        for name, schedule in self._schedules.items():
            try:
                self._move(name, _rounded(name, schedule(progress)))
            except SettingError as error:
                raise SettingError(f"{error}, from its schedule at update {progress.updates_done:,}") from None

    def _tuning(self) -> tuple[object, ...]:
        raise NotImplementedError

    def _move(self, name: str, value: object) -> None:
        schedules = self._schedules
        setattr(self, name, value)
        self._schedules = schedules

    def _saved_settings(self) -> State:
        """The numbers that are no longer simply what the constructor was given."""
        return {
            name: {"built_with": built, "value": vars(self)[name], "schedule": _described(self._schedules.get(name))}
            for name, built in self._built_with.items()
            if name in self._changed or name in self._schedules
        }

    def _load_settings(self, settings: State) -> None:
        for name, saved in settings.items():
            if saved["built_with"] != self._built_with.get(name, ...):
                continue  # The run goes on with a new setting, which saved state must not overrule.
            schedule = Anneal(**saved["schedule"]) if isinstance(saved["schedule"], dict) else None
            if saved["schedule"] == _FUNCTION and _described(self._schedules.get(name)) != _FUNCTION:
                warnings.warn(
                    f"{name} followed a function that was assigned during the run, which a checkpoint cannot hold. "
                    f"It stays {saved['value']} until the function is assigned again.",
                    stacklevel=1,
                )
                setattr(self, name, saved["value"])
            elif saved["schedule"] != _FUNCTION:
                setattr(self, name, schedule or saved["value"])
            self._move(name, saved["value"])
            self._changed |= {name}


def _rounded(name: str, value: object) -> object:
    """A schedule may give a fraction of a step. What is no finite number is left to the setting's own check."""
    if name in _WHOLE and isinstance(value, float) and math.isfinite(value):
        return math.floor(value + 0.5)
    return value


def _described(setting: object) -> object:
    if isinstance(setting, Anneal) and type(setting) is Anneal:
        return {name: None if value is None else float(value) for name, value in asdict(setting).items()}
    return _FUNCTION if callable(setting) else setting
