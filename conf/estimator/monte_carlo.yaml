_target_: rl_data.MonteCarlo
gamma: ${gamma}
