"""Records Pendulum episodes of mixed quality as a Minari dataset, for IQL. Needs the minari extra.

python examples/record_mixed.py
python train.py experiment=iql_pendulum                 # IQL
python train.py experiment=iql_pendulum agent.beta=0    # behaviour cloning, with the same network and updates
"""

import gymnasium as gym
import numpy as np

from rl_data import NStepBuffer, export_minari


def swing_up(obs: np.ndarray) -> float:
    """Pump the energy towards that of standing still at the top, and balance once there."""
    cos, sin, speed = obs
    if cos > 0.85:
        return -10 * np.arctan2(sin, cos) - 2 * speed
    return speed * (15 * (1 - cos) - speed**2 / 2)


def main(episodes: int = 100) -> None:
    env = gym.make("Pendulum-v1")
    rng = np.random.default_rng(0)
    buffer = NStepBuffer(capacity=200 * episodes)
    returns = np.zeros(episodes)
    skilled = np.arange(episodes) % 4 == 0  # The other three quarters act at random.
    for episode in range(episodes):
        obs, _ = env.reset(seed=episode)
        terminated = truncated = False
        while not (terminated or truncated):
            torque = swing_up(obs) + rng.normal(0, 0.3) if skilled[episode] else rng.uniform(-2, 2)
            action = np.clip([torque], -2, 2).astype(np.float32)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            buffer.add([obs], [action], [reward], [next_obs], [terminated], [truncated])
            returns[episode] += reward
            obs = next_obs
    folder = export_minari(buffer, "pendulum/mixed-v0", env.observation_space, env.action_space)
    print(f"Wrote {len(buffer):,} steps to {folder}")
    print(f"Mean return: {returns[skilled].mean():.0f} skilled, {returns[~skilled].mean():.0f} at random")


if __name__ == "__main__":
    main()
