"""`GroupRelative`, the estimator of GRPO: it compares the episodes that began from one seed."""

from typing import ClassVar

import torch

from rl_data.batch import VECTOR_REWARD, Steps
from rl_data.devices import widest_float
from rl_data.returns import functions
from rl_data.returns.critic import Critic
from rl_data.returns.estimators import BuiltIn, Targets, Transforms
from rl_data.returns.schedules import Checks
from rl_data.settings import SettingError, choice, switch

GROUP = "group"  # In `steps.around`: int64 `[T, B, group_size]`, the columns of each column's group.
SERVED = "_served"  # A bool target. A round leaves out the steps where it is False.
NEEDS_GROUPS = "GroupRelative compares the episodes of a group: use buffer=episode, with buffer.group_size of 2 or more"


class GroupRelative(BuiltIn):
    """Group-relative advantages (Shao et al. 2024, "DeepSeekMath"). Needs `EpisodeBuffer(group_size=...)`.

        advantage = (total - mean) / (std + 1e-8)

    `total` is the undiscounted reward of the step's whole episode. `mean` and `std` are those of the totals in its
    group, and `std` divides by `group_size`. `returns` is the undiscounted return-to-go. Nothing is bootstrapped.

    Args:
        std: False leaves the division out.
        drop_equal: serve no group whose totals are all equal. Its advantages are 0.
        transforms: of the rewards, the returns or the advantage.
    """

    capturable = True
    obs_through_critic = True
    serves = ("episode",)
    _own_needs = ()
    _checks: ClassVar[Checks] = BuiltIn._checks | {
        "gamma": lambda name, gamma: choice(f"GroupRelative's {name}", gamma, (1.0,)),
        "std": switch,
        "drop_equal": switch,
    }

    def __init__(self, std: bool = True, drop_equal: bool = False, transforms: Transforms = ()) -> None:
        super().__init__(1.0, transforms)
        self.std = std
        self.drop_equal = drop_equal

    def targets(self, steps: Steps, critic: Critic) -> Targets:
        """`returns` and `advantage`, `[T, B]`. Each column of `steps` is one whole episode."""
        if not steps.around or GROUP not in steps.around:
            raise SettingError(NEEDS_GROUPS)
        if self.drop_equal and VECTOR_REWARD in steps.extras:
            raise SettingError("drop_equal needs one total for each episode, and the reward is a vector: sum it first")
        reward = torch.where(steps.valid, steps.reward, 0.0)  # A transform may have made the padding nonzero.
        # In float32, equal rewards in another order could give totals that differ, and the division would magnify that.
        total = reward.sum(0, dtype=widest_float(reward.device))
        gaps = total[:, None] - total[steps.around[GROUP][0]]  # `[B, group_size]`, exactly 0 between equal totals.
        advantage = gaps.mean(1)
        if self.std:
            advantage = advantage / (gaps.std(1, correction=0) + 1e-8)
        targets = {
            "returns": functions.discounted(reward, steps.terminated, steps.truncated, gamma=1.0),
            "advantage": torch.where(steps.valid, advantage.to(reward), 0.0),
        }
        if self.drop_equal:
            targets[SERVED] = steps.valid & (gaps != 0).any(1)
        return targets

    def _tuning(self) -> tuple[object, ...]:
        return *super()._tuning(), self.std
