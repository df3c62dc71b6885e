_target_: rl_data.agents.PPO
hidden: [64, 64]
memory: 0
lr: 1e-3
final_lr: 0.0
clip: 0.2
entropy_weight: 0.01
value_weight: 0.5
normalize_obs: true
