import json
import resource
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import torch
import yaml
from commands import SHORT, TINY, Command, assert_same_weights, checkpoint, metrics, refused, result, train
from marks import slow_except
from toys import fit

from rl_data import load_agent
from rl_data.cli.arguments import CONF, composer
from rl_data.cli.build import Builder
from rl_data.cli.config import to_plain, typed


def test_a_run_and_its_folder():
    output = train("first run", "buffer=nstep", "gamma=1", "total_steps=2e3", "eval.every=1_200")
    summary, rows = result("first run"), metrics("first run")
    assert list(summary) == ["env_steps", "updates", "eval_return", "best_eval_return", "seconds"]
    assert (summary["env_steps"], summary["updates"]) == (2048, 17 * 16)
    assert len(rows) >= 20 and [row["env_steps"] for row in rows if row["eval/return"]] == ["1216", "2048"]
    assert Path("first run/curve.png").read_bytes().startswith(b"\x89PNG")
    assert "RLDataModule" in checkpoint("first run") and "RLDataModule" not in checkpoint("first run", "best")
    assert "warn" not in output.lower() and "steps/s" in output and str(Path("first run").resolve()) in output
    train("again", "gamma=1", "total_steps=2000", "eval.every=0")
    assert_same_weights("first run", "again")
    assert load_agent("first run").act(torch.zeros(3, 4))["action"].shape == (3,)


BAD = {
    "gamma=1.5": "gamma must be a number in [0, 1]",
    "gamma=0,99": "decimals with a point",
    "-m gamma=0,99": "no job was started",
    "+gama=0.9": "Did you mean gamma?",
    "gama=0.9": "Did you mean gamma?",
    "eval.evry=5": "Did you mean every?",
    "agent.hiden=[3]": "Did you mean hidden?",
    "trainer.devics=1": "Did you mean devices?",
    "eval.typo.id=x": "eval.typo is not a setting. The keys of eval are: every, episodes",
    "+eval.typo.id=x": "The keys of eval are",
    "env=Acrobot-v1": "write env.id=Acrobot-v1",
    "agent=mine.Agent": "write agent._target_=mine.Agent",
    "lr=1e-3": "Did you mean agent.lr?",
    "capacity=9 --cfg job": "Did you mean buffer.capacity?",
    "draws.a.size=3": "write +draws.a.size=3",
    "buffer.device=gpu": "buffer.device=gpu is no device",
    "buffer.storage=device buffer.device=cuda:99": "buffer.device=cuda:99, but this machine has",
    "env=hover env.final_obs=no": "write false",
    "env=pettingzoo env.turns=no": "write false",
    "env=hover env.final_obs=never": "final_obs must be true or false",
    "trainer.strategy=dpp": "strategy",
    "hydra.run.dir=/dev/null/run": "Choose another hydra.run.dir",
    "-m hydra.sweep.dir=/dev/null/sweep": "Choose another hydra.sweep.dir",
    "gamma 0.9": "key=value",
    "estimator.n=0": "estimator.n must be",
    "estimator.gamma=0.5": "set gamma=0.5",
    "total_steps=-5": "total_steps must be",
    "total_steps=many": "total_steps must be a whole number",
    "buffer=nsetp": "Did you mean nstep? Choices: episode, nstep, rollout, sequence",
    "env.id=Cartpole-v1": "Did you mean CartPole-v1?",
    "env.id=Pendulum-v1": "agent=sac",
    "env.kwargs.gravty=1": "gravty",
    "buffer.capacity=1e13": "TB of memory, and",
    "buffer=rollout estimator.lam=2": "estimator.lam must be",
    "buffer=nstep estimator=gae": "These work together",
    "buffer=rollout agent=dqn": "DQN learns from buffer=nstep",
    "buffer=sequence agent=dqn": "DQN is feed-forward",
    "buffer=rollout agent=sac": "SAC learns from buffer=nstep",
    "sampler.alpha=0.9": "sampler.alpha has no effect",
    "demos.share=0.5": "without demos.dataset",
    "buffer.frame_stack=4": "set frame_stack=4",
    "trainer.gradient_clip_val=0.5 agent._target_=agent_toys.Manual": "agent.max_grad_norm",
    "callbacks=early_stopping eval.every=0": "needs eval.every above 0",
    "env.wrappers=[gymnasium.wrappers.TimeLimit]": "max_episode_steps",
    "env.id=HalfCheetah-v3 agent=sac": "HalfCheetah-v5",
    "experiment=her_bitflip env.id=CartPole-v1": "hindsight needs Dict observations",
    "agent=r2d2": "R2D2 is recurrent",
    "buffer=rollout sampler=prioritized": "needs a replay buffer",
    "buffer=rollout transforms=episode_total": "EpisodeReturn works only with buffer=episode",
    "agent._target_=nowhere.Agent": "agent._target_=nowhere.Agent cannot be found",
    "trainer=ddp trainer.accelerator=gpu trainer.devices=99": "needs 99 GPU(s)",
    "frame_stack=1e12": "frame_stack=1,000,000,000,000 is above the limit",
    "num_envs=1e12": "num_envs=1,000,000,000,000 is above the limit",
    "batch_size=1e12": "batch_size=1,000,000,000,000 is above the limit",
    "collect_steps=1e12": "collect_steps=1,000,000,000,000 is above the limit",
    "updates=1e12": "updates=1,000,000,000,000 is above the limit",
    "threads=1e12": "threads=1,000,000,000,000 is above the limit",
    "trainer.devices=1e12": "trainer.devices=1,000,000,000,000 is above the limit",
    "experiment=her_bitflip buffer.hindsight.share=2": "buffer.hindsight.share must be",
    "experiment=her_bitflip buffer.hindsight.shre=1": "Did you mean share?",
    "resume=missing.ckpt": "does not exist",
    "demos.dataset=missing-v0": "missing-v0|minari",
}


