# @package _global_
# Hindsight relabelling on the bit-flipping task of Andrychowicz et al. 2017.
defaults:
  - override /buffer: nstep
  - override /env: bitflip

gamma: 0.98
total_steps: 150_000
updates: 8
buffer:
  capacity: 100_000
  hindsight:
    _target_: rl_data.Hindsight
    strategy: future
    share: 0.8
estimator:
  n: 1
agent:
  hidden: [256]
  dueling: false
  epsilon: 0.1
