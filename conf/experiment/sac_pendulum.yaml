# @package _global_
# The RL Zoo's settings for SAC on Pendulum-v1.
defaults:
  - override /buffer: nstep
  - override /agent: sac
  - override /env: pendulum

total_steps: 20_000
estimator:
  n: 1
eval:
  every: 0
