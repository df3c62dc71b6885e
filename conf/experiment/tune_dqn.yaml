# @package _global_
# Tunes DQN with Optuna: python train.py -m experiment=tune_dqn. Needs the optuna extra.
defaults:
  - override /buffer: nstep
  - override /hydra/sweeper: optuna

total_steps: 30_000
eval:
  every: 0

hydra:
  sweeper:
    direction: maximize  # each job returns its eval_return
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: 0
    params:
      agent.lr: tag(log, interval(1e-4, 1e-2))
      estimator.n: choice(1, 3, 5)
