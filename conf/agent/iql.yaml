_target_: rl_data.agents.IQL
hidden: [256, 256]
lr: 3e-4
expectile: 0.7
beta: 3.0  # 0 is behaviour cloning
tau: 0.005
normalize_obs: false
