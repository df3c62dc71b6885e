# @package _global_
# The RL Zoo's sizes and schedule for DQN on CartPole-v1, with 3-step returns and a lower, falling learning rate.
defaults:
  - override /buffer: nstep

total_steps: 50_000
num_envs: 1
collect_steps: 256
batch_size: 64
updates: 128
warmup_steps: 1_000
buffer:
  capacity: 100_000
estimator:
  n: 3
agent:
  hidden: [256, 256]
  double: false
  dueling: false
  target_every: 128
  epsilon: 0.04
  exploration: 0.16
eval:
  every: 0
