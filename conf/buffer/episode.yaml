# @package _global_
defaults:
  - override /estimator: monte_carlo
  - override /agent: reinforce

buffer:
  _target_: rl_data.EpisodeBuffer
  max_episode_steps: 100_000
  group_size: null  # this many environments share a seed, and a round is one episode in each
  length: null
  recompute: false
  frame_stack: ${frame_stack}
  storage: auto

total_steps: 300_000
num_envs: 8
collect_steps: 128  # a round goes on until it has this many finished steps for each environment
batch_size: 512
passes: 1
eval:
  every: 30_000
