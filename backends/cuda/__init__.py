"""NVIDIA GPUs: the vendors' GEMMs where they exist and win, and Triton kernels for everything."""

from importlib.metadata import distributions

import torch

from mixedq.backends.base import Backend
from mixedq.backends.cuda.experts import TritonExperts
from mixedq.backends.cuda.linear import TritonLinear
from mixedq.backends.cuda.table import table
from mixedq.backends.kernel import LinearKernel, MoEKernel

_PACKAGES = ("triton", "vllm", "sgl", "flashinfer", "tensorrt", "nvidia")


class CudaBackend(Backend):
    name, architectures = "cuda", ("sm80", "sm86", "sm89", "sm90", "sm100", "sm103", "sm120", "sm121")

    @classmethod
    def architecture_of(cls, device: torch.device) -> str:
        major, minor = torch.cuda.get_device_capability(device)
        return "rocm" if torch.version.hip else f"sm{major}{minor}"

    def linear_kernels(self) -> tuple[LinearKernel, ...]:
        return (TritonLinear(),)

    def moe_kernels(self) -> tuple[MoEKernel, ...]:
        return (TritonExperts(),)
