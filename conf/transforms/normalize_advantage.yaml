normalize_advantage:
  _target_: rl_data.returns.Normalize
  key: advantage
