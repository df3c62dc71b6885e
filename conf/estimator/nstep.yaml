_target_: rl_data.NStep
n: 5
gamma: ${gamma}
