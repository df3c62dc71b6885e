"""The published scores that we compare with, and the file that holds the results of our runs."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

RESULTS = Path(__file__).with_name("scores.jsonl")
SB3 = "SB3"


@dataclass(frozen=True)
class Published:
    steps: int
    score: float
    source: str
    seeds: int  # how many seeds we run, counting from 0
    episodes: int | None  # greedy episodes to score with the final weights; None: the last 100 training episodes
    spread: float | None = None  # the standard deviation over the source's seeds
    in_sb3: bool = True  # whether Stable-Baselines3 has the algorithm and can run the environment

    @property
    def margin(self) -> float:
        """The largest difference that counts as a tie: the spread, or without one a tenth of the score."""
        return self.spread or abs(self.score) / 10

    @property
    def bar(self) -> float:
        """The lowest mean score that reproduces the score."""
        return self.score - self.margin


# The cheapest rows come first. A Zoo row has as many episodes as the Zoo's evaluation of 150,000 steps had.
PUBLISHED = {
    "a2c_cartpole": Published(500_000, 500, "RL Zoo", 5, 300),
    "td3_pendulum": Published(20_000, -151.9, "RL Zoo", 5, 750),
    "ppo_pendulum": Published(100_000, -172.2, "RL Zoo", 3, 750),
    "dqn_mountaincar": Published(120_000, -100.8, "RL Zoo", 5, 1487),
    "pqn_cartpole": Published(500_000, 495, "CleanRL", 5, None, spread=7, in_sb3=False),
    "pqn_acrobot": Published(500_000, -95.6, "CleanRL", 5, None, spread=5.7, in_sb3=False),
    "ppo_lunarlander": Published(1_000_000, 242.1, "RL Zoo", 3, 369),
    "sac_pendulum": Published(20_000, -157.0, "RL Zoo", 5, 750),
    "dqn_acrobot": Published(100_000, -76.6, "RL Zoo", 5, 1932),
    "dqn_lunarlander": Published(100_000, 154.4, "RL Zoo", 5, 200),
    "sac_mountaincar": Published(50_000, 94.7, "RL Zoo", 5, 1443),
    "ppo_halfcheetah": Published(1_000_000, 1443, "CleanRL", 3, None, spread=46),
    "ppo_hopper": Published(1_000_000, 2383, "CleanRL", 8, None, spread=272),
    "ppo_walker2d": Published(1_000_000, 2288, "CleanRL", 3, None, spread=572),
    "ppo_gymnax_breakout": Published(10_000_000, 28, "gymnax-blines", 3, None, in_sb3=False),
}


@dataclass
class Result:
    """One finished run: a line of the file."""

    experiment: str
    seed: int
    library: str
    score: float
    commit: str
    steps: int
    curve: list[tuple[int, float]]  # steps, and the training return


def read(path: Path) -> list[Result]:
    return [Result(**json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []


def missing(results: list[Result], names: list[str], library: str) -> list[tuple[str, int]]:
    """The experiments and seeds still to run. Every row's first seed comes first, so that a fault shows early."""
    done = {(each.experiment, each.seed) for each in results if each.library == library}
    wanted = [(name, seed) for name in names for seed in range(PUBLISHED[name].seeds) if (name, seed) not in done]
    return sorted(wanted, key=lambda pair: pair[1])


def append(path: Path, result: Result) -> None:
    with path.open("a") as file:
        file.write(json.dumps(asdict(result), separators=(",", ":")) + "\n")
