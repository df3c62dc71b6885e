"""Serves only old files: a whole buffer in RAM, pickled when its store was one class."""

import numpy as np

from rl_data.buffers.part import Items, Part
from rl_data.protocols import State
from rl_data.storage import saving
from rl_data.storage.faults import Faults
from rl_data.storage.kernels import COUNT
from rl_data.storage.payload.memmap import Disk
from rl_data.storage.payload.ram import Ram
from rl_data.storage.store import Store

_GONE = ("bare", "shape", "steps", "rows", "places", "room", "estimated_with")


def upgraded(old: State) -> State:
    """A buffer's attributes, from those that format 1 pickled."""
    new = {name: value for name, value in old.items() if name not in _GONE}
    new |= {"_bare_store": None, "_run_directory": None, "_file_owner": object(), "_faults": Faults()}
    new["store"] = None if old["store"] is None else _store(old["store"])
    if "live" not in old:
        return new | {"_room": 0, "_round": None, "_estimated_with": None}
    burn_in, length, stride = old.get("shape", (0, 1, 1))
    items = Items(burn_in, length, stride, old.get("cross_episodes", False))
    live = old["live"]
    demos = old["demos"]
    new["live"] = None if new["store"] is None else Part(new["store"], items, live.tree, live.states)
    new["demos"] = demos and Part(_store(demos.store), items, demos.tree, None)
    return new | {"_items": items, "_environment": None, "_shuffles": False}


def _store(pickled: object) -> Store:
    old = vars(pickled)
    size = old["size"]
    lengths = np.minimum(old["cursor"][COUNT], size)
    filled = [slice(lane * size, lane * size + length) for lane, length in enumerate(lengths)]
    state = {name: old[name] for name in ("keep", "cursor", "newest", "starts")}
    state |= {name: old[name].example() for name in ("obs", "columns")}
    state |= {name: [old[name][span] for span in filled] for name in ("marks", "payload")}
    return saving.load(state, old["frames"], Ram(), Disk(None, None, None), None)
