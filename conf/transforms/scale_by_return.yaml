scale_by_return:
  _target_: rl_data.returns.ScaleByReturn
  gamma: ${gamma}
