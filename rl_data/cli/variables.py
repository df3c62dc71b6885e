"""Keeps secrets out of files: in a constructor's argument, `${oc.env:NAME}` is resolved only at the call."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from omegaconf import OmegaConf
from omegaconf.resolvers import oc

from rl_data.settings import SettingError

VARIABLE = re.compile(r"\$\{oc\.env:([\w.-]+)\}")


@contextmanager
def unread() -> Iterator[None]:
    """Within this block, `${oc.env:NAME}` resolves to that same text if the variable is set."""

    def as_name(name: str, *default: object) -> str | None:
        return f"${{oc.env:{name}}}" if name in os.environ else oc.env(name, *default)

    OmegaConf.register_new_resolver("oc.env", as_name, replace=True)
    try:
        yield
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)


def read(key: str, text: str) -> str:
    """`text` with each `${oc.env:NAME}` replaced by the variable's value. `key` names the setting in an error."""
    try:
        return VARIABLE.sub(lambda found: os.environ[found[1]], text)
    except KeyError as error:
        raise SettingError(f"{key} needs the environment variable {error.args[0]}: set it") from None
