"""Environments behind one interface, `Stepper`."""

from rl_data.collect.envs.intake import EnvError
from rl_data.collect.envs.recipe import MAX_ENVS, EnvRecipe, close, method_of
from rl_data.collect.envs.stepper import Stepper

__all__ = ["MAX_ENVS", "EnvError", "EnvRecipe", "Stepper", "close", "method_of"]
