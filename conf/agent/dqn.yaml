_target_: rl_data.agents.DQN
hidden: [128, 128]
double: true
dueling: true
lr: 1e-3
final_lr: 0.0
max_grad_norm: 10
target_every: 100
tau: 1.0
epsilon: 0.05
exploration: 0.2
normalize_obs: false
