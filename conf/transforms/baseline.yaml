baseline:
  _target_: rl_data.returns.Baseline
  critic: v
