# @package _global_
# Schulman et al. 2017, with the 4 passes and value clipping of OpenAI Baselines.
defaults:
  - override /buffer: rollout
  - override /env: atari

total_steps: 10_000_000
num_envs: 8
collect_steps: 128
batch_size: 256
passes: 4
agent:
  hidden: []  # the encoder ends in 512 units
  lr: 2.5e-4
  clip: 0.1
  clip_value: true
  normalize_obs: false
