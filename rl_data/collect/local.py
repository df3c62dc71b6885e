"""The source that steps environments in this process, when asked."""

import contextlib
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np
from gymnasium.spaces import Box

from rl_data import nest, transfer
from rl_data.boundary import ends
from rl_data.collect import evaluation
from rl_data.collect.envs import EnvRecipe, Stepper
from rl_data.collect.envs.stepper import SUCCESS_KEYS
from rl_data.collect.seeds import generators_kept
from rl_data.collect.stopwatch import Stopwatch
from rl_data.nest import Nest
from rl_data.protocols import Actor, Envs, Episodes, Experience, Progress, Seeds, State
from rl_data.settings import SettingError

# Stored under these names, an entry would be taken for a field of the step or of the batch.
_OWN_FIELDS = ("action", "log_prob", "value", "weight", "state", "next_state", "returns", "discount", "span")


@dataclass
class Task:
    """Which environments a source steps, and what it takes from them. `RLDataModule` describes the fields."""

    recipe: EnvRecipe
    eval_recipe: EnvRecipe
    num_envs: int
    evaluates: bool  # during the fit
    eval_episodes: int
    eval_max_steps: int
    info_keys: Sequence[str]
    life_key: str | None

    def __post_init__(self) -> None:
        for key in self.info_keys:
            if key in _OWN_FIELDS:
                raise SettingError(
                    f"info_keys names {key!r}, which would replace the batch's own {key}. Give that entry another "
                    "name, in the environment or in a wrapper"
                )


class LocalSource:
    """A `Source`. While no environments are open, `saved` stands for them, so a checkpoint after the fit is whole."""

    lag: int | None = None

    def __init__(self, task: Task, stopwatch: Stopwatch) -> None:
        self.task = task
        self.stopwatch = stopwatch
        self.envs: Envs | None = None
        self.eval_envs: Envs | None = None
        self.state: Nest = None
        self.lives = np.zeros(task.num_envs)
        self.ready: deque[Experience] = deque()  # Taken ahead of time, and not yet asked for.
        self.saved: State | None = None  # Empty: there were episodes, but they cannot go on.
        self.whole = True  # False in mid-step, when the environments are in no state to be saved.

    def collect(self, actor: Actor, steps: int) -> Iterator[Experience]:
        """The next `steps` vector steps."""
        for _ in range(steps):
            yield self.ready.popleft() if self.ready else self.step(actor)

    def step(self, actor: Actor) -> Experience:
        """Act once in every environment."""
        assert self.envs is not None
        self.whole = False
        obs = self.envs.obs
        started = perf_counter()
        chosen, extras, next_state = actor.act(obs, self.state, explore=True)
        if self.state is not None:
            extras |= {"state": self.state, "next_state": next_state}
        action, extras = transfer.download((chosen, extras))
        acted = self.stopwatch.add("acting", started)
        outcome = self.envs.step(action)
        self.stopwatch.add("environment", acted)

        game_over = ends(outcome.terminated, outcome.truncated)
        terminated = outcome.terminated
        if self.task.life_key:
            lives = outcome.info[self.task.life_key]
            terminated = terminated | (lives < self.lives)
            self.lives = lives * ~game_over
        for key in self.task.info_keys:
            if key in extras:
                raise SettingError(f"both act() and info_keys give {key!r}")
            extras[key] = outcome.info[key]
        if self.state is not None:
            ended = ends(terminated, outcome.truncated)
            self.state = actor.restart(next_state, ended if outcome.active is None else ended | ~outcome.active)
        if action.dtype.kind == "f" and not isinstance(self.envs.action_space, Box):
            action = action.astype(self.envs.action_space.dtype)  # Whole numbers, as `step` has checked.
        self.whole = True
        return Experience(
            lanes=None if outcome.active is None else np.where(outcome.active, np.arange(len(action)), -1),
            obs=obs,
            action=action,
            reward=outcome.reward,
            next_obs=outcome.next_obs,
            terminated=terminated,
            truncated=outcome.truncated,
            extras=extras,
            game_over=game_over,
            success=outcome.success,
        )

    def expect(self, actor: Actor, steps: int, progress: Progress) -> None:
        """Steps wait until they are asked for, and so are taken with the newest weights."""

    def evaluate(self, actor: Actor, episodes: int, seeds: Seeds) -> Episodes:
        """Play greedy episodes on environments of their own, which stay open for the next time."""
        envs = self._open_evaluation(actor)
        return evaluation.play(actor, envs, episodes, seeds(envs.num_envs), self.task.eval_max_steps)

    def open(self, actor: Actor, seeds: Seeds) -> bool:
        """Build the environments. True if saved episodes go on in them, and False if new ones begin."""
        task = self.task
        self.whole = False
        self.envs = Stepper(task.recipe, task.num_envs, info_keys=task.info_keys, life_key=task.life_key)
        if task.evaluates:
            self._open_evaluation(actor)  # Now, so that a fault in them shows at once.
        self.state = actor.initial_state(task.num_envs)
        self.lives = np.zeros(task.num_envs)
        restored = self.saved is not None and self._restore(self.envs, self.saved)
        if not restored:
            self.envs.reset(seeds(task.num_envs))
        self.saved = None
        self.whole = True
        return restored

    def state_dict(self) -> State | None:
        """The open episodes. None before the first step."""
        if self.envs is None:
            return self.saved
        if not self.whole:
            return self.saved or {}
        ready = [experience._asdict() for experience in self.ready]
        return {"envs": self.envs.state_dict(), "state": self.state, "lives": self.lives, "ready": ready}

    def load_state_dict(self, state: State | None) -> None:
        """Have the next `open` go on from `state`."""
        self.close()
        self.saved = state

    def close(self) -> None:
        """Release all environments, keeping what `state_dict` needs."""
        with contextlib.ExitStack() as closing:
            if self.eval_envs is not None:
                closing.callback(self.eval_envs.close)
                self.eval_envs = None
            if self.envs is None:
                return
            closing.callback(self.envs.close)
            saved: State | None = {}  # It stays so if a worker has died.
            try:
                saved = self.state_dict()
            finally:
                self.saved = saved
                self.envs = None
                self.ready.clear()

    def _open_evaluation(self, actor: Actor) -> Envs:
        task = self.task
        if self.eval_envs is None:
            num_envs = min(task.num_envs, task.eval_episodes)
            with generators_kept(actor.device):
                self.eval_envs = Stepper(task.eval_recipe, num_envs, exact=False, info_keys=SUCCESS_KEYS)
        return self.eval_envs

    def _restore(self, envs: Envs, saved: State) -> bool:
        if not saved or not envs.restore(saved["envs"]):
            warnings.warn(
                "The environments could not be restored by replaying their actions. Their open episodes are "
                "truncated, so this run differs from one that never stopped.",
                stacklevel=1,
            )
            return False
        self.state = nest.apply(lambda like, leaf: leaf.to(like, copy=True), self.state, saved["state"])
        self.lives = saved["lives"].copy()
        self.ready.extend(Experience(**fields) for fields in saved["ready"])
        return True
