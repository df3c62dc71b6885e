# @package _global_
# Ape-X on CartPole-v1: prioritized n-step replay, filled by four actors whose environments each have their own epsilon.
defaults:
  - override /buffer: nstep
  - override /agent: apex
  - override /sampler: prioritized
  - override /transforms: scale_reward

actors: 4
gamma: 0.995  # With this horizon and 10-step returns, the agent learns not to drift off the track.
total_steps: 150_000
num_envs: 32
collect_steps: 32
batch_size: 128
updates: 48
estimator:
  n: 10
agent:
  hidden: [64, 64]
  lr: 2e-3
  target_every: 32
  epsilon_spread: 3
eval:
  every: 50_000
