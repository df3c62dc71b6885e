"""Steps environments in this process: the collector, and the source that opens, saves and lends its environments."""

import contextlib
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs, nest, transfer
from rl_data.batch import VECTOR_REWARD
from rl_data.collect import evaluation
from rl_data.collect.envs import VectorEnvAdapter
from rl_data.collect.envs.agent_groups import Reports
from rl_data.collect.envs.screen import Screen
from rl_data.collect.envs.tensors import SimulatorStep
from rl_data.collect.multiagent.collector import MultiAgentCollector, MultiAgentOptions
from rl_data.collect.reward_streams import RewardStreams
from rl_data.collect.seeds import OPPONENTS, TRAIN, derive, for_envs, generators_kept
from rl_data.collect.task import Task
from rl_data.nest import Nest
from rl_data.protocols import Array, Episodes, Experience, Log, Policy, Seconds, Seeds, Sink, State, StepResult
from rl_data.settings import SettingError
from rl_data.transfer import PendingRead

_NOT_RESTORED = (
    "The environments could not be restored by replaying their actions. Their open episodes are truncated, so this "
    "run differs from one that never stopped."
)
_SPACES = ("observation_space", "action_space", "single_observation_space", "single_action_space")
# The action, the extras and the next state, each `[num_envs, ...]` and ours. On an accelerator also the initial state,
# since asking whether an episode has ended would wait.
_Choice = tuple[Array, dict[str, Nest], Nest, Nest]


class _Carried(NamedTuple):
    """What a step takes from the one before, each `[num_envs, ...]`."""

    obs: Nest
    state: Nest
    lives: Nest


