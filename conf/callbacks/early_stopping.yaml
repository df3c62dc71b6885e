early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: eval/return
  mode: max
  patience: 5
