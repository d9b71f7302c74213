"""How a chip runs the schemes. A backend's module is imported only when it is asked for."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch

from mixedq.backends.base import Backend
from mixedq.errors import MixedQError

# torch's device type: the backend's name, which is also its module's, and its class
_BACKENDS = {"cpu": ("cpu", "CpuBackend"), "cuda": ("cuda", "CudaBackend"), "npu": ("ascend", "AscendBackend")}


class _TorchBackend(Backend):
    """Any other device runs the reference kernel."""

    name, architectures = "torch", ()

    @classmethod
    def architecture_of(cls, device: torch.device) -> str:
        return device.type

    def linear_kernels(self) -> tuple[()]:
        return ()


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    if find_spec("torch_npu") and import_module("torch_npu").npu.is_available():
        return torch.device("npu")
    return torch.device("cpu")


def backend_for(device: torch.device | str) -> Backend:
    """The backend of a device that is present."""
    try:
        return _backend_for(torch.empty(0, device=device).device)
    except (RuntimeError, AssertionError) as error:
        raise MixedQError(f"The device {str(device)!r} cannot be used: {error}") from error


def backend_for_target(target: str) -> Backend:
    """A backend that plans for `cpu`, `cuda:sm90`, `ascend:a2`... Without an architecture, this machine's."""
    name, _, arch = target.strip().lower().partition(":")
    device_types = {backend: device_type for device_type, (backend, _) in _BACKENDS.items()}
    if name not in device_types:
        raise MixedQError(f"Unknown target {target!r}. Use one such as cpu, cuda:sm90 or ascend:a2.")
    kind = _backend_class(device_types[name])
    if not arch and device_types[name] in ("cpu", best_device().type):
        return backend_for(device_types[name])
    if arch not in kind.architectures:
        choices = ", ".join(f"{name}:{known}" for known in kind.architectures)
        raise MixedQError(f"The target {target!r} names no known chip. Use one of {choices}.")
    return kind(arch)


@cache
def _backend_for(device: torch.device) -> Backend:
    kind = _backend_class(device.type)
    return kind(kind.architecture_of(device), device)


def _backend_class(device_type: str) -> type[Backend]:
    if device_type not in _BACKENDS:
        return _TorchBackend
    module, name = _BACKENDS[device_type]
    return getattr(import_module(f"mixedq.backends.{module}"), name)
