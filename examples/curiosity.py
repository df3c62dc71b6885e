"""Your own estimator: a count-based curiosity bonus, then GAE.

python train.py buffer=rollout estimator._target_=examples.curiosity.Curious estimator.bonus=0.1
"""

from collections import Counter
from dataclasses import replace

import torch

from rl_data import GAE, Steps


class Curious:
    horizon = None  # the whole rollout
    needs = ("value",)

    def __init__(self, gamma: float, lam: float = 0.95, bonus: float = 0.1, cell: float = 0.5):
        self.gae = GAE(gamma=gamma, lam=lam)
        self.bonus = bonus
        self.cell = cell
        self.visits = Counter()

    def __call__(self, steps: Steps, agent):
        cells = [tuple(row) for row in (steps.next_obs[steps.valid] / self.cell).floor().long().tolist()]
        self.visits.update(cells)
        bonus = torch.zeros_like(steps.reward)
        bonus[steps.valid] = self.bonus * steps.reward.new_tensor([self.visits[cell] for cell in cells]).rsqrt()
        # Keys other than the targets arrive in batch.extras.
        return {**self.gae(replace(steps, reward=steps.reward + bonus), agent), "bonus": bonus}

    # With these two, the counts are part of a checkpoint.
    def state_dict(self):
        return dict(self.visits)

    def load_state_dict(self, state):
        self.visits = Counter(state)
