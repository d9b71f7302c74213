"""Seeded random layers of any scheme, for checking and timing kernels without a model."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from mixedq.schemes import E2M1, E4M3, Expert, LinearScheme, MoEScheme, Rule, Weight, WeightSpec, fit_rotation

_SPAN = 4.0  # static scales expect standard normal inputs, and clip the few beyond this


def random_weight(
    scheme: LinearScheme, outputs: int, inputs: int, bias: bool = False, seed: int = 0, device: object = "cpu"
) -> Weight:
    """A weight with every tensor that the scheme asks for. It maps standard normal inputs to outputs of that size.

    Codes and scales are drawn directly, which is far quicker than rounding a matrix. The Hadamard block shrinks
    until it divides `inputs`, so take the scheme from the result.
    """
    scheme, draw = fit_rotation(scheme, inputs), _Draw(seed, device)
    tensors = _stored(scheme.weight, outputs, inputs, draw) | _calibrated(scheme, draw)
    tensors |= _transforms(scheme, outputs, inputs, draw)
    return Weight(scheme, **tensors, bias=draw.normal(outputs) / 2 if bias else None)


def random_expert(
    scheme: MoEScheme, hidden: int, width: int, bias: bool = False, seed: int = 0, device: object = "cpu"
) -> Expert:
    """Gate and up treat their input alike, as exporters make them; each seed has static scales of its own."""
    up = random_weight(scheme.up, width, hidden, bias, 3 * seed, device)
    down = random_weight(scheme.down, hidden, width, bias, 3 * seed + 1, device)
    gate = random_weight(scheme.gate, width, hidden, bias, 3 * seed + 2, device) if scheme.gate else None
    if gate and scheme.gate == scheme.up:
        shared = ("input_scale", "input_zero", "smooth", "left", "right", "permutation")
        gate = replace(gate, **{name: getattr(up, name) for name in shared})
    return Expert(gate, up, down)


def as_exported(weight: Weight) -> Weight:
    """The weight with scales as coarse as exporters make them, for which some kernels have a quicker way."""
    spec, activation = weight.scheme.weight, weight.scheme.activation
    if weight.row_scales is not None:
        return replace(weight, row_scales=weight.row_scales[:1].expand_as(weight.row_scales).contiguous())
    if spec and spec.number == E4M3 and weight.scales is not None and spec.scale == torch.float32:
        block = spec.group or (weight.shape[0] if activation and activation.rule is Rule.STATIC else 1)
        return replace(weight, scales=weight.scales[::block].repeat_interleave(block, 0)[: weight.shape[0]])
    return weight


def random_inputs(tokens: int, inputs: int, dtype: torch.dtype, seed: int = 0, device: object = "cpu") -> Tensor:
    """Standard normal values whose few bits keep a rotation exact in any order of summing."""
    return _Draw(~seed, device).normal(tokens, inputs).bfloat16().to(dtype)


def random_routing(tokens: int, experts: int, top: int, seed: int = 0, device: object = "cpu") -> tuple[Tensor, Tensor]:
    """Each token's `top` distinct experts as int32, and float32 weights that sum to 1."""
    scores, ids = _Draw(~seed - 1, device).normal(tokens, experts).topk(top)
    return ids.int(), scores.softmax(-1)


class _Draw:
    def __init__(self, seed: int, device: object) -> None:
        self.generator = torch.Generator(str(device)).manual_seed(seed)
        self.options: dict = {"generator": self.generator, "device": str(device)}

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float32, **self.options)

    def near_one(self, *shape: int) -> Tensor:
        return torch.rand(shape, dtype=torch.float32, **self.options) + 0.5

    def whole(self, low: float, high: float, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randint(int(low), int(high) + 1, shape, dtype=dtype, **self.options)

    def rotation(self, size: int) -> Tensor:
        """Orthogonal, and not symmetric, so that a missing transpose shows."""
        noise = self.normal(size, size)
        return torch.linalg.qr(noise.cpu()).Q.contiguous().to(noise.device)


def _stored(spec: WeightSpec | None, outputs: int, inputs: int, draw: _Draw) -> dict[str, Tensor]:
    if spec is None:
        return {"codes": draw.normal(outputs, inputs) / math.sqrt(inputs)}
    number, shape = spec.number, (outputs, spec.groups(inputs))
    if number == E4M3:
        codes, typical = number.encode(draw.normal(outputs, inputs) * 128), 128.0
    elif number == E2M1:
        codes, typical = draw.whole(0, 15, number.dtype, outputs, inputs), 3.0
    else:
        codes, typical = draw.whole(number.lowest, number.highest, number.dtype, outputs, inputs), number.highest * 0.6
    tensors, size = {"codes": codes}, 1 / (typical * math.sqrt(inputs))
    if spec.two_level:
        level = E4M3.highest / 1.5 / (-number.lowest if spec.reround else 1)
        tensors["row_scales"], size = draw.near_one(outputs) * size / level, level
    tensors["scales"] = (draw.near_one(*shape) * size).to(spec.scale)
    if spec.zero:
        zeros = draw.normal(*shape) if spec.zero.is_floating_point else draw.whole(-3, 3, torch.int8, *shape)
        tensors["zeros"] = zeros.to(spec.zero)
    return tensors


def _calibrated(scheme: LinearScheme, draw: _Draw) -> dict[str, Tensor]:
    if not (spec := scheme.activation) or not spec.calibrated:
        return {}
    steps = spec.number.highest * (E4M3.highest if spec.rule is Rule.TWO_LEVEL else 1)
    scale = 0.7 + draw.near_one() / 5 if spec.rule is Rule.CLIPPED else draw.near_one() * _SPAN / steps
    zero = {"input_zero": draw.whole(1, spec.number.highest / 4, torch.float32)} if spec.zero_point else {}
    return {"input_scale": scale, **zero}


def _transforms(scheme: LinearScheme, outputs: int, inputs: int, draw: _Draw) -> dict[str, Tensor]:
    transform, tensors = scheme.transform, {}
    if transform.smooth:
        tensors["smooth"] = draw.near_one(inputs)
    if transform.kronecker:
        side = max(size for size in range(1, math.isqrt(inputs) + 1) if inputs % size == 0)
        tensors |= {"left": draw.rotation(side), "right": draw.rotation(inputs // side)}
    if transform.permutation:
        tensors["permutation"] = torch.randperm(inputs, **draw.options)
    if transform.output_rotation:
        tensors["output_rotation"] = draw.rotation(math.gcd(outputs, 32))
    return tensors
