# @package _global_
# Needs mjlab. Its observation groups are actor and critic.
env:
  _target_: rl_data.collect.presets.mjlab
  task: Mjlab-Cartpole-Balance
eval:
  every: 0  # only the final evaluation: an earlier one would cut the training episodes
