_target_: lightning.pytorch.loggers.WandbLogger
project: rl-data
offline: false
