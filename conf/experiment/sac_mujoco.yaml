# @package _global_
# Haarnoja et al. 2018, with the RL Zoo's warm-up. Needs the mujoco extra.
defaults:
  - override /buffer: nstep
  - override /agent: sac

total_steps: 1_000_000
warmup_steps: 10_000
env:
  id: HalfCheetah-v5
buffer:
  capacity: 1_000_000
estimator:
  n: 1
agent:
  lr: 3e-4
eval:
  every: 50_000
