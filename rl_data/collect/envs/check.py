"""`check_env`: steps an environment briefly with random actions, and reports the problems that training would hit."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from gymnasium import logger
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from rl_data import nest, transfer
from rl_data.boundary import ends
from rl_data.collect import seeds, spaces
from rl_data.collect.envs import results, simulators
from rl_data.collect.envs.adapter import VectorEnvAdapter
from rl_data.collect.envs.agent_groups import Reports
from rl_data.collect.envs.info import FINAL_OBS
from rl_data.collect.envs.libraries import LibrarySimulator
from rl_data.collect.envs.recipe import MAX_ENVS, EnvRecipe
from rl_data.collect.envs.simulator_adapter import check_masked_reset
from rl_data.conversion import BOOL, DataError, convert, first_entry
from rl_data.nest import Nest
from rl_data.protocols import State, StepResult
from rl_data.settings import SettingError, count

NUM_ENVS = 2
STEPS = 1_000
MAX_STEPS = 1_000_000
STEPS_AFTER_RESUME = 200


@dataclass
class EnvReport:
    """What `check_env` found. Printing it gives the report.

    Attributes:
        autoreset: the observed autoreset mode: `next_step`, `same_step` or `disabled`. None if it could not be told.
        reuses_arrays: whether a step overwrites the observation array that the previous call returned.
        exact_resume: whether a restored environment repeated the saved one's steps. None if a fault came first.
        faults: problems that would stop a run, or make its data wrong.
        notes: other findings, including the warnings that a run would give.
    """

    autoreset: str | None = None
    reuses_arrays: bool = False
    exact_resume: bool | None = None
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether there is no fault."""
        return not self.faults

    def __str__(self) -> str:
        resume = {True: "exact", False: "not exact", None: "not tried"}[self.exact_resume]
        lines = [
            f"Autoreset: {self.autoreset or 'not seen'}",
            f"Arrays: {'reused, so they are copied' if self.reuses_arrays else 'new at each step'}",
            f"Resume: {resume}",
            *(f"Note: {note}" for note in self.notes),
            *(f"Fault: {fault}" for fault in self.faults),
        ]
        return "\n".join([*lines, "No fault found."] if self.ok else lines)


def check_env(
    env: str | Callable[[], Any] | EnvRecipe,
    *,
    num_envs: int = NUM_ENVS,
    steps: int = STEPS,
    seed: int = 0,
    info_keys: Sequence[str] = (),
) -> EnvReport:
    """Step `env` with random actions, as training would, and report on it.

    Only one vector environment is open at a time. A batched simulator is built once, and reused for all checks.

    Args:
        env: as for `RLDataModule`.
        num_envs: how many to step, unless `env` gives a ready vector environment.
        steps: vector steps. Make it longer than an episode.
        info_keys: the `info` entries that training will ask for.
    """
    recipe = env if isinstance(env, EnvRecipe) else EnvRecipe(env)
    keys = [info_keys] if isinstance(info_keys, str) else info_keys
    num_envs = count("num_envs", num_envs, maximum=MAX_ENVS)
    checker = _Checker(recipe, num_envs, count("steps", steps, maximum=MAX_STEPS), count("seed", seed, 0), keys)
    with checker.cleanup:
        with checker.reporting():
            checker.run_and_resume()
        with checker.reporting():
            checker.probe_directly()
    return checker.report


