"""On-policy rounds and the normalisers as graphs, on the simulated device: each gives what `compile=False` gives."""

import contextlib
import io
from collections import Counter
from functools import partial
from unittest import mock

import gymnasium as gym
import lightning as L
import numpy as np
import simulated_checks
import torch
from lightning.pytorch.callbacks import LambdaCallback
from toys import fit

from rl_data import (
    GAE,
    Anneal,
    EpisodeBuffer,
    GroupRelative,
    MonteCarlo,
    NStep,
    ObservationNormalizer,
    RLDataModule,
    RolloutBuffer,
    TDLambda,
    VTrace,
    graphs,
    nest,
    returns,
)
from rl_data.agents import PPO
from rl_data.collect.hover import Hover
from rl_data.graphs.graph import Graphs
from rl_data.moments import UnseenObservations

if __name__ == "__main__":
    import simulated_device as sim

ROUNDS, BATCHES = 10, 4
ENVS = {
    "simulator": lambda: Hover(2, sim.DEVICE, max_steps=7),
    "host": lambda: gym.make("CartPole-v1", max_episode_steps=7),
}


def program(compile, env, estimator, buffer=RolloutBuffer, change=None, ckpt_path=None, agent=PPO, **data):
    """The weights, and every batch as it is read after the run. Also the graphs' status, and their captures by name."""
    settings = {"total_steps": 12 * ROUNDS, "num_envs": 2, "collect_steps": 6, "batch_size": 6, "passes": 2} | data
    module = RLDataModule(ENVS.get(env, env), buffer(), estimator(), eval_episodes=1, compile=compile, **settings)
    L.seed_everything(0, verbose=False)
    learner = agent(module.observation_space, module.action_space, hidden=[8], normalize_obs=True, compile=compile)
    kept = {}
    captures = Counter()
    names = []

    def watch(trainer, _, outputs, batch, number):
        kept[module.updates_done] = batch
        if change:
            change(module.updates_done, trainer, module)

    def call(self, name, *rest, call=Graphs.call):
        names.append(name)
        try:
            return call(self, name, *rest)
        finally:
            names.pop()

    def capture(self, work, capture=Graphs.capture):
        captures[names[-1]] += 1
        return capture(self, work)

    with contextlib.redirect_stdout(io.StringIO()), mock.patch.multiple(Graphs, call=call, capture=capture):
        fit(learner, module, ckpt_path, callbacks=[LambdaCallback(on_train_batch_end=watch)], **sim.trainer_options())
    state = module.estimator.state_dict()["transforms"] if hasattr(module.estimator, "transforms") else None
    result = {"weights": learner.state_dict(), "batches": kept, "estimator": state}
    leaves = {key: torch.as_tensor(leaf).cpu() for key, leaf in nest.named_leaves(result)}
    return leaves, module.graphs.status, captures


def obeys(*given, captured=("draw", "estimate", "normalize"), eager=(), **options):
    """`eager` maps a part to some words of the reason. Gives the result, and the captures by name."""
    expected, _, _ = program(False, *given, **options)
    actual, status, captures = program("auto", *given, **options)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert all(status[part] is None for part in captured), status
    assert all(reason in (status[part] or "") for part, reason in dict(eager).items()), status
    return actual, captures


def gae(*transforms):
    return GAE(0.9, 0.8, transforms)


def running():
    return gae(returns.ScaleByReturn(0.9), returns.Normalize(running=True))


def once_for_the_run(env):
    _, captures = obeys(env, running, buffer=partial(RolloutBuffer, steps=True))
    assert (captures["draw"], captures["normalize"]) == (1, 1), captures
    assert captures["estimate"] == (2 if env == "simulator" else 1), captures  # Reading the store is one of its own.


def groups(whole_answers, drop_equal):
    env = partial(
        gym.make, "Pendulum-v1" if whole_answers else "CartPole-v1", max_episode_steps=1 if whole_answers else 18
    )
    buffer = partial(EpisodeBuffer, group_size=2, storage="device")
    parts = ("draw", "estimate") if whole_answers else ()
    estimator = partial(GroupRelative, drop_equal=drop_equal)
    steps = 60 if whole_answers else 400
    result, _ = obeys(env, estimator, buffer, captured=parts, num_envs=6, collect_steps=1, total_steps=steps)
    assert any(leaf.any() for name, leaf in result.items() if name.endswith("advantage"))


def recording_is_one_graph():
    _, captures = obeys("simulator", gae, captured=["step"], eval_every=0)
    assert captures["step"] == 1, captures


def a_batch_takes_three_launches(env):
    launches = []
    next_batch = RolloutBuffer.next_batch

    def counted(*given):
        before = sim.launches.total()
        batch = next_batch(*given)
        launches.append(sim.launches.total() - before)
        return batch

    class Counted(RolloutBuffer):
        capturable = True
        next_batch = counted

    program("auto", env, gae, Counted)
    assert len(launches) == ROUNDS * BATCHES and max(launches[2 * BATCHES :]) <= 3, launches


class Halved:
    capturable = True

    def __call__(self, steps):
        return steps.reward / 2


ESTIMATORS = {
    "nstep": lambda: NStep(3, 0.9, one_step=True),
    "td_lambda": lambda: TDLambda(0.9, 0.8, [returns.Clip(0, 0.5)]),
    "monte_carlo": lambda: MonteCarlo(0.9, [returns.Baseline(), returns.Exponentiate()]),
    "return_to_go": returns.ReturnToGo,
    "vtrace": lambda: VTrace(0.9, 0.8),
    "streams": lambda: returns.Streams(gae(), half=returns.Stream(returns.ReturnToGo(), Halved())),
}


