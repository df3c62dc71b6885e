_target_: rl_data.agents.PQN
hidden: [120, 84]
lr: 1e-3
final_lr: 0.0
max_grad_norm: 10
epsilon: 0.05
exploration: 0.2
normalize_obs: false