class _Checker:
    def __init__(self, recipe: EnvRecipe, num_envs: int, steps: int, seed: int, info_keys: Sequence[str]) -> None:
        self.recipe = recipe
        self.num_envs = num_envs
        self.steps = steps
        self.seed = seed
        self.info_keys = info_keys
        self.report = EnvReport()
        self.reported_out_of_bounds: set[str] = set()
        self.simulator: VectorEnvAdapter | None = None  # A batched simulator stays open until `cleanup`.
        self.cleanup = ExitStack()

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Catch errors as the report's faults, and warnings other than Gymnasium's as its notes."""
        with warnings.catch_warnings(record=True) as caught, patch.object(logger, "min_level", logger.ERROR):
            warnings.simplefilter("always")
            try:
                yield
            except DataError as error:
                self.report.faults = list(dict.fromkeys([*self.report.faults, str(error)]))
        self.report.notes = list(dict.fromkeys([*self.report.notes, *(str(each.message) for each in caught)]))

    def run_and_resume(self) -> None:
        """Step as training does, save, step on, and check that a restored environment repeats those last steps."""
        num_envs = self.recipe.probe(self.num_envs, self.seed, copies=self.num_envs).num_envs
        with self._closed_later(
            VectorEnvAdapter(self.recipe, num_envs, info_keys=self.info_keys, seed=self.seed)
        ) as envs:
            if isinstance(envs.observation_space, Reports):
                raise SettingError("this check is for one agent. For several, use pettingzoo.test's api_test")
            policy = self._policy(envs)
            self._check_bounds(envs, envs.reset(self._seeds(envs)))
            self._run(envs, policy)
            self.report.faults += envs.columns.absences()
            state = copy.deepcopy(envs.state_dict())
            actions = []
            outcomes = []
            for _ in range(min(self.steps, STEPS_AFTER_RESUME)):
                actions.append(policy(envs.obs))
                outcomes.append(envs.step(actions[-1]))
        self.report.exact_resume = self._resumes(state, actions, outcomes)
        if not (envs.replayable or envs.saver):
            self.report.notes.append(
                "This simulator cannot be replayed, so a resume truncates its open episodes. One with the methods "
                "state_dict and load_state_dict resumes exactly."
            )
        elif envs.saver and not self.report.exact_resume:
            self.report.notes.append("state_dict() leaves out something that later steps depend on.")
        elif not self.report.exact_resume:
            self.report.notes.append(
                "The same seed and actions give other steps, so a resume cannot be exact. Draw all randomness from "
                "self.np_random, after super().reset(seed=seed)."
            )

    def _run(self, envs: VectorEnvAdapter, policy: Callable[[Nest], np.ndarray]) -> None:
        episodes = 0
        overwritten = True  # Whether every last observation so far equals the next episode's first.
        changes = False
        for _ in range(self.steps):
            before = envs.obs
            outcome = envs.step(policy(before))
            transfer.sync_pending(envs.pending_reads())
            ended = ends(outcome.terminated, outcome.truncated)
            episodes += int(ended.sum())
            overwritten &= results.same(outcome.next_obs, envs.obs)
            changes |= not results.same(before, envs.obs)
            self._check_bounds(envs, outcome.next_obs)
            self._check_bounds(envs, envs.obs)
        if not episodes:
            self.report.notes.append(f"No episode ended in {self.steps:,} steps. Check with more steps.")
        elif overwritten and changes and envs.mode == AutoresetMode.SAME_STEP:
            self.report.faults.append(
                "each last observation equals the next episode's first: the reset overwrites its array before the "
                "vector environment copies it. Return a new array from step()"
            )

    def _resumes(self, state: State, actions: list[np.ndarray], outcomes: list[StepResult]) -> bool:
        with self._open(self.recipe) as envs:
            if not envs.restore(state):
                return False
            for action, expected in zip(actions, outcomes, strict=True):
                if not results.same(envs.step(action)[:4], expected[:4]):
                    return False
        return True

    def _check_bounds(self, envs: VectorEnvAdapter, obs: Nest) -> None:
        parts = dict(nest.named_leaves(spaces.leaf_spaces(envs.envs.single_observation_space), "the observation"))
        for name, leaf in nest.named_leaves(obs, "the observation"):
            array = nest.to_numpy(leaf)
            low, high = spaces.bounds(parts[name])
            outside = (array < low) | (array > high)
            if outside.any() and name not in self.reported_out_of_bounds:
                self.reported_out_of_bounds.add(name)
                self.report.faults.append(f"{first_entry(name, array, outside)}, outside its space {parts[name]}")

    def probe_directly(self) -> None:
        """Bypass the adapter, to see whether the environment reuses its arrays, and how it really resets."""
        recipe = self.recipe.in_process()
        try:
            opened, is_declared = self._open(recipe), True
        except simulators.UndeclaredAutoresetError:  # `run_and_resume` has reported it. Any mode serves to watch.
            opened, is_declared = self._open(replace(recipe, autoreset="next_step")), False
        with opened as envs:
            policy = self._policy(envs)
            self.report.reuses_arrays = self._reuses_arrays(envs, policy)
            taken = envs.mode.name.lower()
            # A library's adapter knows the mode.
            known = type(envs.envs) in simulators.STOCK or isinstance(envs.envs, LibrarySimulator)
            seen = taken if known else self._detect_autoreset(envs, policy)
        self.report.autoreset = seen
        if seen is not None and not is_declared:
            self.report.faults.append(f"it behaves as {seen}. Set env.autoreset={seen}")
        elif seen not in (None, taken):
            self.report.faults.append(f"it is taken as {taken}, but behaves as {seen}. Set env.autoreset={seen}")

    def _reuses_arrays(self, envs: VectorEnvAdapter, policy: Callable[[Nest], np.ndarray]) -> bool:
        action = policy(envs.reset(self._seeds(envs)))
        inner = envs.envs.unwrapped
        stock = type(envs.envs) in simulators.STOCK  # We build these with `copy=False`.
        if not stock and self._overwrites(self._restart(envs), lambda: envs.envs.step(_as_input(envs, action))):
            return True
        if not isinstance(inner, SyncVectorEnv):
            return False
        first = inner.envs[0]
        obs, _ = first.reset(seed=self._seeds(envs)[0])
        return self._overwrites(obs, lambda: first.step(action[0]))

    def _overwrites(self, obs: Nest, step: Callable[[], object]) -> bool:
        before = nest.copy(obs)
        step()
        return not results.same(before, obs)

    def _detect_autoreset(self, envs: VectorEnvAdapter, policy: Callable[[Nest], np.ndarray]) -> str | None:
        """Detect the autoreset mode: step to the first episode's end and once more, without resetting."""
        faults = self.report.faults
        obs = self._restart(envs)
        for _ in range(self.steps):
            obs, _, terminated, truncated, info = results.unpack_step(envs.envs.step(_as_input(envs, policy(obs))))
            ended = _ended(envs, terminated, truncated)
            if ended.any():
                break
        else:
            return None
        if any(key in info for key in FINAL_OBS):
            return "same_step"
        if envs.mode == AutoresetMode.DISABLED:
            before = envs.patch.untransformed(nest.copy(obs))
            after = envs.patch.untransformed(envs.envs.reset(options={"reset_mask": ended.copy()})[0])
            check_masked_reset(after, nest.where(ended, after, before))
            return "disabled"
        _, reward, terminated, truncated, _ = envs.envs.step(_as_input(envs, policy(obs)))
        if _ended(envs, terminated, truncated)[ended].all():
            return "disabled"
        if envs.patch.pays(nest.to_numpy(reward))[ended].any():
            if envs.device is None:  # For a tensor simulator, the adapter has reported it.
                faults.append("it seems to reset within the step, but gives no info['final_obs']")
            return "same_step"
        if envs.device is None:
            return "next_step"
        self.report.notes.append("The step after an end paid 0. If that is a reset step, set env.autoreset=next_step.")
        return None

    def _open(self, recipe: EnvRecipe) -> AbstractContextManager[VectorEnvAdapter]:
        if self.simulator:
            return nullcontext(self.simulator)
        return self._closed_later(VectorEnvAdapter(recipe, self.num_envs, for_training=False, seed=self.seed))

    def _closed_later(self, envs: VectorEnvAdapter) -> AbstractContextManager[VectorEnvAdapter]:
        if not envs.batched:
            return closing(envs)
        self.simulator = self.cleanup.enter_context(closing(envs))
        return nullcontext(envs)

    def _seeds(self, envs: VectorEnvAdapter) -> list[int]:
        return seeds.for_envs(envs.num_envs, self.seed, 0, seeds.TRAIN, 0)

    def _restart(self, envs: VectorEnvAdapter) -> Nest:
        return envs.envs.reset(seed=simulators.seed_argument(envs.envs, self._seeds(envs)))[0]

    def _policy(self, envs: VectorEnvAdapter) -> Callable[[Nest], np.ndarray]:
        space = copy.deepcopy(envs.action_space)
        space.seed(self.seed)
        batch = batch_space(space, envs.num_envs)

        def policy(obs: Nest) -> np.ndarray:
            if isinstance(obs, dict) and "action_mask" in obs:
                return np.stack([spaces.sample(space, mask) for mask in nest.to_numpy(obs["action_mask"])])
            return np.asarray(batch.sample())

        return policy


def _as_input(envs: VectorEnvAdapter, action: np.ndarray) -> np.ndarray | Tensor:
    return nest.to_device(action, envs.action_device) if envs.action_device else action


def _ended(envs: VectorEnvAdapter, terminated: object, truncated: object) -> np.ndarray:
    flag = partial(convert, shape=(envs.num_envs,), dtype=BOOL)
    return np.asarray(ends(flag("terminated", terminated), flag("truncated", truncated)))
