"""What rl_data uses of Ray, in this process and on a clock that only `actor_toys.pause` and waiting move.

Arguments and results are pickled, and arrays arrive read-only, as from the object store. `test_ray.py` has Ray itself.
"""

import math
import pickle
import sys
import traceback
from dataclasses import dataclass
from types import SimpleNamespace

import actor_toys

from rl_data.collect.actors import actor_pool


class RayError(Exception):
    pass


class RayTaskError(RayError):
    def __init__(self, cause):
        self.cause, self.traceback_str = cause, traceback.format_exc()


class Death(BaseException):
    pass


@dataclass(eq=False)
class Ref:
    value: object
    ready_at: float = 0.0


def copied(value):
    buffers = []
    data = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[bytes(each.raw()) for each in buffers])


class Handle:
    def __init__(self, ray, worker):
        self.ray, self.worker, self.free_at = ray, worker, 0.0 if len(ray.alive) < ray.room else math.inf
        ray.alive.append(self)
        ray.hired += 1

    def __getattr__(self, method):
        return SimpleNamespace(remote=lambda *arguments: self.call(method, arguments))

    def call(self, method, arguments):
        ray, asked_at = self.ray, self.ray.now
        ray.now = max(asked_at, self.free_at) + 1e-3
        ray.calls.append(method)
        try:
            given = [copied(each.value if isinstance(each, Ref) else each) for each in arguments]
            value = None if method == "outlive_sigterm" else copied(getattr(self.worker, method)(*given))
        except Death:
            value = RayError("the worker died")
        except Exception as error:
            value = RayTaskError(error)
        self.free_at, ray.now = ray.now, asked_at
        return Ref(value, self.free_at)


class PretendRay:
    exceptions = SimpleNamespace(RayError=RayError, RayTaskError=RayTaskError)

    def __init__(self, monkeypatch):
        self.now, self.room, self.hired, self.alive, self.calls = 0.0, 100, 0, [], []
        monkeypatch.setitem(sys.modules, "ray", self)
        monkeypatch.setattr(actor_pool, "monotonic", lambda: self.now)
        monkeypatch.setattr(actor_toys, "pause", self.pause)
        monkeypatch.setattr(actor_toys, "die", self.die)

    def pause(self, seconds):
        self.now += seconds

    def die(self):
        raise Death

    def is_initialized(self):
        return True

    def cluster_resources(self):
        return {"CPU": self.room}

    def available_resources(self):
        return {"CPU": max(self.room - len(self.alive), 0)}

    def remote(self, **options):
        return lambda kind: SimpleNamespace(remote=lambda: Handle(self, kind()))

    def kill(self, handle):
        self.alive.remove(handle)

    def put(self, value):
        return Ref(copied(value))

    def get(self, ref):
        assert ref.ready_at <= self.now
        if isinstance(ref.value, RayError):
            raise ref.value
        return ref.value

    def wait(self, refs, num_returns=1, timeout=None, fetch_local=True):
        enough_at = sorted(ref.ready_at for ref in refs)[num_returns - 1]
        self.now = max(self.now, min(enough_at, self.now + timeout))
        done = [ref for ref in refs if ref.ready_at <= self.now][:num_returns]
        return done, [ref for ref in refs if ref not in done]
