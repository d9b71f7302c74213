import logging
from contextlib import ExitStack

import pytest

from tests.ascend.emulator import emulate


@pytest.fixture
def chip(tmp_path, monkeypatch, caplog):
    """Call it to emulate a chip for the rest of the test. No kernel may fail its first-use check unnoticed."""
    monkeypatch.setenv("MIXEDQ_CACHE_DIR", str(tmp_path / "cache"))
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(emulate(name))
    warnings = [record for record in caplog.get_records("call") if record.levelno >= logging.WARNING]
    assert not [record.getMessage() for record in warnings if "failed its check" in record.getMessage()]
