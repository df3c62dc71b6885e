# @package _global_
# CleanRL's settings for PQN on CartPole-v1.
defaults:
  - override /buffer: rollout
  - override /estimator: td_lambda
  - override /agent: pqn

total_steps: 500_000
num_envs: 4
collect_steps: 128
batch_size: 128
passes: 4
estimator:
  lam: 0.65
agent:
  lr: 2.5e-4
  exploration: 0.5
eval:
  every: 0
