"""`Collector`: one step of acting, from the policy's action to an `Experience`."""

from collections import defaultdict
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs, nest, transfer
from rl_data.batch import VECTOR_REWARD
from rl_data.collect.envs import VectorEnvAdapter
from rl_data.collect.envs.actions import Actions
from rl_data.collect.envs.agent_groups import Reports
from rl_data.collect.envs.tensors import SimulatorStep
from rl_data.collect.multiagent.collector import MultiAgentCollector, MultiAgentOptions
from rl_data.collect.reward_streams import RewardStreams
from rl_data.nest import Nest
from rl_data.protocols import Array, Experience, Log, Policy, Seconds, Sink, State, StepResult
from rl_data.settings import SettingError

_SPACES = ("observation_space", "action_space", "single_observation_space", "single_action_space")
# (action, extras, next state, initial state), each `[num_envs, ...]`. The initial state is None except on a GPU, where
# it is computed at every step because checking whether any episode has ended would force a sync.
_Choice = tuple[Array, dict[str, Nest], Nest, Nest]


class _Carry(NamedTuple):
    """What one step passes on to the next, each `[num_envs, ...]`."""

    obs: Nest
    state: Nest
    lives: Nest


class Collector:
    """Lets a policy act in `envs`, one vector step at a time, for training or evaluation.

    Call `reset` or `restore` first. With a simulator on a GPU, a step has three parts: the CUDA graph "act", the
    simulator's own step, and the graph "record". If the simulator is capturable, the graph "step" holds all three. If
    an outer graph cannot be captured, the graphs inside it still are.

    Args:
        info_keys: the entries of `info` that are stored as extras.
        life_key: an entry of `info`. A step at which it decreases is stored as terminated.
        seconds: the time spent on each part of a step is added here.

    Attributes:
        multi_agent: for a multi-agent environment, it chooses the actions and builds each group's transitions.
        state: the policy's recurrent state, `[num_envs, ...]`, or None.
        lives: the latest value of `life_key`, `[num_envs]`.
    """

    def __init__(
        self,
        envs: VectorEnvAdapter,
        multi_agent_options: MultiAgentOptions,
        reward_streams: RewardStreams | None = None,
        info_keys: Sequence[str] = (),
        life_key: str | None = None,
        seconds: Seconds | None = None,
    ) -> None:
        self.envs = envs
        self.multi_agent_options = multi_agent_options
        self.reward_streams = reward_streams
        self.info_keys = info_keys
        self.life_key = life_key
        self.seconds = defaultdict(float) if seconds is None else seconds
        space = envs.observation_space
        self.multi_agent = (
            MultiAgentCollector(envs.num_envs, space, multi_agent_options, reward_streams)
            if isinstance(space, Reports)
            else None
        )
        self.state: Nest = None
        self.lives: Nest = None
        self.is_on_accelerator = False
        self._timed_at = 0.0

    def reset(self, policy: Policy, seeds: Sequence[int]) -> None:
        """Start a new episode in every environment."""
        self._init_policy_state(policy)
        self.envs.reset(seeds)
        self._set_lives(np.zeros(self.envs.num_envs, np.float32))

    def step(self, policy: Policy, explore: bool) -> Experience:
        """Act once in every environment."""
        envs = self.envs
        self._timed_at = started = perf_counter()
        if self.is_on_accelerator:
            carry = _Carry(envs.obs, self.state, self.lives)
            choice, returned, log = self._simulate(policy, explore, carry)
            experience, (envs.obs, self.state, self.lives) = self._finish_step(policy, carry, choice, returned)
            return experience._replace(log={**experience.log, **log})
        obs = envs.obs
        if self.multi_agent is None:
            choice = _choose(policy, obs, self.state, explore, envs.device)
            action = choice[0]
        else:
            action = self.multi_agent.choose(policy, obs, explore)
        acted = perf_counter()
        outcome = envs.step(action)
        self.seconds["acting"] += acted - started
        self.seconds["environment"] += perf_counter() - acted
        if self.multi_agent is not None:
            return self.multi_agent.finish_step(action, outcome)
        experience, self.state, self.lives = self._experience(policy, obs, self.lives, choice, outcome)
        return experience

    def record(self, policy: Policy, sink: Sink) -> None:
        """Take an exploring step on a GPU, and store it in `sink` from inside the step's CUDA graphs."""
        carry = _Carry(self.envs.obs, self.state, self.lives)
        self._timed_at = perf_counter()
        if self.envs.capturable_simulator is None:
            carry = self._act_and_record(policy, sink, carry)
        else:
            carry = graphs.run("step", self._whole_step, policy, sink, carry, key=self)
            self._add_time("environment")
        self.envs.obs, self.state, self.lives = carry

    def state_dict(self) -> State:
        """What a resume needs to continue the open episodes."""
        multi_agent = {} if self.multi_agent is None else {"match": self.multi_agent.state_dict()}
        return {"envs": self.envs.state_dict(), "state": self.state, "lives": self.lives, **multi_agent}

    def restore(self, saved: State, policy: Policy) -> bool:
        """The inverse of `state_dict`. Returns False if the episodes cannot be continued: then call `reset`."""
        if self.multi_agent is not None:
            self.multi_agent.load_pool(saved["match"], policy)
        if not self.envs.restore(saved["envs"]):
            return False
        self._init_policy_state(policy, saved)
        self._set_lives(saved["lives"])
        return True

    def _init_policy_state(self, policy: Policy, saved: State | None = None) -> None:
        if self.multi_agent is not None:
            self.multi_agent.begin(policy, saved and saved["match"])
            return
        self.state = policy.initial_state(self.envs.num_envs)
        if saved:
            self.state = nest.apply(lambda like, leaf: leaf.to(like, copy=True), self.state, saved["state"])

    def _set_lives(self, lives: Array) -> None:
        device = self.envs.device
        self.lives = transfer.copied_to(lives, device)
        self.is_on_accelerator = self.multi_agent is None and device is not None and device.type != "cpu"

    def _whole_step(self, policy: Policy, sink: Sink, carry: _Carry) -> _Carry:
        graphs.requires(policy.module)
        graphs.uses(self.envs.capturable_simulator, ignore=_SPACES)
        return self._act_and_record(policy, sink, carry)

    def _act_and_record(self, policy: Policy, sink: Sink, carry: _Carry) -> _Carry:
        choice, returned, log = self._simulate(policy, True, carry)
        sink.log(log)
        carry = graphs.run("record", self._record, policy, sink, carry, choice, returned, key=self)
        self._add_time("drawing")
        return carry

    def _simulate(self, policy: Policy, explore: bool, carry: _Carry) -> tuple[_Choice, SimulatorStep, Log]:
        assert self.envs.tensors is not None
        inputs = policy, carry.obs, carry.state, explore, self.envs.actions, self.envs.tensors.device
        choice, action = graphs.run("act" if explore else "evaluate", _choose_and_check, *inputs, key=_choose_and_check)
        self._add_time("acting")
        returned, log = self.envs.simulate(action)
        self._add_time("environment")
        return choice, returned, log

    def _record(self, policy: Policy, sink: Sink, carry: _Carry, choice: _Choice, returned: SimulatorStep) -> _Carry:
        experience, carry = self._finish_step(policy, carry, choice, returned)
        sink.add(experience)
        return carry

    def _finish_step(
        self, policy: Policy, carry: _Carry, choice: _Choice, returned: SimulatorStep
    ) -> tuple[Experience, _Carry]:
        tensors = self.envs.tensors
        assert tensors is not None
        outcome, obs = graphs.run("check", tensors.outcome, carry.obs, returned, key=tensors)
        experience, state, lives = self._experience(policy, carry.obs, carry.lives, choice, outcome)
        return experience, _Carry(obs, state, lives)

    def _experience(
        self, policy: Policy, obs: Nest, lives: Nest, choice: _Choice, outcome: StepResult
    ) -> tuple[Experience, Nest, Nest]:
        """A single agent's transition, followed by the recurrent state and the lives for its next step."""
        action, extras, state, initial_state = choice
        next_obs, reward, terminated, truncated, active, info, success, log, last_info = outcome
        paid = None
        if self.reward_streams and (info or self.reward_streams.streams):
            paid = self.reward_streams(policy, obs, action, extras, outcome, self.envs.validator)
        game_over = terminated | truncated
        if self.life_key:
            terminated = terminated | (info[self.life_key] < lives)
            lives = info[self.life_key] * ~game_over
        for key in self.info_keys:
            if key in extras:
                raise SettingError(f"both act() and info_keys give {key!r}")
            extras[key] = info[key]
        if VECTOR_REWARD in info:
            extras[VECTOR_REWARD] = info[VECTOR_REWARD]
        if state is not None:
            starting = terminated | truncated if active is None else terminated | truncated | ~active
            state = (
                policy.restart(state, starting) if initial_state is None else nest.where(starting, initial_state, state)
            )
        lanes = None if active is None else np.where(active, np.arange(len(active)), -1)
        if action.dtype is not self.envs.actions.dtype:
            action = self.envs.actions.stored(action)
        step = lanes, obs, action, reward, next_obs, terminated, truncated, extras
        return Experience(*step, game_over, success, log, paid, last_info=last_info), state, lives

    def _add_time(self, part: str) -> None:
        """Add the time since the last call to `seconds[part]`."""
        now = perf_counter()
        self.seconds[part] += now - self._timed_at
        self._timed_at = now


def _choose(policy: Policy, obs: Nest, state: Nest, explore: bool, device: torch.device | None) -> _Choice:
    """Call the policy, and copy its action and extras to `device`. With None, they become NumPy arrays."""
    action, extras, next_state = policy.act(obs, state, explore)
    if state is not None and policy.stores_state:
        extras |= {"state": state, "next_state": next_state}
    if not extras and device is None and type(action) is Tensor and action.dtype in (torch.int64, torch.float32):
        return np.array(action.numpy(force=True), order="C"), extras, next_state, None
    action, extras = transfer.copied_to((action, extras), device)
    return action, extras, next_state, None


def _choose_and_check(
    policy: Policy, obs: Nest, state: Nest, explore: bool, actions: Actions, device: torch.device
) -> tuple[_Choice, Tensor]:
    """`_choose`, and the validated copy of the action that the simulator gets."""
    action, extras, next_state, _ = _choose(policy, obs, state, explore, device)
    initial_state = None if state is None else policy.initial_state(actions.shape[0])
    return (action, extras, next_state, initial_state), actions.take_tensor(nest.to_device(action, device))
