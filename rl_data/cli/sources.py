"""Makes an experiment file set top-level keys, wherever its `@package` line stands. Hydra has no setting for that."""

from pathlib import Path

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig

from rl_data.settings import SettingError


class FileConfigSource(file_config_source.FileConfigSource):
    """Replaces Hydra's class of this name. Hydra's registry would refuse a class with another name."""

    def load_config(self, config_path: str) -> ConfigResult:
        """Read one file, as Hydra does."""
        path = Path(self.path, self._normalize_file_name(config_path))
        try:
            result = super().load_config(config_path)
        except UnicodeDecodeError:
            raise SettingError(f"{path} is not UTF-8 text: save it with that encoding") from None
        lacks_header = config_path.startswith("experiment/") and result.header["package"] is None
        if not isinstance(result.config, DictConfig) or (lacks_header and not result.config):
            raise SettingError(f"{path} must hold lines of key: value")
        if lacks_header:
            result.header["package"] = "_global_"
        return result


def install() -> None:
    """Make Hydra read every config file with `FileConfigSource`."""
    SourcesRegistry.instance().types["file"] = FileConfigSource
