# A small batched simulator in torch, with the observation groups policy and critic.
_target_: rl_data.collect.hover.Hover
kwargs:
  device: auto
