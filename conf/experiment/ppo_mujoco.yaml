# @package _global_
# Schulman et al. 2017, with the normalisation of OpenAI Baselines. Needs the mujoco extra.
defaults:
  - override /buffer: rollout
  - override /transforms: scale_by_return

total_steps: 1_000_000
num_envs: 1
collect_steps: 2048
batch_size: 64
passes: 10
env:
  id: InvertedPendulum-v5
agent:
  lr: 3e-4
  entropy_weight: 0.0
eval:
  every: 100_000
