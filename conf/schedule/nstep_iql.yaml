# @package _global_
num_envs: 1
collect_steps: 1
batch_size: 256
updates: 1
warmup_steps: 0  # it starts from a dataset
