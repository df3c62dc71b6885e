"""What `act` finds under `self.trainer` where no Trainer runs: in a Ray actor, or for a saved agent."""

from types import SimpleNamespace
from typing import NoReturn

from rl_data.protocols import Progress, State


class Stub(SimpleNamespace):
    """Replaces the Trainer or the DataModule. Reading an attribute that it lacks gives a clear error."""

    def __getattr__(self, name: str) -> NoReturn:
        known = ", ".join(sorted(vars(self)))
        raise AttributeError(f"{name} stays with the learner. Away from it, act() can read only: {known}")


def progress_of(run: Progress) -> State:
    """The attributes of a `Progress`, as they are now."""
    return {
        "env_steps": run.env_steps,
        "updates_done": run.updates_done,
        "progress": run.progress,
        "warming_up": run.warming_up,
    }
