"""Other people's kernels, on random weights of the same size. They are timed, and never used for a model."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

Layer = Callable[[Tensor], Tensor]
GROUP = 128


@dataclass(frozen=True)
class Peer:
    name: str
    bits: int  # of a weight
    dtype: torch.dtype  # of the input, which is converted before the clock starts
    build: Callable[[int, int, torch.device], Layer]  # from outputs and inputs; each layer has weights of its own


def peers(device: torch.device) -> list[Peer]:
    """Those that this machine has."""
    if device.type == "cpu":
        found = [
            Peer("torch float32", 32, torch.float32, partial(_float, torch.float32)),
            Peer("torch bfloat16", 16, torch.bfloat16, partial(_float, torch.bfloat16)),
            Peer("torch int8pack", 8, torch.bfloat16, _int8pack),
            Peer("torch int4pack", 4, torch.bfloat16, _int4pack),
        ]
        has_fbgemm = "fbgemm" in torch.backends.quantized.supported_engines
        return found + [Peer("FBGEMM, 7-bit activations", 8, torch.float32, _fbgemm)] * has_fbgemm
    if device.type == "cuda":
        scaled = Peer("torch._scaled_mm, input given as FP8", 8, torch.float8_e4m3fn, _scaled_mm)
        found = [scaled] * (torch.cuda.get_device_capability(device) >= (8, 9))
        found.append(Peer("torch int4pack", 4, torch.bfloat16, _int4pack))
        return found + [Peer("GemLite", 4, torch.float16, _gemlite)] * bool(find_spec("gemlite"))
    return []


def _noise(
    outputs: int, inputs: int, dtype: torch.dtype, device: torch.device, low: int = -100, high: int = 100
) -> Tensor:
    """One block of rows over and over, which is quick to make and no quicker to multiply."""
    block = torch.randint(low, high, (64, inputs), device=device).to(dtype)
    return block.view(torch.uint8).repeat(-(-outputs // 64), 1)[:outputs].view(dtype)


def _float(dtype: torch.dtype, outputs: int, inputs: int, device: torch.device) -> Layer:
    return partial(torch.nn.functional.linear, weight=_noise(outputs, inputs, dtype, device))


def _int8pack(outputs: int, inputs: int, device: torch.device) -> Layer:
    if inputs % 16:
        raise ValueError("it needs a multiple of 16 inputs")
    codes, scales = (
        _noise(outputs, inputs, torch.int8, device),
        torch.rand(outputs, dtype=torch.bfloat16, device=device),
    )
    return lambda x: torch._weight_int8pack_mm(x, codes, scales)


def _int4pack(outputs: int, inputs: int, device: torch.device) -> Layer:
    if inputs % GROUP or outputs % 16:
        raise ValueError(f"it needs a multiple of 16 outputs and {GROUP} inputs")
    scales = torch.rand(inputs // GROUP, outputs, 2, dtype=torch.bfloat16, device=device)
    pairs = _noise(outputs, inputs // 2, torch.uint8, device, 0, 256)
    if device.type == "cpu":  # random codes are as random in the packed order, which has this shape
        return lambda x: torch._weight_int4pack_mm_for_cpu(x, pairs, GROUP, scales)
    packed = torch._convert_weight_to_int4pack(pairs, 8)
    return lambda x: torch._weight_int4pack_mm(x, packed, GROUP, scales)


def _fbgemm(outputs: int, inputs: int, device: torch.device) -> Layer:
    with warnings.catch_warnings(action="ignore"):  # torch has deprecated quantized tensors
        codes = torch._make_per_tensor_quantized_tensor(_noise(outputs, inputs, torch.int8, device), 0.01, 0)
        packed = torch.ops.quantized.linear_prepack(codes, None)
    return lambda x: torch.ops.quantized.linear_dynamic(x, packed, True)


def _scaled_mm(outputs: int, inputs: int, device: torch.device) -> Layer:
    codes, one = _noise(outputs, inputs, torch.float8_e4m3fn, device), torch.ones((), device=device)
    return lambda x: torch._scaled_mm(x, codes.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)


def _gemlite(outputs: int, inputs: int, device: torch.device) -> Layer:
    layer = import_module("gemlite").GemLiteLinear(4, GROUP, inputs, outputs)
    scales = torch.rand(outputs * inputs // GROUP, 1, dtype=torch.float16, device=device) / inputs
    layer.pack(_noise(outputs, inputs, torch.uint8, device, 0, 16), scales, torch.full_like(scales, 8))
    return layer
