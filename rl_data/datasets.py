"""Reads and writes Minari datasets."""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rl_data import nest
from rl_data.settings import SettingError, require

if TYPE_CHECKING:
    from gymnasium import Space

    from rl_data.buffers.base import Buffer
    from rl_data.buffers.recorded import EpisodeData


class MinariEpisodes:
    """A local Minari dataset, given by id or by folder. Iterating reads one episode at a time."""

    def __init__(self, dataset: str | Path) -> None:
        minari = require("minari", "minari")
        folder = Path(dataset).expanduser()
        if not folder.is_dir():
            folder = minari.storage.get_dataset_path() / dataset
        folder = folder / "data" if (folder / "data").is_dir() else folder
        if not folder.is_dir():
            raise SettingError(f"the dataset {dataset} is neither a folder nor in {minari.storage.get_dataset_path()}")
        self.name = dataset
        with self._reading():
            metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
            missing = [key for key in ("observation_space", "action_space") if key not in metadata]
        if missing:
            raise SettingError(
                f"the dataset {dataset} declares no {missing[0]}, so Minari would run the code that its env_spec "
                "names. If you trust it, open it with minari.load_dataset, and pass that or save it again"
            )
        with self._reading():
            self.opened = minari.MinariDataset(folder)
        self.observation_space: Space[object] = self.opened.observation_space
        self.action_space: Space[object] = self.opened.action_space

    def __iter__(self) -> Iterator["EpisodeData"]:
        with self._reading():
            for episode in self.opened.iterate_episodes():
                # On each episode, so that a slice or a filter of them keeps the spaces.
                vars(episode).update(observation_space=self.observation_space, action_space=self.action_space)
                yield episode

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, ValueError, TypeError, AssertionError) as error:
            raise SettingError(f"the dataset {self.name} is damaged: {error}") from error


def load_minari(dataset: str | Path) -> list["EpisodeData"]:
    """The episodes of a local dataset, given by id or by folder, ready for `buffer.add_demonstrations`.

    Each has the dataset's `observation_space` and `action_space`, which a run compares with its own.
    No code that the dataset names is imported or run.
    """
    return list(MinariEpisodes(dataset))


def export_minari(
    buffer: "Buffer", dataset_id: str, observation_space: "Space[object]", action_space: "Space[object]"
) -> Path:
    """Write the buffer's episodes as a Minari dataset, without loss, and return its folder.

    The extras become `infos`, each `[T + 1, ...]` as in Minari. Row 0 belongs to the reset, and holds zeros.
    """
    minari = require("minari", "minari")
    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (ValueError, TypeError):  # The second is for an id without a version.
        raise SettingError(f"a dataset id looks like name-v0 or group/name-v0; got {dataset_id!r}") from None
    folder: Path = minari.storage.get_dataset_path() / dataset_id
    if folder.exists():
        raise SettingError(f"the dataset {dataset_id} exists already, in {folder}: choose another version")
    if not len(buffer):
        raise SettingError("the buffer is empty")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # Minari warns of optional metadata, such as an author.
            spaces = {"observation_space": observation_space, "action_space": action_space}
            written = minari.create_dataset_from_buffers(dataset_id, [], **spaces, jpeg_encoding=False)
        for episode in buffer.episodes():
            infos = nest.apply(lambda rows: np.concatenate([np.zeros_like(rows[:1]), rows]), episode.pop("extras"))
            written.update_dataset_from_buffer([minari.data_collector.EpisodeBuffer(**episode, infos=infos)])
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder
