"""The sampler for prioritized replay. The priorities themselves are stored in the buffer's sum trees."""

import math

import numpy as np
import torch
from torch import Tensor

from rl_data import graphs
from rl_data.attributes import guard_arguments
from rl_data.buffers.samplers import Held
from rl_data.nest import Rows
from rl_data.settings import positive, within

ETA = 0.9


@guard_arguments("alpha", "final_beta", "eps", "eta")
class Prioritized:
    """Prioritized replay (Schaul et al. 2016, "Prioritized Experience Replay").

    Probability follows `(|error| + eps)**alpha`. `batch.weight` follows `probability**-beta`, scaled so that the
    batch's largest is 1. A sequence's error is `eta * max + (1 - eta) * mean` over its learning steps.

    `beta` moves linearly to `final_beta` as `progress` goes from 0 to 1; `RLDataModule` sets `progress`.
    """

    capturable = True

    def __init__(
        self, alpha: float = 0.6, beta: float = 0.4, *, final_beta: float = 1.0, eps: float = 1e-6, eta: float = ETA
    ) -> None:
        self.alpha = within("alpha", alpha, 0, math.inf)
        self.eps = positive("eps", eps)
        self.eta = within("eta", eta)
        self.first_beta = within("beta", beta)
        self.final_beta = within("final_beta", final_beta)
        self.progress = 0.0

    @property
    def beta(self) -> float:
        """The importance-sampling exponent at the current `progress`."""
        return self.first_beta + self.progress * (self.final_beta - self.first_beta)

    def draw(self, held: Held, n: int, rng: np.random.Generator) -> tuple[Rows, Rows | None]:
        """`n` indices drawn by priority, and their importance weights, each `[n]`."""
        index, masses = held.by_priority(held.fractions(n, rng))
        return index, self.weights(masses)

    def weights(self, masses: Rows) -> Tensor:
        """float32 `[B]`: the importance weights of rows whose priorities are `masses`, `[B]`."""
        if not isinstance(masses, Tensor):
            return torch.from_numpy(((masses[masses.argmin()] / masses) ** self.beta).astype(np.float32))
        dtype = np.float64 if masses.dtype == torch.float64 else np.float32
        beta = graphs.from_host(lambda: np.array(self.beta, dtype), masses.device)
        return (masses.min() / masses).pow_(beta).float()
