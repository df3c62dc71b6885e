# @package _global_
# Needs Isaac Lab 3, installed as its own manual says.
env:
  _target_: rl_data.collect.presets.isaaclab
  task: Isaac-Cartpole
eval:
  every: 0  # only the final evaluation: an earlier one would cut the training episodes
