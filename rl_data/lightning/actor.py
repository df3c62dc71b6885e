"""The one wrapper around the user's LightningModule."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Self, cast

import torch
from lightning import LightningModule

from rl_data import nest, transfer
from rl_data.moments import ObservationNormalizer
from rl_data.nest import Nest
from rl_data.protocols import Acts, Array, Decision, Recurrent


class ModuleActor:
    """An `Actor`. It moves observations to the agent's device."""

    def __init__(self, module: LightningModule) -> None:
        self.module = module
        self.normalizers = [part for part in module.modules() if isinstance(part, ObservationNormalizer)]

    @property
    def device(self) -> torch.device:
        """Where the agent's weights are."""
        return self.module.device

    def has(self, method: str) -> bool:
        """Whether the agent has a method. Setting one to None takes it away."""
        return callable(getattr(self.module, method, None))

    @contextmanager
    def inference(self) -> Iterator[None]:
        """No gradients, and eval mode. Afterwards each submodule has the mode that it had."""
        modes = [(part, part.training) for part in self.module.modules()]
        self.module.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for part, training in modes:  # Parents come first, and their `train` may have set a child already.
                if part.training != training:
                    part.train(training)

    def initial_state(self, num_envs: int) -> Nest:
        """`[num_envs, ...]` on the agent's device, or None for a feed-forward agent."""
        if not self.has("initial_state"):
            return None
        state = cast(Recurrent, self.module).initial_state(num_envs)
        return nest.apply(lambda leaf: nest.to_device(leaf.detach(), self.device), state)

    def act(self, obs: Nest, state: Nest, explore: bool) -> Decision:
        """Choose actions for `obs`, `[num_envs, ...]`."""
        # Copies, so that an agent that works in place cannot change what is stored.
        obs = transfer.upload(obs, self.device)
        result = cast(Acts, self.module).act(obs, nest.copy(state), explore)
        given = dict(result) if isinstance(result, Mapping) else {"action": result}
        if given.get("action") is None or (state is not None and given.get("state") is None):
            raise ValueError(f"act() must give 'action', and a recurrent agent also 'state'; got {list(given)}")
        next_state = given.pop("state", None)
        if state is not None:
            state = nest.apply(lambda before, after: after.to(before.dtype), state, next_state)
        return Decision(given.pop("action"), given, state)

    def restart(self, state: Nest, starting: Array) -> Nest:
        """`state`, with the initial state in the rows where `starting`, `[num_envs]`, is set."""
        on_host = not isinstance(starting, torch.Tensor) or starting.is_cpu
        if state is None or (on_host and not starting.any()):
            return state
        return nest.where(starting, self.initial_state(len(starting)), state)

    def copy(self) -> Self:
        """An actor with weights of its own, which still sees the Trainer."""
        module = copy.deepcopy(self.module)
        module.trainer = self.module.trainer
        return type(self)(module)
