# @package _global_
# Mnih et al. 2015, with Adam and the exploration schedule of the RL Zoo. Needs 7.2 GB for the buffer.
defaults:
  - override /buffer: nstep
  - override /env: atari

total_steps: 10_000_000
num_envs: 1
collect_steps: 4
batch_size: 32
updates: 1
warmup_steps: 100_000
buffer:
  capacity: 1_000_000
estimator:
  n: 1
agent:
  hidden: []  # the encoder ends in 512 units
  dueling: false
  lr: 1e-4
  final_lr: null
  target_every: 250
  epsilon: 0.01
  exploration: 0.1
