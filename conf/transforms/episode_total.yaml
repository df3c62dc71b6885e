episode_total:
  _target_: rl_data.returns.EpisodeReturn
  gamma: 1.0
