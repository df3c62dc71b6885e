# @package _global_
# Recurrent PPO on CartPole with both velocities hidden.
defaults:
  - override /buffer: rollout
  - override /env: cartpole_novel
  - override /transforms: scale_by_return

gamma: 0.99
total_steps: 500_000
num_envs: 16
collect_steps: 32
batch_size: 24  # at most this many sequences, so a pass usually has two batches
passes: 8
buffer:
  length: 16
estimator:
  lam: 0.95
agent:
  memory: 64
  hidden: [64]
  lr: 2e-3
  entropy_weight: 0.0
eval:
  every: 50_000
