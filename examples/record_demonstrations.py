"""Records a scripted MountainCar driver as a Minari dataset, for DQfD. Needs the minari extra.

python examples/record_demonstrations.py
python train.py experiment=dqfd_mountaincar
"""

import gymnasium as gym

from rl_data import NStepBuffer, export_minari


def main(episodes: int = 20) -> None:
    env = gym.make("MountainCar-v0")
    buffer = NStepBuffer(capacity=200 * episodes)
    for seed in range(episodes):
        obs, _ = env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            action = 2 if obs[1] >= 0 else 0  # Push the way that the car is moving.
            next_obs, reward, terminated, truncated, _ = env.step(action)
            buffer.add([obs], [action], [reward], [next_obs], [terminated], [truncated])
            obs = next_obs
    folder = export_minari(buffer, "mountaincar/scripted-v0", env.observation_space, env.action_space)
    print(f"Wrote {len(buffer):,} steps to {folder}")


if __name__ == "__main__":
    main()
