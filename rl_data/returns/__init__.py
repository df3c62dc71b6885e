"""Returns: pure functions on time-major `[T, B]` tensors, the estimators that use them, and transforms."""

from rl_data.returns.estimators import GAE, MonteCarlo, NStep, Retrace, TDLambda, VTrace
from rl_data.returns.functions import discounted, gae, nstep, retrace, td_lambda, vtrace
from rl_data.returns.protocol import Estimator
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
    "Baseline",
    "Clip",
    "EpisodeReturn",
    "Estimator",
    "Exponentiate",
    "MonteCarlo",
    "NStep",
    "Normalize",
    "Retrace",
    "Scale",
    "ScaleByReturn",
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
