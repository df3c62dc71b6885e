# @package _global_
# The RL Zoo's settings for PPO on CartPole-v1.
defaults:
  - override /buffer: rollout

gamma: 0.98
total_steps: 100_000
num_envs: 8
collect_steps: 32
batch_size: 256
passes: 20
estimator:
  lam: 0.8
agent:
  final_clip: 0.0
  entropy_weight: 0.0
  normalize_obs: false
eval:
  every: 0
