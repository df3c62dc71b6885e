exponentiate:
  _target_: rl_data.returns.Exponentiate
  beta: 1.0
  cap: 20.0
