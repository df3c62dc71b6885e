"""PPO on a batched simulator beside rsl_rl and SB3: a round's time and memory, and what is learned."""

import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from benchmarks.race import OURS, Race, interleave, print_header, print_row, python, train

NETWORKS = {
    "64-64": ["--hidden", "64", "64"],
    "512-256-128, normalised": ["--hidden", "512", "256", "128", "--normalize"],
}
ON_DEVICE = "`storage=device`"
ON_CPU = {OURS: [OURS], ON_DEVICE: [OURS, "--storage=device"], "rsl_rl": ["rsl_rl"]}
# What `experiment=ppo_batched` trains on. The steps are rounded up to whole rounds, as there.
LEARNING = ["--envs=1024", "--rounds=62", "--sizes", "6", "8", "--normalize"]
COLUMNS = "Networks", "Entrant", "A round, ms", "Peak MB", "Speed of rl_data", "Memory of rl_data"


def run(*arguments: str) -> dict[str, Any]:
    """What `benchmarks.peers.batched_run` prints, from a fresh process."""
    return json.loads(python("-m", "benchmarks.peers.batched_run", *arguments).splitlines()[-1])


def print_results(networks: str, results: Mapping[str, Sequence[dict[str, Any]]]) -> Race:
    """A row for each entrant's runs. A run's first round, in which memory is first touched, does not count."""
    times = {name: [1000 * each for run in runs for each in run["seconds"][1:]] for name, runs in results.items()}
    peaks = {name: statistics.median(run["bytes"] for run in runs) for name, runs in results.items()}
    race = Race(f"a PPO round on a batched simulator, {networks}", "ms", times)
    for name in results:
        ratios = ["", ""]
        if name != OURS and OURS in results:
            ratios = [f"{race.median(name) / race.median(OURS):.2f}x", f"{peaks[OURS] / max(peaks[name], 1):.2f}x"]
        print_row(networks, name, race.cell(name), f"{peaks[name] / 1e6:,.0f}", *ratios)
    return race


def races(rounds: int) -> Iterator[Race]:
    print_header("A PPO round: 4,096 environments, 24 steps, 283 floats, one CPU thread", *COLUMNS)
    for number, (networks, options) in enumerate(NETWORKS.items()):
        length = "--rounds=4" if number else "--rounds=8"
        entrants = {name: partial(run, *arguments, *options, length) for name, arguments in ON_CPU.items()}
        race = print_results(networks, interleave(entrants, 1 if number else rounds))
        del race.times[ON_DEVICE]  # Ours, so not a peer.
        yield race


def report_learning(seeds: int = 3) -> None:
    print_header("Greedy return on Hover after 1.5M steps", "Entrant", "Mean", *(f"Seed {n}" for n in range(seeds)))
    ours = "experiment=ppo_batched", "trainer.accelerator=cpu", "env.kwargs.device=cpu"
    entrants = {
        "`experiment=ppo_batched`": lambda seed: train(*ours, f"seed={seed}"),
        "with rsl_rl's `agent.clip_value=true`": lambda seed: train(*ours, "agent.clip_value=true", f"seed={seed}"),
        "rsl_rl": lambda seed: run("rsl_rl", *LEARNING, f"--seed={seed}"),
    }
    for name, entrant in entrants.items():
        found = [entrant(seed)["eval_return"] for seed in range(seeds)]
        print_row(name, *(f"{each:.1f}" for each in (statistics.mean(found), *found)))
