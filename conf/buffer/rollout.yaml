# @package _global_
defaults:
  - override /estimator: gae
  - override /agent: ppo

buffer:
  _target_: rl_data.RolloutBuffer
  length: null  # serve sequences of this length, for a recurrent agent
  recompute: false
  frame_stack: ${frame_stack}
  storage: auto

total_steps: 150_000
num_envs: 8
collect_steps: 128
batch_size: 128
passes: 10
