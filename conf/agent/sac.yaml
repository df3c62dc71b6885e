_target_: rl_data.agents.SAC
hidden: [256, 256]
lr: 1e-3
tau: 0.005
normalize_obs: false
