import numpy as np
import pytest
import torch
from gymnasium import spaces
from reference import STORAGES, World, feed

from rl_data import NStep, NStepBuffer, Prioritized, SequenceBuffer, export_minari, load_minari

EPISODE = {
    "observations": np.array([[-4.0], [-3.0], [-2.0], [-1.0]]),
    "actions": [7, 8, 9],
    "rewards": [1, 1, 1],
    "terminations": [False] * 3,
    "truncations": [False] * 3,
}


def with_demos(buffer, **options):
    buffer.add_demonstrations([EPISODE], **options)
    return buffer


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize("sampler", [None, Prioritized()])
def test_demonstrations_are_kept_and_never_run_into_live_steps(storage, sampler):
    buffer = with_demos(NStepBuffer(8, sampler, seed=0, **storage))
    feed(buffer, [100] * 100, start=-1, weight=[0.5] * 100)
    loaded = NStepBuffer(8, sampler, **storage)
    loaded.load_state_dict(buffer.state_dict())
    batch = loaded.sample(2000, NStep(5, 1)).to("cpu")
    demo = batch.extras["demo"]
    assert len(loaded) == 8 and demo.float().mean() == pytest.approx(3 / 8, abs=0.04)
    assert set(zip(batch.action[demo].tolist(), batch.returns[demo].tolist(), strict=True)) == {(7, 3), (8, 2), (9, 1)}
    assert (batch.next_obs[demo] == -1).all() and (batch.discount[demo] == 1).all()
    assert torch.equal(batch.weight, torch.where(demo, 1, 0.5)) and (batch.action[~demo] >= 95).all()


@pytest.mark.parametrize("storage", STORAGES, ids=str)
def test_a_fixed_share_of_sequences(storage):
    buffer = with_demos(SequenceBuffer(30, 4, burn_in=1, sampler=Prioritized(), **storage), share=0.25)
    batch = feed(buffer, [0] * 20, state=[5.0] * 20).sample(8, NStep(2, 1))
    buffer.update_priorities(batch.index, batch.returns)
    columns = zip(batch.extras["demo"].any(0).tolist(), batch.mask.sum(0).tolist(), batch.state.tolist(), strict=True)
    assert sorted(columns) == [(False, 4, 5)] * 6 + [(True, 3, 0)] * 2


def test_a_priority_bonus():
    buffer = feed(with_demos(NStepBuffer(6, Prioritized(1, 0), seed=0), bonus=2), [0] * 3)
    buffer.update_priorities(buffer.sample(200, NStep(1, 1)).index, torch.ones(200))
    assert buffer.sample(20_000, NStep(1, 1)).extras["demo"].float().mean() == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda: with_demos(NStepBuffer(2)), "3 demonstration steps do not fit"),
        (lambda: feed(with_demos(NStepBuffer(3)), [0]), "less 3 demonstration steps"),
        (
            lambda: World(with_demos(NStepBuffer(9)), 1, 0).step(),
            r"obs is float \[1, 2\].*spaces must match|spaces must",
        ),
        (lambda: with_demos(feed(NStepBuffer(9), [0])), "before the first add"),
        (
            lambda: NStepBuffer(9).add_demonstrations([EPISODE, EPISODE | {"observations": np.zeros((3, 1))}]),
            "episode 1: it has 3 actions and 3 observations; expected 4",
        ),
        (lambda: NStepBuffer(9).add_demonstrations([EPISODE | {"rewards": [0, np.nan, 0]}]), "episode 0: reward"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


@pytest.mark.parametrize("shape", [(84, 84, 3), (84, 84, 4), (40, 40)])
def test_minari_round_trip(datasets, shape):
    rng, source = np.random.default_rng(0), NStepBuffer(14, replace=False)
    images = rng.integers(0, 256, (11, 2, *shape), dtype=np.uint8)
    for t in range(10):
        now, later = ({"image": images[i], "time": np.array([i, i])} for i in (t, t + 1))
        source.add(now, [2 * t, 2 * t + 1], rng.random(2), later, [t == 5, False], [False, t == 7], log_prob=[0, 0])
    space = spaces.Dict(image=spaces.Box(0, 255, shape, np.uint8), time=spaces.Discrete(11))
    folder = export_minari(source, "tests/images-v0", space, spaces.Discrete(20))
    for name in ("tests/images-v0", folder):
        loaded = NStepBuffer(14, replace=False)
        loaded.add_demonstrations(load_minari(name))
        batches = [buffer.sample(14, NStep(3, 0.9)) for buffer in (source, loaded)]
        rows = [
            [x[b.action.argsort()] for x in (b.obs["image"], b.next_obs["image"], b.action, b.returns, b.discount)]
            for b in batches
        ]
        torch.testing.assert_close(*rows, rtol=0, atol=0)


def test_bad_datasets(datasets):
    buffer, own_spaces = feed(NStepBuffer(4), [1, 2]), (spaces.Box(0, 9, (1,)), spaces.Discrete(2))
    with pytest.raises(ValueError, match="neither a folder"):
        load_minari("missing-v0")
    with pytest.raises(ValueError, match="name-v0"):
        export_minari(buffer, "unversioned", *own_spaces)
    file = export_minari(buffer, "small-v0", *own_spaces) / "data/main_data.hdf5"
    with pytest.raises(ValueError, match="exists already"):
        export_minari(buffer, "small-v0", *own_spaces)
    file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(ValueError, match="damaged"):
        load_minari("small-v0")
