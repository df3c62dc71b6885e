"""`VectorEnvAdapter`: steps any vector environment in one way, whatever its library and its autoreset mode."""

import contextlib
import copy
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torch import Tensor

from rl_data import graphs, nest, transfer
from rl_data.batch import VECTOR_REWARD
from rl_data.collect import spaces
from rl_data.collect.envs import results, simulators
from rl_data.collect.envs.actions import Actions
from rl_data.collect.envs.agent_groups import Reports
from rl_data.collect.envs.calls import BEFORE_RESET, QUEUED, EnvCall
from rl_data.collect.envs.info import (
    FINAL_INFO,
    FINAL_OBS,
    SUCCESS_KEYS,
    Defaults,
    Info,
    InfoColumns,
    InfoMerger,
    info_row,
)
from rl_data.collect.envs.lane import ActionLog, Lane, SerialLanes
from rl_data.collect.envs.patch import VectorEnvPatch
from rl_data.collect.envs.pool import WorkerPool
from rl_data.collect.envs.recipe import EnvRecipe, close
from rl_data.collect.envs.simulator_adapter import SimulatorAdapter, check_masked_reset
from rl_data.collect.envs.tensors import FinalObs, SimulatorStep, TensorSteps
from rl_data.conversion import MAX_FLOAT32, NO_LIMITS, DataError
from rl_data.nest import Nest
from rl_data.protocols import Array, Log, State, StepResult
from rl_data.settings import SettingError
from rl_data.transfer import PendingRead
from rl_data.validator import REWARD, Validator, with_legal_action

__all__ = ["SUCCESS_KEYS", "VectorEnvAdapter"]
_SET_THE_MODE = "Set env.autoreset to its real mode, which `rl-data check` shows"


