_target_: rl_data.GroupRelative
std: true
drop_equal: false
