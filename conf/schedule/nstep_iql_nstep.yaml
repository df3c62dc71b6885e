# @package _global_
estimator:
  n: 1  # a longer window follows the data's actions, not the best ones
