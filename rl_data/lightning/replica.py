"""The agent's copy in a Ray actor. It is pickled once, gets updates from the learner, and has a stub for a Trainer."""

import io
import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple, cast

import cloudpickle
import numpy as np
import torch
from lightning import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor

from rl_data import nest
from rl_data.averages import Averages
from rl_data.collect.actors.worker import WorkerSlot
from rl_data.lightning.mirroring import Attributes, AttributeTracker, Mirror
from rl_data.lightning.policy import ModulePolicy
from rl_data.lightning.stubs import Stub, progress_of, stub_trainer
from rl_data.protocols import Policy, Progress
from rl_data.settings import SettingError

_Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator


class WeightUpdate(NamedTuple):
    """What the learner sends its actors: everything about the agent that changes during a run."""

    arrays: dict[str, np.ndarray]  # The tensors of the `state_dict`. Ray sends arrays without pickling them.
    extra_state: dict[str, object]  # The other entries of the `state_dict`.
    attributes: Attributes  # Numbers and strings that the learner has changed, such as a decaying epsilon.
    trainer: dict[str, object]
    datamodule: dict[str, object]


class ModuleLearnerPolicy:
    """The `LearnerPolicy` for a LightningModule: it makes the actors' copies of the agent, and their updates."""

    def __init__(self, policy: Policy, progress: Progress) -> None:
        self.module = cast(LightningModule, policy.module)
        self.progress = progress
        self.tracker = AttributeTracker(self.module)

    def replicator(self) -> Callable[[WorkerSlot, Averages], "ModuleWorkerPolicy"]:
        """A picklable function that builds the agent's copy in an actor."""
        module = self.module
        own = module.trainer.datamodule  # type: ignore[attr-defined]
        data = Stub(observation_space=own.observation_space, action_space=own.action_space)
        trainer = stub_trainer(data, module.global_rank, module.trainer.world_size)
        generators: list[_Generator] = []  # Filled while the module is pickled, and pickled after it.

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, value: object) -> object:
                """Cut the agent's references to the run, which would otherwise be pickled whole."""
                if isinstance(value, (Trainer, LightningDataModule)):
                    return _same, (trainer if isinstance(value, Trainer) else data,)
                if isinstance(value, (torch.optim.Optimizer, LightningOptimizer)):
                    return _same, (None,)
                if isinstance(value, _Generator):
                    generators.append(value)
                return super().reducer_override(value)

        file = io.BytesIO()
        pickle_module = SimpleNamespace(__name__="pickle", Pickler=Pickler)
        try:  # With `torch.save`, so that tensors of any device can be loaded onto the CPU.
            torch.save((module, trainer, generators), file, pickle_module=pickle_module)
        except Exception as error:
            raise SettingError(
                f"{type(module).__name__} cannot be sent to actors, because it cannot be pickled ({error}). Leave "
                "that attribute out in its __getstate__"
            ) from error
        return partial(ModuleWorkerPolicy, file.getvalue())

    def weight_update(self) -> WeightUpdate:
        """The weights and the run's progress, as they are now."""
        state = self.module.state_dict()
        arrays = {name: nest.to_numpy(value) for name, value in state.items() if isinstance(value, Tensor)}
        return WeightUpdate(
            arrays=arrays,
            extra_state={name: value for name, value in state.items() if name not in arrays},
            attributes=self.tracker.changes(),
            trainer={"global_step": self.module.global_step, "current_epoch": self.module.current_epoch},
            datamodule=progress_of(self.progress),
        )

    def acting(self) -> AbstractContextManager[None]:
        """Attributes changed within this context are not sent to the actors."""
        return self.tracker.paused()


class ModuleWorkerPolicy(ModulePolicy):
    """The `WorkerPolicy` for a LightningModule. The agent sees each actor as a rank, with that rank's settings."""

    def __init__(self, pickled: bytes, slot: WorkerSlot, averages: Averages) -> None:
        module, trainer, generators = torch.load(io.BytesIO(pickled), "cpu", weights_only=False)
        super().__init__(module.cpu())
        for generator in generators:
            _reseed(generator)
        self.mirror = Mirror(self.module)
        self.trainer: Stub = trainer
        trainer.global_rank = trainer.global_rank * slot.actors + slot.number
        trainer.world_size *= slot.actors
        trainer.is_global_zero = trainer.global_rank == 0
        trainer.datamodule.num_envs = slot.num_envs
        trainer.datamodule.log_scalars = lambda **scalars: averages.observe(scalars)
        module.trainer = trainer

    def load_update(self, update: object) -> None:
        """Apply what `ModuleLearnerPolicy.weight_update` returned."""
        assert isinstance(update, WeightUpdate)
        tensors = {name: torch.tensor(array) for name, array in update.arrays.items()}
        self.mirror.load(tensors | update.extra_state, update.attributes)
        vars(self.trainer).update(update.trainer)
        vars(vars(self.trainer)["datamodule"]).update(update.datamodule)


def _reseed(generator: _Generator) -> None:
    """Seed from the actor's global generator, or all actors would explore with the same random numbers."""
    seed = random.getrandbits(32)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)


def _same(value: object) -> object:
    return value
