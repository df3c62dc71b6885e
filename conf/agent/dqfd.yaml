defaults:
  - dqn
  - _self_

_target_: rl_data.agents.DQfD
dueling: false
margin: 0.8
margin_weight: 1.0
l2: 1e-5
