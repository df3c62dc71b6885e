"""Brings states of format 1 up to format 2. A result shares its tensors with the original, which is not changed."""

import numpy as np

from rl_data import nest
from rl_data.formats import VERSION_KEY
from rl_data.protocols import State

_READY_FIELDS = ("lanes", "obs", "action", "reward", "next_obs", "terminated", "truncated", "extras", "game_over")


def upgrade_run(state: State, warmup_steps: int) -> State:
    """A DataModule's state. Each buffer upgrades its own."""
    if state[VERSION_KEY] > 1:
        return state
    return {**state, VERSION_KEY: 2, "ranks": [_rank(rank, warmup_steps) for rank in state["ranks"]]}


def upgrade_buffer(state: State) -> State:
    """A buffer's state. Its batches were not shuffled, and go on in that order."""
    if state["version"] > 1:
        return state
    new = {"on_device": False, "shuffles": False, "rewritten": [], "samplers": {}, **state, "version": 2}
    for name in ("live", "demos"):
        if part := state.get(name):
            new[name] = {"others": {}, **part, "store": {"run": None, "checksums": None, **part["store"]}}
    return new


def upgrade_config(run: State) -> State:
    """The record of a run from the command line. `next_step` was the default, and so declared nothing."""
    config = run["config"]
    if run["format"] > 1 or config["env"].get("autoreset") != "next_step":
        return run
    return {**run, "config": {**config, "env": {**config["env"], "autoreset": None}}}


def _rank(rank: State, warmup_steps: int) -> State:
    old = rank["loop"]
    position = dict(old["position"])
    position["filling_since"] = max(position.pop("serve_after") - warmup_steps, 0)
    random = dict(old["random"])
    random["device"] = random.pop("cuda")
    random["device_type"] = "cpu" if random["device"] is None else "cuda"
    episodes = {"names": ["return", "length", "discounted_return"], **old["episodes"]}
    metrics = {"latest": old["metrics"], "episodes": episodes, "averages": {}, "seconds": 0.0, "parts": {}}
    return {
        **rank,
        "loop": {"position": position, "source": _source(old["source"]), "metrics": metrics, "random": random},
        "unseen_obs": {"steps": old["unseen_obs"], "ahead": None},
        "estimators": {},
        "priorities": [],
        "begun": True,
        "drawn_under": None,
    }


def _source(source: State) -> State:
    if not source:
        return source
    envs = source["envs"]
    episodes = envs["episodes"] and [{"marks": {}, **episode} for episode in envs["episodes"]]
    unknown_rewards = np.full(len(nest.unpack(source["lives"])), np.nan)
    return {
        **source,
        "envs": {**envs, "episodes": episodes, "paid": unknown_rewards, "info": None, "simulator": None},
        "ready": [dict(zip(_READY_FIELDS, step, strict=True), groups=None) for step in source["ready"]],
        "restarted": False,
    }
