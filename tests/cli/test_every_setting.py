"""Every key of the config has its effect, or is refused. A new key fails here until it has a case."""

import dataclasses
import functools
import typing
from pathlib import Path

import pytest
import torch
import yaml
from toys import make_trainer

from rl_data import SettingError
from rl_data.cli import arguments
from rl_data.cli.build import Builder
from rl_data.cli.config import Config, flatten, to_plain, typed

TESTS = Path(__file__).parents[1]
SMALL = "total_steps=96 num_envs=2 collect_steps=8 batch_size=8 eval.every=0 eval.episodes=1 eval.max_steps=9"
REPLAY = "updates=2 warmup_steps=0 agent.hidden=[4]"
ROUNDS = "passes=2 agent.hidden=[4]"
DQN = f"{REPLAY} agent.target_every=2"
LAGGING = f"{REPLAY} agent.hidden=[16] agent.lr=0.1 estimator.n=1"
PPO = f"buffer=rollout {ROUNDS} agent.lr=0.1"
R2D2 = f"buffer=sequence {REPLAY} agent.memory=4 buffer.length=4 buffer.burn_in=2 buffer.overlap=2"
EPISODES = f"buffer=episode {ROUNDS}"
GROUPS = f"{EPISODES} estimator=group_relative buffer.group_size=2 num_envs=4 collect_steps=1 total_steps=400"
CROWD = f"{PPO} env._target_=game_toys.Crowd"
DUEL = f"{PPO} env._target_=game_toys.Duel eval.every=48 eval.episodes=6"
DEMOS = f"{DQN} agent=dqfd env.id=MountainCar-v0 sampler=prioritized demos.dataset=DATASET demos.share=0.5"
AGENT = "hidden=[5] lr=0.02 normalize_obs=!"
Q = f"{AGENT} final_lr=0.02 max_grad_norm=1e-9 target_every=3 epsilon=0.9 exploration=0.9"
DEEP_Q = f"{Q} dueling=! tau=0.5"


def under(prefix, settings):
    return " ".join(f"{prefix}.{setting}" for setting in settings.split())


