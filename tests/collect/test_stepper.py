"""What the stepper takes, refuses and restores."""

import io
import threading
from contextlib import closing
from fractions import Fraction
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from odd_envs import BOX, Counter, Counters, forked, sync

from rl_data import nest
from rl_data.collect import spaces as own_spaces
from rl_data.collect.envs import EnvRecipe, VectorEnvAdapter
from rl_data.collect.envs import lane as lanes
from rl_data.collect.envs.actions import Actions
from rl_data.collect.tasks import BitFlip
from rl_data.conversion import DataError
from rl_data.migrations import format1

pytestmark = pytest.mark.filterwarnings("error::UserWarning:rl_data")
MODES = ["NextStep", "SameStep", "Disabled"]
BYTES = spaces.Box(0, 255, (1,), np.uint8)
GOALS = spaces.Dict(a=BOX, b=spaces.Discrete(3))
FIRST = {"a": [0], "b": 0}


def opened(env, num_envs=2, **options):
    return closing(VectorEnvAdapter(env if isinstance(env, EnvRecipe) else EnvRecipe(env), num_envs, **options))


def play(stepper, steps):
    return [stepper.step(np.zeros((stepper.num_envs, *stepper.action_space.shape), int)) for _ in range(steps)]


def run(env, steps=3, num_envs=2, **options):
    with opened(env, num_envs, **options) as stepper:
        stepper.reset(range(num_envs))
        return play(stepper, steps)


def taken(outcomes, read, lane=1):
    return [read(step)[lane].tolist() for step in outcomes if step.active is None or step.active[lane]]


