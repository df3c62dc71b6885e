# @package _global_
batch_size: 512
passes: 1
