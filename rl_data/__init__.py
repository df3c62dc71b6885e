"""A Lightning DataModule for on- and off-policy reinforcement learning."""

import ast
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rl_data import returns as returns
    from rl_data.batch import Samples as Samples
    from rl_data.batch import Sequences as Sequences
    from rl_data.batch import Steps as Steps
    from rl_data.batch import Transitions as Transitions
    from rl_data.buffers.base import Buffer as Buffer
    from rl_data.buffers.draw import Draw as Draw
    from rl_data.buffers.hindsight import Hindsight as Hindsight
    from rl_data.buffers.nstep import NStepBuffer as NStepBuffer
    from rl_data.buffers.on_policy import EpisodeBuffer as EpisodeBuffer
    from rl_data.buffers.on_policy import RolloutBuffer as RolloutBuffer
    from rl_data.buffers.prioritized import Prioritized as Prioritized
    from rl_data.buffers.samplers import Held as Held
    from rl_data.buffers.samplers import Recent as Recent
    from rl_data.buffers.samplers import Sampler as Sampler
    from rl_data.buffers.sequence import SequenceBuffer as SequenceBuffer
    from rl_data.cli.saved import load_agent as load_agent
    from rl_data.collect.actors.options import RayOptions as RayOptions
    from rl_data.collect.envs.check import check_env as check_env
    from rl_data.collect.envs.recipe import EnvRecipe as EnvRecipe
    from rl_data.collect.multiagent.opponents import SelfPlay as SelfPlay
    from rl_data.collect.wrappers import ActionMask as ActionMask
    from rl_data.collect.wrappers import PreviousActionReward as PreviousActionReward
    from rl_data.datamodule import RLDataModule as RLDataModule
    from rl_data.datasets import export_minari as export_minari
    from rl_data.datasets import load_minari as load_minari
    from rl_data.lightning.export import export_policy as export_policy
    from rl_data.moments import ObservationNormalizer as ObservationNormalizer
    from rl_data.protocols import Acts as Acts
    from rl_data.protocols import Evaluates as Evaluates
    from rl_data.protocols import HasValue as HasValue
    from rl_data.protocols import Recurrent as Recurrent
    from rl_data.returns import GAE as GAE
    from rl_data.returns import Anneal as Anneal
    from rl_data.returns import Estimator as Estimator
    from rl_data.returns import GroupRelative as GroupRelative
    from rl_data.returns import Info as Info
    from rl_data.returns import MonteCarlo as MonteCarlo
    from rl_data.returns import NStep as NStep
    from rl_data.returns import Retrace as Retrace
    from rl_data.returns import ReturnToGo as ReturnToGo
    from rl_data.returns import Stream as Stream
    from rl_data.returns import Streams as Streams
    from rl_data.returns import TDLambda as TDLambda
    from rl_data.returns import VTrace as VTrace
    from rl_data.returns.transforms import Transform as Transform
    from rl_data.settings import RunError as RunError
    from rl_data.settings import SettingError as SettingError

# Each name above is imported when it is first asked for, so that `import rl_data` does not wait for torch.
_MODULE_OF = {
    alias.name: node.module
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("rl_data.")
    for alias in node.names
}
__all__ = [*_MODULE_OF, "returns"]


def __getattr__(name: str) -> object:
    if name == "returns":
        return import_module("rl_data.returns")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'rl_data' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_MODULE_OF[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
