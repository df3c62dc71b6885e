_target_: rl_data.collect.tasks.BitFlip
kwargs:
  bits: 15
