"""Calls the agent on a vector environment, and carries its recurrent state."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_data import nest
from rl_data.collect.envs import Stepper
from rl_data.nest import Nest
from rl_data.returns.critic import has


@contextmanager
def inference(agent: torch.nn.Module) -> Iterator[None]:
    """No gradients, and eval mode. Afterwards each submodule has the mode that it had."""
    training = [vars(module) for module in agent.modules() if module.training]
    for attributes in training:
        attributes["training"] = False
    try:
        with torch.no_grad():
            yield
    finally:
        for attributes in training:
            attributes["training"] = True


def initial_state(agent: Any, num_envs: int) -> Nest:
    state = agent.initial_state(num_envs) if has(agent, "initial_state") else None
    return nest.apply(lambda leaf: leaf.detach().to(agent.device), state)


def act(agent: Any, stepper: Stepper, state: Nest, explore: bool) -> tuple[dict[str, Any], Nest]:
    """What the agent gave, as host arrays of its own, and its next state."""
    device = agent.device
    # Copies, so that an agent that works in place cannot change what is stored.
    obs = nest.apply(lambda leaf: nest.to_device(leaf, device), nest.copy(stepper.obs))
    result = agent.act(obs, nest.copy(state), explore)
    result = dict(result) if isinstance(result, Mapping) else {"action": result}
    if "action" not in result or (state is not None and result.get("state") is None):
        raise ValueError(f"act() must give 'action', and a recurrent agent also 'state'; got {list(result)}")
    next_state = result.pop("state", None)
    if state is not None:
        state = nest.apply(lambda before, after: after.to(before.dtype), state, next_state)
    return nest.apply(_to_host, result), state


def restart(agent: Any, state: Nest, ended: np.ndarray, active: np.ndarray | None) -> Nest:
    """Reset the state of just those environments whose next step starts an episode."""
    if state is None:
        return None
    starting = ended if active is None else ended | ~active
    return nest.where(starting, initial_state(agent, len(ended)), state) if starting.any() else state


def random_state(device: torch.device) -> dict[str, Any]:
    cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state(), "cuda": cuda}


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu())
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"].cpu(), device)


def seed_globals(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)


def _to_host(leaf: Any) -> np.ndarray:
    half = isinstance(leaf, Tensor) and leaf.dtype == torch.float16
    return nest.to_numpy(leaf.float() if half else leaf).copy()
