# @package _global_
# No environment: the run learns from demos.dataset alone, for demos.updates batches.
total_steps: 0
