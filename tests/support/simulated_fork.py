"""Runs a test on the simulated device, in a fork: importing that device changes torch for good."""

import functools
import importlib
import inspect

from reference import in_another_process


def simulated(test):
    """Run `test(sim)` in a fork, where `sim` is the module `simulated_device`."""

    @functools.wraps(test)
    def forked():
        assert in_another_process(lambda: test(importlib.import_module("simulated_device"))) == 0

    forked.__signature__ = inspect.Signature()  # Or pytest would take `sim` for a fixture.
    return forked


def waits(sim):
    """The number of device syncs since the last call."""
    found = sum(times for (kind, _), times in sim.events.items() if kind == "wait")
    sim.events.clear()
    return found
