"""A run's life around its rounds: starting, saving, and going on from a checkpoint."""

import warnings
from functools import partial

import torch

from rl_data import nest
from rl_data.collect import seeds
from rl_data.loop.ranks import Ranks
from rl_data.loop.rounds import Rounds
from rl_data.loop.schedule import Position
from rl_data.protocols import Actor, State
from rl_data.settings import SettingError


class Run:
    """One rank's `rounds`. Each part saves its own state; this adds the global random generators."""

    def __init__(self, rounds: Rounds, ranks: Ranks, seed: int) -> None:
        self.rounds = rounds
        self.ranks = ranks
        self.seed = seed
        self.actor: Actor | None = None  # From `start` until the run is closed, or given another state.
        self.loaded_random_state: State | None = None  # From a checkpoint, until the run goes on.

    def start(self, actor: Actor) -> Actor:
        """Open the environments, and set the random generators. Gives `actor` back. All ranks must call."""
        rounds = self.rounds
        position = rounds.position
        if rounds.schedule.finished and self.loaded_random_state is None:
            raise SettingError(
                "this RLDataModule has finished its run, so another fit would learn nothing. Make a new one; to go "
                "on with the same data, give it a larger total_steps and pass a checkpoint as ckpt_path"
            )
        rounds.served_at = None  # A batch whose update was interrupted is served again.
        rounds.metrics.start()
        if rounds.schedule.total_steps:
            self._open_source(actor)
        rounds.feed.start(actor)
        if position.batches_left and not rounds.feed.ready():  # A memmap buffer can lose its steps to a kill.
            position.batches_left = 0
        # Last, because Lightning's start-up and the replay of episodes may both draw numbers.
        if self.loaded_random_state is not None:
            self._restore_generators(self.loaded_random_state, actor.device)
        elif self.ranks.count > 1:
            seeds.seed_globals(seeds.derive(self.seed, self.ranks.rank, seeds.EXPLORATION, position.env_steps))
        self.loaded_random_state = None
        self.actor = actor
        return actor

    def close(self) -> None:
        """Release the environments. Another `start` goes on from here."""
        self.actor = None
        self.rounds.source.close()

    def state_dict(self, device: torch.device, with_buffer: bool) -> State:
        """Tensors and plain values. `device` is the agent's, whose generator is saved too."""
        rounds = self.rounds
        source = rounds.source.state_dict()  # First: it waits for steps under way, whose checks are then made too.
        rounds.settle()
        rounds.metrics.check_loss()  # Lightning can be asked to save after an exception.
        loop = {
            "position": dict(vars(rounds.position)),
            "source": source,
            "metrics": rounds.metrics.state_dict(),
            "random": self.loaded_random_state or seeds.random_state(device),
        }
        return {"loop": nest.pack(loop), **rounds.feed.state_dict(with_buffer)}

    def load_state_dict(self, state: State) -> None:
        """The inverse of `state_dict`. The environments and the generators follow at `start`."""
        rounds = self.rounds
        loop = nest.unpack(state["loop"])
        rounds.feed.load_state_dict(state)
        rounds.metrics.load_state_dict(loop["metrics"])
        rounds.schedule.position = Position(**loop["position"])
        rounds.served_at = None
        self.actor = None
        self.loaded_random_state = loop["random"]
        if state["buffer"] is not None:
            rounds.source.load_state_dict(loop["source"])
            return
        # Without their earlier steps, the tails of the open episodes would pass for whole ones.
        rounds.source.load_state_dict(None)
        rounds.position.batches_left = 0
        rounds.position.filling_since = rounds.position.env_steps
        warnings.warn(
            "The checkpoint holds no buffer. New episodes begin and replay warms up again, so this run differs from "
            "one that never stopped.",
            stacklevel=1,
        )

    def _open_source(self, actor: Actor) -> None:
        rounds = self.rounds
        steps = rounds.position.env_steps
        env_seeds = partial(seeds.for_envs, seed=self.seed, rank=self.ranks.rank, purpose=seeds.TRAIN, env_steps=steps)
        with actor.inference():
            episodes_go_on = rounds.source.open(actor, env_seeds)
        if not episodes_go_on:
            rounds.cut()

    def _restore_generators(self, state: State, device: torch.device) -> None:
        seeds.set_random_state(state, device)
        if state["device_type"] != device.type:
            warnings.warn(
                f"The checkpoint was saved on {state['device_type']} and goes on on {device.type}. Its data is "
                "restored, but the random numbers and the arithmetic differ from a run that never stopped.",
                stacklevel=1,
            )