class VectorEnvAdapter:
    """Gymnasium's vector environments and batched simulators behind one interface.

    `step` validates what the environments return, starts new episodes where needed, and gives each step's true next
    observation. `state_dict` and `restore` let a resumed run continue the open episodes.

    Args:
        for_training: require `num_envs` and `info_keys` exactly as given. With False, as in
            evaluation, a ready vector environment may have another size, and each of `info_keys` is left out of
            `StepResult.info` until it comes as a single number.
        info_keys: the entries of each step's `info` to return in `StepResult.info`.
        life_key: another such entry, which every step must have.
        defaults: more such entries, each with its value for the steps that lack it. They are never left out.
        seed, rank: passed to an environment factory that has such parameters.
        keeps_last_info: fill `StepResult.last_info`.

    Attributes:
        envs: the vector environment.
        observation_space, action_space: of one environment.
        obs: the observations to act on next, `[num_envs, ...]`. They are never changed in place.
        num_seeds: how many seeds `reset` uses: one, or one for each environment.
        mode: the autoreset mode that `envs` is stepped in.
        batched: whether `envs` is a batched simulator.
        device: the device of a simulator whose steps stay tensors, or None for NumPy steps. `reset` sets it.
        tensors: with a `device`, it turns the simulator's results into a `StepResult`.
        action_device: the device on which the environments want their actions, or None for NumPy arrays.
        replayable: whether a resume can restore the environments by repeating their actions.
        saver: the simulator, if it can save and load its own state. It then needs no replay.
        calls: the run's calls of the environments' methods. `reset` and `restore` make those that are still missing.
    """

    def __init__(
        self,
        recipe: EnvRecipe,
        num_envs: int,
        for_training: bool = True,
        info_keys: Sequence[str] = (),
        life_key: str | None = None,
        defaults: Defaults | None = None,
        seed: int = 0,
        rank: int = 0,
        keeps_last_info: bool = False,
    ) -> None:
        self.keeps_last_info = keeps_last_info
        self.calls: list[EnvCall] = []
        self.recipe = recipe
        self.for_training = for_training
        self.defaults = defaults or {}
        self.info_keys = list(dict.fromkeys([*info_keys, *self.defaults, *([life_key] if life_key else [])]))
        self._build = partial(recipe.build, for_training=for_training, seed=seed, rank=rank)
        self.life_key = life_key
        self._open(num_envs)

    def _open(self, num_envs: int) -> None:
        """Build the environments, and find out how to step them."""
        self.envs = envs = self._build(num_envs)
        self.num_envs: int = envs.num_envs
        self.observation_space = envs.single_observation_space
        self.action_space = cast(spaces.ArraySpace, envs.single_action_space)  # The recipe has checked it.
        batched = envs if isinstance(envs, SimulatorAdapter) else None
        with contextlib.ExitStack() as closing:
            closing.callback(close, envs)
            # A vector wrapper may read any entry of `info`, so under one all entries are kept.
            keeps_all = self.keeps_last_info or type(envs) not in simulators.STOCK
            self._merger = InfoMerger(self.num_envs, None if keeps_all else self.info_keys)
            self.patch = closing.enter_context(VectorEnvPatch(envs, self._merger))
            autoreset = None if batched else self.recipe.autoreset
            if self.recipe.legacy_defaults:
                self.mode = simulators.legacy_autoreset_mode(envs, autoreset)
                if self.for_training:
                    simulators.warn_of_observation_statistics(envs)
            else:
                self.mode = simulators.autoreset_mode(envs, autoreset)
                simulators.refuse_observation_statistics(envs)
            simulators.warn_of_clipped_scores(envs)
            self._closing = closing.pop_all()
        self._is_atari = simulators.is_instance(envs.unwrapped, simulators.ATARI)
        # These take a seed for each environment, and compute in NumPy even if a wrapper returns tensors.
        self._computes_in_numpy = self._is_atari or isinstance(envs.unwrapped, simulators.STOCK)
        self.num_seeds = self.num_envs if self._computes_in_numpy else 1
        self.batched = batched is not None
        self.saver = batched.saver if batched else None
        self.replayable = batched is None or (batched.replayable and self.saver is None)
        self._is_stock = type(envs) in simulators.STOCK  # Its autoreset mode and its masked resets need no checks.
        self._has_reset_steps = self.mode != AutoresetMode.DISABLED and not _takes_reset_masks(envs, self.mode)
        self._checked_by_lane = type(envs) in (SyncVectorEnv, WorkerPool)  # Each `Lane` checks its own results.
        self._serial = _serial_lanes(envs, self.mode, self._merger)
        self._parts = spaces.leaf_spaces(envs.single_observation_space)
        is_game = isinstance(self.observation_space, Reports)  # Its adapter checks each agent.
        self.validator = Validator(
            limits=NO_LIMITS if is_game else spaces.limits(self.observation_space, self.action_space)
        )
        self.actions = Actions(self.action_space, self.num_envs)
        self.columns = InfoColumns(self.info_keys, self._merger, not self.for_training, self.life_key, self.defaults)
        self._action_log = ActionLog(self.actions.shape, self.actions.dtype)
        self._seeds: list[int] = []
        self._steps = 0  # Since `reset`.
        self._calls_made = 0  # How many of `calls` these environments have had.
        self._reward_totals = np.zeros(self.num_envs)  # Total rewards since `reset`. A replay must reproduce them.
        self._resetting: np.ndarray | None = None  # The rows whose next step is a reset step.
        self.device: torch.device | None = None
        self.tensors: TensorSteps | None = None
        self.action_device: torch.device | None = None
        self._info_before: Info = {}
        self.obs: Nest = None

    def close(self) -> None:
        """Close the environments and their workers. Warns if no step of the run gave one of `info_keys`."""
        self._closing.close()
        if sys.exception() is None:
            self.columns.warn_of_missing()

    def pending_reads(self) -> list[PendingRead]:
        """The error flags of a simulator's steps that have not yet been copied from its GPU."""
        # A NaN observation causes a NaN action, so the observation's error comes first.
        return self.validator.pending_reads() + self.actions.validator.pending_reads()

    def reset(self, seeds: Sequence[int]) -> Nest:
        """Start a new episode in every environment, and return `obs`."""
        self.make_calls()
        self.calls[:] = [call._replace(step=BEFORE_RESET) for call in self.calls]
        return self._start_episodes(seeds)

    def make_calls(self, until: int = QUEUED) -> list[Any]:
        """Make the missing `calls` up to the step `until`. Returns the results of the last one."""
        returned: list[Any] = []
        while self._calls_made < len(self.calls) and (call := self.calls[self._calls_made]).step <= until:
            returned = self.patch.call(call)
            self.calls[self._calls_made] = call._replace(step=min(call.step, self._steps))
            self._calls_made += 1
        return returned

    def _start_episodes(self, seeds: Sequence[int]) -> Nest:
        self._steps = 0
        self._seeds = list(seeds[: self.num_seeds])
        self._reward_totals = np.zeros(self.num_envs)
        self._resetting = None
        obs, info = self._reset(seed=simulators.seed_argument(self.envs, self._seeds))
        on_host = nest.apply(nest.to_numpy, obs)
        self.validator.observation("the observation", on_host)
        self.validator.action_mask(on_host)
        self.columns.start(info)
        self._info_before = info if self._is_atari else {}
        leaf = nest.leaves(obs)[0]
        self.action_device = leaf.device if isinstance(leaf, Tensor) else None
        if (
            self.mode == AutoresetMode.SAME_STEP
            and (self.batched or self.action_device)
            and not self._computes_in_numpy
        ):
            self.device = self.action_device or nest.CPU
            if self.tensors is None:
                keys = {key: self.defaults.get(key) for key in (self.info_keys if self.for_training else self.defaults)}
                self.tensors = TensorSteps(
                    self._parts, self.device, self.validator, self._merger, keys, info, self._final_obs_rule()
                )
                self.actions.move_to(self.device)
            obs = transfer.copied_to(obs, self.device)
        elif self.for_training and not (self.recipe.final_obs or self.recipe.legacy_defaults):
            raise SettingError("env.final_obs=false is only for a batched simulator that resets within the step")
        self.replayable &= self.device in (None, nest.CPU)  # Logging a GPU's actions would force a sync.
        self._action_log.load(np.zeros(0) if self.replayable else None)
        self.obs = obs
        return obs

    def _final_obs_rule(self) -> FinalObs:
        if not self.recipe.final_obs:
            return "ignored"
        # Evaluation stores no steps, so it needs no last observations.
        return "required" if self.for_training and not self.recipe.legacy_defaults else "optional"

    def step(self, action: Array) -> StepResult:
        """Take `action`, `[num_envs, ...]`. Environments whose episode ends start their next one."""
        if self.tensors is None:
            outcome = self._step_arrays(
                self.actions.take(action if type(action) is np.ndarray else nest.to_numpy(action))
            )
            if self.columns.missing:
                self.columns.look_for_missing(int(np.count_nonzero(outcome.terminated | outcome.truncated)))
            return outcome
        returned, log = self.simulate(self.actions.take_tensor(nest.to_device(action, self.tensors.device)))
        outcome, self.obs = self.tensors.outcome(self.obs, returned)
        if self._action_log.data is not None:
            self._reward_totals += nest.to_numpy(outcome.reward)
        return outcome._replace(log={**outcome.log, **log})

    def simulate(self, action: Tensor) -> tuple[SimulatorStep, Log]:
        """Step a simulator that has `tensors` with a validated `action`. Its results are not yet validated."""
        assert self.tensors is not None
        self._steps += 1
        if action.is_cpu:
            self._action_log.append(action.numpy())
        return self.tensors.select(self.envs.step(action if self.action_device else action.numpy()))

    @property
    def awaits_reset_step(self) -> bool:
        """Whether some row of `obs` is an episode's last observation, because the next step is its reset step."""
        return self._resetting is not None

    @property
    def capturable_simulator(self) -> object:
        """The simulator, if a CUDA graph may capture its `step`. Otherwise None."""
        envs = self.envs
        simulator = envs.simulator if type(envs) is SimulatorAdapter and envs.is_plain else None
        return simulator if graphs.is_capturable(simulator) else None

    def _step_arrays(self, action: np.ndarray) -> StepResult:
        """`step` for environments whose results are NumPy arrays. `action` has been validated."""
        self._steps += 1
        self._action_log.append(action)
        serial = self._serial
        obs, reward, terminated, truncated, info = serial.step(action) if serial else self._step_vector(action)
        vector = None
        if (type(info) is dict and info) or self.columns.reward_parts or reward.ndim > 1:
            vector = self.columns.rewards(reward, info, self._resetting)
            reward = reward if vector is None else vector.sum(1)
        ended = terminated | truncated
        any_ended = 1 in ended.tobytes()  # Much quicker than `any`.

        active = None
        if self._resetting is not None:
            if np.count_nonzero(reward[self._resetting]) or np.count_nonzero(ended[self._resetting]):
                self._check_reset_steps(self._resetting, reward, ended)
                reward[self._resetting] = 0
            active = ~self._resetting
            self._resetting = None
        if not float(np.vdot(reward, reward)) < MAX_FLOAT32:
            self.validator.check("the reward", reward, REWARD)
        self._reward_totals += reward

        has_reset = any_ended and self.mode == AutoresetMode.SAME_STEP
        next_obs = self._last_observations(obs, info, ended) if has_reset else obs
        next_obs = self._checked(next_obs, terminated)
        obs = obs if has_reset else next_obs
        requested = (
            self._requested_info(info, active, ended if has_reset else None, terminated) if self.info_keys else {}
        )
        if vector is not None:
            requested[VECTOR_REWARD] = vector.astype(np.float32)
        last_info = self._last_infos(info, ended) if any_ended and self.keeps_last_info else None

        if has_reset:
            self._checked(obs)
        elif any_ended:
            if not self._is_stock:
                self._check_not_reset(obs, info, ended)
            if self._has_reset_steps:
                self._resetting = ended
            else:
                obs = serial.restarted(obs, ended) if serial else self._reset_ended(obs, ended)
                self._checked(obs)
        if type(obs) is dict:
            self.validator.action_mask(obs, None if self._resetting is None else ~self._resetting)
            next_obs = with_legal_action(next_obs, truncated) if any_ended else next_obs
        self.obs = obs
        success = _success(requested) if requested else None
        return StepResult(next_obs, reward, terminated, truncated, active, requested, success, last_info=last_info)

    def _step_vector(self, action: np.ndarray) -> tuple[Nest, np.ndarray, np.ndarray, np.ndarray, Any]:
        result = self.envs.step(action if self.action_device is None else nest.to_device(action, self.action_device))
        if not self._checked_by_lane:
            result = results.convert_step(self._parts, result, self.num_envs)
        obs, reward, terminated, truncated, info = result
        return nest.copy(obs), reward, terminated, truncated, info

    def _reset(self, **arguments: Any) -> tuple[Nest, Info]:
        try:
            result = self.envs.reset(**arguments)
        except TypeError:
            results.check_reset_signature(self.envs)
            raise
        obs, info = results.unpack_reset(result)
        if not self._checked_by_lane:
            obs = results.convert_observation(self._parts, obs, (self.num_envs,))
        return nest.copy(obs), self._merger.joined(info)

    def _reset_ended(self, obs: Nest, ended: np.ndarray) -> Nest:
        """Reset the environments that `ended`, and give `obs` with their first observations."""
        before = self.patch.untransformed(obs)
        after_reset, _ = self._reset(options={"reset_mask": ended.copy()})
        obs = nest.where(ended, after_reset, obs)
        if not self._is_stock:
            self._checked(obs)  # First, because a NaN would also fail the comparison.
            after = self.patch.untransformed(after_reset)
            check_masked_reset(after, nest.where(ended, after, before))
        return obs

    def _checked(self, obs: Nest, terminated: np.ndarray | None = None) -> Nest:
        """`Validator.observation`. Its fast test is repeated here, to save three calls at every step."""
        if type(obs) is np.ndarray and (
            float(np.vdot(obs, obs)) < MAX_FLOAT32 if obs.dtype.kind == "f" else not self.validator.limits.obs
        ):
            return obs
        return self.validator.observation("the observation", obs, terminated)

    def _requested_info(
        self, given: object, active: np.ndarray | None, reset: np.ndarray | None, terminated: np.ndarray
    ) -> dict[str, Nest]:
        """The requested entries of `info`. In the rows that were `reset` within the step, they are the last step's."""
        info = self._merger.joined(given)
        last: Info = {}
        if reset is not None and FINAL_INFO in info:
            last = self._merger.joined(info[FINAL_INFO])
        elif reset is not None and self._is_atari:
            last = simulators.atari_last_info(self._info_before, info, terminated)
        else:
            reset = None  # Without `final_info`, `info` is taken to be the last step's own.
        self._info_before = info if self._is_atari else {}
        return self.columns.take(info, active, reset, last)

    def _last_infos(self, given: object, ended: np.ndarray) -> dict[int, dict[str, Any]]:
        """The last step's whole `info` for each environment that `ended`, by its number."""
        info = self._merger.joined(given)
        last = self._merger.joined(info.get(FINAL_INFO, info))
        return {lane: info_row(last, lane, self.num_envs) for lane in np.flatnonzero(ended).tolist()}

    def _last_observations(self, obs: Nest, given: object, ended: np.ndarray) -> Nest:
        """`obs`, with the episode's true last observation in the rows that a same-step autoreset has overwritten."""
        info = self._merger.joined(given)
        final = next((info[key] for key in FINAL_OBS if key in info), None)
        if final is None:
            raise DataError(
                "env is taken to reset within the step (same_step), but its info has no 'final_obs' at an episode's "
                f"end. {_SET_THE_MODE}"
            )
        if not results.is_listed(final):
            dense = results.convert_observation(self._parts, final, (self.num_envs,), None, "info['final_obs']")
            return nest.apply(lambda leaf, last: nest.where(ended, results.like(leaf, last), leaf), obs, dense)
        return results.with_listed_last(self._parts, obs, final, ended)

    def _check_not_reset(self, obs: Nest, given: object, ended: np.ndarray) -> None:
        """Refuse an environment whose `final_obs` differs from `obs`: it has reset within the step."""
        info = self._merger.joined(given)
        offers_last = any(info.get(key) is not None for key in FINAL_OBS)
        if offers_last and not results.same(obs, self._last_observations(obs, info, ended)):
            raise DataError(
                "env gives an episode's last observation in its info, so it resets within the step, but it is taken "
                f"as {self.mode.name.lower()}. Set env.autoreset=same_step"
            )

    def _check_reset_steps(self, resetting: np.ndarray, reward: np.ndarray, ended: np.ndarray) -> None:
        """Refuse a supposed reset step that gives a reward or ends an episode: the autoreset mode is wrong."""
        pays = resetting & self.patch.pays(reward)
        wrong = pays | (resetting & ended)
        if wrong.any():
            lane = wrong.argmax()
            raise DataError(
                f"env is taken to reset at the step after an episode's end (next_step), but environment {lane} "
                f"{f'paid {reward[lane]:g}' if pays[lane] else 'ended'} in that step. {_SET_THE_MODE}, or "
                "make a reset step give a reward of 0 and no end flag"
            )

    def state_dict(self) -> State:
        """Everything that `restore` needs."""
        return {
            "obs": nest.apply(nest.to_numpy, self.obs),
            "episodes": self.patch.saved_episodes(),
            "seeds": self._seeds,
            "steps": self._steps,
            "actions": self._action_log.actions(),
            "paid": self._reward_totals.copy(),
            "info": self.columns.state_dict(),
            "simulator": copy.deepcopy(self.saver.state_dict()) if self.saver else None,
        }

    def restore(self, state: State) -> bool:
        """Return to a saved state: load the simulator's own, or replay the open episodes, or else the whole run.

        Returns:
            False if no replay reaches the saved `obs`. If one does but other state differs, a warning names that state.
        """
        if self.saver and state["simulator"] is not None:
            self.make_calls(until=BEFORE_RESET)
            self._start_episodes(state["seeds"])
            self.make_calls(until=QUEUED - 1)
            self.saver.load_state_dict(copy.deepcopy(state["simulator"]))
            self.obs = transfer.copied_to(state["obs"], self.device)
            return True
        differences = self._replay_episodes(state)
        if differences != [] and state["actions"] is not None:
            episodes_reach_obs = differences is not None
            differences = self._replay_run(state)
            if differences is None and episodes_reach_obs:
                differences = self._replay_episodes(state)
        if differences:
            warnings.warn(
                "This resume is not exact: replaying the environments' actions did not restore "
                f"{', '.join(differences)}. The run goes on, and may differ from one that never stopped.",
                stacklevel=1,
            )
        if state["info"] is not None:
            self.columns.load_state_dict(state["info"])
        return differences is not None

    def _replay_episodes(self, state: State) -> list[str] | None:
        """Replay the open episodes. Returns the names of what still differs from `state`, or None if `obs` does."""
        episodes = state["episodes"]
        if not self.patch.replays_episodes or not episodes or any(episode["actions"] is None for episode in episodes):
            return None
        self._reopen_if_used()
        # Older checkpoints have no "steps".
        steps = state.get("steps", 0 if state["actions"] is None else len(state["actions"]))
        made = [call for call in self.calls if call.step != QUEUED]
        replays = []
        for episode in episodes:
            start = steps - len(episode["actions"])
            replays.append({**episode, "calls": [call._replace(step=call.step - start) for call in made]})
        self.patch.replay_at_reset(replays)
        self._start_episodes(state["seeds"])
        self._steps, self._calls_made = steps, len(made)
        if not results.same(self.obs, state["obs"]):
            return None
        self._action_log.load(state["actions"])
        self._reward_totals = np.array(state["paid"])
        differences = simulators.running_statistics(self.envs)
        for saved, now in zip(episodes, self.patch.saved_episodes() or (), strict=True):
            differences |= {name for name, mark in saved["marks"].items() if now["marks"].get(name) != mark}
        return sorted(differences)

    def _replay_run(self, state: State) -> list[str] | None:
        """Replay the whole run from its first seeds. Returns the same as `_replay_episodes`."""
        self._reopen_if_used()
        self.make_calls(until=BEFORE_RESET)
        self._start_episodes(state["seeds"])
        for action in state["actions"]:
            self.make_calls(until=self._steps)
            if self.tensors:
                self.step(action)
            else:
                self._step_arrays(action.copy())
        self.make_calls(until=self._steps)
        if not results.same(self.obs, state["obs"]):
            return None
        paid = state["paid"]  # NaN stands for a total that an older checkpoint lacks.
        return [] if (np.isnan(paid) | (paid == self._reward_totals)).all() else ["the rewards"]

    def _reopen_if_used(self) -> None:
        if self.obs is not None:
            self._closing.close()
            self._open(self.num_envs)


