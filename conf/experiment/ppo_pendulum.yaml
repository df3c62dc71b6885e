# @package _global_
# PPO with continuous actions.
defaults:
  - override /buffer: rollout
  - override /env: pendulum
  - override /transforms: scale_by_return

gamma: 0.95
total_steps: 200_000
collect_steps: 256
agent:
  entropy_weight: 0.0
eval:
  every: 20_000
