episode_discounted:
  _target_: rl_data.returns.EpisodeReturn
  gamma: ${gamma}
