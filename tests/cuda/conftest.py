"""The tests of values run on a GPU if there is one, and otherwise in Triton's interpreter."""

import shutil
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch

from mixedq import backends
from mixedq.backends.cuda import CudaBackend, table

HAS_GPU = torch.cuda.is_available()


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """No passed check and no tuned table comes from the machine, or stays on it."""
    monkeypatch.setenv("MIXEDQ_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("MIXEDQ_DISABLE_KERNELS", raising=False)
    table.launch_table.cache_clear()
    yield
    table.launch_table.cache_clear()
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)


class Emulated(CudaBackend):
    """The CUDA backend on CPU tensors. Row i of each family starts at i + 1 tokens, as the interpreter is slow."""

    def __init__(self, arch, proves):
        super().__init__(arch, torch.device("cpu"))
        self.proves = proves
        for tiles in table.launch_table(self.target).values():
            tiles[:] = [tile._replace(tokens=index + 1) for index, tile in enumerate(tiles)]

    def fingerprint(self):
        return "interpreter"

    def _prove(self, *arguments):
        if self.proves:
            super()._prove(*arguments)


@pytest.fixture
def emulate():
    """Makes the device `cpu` a GPU of some generation. The backend's `calls` lists the vendors' GEMMs that ran."""
    if HAS_GPU:
        pytest.skip("the emulation is for machines without a GPU")
    from tests.cuda.interpreter import interpreting
    from tests.cuda.vendors import standing_in

    with ExitStack() as stack:

        def start(arch, packages=(), proves=False):
            backend = Emulated(arch, proves)
            stack.enter_context(interpreting())
            backend.calls = stack.enter_context(standing_in(int(arch[2:]), packages))
            stack.enter_context(patch.object(backends, "_backend_for", lambda device: backend))
            return backend

        yield start


@pytest.fixture
def gpu(request):
    """A function from a generation to a backend: the real GPU's, whichever it is, or an emulated one."""
    return (lambda arch="sm90": backends.backend_for("cuda")) if HAS_GPU else request.getfixturevalue("emulate")
