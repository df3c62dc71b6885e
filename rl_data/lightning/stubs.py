"""What `act` finds under `self.trainer` where no Trainer runs: in a Ray actor, or for a saved agent."""

from types import SimpleNamespace
from typing import NoReturn

from rl_data.protocols import Progress, State


class Stub(SimpleNamespace):
    """Replaces the Trainer or the DataModule. Reading an attribute that it lacks gives a clear error."""

    def __getattr__(self, name: str) -> NoReturn:
        known = ", ".join(sorted(vars(self)))
        raise AttributeError(f"{name} stays with the learner. Away from it, act() can read only: {known}")


def stub_trainer(datamodule: Stub, global_rank: int = 0, world_size: int = 1) -> Stub:
    """A Trainer with what a LightningModule's own properties read, such as `global_step` and `logger`."""
    ranks = {"global_rank": global_rank, "local_rank": 0, "world_size": world_size, "is_global_zero": not global_rank}
    return Stub(datamodule=datamodule, global_step=0, current_epoch=0, logger=None, loggers=[], **ranks)


def progress_of(run: Progress) -> State:
    """The attributes of a `Progress`, as they are now."""
    return {
        "env_steps": run.env_steps,
        "updates_done": run.updates_done,
        "progress": run.progress,
        "warming_up": run.warming_up,
    }
