# @package _global_
# DQfD on a sparse task. examples/record_demonstrations.py makes the dataset.
defaults:
  - override /buffer: nstep
  - override /agent: dqfd
  - override /sampler: prioritized

total_steps: 20_000
warmup_steps: 0
env:
  id: MountainCar-v0
demos:
  dataset: mountaincar/scripted-v0
  share: 0.25
  updates: 2_000
estimator:
  n: 10
  one_step: true
agent:
  exploration: 0.0
  normalize_obs: true
eval:
  every: 5_000
