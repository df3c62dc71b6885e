"""The training environments of one rank: opened, stepped, saved and restored."""

import warnings
from collections.abc import Sequence
from typing import Any

from rl_data.collect.background import Background
from rl_data.collect.collector import Collector, Record
from rl_data.collect.envs import EnvRecipe, Stepper


class Source:
    """While no environments are open, `saved` stands for them, so a checkpoint after the fit is still whole."""

    def __init__(
        self, recipe: EnvRecipe, info_keys: Sequence[str], life_key: str | None, on_policy: bool, background: bool
    ) -> None:
        self.recipe, self.options, self.overlaps = recipe, (info_keys, life_key, on_policy), background
        self.collector: Any = None
        self.background: Background | None = None
        self.saved: dict[str, Any] | None = None
        self.broken = False

    def open(self, agent: Any, seeds: list[int]) -> bool:
        """False if saved episodes could not be restored, and new ones began."""
        self.broken = True
        info_keys, life_key, _ = self.options
        asked = [*info_keys, *([life_key] if life_key else [])]
        self.collector = Collector(Stepper(self.recipe, len(seeds), info_keys=asked), *self.options)
        restored = bool(self.saved) and self.collector.restore(agent, self.saved)
        if not restored:
            self.collector.start(agent, seeds)
        if self.overlaps:
            ready = [Record(*record) for record in self.saved["ready"]] if self.saved and restored else []
            self.background = Background(self.collector, agent, ready)
        lost = self.saved is not None and not restored
        if lost:
            warnings.warn(
                "The environments could not be restored by replaying their actions. Their open episodes are "
                "truncated, so this run differs from one that never stopped.",
                stacklevel=1,
            )
        self.saved, self.broken = None, False
        return not lost

    def next_record(self, agent: Any) -> Record:
        self.broken = True  # Until the step is whole, the environments are in no state to be saved.
        record = self.collector.step(agent) if self.background is None else self.background.next_record()
        self.broken = False
        return record

    def state_dict(self) -> dict[str, Any] | None:
        if self.collector is None or self.broken:
            return self.saved or ({} if self.broken else None)
        if self.background:
            self.background.wait()
        ready = [tuple(record) for record in self.background.ready] if self.background else []
        return {**self.collector.state_dict(), "ready": ready}

    def close(self) -> None:
        if self.collector is None:
            return
        try:
            if self.background:
                self.background.close()
            self.saved = {}
            self.saved = self.state_dict()
        finally:
            collector, self.collector, self.background = self.collector, None, None
            collector.stepper.close()
