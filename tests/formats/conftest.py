import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def reference_kernel(monkeypatch):
    """For tests of what is loaded, which need not wait for a kernel to compile."""
    from tests.exported import fast_kernels

    monkeypatch.setenv("MIXEDQ_DISABLE_KERNELS", fast_kernels())
