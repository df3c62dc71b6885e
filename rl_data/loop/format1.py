"""Brings a DataModule's state of format 1 up to format 2. Nothing else in the loop knows the old layout."""

from rl_data.formats import VERSION_KEY
from rl_data.protocols import State

_READY_FIELDS = ("lanes", "obs", "action", "reward", "next_obs", "terminated", "truncated", "extras", "game_over")


def upgrade(state: State, warmup_steps: int) -> State:
    """`state` in format 2. It shares its tensors with the original, which is not changed."""
    return {**state, VERSION_KEY: 2, "ranks": [_upgrade_rank(rank, warmup_steps) for rank in state["ranks"]]}


def _upgrade_rank(rank: State, warmup_steps: int) -> State:
    old = rank["loop"]
    position = dict(old["position"])
    position["filling_since"] = max(position.pop("serve_after") - warmup_steps, 0)
    source = old["source"]
    if source:
        source = {**source, "ready": [dict(zip(_READY_FIELDS, step, strict=True)) for step in source["ready"]]}
    random = dict(old["random"])
    random["device"] = random.pop("cuda")
    random["device_type"] = "cpu" if random["device"] is None else "cuda"
    metrics = {"latest": old["metrics"], "episodes": old["episodes"], "averages": {}, "seconds": 0.0, "parts": {}}
    loop = {"position": position, "source": source, "metrics": metrics, "random": random}
    unseen_obs = {"steps": old["unseen_obs"], "ahead": None}
    return {**rank, "loop": loop, "unseen_obs": unseen_obs, "priorities": [], "begun": True}
