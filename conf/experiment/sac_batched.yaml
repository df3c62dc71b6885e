# @package _global_
# SAC with many environments: large batches, few updates for each step, and n-step replay on the agent's device.
defaults:
  - override /buffer: nstep
  - override /agent: sac
  - override /env: hover

gamma: 0.95
total_steps: 400_000
num_envs: 1024
collect_steps: 1
batch_size: 512
updates: 4
warmup_steps: 10_000
buffer:
  capacity: 500_000
  storage: device
estimator:
  n: 3
agent:
  actor_obs: [policy]
  critic_obs: [critic]
  hidden: [64, 64]
  lr: 3e-3
  tau: 0.05
  temperature: 0.1
  normalize_obs: true
eval:
  every: 100_000
  episodes: 256
