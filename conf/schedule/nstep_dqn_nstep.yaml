# @package _global_
estimator:
  n: 10  # with 5, CartPole's last policy now and then drifts off the track
