_target_: rl_data.agents.REINFORCE
hidden: [64, 64]
baseline: true
beta: null
lr: 5e-3
final_lr: 0.0
normalize_obs: true
