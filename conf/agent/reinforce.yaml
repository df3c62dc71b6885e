_target_: rl_data.agents.REINFORCE
hidden: [64, 64]
baseline: true
beta: null
lr: 2e-3
final_lr: 0.0
normalize_obs: true
max_grad_norm: null  # the baseline's large gradient would scale down the actor's too
