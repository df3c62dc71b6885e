"""`ModulePolicy`, through which the collector and the estimators call the user's LightningModule."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from operator import attrgetter
from typing import Protocol, cast

import numpy as np
import torch
from lightning import LightningModule
from torch import nn

from rl_data import graphs, nest, transfer
from rl_data.collect.multiagent.collector import Opponent
from rl_data.lightning.mirroring import AttributeTracker, Mirror
from rl_data.moments import ObservationNormalizer
from rl_data.nest import Nest
from rl_data.protocols import Acts, Array, PolicyOutput, Recurrent
from rl_data.settings import RunError, SettingError

# For a module that overrides none of these, switching the mode only sets the flag `training`.
_DEFAULT_MODE_METHODS = nn.Module.train, nn.Module.eval, nn.Module.__setattr__


class ModulePolicy:
    """The `Policy` for a LightningModule. It moves observations to the module's device.

    Args:
        device: needed if `module` is one group's part of an agent, which may be a plain `nn.Module`.
    """

    def __init__(self, module: LightningModule, device: torch.device | None = None) -> None:
        self.module = module
        self.device = device or module.device  # Cached, as Lightning's property is slow. `inference` refreshes it.
        self.stores_state = bool(getattr(module, "stores_state", True))
        self._groups: dict[str, ModulePolicy] = {}
        self.normalizers = [part for part in module.modules() if isinstance(part, ObservationNormalizer)]

    def has(self, method: str) -> bool:
        """Whether the agent has that method. A method that is set to None counts as missing."""
        return callable(getattr(self.module, method, None))

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Disable gradients and switch to eval mode. Afterwards each submodule is back in its earlier mode."""
        if isinstance(self.module, LightningModule) and self.module.device != self.device:
            self.device = self.module.device
            self._groups.clear()
        # `module.eval()` takes longer than a small network's forward, so the flag is set directly where that is safe.
        flags = []
        custom = []
        custom_modes = []
        parts: list[nn.Module | None] = [self.module]
        for part in parts:
            if part is None:
                continue
            attributes = vars(part)
            kind = type(part)
            if (kind.train, kind.eval, kind.__setattr__) == _DEFAULT_MODE_METHODS and "train" not in attributes:
                flags.append((attributes, attributes["training"]))
                parts += attributes["_modules"].values()
            elif any(map(attrgetter("training"), part.modules())):
                custom.append(part)
                custom_modes += [(each, each.training) for each in part.modules()]
        for attributes, _ in flags:
            attributes["training"] = False
        for part in custom:
            part.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for part, training in custom_modes:  # Parents come first, and their `train` may have set a child already.
                if part.training != training:
                    part.train(training)
            for attributes, training in flags:
                attributes["training"] = training

    def initial_state(self, num_envs: int) -> Nest:
        """`[num_envs, ...]` on the agent's device, or None for a feed-forward agent."""
        if not self.has("initial_state"):
            return None
        state = cast(Recurrent, self.module).initial_state(num_envs)
        return nest.apply(lambda leaf: nest.to_device(leaf.detach(), self.device), state)

    def stored_state(self) -> Nest:
        """An example of the state that is stored with the steps, `[1, ...]`. None if the agent learns without one."""
        return self.initial_state(1) if self.stores_state else None

    def act(self, obs: Nest, state: Nest, explore: bool) -> PolicyOutput:
        """Choose actions for `obs`, `[num_envs, ...]`."""
        if state is None and type(obs) is np.ndarray and self.device == nest.CPU:
            result: Nest = cast(Acts, self.module).act(torch.from_numpy(obs.copy()), None, explore)
        else:
            result = self._act(obs, state, explore)
        if state is None and type(result) is torch.Tensor:
            return PolicyOutput(result, {}, None)
        return _policy_output(result, state)

    def act_in_groups(self, obs: Mapping[str, Nest], state: Nest, explore: bool) -> dict[str, PolicyOutput]:
        """Choose each group's actions. The agent returns `{group: result}`, or `{"action": {group: ...}, ...}`."""
        result = self._act(obs, state, explore)
        if isinstance(result, Mapping) and isinstance(result.get("action"), Mapping):
            given = {key: values for key, values in result.items() if values is not None}
            result = {name: {key: values.get(name) for key, values in given.items()} for name in result["action"]}
        if not isinstance(result, Mapping) or result.keys() != obs.keys():
            found = list(result) if isinstance(result, Mapping) else f"a {type(result).__name__}"
            raise RunError(f"act() must give a dict by group, with the keys {list(obs)}; got {found}")
        return {name: _policy_output(result[name], state and state[name]) for name in obs}

    def group(self, name: str) -> "ModulePolicy":
        """The policy of the module that the agent's `group(name)` returns. Without `group`, one with no methods."""
        if name not in self._groups:
            member = cast(_HasGroups, self.module).group(name) if self.has("group") else nn.Module()
            self._groups[name] = ModulePolicy(cast(LightningModule, member), self.device)
        return self._groups[name]

    def restart(self, state: Nest, starting: Array) -> Nest:
        """`state`, with the initial state in the rows where `starting`, `[num_envs]`, is set."""
        on_host = not isinstance(starting, torch.Tensor) or starting.is_cpu
        if state is None or (on_host and not starting.any()):
            return state
        return nest.where(starting, self.initial_state(len(starting)), state)

    def copy(self) -> "ModulePolicyCopy":
        """A policy with a deep copy of the agent."""
        return ModulePolicyCopy(self.module)

    def _act(self, obs: Nest, state: Nest, explore: bool) -> Nest:
        # `upload` copies, so that an agent that modifies `obs` in place cannot change what is stored.
        obs = transfer.upload(obs, self.device)
        return graphs.run("act" if explore else "evaluate", _act_on_copy, self.module, obs, state, explore)


class ModulePolicyCopy(ModulePolicy):
    """The `PolicyCopy` for a LightningModule. The copy is attached to the Trainer of the `original`."""

    def __init__(self, original: LightningModule) -> None:
        super().__init__(copy.deepcopy(original))
        with suppress(RuntimeError):  # It has no Trainer.
            self.module.trainer = original.trainer
        self._tracker = AttributeTracker(original)
        self._mirror = Mirror(self.module)

    def refresh(self) -> None:
        """See `PolicyCopy.refresh`."""
        self._mirror.load(self._tracker.module.state_dict(), self._tracker.changes())

    def original_acting(self) -> AbstractContextManager[None]:
        """See `PolicyCopy.original_acting`."""
        return self._tracker.paused()


def as_opponent(given: object) -> Opponent:
    """Convert the argument `eval_opponent` to the form that evaluation takes."""
    if isinstance(given, LightningModule):
        return ModulePolicy(given)
    if given not in (None, "random"):
        raise SettingError(f"eval_opponent must be 'random', or a LightningModule that acts; got {given!r}")
    return None if given is None else "random"


class _HasGroups(Protocol):
    def group(self, name: str, /) -> nn.Module: ...


def _act_on_copy(module: Acts, obs: Nest, state: Nest, explore: bool) -> Nest:
    graphs.uses(module)
    return module.act(obs, nest.copy(state), explore)


def _policy_output(result: Nest, state: Nest) -> PolicyOutput:
    given = dict(result) if isinstance(result, Mapping) else {"action": result}
    if given.get("action") is None or (state is not None and given.get("state") is None):
        raise ValueError(f"act() must give 'action', and a recurrent agent also 'state'; got {list(given)}")
    next_state = given.pop("state", None)
    if state is not None:
        state = nest.apply(lambda before, after: after.to(before.dtype), state, next_state)
    return PolicyOutput(given.pop("action"), given, state)