def _success(requested: dict[str, Nest]) -> np.ndarray | None:
    """The success flags, bool `[num_envs]`, if one of `SUCCESS_KEYS` was requested and is a single number."""
    for key in SUCCESS_KEYS:
        entry = requested.get(key)
        if isinstance(entry, np.ndarray) and entry.ndim == 1:
            return entry.astype(bool)
    return None


def _serial_lanes(envs: simulators.Vector, mode: AutoresetMode, merger: InfoMerger) -> SerialLanes | None:
    """A faster loop for an unwrapped `SyncVectorEnv` of `Lane`s with array observations. None for any other."""
    if type(envs) is not SyncVectorEnv or mode == AutoresetMode.SAME_STEP:
        return None
    lanes = [env for env in envs.envs if type(env) is Lane]
    dtype = envs.single_observation_space.dtype  # A Dict or a Tuple has none.
    return SerialLanes(lanes, dtype, merger) if len(lanes) == envs.num_envs and dtype is not None else None


def _takes_reset_masks(envs: simulators.Vector, mode: AutoresetMode) -> bool:
    """Whether ended environments can be reset by mask in the next-step mode, which saves the reset step.

    Vector wrappers and native vector classes mishandle the mask. Without shared memory, a worker would reset twice.
    """
    stock = type(envs) is SyncVectorEnv or (type(envs) is AsyncVectorEnv and envs.shared_memory)
    return stock and mode == AutoresetMode.NEXT_STEP
