"""`env.vector=pool` and `async`. The reference is `sync`, whose steps they must give bit for bit."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import psutil
import pytest
from commands import wait_for
from pool_toys import PIXELS, Faulty, GlobalNoise, Random

from rl_data import ActionMask, PreviousActionReward, RunError, SettingError, nest
from rl_data.collect import presets
from rl_data.collect.envs import EnvRecipe, VectorEnvAdapter
from rl_data.collect.envs.pool import cores, usable_cores
from rl_data.conversion import DataError

slow = pytest.mark.slow
linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc, or needs Linux's signal for a closed pipe")


@contextlib.contextmanager
def opened(source, num_envs=5, info_keys=(), **options):
    options = options if "vector" in options else {"vector": "pool", "workers": 2, **options}
    with contextlib.closing(VectorEnvAdapter(EnvRecipe(source, **options), num_envs, info_keys=info_keys)) as adapter:
        adapter.reset(range(num_envs))
        yield adapter


def play(adapter, steps=40):
    """The name, dtype, shape and bytes of all that the adapter gives, read only after the last step."""
    space = gym.vector.utils.batch_space(adapter.action_space, adapter.num_envs)
    space.seed(0)
    results = [(adapter.obs, adapter.step(space.sample())._replace(log=None)) for _ in range(steps)]
    assert any((result.terminated | result.truncated).any() for _, result in results)
    return [(name, leaf.dtype, leaf.shape, leaf.tobytes()) for name, leaf in nest.named_leaves(results)]


def step(adapter):
    return adapter.step(np.zeros(adapter.num_envs, int))


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def workers_of(adapter):
    return [psutil.Process(worker.process.pid) for worker in adapter.envs.workers]


STACK = partial(gym.wrappers.FrameStackObservation, stack_size=2)
EVERYTHING = {"source": Random, "wrappers": [ActionMask, PreviousActionReward], "info_keys": ["position", "rare"]}
CASES = [
    pytest.param(EVERYTHING, id="nested-masks-wrappers-info"),
    pytest.param(EVERYTHING | {"autoreset": "same_step"}, id="same_step", marks=slow),
    pytest.param(EVERYTHING | {"autoreset": "next_step"}, id="next_step", marks=slow),
    pytest.param(EVERYTHING | {"autoreset": "disabled"}, id="disabled", marks=slow),
    pytest.param({"source": partial(Random, PIXELS), "wrappers": [STACK]}, id="pixels", marks=slow),
    pytest.param({"source": partial(Random, vector_reward=True)}, id="vector-reward", marks=slow),
    pytest.param({"source": "FrozenLake-v1", "info_keys": ["prob"]}, id="discrete", marks=slow),
    pytest.param({"source": "Pendulum-v1", "kwargs": {"max_episode_steps": 7}}, id="continuous", marks=slow),
]


@pytest.mark.parametrize("case", CASES)
def test_the_pool_gives_the_steps_of_sync(case):
    with opened(**case, vector="sync") as sync, opened(**case) as pool:
        assert [list(worker.lanes) for worker in pool.envs.workers] == [[0, 1], [2, 3, 4]]
        assert play(pool) == play(sync)


@slow
def test_async_is_a_pool_with_a_worker_for_each_environment():
    with opened(Random, 3, vector="sync") as sync, opened(Random, 3, vector="async") as pool:
        assert len(set(pool.envs.call("process")) - {os.getpid()}) == 3
        assert play(pool) == play(sync)


@slow
def test_open_episodes_move_between_sync_and_the_pool():
    with opened(Random, vector="sync") as unbroken, opened(Random) as pool, opened(Random, vector="sync") as sync:
        play(unbroken)
        assert pool.restore(unbroken.state_dict())
        assert play(pool) == play(unbroken)
        assert sync.restore(pool.state_dict())
        assert play(sync) == play(unbroken)


@slow
def test_call_get_attr_and_set_attr_reach_every_environment_in_order():
    with opened(Random, 3, wrappers=[PreviousActionReward]) as adapter:
        envs = adapter.envs
        envs.set_attr("level", [1, 2, 3])
        assert envs.get_attr("level") == (1, 2, 3)
        assert envs.call("scaled", 10, offset=1) == (11, 21, 31)
        envs.set_attr("level", 0)
        assert not step(adapter).reward.any()
        with pytest.raises(ValueError, match="2 values for 3 environments"):
            envs.set_attr("level", [1, 2])
        with pytest.raises(AttributeError, match="absent"):
            envs.call("absent")
        with pytest.raises(TypeError, match="pickle"):
            envs.get_attr("info")
        assert envs.get_attr("level") == (0, 0, 0)


@slow
def test_a_masked_reset_acts_as_gymnasiums_does():
    def history(envs):
        with contextlib.closing(envs):
            seen = [envs.reset(seed=3)[0]]
            for number in range(30):
                obs, _, terminated, truncated, _ = envs.step(np.ones(3, int))
                mask = terminated | truncated | (np.arange(3) == number % 11)
                seen += [obs, envs.reset(options={"reset_mask": mask})[0] if mask.any() else obs]
            return np.stack(seen)

    stock = gym.make_vec("CartPole-v1", 3, "sync", {"autoreset_mode": gym.vector.AutoresetMode.DISABLED})
    np.testing.assert_array_equal(history(EnvRecipe("CartPole-v1", vector="pool", workers=2).build(3)), history(stock))


@slow
def test_a_misspelt_info_key_is_named_though_workers_do_not_send_its_values():
    with pytest.raises(DataError, match="Did you mean position"), opened(Random, info_keys=["positon"]) as adapter:
        play(adapter)


@slow
def test_global_generators_are_seeded_for_each_worker():
    with opened(GlobalNoise, 2) as first, opened(GlobalNoise, 2) as second:
        obs = step(first).next_obs
        assert obs[0] != obs[1] and (obs == step(second).next_obs).all()


@slow
@pytest.mark.parametrize(
    "fault, kind, message, line",
    [
        ("divide", ZeroDivisionError, "the simulator broke", "in divide"),
        ("raise_picky", RunError, "Picky: a crack in the hull", "in raise_picky"),
    ],
)
def test_an_error_comes_with_its_traceback_and_the_environments_number(fault, kind, message, line):
    with opened(Faulty) as adapter:
        workers = workers_of(adapter)
        adapter.envs.set_attr("fault", [None, None, None, fault, None])
        with pytest.raises(kind, match=message) as caught:
            step(adapter)
    text = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
    assert "environment 3" in text and "pool_toys.py" in text and line in text
    assert all(is_gone(worker) and Path(f"closed-{worker.pid}").exists() for worker in workers)


@slow
@pytest.mark.parametrize(
    "fault, message",
    [
        ("crash", "environment 3 died: it got signal 9 .* out of memory"),
        ("exit", "environment 3 died: it exited with code 3"),
        ("hang", "environment 3 hangs: .* raise env.worker_timeout"),
    ],
)
def test_a_worker_that_dies_or_hangs_is_named_and_nothing_is_left(fault, message):
    with opened(partial(Faulty, helper=True)) as adapter:
        processes = [process for worker in workers_of(adapter) for process in (worker, *worker.children())]
        adapter.envs.set_attr("fault", [None, None, None, fault, None])
        adapter.envs.workers[1].timeout = 1 if fault == "hang" else 300  # Not during its imports.
        with pytest.raises(RunError, match=message):
            step(adapter)
        with pytest.raises(RunError, match="cannot be used"):
            adapter.state_dict()
    assert len(processes) == 2 + 5
    wait_for(lambda: all(map(is_gone, processes)))


@slow
def test_the_timeout_is_for_one_step_of_one_environment():
    """A vector step of twelve environments, and a replay of twelve steps, each take longer than it."""
    with opened(Faulty, 12, vector="pool", workers=1, worker_timeout=77) as many, opened(Faulty, 1) as one:
        assert many.envs.workers[0].timeout == 77
        for _ in range(12):
            step(one)
        one.envs.set_attr("episode_to_replay", one.envs.call("saved_episode"))
        for adapter in many, one:
            adapter.envs.set_attr("fault", "dawdle")
            adapter.envs.workers[0].timeout = 0.75
        assert step(many).reward.sum() == 12
        one.reset([0])
        assert len(one.envs.call("saved_episode")[0]["actions"]) == 12


@slow
def test_workers_ignore_the_signals_of_a_scheduler_from_their_start(monkeypatch):
    start = subprocess.Popen

    def signal_all(process):
        for number in signal.SIGTERM, signal.SIGINT, signal.SIGUSR1:
            process.send_signal(number)
        return process

    monkeypatch.setattr(subprocess, "Popen", lambda *args, **kwargs: signal_all(start(*args, **kwargs)))
    with opened(Faulty, 2) as adapter:
        for worker in workers_of(adapter):
            signal_all(worker)
        assert step(adapter).reward.tolist() == [1, 1]


@slow
def test_a_pool_outlives_the_thread_that_started_it_and_a_forked_child_that_closes_it():
    pools = []
    thread = threading.Thread(target=lambda: pools.append(EnvRecipe(Faulty, vector="async").build(1)))
    thread.start()
    thread.join()
    with contextlib.closing(pools[0]) as pool:
        if not (child := os.fork()):
            pool.close()
            os._exit(0)
        os.waitpid(child, 0)
        assert pool.get_attr("fault") == (None,)


@slow
@linux
def test_memory_is_shared_outside_dev_shm_and_released_by_close():
    def mapped(process):
        return [line for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines() if " rw-s " in line]

    descriptors, before = psutil.Process().num_fds(), mapped(psutil.Process())
    with opened(Random, 1) as adapter:
        step(adapter)
        (block,) = mapped(*workers_of(adapter))
        assert "/memfd:rl_data-pool" in block and len(mapped(psutil.Process())) == len(before) + 1
    assert len(mapped(psutil.Process())) <= len(before) and psutil.Process().num_fds() <= descriptors


@slow
def test_systems_without_memfd_use_a_file_without_a_name(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with opened(Random, vector="sync") as sync, opened(Random) as pool:
        assert play(pool) == play(sync) and not list(tmp_path.iterdir())


USER_SCRIPT = """
import json, sys
import gymnasium as gym, lightning, numpy as np, psutil, torch
from pool_toys import Faulty
from rl_data import PreviousActionReward
from rl_data.collect.envs import EnvRecipe