# Each takes a process, so the quick tests take every fourth.
BAD_CASES = [
    pytest.param(*case, id=case[0], marks=[pytest.mark.slow] if number % 4 else [])
    for number, case in enumerate(BAD.items())
]


@pytest.mark.slow
@pytest.mark.parametrize("arguments, message", BAD_CASES)
def test_bad_input_gets_one_clear_error(arguments, message):
    output = Command(*arguments.split()).wait(1)
    assert any(part in output for part in message.split("|")) and "Traceback" not in output


EXPERIMENT = "# @package _global_\ndefaults:\n  - override /buffer: rollout\ngamma: 0.5  # café\n"


def experiment(content):
    Path("mine/experiment").mkdir(parents=True, exist_ok=True)
    Path("mine/experiment/mine.yaml").write_bytes(content)
    with composer(str(Path("mine").resolve())) as compose:
        return to_plain(compose(["experiment=mine"]))


@pytest.mark.parametrize(
    "text",
    [f"# Mine\n{EXPERIMENT}", f"---\n{EXPERIMENT}", f"\ufeff{EXPERIMENT}", EXPERIMENT.partition("\n")[2]],
    ids=["a comment", "dashes", "a BOM", "no header"],
)
def test_what_stands_above_the_header_changes_nothing(text):
    settings = experiment(text.replace("\n", "\r\n").encode())
    assert settings == experiment(EXPERIMENT.encode()) and (settings["gamma"], settings["passes"]) == (0.5, 10)


FAULTY = {
    "a tab": (b"eval:\n\tevery: 5", 'mine.yaml", line 2'),
    "UTF-16": (EXPERIMENT.encode("utf-16"), "mine.yaml is not UTF-8"),
    "Latin-1": (EXPERIMENT.encode("latin-1"), "mine.yaml is not UTF-8"),
    "nothing": (b"", "mine.yaml must hold"),
    "a list": (b"- gamma: 0.5", "mine.yaml must hold lines of key: value"),
}


@pytest.mark.parametrize("content, message", FAULTY.values(), ids=FAULTY)
def test_a_faulty_experiment_file_gets_one_line(content, message):
    with pytest.raises(ValueError, match=message) as error:
        experiment(content)
    assert "\n" not in str(error.value)


