"""A discount for each step, `gamma=Info("discount")`, against sums worked out step by step."""

import io
import math
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import simulated_checks
import torch
from stand_ins import Player, SameStep
from toys import Probe, fit

from rl_data import (
    GAE,
    Anneal,
    Draw,
    EpisodeBuffer,
    Info,
    MonteCarlo,
    NStep,
    NStepBuffer,
    Prioritized,
    Retrace,
    ReturnToGo,
    RLDataModule,
    RolloutBuffer,
    SequenceBuffer,
    SettingError,
    Stream,
    Streams,
    TDLambda,
    VTrace,
    returns,
)

DISCOUNT = Info("discount")
LAM = 0.7


# The pure functions


def by_hand(name, r, v, next_v, log_ratio, terminated, truncated, gamma, n):
    """The formulas as forward sums, for one column."""
    ratio = log_ratio.exp()
    bootstrap = [0.0 if ended else float(value) for ended, value in zip(terminated, next_v, strict=True)]
    delta = [r[t] + gamma[t] * bootstrap[t] - v[t] for t in range(len(r))]

    def rest(t):
        last = next(k for k in range(t, len(r)) if terminated[k] or truncated[k] or k == len(r) - 1)
        return range(t, last + 1)

    def n_step(t, n):
        rows = rest(t)[:n]
        total = sum(gamma[t:k].prod() * r[k] for k in rows)
        return total + gamma[t : rows[-1] + 1].prod() * bootstrap[rows[-1]]

    def lambda_return(t):
        length = len(rest(t))
        shorter = sum((1 - LAM) * LAM ** (k - 1) * n_step(t, k) for k in range(1, length))
        return shorter + LAM ** (length - 1) * n_step(t, length)

    def traced(t, trace, weight):
        return sum((gamma[t:k] * LAM * trace[t:k]).prod() * weight[k] * delta[k] for k in rest(t))

    ones, clipped = torch.ones_like(r), ratio.clamp(max=1)
    formula = {
        "discounted": lambda t: n_step(t, len(r)),
        "nstep": lambda t: n_step(t, n),
        "td_lambda": lambda_return,
        "gae": lambda t: v[t] + traced(t, ones, ones),
        "vtrace": lambda t: v[t] + traced(t, clipped, clipped),
        "retrace": lambda t: v[t] + traced(t, clipped.roll(-1), ones),
    }[name]
    return torch.stack([formula(t) for t in range(len(r))])


def by_library(name, r, v, next_v, log_ratio, terminated, truncated, gamma, n):
    flags = terminated, truncated
    return {
        "discounted": lambda: returns.discounted(r, *flags, gamma=gamma, next_value=next_v),
        "nstep": lambda: returns.nstep(r, next_v, *flags, gamma=gamma, n=n),
        "td_lambda": lambda: returns.td_lambda(r, next_v, *flags, gamma=gamma, lam=LAM),
        "gae": lambda: returns.gae(r, v, next_v, *flags, gamma=gamma, lam=LAM)[1],
        "vtrace": lambda: returns.vtrace(r, v, next_v, log_ratio, *flags, gamma=gamma, lam=LAM)[1],
        "retrace": lambda: returns.retrace(r, v, next_v, log_ratio, *flags, gamma=gamma, lam=LAM),
    }[name]()


def random_inputs(rows=13, columns=4):
    generator = torch.Generator().manual_seed(0)
    reals = torch.randn(4, rows, columns, generator=generator, dtype=torch.float64)
    terminated, truncated = torch.rand(2, rows, columns, generator=generator) < 0.1
    gamma = (1.4 * torch.rand(rows, columns, generator=generator, dtype=torch.float64) - 0.1).clamp(0, 1)
    reals[2].masked_fill_(terminated, torch.nan)
    assert terminated.any() and truncated.any() and (gamma == 0).any() and (gamma == 1).any()
    return *reals, terminated, truncated, gamma


FUNCTIONS = ["discounted", "td_lambda", "gae", "vtrace", "retrace"]


