_target_: rl_data.GAE
gamma: ${gamma}
lam: 0.95
