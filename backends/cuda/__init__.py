"""NVIDIA GPUs: the vendors' GEMMs where they exist and win, and Triton kernels for everything."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from mixedq.backends.base import Backend
from mixedq.backends.cuda.blackwell import CutlassFP4, Microscaled, TensorRTFP4
from mixedq.backends.cuda.experts import TritonExperts
from mixedq.backends.cuda.libraries import BlockScaledMM, CutlassInt8, ScaledMM, SGLangInt8
from mixedq.backends.cuda.linear import TritonLinear
from mixedq.backends.cuda.marlin import Marlin
from mixedq.backends.cuda.table import launch_table
from mixedq.backends.kernel import LinearKernel, MoEKernel

_PACKAGES = ("triton", "vllm", "sglang-kernel", "sgl-kernel", "tensorrt_llm")


class CudaBackend(Backend):
    name, architectures = "cuda", ("sm80", "sm86", "sm89", "sm90", "sm100", "sm103", "sm120", "sm121")

    def __init__(self, arch: str, device: torch.device | None = None) -> None:
        super().__init__(arch, device)
        launch_table(self.target)  # a damaged one is an error, and no reason to fall back

    @classmethod
    def architecture_of(cls, device: torch.device) -> str:
        major, minor = torch.cuda.get_device_capability(device)
        return "rocm" if torch.version.hip else f"sm{major}{minor}"

    def linear_kernels(self) -> tuple[LinearKernel, ...]:
        blackwell = Microscaled(), CutlassFP4(), TensorRTFP4()
        return *blackwell, ScaledMM(), BlockScaledMM(), CutlassInt8(), SGLangInt8(), TritonLinear(), Marlin()

    def moe_kernels(self) -> tuple[MoEKernel, ...]:
        return (TritonExperts(),)

    def fingerprint(self) -> str:
        return f"{torch.cuda.get_device_name(self.device)} {_software()} {launch_table(self.target)}"

    def tune(self, seconds: float, progress: Callable[[int, int], None]) -> Path:
        from mixedq.backends.cuda.tuning import tune

        return tune(self, seconds, progress)


@cache
def _software() -> str:
    found = [torch.version.cuda]
    with suppress(OSError):
        found.append(Path("/proc/driver/nvidia/version").read_text())
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found.append(f"{package} {version(package)}")
    return str(found)
