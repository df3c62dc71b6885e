# @package _global_
# The settings of gymnax-blines for PPO on gymnax's Breakout-MinAtar. Needs gymnax.
defaults:
  - override /buffer: rollout
  - override /env: gymnax

gamma: 0.999
total_steps: 10_000_000
num_envs: 64
collect_steps: 128
batch_size: 1024
passes: 4
env:
  task: Breakout-MinAtar
agent:
  hidden: [256, 256]
  activation: relu
  lr: 5e-4
  final_lr: null
  clip_value: true
  value_weight: 0.25  # gymnax-blines halves the squared error, and then weighs it by 0.5
  normalize_obs: false
eval:
  every: 0