def estimates(name):
    obeys("simulator", ESTIMATORS[name])


def recomputes(env):
    obeys(env, running, buffer=partial(RolloutBuffer, recompute=True))


def batches_of_two_sizes():
    _, captures = obeys("simulator", gae, collect_steps=7, batch_size=5, total_steps=14 * ROUNDS)
    assert captures["draw"] == 2, captures


CHANGES = {
    "gamma": lambda data: setattr(data.estimator, "gamma", 0.5),
    "schedule": lambda data: setattr(data.estimator, "lam", Anneal(0.9, 0.1, 36)),
    "estimator": lambda data: setattr(data, "estimator", NStep(2, 0.5, one_step=True)),
    "transforms": lambda data: data.estimator.transforms.append(returns.Normalize(running=True)),
    "factor": lambda data: setattr(data.estimator.transforms[0], "factor", 3.0),
}


def follows_a_change(name):
    def change(update, trainer, data):
        if update == 6 * BATCHES + 1:
            CHANGES[name](data)

    given = "simulator", lambda: gae(returns.Scale(2.0))
    changed, _ = obeys(*given, change=change, captured=["draw"])
    last = f"batches.{ROUNDS * BATCHES}.returns"
    assert not torch.equal(changed[last], program(False, *given)[0][last])


def a_users_transform_sees_every_round(env):
    seen = []

    class Looks(returns.Transform):
        def __call__(self, values, steps, critic):
            seen.append((steps, steps.reward.clone()))
            return values + len(seen) % ROUNDS + nest.leaves(steps.obs)[0][..., 0]

    obeys(env, lambda: gae(Looks("reward")), captured=["draw"], eager={"estimate": "Looks does not declare"})
    assert len(seen) == 2 * ROUNDS and all(torch.equal(steps.reward, reward) for steps, reward in seen)


def uneven_rounds_run_eagerly(kind):
    buffer, agent = (EpisodeBuffer, PPO) if kind == "episodes" else (partial(RolloutBuffer, 3), partial(PPO, memory=4))
    eager = dict.fromkeys(["draw", "estimate"], "differ")
    _, captures = obeys("simulator", gae, buffer=buffer, agent=agent, captured=[], eager=eager)
    assert captures["draw"] == captures["estimate"] == 0


def resumes(env):
    def save(update, trainer, data):
        if update == 5 * BATCHES + 1:
            trainer.save_checkpoint("saved.ckpt")

    with mock.patch("rl_data.moments._MOST_UNSEEN_BYTES", 50):  # So that statistics are kept ahead of the agent's.
        whole, _ = obeys(env, running, change=save)
        resumed, status, _ = program("auto", env, running, ckpt_path="saved.ckpt")
    assert status["draw"] is None and f"batches.{5 * BATCHES + 2}.obs" in {key[:14] for key in resumed}
    torch.testing.assert_close(resumed, {key: whole[key] for key in resumed}, rtol=0, atol=0)


def statistics_take_few_launches(steps, most_bytes):
    rows = torch.randn(12, steps, 4, 3, generator=torch.Generator().manual_seed(0)) + 5
    normalizer = ObservationNormalizer(gym.spaces.Box(-np.inf, np.inf, (3,))).to(sim.DEVICE)
    unseen = UnseenObservations()
    unseen.watch([normalizer], sim.DEVICE)
    with Graphs(sim.DEVICE).active(), mock.patch("rl_data.moments._MOST_UNSEEN_BYTES", most_bytes):
        for number, each in enumerate(rows.to(sim.DEVICE)):
            sim.launches.clear()
            for obs in each:
                graphs.run("record", lambda obs: unseen.add(obs + 0), obs)
            recording = 3 * steps
            assert normalizer.moments[0].count.cpu() == number * steps * 4
            unseen.update_normalizers()
            launches = sim.launches.total() - recording - 1
    assert launches <= (2 if steps == 1 or most_bytes > 1000 else 2 * steps + 4), sim.launches
    found = normalizer.moments[0]
    torch.testing.assert_close(found.mean.cpu(), rows.double().mean((0, 1, 2)))
    torch.testing.assert_close(found.variance.cpu(), rows.double().var((0, 1, 2), correction=0))


CHECKS = {
    "recording": recording_is_one_graph,
    "groups-answers": partial(groups, whole_answers=True, drop_equal=False),
    "groups-answers-dropping": partial(groups, whole_answers=True, drop_equal=True),
    "groups-tokens-dropping": partial(groups, whole_answers=False, drop_equal=True),
    "two_sizes": batches_of_two_sizes,
    **{f"estimates-{name}": partial(estimates, name) for name in ESTIMATORS},
    **{f"change-{name}": partial(follows_a_change, name) for name in CHANGES},
    **{f"uneven-{kind}": partial(uneven_rounds_run_eagerly, kind) for kind in ("episodes", "sequences")},
    **{
        f"statistics-{steps}-{most}": partial(statistics_take_few_launches, steps, most)
        for steps in (1, 5)
        for most in (10, 10_000)
    },
    **{
        f"{check.__name__}-{env}": partial(check, env)
        for check in (
            once_for_the_run,
            a_batch_takes_three_launches,
            recomputes,
            a_users_transform_sees_every_round,
            resumes,
        )
        for env in ENVS
    },
}
test_on_the_simulated_device = simulated_checks.as_test(__file__, CHECKS)

if __name__ == "__main__":
    simulated_checks.main(CHECKS)
