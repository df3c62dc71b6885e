_target_: rl_data.NStep
n: 3
gamma: ${gamma}
