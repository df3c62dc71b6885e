# @package _global_
# The RL Zoo's settings for TD3 on Pendulum-v1.
defaults:
  - override /buffer: nstep
  - override /agent: td3
  - override /env: pendulum

gamma: 0.98
total_steps: 20_000
warmup_steps: 10_000
estimator:
  n: 1
eval:
  every: 0
