from functools import cache

import pytest

from mixedq.backends.cpu.isa import ISAS
from tests.quantizer import tiny


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A float model's folder, by its kind."""
    return cache(lambda kind="llama", **sizes: tiny.build(tmp_path_factory.mktemp(kind), kind, **sizes))


@pytest.fixture
def no_kernels(monkeypatch):
    """Each new scheme would compile a kernel. Tests of what is saved need only the reference."""
    monkeypatch.setenv("MIXEDQ_DISABLE_KERNELS", ",".join([*ISAS, "loop"]))
