"""Ray probes outside addresses. No test can import it, except in a process on a machine with no route out."""

import os
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import pytest

from benchmarks import namespaces

SUPPORT = Path(__file__).resolve().parent
_SCREEN = str(SUPPORT / "no_ray")


def set_python_path():
    """Hide Ray here and in child processes, and let those import the project and the tests' helpers."""
    sys.path.insert(0, _SCREEN)
    os.environ["PYTHONPATH"] = os.pathsep.join([_SCREEN, str(SUPPORT.parents[1]), str(SUPPORT), *_python_path()])


def machines(count=1):
    """As `namespaces.machines`, whose processes see Ray and the tests' modules. It skips where that cannot be."""
    if reason := namespaces.obstacle():
        pytest.skip(reason)
    try:
        version("ray")
    except PackageNotFoundError:
        pytest.skip("the ray extra is not installed")
    return namespaces.machines(count, {**os.environ, "PYTHONPATH": os.pathsep.join(_python_path())})


def _python_path():
    return [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path not in ("", _SCREEN)]