# In each run, each of these settings must change what is learned or logged. `!` is the opposite of the run's value.
EFFECTS = {
    DQN: "gamma=0.5 seed=1 total_steps=80 num_envs=3 collect_steps=4 batch_size=4 updates=1 warmup_steps=40 "
    "frame_stack=2 eval.every=48 env.id=Acrobot-v1 env._target_=toys.Counting estimator.n=1 "
    "env.kwargs={sutton_barto_reward:true} buffer.capacity=40 buffer.replace=! background=true "
    "env.wrappers=[{_target_:gymnasium.wrappers.TimeLimit,max_episode_steps:3}]",
    f"{DQN} eval.every=48": "eval.max_steps=2 eval.env.kwargs={sutton_barto_reward:true}",
    f"{DQN} eval.every=48 eval.max_steps=99": "eval.episodes=3",
    f"{PPO} eval.every=48 eval.max_steps=99": "eval.explore=true",
    f"{DQN} agent.lr=0.1": under("agent", DEEP_Q),
    f"{DQN} agent=apex agent.lr=0.1": under("agent", f"{DEEP_Q} epsilon_spread=0"),
    f"{LAGGING} agent=dqn": "agent.double=!",
    f"{LAGGING} agent=apex": "agent.double=!",
    f"{DQN} sampler=prioritized": "sampler.alpha=0.1 sampler.beta=0.9 sampler.final_beta=0.5",
    f"{DQN} +draws.estimator=${{estimator}}": "+draws.sampler={_target_:rl_data.Recent,window:8}",
    f"{DQN} sampler=recent": "sampler.window=8",
    f"{DQN} estimator=td_lambda": "estimator.lam=0.1 estimator.horizon=2",
    f"{DQN} estimator=retrace": "estimator.lam=0.1 estimator.horizon=2",
    f"{REPLAY} agent=sac env=pendulum": under("agent", f"{AGENT} tau=0.5"),
    f"{REPLAY} agent=td3 env=pendulum": under("agent", f"{AGENT} tau=0.5 policy_delay=1 noise=0.5"),
    f"{REPLAY} agent=iql env=pendulum": under("agent", f"{AGENT} tau=0.5 expectile=0.9 beta=0.1"),
    R2D2: under("agent", f"{Q} memory=5 epsilon_spread=0")
    + under(" buffer", "capacity=60 length=5 burn_in=1 overlap=1"),
    PPO: "passes=1 buffer.recompute=! estimator.lam=0.1 "
    + under("agent", f"{AGENT} final_lr=0.02 clip=0.001 entropy_weight=0.5 value_weight=0.01"),
    f"{PPO} buffer.length=2 agent.memory=4": "agent.memory=5 buffer.length=4",
    f"{PPO} estimator=vtrace": "estimator.lam=0.1",
    f"{PPO} estimator=streams": "estimator.reward.lam=0.1 estimator.reward.gamma=0.5",
    f"{PPO} agent=pqn": under("agent", f"{AGENT} final_lr=0.02 max_grad_norm=1e-9 epsilon=0.9 exploration=0.9"),
    f"{PPO} agent=a2c": under("agent", f"{AGENT} final_lr=0.02 normalize_advantage=! max_grad_norm=1e-9"),
    EPISODES: under("agent", f"{AGENT} final_lr=0.02 baseline=! beta=1.0 max_grad_norm=1e-9"),
    f"{EPISODES} agent=ppo estimator=gae buffer.length=2 agent.memory=4": "buffer.length=4 buffer.recompute=!",
    f"{GROUPS} env.kwargs={{max_episode_steps:16}}": "buffer.group_size=4 estimator.std=! estimator.drop_equal=!",
    f"{DQN} transforms=clip_reward": "transforms.clip_reward.high=0.5",
    f"{REPLAY} agent=sac env=pendulum transforms=clip_reward": "transforms.clip_reward.low=-0.01",
    f"{DQN} transforms=scale_reward": "transforms.scale_reward.factor=2",
    f"{DQN} transforms=normalize_reward": under("transforms.normalize_reward", "key=returns"),
    f"{PPO} env=pendulum transforms=normalize_reward": "transforms.normalize_reward.running=!",
    f"{PPO} transforms=normalize_returns": "transforms.normalize_returns.key=advantage",
    f"{PPO} transforms=normalize_advantage": "transforms.normalize_advantage.key=returns",
    f"{PPO} transforms=exponentiate": under("transforms.exponentiate", "beta=0.1 cap=1.0"),
    f"{DQN} transforms=baseline agent._target_=run_toys.LearnsFromAdvantage": "transforms.baseline.critic=q",
    f"{PPO} transforms=scale_by_return": "transforms.scale_by_return.gamma=0.5",
    f"{EPISODES} transforms=episode_total": "transforms.episode_total.gamma=0.5",
    f"{EPISODES} transforms=episode_discounted": "transforms.episode_discounted.gamma=0.5",
    f"{DQN} env=bitflip": "env.kwargs.bits=3",
    f"{DQN} env.id=Taxi-v4": "env.action_mask=true",
    f"{DQN} env._target_=run_toys.loses_lives": "env.life_key=lives env.info_keys=[lives]",
    CROWD: "groups={few:[agent_1],many:[agent_0,agent_2]} global_state=true teams=true",
    f"{CROWD} eval.every=48 eval.opponent=random": "sides={few:[agent_1],many:[agent_0,agent_2]}",
    DUEL: "eval.opponent=random self_play.pool=2",
    f"{DUEL} self_play.pool=2 self_play.every=16": "self_play.every=64 self_play.latest=1.0",
    DEMOS: "demos.share=0.25 demos.holdout=0.5 demos.bonus=9 demos.updates=2 "
    + under("agent", "dueling=! margin=0.1 margin_weight=0.1 l2=0.1"),
    f"{DQN} env.id=MountainCar-v0": "demos.dataset=DATASET",
    f"{DQN} eval.every=16 callbacks=early_stopping callbacks.early_stopping.patience=1": under(
        "callbacks.early_stopping", "patience=9"
    ),
    f"{DQN} eval.every=16 callbacks=early_stopping callbacks.early_stopping.patience=1 "
    "callbacks.early_stopping.monitor=env_steps": under("callbacks.early_stopping", "mode=min monitor=eval/return"),
}
# In each run, these could have no effect, or cannot be met.
REFUSED = {
    DQN: "passes=2 estimator.gamma=0.5 buffer.frame_stack=2 global_state=true teams=true groups={a:[b]} sides={a:[b]} "
    "eval.opponent=random self_play.pool=2 self_play.every=5 self_play.latest=0.1 demos.share=0.1 demos.holdout=0.1 "
    "demos.bonus=1 demos.updates=2 env.action_mask=true env.life_key=lives env.workers=2 env.worker_timeout=9 "
    "env.final_obs=false env.legacy_defaults=true "
    + under("ray", "address=auto cpus=2 gpus=1 max_lag=1 timeout=1 start_timeout=1 restarts=1 evaluate=true"),
    PPO: "updates=2 warmup_steps=40 +draws.size=3 demos.dataset=x",
    EPISODES: "buffer.max_episode_steps=3",
    GROUPS: "gamma=0.5 collect_steps=4 num_envs=3 background=true",
}
# These change how a run is carried out and not what it learns, or need another library. Each file tests its own.
ELSEWHERE = {
    "test_run_folder.py": "resume weights checkpoint.every checkpoint.grace buffer.storage",
    "test_saved_configs.py": "trust trainer.max_epochs",
    "test_cli.py": "threads checkpoint.seconds checkpoint.buffer trainer.precision env.vector logger.offline "
    "trainer.strategy logger.project logger.name logger.version logger.default_hp_metric",
    "test_signals_ranks_sweeps.py": "trainer.devices trainer.num_nodes trainer.accelerator",
    "test_actors.py": "actors",
    "test_compile.py": "compile",
    "test_compression.py": "buffer.compress",
    "test_environments.py": "env.autoreset",
    "test_simulator_libraries.py": "env.task",
}


