"""torch_npu's operators on a CPU, by the formulas and limits of the vendor's pages. No code of mixedq is used.

Each function takes the device and the call's arguments, named as in the real schema. `npu.require` states a rule.
The sources are op-plugin's pages at commit 517f2e7, the docstrings of the torch_npu 2.13.0 wheel and, for the A5's and
the 310P's forms that those leave out, CANN's pages of the aclnn operators behind them. The A5 is held to the A3's
rules for int8, and has no int4 activations. Memory that the pages call undefined is filled with NaN.
"""

import numpy as np
import torch
from torch import bfloat16, float16, float32, int8, int32, int64, uint8

FP8 = torch.float8_e4m3fn
HALF = (float16, bfloat16)
ND, NZ = 2, 29
INT4, E8M0, FP4 = "int4", 293, 296
TYPES = {1: int8, 3: int32, 5: float16, 6: float32, 12: int8, 15: bfloat16, 16: INT4, 24: FP8, 292: FP8, 296: FP4}
FP4_GRID = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP8_GRID = np.array([(m if e == 0 else 8 + m) * 2.0 ** (max(e, 1) - 10) for e in range(16) for m in range(8)][:-1])
OPERATORS = {}


def operator(*emulated):
    """Register an emulation. A call that sets any other optional argument is refused."""
    return lambda function: OPERATORS.setdefault(function.__name__, (function, emulated))[0]


def real(tensor):
    return tensor.double().numpy()


def tensor(values, dtype):
    return torch.from_numpy(np.ascontiguousarray(values)).to(dtype)


def dtype_of(optional):
    return None if optional is None else optional.dtype


def is_transposed(matrix):
    return not matrix.is_contiguous() and matrix.mT.is_contiguous()


def fields(packed, count):
    """The 4-bit fields of each element along the last axis, lowest first."""
    words = packed.numpy().astype(np.int64)[..., None]
    return ((words >> 4 * np.arange(count)) & 15).reshape(*packed.shape[:-1], -1)


def to_fields(values, count):
    words = ((values.astype(np.int64) & 15).reshape(*values.shape[:-1], -1, count) << 4 * np.arange(count)).sum(-1)
    return torch.from_numpy(words.astype(np.uint32).view(np.int32) if count == 8 else words.astype(np.uint8))


def elements(operand, kind=None):
    """An operand's values. Packed ones are packed along the axis that is contiguous in memory."""
    if operand.dtype != int32 and kind != FP4:
        return real(operand)
    if is_transposed(operand):
        return elements(operand.mT, kind).swapaxes(-1, -2)
    codes = fields(operand.view(int32), 8) if operand.itemsize == 4 else fields(operand, 2)
    return np.where(codes > 7, *((-FP4_GRID[codes % 8], FP4_GRID[codes % 8]) if kind == FP4 else (codes - 16.0, codes)))


def high_19_bits(scale):
    """A 64-bit scale holds a float32 in its low half, of which 19 bits count."""
    bits = scale.numpy() if scale.dtype == int64 else scale.contiguous().numpy().view(np.uint32)
    return (bits & 0xFFFFE000).astype(np.uint32).view(np.float32).astype(np.float64)


def nearest(values, grid, ties_away=False):
    """Indices into a grid of magnitudes, saturating."""
    middles = (grid[1:] + grid[:-1]) / 2
    below, above = (np.searchsorted(middles, np.abs(values), side) for side in ("left", "right"))
    return above if ties_away else np.where(below % 2 == 0, below, above)


def to_codes(values, kind):
    if kind == FP8:
        return tensor(np.sign(values) * FP8_GRID[nearest(values, FP8_GRID)], FP8)
    if kind == INT4:
        return to_fields(np.rint(values).clip(-8, 7), 8)
    return tensor(np.rint(values).clip(-128, 127), int8)


def per_token(values, kind, ratio=1.0):
    values = values.astype(np.float32)
    scale = np.abs(values).max(-1, keepdims=True) * np.float32(ratio) / np.float32({INT4: 7, int8: 127, FP8: 448}[kind])
    with np.errstate(invalid="ignore", divide="ignore"):
        return to_codes(np.nan_to_num(values / scale), kind), tensor(scale[..., 0], float32)


def per_block(values, kind, ties_away=False):
    """MX by the OCP rule: codes, and exponents [..., K / 64, 2]."""
    inputs, batch = values.shape[-1], values.shape[:-1]
    blocks = np.pad(np.nan_to_num(values).reshape(-1, inputs), ((0, 0), (0, -inputs % 64))).reshape(*batch, -1, 32)
    largest = np.abs(blocks).max(-1)
    exponents = np.where(largest > 0, np.frexp(largest)[1] - 1 - (8 if kind == FP8 else 2), -127).clip(-127, 127)
    values = (blocks / 2.0 ** exponents[..., None]).reshape(*batch, -1)[..., :inputs]
    scales = tensor(exponents.reshape(*batch, -1, 2) + 127, uint8)
    if kind == FP8:
        return to_codes(values, FP8), scales
    return to_fields(nearest(values, FP4_GRID, ties_away) + 8 * (values < 0), 2), scales


