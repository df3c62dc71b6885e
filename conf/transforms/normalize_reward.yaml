normalize_reward:
  _target_: rl_data.returns.Normalize
  key: reward
  running: true
