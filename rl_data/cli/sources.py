"""Reads config files. Hydra's own reader misses a `@package` header that follows a comment, `---` or a BOM."""

import re
from pathlib import Path

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from rl_data.settings import SettingError

_HEADER = re.compile(r"^\s*#\s*@package\s+(\S+)", re.MULTILINE)


class FileConfigSource(file_config_source.FileConfigSource):
    """Replaces Hydra's class of this name. Hydra's registry would refuse a class with another name."""

    def load_config(self, config_path: str) -> ConfigResult:
        """Read one file. An experiment file sets top-level keys, even without a header."""
        path = Path(self.path, self._normalize_file_name(config_path))
        try:
            with path.open(encoding="utf-8-sig") as file:
                header = _HEADER.search(file.read())
                file.seek(0)
                config = OmegaConf.load(file)
        except UnicodeDecodeError:
            raise SettingError(f"{path} is not UTF-8 text: save it with that encoding") from None
        default = "_global_" if config_path.startswith("experiment/") else None
        if not isinstance(config, DictConfig) or (default and not header and not config):
            raise SettingError(f"{path} must hold lines of key: value")
        return ConfigResult(self.provider, f"file://{self.path}", config, {"package": header[1] if header else default})


def install() -> None:
    """Make Hydra read every config file with `FileConfigSource`."""
    SourcesRegistry.instance().types["file"] = FileConfigSource
