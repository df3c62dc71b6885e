"""The manual covers every public name, and its tutorial works as written."""

import inspect
import re
import shlex
import shutil
from pathlib import Path

import pytest
from commands import ROOT, Command, metrics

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


@pytest.mark.slow
def test_the_tutorial():
    page = (ROOT / "docs/start/experiment.md").read_text()
    (loss,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    argument, attribute = re.search("the argument `(.*?)`.*the line `(.*?)`", page).groups()
    shutil.copyfile(ROOT / "rl_data/agents/dqn.py", "cautious.py")
    source = Path("cautious.py").read_text()
    source = re.sub(r"( +)dueling: bool.*\n", lambda found: f"{found[0]}{found[1]}{argument},\n", source)
    source = re.sub(r"( +)self.target = .*\n", lambda found: f"{found[0]}{found[1]}{attribute}\n", source)
    Path("cautious.py").write_text(source + "\n" + "".join(f"    {line}\n" for line in loss.splitlines()))
    shorter = {"5_000": "1100", "20_000": "1400", "2_000": "200", "0,1,2": "0"}
    for line in re.findall(r"^(?:python train.py|rl-data) (.*)$", page.replace("\\\n", ""), re.MULTILINE):
        Command(*shlex.split(re.sub("|".join(shorter), lambda found: shorter[found[0]], line))).wait()
    assert any(row["train/gap"] for row in metrics("runs/first"))
    assert Path("runs/penalty/report.png").exists()