class Collector:
    """Has an agent act in `envs`, for training or for evaluation. Call `reset` or `restore` first.

    With a simulator on an accelerator, a step is the graph "act", the simulator's own step, and the graph "record".
    A simulator that is capturable joins all three in the graph "step". Where one is refused, those inside it remain.

    Args:
        info_keys: the entries of `info` that become extras.
        life_key: the entry of `info` whose fall terminates.
        seconds: takes the time spent.

    Attributes:
        match: if the environments have several agents, it chooses the actions and makes the steps of each group.
    """

    def __init__(
        self,
        envs: VectorEnvAdapter,
        rules: MultiAgentOptions,
        payments: RewardStreams | None = None,
        info_keys: Sequence[str] = (),
        life_key: str | None = None,
        seconds: Seconds | None = None,
    ) -> None:
        self.envs = envs
        self.rules = rules
        self.payments = payments
        self.info_keys = info_keys
        self.life_key = life_key
        self.seconds = defaultdict(float) if seconds is None else seconds
        space = envs.observation_space
        self.match = MultiAgentCollector(envs.num_envs, space, rules, payments) if isinstance(space, Reports) else None
        self.state: Nest = None
        self.lives: Nest = None
        self.is_on_accelerator = False
        self._booked_at = 0.0

    def reset(self, actor: Policy, seeds: Sequence[int]) -> None:
        """Begin new episodes."""
        self._begin(actor)
        self.envs.reset(seeds)
        self._go_on_with(np.zeros(self.envs.num_envs, np.float32))

    def step(self, actor: Policy, explore: bool) -> Experience:
        """Act once in every environment."""
        envs = self.envs
        self._booked_at = started = perf_counter()
        if self.is_on_accelerator:
            carried = _Carried(envs.obs, self.state, self.lives)
            choice, returned, log = self._simulate(actor, explore, carried)
            experience, (envs.obs, self.state, self.lives) = self._conclude(actor, carried, choice, returned)
            return experience._replace(log={**experience.log, **log})
        obs = envs.obs
        if self.match is None:
            choice = _choose(actor, obs, self.state, explore, envs.device)
            action = choice[0]
        else:
            action = self.match.choose(actor, obs, explore)
        acted = perf_counter()
        outcome = envs.step(action)
        self.seconds["acting"] += acted - started
        self.seconds["environment"] += perf_counter() - acted
        if self.match is not None:
            return self.match.conclude(action, outcome)
        experience, self.state, self.lives = self._experience(actor, obs, self.lives, choice, outcome)
        return experience

    def record(self, actor: Policy, sink: Sink) -> None:
        """On an accelerator: give `sink` an exploring `step`, within the graphs that make it."""
        carried = _Carried(self.envs.obs, self.state, self.lives)
        self._booked_at = perf_counter()
        if self.envs.capturable_simulator is None:
            carried = self._act_and_record(actor, sink, carried)
        else:
            carried = graphs.run("step", self._whole_step, actor, sink, carried, key=self)
            self._book("environment")
        self.envs.obs, self.state, self.lives = carried

    def state_dict(self) -> State:
        """The open episodes."""
        match = {} if self.match is None else {"match": self.match.state_dict()}
        return {"envs": self.envs.state_dict(), "state": self.state, "lives": self.lives, **match}

    def restore(self, saved: State, actor: Policy) -> bool:
        """The inverse of `state_dict`. False if the episodes cannot go on, and so need a `reset`."""
        if self.match is not None:
            self.match.load_pool(saved["match"], actor)
        if not self.envs.restore(saved["envs"]):
            return False
        self._begin(actor, saved)
        self._go_on_with(saved["lives"])
        return True

    def _begin(self, actor: Policy, saved: State | None = None) -> None:
        if self.match is not None:
            self.match.begin(actor, saved and saved["match"])
            return
        self.state = actor.initial_state(self.envs.num_envs)
        if saved:
            self.state = nest.apply(lambda like, leaf: leaf.to(like, copy=True), self.state, saved["state"])

    def _go_on_with(self, lives: Array) -> None:
        device = self.envs.device
        self.lives = transfer.beside(lives, device)
        self.is_on_accelerator = self.match is None and device is not None and device.type != "cpu"

    def _whole_step(self, actor: Policy, sink: Sink, carried: _Carried) -> _Carried:
        graphs.requires(actor.module)
        graphs.uses(self.envs.capturable_simulator, ignore=_SPACES)
        return self._act_and_record(actor, sink, carried)

    def _act_and_record(self, actor: Policy, sink: Sink, carried: _Carried) -> _Carried:
        choice, returned, log = self._simulate(actor, True, carried)
        sink.log(log)
        carried = graphs.run("record", self._record, actor, sink, carried, choice, returned, key=self)
        self._book("drawing")
        return carried

    def _simulate(self, actor: Policy, explore: bool, carried: _Carried) -> tuple[_Choice, SimulatorStep, Log]:
        assert self.envs.tensors is not None
        inputs = actor, carried.obs, carried.state, explore, self.envs.tensors.screen
        choice, action = graphs.run("act" if explore else "evaluate", _choose_and_check, *inputs, key=_choose_and_check)
        self._book("acting")
        returned, log = self.envs.simulate(action)
        self._book("environment")
        return choice, returned, log

    def _record(
        self, actor: Policy, sink: Sink, carried: _Carried, choice: _Choice, returned: SimulatorStep
    ) -> _Carried:
        experience, carried = self._conclude(actor, carried, choice, returned)
        sink.add(experience)
        return carried

    def _conclude(
        self, actor: Policy, carried: _Carried, choice: _Choice, returned: SimulatorStep
    ) -> tuple[Experience, _Carried]:
        tensors = self.envs.tensors
        assert tensors is not None
        outcome, obs = graphs.run("check", tensors.outcome, carried.obs, returned, key=tensors)
        experience, state, lives = self._experience(actor, carried.obs, carried.lives, choice, outcome)
        return experience, _Carried(obs, state, lives)

    def _experience(
        self, actor: Policy, obs: Nest, lives: Nest, choice: _Choice, outcome: StepResult
    ) -> tuple[Experience, Nest, Nest]:
        """One agent's step, and the recurrent state and the lives for its next."""
        action, extras, state, initial_state = choice
        next_obs, reward, terminated, truncated, active, info, success, log = outcome
        paid = None
        if self.payments and (info or self.payments.streams):
            paid = self.payments(actor, obs, action, extras, outcome)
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
                actor.restart(state, starting) if initial_state is None else nest.where(starting, initial_state, state)
            )
        lanes = None if active is None else np.where(active, np.arange(len(active)), -1)
        if action.dtype is not self.envs.actions.dtype:
            action = self.envs.actions.stored(action)
        step = lanes, obs, action, reward, next_obs, terminated, truncated, extras
        return Experience(*step, game_over, success, log, paid), state, lives

    def _book(self, part: str) -> None:
        now = perf_counter()
        self.seconds[part] += now - self._booked_at
        self._booked_at = now


