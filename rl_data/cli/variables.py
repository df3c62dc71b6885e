"""Text from `${oc.env:NAME}` may be a secret. As a constructor's argument it stays a name until that is called."""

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
    """Meanwhile a variable that is set resolves to its own interpolation."""

    def as_name(name: str, *default: object) -> str | None:
        return f"${{oc.env:{name}}}" if name in os.environ else oc.env(name, *default)

    OmegaConf.register_new_resolver("oc.env", as_name, replace=True)
    try:
        yield
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)


def read(key: str, text: str) -> str:
    """The setting `key` with the value of each variable that its `text` names."""
    try:
        return VARIABLE.sub(lambda found: os.environ[found[1]], text)
    except KeyError as error:
        raise SettingError(f"{key} needs the environment variable {error.args[0]}: set it") from None
