_target_: rl_data.agents.TD3
hidden: [400, 300]
lr: 1e-3
tau: 0.005
policy_delay: 2
noise: 0.1
normalize_obs: false
