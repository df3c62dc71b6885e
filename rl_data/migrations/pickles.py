"""Opens the buffers that earlier releases pickled whole, with all their internal objects.

Those objects are only read from, by the attributes that they had then. So it does not matter what a class of that name
has become since, and a `Retired` stands in for each one that is gone.
"""

import importlib
import sys
from types import ModuleType, SimpleNamespace
from typing import Any, Self

import numpy as np

from rl_data import nest
from rl_data.formats import VERSION_KEY
from rl_data.protocols import State

_CLASSES = {
    "buffers.by_address": "Copied InStore",
    "buffers.draw": "Needs",
    "buffers.part": "Items Part",
    "buffers.replay": "Part",
    "buffers.round": "Round",
    "storage.block": "Block",
    "storage.device_index": "DeviceIndex",
    "storage.faults": "Faults",
    "storage.index": "Index Window",
    "storage.layout": "Field Layout Schema",
    "storage.payload.compressed": "Codec CompressedPayload",
    "storage.payload.device": "DevicePayload OnDevice",
    "storage.payload.memmap": "Disk _copy_of",
    "storage.payload.ram": "Ram RamPayload",
    "storage.shared": "SharedStates",
    "storage.states": "States",
    "storage.store": "Store",
    "storage.tree": "DeviceTree Tree",
}
# Of a buffer's attributes. Any others were set from outside, or by a subclass.
_ARGUMENTS = """burn_in capacity compress cross_episodes device directory frame_stack hindsight length max_episode_steps
    overlap recompute replace sampler seed storage"""
_INTERNAL = """demo_bonus demo_share demos last_drawn live order passes rewritten rng sequential serve_steps
    skipped_priorities store taken targets _bare_store _environment _estimated_with _faults _file_owner _follows_steps
    _items _needs _room _round _shuffles"""
_INTERNAL_IN_FORMAT_1 = "bare estimated_with places room rows shape steps"


class Retired:
    """Takes the attributes that a pickle gives it, and keeps the arguments that it was called with."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: object) -> Self:
        retired = super().__new__(cls)
        retired.arguments = arguments
        return retired


def stand_in_for_retired_classes() -> None:
    """Let every dotted name in an old pickle resolve, so that plain `pickle.load` opens it."""
    for path, names in _CLASSES.items():
        try:
            module = importlib.import_module(f"rl_data.{path}")
        except ModuleNotFoundError as error:
            if not f"rl_data.{path}.".startswith(f"{error.name}."):
                raise
            module = sys.modules[f"rl_data.{path}"] = ModuleType(f"rl_data.{path}")
        for name in names.split():
            vars(module).setdefault(name, Retired)


def upgrade(old: State) -> State:
    """What a buffer pickles now, from the attributes that it pickled then."""
    state = {
        "version": 2,
        "settings": {},
        "rng": old["rng"].bit_generator.state,
        "on_device": old["storage"] == "device",
    }
    if "live" in old:
        state |= {name: old[name] and _part(old[name]) for name in ("live", "demos")}
        state["demo"] = old["demo_share"], old["demo_bonus"]
        state["shuffles"] = old.get("_shuffles", "bare" not in old)
        state["rewritten"] = sorted(old.get("rewritten", ()))
        state["samplers"] = None
    else:
        state |= {name: old[name] for name in ("taken", "targets", "order", "passes")}
        state["store"] = None if old["store"] is None else _store(old["store"])
    arguments = {name: old[name] for name in _ARGUMENTS.split() if name in old} | {"steps": old["serve_steps"]}
    if old["storage"] != "device":
        arguments["device"] = None  # It had no effect.
    if old.get("_follows_steps"):
        arguments["storage"] = "auto"
    ours = f"{_ARGUMENTS} {_INTERNAL} {_INTERNAL_IN_FORMAT_1 if 'bare' in old else ''}".split()
    attributes = {name: value for name, value in old.items() if name not in ours}
    draws = _read(old["_needs"]).draws if "_needs" in old else {}
    return {VERSION_KEY: 2, "arguments": arguments, "draws": draws, "state": nest.pack(state), "attributes": attributes}


def _read(pickled: object) -> SimpleNamespace:
    """Its own attributes, past any property that its class now has."""
    return SimpleNamespace(**vars(pickled))


def _part(pickled: object) -> State:
    part = _read(pickled)
    others = getattr(part, "others", {})
    return {
        "store": _store(part.store),
        "tree": part.tree and _tree(part.tree),
        "states": part.states and _states(part.states),
        "others": {
            name: (tuple(getattr(items, "arguments", items)), _tree(tree)) for name, (items, tree) in others.items()
        },
    }


def _tree(pickled: object) -> State:
    tree = _read(pickled)
    masses = nest.to_numpy(tree.sums[: tree.leaves]).astype(np.float64)
    return {"slots": np.flatnonzero(masses).astype(np.int32), "masses": masses[masses > 0]}


def _states(pickled: object) -> State:
    states = _read(pickled)
    slots = np.flatnonzero(states.places)
    pools = [nest.to_numpy(pool) for pool in states.pools]
    return {"example": _example(states.layout), "slots": slots, "places": states.places[slots], "pools": pools}


def _example(layout: object) -> nest.Nest:
    return nest.apply(lambda field: np.empty((0, *field.shape), field.dtype), _read(layout).template)


def _store(pickled: object) -> State:
    store = _read(pickled)
    index, schema = (_read(getattr(store, name, store)) for name in ("index", "schema"))  # Format 1 had one class.
    marks = nest.to_numpy(index.device_marks if hasattr(index, "device_marks") else index.marks)
    lengths = np.minimum(index.cursor[0], index.size)
    filled = np.flatnonzero(np.arange(index.size) < lengths[:, None])
    newest = _rows(store.newest).reshape(store.lanes, -1)
    links = (marks[:, 2] >> 2).max()
    state = {
        "obs": _example(schema.obs),
        "columns": _example(schema.columns),
        "keep": index.keep,
        "cursor": index.cursor,
        "marks": [marks[filled]],
        "newest": newest,
        "starts": _rows(store.starts).reshape(-1, newest.shape[1])[:links],
    }
    if getattr(store, "shared", None):
        shared = _read(store.shared)
        state["shared"] = {name: nest.to_numpy(getattr(shared, name)) for name in ("table", "newest", "newest_states")}
    if not hasattr(store.payload, "segments"):
        return state | {"payload": [_rows(store.payload)[filled]]}
    ring = _read(store.payload)
    reference = ring.codec and (ring.codec.arguments[0] if isinstance(ring.codec, Retired) else ring.codec.reference)
    state["compressed"] = {
        "reference": np.frombuffer(reference or b"", np.uint8),
        "segments": {number: _rows(each)[: ring.filled[number], 0] for number, each in ring.segments.items()},
        "addresses": [ring.addresses[filled]],
        "columns": [_rows(ring.columns)[filled]],
    }
    return state


def _rows(table: object) -> np.ndarray:
    """uint8 `[slots, width]`, from a bare array, a table on a device or in RAM, or the call that copies a file."""
    if isinstance(table, np.ndarray):
        return table
    own = vars(table)
    return nest.to_numpy(own["table"] if "table" in own else own["memory"] if "memory" in own else own["arguments"][0])
