defaults:
  - _self_
  - estimator: nstep
  - agent: dqn
  - sampler: uniform
  - transforms: []
  - buffer: nstep  # brings its own estimator, agent and schedule
  - optional schedule: ${buffer}_${agent}  # what this agent changes about that schedule
  - optional schedule@_global_: ${buffer}_${agent}_${estimator}
  - env: cartpole
  - trainer: default
  - logger: csv
  - callbacks: []
  - experiment: null
  - override hydra/help: rl_data
  - override hydra/job_logging: none

gamma: 0.99
seed: 0
total_steps: 100_000  # over all environments and ranks

# A round takes collect_steps steps in each of a rank's num_envs environments, then serves batches.
num_envs: 8
collect_steps: 8
batch_size: 64
updates: null  # replay: batches a round
passes: null  # on-policy: passes over the round
warmup_steps: 0  # replay: steps before the first batch
draws: null  # replay: several batches an update, by name, each with its own size and estimator

frame_stack: 1  # observations are stacks of this many frames, each held once
background: false  # collect the next round during this one's updates
actors: 0  # collect in this many Ray actors for each rank, which share its num_envs
compile: auto  # on a GPU, replay steps and updates as CUDA graphs; true: also torch.compile; false: neither
threads: 1  # CPU threads of torch and NumPy; null: one for each core

# For an environment of several agents.
groups: null  # the agents that share a policy, by name, like {speaker: [speaker_0], listener: [listener_0]}
global_state: false  # observations become {obs, state}
teams: false  # a row is a step of a whole group
sides: null  # the agents that win or lose together, written like groups
self_play:
  pool: 0  # snapshots to train against; 0: the present weights take every seat
  every: 10_000  # steps of one rank between snapshots
  latest: 0.5  # the share of episodes with no snapshot in them

resume: null  # a checkpoint or run folder to go on from; auto: the one in hydra.run.dir, if there is one
weights: null  # a checkpoint whose weights start a new run
trust: false  # true lets those checkpoints run any code

env:
  id: null
  kwargs: {}
  wrappers: []  # each a _target_ with its arguments, or just a dotted name
  vector: sync  # sync: in this process; pool: in worker processes; async: a worker each; native: the id's own vector class
  workers: null  # of the pool; null: one for each usable core
  worker_timeout: 300  # seconds after which an environment in a worker is taken to hang
  autoreset: null  # next_step, same_step or disabled, for a ready vector environment that declares none
  final_obs: true  # false: for a simulator that cannot give last observations; truncations then bootstrap one step early
  info_keys: []  # stored, and served in batch.extras
  life_key: null  # when this info entry falls, the return ends but the logged episode goes on
  action_mask: false  # move the environment's action mask into the observation

eval:
  every: 10_000  # 0: only at the end
  episodes: 20
  max_steps: 30_000  # cuts off an episode that does not end
  opponent: null  # with several agents: random, or a run whose agent has the other sides
  explore: false  # true samples actions as in training, and does not take the greedy ones
  env: {}  # evaluate elsewhere: any key of env, like eval.env.id or eval.env.kwargs.g

checkpoint:
  seconds: 10  # between saves of last.ckpt; longer if saving would take over 5% of the time
  every: 0  # also save after this many steps
  buffer: true  # false leaves the buffer out
  grace: 20  # seconds from SIGTERM until a run that has not stopped is ended

ray:
  address: null  # a cluster's head, as host:port or auto; null: a Ray on this machine's loopback
  cpus: 1  # for each actor
  gpus: 0  # for each actor's environments
  max_lag: 100  # rounds that the acting weights may be behind; 0: every round waits for all actors
  timeout: 300  # seconds after which an actor counts as hung
  start_timeout: 300  # seconds that an actor may take to start
  restarts: 3  # of one actor, before its error ends the run
  evaluate: false  # play the evaluation episodes in the actors

demos:
  dataset: null  # a local Minari id or folder, or an .npz or .hdf5 file of D4RL's flat arrays
  share: null  # this part of each batch
  holdout: 0.0  # this part of the episodes is validated on, and never trained on
  bonus: 0.0  # added to a demonstration's priority
  updates: 0  # before any acting; with total_steps=0, the whole run

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  job:
    name: train
    chdir: false
