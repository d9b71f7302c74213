"""Huawei's Ascend NPUs, on the operators of torch_npu. Planning needs neither it nor a device."""

from collections.abc import Sequence

import torch

from mixedq.backends.ascend.expand import Expand
from mixedq.backends.ascend.experts import GroupedExperts
from mixedq.backends.ascend.grouped import (
    ExpandedMatrix,
    FloatMatrix,
    IntegerMatrix,
    Matrix,
    RoundingMatrix,
    WeightOnlyMatrix,
)
from mixedq.backends.ascend.grouped_floats import BlockMatrix, Fp4Matrix, Fp8Matrix, MicroscaledMatrix
from mixedq.backends.ascend.layouts import CHIPS
from mixedq.backends.ascend.linear import Block, Dynamic, Microscaled, Static, WeightOnly
from mixedq.backends.base import Backend
from mixedq.backends.kernel import LinearKernel, MoEKernel

_ON_AN_A5 = {
    "grouped_fp8": (Fp8Matrix,),
    "grouped_block": (BlockMatrix,),
    "grouped_mx": (MicroscaledMatrix,),
    "grouped_fp4": (Fp4Matrix,),
}


class AscendBackend(Backend):
    name, architectures = "ascend", tuple(CHIPS)

    def __init__(self, arch: str, device: torch.device | None = None) -> None:
        super().__init__(arch, device)
        if device is not None:
            import torch_npu

            torch_npu.npu.config.allow_internal_format = True  # or casts to NZ are skipped

    @classmethod
    def architecture_of(cls, device: torch.device) -> str:
        import torch_npu

        version = torch_npu.npu.get_soc_version()
        return next((chip for chip, versions in CHIPS.items() if version in versions), f"soc{version}")

    def linear_kernels(self) -> Sequence[LinearKernel]:
        return Dynamic(), Static(), Block(), Microscaled(), WeightOnly(), Expand()

    def moe_kernels(self) -> Sequence[MoEKernel]:
        ways: dict[str, tuple[type[Matrix], ...]] = {
            "grouped": (RoundingMatrix,) if self.target.arch == "310p" else (IntegerMatrix, WeightOnlyMatrix),
            "grouped_weight_only": (WeightOnlyMatrix,),
            **(_ON_AN_A5 if self.target.arch == "a5" else {}),
            "expand": (ExpandedMatrix,),
            "grouped_float": (),
        }
        return [GroupedExperts(name, *own, FloatMatrix) for name, own in ways.items()]

    def fingerprint(self) -> str:
        import torch_npu

        npu = torch_npu.npu
        return f"{npu.get_device_name(self.device)}, {torch_npu.__version__}, CANN {npu.utils.get_cann_version()}"

    def default_dtype(self) -> torch.dtype | None:
        return torch.float16 if self.target.arch == "310p" else None