@pytest.mark.parametrize("name, n", [*((name, 1) for name in FUNCTIONS), *(("nstep", n) for n in (1, 2, 3, 7, 12, 99))])
def test_each_function_takes_a_tensor(name, n):
    inputs = random_inputs()
    columns = [[tensor[:, b] for tensor in inputs] for b in range(4)]
    expected = torch.stack([by_hand(name, *column, n) for column in columns], 1)
    torch.testing.assert_close(by_library(name, *inputs, n), expected)
    torch.testing.assert_close(by_library(name, *columns[0], n), expected[:, 0])


@pytest.mark.parametrize("name", ["nstep", *FUNCTIONS])
def test_each_function_refuses_bad_discounts(name):
    *inputs, gamma = random_inputs()
    with pytest.raises(ValueError, match="gamma has shape"):
        by_library(name, *inputs, gamma[1:], 2)
    for bad in (1.01, -0.01, torch.nan):
        gamma[5, 1] = bad
        with pytest.raises(SettingError, match="gamma must be from 0 to 1"):
            by_library(name, *inputs, gamma, 2)


# Estimators, buffers and runs


def reward_at(episode, t):
    return 1 + (3 * episode + t) % 4


def discount_at(episode, t):
    return [0.5, 1.0, 0.9, 0.0, 0.75, 0.25, 0.8][(2 * episode + t) % 7]


def length_of(episode):
    return 2 + episode % 5


class Options(gym.Env):
    """Observes (episode, t). Even episodes terminate, and odd ones are truncated."""

    observation_space = gym.spaces.Box(0, np.inf, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, info=lambda episode, t: {"discount": discount_at(episode, t)}):
        self.info = info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = int(self.np_random.integers(1000)), 0
        return np.float32([self.episode, 0]), {}

    def step(self, action):
        at = self.episode, self.t
        self.t += 1
        over = self.t == length_of(self.episode)
        terminated = over and self.episode % 2 == 0
        return np.float32([self.episode, self.t]), reward_at(*at), terminated, over and not terminated, self.info(*at)


def value_of(obs):
    return obs[..., 0] % 3 + obs[..., 1]


class Critic(Probe):
    """Its policy is the acting one, and its Q is its V."""

    def act(self, obs, state, explore):
        return {"action": torch.zeros_like(obs[:, 0], dtype=torch.long), "log_prob": torch.zeros_like(obs[:, 0])}

    def value(self, obs, state=None):
        return value_of(obs)

    def evaluate(self, steps):
        value = value_of(steps.obs)
        return {"value": value, "q": value, "next_value": value_of(steps.next_obs), "log_prob": 0 * value}


def expected_target(obs, n=99, lam=1.0, bootstraps=True):
    """The target of the step at `obs`, from the environment's own tables."""
    episode, t = map(int, obs)
    if t + 1 == length_of(episode) and (episode % 2 == 0 or not bootstraps):
        return reward_at(episode, t)
    ahead = float(value_of(torch.tensor([episode, t + 1])))
    if n > 1 and t + 1 < length_of(episode):
        ahead = (1 - lam) * ahead + lam * expected_target((episode, t + 1), n - 1, lam, bootstraps)
    return reward_at(episode, t) + discount_at(episode, t) * ahead


def episodes(numbers=range(12), discounts=discount_at):
    for episode in numbers:
        steps = np.arange(length_of(episode))
        last = steps == steps[-1]
        yield {
            "observations": np.float32([[episode, t] for t in range(len(steps) + 1)]),
            "actions": 0 * steps,
            "rewards": np.float32([reward_at(episode, t) for t in steps]),
            "terminations": last & (episode % 2 == 0),
            "truncations": last & (episode % 2 == 1),
            "infos": {"discount": np.float32([discounts(episode, t) for t in steps])},
        }


def filled(buffer, discounts=discount_at):
    for each in episodes(discounts=discounts):
        obs = each["observations"]
        columns = obs[:-1], each["actions"], each["rewards"], obs[1:], each["terminations"], each["truncations"]
        for t, discount in enumerate(each["infos"]["discount"]):
            buffer.add(*(column[t : t + 1] for column in columns), discount=[discount], log_prob=[0.0])
    return buffer