class Source:
    """Where one rank's steps come from. This class takes them when asked; its subclasses, in a thread or in actors.

    While no environments are open, `saved` stands for them, so a checkpoint after the fit is whole.
    """

    lag: int | None = None  # By how many updates the weights that acted last round were behind. None: they never are.

    def __init__(self, task: Task, seconds: Seconds) -> None:
        self.task = task
        self.seconds = seconds
        self.collector: Collector | None = None
        self.eval_envs: VectorEnvAdapter | None = None
        self.lends = False  # Whether evaluation borrows the collector's environments.
        self.evaluation_cuts_episodes = False  # It borrows them, and they cannot be restored afterwards.
        self.restarted = False  # It has done so since the last step, and new episodes have begun.
        self.checks: list[PendingRead] = []  # Of environments that are closed.
        self.ready: deque[Experience] = deque()  # Taken ahead of time, and not yet asked for.
        self.saved: State | None = None  # Empty: there were episodes, but they cannot go on.
        self.whole = True  # False in mid-step, when the environments are in no state to be saved.

    def collect(self, actor: Policy, steps: int, sink: Sink) -> Iterator[Experience | None]:
        """The next `steps` vector steps. None stands for one that a graph has already given to `sink`."""
        assert self.collector is not None
        for _ in range(steps):
            if self.ready:
                yield self.ready.popleft()
            elif self.restarted or not self.collector.is_on_accelerator:
                yield self.step(actor)
            else:
                self.whole = False
                self.collector.record(actor, sink)
                self.whole = True
                yield None

    def step(self, actor: Policy) -> Experience:
        """Explore once in every environment."""
        assert self.collector is not None
        self.whole = False
        experience = self.collector.step(actor, explore=True)
        if self.restarted:
            experience = experience._replace(restarted=True)
        self.restarted = False
        self.whole = True
        return experience

    def upcoming_obs(self) -> Nest:
        """What the environments will act on next, `[num_envs, ...]`.

        None if that is not known here: with several agents, with Ray actors, or while a reset step is still to come.
        """
        if self.collector is None or self.collector.match is not None:
            return None
        if self.ready:
            return self.ready[0].obs if self.ready[0].lanes is None else None
        return None if self.collector.envs.awaits_reset_step else self.collector.envs.obs

    def expect(self, actor: Policy, steps: int, updates_done: int) -> None:
        """`steps` more will be asked for after this round's updates. A subclass may start on them now."""

    def evaluate(self, actor: Policy, episodes: int, seeds: Seeds) -> list[Episodes]:
        """Play greedy episodes, on environments of their own that stay open for the next time, or on borrowed ones."""
        envs = self._open_evaluation(actor)
        own_seeds = seeds(envs.num_seeds)
        collector = Collector(envs, self.task.rules, self.task.payments)
        with contextlib.nullcontext() if envs is self.eval_envs else self._lent(envs, actor, own_seeds[0]):
            return [evaluation.play(collector, actor, episodes, own_seeds, self.task.eval_max_steps)]

    def deferred(self) -> list[PendingRead]:
        """The environments' checks that were put off. One that fails comes again, so its steps are never saved."""
        return self.checks if self.collector is None else self.checks + self.collector.envs.deferred()

    def open(self, actor: Policy, seeds: Seeds) -> bool:
        """Build the environments. True if saved episodes go on in them, and False if new ones begin."""
        task = self.task
        self.whole = False
        if self.eval_envs is not None and self.eval_envs.batched and task.eval_recipe is task.recipe:
            self.eval_envs.close()  # From an evaluation before the fit.
            self.eval_envs = None
        envs = task.training_envs()
        self.collector = collector = Collector(
            envs, task.rules, task.payments, task.info_keys, task.life_key, self.seconds
        )
        self.lends = envs.batched and task.eval_recipe is task.recipe
        if task.evaluates:
            self._open_evaluation(actor)  # Now, so that a fault in them shows at once.
        self.evaluation_cuts_episodes = self.lends and envs.saver is None
        if collector.match is not None:
            collector.match.seat_league(derive(task.seed, task.rank, OPPONENTS))
        saved = self.saved
        restored = bool(saved and collector.restore(saved, actor))
        self.restarted = False
        if saved and restored:
            self.restarted = saved["restarted"]
            # Only a simulator's steps hold tensors, which a checkpoint may have moved.
            self.ready.extend(map(_from_plain, nest.apply(partial(_moved, envs.device), saved["ready"])))
        else:
            if saved is not None:
                warnings.warn(_NOT_RESTORED, stacklevel=1)
            collector.reset(actor, seeds(envs.num_seeds))
        self.saved = None
        self.whole = True
        return restored

    def restart(self, actor: Policy, seeds: Seeds) -> None:
        """Give up the open episodes, and begin new ones in the same environments."""
        assert self.collector is not None
        self.collector.reset(actor, seeds(self.collector.envs.num_seeds))
        self.restarted = True

    def state_dict(self) -> State | None:
        """The open episodes. None before the first step."""
        if self.collector is None:
            return self.saved
        if not self.whole:
            return self.saved or {}
        return {**self.collector.state_dict(), "ready": list(map(_to_plain, self.ready)), "restarted": self.restarted}

    def load_state_dict(self, state: State | None) -> None:
        """Have the next `open` go on from `state`."""
        self.close()
        self.saved = state
        self.checks = []

    def close(self) -> None:
        """Release all environments, keeping what `state_dict` needs."""
        with contextlib.ExitStack() as closing:
            if self.eval_envs is not None:
                closing.callback(self.eval_envs.close)
                self.eval_envs = None
            if self.collector is None:
                return
            closing.callback(self.collector.envs.close)
            self.checks = self.checks + self.collector.envs.deferred()
            saved: State | None = {}  # It stays so if a worker has died.
            try:
                saved = self.state_dict()
            finally:
                self.saved = saved
                self.collector = None
                self.ready.clear()

    def _open_evaluation(self, actor: Policy) -> VectorEnvAdapter:
        training = None if self.collector is None else self.collector.envs
        if training is not None and self.lends:
            return training
        if self.eval_envs is None:
            try:
                with generators_kept(actor.device):
                    self.eval_envs = self.task.evaluation_envs()
            except Exception as error:
                # Nothing but this failure says that an environment allows only one of itself.
                if training is None or self.task.eval_recipe is not self.task.recipe or isinstance(error, SettingError):
                    raise
                message = f"A second env could not be built ({error!r}), so evaluation borrows the training one."
                warnings.warn(message, stacklevel=1)
                self.lends = True
                return training
        return self.eval_envs

    @contextlib.contextmanager
    def _lent(self, envs: VectorEnvAdapter, actor: Policy, seed: int) -> Iterator[None]:
        """Afterwards a simulator that saves itself goes on where it was. In any other, new episodes begin."""
        before = envs.state_dict() if envs.saver else None
        self.whole = False
        yield
        with generators_kept(actor.device), actor.inference():
            if before is None or not envs.restore(before):
                self.restart(actor, lambda count: for_envs(count, seed, 0, TRAIN, 0))
        self.whole = True


