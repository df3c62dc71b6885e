_target_: rl_data.ReturnToGo
gamma: ${gamma}
