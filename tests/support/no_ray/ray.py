"""Stands in front of Ray, for the tests and for every process that they start: see `isolation`."""

raise ImportError("Ray probes outside addresses, so a test may start it only through isolation.machines")
