import functools
import gc
import os

import isolation
import pytest
import torch
from hypothesis import HealthCheck, settings
from lightning.fabric.utilities import registry

# Warnings that other libraries raise about their own code.
THIRD_PARTY_WARNINGS = [
    "ignore:`isinstance.treespec, LeafSpec.` is deprecated:FutureWarning",  # Lightning's use of torch, in every fit
    "ignore:`torch.jit.script_method` is deprecated:DeprecationWarning",  # torch's compiler, as it is imported
    "ignore:os.fork.. was called.*JAX is multithreaded:RuntimeWarning",  # JAX, at every fork after it has started
]

isolation.set_python_path()
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
# Or every new Trainer would read the metadata of all installed packages, in search of plugins.
registry.entry_points = functools.cache(registry.entry_points)

settings.register_profile(
    "thorough", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.register_profile("quick", settings.get_profile("thorough"), max_examples=12)  # For `make test`.
settings.load_profile("thorough")


def pytest_configure(config):
    for line in THIRD_PARTY_WARNINGS:  # They come after the command line's `-o filterwarnings=error`, and so win.
        config.addinivalue_line("filterwarnings", line)


def pytest_collection_finish():
    gc.freeze()  # The imported modules live to the end, so the garbage collector need not scan them again.


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