PLAIN = {  # what the first step gives, and the field with the value that it means
    "list_obs": ({"obs": [1]}, "next_obs", [1]),
    "scalar_obs": ({"obs": 1.0}, "next_obs", [1]),
    "tensor_obs": ({"obs": torch.ones(1, dtype=torch.float64)}, "next_obs", [1]),
    "whole_floats_as_bytes": ({"space": BYTES, "obs": np.array([200.0])}, "next_obs", [200]),
    "array_as_discrete": ({"space": spaces.Discrete(3), "obs": np.array([2])}, "next_obs", 2),
    "outside_the_space": ({"obs": [77]}, "next_obs", [77]),
    "tensor_reward": ({"reward": torch.tensor([[0.5]])}, "reward", 0.5),
    "fraction_reward": ({"reward": Fraction(1, 4)}, "reward", 0.25),
    "bool_reward": ({"reward": True}, "reward", 1),
    "float_flag": ({"terminated": np.array([1.0])}, "terminated", True),
    "none_flag": ({"truncated": None}, "truncated", False),
    "none_info": ({"info": None}, "reward", 1),
}
REFUSED = {
    "wrong_shape": ({"obs": [1, 2]}, r"observation of environment \d has shape \[2\]; expected shape \[1\]"),
    "ragged": ({"obs": [[1], [1, 2]]}, "different shapes"),
    "no_obs": ({"obs": None}, "observation of environment . is None"),
    "nan_at_reset": ({"first": [np.nan]}, r"observation of environment . is NaN at \[0\]"),
    "nan_when_truncated": ({"obs": [np.nan], "truncated": True}, "observation of environment . is NaN"),
    "overflow": ({"obs": np.array([1e300])}, "1e.300 at .0.; expected a value that float32 can hold"),
    "fraction_as_byte": ({"space": BYTES, "obs": [0.5]}, "0.5 at .0.; expected a value that uint8"),
    "large_as_byte": ({"space": BYTES, "obs": np.uint16([300])}, "300 at"),
    "missing_key": ({"space": GOALS, "first": {"a": [0]}}, r"expected the keys \['a', 'b'\]"),
    "nan_in_a_key": ({"space": GOALS, "first": FIRST, "obs": {"a": [np.nan], "b": 1}}, r"observation\.a of .* NaN"),
    "matrix_reward": ({"reward": [[1, -1], [0, 0]]}, r"reward of environment . has shape \[2, 2\]; expected one"),
    "text_reward": ({"reward": "1.5"}, "reward of environment . is '1.5'"),
    "no_reward": ({"reward": None}, "reward of environment . is None"),
    "nan_reward": ({"reward": np.nan}, "reward of environment . is NaN"),
    "huge_reward": ({"reward": -1e39}, "float32 can hold"),
    "half_flag": ({"terminated": 0.5}, "terminated of environment . is 0.5; expected True or False"),
    "text_flag": ({"truncated": "False"}, "truncated of environment . is 'False'"),
    "list_info": ({"info": [1]}, "info of environment . is a list"),
}
FORMS = {
    "built": lambda parts: partial(Counter, **parts),
    "ready": lambda parts: lambda: sync(Counter(**parts), Counter(**parts), mode="SameStep"),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("parts, field, meant", PLAIN.values(), ids=PLAIN)
def test_what_is_odd_but_plain_is_taken(form, parts, field, meant):
    (outcome,) = run(form(parts), 1)
    assert getattr(outcome, field).tolist() == [meant, meant]
    assert outcome.next_obs.dtype == parts.get("space", BOX).dtype


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("parts, message", REFUSED.values(), ids=REFUSED)
def test_the_rest_is_refused_by_name(form, parts, message):
    with pytest.raises(DataError, match=message):
        run(form(parts))


class Altered(Counters):
    def __init__(self, alter):
        super().__init__("next_step", AutoresetMode.NEXT_STEP)
        self.alter = alter

    def step(self, action):
        return self.alter(*super().step(action))


VECTOR_FAULTS = {
    "old_api": (lambda o, r, te, tr, i: (o, r, te, i), "tuple of 4 values.*old Gym"),
    "one_row": (lambda o, *rest: (o[:1], *rest), r"observation has shape \[1, 1\]; expected shape \[2, 1\]"),
    "nan_tensor": (lambda o, *rest: (torch.tensor([[0], [np.nan]]), *rest), "environment 1 is NaN"),
    "one_reward": (lambda o, r, *rest: (o, 1.0, *rest), "reward has shape"),
    "counted_flag": (lambda o, r, te, *rest: (o, r, [0, 2], *rest), "terminated of environment 1 is 2"),
    "reset_step_pays": (lambda o, r, *rest: (o, r + 2, *rest), "environment 0 paid 2 in that step.*env.autoreset"),
    "reset_step_ends": (lambda o, r, te, *rest: (o, 0 * r, [True] * 2, *rest), "environment 0 ended in that step"),
}


@pytest.mark.parametrize("alter, message", VECTOR_FAULTS.values(), ids=VECTOR_FAULTS)
def test_a_vector_class_is_checked_too(alter, message):
    with pytest.raises(DataError, match=message):
        run(partial(Altered, alter))


def test_a_vector_class_may_give_columns_and_lists():
    def alter(obs, reward, terminated, truncated, info):
        return obs.astype(float), reward[:, None], terminated.astype(int), list(truncated), [{"t": 1}, {"t": 2.5}]

    outcome = run(partial(Altered, alter), 2, info_keys=["t"])[1]
    assert outcome.next_obs.dtype == np.float32 and outcome.terminated.dtype == bool
    assert (outcome.reward.tolist(), outcome.info["t"].tolist()) == ([1, 1], [1, 2.5])


class OldStep(Counter):
    def step(self, action):
        return np.zeros(1, np.float32), 0.0, False, {}


class OldReset(Counter):
    def reset(self):
        return np.zeros(1, np.float32)


@pytest.mark.parametrize("env", [OldStep, OldReset, lambda: gym.wrappers.TimeLimit(OldStep(), 5)])
def test_the_old_interface_is_named(env):
    with pytest.raises(DataError, match="old Gym interface"):
        run(env)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_terminal_observation_that_is_no_number_becomes_zero(mode, value):
    def make():
        return sync(Counter(length=3), Counter(obs=lambda env: [value if env.t == 2 else 1]), mode=mode)

    with pytest.warns(UserWarning, match="terminal step, the observation of environment 1") as caught:
        assert taken(run(make, 4), lambda step: step.next_obs) == [[1], [0], [1], [0]]
    assert len(caught) == 1


def test_an_infinite_observation_is_kept_with_a_warning():
    with pytest.warns(UserWarning, match="observation of environment 0 is inf"):
        assert run(partial(Counter, obs=[np.inf]), 1)[0].next_obs[0] == np.inf


ACTIONS = {  # the space, the agent's actions, and what the second environment gets or the refusal
    "whole_float": (spaces.Discrete(2), [0.0, 1.0], 1),
    "start": (spaces.Discrete(2, start=-2), [-1, -2], -2),
    "clipped": (spaces.Box(-1, 1, (1,)), [[0.0], [5.0]], [1]),
    "clipped_bytes": (BYTES, [[0], [300]], [255]),
    "bools": (spaces.MultiBinary(1), [[False], [True]], [1]),
    "above": (spaces.Discrete(2), [0, 2], "environment 1 is 2; expected one in Discrete"),
    "below": (spaces.Discrete(2), [0, -1], "environment 1 is -1"),
    "wraps_around": (spaces.MultiBinary(1), [[0], [256]], "environment 1 is 256"),
    "per_entry": (spaces.MultiDiscrete([3, 2]), [[2, 1], [2, 2]], r"environment 1 is 2 at \[1\]"),
    "fraction": (spaces.Discrete(2), [0, 0.5], "environment 1 is 0.5; expected one in Discrete"),
    "nan": (spaces.Box(-1, 1, (1,)), [[0], [np.nan]], "environment 1 is NaN"),
    "infinite": (spaces.Box(-1, 1, (1,)), [[0], [np.inf]], "environment 1 is inf"),
    "overflow": (spaces.Box(-np.inf, np.inf, (1,)), [[0], [1e300]], "float32 can hold"),
    "shape": (spaces.Discrete(2), [[0], [1]], r"shape \[2, 1\]; expected \[2\]"),
}


@pytest.mark.parametrize("space, action, expected", ACTIONS.values(), ids=ACTIONS)
def test_actions(space, action, expected):
    with opened(type("Acting", (Counter,), {"action_space": space})) as stepper:
        stepper.reset([0, 1])
        if isinstance(expected, str):
            with pytest.raises(DataError, match=expected):
                stepper.step(np.array(action))
        else:
            stepper.step(np.array(action))
            got = stepper.envs.get_attr("action")[1]
            assert got.tolist() == expected and got.dtype == space.dtype


def talkative(lane):
    def info(env):
        entries = {"t": env.t, "cost": 0.5 if lane else 0, "stats": {"x": env.t}, "pair": [env.t, lane]}
        junk = {"junk": [1, "text", {"a": 1}, np.zeros(3), 10**30][(env.t + lane) % 5], "_t": "private"}
        return entries | junk | ({"won": np.True_} if env.t == env.length else {})

    return Counter(length=2 + lane, at_reset={"t": 9, "level": 7}, info=lambda env: info(env) | level(env))


def level(env):
    return {"level": 1} if env.t == 1 else {}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("vector", [sync, forked])
@pytest.mark.parametrize("wrap", [lambda envs: envs, gym.vector.VectorWrapper], ids=["bare", "wrapped"])
def test_each_step_has_its_own_info(mode, vector, wrap):
    keys = ["t", "cost", "stats", "pair", "won", "level"]
    outcomes = run(lambda: wrap(vector(talkative(0), talkative(1), mode=mode)), 7, info_keys=keys)
    assert all(list(step.info) == keys for step in outcomes)
    assert taken(outcomes, lambda step: step.info["t"])[:6] == [1, 2, 3] * 2
    assert taken(outcomes, lambda step: step.info["t"], lane=0)[:4] == [1, 2] * 2
    assert taken(outcomes, lambda step: step.info["stats"]["x"])[:3] == [1, 2, 3]
    assert taken(outcomes, lambda step: step.info["pair"])[:3] == [[1, 1], [2, 1], [3, 1]]
    assert taken(outcomes, lambda step: step.info["cost"])[:6] == [0.5] * 6
    assert taken(outcomes, lambda step: step.info["won"])[:6] == [False, False, True] * 2
    assert taken(outcomes, lambda step: step.info["level"])[:6] == [1, 0, 0] * 2
    assert {step.info["t"].dtype.kind + step.info["won"].dtype.kind for step in outcomes} == {"ib"}


@pytest.mark.parametrize("autoreset", ["next_step", "same_step", "disabled"])
def test_environments_that_write_to_one_info_dict_each_get_their_own_values(autoreset):
    shared = {"place": np.zeros(1)}

    def info(env):
        shared["cost"] = env.action / 2
        shared["place"][0] = env.action
        return shared

    recipe = EnvRecipe(partial(Counter, info=info), autoreset=autoreset)
    with opened(recipe, 3, info_keys=["cost", "place"]) as stepper:
        stepper.reset(range(3))
        given = stepper.step(np.array([0, 1, 0])).info
    assert given["cost"].tolist() == [0, 0.5, 0]
    assert given["place"].tolist() == [[0], [1], [0]]


def test_a_vector_wrapper_still_reads_and_adds_entries():
    class Doubling(gym.vector.VectorWrapper):
        def step(self, action):
            *result, info = self.env.step(action)
            return *result, info | {"double": 2 * info.get("final_info", info)["cost"]}

    outcomes = run(
        lambda: Doubling(sync(*(Counter(info={"cost": c}) for c in (1, 0.25)), mode="SameStep")), info_keys=["double"]
    )
    assert [step.info["double"].tolist() for step in outcomes] == [[2, 0.5]] * 3


def test_a_dtype_only_widens_also_over_a_resume():
    values = [None, True, 3, np.float32(0.5), 2, None, 1]
    env = partial(Counter, length=99, info=lambda env: {"x": values[env.t - 1]})
    with opened(env, info_keys=["x"]) as stepper:
        stepper.reset([0, 1])
        outcomes = play(stepper, 5)
        state = saved(stepper)
    with opened(env, info_keys=["x"]) as stepper:
        assert stepper.restore(state)
        outcomes += play(stepper, 2)
    assert "".join(step.info["x"].dtype.kind for step in outcomes) == "bbiffff"
    assert taken(outcomes, lambda step: step.info["x"]) == [0, 1, 3, 0.5, 2, 0, 1]


def test_a_late_array_needs_its_shape_from_the_reset():
    late = partial(Counter, info=lambda env: {"x": np.ones(2)} if env.t == 2 else {})
    outcomes = run(partial(late, at_reset={"x": np.full(2, 7)}), info_keys=["x"])
    assert taken(outcomes, lambda step: step.info["x"]) == [[0, 0], [1, 1], [0, 0]]
    with pytest.raises(DataError, match=r"info\['x'\] has shape \[2\].*info of reset"):
        run(late, info_keys=["x"])


def test_an_asked_entry_must_hold_numbers():
    with pytest.raises(DataError, match=r"info\['x'\] of environment 0 is 'text'"):
        run(partial(Counter, info={"x": "text"}), info_keys=["x"])


@pytest.mark.parametrize("key, episodes", [("speed", 100), ("costs", 2), ("Cost", 2)])
def test_a_key_that_never_comes_is_refused(key, episodes):
    with pytest.raises(DataError, match=rf"no '{key}' at any step of {episodes} episodes; it has \['cost'\]"):
        run(partial(Counter, info={"cost": 1}), 999, info_keys=[key])


def test_a_key_that_rarely_comes_is_not_refused():
    def rare(episode):
        return partial(Counter, info=lambda env: {"won": True} if (env.episode, env.t) == (episode, 2) else {})

    assert sum(taken(run(rare(30), 200, info_keys=["won"]), lambda step: step.info["won"])) == 1
    announced = partial(rare(90), at_reset={"won": False})
    assert sum(taken(run(announced, 200, info_keys=["won"]), lambda step: step.info["won"])) == 1


def late(key, meanwhile, **options):
    return partial(Counter, info=lambda env: meanwhile | ({key: 1.0} if env.episode == 60 else {}), **options)


def test_a_key_that_comes_as_none_exists():
    outcomes = run(late("won", {"won": None}), 130, info_keys=["won"])
    assert sum(taken(outcomes, lambda step: step.info["won"])) == 2


def test_a_key_is_no_misspelling_of_another_that_was_asked_for():
    env = partial(Counter, info=lambda env: {"cost_1": 1} | ({"cost_2": 1} if env.episode == 9 else {}))
    outcomes = run(env, 30, info_keys=["cost_1", "cost_2"])
    assert sum(taken(outcomes, lambda step: step.info["cost_2"])) == 2


def test_an_announced_entry_has_its_dtype_from_the_start():
    outcomes = run(late("cost", {}, at_reset={"cost": 0.0}), 130, info_keys=["cost"])
    assert {step.info["cost"].dtype for step in outcomes} == {np.dtype(float)}


def test_a_key_that_never_comes_is_refused_also_if_no_episode_ends(monkeypatch):
    monkeypatch.setattr("rl_data.collect.envs.info.PATIENCE_STEPS", 50)
    with pytest.raises(DataError, match="no 'won' at any step"):
        run(partial(Counter, gym.spaces.Box(0, 99, (1,)), length=99), 50, info_keys=["won"])


def test_evaluation_gets_only_those_keys_that_come_as_a_number():
    env = partial(Counter, info=lambda env: {"text": "yes", "pair": [1, 2]} | ({"won": True} if env.t == 2 else {}))
    outcomes = run(env, 200, info_keys=["won", "text", "pair", "never"], for_training=False)
    assert [nest.apply(np.ndarray.tolist, step.info) for step in outcomes[:3]] == [
        {},
        {"won": [True] * 2},
        {"won": [False] * 2},
    ]


class Shared(Counters):
    def __init__(self):
        super().__init__("same_step")
        self.metadata["autoreset_mode"] = AutoresetMode.SAME_STEP


class PaysInPlace(gym.vector.VectorWrapper):
    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        reward += 1
        return obs, reward, *rest


AUTORESETS = {  # the environment and env.autoreset
    "set_next_step": (partial(Counters, "next_step"), "next_step"),
    "set_disabled": (partial(Counters, "disabled", lengths=(3, 2)), "disabled"),
    "declared_in_words": (partial(Counters, "same_step", "same_step"), None),
    "declared_in_inherited_metadata": (Shared, None),
    "wrongly_declared": (partial(Counters, "disabled", AutoresetMode.SAME_STEP), "disabled"),
    "no_shared_memory": (lambda: forked(Counter(), Counter(), shared_memory=False), None),
    "wrapper_pays": (lambda: gym.wrappers.vector.TransformReward(sync(Counter(), Counter()), lambda r: r + 1), None),
    "wrapper_pays_in_place": (lambda: PaysInPlace(sync(Counter(), Counter())), None),
}


@pytest.mark.parametrize("env, setting", AUTORESETS.values(), ids=AUTORESETS)
def test_autoreset_modes(env, setting):
    assert taken(run(EnvRecipe(env, autoreset=setting), 6), lambda step: step.next_obs)[:4] == [[1], [2]] * 2


def test_another_class_does_not_declare_a_mode_through_the_inherited_metadata(monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", AutoresetMode.SAME_STEP)
    with pytest.raises(DataError, match="declares no autoreset mode"):
        run(partial(Counters, "next_step"), 4)


def test_an_environment_is_free_again_once_closed():
    env = Counter()
    with opened(lambda: env, 1) as first:
        first.reset([0])
        with pytest.raises(DataError, match="same object twice"):
            VectorEnvAdapter(EnvRecipe(lambda: env), 1, for_training=False)
        assert play(first, 1)[0].next_obs == 1
    assert run(lambda: env, 1, num_envs=1)[0].next_obs == 1


@pytest.mark.parametrize("vector, limit", [("sync", "1,048,576"), ("async", "1,024")])
def test_num_envs_has_a_limit(vector, limit):
    with pytest.raises(ValueError, match=f"num_envs=.* above the limit of {limit}$"):
        VectorEnvAdapter(EnvRecipe(Counter, vector=vector), 1e12)


def saved(stepper):
    file = io.BytesIO()
    torch.save(nest.pack(stepper.state_dict()), file)
    return nest.unpack(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def resumed(env, steps, alter=lambda state: state, **options):
    """The rewards and observations after a save, of the unbroken run and of the resumed one."""
    with opened(env, **options) as stepper:
        stepper.reset([3, 4])
        play(stepper, steps)
        state = alter(saved(stepper))
        whole = play(stepper, 30)
    with opened(env, **options) as stepper:
        assert stepper.restore(state)
        parts = play(stepper, 30)
    return [[nest.apply(np.ndarray.tolist, (s.reward, s.next_obs)) for s in steps] for steps in (whole, parts)]


def curriculum():
    return Counter(reward=lambda env: float(env.episode > 9))


def hidden_counter():
    steps = iter(range(999))
    return Counter(reward=lambda env: next(steps))


def normalized():
    return gym.wrappers.NormalizeReward(gym.make("CartPole-v1"))


@pytest.mark.parametrize("env, steps", [(curriculum, 8), (hidden_counter, 9), (normalized, 40)])
def test_state_that_the_observation_hides_is_restored(env, steps):
    whole, parts = resumed(env, steps)
    assert parts == whole


@pytest.mark.parametrize(
    "env, name",
    [(curriculum, r"Counter\.episode"), (hidden_counter, "episode's rewards"), (normalized, "NormalizeReward")],
)
def test_state_that_a_long_run_cannot_restore_is_named(env, name, monkeypatch):
    monkeypatch.setattr(lanes, "MAX_ACTIONS", 20)
    with pytest.warns(UserWarning, match=f"not exact.*{name}"):
        resumed(env, 41)


@pytest.mark.parametrize("env, steps", [(curriculum, 8), (normalized, 41)])
def test_a_run_is_replayed_from_actions_that_have_left_memory(env, steps, monkeypatch):
    monkeypatch.setattr(lanes, "BYTES_IN_MEMORY", 40)
    whole, parts = resumed(env, steps)
    assert parts == whole


def test_a_runs_log_holds_little_memory_up_to_its_limit(monkeypatch):
    monkeypatch.setattr(lanes, "BYTES_IN_MEMORY", 40)
    monkeypatch.setattr(lanes, "MAX_ACTIONS", 50)
    log = lanes.ActionLog((2,), np.dtype(np.int64))
    actions = np.arange(100).reshape(50, 2)
    seen = []
    for action in actions:
        log.append(action)
        assert len(log.data) <= 40
        seen += [log.actions()] if action[0] % 7 == 0 else []
    assert np.array_equal(log.actions(), actions)
    log.append(actions[0])
    assert log.actions() is None
    log.load(actions[::-1])
    assert np.array_equal(log.actions(), actions[::-1])
    assert all(np.array_equal(earlier, actions[: 7 * number + 1]) for number, earlier in enumerate(seen))


def test_without_a_disk_the_log_ends_and_the_run_goes_on(monkeypatch):
    monkeypatch.setattr(lanes, "BYTES_IN_MEMORY", 40)
    monkeypatch.setattr(lanes.tempfile, "tempdir", "missing")
    with pytest.warns(UserWarning, match="not exact.*NormalizeReward"):
        resumed(normalized, 41)


def test_an_environment_that_holds_a_closed_file_is_saved():
    np.savez("levels.npz", first=[1])

    def make():
        env = Counter()
        with np.load("levels.npz") as env.levels:
            return env

    whole, parts = resumed(make, 3)
    assert parts == whole


STOCK = {
    "cartpole": EnvRecipe("CartPole-v1", wrappers=[gym.wrappers.RecordEpisodeStatistics]),
    "stacked": EnvRecipe("CartPole-v1", wrappers=[partial(gym.wrappers.FrameStackObservation, stack_size=3)]),
    "pendulum": EnvRecipe("Pendulum-v1", {"max_episode_steps": 7}),
    "lake": EnvRecipe("FrozenLake-v1", {"max_episode_steps": 7}),
    "blackjack": EnvRecipe("Blackjack-v1"),
    "bitflip": EnvRecipe(partial(BitFlip, 4)),
}


@pytest.mark.parametrize("env", STOCK.values(), ids=STOCK)
def test_ordinary_environments_need_only_their_open_episodes(env):
    whole, parts = resumed(env, 42, lambda state: state | {"actions": None})
    assert parts == whole


@pytest.mark.parametrize("env", ["CartPole-v1", normalized])
def test_state_of_format_1_restores(env):
    def as_format_1(state):
        episodes = [{key: old[key] for key in ("seed", "generator", "actions")} for old in state["episodes"]]
        envs = {key: state[key] for key in ("obs", "seeds", "actions")} | {"episodes": episodes}
        return format1._source({"envs": envs, "lives": np.zeros(2), "ready": []})["envs"]

    whole, parts = resumed(env, 40, as_format_1)
    assert parts == whole


def test_rewards_that_do_not_repeat_are_named():
    with pytest.warns(UserWarning, match="not exact.*the rewards"):
        resumed(partial(Counter, reward=lambda env: np.random.default_rng().random()), 5)


def unpicklable():
    return Counter(reward=np.float32([1.5]), info=lambda env: {"lock": threading.Lock(), "t": env.t})


@pytest.mark.slow
def test_workers_check_their_environments_and_send_only_what_was_asked_for():
    recipe = EnvRecipe(unpicklable, vector="async", autoreset="same_step")
    outcomes = run(recipe, num_envs=1, info_keys=["t"])
    assert [(step.reward.item(), step.info["t"].item()) for step in outcomes] == [(1.5, 1), (1.5, 2), (1.5, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"max_num_frames_per_episode": 400}, {"episodic_life": True}])
def test_atari_gives_the_same_last_info_in_both_modes(options):
    pytest.importorskip("ale_py")

    def first_episode(mode):
        env = partial(gym.make_vec, "ALE/Breakout-v5", 1, autoreset_mode=mode, reward_clipping=False, **options)
        with opened(env, 1, info_keys=["lives", "frame_number", "episode_frame_number"]) as stepper:
            stepper.reset([1])
            infos = []
            while True:
                outcome = stepper.step(np.ones(1, int))
                infos.append(nest.apply(np.ndarray.item, outcome.info))
                if outcome.terminated or outcome.truncated:
                    return infos

    assert first_episode("SameStep") == first_episode("NextStep")


def test_spaces_survive_a_checkpoint(monkeypatch):
    class Discrete(spaces.Discrete):
        def __init__(self, n, seed=None, start=0):  # As in Gymnasium 1.2.0.
            super().__init__(n, seed, start)

    space = spaces.Tuple(
        [GOALS, BYTES, spaces.MultiBinary([2, 3]), spaces.MultiDiscrete([2, 3], np.int8, start=[1, 0])]
    )
    plain = nest.unpack(nest.pack(own_spaces.to_plain(space)))
    assert own_spaces.from_plain(plain) == space
    monkeypatch.setattr(spaces, "Discrete", Discrete)
    assert own_spaces.from_plain(plain)[0]["b"].n == 3


def test_fractions_for_a_box_of_integers_are_rounded():
    actions = Actions(BYTES, 3)
    assert actions.take(np.array([[0.4], [1.7], [-3.2]])).tolist() == [[0], [2], [0]]
