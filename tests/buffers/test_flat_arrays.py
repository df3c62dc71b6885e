"""D4RL's flat arrays, as a dict, an `.npz` file and an `.hdf5` file, against a row-by-row reference."""

import itertools
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from commands import train
from offline_toys import Validating
from toys import fit

from rl_data import Draw, Info, NStep, NStepBuffer, RLDataModule
from rl_data.buffers import flat_arrays
from rl_data.settings import SettingError

h5py = pytest.importorskip("h5py")
ESTIMATOR = NStep(3, 0.5)


def recording(seed=0, rows=40, with_next=False):
    """The observation of row `t` is `[t, t, t]`. A successor that is not the next row's observation is negative."""
    rng = np.random.default_rng(seed)
    terminals, timeouts, unflagged = rng.random((3, rows)) < 0.12
    t = np.arange(rows, dtype=np.float32)
    arrays = {
        "observations": t[:, None].repeat(3, 1),
        "actions": rng.normal(size=(rows, 2)).astype(np.float32),
        "rewards": rng.integers(-9, 9, rows).astype(np.float32),
        "terminals": terminals.astype(np.float32)[:, None] if seed % 2 else terminals,
        "timeouts": timeouts,
        "infos/cost": 10 * t,
    }
    if with_next:
        arrays["next_observations"] = np.where(terminals | timeouts | unflagged, -t - 1, t + 1)[:, None].repeat(3, 1)
    return arrays


def reference(arrays):
    """For each row that is kept: its 3-step return, the discount, and the observation to bootstrap from."""
    obs, terminals, timeouts = arrays["observations"][:, 0], arrays["terminals"].ravel(), arrays["timeouts"]
    rows = len(obs)

    def successor(t):
        if "next_observations" in arrays:
            return arrays["next_observations"][t, 0]
        return obs[t] if terminals[t] else None if timeouts[t] or t == rows - 1 else obs[t + 1]

    expected = {}
    for start in range(rows):
        if successor(start) is None:
            continue
        t, total = start, arrays["rewards"][start]
        while t < min(start + 2, rows - 1) and not (terminals[t] or timeouts[t]):
            if successor(t) != obs[t + 1] or successor(t + 1) is None:
                break
            t += 1
            total += 0.5 ** (t - start) * arrays["rewards"][t]
        expected[start] = total, 0 if terminals[t] else 0.5 ** (t - start + 1), successor(t)
    return expected


def as_npz(arrays, save=np.savez_compressed):
    save("data.npz", **arrays)
    return "data.npz"


def as_hdf5(arrays):
    with h5py.File("data.hdf5", "w") as file:
        file.update(arrays)
        file["metadata/algorithm"] = "SAC"
    return Path("data.hdf5")


def as_fortran_npz(arrays):
    return as_npz({name: np.asfortranarray(array) for name, array in arrays.items()}, np.savez)


FORMS = [dict, as_npz, as_fortran_npz, as_hdf5]


def offline(source, **options):
    return RLDataModule.offline(source, Draw(4, ESTIMATOR), updates=2, **options)


def every_row(buffer):
    return buffer.read(~np.arange(len(buffer)), ESTIMATOR)


@pytest.mark.parametrize("dtypes", list(itertools.product(["f2", "f4", "f8"], repeat=2)), ids="-".join)
def test_rounding_between_obs_and_next_obs_does_not_end_an_episode(dtypes):
    path = np.arange(6)[:, None] / 7
    flags = dict.fromkeys(["terminals", "timeouts"], np.zeros(5, bool))
    steps = {"observations": path[:-1].astype(dtypes[0]), "next_observations": path[1:].astype(dtypes[1])}
    buffer = NStepBuffer(99)
    buffer.add_demonstrations({**steps, **flags, "actions": np.zeros(5, int), "rewards": np.ones(5)})
    assert every_row(buffer).returns.tolist() == [1.75, 1.75, 1.75, 1.5, 1]


def test_rows_that_mostly_do_not_follow_each_other_are_reported():
    arrays = recording(with_next=True)
    arrays["next_observations"] = arrays["next_observations"] + 1e-3
    with pytest.warns(UserWarning, match="of 40 rows, next_observations is not the next row's observation"):
        NStepBuffer(99).add_demonstrations(arrays)


@pytest.mark.parametrize("form", FORMS)
def test_next_observations_stand_in_for_timeouts_and_an_info_may_be_at_the_top(form):
    arrays = recording(with_next=True)
    given = {name.removeprefix("infos/"): array for name, array in arrays.items() if name != "timeouts"}
    buffer = NStepBuffer(99)
    buffer.add_demonstrations(form(given), info_keys=["cost"])
    batch = every_row(buffer)
    served = zip(batch.returns.tolist(), batch.discount.tolist(), batch.next_obs[:, 0].tolist(), strict=True)
    assert list(served) == list(reference(arrays).values())
    assert np.array_equal(batch.extras["cost"], arrays["infos/cost"])


