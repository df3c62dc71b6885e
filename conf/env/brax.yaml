# Needs brax.
_target_: rl_data.collect.presets.brax
task: inverted_pendulum
