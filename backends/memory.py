"""Allocating weights."""

import ctypes
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2**21


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """`torch.empty`, on huge pages where Linux gives them. They make streaming a weight about a tenth faster."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.nbytes >= _HUGE_PAGE and tensor.is_cpu and type(tensor) is Tensor and hasattr(mmap, "MADV_HUGEPAGE"):
        start = tensor.data_ptr() & -mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)
    return tensor
