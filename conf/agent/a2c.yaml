_target_: rl_data.agents.A2C
hidden: [64, 64]
lr: 2e-3
final_lr: 0.0
normalize_advantage: false
normalize_obs: true
max_grad_norm: null  # the critic's large gradient would scale down the actor's too
