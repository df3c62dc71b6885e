_target_: rl_data.TDLambda
gamma: ${gamma}
lam: 0.8
horizon: 8  # steps read ahead in replay
