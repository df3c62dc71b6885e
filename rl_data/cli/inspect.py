"""`rl-data inspect`: what a checkpoint's buffer holds. It builds nothing, and opens no file but the checkpoint."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rl_data import nest
from rl_data.buffers.summary import QUANTILES, spread, summarise
from rl_data.cli.saved import checkpoint_in
from rl_data.formats import VERSION_KEY, check_version
from rl_data.lightning import checkpoint
from rl_data.protocols import State
from rl_data.settings import SettingError, readable_size
from rl_data.storage.index import Index
from rl_data.storage.layout import Schema


def inspect_command(args: argparse.Namespace) -> None:
    """Print the summary of each rank's buffer."""
    path = checkpoint_in(args.run, "last.ckpt")
    state = _run_state(path)
    check_version(state[VERSION_KEY])
    try:
        print(path, *_run_lines(state), sep="\n")
    except (LookupError, TypeError, AttributeError) as error:
        raise SettingError(f"the saved buffer is damaged: {error!r}") from error


def _run_state(path: Path) -> State:
    """The DataModule's state. Reading opens the file several times, so it is repeated if a live run replaced it."""
    while True:
        before = _version(path)
        try:
            state = _read(path)
        except SettingError:
            if _version(path) == before:
                raise
        else:
            if _version(path) == before:
                return state


def _version(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.is_file() else None


def _read(path: Path) -> State:
    # Try the state's usual key first, so that unsafe objects in other entries do not matter.
    for entries in (("state_dict", "RLDataModule"), None):
        for state in filter(checkpoint.is_run_state, checkpoint.read(path, entries).values()):
            return dict(state)
    raise SettingError(f"{path} holds only weights. A run keeps its buffer in last.ckpt")


def _run_lines(state: State) -> Iterator[str]:
    ranks = state["ranks"]
    position = ranks[0]["loop"]["position"]
    yield f"Saved after {position['env_steps']:,} steps and {position['updates_done']:,} updates"
    if ranks[0]["buffer"] is None:
        raise SettingError("the checkpoint holds no buffer: it was saved with checkpoint.buffer=false")
    settings = ranks[0]["buffer"]["settings"]
    yield "; ".join(f"{name}: {value}" for name, value in settings.items())
    for number, rank in enumerate(ranks):
        others = rank.get("other_groups", {})
        for group, feed in {rank.get("group"): rank, **others}.items():
            whose = f" of {group}" * bool(others) + f" of rank {number}" * (len(ranks) > 1)
            buffer = nest.unpack(feed["buffer"])
            parts = {"Live steps": buffer.get("live", buffer), "Demonstrations": buffer.get("demos")}
            for title, part in parts.items():
                if part is not None or title == "Live steps":
                    yield ""
                    yield from _part_lines(title + whose, part, settings)


def _part_lines(title: str, part: State | None, settings: State) -> Iterator[str]:
    store = part and part["store"]
    if part is None or store is None:
        yield f"{title}: none"
        return
    if "summary" in store:
        summary = store["summary"]
        place = ", which the checkpoint leaves in their dataset"
    else:
        summary = _summary(store, settings["buffer.frame_stack"])
        place = f", in {store['file']}" if "file" in store else ""
        if "compressed" in store:
            nbytes = sum(segment.nbytes for segment in store["compressed"]["segments"].values())
            place = f", compressed: their observations take {readable_size(nbytes)}"
    yield f"{title}: {summary['steps']:,}{place}"
    yield "  Episodes: " + ", ".join(f"{number:,} {kind}" for kind, number in summary["episodes"].items())

    spreads = dict(summary["spreads"])
    fields = dict(summary["fields"])
    if title.startswith("Demonstrations"):
        del spreads["age"]
    if str(settings.get("sampler")).startswith("prioritized"):
        spreads["priority"] = spread(part["tree"]["masses"])
    for name, (_, tree) in part.get("others", {}).items():
        spreads[f"priority of {name}"] = spread(tree["masses"])
    if part.get("states"):
        fields["recurrent states"] = "", sum(pool.nbytes for pool in part["states"]["pools"])
    if "shared" in store:
        table = store["shared"]["table"]
        fields["global states"] = f"{table.dtype} {list(table.shape[1:])}", table.nbytes
    fields["all"] = "", sum(nbytes for _, nbytes in fields.values())
    rows = [[name, *map(_number, values)] for name, values in spreads.items() if values]
    yield from _table([["", "mean", *QUANTILES], *rows] if rows else [])
    yield from _table([[name, kind, readable_size(nbytes)] for name, (kind, nbytes) in fields.items()])


def _summary(store: State, frames: int) -> State:
    index = Index(store["cursor"].shape[1], store["keep"], frames)
    index.load_state_dict(store, len(store["starts"]))
    return summarise(index, Schema(store["obs"], store["columns"], frames))


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _table(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        yield f"  {name:{widths[0]}}" + "".join(map(str.rjust, cells, np.add(widths[1:], 2)))
