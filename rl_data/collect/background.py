"""The source that collects the next round in a thread, while the last one is learned from."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

from rl_data.collect.collector import Source
from rl_data.collect.task import Task
from rl_data.protocols import Episodes, Experience, Policy, Seconds, Seeds, Sink, State
from rl_data.transfer import PendingRead, SideStream


class BackgroundSource(Source):
    """Never more than one round ahead, which bounds the lag and keeps the ratio of updates to steps."""

    def __init__(self, task: Task, seconds: Seconds) -> None:
        super().__init__(task, seconds)
        self.earlier_checks: list[PendingRead] = []  # Those whose tensors existed when the thread last rested.
        self.worker: _Worker | None = None
        self.copied_at: int | None = None
        self.stopping = False

    def open(self, actor: Policy, seeds: Seeds) -> bool:
        """Also start the thread, with a copy of the agent."""
        restored = super().open(actor, seeds)
        self.worker = _Worker(actor.copy())
        self.copied_at = None
        self.stopping = False
        return restored

    def collect(self, actor: Policy, steps: int, sink: Sink) -> Iterator[Experience | None]:
        """The steps that the thread took, and then any more that are wanted."""
        self._wait()
        return super().collect(actor, steps, sink)

    def expect(self, actor: Policy, steps: int, updates_done: int) -> None:
        """Have the thread collect until `steps` vector steps are ready, with the agent's present weights."""
        assert self.worker is not None
        self._wait()
        self.lag = 0 if self.copied_at is None else updates_done - self.copied_at
        self.copied_at = updates_done
        self.worker.actor.module.load_state_dict(actor.module.state_dict())
        self.earlier_checks = super().deferred()
        self.worker.queue.follow_caller()
        self.worker.job = self.worker.thread.submit(self._fill, self.worker, steps)

    def evaluate(self, actor: Policy, episodes: int, seeds: Seeds) -> list[Episodes]:
        """Beside the thread, unless it has to borrow the thread's environments."""
        if self.eval_envs is None:
            self._wait()
        return super().evaluate(actor, episodes, seeds)

    def deferred(self) -> list[PendingRead]:
        """While the thread is collecting, only the checks of the rounds before."""
        busy = self.worker is not None and self.worker.job is not None
        return self.earlier_checks if busy else super().deferred()

    def state_dict(self) -> State | None:
        """The open episodes and the steps that are ready, once the thread has ended its round."""
        self._wait()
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
        """Return once the thread is idle. Its steps, and any error, are taken over when they would have been."""
        if self.worker is not None and self.worker.job is not None:
            wait([self.worker.job])

    def _wait(self) -> None:
        """Raises whatever the collection raised."""
        if self.worker is None or self.worker.job is None:
            return
        job = self.worker.job
        self.worker.job = None
        job.result()
        self.worker.queue.lead_caller((tuple(self.ready), [check.values for check in super().deferred()]))

    def _fill(self, worker: "_Worker", steps: int) -> None:
        with worker.queue.entered(), worker.actor.inference():
            while len(self.ready) < steps and not self.stopping:
                self.ready.append(self.step(worker.actor))


class _Worker:
    def __init__(self, actor: Policy) -> None:
        self.actor = actor
        self.queue = SideStream(actor.device)  # Or reading an action back would wait for the queued updates.
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="collector")
        self.job: Future[None] | None = None
