"""Environments behind one interface, `VectorEnvAdapter`.

The names are imported on first use, because environment workers import this package and must not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rl_data.collect.envs.adapter import VectorEnvAdapter
    from rl_data.collect.envs.recipe import MAX_ENVS, EnvRecipe, close, method_of

__all__ = ["MAX_ENVS", "EnvRecipe", "VectorEnvAdapter", "close", "method_of"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "adapter" if name == "VectorEnvAdapter" else "recipe"
    return getattr(import_module(f"{__name__}.{module}"), name)
