"""Collects the next round with a copy of the agent while the last one is learned from."""

import copy
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from rl_data.collect.acting import inference
from rl_data.collect.collector import Collector, Record


class Background:
    """Never more than one round ahead, which bounds the lag and keeps the ratio of updates to steps."""

    def __init__(self, collector: Collector, agent: Any, ready: list[Record]) -> None:
        self.collector, self.agent = collector, agent
        self.actor = copy.deepcopy(agent)
        self.actor.trainer = agent.trainer
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="collector")
        self.job: Future[None] | None = None
        self.ready = deque(ready)
        self.stopping = False
        self.copied_at: int | None = None

    def launch(self, steps: int, updates_done: int) -> None:
        """Collect until `steps` vector steps are ready, with the agent's present weights."""
        self.wait()
        self.actor.load_state_dict(self.agent.state_dict())
        self.copied_at = updates_done
        self.job = self.thread.submit(self._collect, steps)

    def wait(self) -> None:
        """Raises whatever the collection raised."""
        job, self.job = self.job, None
        if job is not None:
            job.result()

    def next_record(self) -> Record:
        self.wait()
        return self.ready.popleft() if self.ready else self.collector.step(self.agent)

    def close(self) -> None:
        self.stopping = True
        self.thread.shutdown()

    def _collect(self, steps: int) -> None:
        with inference(self.actor):
            while len(self.ready) < steps and not self.stopping:
                self.ready.append(self.collector.step(self.actor))
