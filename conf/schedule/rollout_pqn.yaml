# @package _global_
collect_steps: 32
batch_size: 64
passes: 4