def powers(exponents, inputs):
    """Each row's MX exponents as [rows, K] factors."""
    return (2.0 ** (real(exponents.view(uint8)) - 127)).reshape(len(exponents), -1).repeat(32, 1)[:, :inputs]


def blocks(scales, rows, columns, height=128):
    """The scales of blocks that are 128 wide, as [rows, columns] factors."""
    return real(scales).repeat(height, 0).repeat(128, 1)[:rows, :columns]


def swiglu(values, left=True):
    first, second = np.split(values, 2, -1)
    gate, other = (first, second) if left else (second, first)
    return gate * (1 + np.tanh(gate / 2)) / 2 * other


def spread(scales, inputs, group=0):
    """[groups, N] as [K, N]."""
    scales = scales.reshape(-1, scales.shape[-1])
    return scales.repeat(group or inputs // len(scales), 0)[:inputs]


@operator("customize_dtype", "input_dtype")
def npu_format_cast(npu, a):
    npu.require("cast: the format is ND or NZ", a.acl_format in (ND, NZ))
    npu.require("cast: NZ needs two dimensions", a.acl_format == ND or a.self.dim() >= 2)
    npu.require("cast: the 310P takes no customize_dtype", a.customize_dtype is None or npu.chip != "310p")
    npu.require("cast: tiles are undone in the type that made them", npu.tiled_as(a.self) in (None, a.self.dtype))
    plain = npu.read(a.self).clone(memory_format=torch.contiguous_format)
    return npu.tile(plain) if a.acl_format == NZ and npu.config.allow_internal_format else plain


@operator("inner_k_tiles")
def npu_convert_weight_to_int4pack(npu, a):
    weight = a.weight
    npu.require("int4pack: not on the 310P", npu.chip != "310p")
    if weight.dtype == float32 and npu.chip == "a5":  # FP4 values, by op-plugin's source; they stay in their format
        values = real(npu.read(weight))
        packed = to_fields(nearest(values, FP4_GRID) + 8 * np.signbit(values), 8).view(float32).clone()
        return npu.tile(packed) if npu.tiled_as(weight) else packed
    npu.require(
        "int4pack: a contiguous int32 matrix", (weight.dtype, weight.dim()) == (int32, 2) and weight.is_contiguous()
    )
    npu.require("int4pack: the last axis is in multiples of 8", weight.shape[-1] % 8 == 0)
    npu.require("int4pack: values are int4", weight.min() >= -8 and weight.max() <= 7)
    return to_fields(weight.numpy(), 8)


@operator()
def npu_trans_quant_param(npu, a):
    fits = a.scale.dtype == float32 and a.scale.dim() in (1, 2) and a.scale.is_contiguous() and a.scale.numel()
    npu.require("trans_quant_param: contiguous float32 of one or two dimensions", fits)
    return torch.from_numpy(a.scale.numpy().view(np.uint32).astype(np.int64) & 0xFFFFE000 | 1 << 46)


@operator("axis", "div_mode")
def npu_quantize(npu, a):
    assert not a.div_mode and a.axis > -2, "only multiplying along the last axis is emulated"
    x, scales, zeros, kind = a.self, a.scales, a.zero_points, TYPES.get(a.dtype)
    npu.require("quantize: the input's type", x.dtype in (float32, float16) + (bfloat16,) * (npu.chip != "310p"))
    npu.require("quantize: to qint8, or quint4x2 except on the 310P", a.dtype in (12,) + (16,) * (npu.chip != "310p"))
    npu.require("quantize: int4 in multiples of 8", kind != INT4 or x.shape[-1] % 8 == 0)
    npu.require("quantize: scales have the input's type", scales.dtype == x.dtype)
    npu.require("quantize: one scale, or one for each input", scales.shape in ((1,), x.shape[-1:]))
    alike = zeros is None or (zeros.dtype, zeros.shape) == (scales.dtype, scales.shape)
    npu.require("quantize: zero points are like the scales", alike)
    return to_codes(real(x) * real(scales) + (0 if zeros is None else real(zeros)), kind)


@operator("dst_type")
def npu_dynamic_quant(npu, a):
    x, kind = a.input, TYPES.get(a.dst_type or 1)
    fits = npu.chip != "310p" or (x.dtype == float16 and kind == int8 and x.shape[-1] % 32 == 0)
    npu.require("dynamic_quant: on the 310P, float16 in multiples of 32 to int8", fits)
    npu.require("dynamic_quant: 16-bit input of two or more dimensions", x.dtype in HALF and x.dim() > 1)
    npu.require("dynamic_quant: the chip has the type", kind in (int8, FP8 if npu.chip == "a5" else INT4))
    npu.require("dynamic_quant: int4 in multiples of 8", kind != INT4 or x.shape[-1] % 8 == 0)
    return per_token(real(x), kind)


@operator("clip_ratio", "dst_dtype")
def npu_kronecker_quant(npu, a):
    x, left, right, ratio = a.x, a.kronecker_p1, a.kronecker_p2, 1.0 if a.clip_ratio is None else a.clip_ratio
    npu.require("kronecker: not on the 310P", npu.chip != "310p")
    npu.require("kronecker: one 16-bit type", x.dtype in HALF and x.dtype == left.dtype == right.dtype)
    square = x.dim() == 3 and (left.shape, right.shape) == ((x.shape[1],) * 2, (x.shape[2],) * 2)
    npu.require("kronecker: [M, a, b] with matrices [a, a] and [b, b]", square)
    npu.require("kronecker: b is a multiple of 8", x.shape[2] % 8 == 0)
    npu.require("kronecker: the ratio is in (0, 1]", 0 < ratio <= 1)
    npu.require("kronecker: a and b are at most 256", max(x.shape[1:]) <= 256)
    npu.require("kronecker: to int32, or FP4 on the A5", a.dst_dtype in ((FP4,) if npu.chip == "a5" else (None, 3)))
    npu.require("kronecker: at most 32768 tokens", len(x) <= 32768)  # vllm-ascend's limit
    values = (real(left) @ real(x) @ real(right)).reshape(len(x), -1)
    if a.dst_dtype == FP4:
        return per_block(values, FP4)
    codes, scales = per_token(values, INT4, ratio)
    return codes.view(*x.shape[:2], -1), scales


@operator("dst_type", "round_mode")
def npu_dynamic_mx_quant(npu, a):
    x, kind = a.input, TYPES.get(a.dst_type)
    npu.require("mx_quant: A5", npu.chip == "a5")
    npu.require("mx_quant: float input", x.dtype in HALF or (x.dtype == float32 and x.shape[-1] >= 32))
    npu.require("mx_quant: to FP8 or FP4", kind in (FP8, FP4))
    npu.require("mx_quant: FP8 rounds only by rint", a.round_mode in ("rint",) + ("round",) * (kind == FP4))
    npu.require("mx_quant: FP4 in pairs", kind != FP4 or x.shape[-1] % 2 == 0)
    return per_block(real(x), kind, a.round_mode == "round")


@operator("dst_type")
def npu_dynamic_block_quant(npu, a):
    """By CANN's formula. op-plugin's page has the scale upside down, and then divides by it."""
    x = a.x
    assert TYPES[a.dst_type] == FP8, "only FP8 is emulated"
    npu.require("block_quant: FP8 on the A5", npu.chip == "a5")
    npu.require("block_quant: a 16-bit matrix", x.dtype in HALF and x.dim() == 2)
    codes, scales = per_token(np.pad(real(x), ((0, 0), (0, -x.shape[1] % 128))).reshape(len(x), -1, 128), FP8)
    return codes.flatten(1)[:, : x.shape[1]].contiguous(), scales


# x1 and x2, scale, pertoken_scale, bias, output
MATMUL_TYPES = [
    (int8, (int64, float32), (None,), (None, int32), (float16,)),
    (int8, (float32, bfloat16), (None, float32), (None, int32, bfloat16, float32), (bfloat16,)),
    (int8, (float32,), (float32,), (None, int32, float32, float16), (float16,)),  # the wheel's list of biases
    (int32, (int64, float32), (None,), (None, int32), (float16,)),
    (int32, (float32,), (float32,), (None,), HALF),
    (FP8, (float32,), (float32,), (None,), HALF),
]
MATMUL_TYPES_310P = [MATMUL_TYPES[0], (int8, (float32,), (float32,), (None, int32), (float16,))]


@operator(
    "pertoken_scale",
    "bias",
    "output_dtype",
    "x1_dtype",
    "x2_dtype",
    "pertoken_scale_dtype",
    "scale_dtype",
    "group_sizes",
)
def npu_quant_matmul(npu, a):
    x1, x2, scale, token, bias, out = a.x1, a.x2, a.scale, a.pertoken_scale, a.bias, TYPES[a.output_dtype or 1]
    npu.require("matmul: operands have 2 to 6 dimensions", 2 <= x1.dim() <= 6 and 2 <= x2.dim() <= 6)
    npu.require("matmul: no operand is empty", x1.numel() and x2.numel() and scale.numel())
    npu.require("matmul: last axes are at most 65535", max(x1.shape[-1], x2.shape[-1]) <= 65535)
    npu.require("matmul: x1 is ND", not npu.tiled_as(x1))
    if a.scale_dtype is not None:
        return _mx_matmul(npu, a, out)
    absent = {"310p": (int32, FP8), "a5": (int32,)}.get(npu.chip, (FP8,))
    given = scale.dtype, dtype_of(token), dtype_of(bias), out
    table = MATMUL_TYPES_310P if npu.chip == "310p" else MATMUL_TYPES
    rows = [row[1:] for row in table if row[0] == x1.dtype == x2.dtype]
    listed = any(all(kind in kinds for kind, kinds in zip(given, row, strict=True)) for row in rows)
    npu.require("matmul: the types are a row of the chip's table", listed and x1.dtype not in absent)
    dense = x1.is_contiguous() and (x2.is_contiguous() or is_transposed(x2))
    npu.require("matmul: int4 is contiguous, or x2 the transpose of that", dense or x1.dtype != int32)
    turned = not npu.tiled_as(x2) or not x2.is_contiguous() or 1 in x2.shape
    npu.require("matmul: the 310P's NZ weight is a transposed view", turned or npu.chip != "310p")
    left, right = elements(x1), elements(npu.read(x2))
    outputs = right.shape[-1]
    npu.require("matmul: inner axes agree", left.shape[-1] == right.shape[-2])
    npu.require("matmul: int4 outputs in multiples of 8", x1.dtype != int32 or outputs % 8 == 0)
    if a.group_sizes:
        npu.require("matmul: FP8 blocks are [1, 128, 128]", x1.dtype == FP8 and list(a.group_sizes) == [1, 128, 128])
        return tensor(block_product(npu, left, token, right, scale, is_transposed(x2)), out)
    npu.require("matmul: the scale is [1] or [N]", scale.shape in ((1,), (outputs,)))
    npu.require("matmul: token scales are [M]", token is None or token.shape == (x1.shape[-2],))
    npu.require("matmul: the bias is [N]", bias is None or bias.shape == (outputs,))
    npu.require("matmul: 64-bit scales come from trans_quant_param", scale.dtype != int64 or (scale >> 46 & 1).all())
    y = left @ right + (real(bias) if dtype_of(bias) == int32 else 0)
    y = y * (high_19_bits(scale) if token is None and out == float16 else real(scale))
    y = y if token is None else y * real(token)[:, None]
    return tensor(y if dtype_of(bias) in (None, int32) else y + real(bias), out)


def block_product(npu, left, token, right, scale, is_turned):
    """FP8 with scales [M, K / 128] and [K / 128, N / 128]."""
    depth, width = (-(-size // 128) for size in right.shape)
    npu.require("blocks: a scale for each", (token.shape, scale.shape) == ((len(left), depth), (depth, width)))
    npu.require("blocks: scales lie as the weight does", 1 in scale.shape or is_transposed(scale) == is_turned)
    return (left * blocks(token, *left.shape, 1)) @ (right * blocks(scale, *right.shape))


def _mx_matmul(npu, a, out):
    npu.require("mx matmul: A5", npu.chip == "a5")
    kinds = a.x1_dtype or a.x1.dtype, a.x2_dtype or a.x2.dtype
    mixed, scales = kinds == (FP8, FP4), (a.scale_dtype, a.pertoken_scale_dtype) == (E8M0, E8M0)
    npu.require("mx matmul: the types", (mixed or kinds in ((FP8, FP8), (FP4, FP4))) and scales and out in HALF)
    npu.require("mx matmul: the group sizes", list(a.group_sizes or ()) == [int(not mixed)] * 2 + [32])
    npu.require("mx matmul: only FP4 by FP8 is NZ", bool(npu.tiled_as(a.x2)) == mixed)
    x2 = npu.read(a.x2)
    left, right = elements(a.x1, a.x1_dtype), elements(x2.mT, a.x2_dtype).T if x2.mT.is_contiguous() else elements(x2)
    (inputs, outputs), pairs = right.shape, -(-right.shape[0] // 64)
    npu.require("mx matmul: FP4 by FP8 has inputs in multiples of 64", not mixed or inputs % 64 == 0)
    shapes = (a.scale.shape, a.pertoken_scale.shape) == ((pairs, outputs, 2), (len(left), pairs, 2))
    npu.require("mx matmul: scales are [K/64, N, 2] and [M, K/64, 2]", shapes)
    form = (bfloat16, (1, outputs)) if mixed else (float32, (outputs,))
    npu.require("mx matmul: a bfloat16 bias gives bfloat16", dtype_of(a.bias) != bfloat16 or out == bfloat16)
    npu.require("mx matmul: the bias", a.bias is None or (a.bias.dtype, a.bias.shape) == form)
    y = (left * powers(a.pertoken_scale, inputs)) @ (right * powers(a.scale.transpose(0, 1), inputs).T)
    return tensor(y if a.bias is None else y + real(a.bias), out)


@operator("antiquant_offset", "bias", "antiquant_group_size")
def npu_weight_quant_batchmatmul(npu, a):
    x, weight, scale, offset, group = a.x, a.weight, a.antiquant_scale, a.antiquant_offset, a.antiquant_group_size
    halves, codes = ((float16,), (int8,)) if npu.chip == "310p" else (HALF, (int8, int32))
    npu.require("weight_quant: the chip has the types", x.dtype in halves and weight.dtype in codes)
    npu.require("weight_quant: two matrices, not empty", x.dim() == weight.dim() == 2 and x.numel() and weight.numel())
    dense = all(matrix.is_contiguous() or is_transposed(matrix) for matrix in (x, weight))
    npu.require("weight_quant: contiguous or transposed", dense)
    npu.require("weight_quant: NZ only in graph mode", not npu.tiled_as(weight))
    values = elements(npu.read(weight))
    inputs, outputs = values.shape
    npu.require("weight_quant: inner axes agree", x.shape[1] == inputs)
    npu.require("weight_quant: K and N are at most 65535", max(inputs, outputs) <= 65535)
    npu.require("weight_quant: a group is a multiple of 32 below K", group % 32 == 0 and 0 <= group < inputs)
    npu.require("weight_quant: the scale has the input's type", scale.dtype == x.dtype)
    shapes = [(-(-inputs // group), outputs)] if group else [(1,), (1, 1), (outputs,), (1, outputs)]
    npu.require("weight_quant: the scale's shape", scale.shape in shapes)
    alike = offset is None or (offset.dtype, offset.shape) == (scale.dtype, scale.shape)
    npu.require("weight_quant: the offset is like the scale", alike)
    bias, kind = a.bias, float16 if x.dtype == float16 else float32
    npu.require("weight_quant: the bias is float16, or float32 for bfloat16", dtype_of(bias) in (None, kind))
    fits = bias is None or (bias.shape in ((outputs,), (1, outputs)) and bias.is_contiguous())
    npu.require("weight_quant: the bias is contiguous [N]", fits)
    y = real(x) @ antiquant(values, scale, offset, group)
    return tensor(y if bias is None else y + real(bias), x.dtype)


def antiquant(values, scale, offset, group=0):
    """The offset is added. The matrix unit takes 16-bit operands, so the result is rounded to them."""
    values = values if offset is None else values + spread(real(offset), len(values), group)
    return real(tensor(values * spread(real(scale), len(values), group), scale.dtype))


@operator(
    "active_num", "expert_num", "expert_tokens_num_type", "expert_tokens_num_flag", "quant_mode", "active_expert_range"
)
def npu_moe_init_routing_v2(npu, a):
    x, ids, (start, stop) = a.x, a.expert_idx, a.active_expert_range or (0, a.expert_num)
    assert a.expert_tokens_num_flag and a.expert_tokens_num_type < 2 and a.active_num in (-1, 0, ids.numel())
    npu.require("routing: the input's type", x.dtype in (float16, float32) + (bfloat16,) * (npu.chip != "310p"))
    npu.require("routing: int32 ids [M, k]", ids.dtype == int32 and x.dim() == ids.dim() == 2 and len(x) == len(ids))
    modes = {"310p": (-1,), "a5": (-1, 1, 3)}.get(npu.chip, (-1, 1))
    npu.require("routing: the chip quantizes to the type", a.quant_mode in modes)
    npu.require("routing: a range within at most 10240 experts", 0 <= start < stop <= a.expert_num <= 10240)
    npu.require("routing: ids name experts", ids.min() >= 0 and ids.max() < a.expert_num)
    flat = ids.numpy().reshape(-1)
    order = np.array([i for expert in range(start, stop) for i in np.flatnonzero(flat == expert)], dtype=np.int64)
    places, rows = np.full(len(flat), -1), np.full((len(flat), x.shape[1]), np.nan)
    places[order], rows[: len(order)] = np.arange(len(order)), real(x)[order // ids.shape[1]]
    counts = np.bincount(flat[order] - start, minlength=stop - start)
    counts = counts.cumsum() if a.expert_tokens_num_type == 0 or npu.chip == "310p" else counts
    if a.quant_mode == 3:
        rows, scales = per_block(rows, FP8)
        scales = scales.flatten(1).view(torch.float8_e8m0fnu)
    elif a.quant_mode == 1:
        rows, scales = per_token(rows, int8)
    else:
        rows, scales = tensor(rows, x.dtype), torch.full(flat.shape, np.nan, dtype=float32)
    return rows, tensor(places, int32), tensor(counts, int64), scales


def combine(rows, places, weights):
    picked = np.where(places[..., None] < 0, 0, real(rows)[places])
    return tensor((picked * (1 if weights is None else real(weights)[..., None])).sum(1), rows.dtype)


@operator("drop_pad_mode")
def npu_moe_finalize_routing(npu, a):
    assert a.skip1 is None and a.skip2 is None and a.bias is None and a.drop_pad_mode in (0, 2)
    rows, weights, places, ids = a.expanded_permuted_rows, a.scales, a.expanded_src_to_dst_row, a.export_for_source_row
    npu.require("finalize: not on the 310P", npu.chip != "310p")  # the page lists the A2; SGLang uses it on A3 and A5
    npu.require("finalize: a float matrix", rows.dim() == 2 and rows.dtype in (*HALF, float32))
    fits = weights is None or (weights.dtype == rows.dtype and weights.dim() == 2 and weights.numel() == len(rows))
    npu.require("finalize: weights [M, k] have the rows' type", fits)
    npu.require("finalize: an int32 index for each row", (places.dtype, places.shape) == (int32, (len(rows),)))
    npu.require("finalize: indices name rows", places.min() >= 0 and places.max() < len(rows))
    npu.require("finalize: int32 ids", ids is None or (ids.dtype == int32 and ids.dim() == 2 and ids.min() >= 0))
    top = 1 if weights is None else weights.shape[1]
    return combine(rows, (places.view(-1, top) if a.drop_pad_mode == 2 else places.view(top, -1).T).numpy(), weights)


@operator("probs")
def npu_moe_token_unpermute(npu, a):
    """Only the engines call this, and not in the types of its docstring, so the types are left unchecked."""
    top = 1 if a.probs is None else a.probs.shape[1]
    return combine(a.permuted_tokens, a.sorted_indices.view(-1, top).numpy(), a.probs)


def row_ranges(npu, a, rows, experts):
    sizes = a.group_list
    npu.require("groups: int64, one for each expert", (sizes.dtype, sizes.shape) == (int64, (experts,)))
    npu.require("groups: at most 1024", experts <= 1024)
    npu.require("groups: more than one count", a.group_list_type == 0 or (a.group_list_type == 1 and experts > 1))
    edges = np.concatenate([[0], sizes.numpy().cumsum() if a.group_list_type else sizes.numpy()])
    npu.require("groups: no size is negative", (np.diff(edges) >= 0).all())
    npu.require("groups: cover all rows", edges[-1] == rows)
    return [slice(edges[index], edges[index + 1]) for index in range(experts)]


def integer_product(x, weight, scale, assist):
    """By int4 weights, an int8 x is split into its high nibble and its low nibble less 8."""
    scale = high_19_bits(scale) if scale.dtype == int64 else real(scale)
    weight = weight * spread(scale, len(weight))
    if assist is None:
        return x @ weight
    return 16 * (np.floor(x / 16) @ weight) + (x % 16 - 8) @ weight + real(assist)


def mx_products(npu, a, x, token, weight, scale):
    """The MX forms of both grouped operators. Without `token`, x is float and the weight is FP4 in float32."""
    npu.require("grouped mx: A5", npu.chip == "a5")
    kinds = FP4 if a.x_dtype == FP4 else x.dtype, a.weight_dtype or weight.dtype
    listed = [(half, float32) for half in HALF] if token is None else [(FP8, FP8), (FP4, FP4), (FP8, FP4)]
    npu.require("grouped mx: the types", kinds in listed)
    left, right = elements(x, kinds[0]), elements(npu.read(weight), FP8 if kinds[1] == FP8 else FP4)
    experts, inputs, outputs = right.shape
    npu.require("grouped mx: inner axes agree", left.shape[1] == inputs)
    if kinds[0] != kinds[1]:
        fits = (
            npu.tiled_as(weight) and is_transposed(weight) == (token is not None) and inputs % 64 == outputs % 64 == 0
        )
        npu.require("grouped mx: FP4 by wider types is NZ in multiples of 64, transposed only for FP8", fits)
    pairs = -(-inputs // 64)
    want = (
        ((experts, inputs // 32, outputs), None)
        if token is None
        else ((experts, pairs, outputs, 2), (len(x), pairs, 2))
    )
    npu.require("grouped mx: the scales' shapes", (scale.shape, getattr(token, "shape", None)) == want)
    alike = scale.transpose(1, 2).is_contiguous() if is_transposed(weight) else scale.is_contiguous()
    npu.require("grouped mx: scales lie as the weight does", alike)
    left, y = left if token is None else left * powers(token, inputs), np.full((len(x), outputs), np.nan)
    for index, rows in enumerate(row_ranges(npu, a, len(x), experts)):
        y[rows] = left[rows] @ (right[index] * powers(scale[index].transpose(0, 1), inputs).T)
    return y


# x, weight, bias, scale, antiquant_scale and antiquant_offset, per_token_scale, output
GROUPED_TYPES = [
    *((half, half, None, None, None, None, half) for half in HALF),
    (int8, int8, None, bfloat16, None, float32, bfloat16),
    (int8, int8, None, float32, None, float32, float16),
    *((half, codes, None, None, half, None, half) for half in HALF for codes in (int8, int32)),
    *((int32, int32, None, int64, None, float32, half) for half in HALF),
    *((int8, int32, float32, int64, None, float32, half) for half in HALF),
]
GROUPED_FP8_TYPES = [(FP8, FP8, None, float32, None, float32, half) for half in HALF]


@operator(
    "bias",
    "scale",
    "antiquant_scale",
    "antiquant_offset",
    "per_token_scale",
    "group_list",
    "split_item",
    "group_type",
    "group_list_type",
    "output_dtype",
    "x_dtype",
    "weight_dtype",
    "scale_dtype",
    "per_token_scale_dtype",
)
def npu_grouped_matmul(npu, a):
    (x,), (weight,) = a.x, a.weight
    lists = a.bias, a.scale, a.antiquant_scale, a.antiquant_offset, a.per_token_scale
    bias, scale, anti, offset, token = (items[0] if items else None for items in lists)
    out = TYPES[a.output_dtype] if a.output_dtype else x.dtype
    npu.require("grouped: one output, grouped by rows", a.split_item in (2, 3) and a.group_type == 0)
    npu.require("grouped: a matrix by a stack", (x.dim(), weight.dim()) == (2, 3))
    npu.require("grouped: x is not transposed", not is_transposed(x))
    if dtype_of(scale) == uint8 or dtype_of(anti) == uint8:
        is_mixed = x.dtype == FP8 and a.weight_dtype == FP4
        npu.require(
            "grouped mx: FP4 by wider types has antiquant scales", (scale is None) == (is_mixed or token is None)
        )
        named = (a.scale_dtype, a.per_token_scale_dtype) == tuple(None if s is None else E8M0 for s in (scale, token))
        npu.require("grouped mx: exponents are named, and the output has 16 bits", named and out in HALF)
        npu.require("grouped mx: x_dtype names only FP4", a.x_dtype in (None, FP4))
        assert bias is None and offset is None, "a bias and an offset are not emulated for MX"
        return [tensor(mx_products(npu, a, x, token, weight, anti if scale is None else scale), out)]
    given = x.dtype, weight.dtype, *map(dtype_of, (bias, scale, anti, token)), out
    table = GROUPED_TYPES[: {"310p": 1, "a5": 8}.get(npu.chip)] + GROUPED_FP8_TYPES * (npu.chip == "a5")
    npu.require("grouped: the types are a row of the chip's table", given in table and dtype_of(offset) == given[4])
    npu.require("grouped: int4 by int4 is NZ", x.dtype != int32 or npu.tiled_as(weight))
    npu.require("grouped: only integer products are NZ", x.dtype in (int8, int32) or not npu.tiled_as(weight))
    left, right = elements(x), elements(npu.read(weight))
    experts, inputs, outputs = right.shape
    npu.require("grouped: inner axes agree", left.shape[1] == inputs)
    npu.require("grouped: last axes are below 65536", max(inputs, 0 if is_transposed(weight) else outputs) < 65536)
    npu.require("grouped: the 310P's outputs are in multiples of 16", npu.chip != "310p" or outputs % 16 == 0)
    if x.dtype == FP8 and scale.dim() == 3:
        y = np.full((len(x), outputs), np.nan)
        for index, rows in enumerate(row_ranges(npu, a, len(x), experts)):
            y[rows] = block_product(npu, left[rows], token[rows], right[index], scale[index], is_transposed(weight))
        return [tensor(y, out)]
    npu.require("grouped: token scales are [M]", token is None or token.shape == (len(x),))
    for scales in (scales for scales in (scale, anti, offset) if scales is not None):
        in_groups = scales.dim() == 3 and weight.dtype == int32 != x.dtype and inputs % scales.shape[1] == 0
        fits = (len(scales), scales.shape[-1]) == (experts, outputs) and (scales.dim() == 2 or in_groups)
        npu.require("grouped: scales are [E, N], or [E, whole groups, N] for int4 weights", fits)
    npu.require("grouped: the assist term is [E, N]", bias is None or bias.shape == (experts, outputs))
    npu.require(
        "grouped: int8 by int4 reads the list as counts", bias is None or a.group_list_type == 1 or experts == 1
    )
    npu.require("grouped: int8 by int4 has at most 18432 inputs", bias is None or inputs <= 18432)
    y = np.full((len(x), outputs), np.nan)
    for index, rows in enumerate(row_ranges(npu, a, len(x), experts)):
        if scale is not None:
            product = integer_product(left[rows], right[index], scale[index], None if bias is None else bias[index])
            y[rows] = product * real(token)[rows, None]
        else:
            y[rows] = left[rows] @ (
                right[index] if anti is None else antiquant(right[index], anti[index], offset[index])
            )
    return [tensor(y, out)]


@operator()
def npu_quant_grouped_matmul_dequant(npu, a):
    x, weight, scale = a.x, a.quantized_weight, a.weight_scale
    npu.require("grouped_dequant: the 310P", npu.chip == "310p")
    npu.require("grouped_dequant: the types", (x.dtype, weight.dtype, scale.dtype) == (float16, int8, float32))
    fits = weight.dim() == 3 and weight.is_contiguous() and x.shape[1:] == weight.shape[2:] and len(x)
    npu.require("grouped_dequant: [M, K] by [E, N, K], with scales [E, N]", fits and scale.shape == weight.shape[:2])
    npu.require("grouped_dequant: N and K are multiples of 16", weight.shape[1] % 16 == weight.shape[2] % 16 == 0)
    (codes, token), y, a.group_list_type = per_token(real(x), int8), np.full((len(x), weight.shape[1]), np.nan), 0
    for index, rows in enumerate(row_ranges(npu, a, len(x), len(weight))):
        y[rows] = real(codes)[rows] @ real(weight[index]).T * real(scale[index]) * real(token)[rows, None]
    return tensor(y, float16)


@operator(
    "weight_assist_matrix", "group_list_type", "dequant_mode", "quant_mode", "quant_dtype", "x_dtype", "weight_dtype",
    "weight_scale_dtype", "x_scale_dtype", "dequant_dtype",
)  # fmt: skip
def npu_grouped_matmul_swiglu_quant_v2(npu, a):
    x, (weight,), (scale,), (assist,) = a.x, a.weight, a.weight_scale, a.weight_assist_matrix or [None]
    is_int4 = weight.dtype == int32
    npu.require("fused: the chip has it", npu.chip in ("a2", "a3") + ("a5",) * (not is_int4))
    kind = TYPES[a.quant_dtype]
    assert TYPES[a.dequant_dtype] == float32, "only sums in float32 are emulated"
    if a.dequant_mode == 2:
        named = (a.quant_mode, a.weight_scale_dtype, a.x_scale_dtype) == (2, E8M0, E8M0)
        npu.require("fused mx: MX out, and exponents are named", named and kind in (FP8, a.x_dtype))
        y = mx_products(npu, a, x, a.x_scale, weight, scale)
        npu.require("fused mx: N is a multiple of 128", y.shape[1] % 128 == 0)
        return per_block(swiglu(y), kind)
    assert a.dequant_mode == a.quant_mode == 0, "scales for groups are not emulated"
    listed = {(int8, int8): (float32, *HALF), (int8, int32): (int64,)}
    listed |= {(FP8, FP8): (float32, bfloat16)} if npu.chip == "a5" else {}
    npu.require("fused: the types", scale.dtype in listed.get((x.dtype, weight.dtype), ()) and kind == x.dtype)
    npu.require("fused: token scales are float32 [M]", (a.x_scale.dtype, a.x_scale.shape) == (float32, (len(x),)))
    is_tiled = bool(npu.tiled_as(weight))
    npu.require("fused: int8 weights are NZ, but ND on the A5", is_int4 or is_tiled == (npu.chip != "a5"))
    right = elements(npu.read(weight))
    experts, inputs, outputs = right.shape
    npu.require("fused: inner axes agree", x.shape[1:] == (inputs,))
    npu.require("fused: N is at most 10240", outputs <= 10240 or npu.chip == "a5")
    npu.require("fused: K is below 65536, or 20000 for int4", inputs < (20000 if is_int4 else 65536))
    npu.require("fused: scales are [E, N]", scale.shape == (experts, outputs))
    fits = dtype_of(assist) == float32 and assist.shape == (experts, outputs) if is_int4 else assist is None
    npu.require("fused: int4 alone has an assist term, float32 [E, N]", fits)
    y = np.full((len(x), outputs), np.nan)
    for index, rows in enumerate(row_ranges(npu, a, len(x), experts)):
        y[rows] = integer_product(real(x)[rows], right[index], scale[index], assist[index] if is_int4 else None)
    return per_token(swiglu(y * real(a.x_scale)[:, None]), kind)


@operator()
def npu_swiglu(npu, a):
    x = a.self
    fits = npu.chip != "310p" or (x.dtype != bfloat16 and x.shape[-1] * x.itemsize % 64 == 0)
    npu.require("swiglu: on the 310P, no bfloat16, and rows of whole 64 bytes", fits)
    npu.require("swiglu: contiguous floats, not empty", x.dtype in (*HALF, float32) and x.is_contiguous() and x.numel())
    npu.require("swiglu: an even last axis", x.shape[-1] % 2 == 0)
    return tensor(swiglu(real(x)), x.dtype)


@operator("activate_left", "quant_mode")
def npu_dequant_swiglu_quant(npu, a):
    npu.require("swiglu_quant: not on the 310P", npu.chip != "310p")
    npu.require("swiglu_quant: a 16-bit matrix, unless it has scales", a.x.dtype in HALF and a.x.dim() == 2)
    npu.require("swiglu_quant: an even last axis", a.x.shape[-1] % 2 == 0)
    npu.require("swiglu_quant: dynamic, unless it has scales", a.quant_mode == 1)
    return per_token(swiglu(real(a.x), a.activate_left), int8)
