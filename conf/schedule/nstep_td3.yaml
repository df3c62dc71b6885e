# @package _global_
total_steps: 20_000
num_envs: 1
collect_steps: 1
batch_size: 256
updates: 1
warmup_steps: 1_000
eval:
  every: 5_000