@pytest.mark.slow
@pytest.mark.parametrize("room", [1_200, 6_000])
def test_a_disk_that_fills_gets_one_line(room):
    Path("fills.py").write_text(
        f"import resource, signal\nfrom lightning import Callback\nsignal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {resource.RLIM_INFINITY}))\n"
    )
    arguments = "callbacks.own._target_=fills.Callback", "trainer.enable_progress_bar=false", "hydra.run.dir=run"
    _, line = refused(*SHORT, *TINY, *arguments).splitlines()
    assert str(Path("run").resolve()) in line and "File too large" in line


@pytest.mark.slow
def test_a_video_needs_an_environment_that_renders():
    train("run", "experiment=ppo_batched", "num_envs=2", "collect_steps=2", "batch_size=4", "total_steps=4")
    assert "cannot render" in refused("eval", "run", "--episodes", "1", "--video", "a.gif")
    assert not Path("a.gif").exists()


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with composer(None) as compose, pytest.raises(ValueError, match=r'pip install ".\[atari\]"'):
        Builder(typed(to_plain(compose(["env=atari"])))).run()


@pytest.mark.slow
def test_an_error_in_the_users_code_keeps_its_traceback():
    output = train("run", "env._target_=toys.Counting", "env.fail_at=3", code=1)
    assert "Traceback" in output and "toys.py" in output and "the simulator broke" in output
    Path("broken.py").write_text("import a_package_that_is_missing\n")
    assert 'broken.py", line 1' in train("run", "agent._target_=broken.Agent", code=1)


def test_help():
    output = Command("--help").wait()
    assert "buffer=nstep gamma=0.99" in output and "buffer: episode, nstep, rollout, sequence" in output


@pytest.mark.slow
def test_importing_is_silent_and_light():
    code = "import rl_data, sys; assert 'torch' not in sys.modules; rl_data.NStepBuffer, rl_data.GAE; "
    code += "assert not {'lightning', 'gymnasium', 'hydra'} & set(sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert done.stdout == done.stderr == b""


CHOICES = [
    f"{path.parent.name}={path.stem}" for group in ("experiment", "transforms") for path in (CONF / group).iterdir()
]


@pytest.mark.parametrize("choice", slow_except(sorted(CHOICES), [each for each in CHOICES if "cartpole" in each]))
def test_every_experiment_and_transform_builds(choice):
    needs = {"atari": "ale_py", "mujoco": "mujoco", "tune": "optuna", "lunarlander": "Box2D", "minatar": "minatar"}
    needs |= {"gymnax": "gymnax"}
    needs |= dict.fromkeys(["hopper", "walker2d", "halfcheetah"], "mujoco")
    needs |= dict.fromkeys(["spread", "listener", "connect_four"], "mpe2")
    for module in (module for word, module in needs.items() if word in choice):
        pytest.importorskip(module)
    more = ["buffer=episode"] if "transforms" in choice else ["demos.dataset=null", "demos.updates=0", "total_steps=9"]
    with composer(None) as compose:
        data, agent = Builder(typed(to_plain(compose([choice, *more])))).run()
    assert data.buffer.kind in agent.learns_from


def test_an_action_mask_goes_with_a_frame_stack():
    taxi = max(name for name in gym.registry if name.startswith("Taxi"))
    overrides = [*SHORT, *TINY, "buffer=nstep", f"env.id={taxi}", "env.action_mask=true", "frame_stack=3"]
    with composer(None) as compose:
        data, agent = Builder(typed(to_plain(compose(overrides)))).run()
    fit(agent, data)
    episode = next(data.buffer.episodes())
    stacks, masks = episode["observations"]["observation"], episode["observations"]["action_mask"]
    assert stacks.shape[1:] == (3,) and (stacks[1:, :2] == stacks[:-1, 1:]).all()
    assert masks.tolist() == [gym.make(taxi).unwrapped.action_mask(state).tolist() for state in stacks[:, -1]]
    assert all(mask[action] for mask, action in zip(masks, episode["actions"], strict=False))


