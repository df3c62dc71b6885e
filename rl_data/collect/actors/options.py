"""The settings of Ray actors: their cluster, their resources, and the limits on lag and failures."""

import math
from dataclasses import dataclass

from rl_data.settings import SettingError, count, positive, within

MAX_ACTORS = 4_096


@dataclass
class RayOptions:
    """The settings of `RLDataModule(actors=N)`.

    Attributes:
        address: of a cluster's head, as `host:port`, or `auto` for the cluster that this machine has joined. None
            starts a Ray on this machine's loopback, unless the program has called `ray.init` itself.
        cpus: reserved by each actor. Its policy gets this many threads, and `env.vector=pool` this many workers.
        gpus: reserved by each actor for its environments. The policy acts on the CPU.
        max_lag: how many rounds of updates the acting weights may be behind the learner's. Replay drops steps
            with more lag. With 0, every round waits for all actors, which act with the newest weights.
        timeout: seconds in which an actor must take a round's steps, or play one evaluation episode.
        start_timeout: seconds in which Ray must start an actor, and again in which it must build its environments.
        restarts: how often an actor is replaced before its error ends the run. 100 good rounds reset the count.
        evaluate: play the evaluation episodes in the actors instead of the learner.
    """

    address: str | None = None
    cpus: float = 1.0
    gpus: float = 0.0
    max_lag: int = 100
    timeout: float = 300.0
    start_timeout: float = 300.0
    restarts: int = 3
    evaluate: bool = False

    def __post_init__(self) -> None:
        if self.address is not None and not (isinstance(self.address, str) and self.address.strip()):
            raise SettingError(f"ray.address must be host:port, auto or null; got {self.address!r}")
        if "://" in (self.address or ""):
            raise SettingError(
                f"ray.address={self.address} is for Ray's client or dashboard. Run the learner on a node of the "
                "cluster, and give the head's host:port"
            )
        for name, amount in (("cpus", self.cpus), ("gpus", self.gpus)):
            if within(f"ray.{name}", amount, 0, MAX_ACTORS) > 1 and amount != math.floor(amount):
                raise SettingError(f"ray.{name} must be a whole number, or below 1; got {amount!r}")
        self.max_lag = count("ray.max_lag", self.max_lag, 0)
        self.timeout = positive("ray.timeout", self.timeout)
        self.start_timeout = positive("ray.start_timeout", self.start_timeout)
        self.restarts = count("ray.restarts", self.restarts, 0)
