# CartPole with both velocities hidden.
id: CartPole-v1
wrappers:
  - _target_: rl_data.collect.tasks.KeepIndices
    indices: [0, 2]
