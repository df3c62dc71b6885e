"""Lends hindsight relabelling the environment's own reward function."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gymnasium import Space

from rl_data.buffers.base import Buffer
from rl_data.buffers.replay import Replay
from rl_data.collect import envs
from rl_data.collect.envs import EnvRecipe


class GoalFunctions:
    """Remembers whose functions a `Hindsight` has, so that a later fit renews only those that were lent."""

    patched = False

    @contextmanager
    def attached(self, buffer: Buffer, recipe: EnvRecipe, observation_space: Space[Any]) -> Iterator[None]:
        """Meanwhile an environment is open for `buffer`'s relabelling, if that lacks functions of its own."""
        with ExitStack() as closing:
            if isinstance(buffer, Replay) and buffer.hindsight is not None:
                hindsight = buffer.hindsight
                if hindsight.compute_reward is None or self.patched:
                    self.patched = True
                    env = recipe.build(1, exact=False, in_process=True)
                    closing.callback(envs.close, env)
                    hindsight.compute_reward = envs.method_of(env, "compute_reward")
                    hindsight.compute_terminated = envs.method_of(env, "compute_terminated")
                hindsight.check(observation_space)
            yield