def test_a_discount_that_the_dataset_lacks_is_refused_or_its_default_is_reported():
    with pytest.raises(SettingError, match="has no 'discount' in its infos"):
        RLDataModule.offline(recording(), NStep(3, Info("discount")), updates=1, holdout=0.2)
    with pytest.warns(UserWarning, match=r"has no 'discount', so it is stored as 0\.5"):
        RLDataModule.offline(recording(), NStep(3, Info("discount", default=0.5)), updates=1)


@pytest.mark.parametrize("with_next", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_row_is_that_of_the_reference(form, with_next, monkeypatch):
    for seed, block_bytes in enumerate([1, 100, 300, 10**6] * 2):
        monkeypatch.setattr(flat_arrays, "_BLOCK_BYTES", block_bytes)
        arrays = recording(seed, with_next=with_next)
        buffer = NStepBuffer(99)
        buffer.add_demonstrations(form(arrays), info_keys=["cost"])
        batch = every_row(buffer)
        rows = batch.obs[:, 0].long().tolist()
        served = zip(batch.returns.tolist(), batch.discount.tolist(), batch.next_obs[:, 0].tolist(), strict=True)
        assert list(zip(rows, served, strict=True)) == list(reference(arrays).items())
        assert np.array_equal(batch.action, arrays["actions"][rows])
        assert np.array_equal(batch.extras["cost"], arrays["infos/cost"][rows])


@pytest.mark.parametrize("form", FORMS)
def test_paths_below_observations_make_a_dict(form):
    arrays = recording(with_next=True)
    for name in ("observations", "next_observations"):
        whole = arrays.pop(name)
        arrays |= {f"{name}/state": whole, f"{name}/camera/left": whole[:, :1].astype(np.int8)}
    batch = every_row(offline(form(arrays)).buffer)
    assert batch.obs["camera"]["left"][:, 0].tolist() == batch.obs["state"][:, 0].tolist() == list(range(40))


def test_nested_dicts_and_lists_are_taken():
    arrays = {name: array.tolist() for name, array in recording().items()}
    arrays["infos"] = {"cost": arrays.pop("infos/cost")}
    batch = every_row(offline(arrays, info_keys=["cost"]).buffer)
    assert batch.extras["cost"].tolist() == [10 * row for row in reference(recording())]


def test_a_run_resumes_from_another_form_of_the_same_data():
    fit(Validating(), offline(as_npz(recording()), holdout=0.2)).save_checkpoint("saved.ckpt")
    data = RLDataModule.offline(as_hdf5(recording()), Draw(4, ESTIMATOR), updates=5, holdout=0.2)
    fit(agent := Validating(), data, "saved.ckpt")
    assert len(agent.batches) == 3


@pytest.mark.slow
def test_the_command_line_takes_a_file():
    settings = "agent=iql", "env=none", f"demos.dataset={as_hdf5(recording())}", "demos.updates=3", "batch_size=4"
    train("run", *settings)
    assert Path("run/checkpoints/last.ckpt").exists()


@pytest.mark.slow
@pytest.mark.parametrize("form", [as_npz, as_hdf5])
def test_a_file_is_never_all_in_memory(form):
    arrays = recording(rows=2000) | {"observations": np.zeros((2000, 100_000), np.uint8)}
    source = form(arrays)
    offline(recording())  # Loads the kernels.
    tracemalloc.start()
    offline(source, buffer=NStepBuffer(storage="memmap", directory="steps"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < arrays["observations"].nbytes / 3


BAD = {
    r"rewards has shape \[39\] and observations has \[40, 3\]": {"rewards": np.zeros(39)},
    r"rewards has shape \[\]": {"rewards": np.float32(1)},
    r"next_observations has shape \[40, 2\]": {"next_observations": np.zeros((40, 2))},
    "has no 'timeouts'.*Did you mean timeout": {"timeouts": None, "timeout": np.zeros(40)},
    "terminals of row 0 is not True or False": {"terminals": np.full(40, 0.5)},
    r"timeouts has shape \[40, 2\]": {"timeouts": np.zeros((40, 2))},
    "actions is an array of .*expected numbers": {"actions": np.full(40, b"left")},
    "reward of step 0 is NaN": {"rewards": np.full(40, np.nan)},
    "has no 'cost' in its infos": {"infos/cost": None},
    "has 'next_obs': name it 'next_observations'": {"next_obs": np.zeros((40, 3))},
    "holds no steps": {name: array[:0] for name, array in recording().items()},
}


@pytest.mark.parametrize("form", [dict, as_npz, as_hdf5])
@pytest.mark.parametrize("message", BAD)
def test_bad_arrays_are_refused_in_one_line(form, message):
    arrays = {name: array for name, array in (recording() | BAD[message]).items() if array is not None}
    with pytest.raises(SettingError, match=message) as refusal:
        offline(form(arrays), info_keys=["cost"])
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("form", [as_npz, as_hdf5])
def test_a_missing_or_damaged_file_is_named(form):
    path = Path(form(recording()))
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(SettingError, match=f"{path} cannot be read"):
        offline(path)
    path.unlink()
    with pytest.raises(SettingError, match=f"{path} does not exist"):
        offline(path)


def test_pickled_arrays_are_never_loaded():
    with pytest.raises(SettingError, match="pickled objects"):
        offline(as_npz(recording() | {"actions": np.array([{}] * 40)}))
