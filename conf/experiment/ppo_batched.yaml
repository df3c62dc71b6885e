# @package _global_
# PPO as robotics runs it (Rudin et al. 2022): many environments, short rounds, and a rate that follows the KL.
defaults:
  - override /buffer: rollout
  - override /env: hover

total_steps: 1_500_000
num_envs: 1024
collect_steps: 24
batch_size: 6144
passes: 5
agent:
  actor_obs: [policy]
  critic_obs: [critic]
  activation: elu
  desired_kl: 0.01
  final_lr: null
  entropy_weight: 0.005
  value_weight: 1.0
  max_grad_norm: 1.0
eval:
  every: 250_000
  episodes: 256