print("main runs", flush=True)

class Own(Faulty):
    def imported(self):
        return sorted({"torch", "lightning"} & sys.modules.keys())

gym.register("Own-v0", "__main__:Own")
recipe = EnvRecipe(lambda: gym.make("Own-v0", helper=True), wrappers=[PreviousActionReward], vector="pool", workers=2)
pool = recipe.build(2)
pool.reset(seed=0)
pool.call("saved_episode")
print(json.dumps([pool.call("imported"), [each.memory_info().rss for each in psutil.Process().children()]]), flush=True)
pool.set_attr("fault", [None, "hang"])
pool.step(np.zeros(2, int))
"""


@slow
@linux
def test_workers_are_light_and_a_kill_of_the_parent_leaves_nothing():
    """The script imports torch and has no `if __name__` guard. At the kill, one worker is idle and one hangs."""
    Path("script.py").write_text(USER_SCRIPT)
    with subprocess.Popen([sys.executable, "script.py"], stdout=subprocess.PIPE, text=True) as script:
        try:
            wait_for(lambda: Path("hanging").exists() or script.poll() is not None)
            descendants = psutil.Process(script.pid).children(recursive=True)
            shared = [Path(f"/proc/{each.pid}/maps").read_text() for each in descendants]
        finally:
            script.kill()
        wait_for(lambda: all(map(is_gone, descendants)))
        first, second = script.stdout.read().splitlines()
    imported, sizes = json.loads(second)
    assert first == "main runs" and imported == [[], []] and len(descendants) == 2 + 2
    assert len(sizes) == 2 and max(sizes) < 80e6
    assert not any("/dev/shm" in maps for maps in shared)  # Memory without a name ends with its last process.


@slow
def test_the_workers_of_pettingzoo_import_no_torch():
    pytest.importorskip("mpe2")
    with opened(partial(presets.pettingzoo, "mpe/simple_spread-v4"), 1) as adapter:
        adapter.state_dict()
        adapter.envs.set_attr("has_torch", lambda: "torch" in sys.modules)
        assert adapter.envs.call("has_torch") == (False,)


@slow
def test_a_worker_refuses_one_object_for_two_environments_and_unequal_spaces():
    shared = Faulty()
    with pytest.raises(DataError, match="the same object for several of the 2"):
        EnvRecipe(lambda: shared, vector="pool", workers=1).build(2)
    parent = os.getpid()
    with pytest.raises(SettingError, match="obs has the size 2 in the first environment, but 3 in environment 0"):
        EnvRecipe(lambda: Random(gym.spaces.Discrete(2 + (os.getpid() != parent))), vector="async").build(1)
    assert not any(
        "pool.worker" in " ".join(child.cmdline()) for child in psutil.Process().children() if not is_gone(child)
    )


LOCK = threading.Lock()
REFUSED = {
    "env.workers has no effect with env.vector=sync": {"workers": 2},
    "env.workers has no effect with env.vector=async": {"workers": 2, "vector": "async"},
    "env.workers must be a whole number": {"workers": 0, "vector": "pool"},
    "env.worker_timeout has no effect": {"worker_timeout": 5},
    "env.worker_timeout must be a number above 0": {"worker_timeout": 0, "vector": "pool"},
    "needs an env that returns a single environment": {
        "source": partial(gym.make_vec, "CartPole-v1", 2),
        "vector": "pool",
    },
    "cannot be sent to worker processes": {"source": lambda: LOCK and Faulty(), "vector": "pool"},
    "is not a Gymnasium id": {"source": "Cart Pole!"},
    "takes no argument 'sutton_barto'. Did you mean sutton_barto_reward": {"kwargs": {"sutton_barto": True}},
    "takes no argument 'falt'. Did you mean fault": {"source": Faulty, "kwargs": {"falt": 1}},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_wrong_setting_is_refused(message):
    with pytest.raises(SettingError, match=message):
        EnvRecipe(**{"source": "CartPole-v1", **REFUSED[message]}).build(2)


def test_a_type_error_inside_the_factory_keeps_its_traceback():
    with pytest.raises(TypeError, match="unexpected keyword argument 'size'"):
        EnvRecipe(lambda size: Faulty(size=size), {"size": 3}).build(1)


def test_a_duck_typed_environment_in_a_users_vector_is_checked_before_the_cast():
    def duck(terminated):
        obs = np.zeros(1, np.float32)
        methods = {"reset": lambda **_: (obs, {}), "step": lambda _: (obs, 1.0, terminated, False, {}), "close": int}
        spaces = {"observation_space": Faulty.observation_space, "action_space": Faulty.action_space}
        return SimpleNamespace(**methods, **spaces, metadata={}, render_mode=None)

    envs = gym.vector.SyncVectorEnv([partial(duck, False), partial(duck, 0.5)])
    with (
        pytest.raises(DataError, match="terminated of environment 1"),
        opened(lambda: envs, 2, vector="sync") as adapter,
    ):
        step(adapter)


@pytest.mark.parametrize(
    "others, quota, expected",
    [
        ([], "max 100000", 8),
        ([], "250000 100000", 3),
        ([("here", {0, 1, 2, 3, 4, 5, 6, 7})], "max 100000", 4),
        ([("here", {8, 9}), ("there", {0, 1})], "max 100000", 8),
        ([("here", {0})] * 11, "max 100000", 1),
    ],
    ids=["alone", "container", "two-ranks", "bound-or-remote-ranks", "more-ranks-than-cores"],
)
def test_ranks_share_the_usable_cores(others, quota, expected, monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(cores, "CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr("socket.gethostname", lambda: "here")
    assert usable_cores(lambda own: [own, *others]) == expected
