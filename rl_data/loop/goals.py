"""Gives hindsight relabelling the environment's own `compute_reward` and `compute_terminated`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gymnasium import Space

from rl_data.buffers.base import Buffer
from rl_data.buffers.replay import Replay
from rl_data.collect import envs
from rl_data.collect.envs import EnvRecipe

_FUNCTIONS = ("compute_reward", "compute_terminated")


class GoalFunctions:
    """Fills in the functions that a `Hindsight` without a `compute_reward` lacks.

    Attributes:
        borrowed: the names of the functions taken from an environment. A later fit takes them from a new one.
    """

    borrowed: tuple[str, ...] = ()

    @contextmanager
    def attached(self, buffer: Buffer, recipe: EnvRecipe, observation_space: Space[Any]) -> Iterator[None]:
        """Within the block, keep an environment open whose functions the hindsight of `buffer` calls, if it must."""
        with ExitStack() as closing:
            if isinstance(buffer, Replay) and buffer.hindsight is not None:
                hindsight = buffer.hindsight
                if hindsight.compute_reward is None:
                    self.borrowed = tuple(name for name in _FUNCTIONS if vars(hindsight)[name] is None)
                if self.borrowed:
                    env = recipe.build(1, for_training=False, in_process=True)
                    closing.callback(envs.close, env)
                    vars(hindsight).update({name: envs.method_of(env, name) for name in self.borrowed})
                hindsight.check(observation_space)
            yield
