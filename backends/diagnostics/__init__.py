"""Checking and timing a backend on the machine at hand, with no model: `mixedq selftest` and `mixedq bench`."""
