# @package _global_
# The preprocessing of Mnih et al. 2015, inside ALE's vector environment. Needs the atari extra.
transforms:
  clip_reward:  # for learning only: logged returns stay game scores
    _target_: rl_data.returns.Clip
frame_stack: 4
threads: null
env:
  id: ALE/Pong-v5
  vector: native
  life_key: lives
  kwargs:
    stack_num: ${frame_stack}
    img_height: 84
    img_width: 84
    frameskip: 4
    noop_max: 30
    repeat_action_probability: 0.0  # 0.25 gives sticky actions
    reward_clipping: false
    autoreset_mode: SameStep
eval:
  every: 250_000
