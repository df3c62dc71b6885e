"""Collecting through graphs, on the simulated device: it stores, learns and logs what it does without them."""

import contextlib
import io
import warnings
from functools import partial

import lightning as L
import pytest
import simulated_checks
import stand_ins
import torch
from lightning.pytorch.callbacks import LambdaCallback
from toys import fit, short_cartpole

from rl_data import GAE, Info, NStep, NStepBuffer, RLDataModule, RolloutBuffer, SequenceBuffer, Stream, Streams, nest
from rl_data.agents import DQN, PPO, SAC
from rl_data.collect.hover import Hover
from rl_data.conversion import DataError

if __name__ == "__main__":
    import simulated_device as sim

STEPS = 48  # Of each of three environments.


class Plain(Hover):
    """A subclass is not capturable."""


class Talkative(Hover):
    """Its `info` has entries to store, lives, figures on the host that change at each step, and an odd object."""

    calls = 0

    def step(self, action):
        *results, info = super().step(action)
        self.calls += 1
        entries = {"cost": action[:, 0].abs(), "lives": 9 - self.steps // 3, "thing": object()}
        return *results, info | entries | {"log": info["log"] | {"calls": float(self.calls), "level": 7}}


class Counts(Talkative):
    """It promises too much: a replay would not count its calls."""

    capturable = True


class Levelled(Hover):
    capturable = True
    level = 1.0

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, self.level * reward, terminated, truncated, info | {"log": {"level": self.level}}


class Own(L.LightningModule):
    """A user's module that knows nothing of graphs. It is recurrent, makes its state on the host, and counts."""

    def __init__(self, *spaces, **options):
        super().__init__()
        self.net = torch.nn.Linear(6, 2)
        self.calls = 0

    def initial_state(self, num_envs):
        return torch.ones(num_envs, 2)

    def act(self, obs, state, explore):
        self.calls += 1
        state = state / 2 + self.net(obs["policy"])
        return {"action": state + explore * self.data.progress * torch.randn_like(state) / self.calls, "state": state}

    @property
    def data(self):
        return self.trainer.datamodule

    def training_step(self, batch, batch_idx):
        return {"loss": (self.net(batch.obs["policy"]).sum(-1) - batch.returns).square().mean(), "calls": self.calls}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


PARTS = {
    "sac": lambda: (NStepBuffer(300), NStep(3, 0.9), SAC),
    "ppo": lambda: (RolloutBuffer(), GAE(0.9, 0.9), PPO),
    "memory": lambda: (RolloutBuffer(2), GAE(0.9, 0.9), partial(PPO, memory=4)),
    "own": lambda: (SequenceBuffer(300, 3, 0, 1), NStep(2, 0.9), Own),
    "ram": lambda: (NStepBuffer(300, storage="ram"), NStep(3, 0.9), SAC),
    "dqn": lambda: (NStepBuffer(300), NStep(3, 0.9), DQN),
    "dqn_device": lambda: (NStepBuffer(300, storage="device"), NStep(3, 0.9), DQN),
}


def build(kind, env, compile, **options):
    buffer, estimator, make_agent = PARTS[kind]()
    if isinstance(env, type) and issubclass(env, Hover):
        env = partial(env, 3, sim.DEVICE, max_steps=7)
    settings = {"total_steps": 3 * STEPS, "num_envs": 3, "collect_steps": 4, "batch_size": 6, "eval_episodes": 4}
    data = RLDataModule(env, buffer, estimator, compile=compile, **settings | options)
    L.seed_everything(0, verbose=False)
    return make_agent(data.observation_space, data.action_space, hidden=[4], normalize_obs=True, compile=compile), data


def train(agent, data, each_update=None, ckpt_path=None):
    hook = LambdaCallback(on_train_batch_end=lambda *_: each_update and each_update(data))
    with contextlib.redirect_stdout(io.StringIO()):
        return fit(agent, data, ckpt_path, callbacks=[hook], **sim.trainer_options())


def program(kind, env, compile, each_update=None, ckpt_path=None, **options):
    """The stored steps, the weights and every report of a run; and what it captured."""
    agent, data = build(kind, env, compile, **options)
    reports = []
    data.metrics.publish = lambda report: reports.append({k: v for k, v in report.items() if "time/" not in k})
    train(agent, data, each_update, ckpt_path)
    result = {"steps": tuple(data.buffer.episodes()), "weights": agent.state_dict(), "reports": tuple(reports)}
    return {name: torch.as_tensor(leaf).cpu() for name, leaf in nest.named_leaves(result)}, data.graphs.status


def obeys(kind, env, captured, eager=(), **options):
    expected, nothing = program(kind, env, False, **options)
    actual, status = program(kind, env, "auto", **options)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert not any(reason is None for reason in nothing.values())
    assert all(status[name] is None for name in captured) and all(status[name] for name in eager), status
    return actual


def logged(result, name):
    return [value.item() for key, value in result.items() if key.startswith("reports") and key.endswith(name)]


def info_lives_and_figures_on_the_host():
    result = obeys("sac", Talkative, ["act", "record"], info_keys=["cost"], life_key="lives")
    calls = logged(result, "env/calls")  # It reports after each step, and the last one is counted from 1.
    assert calls == list(range(1, STEPS + 1)) and set(logged(result, "env/level")) == {7}
    assert result["steps.0.extras.cost"].tolist() == result["steps.0.actions"][:, 0].abs().tolist()
    assert result["steps.0.terminations"].tolist() == [False, False, True]


def a_simulator_that_breaks_its_promise_runs_eagerly():
    result = obeys("sac", Counts, [], total_steps=3 * 160)
    assert logged(result, "env/calls")[-1] >= 159


def a_callback_changes_the_simulator(change):
    def each_update(data):
        if data.updates_done == 4:
            change(data.rounds.source.collector.envs.envs.simulator)

    changed = obeys("sac", Levelled, ["step"], each_update=each_update)
    same, _ = program("sac", Levelled, "auto")
    assert logged(changed, "train/return") != logged(same, "train/return")


CHANGES = {
    "number": lambda simulator: setattr(simulator, "level", 3.0),
    "limit": lambda simulator: setattr(simulator, "max_steps", 2),
    "tensor": lambda simulator: setattr(simulator, "starts", simulator.starts / 2),
    "in_place": lambda simulator: simulator.starts.mul_(0.5),
}


def resumes(kind, env):
    def save(data):
        if data.env_steps == 72:
            data.trainer.save_checkpoint("saved.ckpt")

    whole, _ = program(kind, env, False, save, eval_every=60)
    resumed, _ = program(kind, env, "auto", ckpt_path="saved.ckpt", eval_every=60)
    for name in ("train/return", "eval/return", "env/distance"):
        assert logged(resumed, name) and logged(resumed, name) == logged(whole, name)[-len(logged(resumed, name)) :]
    kept = [name for name in whole if not name.startswith("reports")]
    torch.testing.assert_close([resumed[name] for name in kept], [whole[name] for name in kept], rtol=0, atol=0)


class Spoils(Hover):
    """Adds `noise` to the reward and to the observation, so that a test can spoil them without ending a graph."""

    capturable = True

    def reset(self, **arguments):
        self.noise = torch.zeros(2, self.num_envs, device=self.device)
        return super().reset(**arguments)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs | {"critic": obs["critic"] + self.noise[1, :, None]}, reward + self.noise[0], *rest


class PlainSpoils(Spoils):
    pass


def bad_values_raise(env, part):
    def spoiling(row, lane, value):
        def each_update(data):
            if data.updates_done == 4:
                assert data.graphs.status[part] is None
                data.rounds.source.collector.envs.envs.simulator.noise[row, lane] = value

        return each_update

    for message, each_update in {
        "the reward of environment 2 is NaN": spoiling(0, 2, torch.nan),
        "the reward of environment 1 is infinite": spoiling(0, 1, -torch.inf),
        # The action that follows from it is NaN too, but later.
        "the observation.critic of environment 1 is NaN": spoiling(1, 1, torch.nan),
    }.items():
        agent, data = build("sac", env, "auto")
        with pytest.raises(DataError, match=message):
            train(agent, data, each_update)
        assert data.updates_done == 5
        with pytest.raises(DataError, match=message):
            data.trainer.save_checkpoint("spoiled.ckpt")


def a_diverged_policy_is_named():
    def diverge(data):
        if data.updates_done == 4:
            for weight in data.agent.parameters():
                weight.data.fill_(torch.nan)

    with pytest.raises(DataError, match=r"act\(\)'s action of environment 0 is NaN.*diverged"):
        train(*build("sac", Hover, "auto"), diverge)


def a_warning_does_not_hide_a_later_fault():
    def each_update(data):
        if data.updates_done in (4, 5):
            simulator = data.rounds.source.collector.envs.envs.simulator
            simulator.noise[1, 0] = torch.inf if data.updates_done == 4 else torch.nan

    with warnings.catch_warnings(record=True) as caught, pytest.raises(DataError, match="environment 0 is NaN"):
        warnings.simplefilter("always")
        train(*build("own", Spoils, "auto"), each_update)
    assert sum("environment 0 is infinite" in str(warning.message) for warning in caught) == 1


def a_step_takes_few_launches(kind, env):
    """With its round's share: the normaliser, the estimate, and the read of the figures."""
    agent, data = build(kind, env, "auto", total_steps=3 * 96, collect_steps=8, batch_size=24)
    counts = []

    class Count(L.Callback):
        def on_train_batch_end(self, *_):
            self.before = sim.launches.copy()

        def on_train_batch_start(self, *_):
            since = sim.launches - vars(self).get("before", sim.launches)
            counts.append(sum(times for line, times in since.items() if not line.startswith("hover.py")))

    with contextlib.redirect_stdout(io.StringIO()):
        fit(agent, data, callbacks=[Count()], **sim.trainer_options())
    assert 8 <= max(counts[-3:]) <= 8 * 12, counts


def hover_is_the_same_on_every_device():
    def episodes(device):
        hover = Hover(5, device, max_steps=4)
        seen = [hover.reset(seed=3)[0]]
        seen += [hover.step(torch.full((5, 2), 0.5, device=device))[:4] for _ in range(9)]
        return nest.apply(torch.Tensor.cpu, tuple(seen))

    torch.testing.assert_close(episodes(sim.DEVICE), episodes("cpu"), rtol=0, atol=0)


def scripted(part, make_estimator, **options):
    """A scripted simulator's steps do not depend on the weights, or on when a thread ran."""

    def stored(compile):
        env = partial(stand_ins.Saving, device=sim.DEVICE)
        schedule = {"total_steps": 3 * STEPS, "collect_steps": 4, "batch_size": 6, "eval_every": 48}
        data = RLDataModule(env, NStepBuffer(300), make_estimator(), compile=compile, **schedule, **options)
        train(stand_ins.Player(), data)
        returns = {name: value for name, value in data.metrics.latest.items() if name.endswith("return")}
        return tuple(data.buffer.episodes()), returns, data.graphs.status

    *actual, status = stored("auto")
    torch.testing.assert_close(actual, stored(False)[:2], rtol=0, atol=0)
    assert status[part] is None, status
    return actual[1]


def a_stream_is_logged(part, source):
    returns = scripted(part, lambda: Streams(reward=NStep(2, 0.5), time=Stream(NStep(2, 0.5), source=source)))
    assert returns["train/time_return"] > 0 and returns["eval/time_return"] > 0


CHECKS = {
    "same-sac": partial(obeys, "sac", Hover, ["step", "evaluate"], eval_every=48),
    "same-ppo": partial(obeys, "ppo", Hover, ["step", "evaluate"], eval_every=48),
    "same-memory": partial(obeys, "memory", Hover, ["step"], eval_every=48),
    "same-plain": partial(obeys, "sac", Plain, ["act", "record", "evaluate"], eval_every=48),
    "same-own": partial(obeys, "own", Hover, ["record"], ["step", "act"], eval_every=48),
    "same-ram": partial(obeys, "ram", Hover, ["act", "check"], ["step", "record"]),
    "same-host": partial(obeys, "dqn", short_cartpole, ["act", "evaluate"], eval_every=48),
    "same-host_to_device": partial(obeys, "dqn_device", short_cartpole, ["act", "record"], eval_every=48),
    "same-background": partial(scripted, "store", partial(NStep, 2, 0.5), background=True),
    "stream-stored": partial(a_stream_is_logged, "record", Info("t")),
    "stream-computed": partial(a_stream_is_logged, "store", lambda steps: steps.action[..., 0]),
    **{f"change-{name}": partial(a_callback_changes_the_simulator, change) for name, change in CHANGES.items()},
    "resumes-sac": partial(resumes, "sac", Hover),
    "resumes-memory": partial(resumes, "memory", Plain),
    "bad-step": partial(bad_values_raise, Spoils, "step"),
    "bad-record": partial(bad_values_raise, PlainSpoils, "record"),
    "launches-dqn": partial(a_step_takes_few_launches, "dqn", short_cartpole),
    **{
        f"launches-{kind}-{env.__name__}": partial(a_step_takes_few_launches, kind, env)
        for kind in ("sac", "ppo")
        for env in (Hover, Plain)
    },
    **{
        check.__name__: check
        for check in (
            info_lives_and_figures_on_the_host,
            a_simulator_that_breaks_its_promise_runs_eagerly,
            a_diverged_policy_is_named,
            a_warning_does_not_hide_a_later_fault,
            hover_is_the_same_on_every_device,
        )
    },
}

test_captured_steps = simulated_checks.as_test(__file__, CHECKS)

if __name__ == "__main__":
    simulated_checks.main(CHECKS)
