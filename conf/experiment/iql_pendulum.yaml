# @package _global_
# IQL, offline, on episodes of which a quarter are skilled. examples/record_mixed.py makes the dataset.
defaults:
  - override /buffer: nstep
  - override /agent: iql
  - override /env: pendulum
  - override /transforms: [scale_reward]

gamma: 0.98
total_steps: 0  # the environment only evaluates
demos:
  dataset: pendulum/mixed-v0
  updates: 3_000
estimator:
  n: 5
agent:
  hidden: [64, 64]
  lr: 1e-2
  final_lr: 0.0
  tau: 0.05
  expectile: 0.9
  beta: 10.0
  normalize_obs: true
eval:
  every: 0
