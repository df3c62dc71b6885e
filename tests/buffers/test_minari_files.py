"""Minari datasets: opening one runs nothing, and an export has Minari's own layout."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from toys import Probe

from rl_data import NStep, NStepBuffer, RLDataModule, export_minari, load_minari
from rl_data.settings import SettingError

pytest.importorskip("minari")


@pytest.fixture
def exported(tmp_path, monkeypatch):
    """One episode of three steps, which cost 10, 20 and 30."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    buffer = NStepBuffer(9)
    for t in range(3):
        buffer.add(np.float32([[t]]), [0], [1], np.float32([[t + 1]]), [t == 2], [False], cost=[10.0 * (t + 1)])
    return export_minari(buffer, "tests/costs-v0", spaces.Box(0, 9, (1,)), spaces.Discrete(2))


class ThreeActions(gym.Env):
    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Discrete(3)


def test_declared_spaces_are_compared_however_the_episodes_come(exported):
    def run():
        return RLDataModule(ThreeActions, NStepBuffer(9), NStep(1, 1), total_steps=1, num_envs=1)

    differ = {"expected_exception": SettingError, "match": "action has the size 2 in the dataset, but 3"}
    other = ThreeActions.observation_space, ThreeActions.action_space
    for episodes in (exported, load_minari(exported)[:1]):
        with pytest.raises(**differ):
            run().add_dataset(episodes)
        with pytest.raises(**differ):
            RLDataModule.offline(episodes, NStep(1, 1), updates=1, spaces=other)
        assert RLDataModule.offline(episodes, NStep(1, 1), updates=1).action_space == spaces.Discrete(2)
    data = run()
    data.buffer.add_demonstrations(load_minari(exported))
    with pytest.raises(**differ):
        data.check(Probe())


def test_exported_infos_have_a_row_for_the_reset(exported):
    (episode,) = load_minari(exported)
    assert episode.infos["cost"].tolist() == [0, 10, 20, 30]
    loaded = NStepBuffer(9)
    loaded.add_demonstrations([episode], info_keys=["cost"])
    assert next(loaded.episodes())["extras"]["cost"].tolist() == [10, 20, 30]


@pytest.mark.parametrize("dropped", ["observation_space", "action_space", None])
def test_the_code_that_an_env_spec_names_is_never_imported(exported, monkeypatch, dropped):
    Path("named_by_spec.py").write_text("def make():\n    raise RuntimeError('called')\n")
    monkeypatch.syspath_prepend(Path.cwd())
    file = exported / "data/metadata.json"
    metadata = json.loads(file.read_text())
    metadata.pop(dropped, None)
    file.write_text(json.dumps(metadata | {"env_spec": EnvSpec("Named-v0", "named_by_spec:make").to_json()}))
    if dropped:
        with pytest.raises(SettingError, match=f"declares no {dropped}"):
            load_minari(exported)
    else:
        assert len(load_minari(exported)) == 1
    assert "named_by_spec" not in sys.modules


@pytest.mark.parametrize("dataset_id", ["no_version", "../outside-v0", "/root-v0"])
def test_a_malformed_id_is_refused(dataset_id):
    with pytest.raises(SettingError, match="looks like name-v0"):
        export_minari(NStepBuffer(9), dataset_id, spaces.Discrete(2), spaces.Discrete(2))
