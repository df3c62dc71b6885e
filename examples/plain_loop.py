"""A buffer without Lightning or Hydra: tabular Q-learning on FrozenLake, with 2-step returns.

python examples/plain_loop.py
"""

import gymnasium as gym
import numpy as np
import torch

from rl_data import NStep, NStepBuffer


def main(steps: int = 5_000) -> None:
    """Prints 0.77, which is 0.95 ** 5: the goal pays 1, and is six steps away."""
    env = gym.make("FrozenLake-v1", is_slippery=False)
    rng = np.random.default_rng(0)
    buffer = NStepBuffer(capacity=1_000, seed=0)
    estimator = NStep(n=2, gamma=0.95)
    q = torch.ones(16, 4)
    obs, _ = env.reset(seed=0)
    for step in range(steps):
        # A 2-step return is biased by a random second action, so exploration stops halfway and those steps age out.
        explores = step < steps / 2 and rng.random() < 0.2
        action = int(rng.integers(4) if explores else q[obs].argmax())
        next_obs, reward, terminated, truncated, _ = env.step(action)
        # Every argument has a leading axis of environments. next_obs is the true successor, never a reset.
        buffer.add([obs], [action], [reward], [next_obs], [terminated], [truncated])
        obs = env.reset()[0] if terminated or truncated else next_obs

        batch = buffer.sample(32, estimator)
        target = batch.returns + batch.discount * q[batch.next_obs].amax(-1)
        q[batch.obs, batch.action] += 0.1 * (target - q[batch.obs, batch.action])
    print(f"Value of the start: {q[0].max():.2f}")


if __name__ == "__main__":
    main()
