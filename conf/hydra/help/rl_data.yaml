app_name: rl-data
header: ""
footer: ""
template: |
  Train a reinforcement learning agent. `python train.py` and `rl-data` take the same arguments.

  Examples:
    python train.py buffer=nstep gamma=0.99                  DQN on CartPole
    python train.py buffer=rollout env.id=Acrobot-v1         PPO on another task
    python train.py experiment=sac_pendulum                  a tuned experiment
    python train.py estimator=retrace sampler=prioritized    other returns, same agent
    python train.py agent._target_=my_agent.MyAgent          your own LightningModule
    python train.py trainer=ddp trainer.devices=2            two GPUs
    python train.py resume=<run folder> total_steps=2e5      go on with a run
    python train.py -m gamma=0.9,0.99 seed=0,1,2             a sweep
    python train.py eval <run folder> --video agent.mp4      score a checkpoint
    python train.py check env.id=Pendulum-v1                 check an environment
    python train.py inspect <run folder>                     what its buffer holds
    python train.py export <run folder>                      its policy, for torch and ONNX
    python train.py report <sweep folder>                    a table and curves

  Groups (choose with group=option):
  $APP_CONFIG_GROUPS
  Settings (change with key=value; --cfg job shows those of any command):
  $CONFIG
  Hydra's own options: --hydra-help
