"""One reference agent for each group of a multi-agent environment, combined into one LightningModule."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from lightning.pytorch.core.hooks import ModelHooks
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch.optim import Optimizer

from rl_data.agents import saving
from rl_data.agents.base import Agent
from rl_data.lightning.patching import patched
from rl_data.nest import Nest
from rl_data.settings import SettingError

_FEEDBACK_KEYS = ("priority", "write")  # Outputs that go back to the buffers, and are not logged.
_HOOKS = [*(name for name in vars(ModelHooks) if not name.startswith("_")), "optimizer_step", "backward"]


class Groups(Agent):
    """Each member acts for its group, and learns from that group's batch as it would alone.

    One optimizer steps them all, with each member's own learning rate, schedule and clipping. The outputs of a member's
    `loss` are logged as `train/<group>/<name>`.

    Args:
        agents: the members, by the names of their groups. They must share no weights.
    """

    capturable = True  # Acting and updating keep no state in Python, and draw random numbers only on the device.

    def __init__(self, agents: Mapping[str, Agent]) -> None:
        if not agents or not all(isinstance(each, Agent) and each.automatic_optimization for each in agents.values()):
            raise SettingError("Groups takes an Agent under automatic optimisation for each group, by the group's name")
        for agent in agents.values():
            self._refuse_uncalled_hooks(type(agent))
        observation_space = spaces.Dict([(name, agent.observation_space) for name, agent in agents.items()])
        action_space = spaces.Dict([(name, agent.action_space) for name, agent in agents.items()])
        super().__init__(observation_space, action_space, lr=next(iter(agents.values())).lr)
        self.members = dict(agents)
        self._own_optimizers: dict[str, Optimizer] = {}  # Never stepped. A member's hooks get its one as `optimizer`.
        for name, agent in agents.items():
            self.add_module(f"group_{name}", agent)  # Lightning sets `trainer` only on direct children.

    @property
    def learns_from(self) -> tuple[str, ...]:  # type: ignore[override]
        """The kinds of buffer that the first member learns from. Each member is also checked separately."""
        return next(iter(self.members.values())).learns_from

    def group(self, name: str) -> Agent:
        """The member for that group."""
        if name not in self.members:
            raise SettingError(f"Groups has no agent for the group {name!r}; it has {list(self.members)}")
        return self.members[name]

    def act(self, obs: Nest, state: Nest = None, explore: bool = False) -> dict[str, Nest]:
        """Each member's `act`, as a dict by group. `obs` and `state` are dicts by group too."""
        return {name: self.group(name).act(obs[name], state and state[name], explore) for name in obs}

    @contextmanager
    def around_update(self) -> Iterator[None]:
        """Enter each member's `around_update`."""
        with ExitStack() as stack, patched(self, "_in_around_update", True):
            for agent in self.members.values():
                stack.enter_context(agent.around_update())
            yield

    def training_step(self, batch: Mapping[str, Any], batch_idx: int) -> dict[str, Any]:
        """The sum of the members' losses, and their priorities by group."""
        results = {name: agent.training_step(batch[name], batch_idx) for name, agent in self.members.items()}
        outputs: dict[str, Any] = {"loss": torch.stack([result["loss"] for result in results.values()]).sum()}
        for name, result in results.items():
            for key, value in result.items():
                if key in _FEEDBACK_KEYS:
                    outputs.setdefault(key, {})[name] = value
                else:
                    outputs[f"{name}/{key}"] = value.detach() if key == "loss" else value
        return outputs

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """One optimizer of the members' class, with the parameter groups of all members."""
        groups: list[dict[str, Any]] = []
        for name, agent in self.members.items():
            own = agent.configure_optimizers()
            if not isinstance(own, Optimizer) or any(type(own) is not type(o) for o in self._own_optimizers.values()):
                raise SettingError("the members of Groups must have one optimizer each, of one kind, and no scheduler")
            self._own_optimizers[name] = own
            agent.first_param_group = len(groups)
            groups += own.param_groups
            kind: Callable[..., Optimizer] = type(own)
        optimizer = kind(groups)  # Each parameter group carries its own settings.
        optimizer.register_load_state_dict_pre_hook(partial(saving.with_present_settings, self.trainer))
        return optimizer

    def setup(self, stage: str) -> None:
        """Call each member's `setup`."""
        super().setup(stage)
        for agent in self.members.values():
            agent.setup(stage)

    def on_train_start(self) -> None:
        """Point the members' optimizers at the current parameter groups: loading a checkpoint replaces them."""
        self.train()
        groups = self.trainer.optimizers[0].param_groups
        for name, agent in self.members.items():
            own = self._own_optimizers[name]
            own.param_groups = groups[agent.first_param_group :][: len(own.param_groups)]
            agent.on_train_start()

    def on_train_end(self) -> None:
        """Call each member's `on_train_end`."""
        for agent in self.members.values():
            agent.on_train_end()

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Call each member's hook, with an optimizer that has only that member's parameter groups."""
        for name, agent in self.members.items():
            agent.on_before_optimizer_step(self._own_optimizers[name])

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip each member's gradient separately."""
        for name, agent in self.members.items():
            agent.configure_gradient_clipping(self._own_optimizers[name], gradient_clip_val, gradient_clip_algorithm)

    def after_update(self, updates_done: int) -> None:
        """Call each member's `after_update`."""
        for agent in self.members.values():
            agent.after_update(updates_done)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the spaces, and each member's own entries under `rl_data_groups`."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["rl_data_groups"] = {name: {} for name in self.members}
        for name, agent in self.members.items():
            agent.on_save_checkpoint(checkpoint["rl_data_groups"][name])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Give each member its own entries."""
        for name, agent in self.members.items():
            agent.on_load_checkpoint(checkpoint["rl_data_groups"][name])

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_own_optimizers": {}}

    def _forget_outputs(self) -> None:
        for agent in self.members.values():
            agent._forget_outputs()

    def _refuse_uncalled_hooks(self, member: type[Agent]) -> None:
        """Lightning calls only this module's hooks, so a member's hook runs only if this class forwards it."""
        for hook in _HOOKS:
            if _overrides(member, hook) and not _overrides(type(self), hook):
                raise SettingError(
                    f"Groups would never call {member.__name__}.{hook}. Use before_update or after_update, or call it "
                    f"from {hook} in a subclass of Groups"
                )


def _overrides(kind: type[Agent], hook: str) -> bool:
    return any(hook in vars(base) for base in kind.__mro__ if base not in Agent.__mro__)
