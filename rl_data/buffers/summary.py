"""Summarises the held steps for `rl-data inspect`. It reads only the index, and no observations."""

import numpy as np

from rl_data.protocols import State
from rl_data.storage.index import Index
from rl_data.storage.kernels import AGE, COUNT, ENDED, FLAGS, LINK_SHIFT, META_BYTES, OLDEST, REWARD, TERMINATED
from rl_data.storage.layout import Schema

QUANTILES = {"min": 0.0, "10%": 0.1, "median": 0.5, "90%": 0.9, "max": 1.0}


def summarise(index: Index, schema: Schema) -> State:
    """Plain values: the number of `episodes` by how they end, the `spreads` of statistics, and the bytes of `fields`.

    Returns and lengths are those of whole episodes. A step's age counts the later steps of its environment.
    """
    held = index.held
    lanes = np.repeat(np.arange(index.lanes), held)
    since_oldest = np.arange(len(lanes)) - np.repeat(np.cumsum(held) - held, held)
    steps = index.cursor[OLDEST, lanes] + since_oldest
    step_meta = index.step_meta[lanes * index.size + steps % index.size]
    rewards = step_meta.view(np.float32)[:, REWARD]

    first = np.flatnonzero((step_meta[:, AGE] == 0) | (since_oldest == 0))
    lengths = np.diff(first, append=len(step_meta))
    ending = step_meta[first + lengths - 1, FLAGS] & ENDED
    began = step_meta[first, AGE] == 0
    whole = began & (ending != 0)
    terminated = whole & (ending & TERMINATED != 0)
    returns = np.add.reduceat(rewards, first, dtype=np.float64)

    fields = {
        field.name: (f"{field.dtype} {list(field.shape)}", field.nbytes * len(step_meta)) for field in schema.fields
    }
    links = int(np.count_nonzero(step_meta[:, FLAGS] >> LINK_SHIFT))
    fields["first observations"] = "", links * schema.frames * schema.obs.stop
    fields["rewards and flags"] = "", META_BYTES * len(step_meta)
    return {
        "steps": len(step_meta),
        "episodes": {
            "terminated": int(terminated.sum()),
            "truncated": int((whole & ~terminated).sum()),
            "open": int((ending == 0).sum()),
            "partly overwritten": int((~began & (ending != 0)).sum()),
        },
        "spreads": {
            "return": spread(returns[whole]),
            "length": spread(lengths[whole]),
            "reward": spread(rewards),
            "age": spread(index.cursor[COUNT, lanes] - 1 - steps),
        },
        "fields": fields,
    }


def spread(values: np.ndarray) -> list[float]:
    """The mean of `values`, `[N]`, and then its `QUANTILES`. Empty if there are none."""
    if not len(values):
        return []
    return [float(values.mean(dtype=np.float64)), *np.quantile(values, list(QUANTILES.values())).tolist()]
