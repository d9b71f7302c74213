"""The CPU backend: vector kernels, generated from one description and compiled by Numba."""

from dataclasses import replace

import torch
from torch import Tensor

from mixedq.backends.base import Backend
from mixedq.backends.cpu.isa import ISAS, Isa, host_features, host_isas
from mixedq.backends.cpu.kernels import VectorExperts, VectorLinear
from mixedq.schemes import LinearScheme, Weight, fit_rotation


class CpuBackend(Backend):
    name, architectures = "cpu", tuple(ISAS)

    @classmethod
    def architecture_of(cls, device: torch.device) -> str:
        return host_isas()[0].name

    def linear_kernels(self) -> list[VectorLinear]:
        return [VectorLinear(isa) for isa in self._isas()]

    def moe_kernels(self) -> list[VectorExperts]:
        return [VectorExperts(isa) for isa in self._isas()]

    def quantize(self, matrix: Tensor, scheme: LinearScheme, bias: Tensor | None = None) -> Weight:
        from mixedq.backends.cpu.rounding import round_weight, takes

        if not takes(matrix, fitted := fit_rotation(scheme, matrix.shape[1])):
            return super().quantize(matrix, scheme, bias)
        return replace(round_weight(matrix, fitted), bias=None if bias is None else bias.float())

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
