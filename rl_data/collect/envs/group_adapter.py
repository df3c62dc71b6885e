"""`GroupAdapter`: steps environments in rounds of one episode each, in groups that share a seed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rl_data import nest
from rl_data.collect.envs import results
from rl_data.collect.envs.adapter import VectorEnvAdapter
from rl_data.collect.envs.one_episode import OneEpisode
from rl_data.collect.envs.recipe import EnvRecipe
from rl_data.collect.seeds import TRAIN, derive
from rl_data.conversion import DataError
from rl_data.nest import Nest
from rl_data.protocols import State, StepResult


class GroupAdapter(VectorEnvAdapter):
    """Resets each `group_size` adjacent environments with one seed. See `VectorEnvAdapter` for the other arguments.

    An environment whose episode has ended is idle. The step that ends the last episode also resets all of them, with
    new seeds. Those follow from the seeds given to `reset`, so replaying a run's actions repeats its rounds.
    """

    def __init__(self, group_size: int, recipe: EnvRecipe, *arguments: Any) -> None:
        self.group_size = group_size
        self._playing: np.ndarray | None = None  # bool `[num_envs]`. None until a round's first step.
        super().__init__(replace(recipe, wrappers=[*recipe.wrappers, OneEpisode]), *arguments)

    def state_dict(self) -> State:
        """Everything that `restore` needs."""
        return super().state_dict() | {"between_rounds": self._playing is None}

    def restore(self, state: State) -> bool:
        """See `VectorEnvAdapter.restore`. A round that an exception interrupted is not continued."""
        return bool(state.get("between_rounds")) and super().restore(state)

    def _start_episodes(self, seeds: Sequence[int]) -> Nest:
        self._playing = None
        return super()._start_episodes(np.repeat(seeds[:: self.group_size], self.group_size).tolist())

    def _step_arrays(self, action: np.ndarray) -> StepResult:
        active = self._playing
        if active is None:
            self._require_equal_starts()
        outcome = super()._step_arrays(action)
        playing = ~np.asarray(outcome.terminated | outcome.truncated) & (True if active is None else active)
        self._playing = playing if playing.any() else None
        if self._playing is None:
            seeds = {seed: derive(seed, 0, TRAIN, self._steps) for seed in set(self._seeds)}
            self.obs = self._checked(self._reset(seed=[seeds[seed] for seed in self._seeds])[0])
            self.validator.action_mask(self.obs)
        return outcome._replace(active=active)

    def _require_equal_starts(self) -> None:
        leaders = np.arange(self.num_envs) // self.group_size * self.group_size
        if not results.same(self.obs, nest.apply(lambda leaf: leaf[leaders], self.obs)):
            raise DataError(
                "the environments of a group were reset with one seed, but their first observations differ. In "
                "reset, call super().reset(seed=seed), and choose the task with self.np_random"
            )
