"""`Source`: opens, steps, saves and closes the environments of one rank."""

import contextlib
import warnings
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rl_data import nest
from rl_data.collect import evaluation
from rl_data.collect.collector import Collector
from rl_data.collect.config import CollectorConfig
from rl_data.collect.envs import VectorEnvAdapter
from rl_data.collect.envs.calls import EnvCall
from rl_data.collect.seeds import OPPONENTS, TRAIN, derive, for_envs, generators_kept
from rl_data.nest import Nest
from rl_data.protocols import Episodes, Experience, Policy, Seconds, Seeds, Sink, State
from rl_data.settings import SettingError
from rl_data.transfer import PendingRead

CALL_DURING_STEP = "call_envs cannot be used during a step, as from act(). Call it from on_episodes or another hook"
_SECOND_ENV = (
    "Evaluation's environments were being built while training's are open. If env allows only one instance, set "
    "eval.every=0 to evaluate after training, or env.vector=async to give each instance a process."
)
_NOT_RESTORED = (
    "The environments could not be restored by replaying their actions. Their open episodes are truncated, so this "
    "run differs from one that never stopped."
)


class Source:
    """Supplies one rank's steps, and owns its training and evaluation environments.

    This class steps the environments on demand. Its subclasses step them in a thread, or in Ray actors.

    Attributes:
        lag: how many updates old the weights were that acted in the last round. None if they are always current.
        eval_borrows_envs: evaluation has no environments of its own, and uses those of training.
        evaluation_cuts_episodes: it borrows them, and their state cannot be restored afterwards.
        restarted: new episodes have begun since the last step, so the buffer must cut the open ones.
        pending_checks: the unread error flags of environments that have been closed.
        prefetched: steps that were collected ahead of time.
        saved: the state of the environments while they are closed, so that a checkpoint after the fit is complete.
            An empty dict means that there were episodes, but that they cannot be continued.
        between_steps: False during a step, when the environments cannot be saved.
        calls: every call that `call_envs` has made or queued, which a resume repeats.
    """

    lag: int | None = None

    def __init__(self, task: CollectorConfig, seconds: Seconds) -> None:
        self.task = task
        self.seconds = seconds
        self.collector: Collector | None = None
        self.eval_envs: VectorEnvAdapter | None = None
        self.eval_borrows_envs = False
        self.evaluation_cuts_episodes = False
        self.restarted = False
        self.pending_checks: list[PendingRead] = []
        self.prefetched: deque[Experience] = deque()
        self.calls: list[EnvCall] = []
        self.saved: State | None = None
        self.between_steps = True

    def collect(self, policy: Policy, steps: int, sink: Sink) -> Iterator[Experience | None]:
        """Yield the next `steps` vector steps. None stands for one that a CUDA graph has already stored in `sink`."""
        assert self.collector is not None
        for _ in range(steps):
            if self.prefetched:
                yield self.prefetched.popleft()
            elif self.restarted or not self.collector.is_on_accelerator:
                yield self.step(policy)
            else:
                self.between_steps = False
                self.collector.record(policy, sink)
                self.between_steps = True
                yield None

    def step(self, policy: Policy) -> Experience:
        """Take one exploring step in every environment."""
        assert self.collector is not None
        self.between_steps = False
        experience = self.collector.step(policy, explore=True)
        if self.restarted:
            experience = experience._replace(restarted=True)
        self.restarted = False
        self.between_steps = True
        return experience

    def call_envs(self, call: EnvCall) -> list[Any]:
        """Make `call` on the training environments, and return their results. While they are closed, queue it."""
        if self.collector is not None and not self.between_steps:
            raise SettingError(CALL_DURING_STEP)
        self.calls.append(call)
        try:
            return [] if self.collector is None else self.collector.envs.make_calls()
        except Exception:
            self.calls.pop()
            raise

    def upcoming_obs(self) -> Nest:
        """What the environments will act on next, `[num_envs, ...]`.

        None if that is not known here: with several agents, with Ray actors, or while a reset step is still to come.
        """
        if self.collector is None or self.collector.multi_agent is not None:
            return None
        if self.prefetched:
            return self.prefetched[0].obs if self.prefetched[0].lanes is None else None
        return None if self.collector.envs.awaits_reset_step else self.collector.envs.obs

    def expect(self, policy: Policy, steps: int, updates_done: int) -> None:
        """Announce that `steps` more are needed after this round's updates. A subclass may start collecting them."""

    def evaluate(self, policy: Policy, episodes: int, seeds: Seeds) -> list[Episodes]:
        """Play evaluation episodes. Evaluation's own environments stay open for the next call."""
        envs = self._open_evaluation(policy)
        own_seeds = seeds(envs.num_seeds)
        collector = Collector(envs, self.task.multi_agent_options, self.task.reward_streams)
        with contextlib.nullcontext() if envs is self.eval_envs else self._borrowed(envs, policy, own_seeds[0]):
            limit, explore = self.task.eval_max_steps, self.task.eval_explore
            return [evaluation.play(collector, policy, episodes, own_seeds, limit, explore=explore)]

    def pending_reads(self) -> list[PendingRead]:
        """The environments' unread error flags. A set flag raises at every read, so bad steps are never saved."""
        return (
            self.pending_checks if self.collector is None else self.pending_checks + self.collector.envs.pending_reads()
        )

    def open(self, policy: Policy, seeds: Seeds) -> bool:
        """Build the environments. Returns True if saved episodes continue, and False if new ones begin."""
        task = self.task
        self.between_steps = False
        if self.eval_envs is not None and self.eval_envs.batched and task.eval_recipe is task.recipe:
            self.eval_envs.close()  # Left from an evaluation before the fit. Only one simulator may be open.
            self.eval_envs = None
        envs = task.training_envs()
        envs.calls = self.calls
        self.collector = collector = Collector(
            envs, task.multi_agent_options, task.reward_streams, task.info_keys, task.life_key, self.seconds
        )
        self.eval_borrows_envs = envs.batched and task.eval_recipe is task.recipe
        if task.evaluates:
            self._open_evaluation(policy)  # Early, so that an error in them comes before any training.
        self.evaluation_cuts_episodes = self.eval_borrows_envs and envs.saver is None
        if collector.multi_agent is not None:
            collector.multi_agent.start_self_play(derive(task.seed, task.rank, OPPONENTS))
        saved = self.saved
        restored = bool(saved and collector.restore(saved, policy))
        self.restarted = False
        if saved and restored:
            envs.make_calls()
            self.restarted = saved["restarted"]
            # A simulator's steps hold tensors, which the checkpoint may have loaded on another device.
            self.prefetched.extend(map(_from_plain, nest.apply(partial(_moved, envs.device), saved["ready"])))
        else:
            if saved is not None:
                warnings.warn(_NOT_RESTORED, stacklevel=1)
            collector.reset(policy, seeds(envs.num_seeds))
        self.saved = None
        self.between_steps = True
        return restored

    def restart(self, policy: Policy, seeds: Seeds) -> None:
        """Abandon the open episodes, and start new ones in the same environments."""
        assert self.collector is not None
        self.collector.reset(policy, seeds(self.collector.envs.num_seeds))
        self.restarted = True

    def state_dict(self) -> State | None:
        """What a resume needs to continue the open episodes. None before the first `open`."""
        if self.collector is None:
            return self.saved
        if not self.between_steps:
            return self.saved or {}
        return {
            **self.collector.state_dict(),
            "ready": list(map(_to_plain, self.prefetched)),
            "restarted": self.restarted,
        }

    def load_state_dict(self, state: State | None) -> None:
        """Make the next `open` continue from `state`."""
        self.close()
        self.saved = state
        self.pending_checks = []

    def close(self) -> None:
        """Close all environments. `state_dict` still works afterwards."""
        with contextlib.ExitStack() as closing:
            if self.eval_envs is not None:
                closing.callback(self.eval_envs.close)
                self.eval_envs = None
            if self.collector is None:
                return
            closing.callback(self.collector.envs.close)
            self.pending_checks = self.pending_checks + self.collector.envs.pending_reads()
            saved: State | None = {}  # This value stays if a dead worker makes `state_dict` raise.
            try:
                saved = self.state_dict()
            finally:
                self.saved = saved
                self.collector = None
                self.prefetched.clear()

    def end_training(self) -> None:
        """Close the training environments if evaluation has yet to build its own, as env may allow one instance."""
        if self.collector is not None and self.eval_envs is None and (self.calls or not self.eval_borrows_envs):
            self.close()

    def _open_evaluation(self, policy: Policy) -> VectorEnvAdapter:
        training = None if self.collector is None else self.collector.envs
        if self.calls:  # The calls must not change what evaluation measures.
            self.eval_borrows_envs = False
        if training is not None and self.eval_borrows_envs:
            return training
        if self.eval_envs is None:
            try:
                with generators_kept(policy.device):
                    self.eval_envs = self.task.evaluation_envs()
            except Exception as error:
                if training is not None:
                    error.add_note(_SECOND_ENV)
                raise
        return self.eval_envs

    @contextlib.contextmanager
    def _borrowed(self, envs: VectorEnvAdapter, policy: Policy, seed: int) -> Iterator[None]:
        """Around an evaluation on the training environments: restore them afterwards, or else start new episodes."""
        before = envs.state_dict() if envs.saver else None
        self.between_steps = False
        yield
        with generators_kept(policy.device), policy.inference():
            if before is None or not envs.restore(before):
                self.restart(policy, lambda count: for_envs(count, seed, 0, TRAIN, 0))
        self.between_steps = True


def _to_plain(experience: Experience) -> State:
    groups = {name: _to_plain(steps) for name, steps in (experience.groups or {}).items()}
    return {**experience._asdict(), "log": dict(experience.log), "groups": groups or None}


def _from_plain(fields: State) -> Experience:
    groups = fields["groups"] and {name: _from_plain(steps) for name, steps in fields["groups"].items()}
    return Experience(**{**fields, "groups": groups})


def _moved(device: torch.device | None, leaf: object) -> object:
    return nest.to_device(leaf, device) if device and isinstance(leaf, Tensor) else leaf
