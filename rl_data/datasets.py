"""Minari datasets in and out."""

import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rl_data.settings import SettingError, require

if TYPE_CHECKING:
    from gymnasium import Space

    from rl_data.buffers.base import Buffer
    from rl_data.buffers.recorded import EpisodeData


class MinariEpisodes:
    """A local dataset, given by id or by folder. Its episodes are read one at a time."""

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
            self.opened = minari.MinariDataset(folder)
        self.observation_space: Space[object] = self.opened.observation_space
        self.action_space: Space[object] = self.opened.action_space

    def __iter__(self) -> Iterator["EpisodeData"]:
        with self._reading():
            yield from self.opened.iterate_episodes()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, ValueError, AssertionError) as error:
            raise SettingError(f"the dataset {self.name} is damaged: {error}") from error


def load_minari(dataset: str | Path) -> list["EpisodeData"]:
    """The episodes of a local dataset, given by id or by folder, ready for `buffer.add_demonstrations`.

    Opening a dataset can run code that it names, so open only those that you trust.
    """
    return list(MinariEpisodes(dataset))


def export_minari(
    buffer: "Buffer", dataset_id: str, observation_space: "Space[object]", action_space: "Space[object]"
) -> Path:
    """Write the buffer's episodes losslessly, with its extras as `infos`. Gives the dataset's folder."""
    minari = require("minari", "minari")
    if not re.fullmatch(r"([\w-]{2,}/)*[\w-]+-v\d+", dataset_id):
        raise SettingError(f"a dataset id looks like name-v0 or group/name-v0; got {dataset_id!r}")
    folder: Path = minari.storage.get_dataset_path() / dataset_id
    if folder.exists():
        raise SettingError(f"the dataset {dataset_id} exists already, in {folder}: choose another version")
    if not len(buffer):
        raise SettingError("the buffer is empty")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # About optional metadata, such as an author.
            spaces = {"observation_space": observation_space, "action_space": action_space}
            written = minari.create_dataset_from_buffers(dataset_id, [], **spaces, jpeg_encoding=False)
        for episode in buffer.episodes():
            infos = episode.pop("extras")
            written.update_dataset_from_buffer([minari.data_collector.EpisodeBuffer(**episode, infos=infos)])
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder
