"""Environments behind one interface, `rl_data.protocols.Envs`."""

from rl_data.collect.envs.recipe import EnvRecipe, close, method_of
from rl_data.collect.envs.stepper import Stepper

__all__ = ["EnvRecipe", "Stepper", "close", "method_of"]
