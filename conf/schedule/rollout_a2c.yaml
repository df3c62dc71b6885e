# @package _global_
collect_steps: 16
batch_size: 128
passes: 1
