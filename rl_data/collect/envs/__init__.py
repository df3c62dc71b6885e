"""Environments behind one interface, `VectorEnvAdapter`."""

from rl_data.collect.envs.adapter import VectorEnvAdapter
from rl_data.collect.envs.intake import EnvError
from rl_data.collect.envs.recipe import MAX_ENVS, EnvRecipe, close, method_of

__all__ = ["MAX_ENVS", "EnvError", "EnvRecipe", "VectorEnvAdapter", "close", "method_of"]
