# @package _global_
# R2D2 on CartPole with both velocities hidden.
defaults:
  - override /buffer: sequence
  - override /env: cartpole_novel

total_steps: 200_000
estimator:
  n: 5
eval:
  every: 20_000
