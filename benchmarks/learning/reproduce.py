"""Runs the seeds that the table of published scores lacks, then rewrites the table. Interrupted runs resume."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch
import yaml

from benchmarks.learning import published, score_page, scoring
from benchmarks.learning.published import PUBLISHED, SB3, Result
from benchmarks.race import OURS, ROOT, python, train_sb3
from rl_data import load_agent
from rl_data.lightning.run.table import read_metrics


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.learning.reproduce", description=__doc__)
    parser.add_argument("experiments", nargs="*", help=f"default: all of {' '.join(PUBLISHED)}")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time")
    parser.add_argument("--sb3", action="store_true", help="run Stable-Baselines3 instead, on the rows that it can")
    parser.add_argument("--results", type=Path, default=published.RESULTS, help="another file leaves the page alone")
    parser.add_argument("--runs", type=Path, default=ROOT / "outputs/reproduce", help="holds the run folders")
    args = parser.parse_args()
    known = [name for name, row in PUBLISHED.items() if row.in_sb3 or not args.sb3]
    if unknown := set(args.experiments) - set(known):
        parser.error(f"there is no such row as {unknown.pop()}; choose from: {' '.join(known)}")
    torch.set_num_threads(1)
    wanted = published.missing(published.read(args.results), args.experiments or known, SB3 if args.sb3 else OURS)
    failed = 0
    with ThreadPoolExecutor(args.jobs) as pool:
        runs = [pool.submit(run_sb3, *pair) if args.sb3 else pool.submit(run, *pair, args.runs) for pair in wanted]
        try:
            for done in as_completed(runs):
                if done.exception():
                    failed += 1
                    print(done.exception(), file=sys.stderr, flush=True)
                    continue
                result = done.result()
                published.append(args.results, result)
                print(f"{result.library}, {result.experiment}, seed {result.seed}: {result.score:.1f}", flush=True)
        finally:
            pool.shutdown(cancel_futures=True)  # Otherwise the queued runs would start after Ctrl-C.
    if args.results == published.RESULTS:
        score_page.write()
    if failed:
        raise SystemExit(f"{failed} of {len(wanted)} runs failed")


def run(name: str, seed: int, runs: Path, *overrides: str) -> Result:
    """Train in a fresh process, unless its folder has a finished run, and score it."""
    folder = runs.resolve() / name / str(seed)
    if not (folder / "result.json").exists():
        quiet = ["trainer.accelerator=cpu", "trainer.enable_progress_bar=false", "eval.every=0", "eval.episodes=1"]
        settings = f"experiment={name}", f"seed={seed}", *quiet, *overrides
        python("train.py", *settings, "resume=auto", f"hydra.run.dir={folder}")
    rows = [row for row in read_metrics(folder) if "train/return" in row]
    reports = [(int(row["env_steps"]), row["train/return"], row["train/length"]) for row in rows]
    episodes = PUBLISHED[name].episodes
    score = _greedy_return(folder, episodes) if episodes else scoring.training_return(reports)
    return Result(name, seed, OURS, round(score, 2), _commit(), reports[-1][0], scoring.thinned(reports))


def run_sb3(name: str, seed: int) -> Result:
    found = train_sb3(name, str(PUBLISHED[name].steps), f"--seed={seed}", "--score")
    return Result(name, seed, SB3, round(found["score"], 2), _commit(), found["env_steps"], found["curve"])


@torch.no_grad()
def _greedy_return(folder: Path, episodes: int) -> float:
    agent = load_agent(folder / "checkpoints/last.ckpt")
    env_id = yaml.safe_load((folder / "config.yaml").read_text())["env"]["id"]
    return scoring.greedy_return(lambda obs: agent.act(torch.as_tensor(obs))["action"].numpy(), env_id, episodes)


def _commit() -> str:
    """The current commit's hash. Empty outside a git clone."""
    return subprocess.run(
        ["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, capture_output=True, text=True
    ).stdout.strip()


if __name__ == "__main__":
    main()
