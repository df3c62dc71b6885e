_target_: rl_data.Retrace
gamma: ${gamma}
lam: 0.95
horizon: 8  # steps read ahead
