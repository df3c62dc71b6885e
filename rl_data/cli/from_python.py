"""Opens a checkpoint that a Trainer saved in Python. It has no config, but may name its agent and its environment."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import lightning as L
from lightning_utilities.core.apply_func import apply_to_collection
from omegaconf import Container, OmegaConf

from rl_data.agents.saving import SPACE_NAMES, constructor_spaces_in
from rl_data.cli.arguments import default_config
from rl_data.cli.config import Section, parameters_of
from rl_data.collect.spaces import Spaces
from rl_data.lightning.checkpoint import origin_of
from rl_data.protocols import State
from rl_data.settings import SettingError

MakeAgent = Callable[..., L.LightningModule]
GIVE_AGENT = "--agent module.Name on the command line, agent= in load_agent"


def record_of(checkpoint: State) -> State:
    """A record like that of a command-line run: the default config, with what the checkpoint says about its run."""
    origin = origin_of(checkpoint)
    config = default_config()
    config |= {"buffer": {}, "estimator": {}, "trainer": {}, "agent": _agent_section(checkpoint, origin.get("agent"))}
    config |= {key: origin[key] for key in ("groups", "global_state", "teams", "sides") if key in origin}
    config["env"]["id"] = origin.get("env_id")
    config["eval"] |= {key: origin[f"eval_{key}"] for key in ("max_steps", "explore") if f"eval_{key}" in origin}
    return {"config": config, "overrides": [], "config_dir": None}


def build_agent(make: MakeAgent, checkpoint: State, spaces: Spaces | None, path: Path) -> L.LightningModule:
    """Call `make` with the spaces and the saved hyperparameters that it takes, as `load_from_checkpoint` would."""
    if inspect.isclass(make) and "hparams_name" in checkpoint and "hyper_parameters" not in checkpoint:
        raise SettingError(
            f"the hyperparameters in {path} hold objects that could run code. Add --trust (trust=True), or give a "
            f"function that builds the agent: {GIVE_AGENT}"
        )
    named_spaces = constructor_spaces_in(checkpoint) or dict(zip(SPACE_NAMES, spaces or (), strict=False))
    offered = named_spaces | _hyperparameters(checkpoint)
    parameters, takes_more = parameters_of(make)
    arguments = {name: value for name, value in offered.items() if takes_more or name in parameters}
    try:
        inspect.signature(make).bind(**arguments)
    except TypeError as error:
        for_spaces = "" if spaces else "; or, if that is a space, the environment: --env, or env="
        raise SettingError(
            f"{path} does not hold all of the agent's arguments ({error}). Give a function that builds it: "
            f"{GIVE_AGENT}{for_spaces}"
        ) from None
    if inspect.isclass(make) and "hyper_parameters" not in checkpoint and (unsaved := parameters.keys() - arguments):
        warnings.warn(
            f"{path} holds no hyperparameters, so {make.__name__} gets its default {', '.join(sorted(unsaved))}. If it "
            f"trained with others, give a function that builds it: {GIVE_AGENT}",
            stacklevel=1,
        )
    agent = make(**arguments)
    if not isinstance(agent, L.LightningModule):
        raise SettingError(f"the agent must be a LightningModule; got {type(agent).__name__}")
    agent.on_load_checkpoint(checkpoint)
    return agent


def _hyperparameters(checkpoint: State) -> dict[str, Any]:
    """What `save_hyperparameters()` saved, by argument. Names with an underscore are `LightningCLI`'s own."""
    saved: Mapping[str, Any] = checkpoint.get("hyper_parameters", {})
    if (name := checkpoint.get("hparams_name")) not in (None, "kwargs"):  # They were a single argument.
        return {str(name): saved}
    return {name: value for name, value in saved.items() if not name.startswith("_")}


def _agent_section(checkpoint: State, target: str | None) -> Section:
    """The agent as a config section, so that the checks of trust see its class and its arguments."""
    arguments: Section = apply_to_collection(_hyperparameters(checkpoint), Container, OmegaConf.to_container)
    return {**arguments, "_target_": target}