def assert_targets(obs, targets, **formula):
    expected = [expected_target(row, **formula) for row in obs.tolist()]
    assert len(set(expected)) > 3
    assert targets.tolist() == pytest.approx(expected, rel=1e-5)


def whole(batch):
    return batch.returns + batch.discount * value_of(batch.next_obs)


REPLAYED = {
    "nstep": (NStep(3, DISCOUNT), {"n": 3}),
    "nstep_v": (NStep(2, DISCOUNT, critic="v"), {"n": 2}),
    "nstep_q": (NStep(2, DISCOUNT, critic="q"), {"n": 2}),
    "td_lambda": (TDLambda(DISCOUNT, LAM, horizon=4), {"n": 4, "lam": LAM}),
    "retrace": (Retrace(DISCOUNT, LAM, horizon=4), {"n": 4, "lam": LAM}),
    "return_to_go": (ReturnToGo(DISCOUNT), {"bootstraps": False}),
    "streams": (Streams(NStep(3, DISCOUNT), other=Stream(NStep(1, 0.5))), {"n": 3}),
}
STORAGES = {
    "ram": {},
    "memmap": {"storage": "memmap"},
    "device": {"storage": "device", "device": "cpu"},
    "prioritized": {"sampler": Prioritized()},
}


@pytest.mark.parametrize("options", STORAGES.values(), ids=STORAGES)
@pytest.mark.parametrize("estimator, formula", REPLAYED.values(), ids=REPLAYED)
def test_replayed_steps(estimator, formula, options):
    batch = filled(NStepBuffer(30, seed=0, **options)).sample(64, estimator, Critic())
    assert_targets(batch.obs, whole(batch), **formula)


def test_the_one_step_target_has_its_steps_discount():
    batch = filled(NStepBuffer(99, seed=0)).sample(64, NStep(3, DISCOUNT, one_step=True))
    extras = batch.extras
    one_step = extras["one_step_returns"] + extras["one_step_discount"] * value_of(extras["one_step_next_obs"])
    assert_targets(batch.obs, one_step, n=1)


def test_replayed_sequences():
    buffer = filled(SequenceBuffer(99, length=6, burn_in=1, overlap=0, seed=0))
    batch = buffer.sample(32, NStep(2, DISCOUNT))
    next_value = value_of(batch.obs).gather(0, batch.next_index.clamp(max=len(batch.obs) - 1))
    assert_targets(batch.obs[batch.mask], (batch.returns + batch.discount * next_value)[batch.mask], n=2)
    batch = buffer.sample(32, VTrace(DISCOUNT, 1.0), Critic())
    for targets in (batch.returns, batch.extras["q_returns"]):
        assert_targets(batch.obs[batch.mask], targets[batch.mask])


ON_POLICY = {
    "gae": (GAE(DISCOUNT, LAM), {"lam": LAM}),
    "vtrace": (VTrace(DISCOUNT, LAM), {"lam": LAM}),
    "td_lambda": (TDLambda(DISCOUNT, LAM), {"lam": LAM}),
    "monte_carlo": (MonteCarlo(DISCOUNT), {}),
    "nstep": (NStep(3, DISCOUNT), {"n": 3}),
    "return_to_go": (ReturnToGo(DISCOUNT), {"bootstraps": False}),
}


def run_of(buffer, estimator, env=Options, **options):
    sizes = {"total_steps": 96, "num_envs": 2, "collect_steps": 12, "batch_size": 24}
    return RLDataModule(env, buffer, estimator, **sizes | options)


@pytest.mark.parametrize("estimator, formula", ON_POLICY.values(), ids=ON_POLICY)
def test_an_on_policy_run(estimator, formula):
    fit(agent := Critic(), run_of(EpisodeBuffer(), estimator))
    obs, targets = (torch.cat([vars(batch)[name] for batch in agent.batches]) for name in ("obs", "returns"))
    assert_targets(obs, targets, **formula)


