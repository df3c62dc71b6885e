"""Runs a test file's checks on the simulated device. That changes torch for good, so they run in a subprocess.

The file is then a script, which can also run some by name:
`PYTHONPATH=.:tests/support python tests/graphs/test_graphs.py same-ppo`.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import pytest
from filelock import FileLock


def main(checks):
    """Run those of `checks`, functions by name, that the command line names, and print each one's traceback or null."""
    warnings.filterwarnings("error", "The environments could not be restored")
    failures = dict.fromkeys(sys.argv[1:] or checks)
    for name in failures:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            try:
                checks[name]()
            except (Exception, pytest.fail.Exception):
                failures[name] = traceback.format_exc()
                print(name, failures[name], file=sys.stderr)
    print(json.dumps(failures))


def as_test(file, checks):
    """A slow test with a case for each check. All the cases share one subprocess."""

    @pytest.mark.slow
    @pytest.mark.parametrize("name", checks)
    def test(name, tmp_path_factory):
        own = tmp_path_factory.getbasetemp()
        shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own  # So that only one worker runs them.
        report = shared / f"{Path(file).stem}.json"
        with FileLock(report.with_suffix(".lock")):
            if not report.exists():
                done = subprocess.run([sys.executable, file, *checks], capture_output=True, text=True)
                crashed = json.dumps(dict.fromkeys(checks, f"exit code {done.returncode}\n{done.stderr}"))
                report.write_text(crashed if done.returncode else done.stdout.splitlines()[-1])
        failure = json.loads(report.read_text())[name]
        assert failure is None, failure

    return test
