"""The CPU backend: vector kernels, generated from one description and compiled by Numba."""

import torch

from mixedq.backends.base import Backend
from mixedq.backends.cpu.isa import ISAS, Isa, host_features, host_isas
from mixedq.backends.cpu.kernels import VectorExperts, VectorLinear


class CpuBackend(Backend):
    name, architectures = "cpu", tuple(ISAS)

    @classmethod
    def architecture_of(cls, device: torch.device) -> str:
        return host_isas()[0].name

    def linear_kernels(self) -> list[VectorLinear]:
        return [VectorLinear(isa) for isa in self._isas()]

    def moe_kernels(self) -> list[VectorExperts]:
        return [VectorExperts(isa) for isa in self._isas()]

    def fingerprint(self) -> str:
        import numba

        return f"{numba.__version__} {host_features()}"

    def default_dtype(self) -> torch.dtype:
        """Without bfloat16 instructions, torch's 16-bit attention and matmul are several times slower."""
        return torch.bfloat16 if ISAS[self.target.arch].bfloat16_dot else torch.float32

    def _isas(self) -> list[Isa]:
        isas = [ISAS[self.target.arch]]
        while fallback := isas[-1].fallback:
            isas.append(ISAS[fallback])
        return isas