@pytest.mark.slow
def test_your_own_parts_from_a_config_dir():
    for name, content in {
        "agent/mine": {"_target_": "toys.Logging"},
        "env/mine": {"_target_": "toys.Counting", "length": 3},
        "callbacks/mine": {"mine": {"_target_": "toys.Fingerprint"}},
    }.items():
        Path(f"mine/{name}").parent.mkdir(parents=True)
        # As an editor on Windows saves it.
        Path(f"mine/{name}.yaml").write_text(yaml.safe_dump(content), encoding="utf-8-sig", newline="\r\n")
    choices = "agent=mine", "--config-dir", "mine", "env=mine", "callbacks=[mine,early_stopping]"
    Command(*choices, "total_steps=2000", "hydra.run.dir=run").wait()
    own = [int(row["env_steps"]) for row in metrics("run") if row["own"]]
    assert Path("rank0.pt").exists() and min(own) > 1000
    Command("resume=run", "total_steps=2100").wait()
    assert result("run")["env_steps"] == 2112
    assert "gamma must be" in Command("-m", *choices, "gamma=0.5,2").wait(1)


@pytest.mark.slow
def test_spawned_workers_get_resolved_values_and_resume():
    env = "env._target_=toys.Counting", "env.kwargs.tag=${seed}", "seed=7", "env.vector=async", "num_envs=1"
    wrappers = "env.wrappers=[{_target_:gymnasium.wrappers.TimeLimit,max_episode_steps:1}]"
    train("run", *env, wrappers, "warmup_steps=0", "total_steps=8", "callbacks.own._target_=toys.Fingerprint")
    obs = torch.load("rank0.pt")["obs"]
    assert (obs[:, 0] == 7).all() and (obs[:, 2] == 0).all()


@pytest.mark.slow
def test_settings_of_how_a_run_is_carried_out():
    pytest.importorskip("tensorboard")
    saving = "checkpoint.seconds=1e9", "checkpoint.buffer=false", "callbacks.own._target_=run_toys.RecordsSettings"
    logger = "logger=tensorboard", "logger.name=board", "logger.version=first", "logger.default_hp_metric=true"
    train("run", *TINY, "threads=2", "trainer.precision=bf16-mixed", *saving, *logger)
    assert json.loads(Path("noted.json").read_text()) == {"threads": 2, "precision": "bf16-mixed", "saved": 1}
    assert "holds no buffer" in refused("inspect", "run")
    assert any(b"hp_metric" in file.read_bytes() for file in Path("run/board/first").glob("events.*"))
    train("often", *TINY, *saving, "checkpoint.seconds=0", "warmup_steps=1e3")
    assert json.loads(Path("noted.json").read_text())["saved"] == 0  # Before any update.


@pytest.mark.slow
def test_tensorboard():
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train("run", "logger=tensorboard", "total_steps=1200")
    events = accumulator.EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in events.Scalars("eval/return")] == [1216]
    assert "gamma: 0.99" in Path("run/tensorboard/hparams.yaml").read_text()


@pytest.mark.slow
def test_wandb_offline_keeps_its_run_over_a_resume():
    pytest.importorskip("wandb")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    logger = "logger=wandb", "logger.offline=true", "logger.project=mine-too"
    Command(*SHORT, *logger, "total_steps=1100", "hydra.run.dir=run", **offline).wait()
    Command("resume=run", "total_steps=1200", **offline).wait()
    files = list(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    assert all(
        word in file.read_bytes() for file in files for word in (b"mine-too", b"gamma", b"env_steps", b"eval/return")
    )


@pytest.mark.slow
def test_eval_scores_and_records():
    imageio = pytest.importorskip("imageio.v3")
    pytest.importorskip("pygame")
    train("run", "total_steps=1100")
    output = Command("eval", "run", "--episodes", "3", "--video", "agent.mp4", SDL_VIDEODRIVER="dummy").wait()
    assert "best.ckpt: mean return" in output and imageio.imread("agent.mp4").shape[0] >= 8


@pytest.mark.slow
def test_a_yaml_error_in_the_users_code_keeps_its_traceback():
    Path("reads_yaml.py").write_text("import yaml\n\ndef make():\n    return yaml.safe_load('[')\n")
    assert 'reads_yaml.py", line 4' in train("run", "env._target_=reads_yaml.make", code=1)
