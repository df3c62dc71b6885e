# @package _global_
# CleanRL's settings for PQN on Acrobot-v1.
defaults:
  - pqn_cartpole

env:
  id: Acrobot-v1
