"""Where a run's time goes."""

from time import perf_counter

PARTS = ("environment", "acting", "drawing", "learning", "evaluation")


class Stopwatch:
    """Seconds of the host's clock, for each of `PARTS`, since the run began."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PARTS, 0.0)

    def add(self, part: str, since: float) -> float:
        """Book the time from the `perf_counter` reading `since` to `part`. Gives the present reading."""
        now = perf_counter()
        self.seconds[part] += now - since
        return now
