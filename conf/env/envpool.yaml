# Needs the envpool extra.
_target_: rl_data.collect.presets.envpool
task: CartPole-v1
