# Add further streams beside `reward`: see docs/how-to/streams.md.
_target_: rl_data.Streams
reward:
  _target_: rl_data.GAE
  gamma: ${gamma}
  lam: 0.95
