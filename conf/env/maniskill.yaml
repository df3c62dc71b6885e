# @package _global_
# Needs mani_skill, and a GPU for more than one environment.
env:
  _target_: rl_data.collect.presets.maniskill
  task: PushCube-v1
  obs_mode: state
eval:
  every: 0  # only the final evaluation: an earlier one would cut the training episodes
