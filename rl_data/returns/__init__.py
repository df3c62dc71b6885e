"""Returns: pure functions on time-major `[T, B]` tensors, the estimators that use them, and transforms."""

from rl_data.returns.estimators import GAE, MonteCarlo, NStep, Retrace, ReturnToGo, TDLambda, VTrace
from rl_data.returns.functions import discounted, gae, nstep, retrace, td_lambda, vtrace
from rl_data.returns.protocol import Estimator
from rl_data.returns.schedules import Anneal
from rl_data.returns.streams import Info, Stream, Streams
from rl_data.returns.transforms import (
    Baseline,
    Clip,
    EpisodeReturn,
    Exponentiate,
    Normalize,
    Scale,
    ScaleByReturn,
    Transform,
)

__all__ = [
    "GAE",
    "Anneal",
    "Baseline",
    "Clip",
    "EpisodeReturn",
    "Estimator",
    "Exponentiate",
    "Info",
    "MonteCarlo",
    "NStep",
    "Normalize",
    "Retrace",
    "ReturnToGo",
    "Scale",
    "ScaleByReturn",
    "Stream",
    "Streams",
    "TDLambda",
    "Transform",
    "VTrace",
    "discounted",
    "gae",
    "nstep",
    "retrace",
    "td_lambda",
    "vtrace",
]
