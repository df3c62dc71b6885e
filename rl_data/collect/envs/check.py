"""`check_env`: steps an environment briefly with random actions, and reports what training would meet."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from rl_data import nest, transfer
from rl_data.boundary import ends
from rl_data.collect import seeds, spaces
from rl_data.collect.envs import intake, simulators
from rl_data.collect.envs.adapter import VectorEnvAdapter
from rl_data.collect.envs.agent_groups import Reports
from rl_data.collect.envs.info import FINAL_OBS
from rl_data.collect.envs.intake import EnvError
from rl_data.collect.envs.libraries import LibrarySimulator
from rl_data.collect.envs.recipe import MAX_ENVS, EnvRecipe
from rl_data.collect.envs.simulator_adapter import check_masked_reset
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
        autoreset: how it was seen to reset: `next_step`, `same_step` or `disabled`. None if that could not be seen.
        reuses_arrays: whether a step overwrites the observation that the call before it returned.
        exact_resume: whether a restored environment went on as the saved one did. None if a fault came first.
        faults: what would stop a run, or make its rows wrong.
        notes: what is worth knowing, including the warnings that a run would give.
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

    One vector is open at a time. A batched simulator is built again only to try a replay.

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
    with checker.kept:
        with checker.noting():
            checker.run_and_resume()
        with checker.noting():
            checker.watch_unchecked()
    return checker.report


class _Checker:
    def __init__(self, recipe: EnvRecipe, num_envs: int, steps: int, seed: int, info_keys: Sequence[str]) -> None:
        self.recipe = recipe
        self.num_envs = num_envs
        self.steps = steps
        self.seed = seed
        self.info_keys = info_keys
        self.report = EnvReport()
        self.outside: set[str] = set()
        self.simulator: VectorEnvAdapter | None = None  # A batched one, which stays open in `kept`.
        self.kept = ExitStack()

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Refusals become faults, and warnings become notes."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                yield
            except EnvError as error:
                self.report.faults = list(dict.fromkeys([*self.report.faults, str(error)]))
        own = [str(warning.message) for warning in caught if "WARN:" not in str(warning.message)]  # Not Gymnasium's.
        self.report.notes = list(dict.fromkeys([*self.report.notes, *own]))

    def run_and_resume(self) -> None:
        """Step as training does, save, go on, and see whether a restored environment goes on in the same way."""
        num_envs = self.recipe.probe(self.num_envs, self.seed, copies=self.num_envs)[0]
        with self._held(VectorEnvAdapter(self.recipe, num_envs, info_keys=self.info_keys, seed=self.seed)) as stepper:
            if isinstance(stepper.observation_space, Reports):
                raise SettingError("this check is for one agent. For several, use pettingzoo.test's api_test")
            policy = self._policy(stepper)
            self._check_bounds(stepper, stepper.reset(self._seeds(stepper)))
            self._run(stepper, policy)
            self.report.faults += stepper.columns.absences()
            state = copy.deepcopy(stepper.state_dict())
            actions = []
            outcomes = []
            for _ in range(min(self.steps, STEPS_AFTER_RESUME)):
                actions.append(policy(stepper.obs))
                outcomes.append(stepper.step(actions[-1]))
        self.report.exact_resume = self._resumes(state, actions, outcomes)
        if not (stepper.replayable or stepper.saver):
            self.report.notes.append(
                "This simulator cannot be replayed, so a resume truncates its open episodes. One with the methods "
                "state_dict and load_state_dict resumes exactly."
            )
        elif stepper.saver and not self.report.exact_resume:
            self.report.notes.append("state_dict() leaves out something that later steps depend on.")
        elif not self.report.exact_resume:
            self.report.notes.append(
                "The same seed and actions give other steps, so a resume cannot be exact. Draw all randomness from "
                "self.np_random, after super().reset(seed=seed)."
            )

    def _run(self, stepper: VectorEnvAdapter, policy: Callable[[Nest], np.ndarray]) -> None:
        episodes = 0
        overwritten = True  # So far, each last observation equals the next episode's first.
        changes = False
        for _ in range(self.steps):
            before = stepper.obs
            outcome = stepper.step(policy(before))
            transfer.sync_pending(stepper.deferred())
            ended = ends(outcome.terminated, outcome.truncated)
            episodes += int(ended.sum())
            overwritten &= intake.same(outcome.next_obs, stepper.obs)
            changes |= not intake.same(before, stepper.obs)
            self._check_bounds(stepper, outcome.next_obs)
            self._check_bounds(stepper, stepper.obs)
        if not episodes:
            self.report.notes.append(f"No episode ended in {self.steps:,} steps. Check with more steps.")
        elif overwritten and changes and stepper.mode == AutoresetMode.SAME_STEP:
            self.report.faults.append(
                "each last observation equals the next episode's first: the reset overwrites its array before the "
                "vector environment copies it. Return a new array from step()"
            )

    def _resumes(self, state: State, actions: list[np.ndarray], outcomes: list[StepResult]) -> bool:
        with self._open(self.recipe) as stepper:
            if not stepper.restore(state):
                return False
            for action, expected in zip(actions, outcomes, strict=True):
                if not intake.same(stepper.step(action)[:4], expected[:4]):
                    return False
        return True

    def _check_bounds(self, stepper: VectorEnvAdapter, obs: Nest) -> None:
        parts = dict(nest.named_leaves(spaces.leaf_spaces(stepper.envs.single_observation_space), "the observation"))
        for name, leaf in nest.named_leaves(obs, "the observation"):
            array = nest.to_numpy(leaf)
            low, high = spaces.bounds(parts[name])
            outside = (array < low) | (array > high)
            if outside.any() and name not in self.outside:
                self.outside.add(name)
                self.report.faults.append(
                    f"{intake.first_entry(name, array, outside)}, outside its space {parts[name]}"
                )

    def watch_unchecked(self) -> None:
        """Call the environment itself, to see what the stepper hides: its arrays, and how it resets."""
        recipe = self.recipe.in_process()
        try:
            opened, is_declared = self._open(recipe), True
        except simulators.UndeclaredAutoresetError:  # `run_and_resume` has reported it. Any mode serves to watch.
            opened, is_declared = self._open(replace(recipe, autoreset="next_step")), False
        with opened as stepper:
            policy = self._policy(stepper)
            self.report.reuses_arrays = self._reuses_arrays(stepper, policy)
            taken = stepper.mode.name.lower()
            # The adapter of a library knows its mode.
            known = type(stepper.envs) in simulators.STOCK or isinstance(stepper.envs, LibrarySimulator)
            seen = taken if known else self._watch_reset(stepper, policy)
        self.report.autoreset = seen
        if seen is not None and not is_declared:
            self.report.faults.append(f"it behaves as {seen}. Set env.autoreset={seen}")
        elif seen not in (None, taken):
            self.report.faults.append(f"it is taken as {taken}, but behaves as {seen}. Set env.autoreset={seen}")

    def _reuses_arrays(self, stepper: VectorEnvAdapter, policy: Callable[[Nest], np.ndarray]) -> bool:
        action = policy(stepper.reset(self._seeds(stepper)))
        inner = stepper.envs.unwrapped
        stock = type(stepper.envs) in simulators.STOCK  # They reuse arrays at our own request.
        if not stock and self._overwrites(self._restart(stepper), lambda: stepper.envs.step(_for(stepper, action))):
            return True
        if not isinstance(inner, SyncVectorEnv):
            return False
        first = inner.envs[0]
        obs, _ = first.reset(seed=self._seeds(stepper)[0])
        return self._overwrites(obs, lambda: first.step(action[0]))

    def _overwrites(self, obs: Nest, step: Callable[[], object]) -> bool:
        before = nest.copy(obs)
        step()
        return not intake.same(before, obs)

    def _watch_reset(self, stepper: VectorEnvAdapter, policy: Callable[[Nest], np.ndarray]) -> str | None:
        """Step to the first episode's end and once more, without resetting anything."""
        faults = self.report.faults
        obs = self._restart(stepper)
        for _ in range(self.steps):
            obs, _, terminated, truncated, info = intake.unpack_step(stepper.envs.step(_for(stepper, policy(obs))))
            ended = _ended(stepper, terminated, truncated)
            if ended.any():
                break
        else:
            return None
        if any(key in info for key in FINAL_OBS):
            return "same_step"
        if stepper.mode == AutoresetMode.DISABLED:
            before = nest.copy(obs)
            after, _ = stepper.envs.reset(options={"reset_mask": ended.copy()})
            check_masked_reset(after, nest.where(ended, after, before))
            return "disabled"
        _, reward, terminated, truncated, _ = stepper.envs.step(_for(stepper, policy(obs)))
        if _ended(stepper, terminated, truncated)[ended].all():
            return "disabled"
        if stepper.patch.pays(nest.to_numpy(reward))[ended].any():
            if stepper.device is None:  # Tensor steps do without, and have said so.
                faults.append("it seems to reset within the step, but gives no info['final_obs']")
            return "same_step"
        if stepper.device is None:
            return "next_step"
        self.report.notes.append("The step after an end paid 0. If that is a reset step, set env.autoreset=next_step.")
        return None

    def _open(self, recipe: EnvRecipe) -> AbstractContextManager[VectorEnvAdapter]:
        if self.simulator:
            return nullcontext(self.simulator)
        return self._held(VectorEnvAdapter(recipe, self.num_envs, exact=False, seed=self.seed))

    def _held(self, stepper: VectorEnvAdapter) -> AbstractContextManager[VectorEnvAdapter]:
        if not stepper.batched:
            return closing(stepper)
        self.simulator = self.kept.enter_context(closing(stepper))
        return nullcontext(stepper)

    def _seeds(self, stepper: VectorEnvAdapter) -> list[int]:
        return seeds.for_envs(stepper.num_envs, self.seed, 0, seeds.TRAIN, 0)

    def _restart(self, stepper: VectorEnvAdapter) -> Nest:
        return stepper.envs.reset(seed=simulators.seed_argument(stepper.envs, self._seeds(stepper)))[0]

    def _policy(self, stepper: VectorEnvAdapter) -> Callable[[Nest], np.ndarray]:
        space = copy.deepcopy(stepper.action_space)
        space.seed(self.seed)
        batch = batch_space(space, stepper.num_envs)

        def policy(obs: Nest) -> np.ndarray:
            if isinstance(obs, dict) and "action_mask" in obs:
                return np.stack([spaces.sample(space, mask) for mask in nest.to_numpy(obs["action_mask"])])
            return np.asarray(batch.sample())

        return policy


def _for(stepper: VectorEnvAdapter, action: np.ndarray) -> np.ndarray | Tensor:
    return nest.to_device(action, stepper.action_device) if stepper.action_device else action


def _ended(stepper: VectorEnvAdapter, terminated: object, truncated: object) -> np.ndarray:
    flag = partial(intake.fit, shape=(stepper.num_envs,), dtype=intake.BOOL)
    return np.asarray(ends(flag("terminated", terminated), flag("truncated", truncated)))
