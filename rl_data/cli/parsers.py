"""The arguments of `eval`, `export`, `inspect` and `report`. It imports nothing slow, so `--help` answers at once."""

from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path

_AGENT = "for a checkpoint from Python: the agent's class, or a function that builds it"
_TRUST = "let the checkpoint run any code"


def _eval() -> ArgumentParser:
    parser = ArgumentParser("rl-data eval", description="Score a checkpoint by playing episodes.")
    parser.add_argument("run", type=Path, help="a checkpoint, or a run folder (its best.ckpt)")
    parser.add_argument("changes", nargs="*", metavar="eval.env.KEY=VALUE", help="such as eval.env.kwargs.g=5")
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--env", help="evaluate here: a Gymnasium id, or module.function; default: as the run did")
    parser.add_argument("--explore", action=BooleanOptionalAction, help="sample actions; default: as the run did")
    parser.add_argument("--agent", metavar="MODULE.NAME", help=_AGENT)
    parser.add_argument("--opponent", help="random, none, or another run; default: the run's eval.opponent")
    parser.add_argument("--video", type=Path, metavar="FILE", help="also record one episode, as .mp4 or .gif")
    parser.add_argument("--trust", action="store_true", help=_TRUST)
    return parser


def _export() -> ArgumentParser:
    parser = ArgumentParser("rl-data export", description="Write a run's greedy policy for deployment.")
    parser.add_argument("run", type=Path, help="a checkpoint, or a run folder (its best.ckpt)")
    parser.add_argument("files", type=Path, nargs="*", help="default: policy[-<group>].pt2 and .onnx in its folder")
    parser.add_argument("--batch-size", type=int, help="the only batch size that the files accept; default: any")
    parser.add_argument("--group", help="whose policy, in a run with several groups of agents")
    parser.add_argument("--agent", metavar="MODULE.NAME", help=_AGENT)
    parser.add_argument("--env", help="a Gymnasium id or module.function, for a checkpoint that holds no spaces")
    parser.add_argument("--trust", action="store_true", help=_TRUST)
    return parser


def _inspect() -> ArgumentParser:
    parser = ArgumentParser("rl-data inspect", description="Summarise the buffer that a checkpoint holds.")
    parser.add_argument("run", type=Path, help="a checkpoint, or a run folder (its last.ckpt)")
    return parser


def _report() -> ArgumentParser:
    parser = ArgumentParser("rl-data report", description="A table and curves of many runs.")
    parser.add_argument("folder", type=Path, help="holds run folders, at any depth")
    parser.add_argument("--metric", help="a column of metrics.csv (default: the return)")
    parser.add_argument("--x", choices=("steps", "updates", "time"), help="the curves' axis (default: steps)")
    parser.add_argument("--each", action="store_true", help="also print each run's score, and draw its curve")
    parser.add_argument("--output", type=Path, metavar="FILE", help="the plot (default: report.png in the folder)")
    parser.add_argument("--table", type=Path, metavar="FILE", help="the table (default: the plot's name, with .csv)")
    return parser


PARSERS = {"eval": _eval, "export": _export, "inspect": _inspect, "report": _report}
