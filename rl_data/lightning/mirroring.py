"""Keeps a copy of the agent, in a background thread or a Ray actor, up to date with the learner's."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from rl_data.lightning import internals
from rl_data.settings import SettingError

_PLAIN = (bool, int, float, str, np.generic, type(None))
Attributes = dict[tuple[str, str], object]  # By the submodule's name and the attribute's name.


class AttributeTracker:
    """Finds the numbers and strings that the learner has changed on `module`, such as a decaying epsilon."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.seen = self._read()
        self.changed: Attributes = {}

    def changes(self) -> Attributes:
        """Every attribute that has changed since the tracker was made, with its newest value."""
        now = self._read()
        fresh = {key: value for key, value in now.items() if key not in self.seen or self.seen[key] != value}
        self.changed = {key: value for key, value in self.changed.items() if key in now} | fresh
        self.seen = now
        return dict(self.changed)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ignore changes during an evaluation. A counter that `act` keeps would otherwise overwrite each copy's own."""
        self.changes()
        yield
        self.seen = self._read()

    def _read(self) -> Attributes:
        return {
            (path, name): value
            for path, part in self.module.named_modules()
            for name, value in vars(part).items()
            if isinstance(value, _PLAIN) and name not in ("training", internals.CURRENT_HOOK)
        }


class Mirror:
    """Loads the learner's weights and attributes into `module`, its copy."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.received: dict[str, Tensor] = {}  # The persistent buffers, as the learner last sent them.

    def load(self, state: Mapping[str, object], attributes: Attributes) -> None:
        """Apply a `state_dict` and `attributes`. Raises `SettingError` if that would undo a change made by `act`."""
        for name, buffer in self.module.named_buffers():
            if name in self.received and not torch.equal(buffer.nan_to_num(), self.received[name].nan_to_num()):
                raise SettingError(
                    f"act() changes {type(self.module).__name__}'s buffer {name}, but with actors or background=true "
                    "a copy acts, and its changes never reach the learner. Change it in training_step, or use an "
                    "ObservationNormalizer. If each copy should have its own, register it with persistent=False"
                )
        self.module.load_state_dict(state)
        self.received = {name: buffer.clone() for name, buffer in self.module.named_buffers() if name in state}
        for (path, name), value in attributes.items():
            vars(self.module.get_submodule(path))[name] = value
