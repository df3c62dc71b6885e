_target_: rl_data.VTrace
gamma: ${gamma}
lam: 0.95
