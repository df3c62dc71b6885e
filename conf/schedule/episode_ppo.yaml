# @package _global_
batch_size: 128
passes: 10
