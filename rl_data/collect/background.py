"""`background=true`: a thread collects the next round while the learner trains on the last one."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from typing import Any

from rl_data.collect.config import CollectorConfig
from rl_data.collect.envs.calls import EnvCall
from rl_data.collect.source import CALL_DURING_STEP, Source
from rl_data.protocols import Episodes, Experience, Policy, PolicyCopy, Seconds, Seeds, Sink, State
from rl_data.settings import SettingError
from rl_data.transfer import PendingRead, SideStream

_THREAD_NAME = "collector"


class BackgroundSource(Source):
    """Collects at most one round ahead, which bounds the policy lag and keeps the ratio of updates to steps."""

    def __init__(self, task: CollectorConfig, seconds: Seconds) -> None:
        super().__init__(task, seconds)
        self.earlier_checks: list[PendingRead] = []  # Device checks from before the thread's current job.
        self.worker: _CollectorThread | None = None
        self.weights_version: int | None = None  # `updates_done` when the thread's agent got its weights.
        self.stopping = False

    def open(self, policy: Policy, seeds: Seeds) -> bool:
        """Build the environments, and start the thread with a copy of the agent."""
        restored = super().open(policy, seeds)
        self.worker = _CollectorThread(policy.copy())
        self.weights_version = None
        self.stopping = False
        return restored

    def collect(self, policy: Policy, steps: int, sink: Sink) -> Iterator[Experience | None]:
        """Return the steps that the thread has collected. Any that are missing are taken in the calling thread."""
        self._finish_job()
        return super().collect(policy, steps, sink)

    def expect(self, policy: Policy, steps: int, updates_done: int) -> None:
        """Have the thread collect until `steps` vector steps are ready, with the agent's present weights."""
        assert self.worker is not None
        self._finish_job()
        self.lag = 0 if self.weights_version is None else updates_done - self.weights_version
        self.weights_version = updates_done
        self.worker.policy.refresh()
        self.earlier_checks = super().pending_reads()
        self.worker.stream.follow_caller()
        self.worker.job = self.worker.thread.submit(self._collect_ahead, self.worker, steps)

    def evaluate(self, policy: Policy, episodes: int, seeds: Seeds) -> list[Episodes]:
        """Evaluate while the thread collects. Waits for the thread first if there are no evaluation environments."""
        if self.eval_envs is None:
            self._finish_job()
        with self.worker.policy.original_acting() if self.worker else nullcontext():
            return super().evaluate(policy, episodes, seeds)

    def call_envs(self, call: EnvCall) -> list[Any]:
        """Wait for the thread first, so the call takes effect after the steps that it is collecting."""
        if threading.current_thread().name.startswith(_THREAD_NAME):
            raise SettingError(CALL_DURING_STEP)
        self._finish_job()
        return super().call_envs(call)

    def pending_reads(self) -> list[PendingRead]:
        """The pending device checks. While the thread is collecting, only those of earlier rounds."""
        busy = self.worker is not None and self.worker.job is not None
        return self.earlier_checks if busy else super().pending_reads()

    def state_dict(self) -> State | None:
        """Wait for the thread, and return the open episodes and the steps collected ahead."""
        self._finish_job()
        return super().state_dict()

    def close(self) -> None:
        """Stop the thread after its present step."""
        self.stopping = True
        if self.worker is not None:
            self.worker.thread.shutdown()
        try:
            super().close()
        finally:
            self.worker = None

    def wait(self) -> None:
        """Block until the thread is idle. Its steps, and any error, are left for the next `collect`."""
        if self.worker is not None and self.worker.job is not None:
            wait([self.worker.job])

    def _finish_job(self) -> None:
        """Wait for the thread's job, raise its error if it had one, and sync the caller's GPU stream with its own."""
        if self.worker is None or self.worker.job is None:
            return
        job = self.worker.job
        self.worker.job = None
        job.result()
        self.worker.stream.lead_caller((tuple(self.prefetched), [check.values for check in super().pending_reads()]))

    def _collect_ahead(self, worker: "_CollectorThread", steps: int) -> None:
        with worker.stream.entered(), worker.policy.inference():
            while len(self.prefetched) < steps and not self.stopping:
                self.prefetched.append(self.step(worker.policy))


class _CollectorThread:
    """The thread, with its copy of the agent, its GPU stream and its current job."""

    def __init__(self, policy: PolicyCopy) -> None:
        self.policy = policy
        self.stream = SideStream(policy.device)  # On the learner's stream, reading actions would wait for updates.
        self.thread = ThreadPoolExecutor(1, thread_name_prefix=_THREAD_NAME)
        self.job: Future[None] | None = None
