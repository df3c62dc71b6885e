"""The version of the checkpoint format, and the checks made before a checkpoint is loaded."""

from collections.abc import Mapping

from rl_data.settings import SettingError

FORMAT_VERSION = 3
VERSION_KEY = "rl_data_format"


def check_version(version: int) -> None:
    """Refuse what a later release wrote."""
    if version > FORMAT_VERSION:
        raise SettingError(
            f"the checkpoint has format {version}, newer than this release's {FORMAT_VERSION}: upgrade rl-data"
        )


def check_same(saved: Mapping[str, object], now: Mapping[str, object]) -> None:
    """Refuse a resume in which one of the `saved` settings has another value."""
    for name, value in saved.items():
        if now.get(name) != value:
            raise SettingError(
                f"cannot resume: {name} is {now.get(name)}, but the checkpoint has {value}. Restore that setting, or "
                "load the weights alone: weights=<checkpoint> on the command line, load_from_checkpoint in Python"
            )