def _choose(actor: Policy, obs: Nest, state: Nest, explore: bool, device: torch.device | None) -> _Choice:
    action, extras, next_state = actor.act(obs, state, explore)
    if state is not None:
        extras |= {"state": state, "next_state": next_state}
    if not extras and device is None and type(action) is Tensor and action.dtype in (torch.int64, torch.float32):
        return np.array(action.numpy(force=True), order="C"), extras, next_state, None
    action, extras = transfer.beside((action, extras), device)
    return action, extras, next_state, None


def _choose_and_check(actor: Policy, obs: Nest, state: Nest, explore: bool, screen: Screen) -> tuple[_Choice, Tensor]:
    """Also gives the action that the simulator gets."""
    action, extras, next_state, _ = _choose(actor, obs, state, explore, screen.device)
    initial_state = None if state is None else actor.initial_state(screen.rows[0])
    return (action, extras, next_state, initial_state), screen.action(nest.to_device(action, screen.device))


def _to_plain(experience: Experience) -> State:
    groups = {name: _to_plain(steps) for name, steps in (experience.groups or {}).items()}
    return {**experience._asdict(), "log": dict(experience.log), "groups": groups or None}


def _from_plain(fields: State) -> Experience:
    groups = fields["groups"] and {name: _from_plain(steps) for name, steps in fields["groups"].items()}
    return Experience(**{**fields, "groups": groups})


def _moved(device: torch.device | None, leaf: object) -> object:
    return nest.to_device(leaf, device) if device and isinstance(leaf, Tensor) else leaf
