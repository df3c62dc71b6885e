scale_reward:
  _target_: rl_data.returns.Scale
  factor: 0.1
