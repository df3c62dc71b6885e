"""The API reference covers every public name, and each has a docstring."""

import inspect
import re

from commands import ROOT

import rl_data
from rl_data import agents, returns

PUBLIC = {
    name: value
    for module in (rl_data, returns, agents)
    for name in dir(module)
    if name[0] != "_" and not inspect.ismodule(value := getattr(module, name))
}


def test_the_reference_has_every_public_name():
    pages = "".join(path.read_text() for path in (ROOT / "docs/reference/api").iterdir())
    assert set(re.findall(r"^::: .*\.(\w+)$", pages, re.MULTILINE)) == set(PUBLIC)


def test_every_public_name_has_a_docstring():
    undocumented = [name for name, value in PUBLIC.items() if not value.__doc__]
    for kind in filter(inspect.isclass, PUBLIC.values()):
        for base in (base for base in kind.__mro__ if base.__module__.startswith("rl_data")):
            for name, member in vars(base).items():
                if name[0] != "_" and (inspect.isfunction(member) or isinstance(member, property)):
                    undocumented += [f"{base.__name__}.{name}"] * (not member.__doc__)
    assert not undocumented
