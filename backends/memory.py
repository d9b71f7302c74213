"""The memory that weights live in."""

import mmap
from contextlib import suppress
from math import prod

import torch
from torch import Tensor

_HUGE_PAGE = 2**21


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """`torch.empty` for a tensor that stays, on huge pages where Linux has them: it then reads a little faster.

    The heap would give it what a temporary has just left, which is on small pages already.
    """
    nbytes = prod(shape) * dtype.itemsize
    if nbytes < _HUGE_PAGE or str(device) != "cpu" or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    with suppress(OSError):  # Linux can be built without them
        memory.madvise(mmap.MADV_HUGEPAGE, start, nbytes)
    tensor = torch.frombuffer(memory, dtype=torch.uint8, count=nbytes, offset=start).view(dtype).view(shape)
    vars(tensor)["is_alone"] = True
    return tensor


def alone(tensor: Tensor) -> Tensor:
    """A slice would keep its whole base alive, and a mapped tensor its file."""
    storage = tensor.untyped_storage()
    is_view = tensor._base is not None and storage.nbytes() > tensor.nbytes
    return tensor.clone() if is_view or not (storage.resizable() or "is_alone" in vars(tensor)) else tensor
