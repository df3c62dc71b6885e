"""Returns: pure functions on time-major `[T, B]` tensors, the estimators that use them, and transforms."""

from rl_data.returns.estimators import GAE as GAE
from rl_data.returns.estimators import MonteCarlo as MonteCarlo
from rl_data.returns.estimators import NStep as NStep
from rl_data.returns.estimators import Retrace as Retrace
from rl_data.returns.estimators import ReturnToGo as ReturnToGo
from rl_data.returns.estimators import TDLambda as TDLambda
from rl_data.returns.estimators import VTrace as VTrace
from rl_data.returns.functions import discounted as discounted
from rl_data.returns.functions import gae as gae
from rl_data.returns.functions import nstep as nstep
from rl_data.returns.functions import retrace as retrace
from rl_data.returns.functions import td_lambda as td_lambda
from rl_data.returns.functions import vtrace as vtrace
from rl_data.returns.info import Info as Info
from rl_data.returns.protocol import Estimator as Estimator
from rl_data.returns.schedules import Anneal as Anneal
from rl_data.returns.streams import Stream as Stream
from rl_data.returns.streams import Streams as Streams
from rl_data.returns.transforms import Baseline as Baseline
from rl_data.returns.transforms import Clip as Clip
from rl_data.returns.transforms import EpisodeReturn as EpisodeReturn
from rl_data.returns.transforms import Exponentiate as Exponentiate
from rl_data.returns.transforms import Normalize as Normalize
from rl_data.returns.transforms import Scale as Scale
from rl_data.returns.transforms import ScaleByReturn as ScaleByReturn
from rl_data.returns.transforms import Transform as Transform
