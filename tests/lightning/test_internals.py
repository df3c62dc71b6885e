"""What depends on another library's inner workings is kept in one file each."""

import re
from pathlib import Path

import pytest

import rl_data

PACKAGE = Path(rl_data.__file__).parent
HOMES = {
    "lightning/internals.py": r"\.fit_loop\b|\b(trainer|strategy)\._\w|_current_fx_name",
    "locks.py": r"\b(from|import) filelock\b|\bfcntl\.(flock|lockf)\b",
}


@pytest.mark.parametrize("home", HOMES)
def test_only_one_file_has_it(home):
    users = [path for path in PACKAGE.rglob("*.py") if re.search(HOMES[home], path.read_text())]
    assert users == [PACKAGE / home]
