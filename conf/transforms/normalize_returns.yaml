normalize_returns:
  _target_: rl_data.returns.Normalize
  key: returns
