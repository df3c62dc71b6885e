_target_: rl_data.Prioritized
alpha: 0.6
beta: 0.4  # rises to final_beta over the run
final_beta: 1.0
