# @package _global_
# PPO plays Connect Four against itself and its earlier weights, and is scored against random legal play.
defaults:
  - override /buffer: rollout
  - override /env: pettingzoo

gamma: 0.8
total_steps: 600_000
num_envs: 64
collect_steps: 32
batch_size: 256
passes: 4
estimator:
  lam: 0.9
env:
  task: classic/connect_four-v3
self_play:
  pool: 20
  every: 20_000
  latest: 0.5
agent:
  hidden: [256, 256]
  activation: relu
  entropy_weight: 0.2  # High entropy makes self-play reach the unusual positions that random play leads to.
  normalize_obs: false
eval:
  every: 100_000
  episodes: 400
  opponent: random