def cases(table):
    return [(run, setting) for run, settings in table.items() for setting in settings.split()]


def typed_keys(kind, prefix=""):
    for name, hint in typing.get_type_hints(kind).items():
        yield from typed_keys(hint, f"{name}.") if dataclasses.is_dataclass(hint) else [f"{prefix}{name}"]


def keys_in_files():
    """Each key of a group's file, with the class that it is for. An environment's own arguments are its library's."""
    for group in {*arguments.OPEN_SECTIONS} - {"env"}:
        for file in (arguments.CONF / group).glob("*.yaml"):
            content = yaml.safe_load(file.read_text())
            section = content.get(group, {}) if "@package _global_" in file.read_text() else content
            for key in flatten(section, f"{group}."):
                if not key.endswith(("_target_", ".defaults")):
                    yield key, section.get("_target_")


@functools.cache
def composed(run):
    command = arguments.read([*SMALL.split(), *run.split()])
    with arguments.composer(None) as compose:
        return to_plain(compose(command.overrides)), set(map(arguments.key_of, command.overrides))


@functools.cache
def outcome(run):
    """All that a run was served, learned and logged, but for its times."""
    settings, keys = composed(run)
    builder = Builder(typed(settings), keys)
    data, agent = builder.run()
    trainer = make_trainer(callbacks=builder.several("callbacks", builder.config.callbacks))
    trainer.fit(agent, datamodule=data)
    logged = {key: value for key, value in data.metrics.latest.items() if not key.startswith("time/")}
    weights = [value.tolist() for value in agent.state_dict().values() if isinstance(value, torch.Tensor)]
    extras = sorted(next(data.buffer.episodes())["extras"]) if "loses_lives" in run else None
    return repr((weights, logged, extras, data.env_steps, data.updates_done))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    pytest.importorskip("minari")
    from examples import record_demonstrations

    folder = tmp_path_factory.mktemp("datasets")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", str(folder))
        record_demonstrations.main(episodes=2)
    return str(folder / "mountaincar/scripted-v0")


@pytest.mark.slow
def test_every_key_has_a_case():
    elsewhere = set()
    for file, keys in ELSEWHERE.items():
        elsewhere |= set(keys.split())
        assert not [key for key in keys.split() if key.rpartition(".")[2] not in next(TESTS.rglob(file)).read_text()]
    covered = set()
    for run, setting in cases(EFFECTS) + cases(REFUSED):
        key = arguments.key_of(setting)
        group = key.partition(".")[0]
        section = composed(run)[0][group]
        covered |= {
            key,
            group,
            key.rpartition(".")[0],
            (key, section.get("_target_") if isinstance(section, dict) else None),
        }
    assert not set(typed_keys(Config)) - covered - elsewhere - {"logger", "trainer"}
    set_at_the_top = {"estimator.gamma", "buffer.frame_stack"}
    assert not [pair for pair in keys_in_files() if pair not in covered and pair[0] not in elsewhere | set_at_the_top]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("run", EFFECTS, ids=[settings.split()[0] for settings in EFFECTS.values()])
def test_each_setting_has_an_effect(run, request):
    settings = EFFECTS[run]
    if "DATASET" in run + settings:
        run, settings = (text.replace("DATASET", request.getfixturevalue("dataset")) for text in (run, settings))
    assert outcome(run) == outcome(f"{run} seed=0")  # Or any two runs would differ.
    ignored = []
    for setting in settings.split():
        if setting.endswith("!"):
            setting = setting[:-1] + str(not flatten(composed(run)[0])[setting[:-2]])
        if outcome(f"{run} {setting}") == outcome(run):
            ignored.append(setting)
    assert not ignored


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("run, setting", cases(REFUSED), ids=[setting for _, setting in cases(REFUSED)])
def test_a_setting_without_effect_is_refused(run, setting):
    with pytest.raises(SettingError, match=arguments.key_of(setting).replace(".", "|")):
        outcome(f"{run} {setting}")
