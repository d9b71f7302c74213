"""The CPU backend."""

import torch

from mixedq.backends.base import Backend


class CpuBackend(Backend):
    name, architectures = "cpu", ("portable",)

    @classmethod
    def architecture_of(cls, device: torch.device) -> str:
        return "portable"

    def linear_kernels(self) -> tuple[()]:
        return ()
