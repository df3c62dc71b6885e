data:
  _target_: rl_data.RLDataModule
  env: CartPole-v1
  buffer:
    _target_: rl_data.NStepBuffer
    capacity: 100_000
  estimator:
    _target_: rl_data.NStep
    n: 3
    gamma: 0.99
  num_envs: 8
  batch_size: 128
  collect_steps: 8
  updates: 16
  warmup_steps: 1_000
  total_steps: 50_000
  eval_every: 10_000
  seed: 0

agent:
  _target_: rl_data.agents.DQN
  final_lr: 0.0

trainer:
  _target_: lightning.Trainer
  max_epochs: -1
  devices: 1
  logger: false
  enable_checkpointing: false