def test_a_run_with_demonstrations_resumes_exactly():
    def start():
        data = run_of(NStepBuffer(60, sampler=Prioritized()), NStep(1, DISCOUNT), updates=2)
        data.add_dataset(list(episodes()))
        return Critic(), data

    fit(*(unbroken := start()))
    fit(*start(), max_steps=3).save_checkpoint("saved.ckpt")
    fit(*(resumed := start()), "saved.ckpt")
    assert len(resumed[0].batches) == 5
    for batch, again in zip(unbroken[0].batches[3:], resumed[0].batches, strict=True):
        assert 0 < batch.extras["demo"].sum() < 24
        assert_targets(batch.obs, whole(batch), n=1)
        assert torch.equal(batch.obs, again.obs) and torch.equal(batch.discount, again.discount)


class OneEpisode(Options):
    """Repeats episode 3, whose rewards are 2, 3, 4, 1, 2 and whose discounts are 0.8, 0.5, 1, 0.9, 0."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode = 3
        return np.float32([3, 0]), {}


def test_the_logged_discounted_return_uses_the_steps_discounts_over_a_resume():
    def start():
        return Critic(), run_of(NStepBuffer(99), NStep(1, DISCOUNT), OneEpisode, total_steps=12, collect_steps=3)

    fit(*start(), max_steps=1).save_checkpoint("saved.ckpt")  # Three steps into the first episodes.
    agent, data = start()
    fit(agent, data, "saved.ckpt")
    expected = 2 + 0.8 * (3 + 0.5 * (4 + 1 * (1 + 0.9 * 2)))
    assert data.metrics.latest["train/discounted_return"] == pytest.approx(expected)


def reloaded(estimator, into):
    torch.save(estimator.state_dict(), file := io.BytesIO())
    into.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return into


def test_a_discount_that_was_assigned_is_saved():
    estimator = NStep(3, 0.9)
    estimator.gamma = DISCOUNT
    assert reloaded(estimator, NStep(3, 0.9)).gamma == DISCOUNT
    estimator = NStep(3, DISCOUNT)
    estimator.gamma = 0.5
    assert reloaded(estimator, NStep(3, DISCOUNT)).gamma == 0.5


def sometimes(episode, t):
    return {"discount": 0.5} if t == 0 else {}


def test_the_default_stands_in_where_a_step_has_no_discount():
    fit(agent := Critic(), run_of(NStepBuffer(99), NStep(1, Info("discount", 0.75)), lambda: Options(sometimes)))
    for batch in agent.batches:
        bootstraps = batch.discount > 0
        assert torch.equal(batch.discount[bootstraps], torch.where(batch.obs[bootstraps, 1] == 0, 0.5, 0.75))


BAD_INFOS = {
    "above": lambda episode, t: {"discount": 1.5 if t else 1},
    "below": lambda episode, t: {"discount": -0.1},
    "nan": lambda episode, t: {"discount": math.nan},
    "absent": sometimes,
    "misspelt": lambda episode, t: {"discounts": 0.5},
    "vector": lambda episode, t: {"discount": np.float32([0.5, 0.5])},
}


@pytest.mark.parametrize("buffer", [lambda: NStepBuffer(99), RolloutBuffer], ids=["replay", "rollout"])
@pytest.mark.parametrize("info", BAD_INFOS.values(), ids=BAD_INFOS)
def test_a_bad_discount_is_refused_before_it_is_stored(info, buffer):
    data = run_of(buffer(), NStep(3, DISCOUNT), lambda: Options(info))
    with pytest.raises(SettingError, match="discount"):
        fit(Critic(), data)
    assert data.updates_done == 0 and len(data.buffer) <= 2


def test_one_bad_discount_in_a_dataset_is_refused_before_training():
    dataset = list(episodes(discounts=lambda episode, t: 1.5 if (episode, t) == (7, 2) else 0.5))
    data = RLDataModule.offline(dataset, Draw(1, NStep(1, DISCOUNT)), updates=1)
    with pytest.raises(SettingError, match="the discount 'discount' of the dataset's step 27 is outside 0 to 1"):
        fit(Critic(), data)


def test_a_buffer_without_a_run_refuses_bad_and_missing_discounts():
    with pytest.raises(SettingError, match="from 0 to 1 at every step; got 2"):
        filled(NStepBuffer(99), lambda episode, t: 2).sample(4, NStep(3, DISCOUNT))
    with pytest.raises(SettingError, match="no extra 'gamma'"):
        filled(NStepBuffer(99)).sample(4, NStep(3, Info("gamma")))
    buffer = NStepBuffer(99)
    buffer.add_demonstrations(list(episodes()))
    with pytest.raises(SettingError, match="only one of the demonstrations and the live steps"):
        filled(buffer).sample(4, NStep(3, Info("discount", 0.9)))
    with pytest.raises(SettingError, match="the default of gamma"):
        NStep(3, Info("discount", 1.5))


def test_an_exponential_anneal():
    schedule = Anneal(0.8, 0.1, 30, exponential=True)
    assert [schedule(SimpleNamespace(updates_done=done)) for done in (0, 10, 20, 30, 99)] == pytest.approx(
        [0.8, 0.4, 0.2, 0.1, 0.1]
    )
    estimator = NStep(3, 0.9)
    estimator.gamma = schedule
    loaded = reloaded(estimator, NStep(3, 0.9))
    loaded.follow(SimpleNamespace(updates_done=10))
    assert loaded.gamma == pytest.approx(0.4)
    with pytest.raises(SettingError, match="end of an exponential Anneal must be a number above 0"):
        Anneal(1, 0, 30, exponential=True)


# On the simulated device


def captured_runs_serve_the_same():
    import simulated_device as sim

    class Captured(Critic):
        capturable = True

    for buffer, estimator, graph in (
        (lambda storage="device": NStepBuffer(60, storage=storage), NStep(3, DISCOUNT), "draw"),
        (lambda storage="device": RolloutBuffer(storage=storage), GAE(DISCOUNT, LAM), "estimate"),
    ):
        fit(eager := Captured(), run_of(buffer(), estimator, total_steps=240, compile=False), **sim.trainer_options())
        fit(agent := Captured(), data := run_of(buffer(), estimator, total_steps=240), **sim.trainer_options())
        assert data.graphs.status[graph] is data.graphs.status["record"] is None, data.graphs.status
        fit(on_host := Captured(), run_of(buffer("ram"), estimator, total_steps=240))
        for batch, same, host in zip(agent.batches, eager.batches, on_host.batches, strict=True):
            assert torch.equal(whole(batch), whole(same))
            torch.testing.assert_close(whole(batch), whole(host))


def a_bad_discount_is_refused_on_the_device():
    import simulated_device as sim

    data = run_of(NStepBuffer(99, storage="device"), NStep(3, DISCOUNT), lambda: Options(BAD_INFOS["above"]))
    with pytest.raises(SettingError, match="discount"):
        fit(Critic(), data, **sim.trainer_options())
    assert data.env_steps == 24  # The error flags are read once a round.


def the_logged_return_uses_a_simulators_discounts():
    import simulated_device as sim

    class Discounting(SameStep):
        def step(self, action):
            *results, info = super().step(action)
            return *results, info | {"discount": 1 / (1 + info["final_info"]["t"])}

    data = run_of(NStepBuffer(99), NStep(1, DISCOUNT), partial(Discounting, device=sim.DEVICE), num_envs=3)
    fit(Player(), data, **sim.trainer_options())
    # Episodes of one, two and three steps are equally common. Over the lanes, the mean rewards are 11, 12.25 and 13.5.
    expected = np.mean([11, 11 + 12.25 / 2, 11 + 12.25 / 2 + 13.5 / 6])
    assert data.metrics.latest["train/discounted_return"] == pytest.approx(expected)


CHECKS = {
    "captured": captured_runs_serve_the_same,
    "refused": a_bad_discount_is_refused_on_the_device,
    "logged": the_logged_return_uses_a_simulators_discounts,
}

if __name__ == "__main__":
    simulated_checks.main(CHECKS)
else:
    test_on_the_simulated_device = simulated_checks.as_test(__file__, CHECKS)
