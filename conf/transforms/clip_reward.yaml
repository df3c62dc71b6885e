clip_reward:
  _target_: rl_data.returns.Clip
  low: -1.0
  high: 1.0
