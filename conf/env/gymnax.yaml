# Needs gymnax.
_target_: rl_data.collect.presets.gymnax
task: CartPole-v1
