"""The emulator refuses what the device refuses, and computes what the pages say."""

import ast
from pathlib import Path

import pytest
import torch
from torch import bfloat16, float16, float32, int8, int32, int64, uint8

from tests.ascend.emulator import Violation
from tests.ascend.operators import E8M0, FP4, FP8, OPERATORS

npu = torch.ops.npu


def ones(dtype, *shape):
    return torch.ones(shape).to(dtype)


def nz(tensor):
    return npu.npu_format_cast(tensor, 29)


def sizes(*values, dtype=int64):
    return torch.tensor(values, dtype=dtype)


def calls():
    """A right call of each form. The cases below change it."""
    grouped = {"group_list": sizes(1, 3), "group_list_type": 1, "split_item": 2, "group_type": 0}
    token, codes = ones(float32, 4), ones(int8, 4, 64)
    mx = {"scale": ones(uint8, 1, 32, 2), "pertoken_scale": ones(uint8, 4, 1, 2), "output_dtype": bfloat16}
    mx |= {"scale_dtype": E8M0, "pertoken_scale_dtype": E8M0, "x1": ones(FP8, 4, 64)}
    fp8, exponents = ones(FP8, 4, 64), ones(uint8, 2, 128, 1, 2).transpose(1, 2)
    grouped_mx = grouped | {"x": [fp8], "per_token_scale": [mx["pertoken_scale"]], "output_dtype": bfloat16}
    grouped_mx["per_token_scale_dtype"] = E8M0
    return {
        "cast": ("npu_format_cast", {"self": codes, "acl_format": 29}),
        "int4pack": ("npu_convert_weight_to_int4pack", {"weight": ones(int32, 8, 8)}),
        "trans_quant_param": ("npu_trans_quant_param", {"scale": token}),
        "quantize": ("npu_quantize", {
            "self": ones(float16, 4, 12), "scales": ones(float16, 12), "zero_points": None, "dtype": torch.qint8,
            "axis": -1, "div_mode": False,
        }),
        "dynamic_quant": ("npu_dynamic_quant", {"input": ones(float16, 4, 12)}),
        "kronecker": ("npu_kronecker_quant", {
            "x": ones(float16, 4, 2, 8), "kronecker_p1": ones(float16, 2, 2), "kronecker_p2": ones(float16, 8, 8),
        }),
        "mx_quant": ("npu_dynamic_mx_quant", {"input": ones(float16, 4, 33), "dst_type": FP8}),
        "matmul": ("npu_quant_matmul", {
            "x1": codes, "x2": ones(int8, 64, 32), "scale": ones(float32, 32), "output_dtype": float16,
        }),
        "int4 matmul": ("npu_quant_matmul", {
            "x1": ones(int32, 4, 8), "x2": ones(int32, 32, 8).T, "scale": ones(float32, 32), "output_dtype": float16,
        }),
        "mx matmul": ("npu_quant_matmul", mx | {"x2": ones(FP8, 32, 64).T, "group_sizes": [1, 1, 32]}),
        "mixed matmul": ("npu_quant_matmul", mx | {
            "x2": nz(ones(uint8, 32, 32)).T, "x2_dtype": FP4, "group_sizes": [0, 0, 32],
        }),
        "weight_quant": ("npu_weight_quant_batchmatmul", {
            "x": ones(float16, 4, 64), "weight": ones(int8, 64, 32), "antiquant_scale": ones(float16, 32),
        }),
        "routing": ("npu_moe_init_routing_v2", {
            "x": ones(float16, 4, 8), "expert_idx": ones(int32, 4, 2), "expert_num": 2, "expert_tokens_num_flag": True,
            "active_expert_range": [0, 2], "expert_tokens_num_type": 1,
        }),
        "finalize": ("npu_moe_finalize_routing", {
            "expanded_permuted_rows": ones(float16, 4, 8), "skip1": None, "skip2": None, "bias": None,
            "scales": ones(float16, 2, 2), "expanded_src_to_dst_row": ones(int32, 4), "export_for_source_row": None,
            "drop_pad_mode": 2,
        }),
        "float grouped": ("npu_grouped_matmul", grouped | {
            "x": [ones(float16, 4, 64)], "weight": [ones(float16, 2, 64, 32)],
        }),
        "grouped": ("npu_grouped_matmul", grouped | {
            "x": [codes], "weight": [ones(int8, 2, 64, 32)], "scale": [ones(float32, 2, 32)],
            "per_token_scale": [token], "output_dtype": float16,
        }),
        "int4 grouped": ("npu_grouped_matmul", grouped | {
            "x": [codes], "weight": [ones(int32, 2, 64, 4)], "scale": [ones(int64, 2, 1, 32)],
            "bias": [ones(float32, 2, 32)], "per_token_scale": [token], "output_dtype": float16,
        }),
        "fused": ("npu_grouped_matmul_swiglu_quant_v2", {
            "x": codes, "weight": [nz(ones(int8, 2, 64, 32))], "weight_scale": [ones(float32, 2, 32)],
            "x_scale": token, "group_list": sizes(1, 4),
        }),
        "mx grouped": ("npu_grouped_matmul", grouped_mx | {
            "weight": [ones(FP8, 2, 128, 64).mT], "scale": [exponents], "scale_dtype": E8M0,
        }),
        "mixed grouped": ("npu_grouped_matmul", grouped_mx | {
            "weight": [nz(ones(uint8, 2, 128, 32)).mT], "antiquant_scale": [exponents], "weight_dtype": FP4,
        }),
        "mx fused": ("npu_grouped_matmul_swiglu_quant_v2", {
            "x": fp8, "weight": [ones(FP8, 2, 128, 64).mT], "weight_scale": [exponents], "group_list": sizes(1, 4),
            "x_scale": mx["pertoken_scale"], "dequant_mode": 2, "quant_mode": 2, "quant_dtype": FP8,
            "weight_scale_dtype": E8M0, "x_scale_dtype": E8M0,
        }),
        "block_quant": ("npu_dynamic_block_quant", {"x": ones(float16, 4, 130), "dst_type": FP8}),
        "block matmul": ("npu_quant_matmul", {
            "x1": ones(FP8, 4, 256), "x2": ones(FP8, 130, 256).T, "scale": ones(float32, 2, 2).T,
            "pertoken_scale": ones(float32, 4, 2), "output_dtype": bfloat16, "group_sizes": [1, 128, 128],
        }),
        "grouped_dequant": ("npu_quant_grouped_matmul_dequant", {
            "x": ones(float16, 4, 64), "quantized_weight": ones(int8, 2, 32, 64), "weight_scale": ones(float32, 2, 32),
            "group_list": sizes(1, 4),
        }),
        "swiglu": ("npu_swiglu", {"self": ones(float16, 4, 8)}),
        "swiglu_quant": ("npu_dequant_swiglu_quant", {"x": ones(float16, 4, 8), "quant_mode": 1}),
    }  # fmt: skip


# The rule, the form, what is changed (a function, if that needs the device), and the chip that refuses it.
WIDE = 65536
CASES = [
    ("NZ tensors are passed whole", "matmul", lambda: {"x2": nz(ones(int8, 128, 32))[:64]}),
    ("cast: the format is ND or NZ", "cast", {"acl_format": 3}),
    ("cast: NZ needs two dimensions", "cast", {"self": ones(int8, 64)}),
    ("cast: the 310P takes no customize_dtype", "cast", {"customize_dtype": 3}, "310p"),
    ("cast: tiles are undone in the type that made them", "cast", lambda: {"self": nz(ones(int8, 16, 32)).view(int32)}),
    ("int4pack: not on the 310P", "int4pack", {}, "310p"),
    ("int4pack: a contiguous int32 matrix", "int4pack", {"weight": ones(int32, 8, 8).T}),
    ("int4pack: the last axis is in multiples of 8", "int4pack", {"weight": ones(int32, 8, 12)}),
    ("int4pack: values are int4", "int4pack", {"weight": ones(int32, 8, 8) * 8}),
    ("trans_quant_param: contiguous float32 of one or two dimensions", "trans_quant_param", {
        "scale": ones(float16, 4),
    }),
    ("quantize: the input's type", "quantize", {"self": ones(bfloat16, 4, 12), "scales": ones(bfloat16, 1)}, "310p"),
    ("quantize: to qint8, or quint4x2 except on the 310P", "quantize", {"dtype": int8}),
    ("quantize: int4 in multiples of 8", "quantize", {"dtype": torch.quint4x2}),
    ("quantize: scales have the input's type", "quantize", {"scales": ones(float32, 12)}),
    ("quantize: one scale, or one for each input", "quantize", {"scales": ones(float16, 4)}),
    ("quantize: zero points are like the scales", "quantize", {"zero_points": ones(int8, 12)}),
    ("dynamic_quant: on the 310P, float16 in multiples of 32 to int8", "dynamic_quant", {}, "310p"),
    ("dynamic_quant: 16-bit input of two or more dimensions", "dynamic_quant", {"input": ones(float32, 4, 8)}),
    ("dynamic_quant: the chip has the type", "dynamic_quant", {"dst_type": FP8}),
    ("dynamic_quant: int4 in multiples of 8", "dynamic_quant", {"dst_type": torch.quint4x2}),
    ("kronecker: not on the 310P", "kronecker", {}, "310p"),
    ("kronecker: one 16-bit type", "kronecker", {"kronecker_p1": ones(bfloat16, 2, 2)}),
    ("kronecker: [M, a, b] with matrices [a, a] and [b, b]", "kronecker", {"x": ones(float16, 4, 16)}),
    ("kronecker: b is a multiple of 8", "kronecker", {
        "x": ones(float16, 4, 2, 4), "kronecker_p2": ones(float16, 4, 4),
    }),
    ("kronecker: the ratio is in (0, 1]", "kronecker", {"clip_ratio": 1.1}),
    ("kronecker: a and b are at most 256", "kronecker", {
        "x": ones(float16, 4, 2, 264), "kronecker_p2": ones(float16, 264, 264),
    }),
    ("kronecker: to int32, or FP4 on the A5", "kronecker", {"dst_dtype": FP4}),
    ("kronecker: to int32, or FP4 on the A5", "kronecker", {}, "a5"),
    ("block_quant: FP8 on the A5", "block_quant", {}, "a3"),
    ("block_quant: a 16-bit matrix", "block_quant", {"x": ones(float32, 4, 128)}),
    ("matmul: FP8 blocks are [1, 128, 128]", "block matmul", {"group_sizes": [1, 1, 128]}),
    ("blocks: a scale for each", "block matmul", {"scale": ones(float32, 130, 2).T}),
    ("blocks: scales lie as the weight does", "block matmul", {"scale": ones(float32, 2, 2)}),
    ("kronecker: at most 32768 tokens", "kronecker", {"x": ones(float16, 32769, 2, 8)}),
    ("mx_quant: A5", "mx_quant", {}, "a3"),
    ("mx_quant: float input", "mx_quant", {"input": ones(float32, 4, 16)}),
    ("mx_quant: to FP8 or FP4", "mx_quant", {"dst_type": int8}),
    ("mx_quant: FP8 rounds only by rint", "mx_quant", {"round_mode": "round"}),
    ("mx_quant: FP4 in pairs", "mx_quant", {"dst_type": FP4}),
    ("matmul: operands have 2 to 6 dimensions", "matmul", {"x1": ones(int8, 64)}),
    ("matmul: no operand is empty", "matmul", {"x1": ones(int8, 0, 64)}),
    ("matmul: last axes are at most 65535", "matmul", {"x2": ones(int8, 64, WIDE), "scale": ones(float32, 1)}),
    ("matmul: x1 is ND", "matmul", lambda: {"x1": nz(ones(int8, 16, 64))}),
    *(
        ("matmul: the types are a row of the chip's table", *case)
        for case in (
            ("matmul", {"x1": ones(float16, 4, 64), "x2": ones(float16, 64, 32)}),
            ("matmul", {"scale": ones(int64, 32) << 46, "output_dtype": bfloat16}),
            ("matmul", {"scale": ones(float16, 32), "pertoken_scale": ones(float32, 4)}),
            ("matmul", {"bias": ones(float16, 32)}),
            ("matmul", {"bias": ones(bfloat16, 32), "pertoken_scale": ones(float32, 4)}),
            ("matmul", {"pertoken_scale": ones(float32, 4), "bias": ones(float16, 32)}, "310p"),
            ("matmul", {"output_dtype": bfloat16}, "310p"),
            ("int4 matmul", {"pertoken_scale": ones(float32, 4), "bias": ones(float32, 32)}),
            ("int4 matmul", {}, "a5"),
        )
    ),
    ("matmul: int4 is contiguous, or x2 the transpose of that", "int4 matmul", {"x1": ones(int32, 8, 4).T}),
    ("matmul: the 310P's NZ weight is a transposed view", "matmul", lambda: {"x2": nz(ones(int8, 64, 32))}, "310p"),
    ("matmul: inner axes agree", "int4 matmul", {"x2": ones(int32, 8, 32)}),
    ("matmul: int4 outputs in multiples of 8", "int4 matmul", {"x2": ones(int32, 12, 8).T}),
    ("matmul: the scale is [1] or [N]", "matmul", {"scale": ones(float32, 1, 32)}),
    ("matmul: token scales are [M]", "matmul", {"pertoken_scale": ones(float32, 4, 1)}),
    ("matmul: the bias is [N]", "matmul", {"bias": ones(int32, 1, 32)}),
    ("matmul: 64-bit scales come from trans_quant_param", "matmul", {"scale": ones(int64, 32)}),
    ("mx matmul: A5", "mx matmul", {}, "a3"),
    ("mx matmul: the types", "mixed matmul", {"x2_dtype": None}),
    ("mx matmul: the group sizes", "mx matmul", {"group_sizes": [1, 1, 64]}),
    ("mx matmul: only FP4 by FP8 is NZ", "mixed matmul", {"x2": ones(uint8, 32, 32).T}),
    ("mx matmul: FP4 by FP8 has inputs in multiples of 64", "mixed matmul", lambda: {"x2": nz(ones(uint8, 32, 16)).T}),
    ("mx matmul: scales are [K/64, N, 2] and [M, K/64, 2]", "mx matmul", {"scale": ones(uint8, 32, 1, 2)}),
    ("mx matmul: a bfloat16 bias gives bfloat16", "mixed matmul", {
        "bias": ones(bfloat16, 1, 32), "output_dtype": float16,
    }),
    ("mx matmul: the bias", "mx matmul", {"bias": ones(bfloat16, 32)}),
    ("weight_quant: the chip has the types", "weight_quant", {"weight": ones(int32, 64, 4)}, "310p"),
    ("weight_quant: two matrices, not empty", "weight_quant", {"x": ones(float16, 2, 2, 64)}),
    ("weight_quant: contiguous or transposed", "weight_quant", {"x": ones(float16, 4, 128)[:, :64]}),
    ("weight_quant: NZ only in graph mode", "weight_quant", lambda: {"weight": nz(ones(int8, 64, 32))}),
    ("weight_quant: inner axes agree", "weight_quant", {"x": ones(float16, 4, 32)}),
    ("weight_quant: K and N are at most 65535", "weight_quant", {"weight": ones(int32, 64, WIDE // 8)}),
    ("weight_quant: a group is a multiple of 32 below K", "weight_quant", {"antiquant_group_size": 16}),
    ("weight_quant: a group is a multiple of 32 below K", "weight_quant", {"antiquant_group_size": 64}),
    ("weight_quant: the scale has the input's type", "weight_quant", {"antiquant_scale": ones(float32, 32)}),
    ("weight_quant: the scale's shape", "weight_quant", {"antiquant_group_size": 32}),
    ("weight_quant: the offset is like the scale", "weight_quant", {"antiquant_offset": ones(float16, 1, 32)}),
    ("weight_quant: the bias is float16, or float32 for bfloat16", "weight_quant", {"bias": ones(float32, 32)}),
    ("weight_quant: the bias is contiguous [N]", "weight_quant", {"bias": ones(float16, 64)[::2]}),
    ("routing: the input's type", "routing", {"x": ones(bfloat16, 4, 8)}, "310p"),
    ("routing: int32 ids [M, k]", "routing", {"expert_idx": ones(int64, 4, 2)}),
    ("routing: the chip quantizes to the type", "routing", {"quant_mode": 1}, "310p"),
    ("routing: the chip quantizes to the type", "routing", {"quant_mode": 3}),
    ("routing: a range within at most 10240 experts", "routing", {"active_expert_range": [0, 3]}),
    ("routing: ids name experts", "routing", {"expert_idx": ones(int32, 4, 2) * 2}),
    ("finalize: not on the 310P", "finalize", {}, "310p"),
    ("finalize: a float matrix", "finalize", {"expanded_permuted_rows": ones(int8, 4, 8)}),
    ("finalize: weights [M, k] have the rows' type", "finalize", {"scales": ones(float32, 2, 2)}),
    ("finalize: an int32 index for each row", "finalize", {"expanded_src_to_dst_row": ones(int64, 4)}),
    ("finalize: indices name rows", "finalize", {"expanded_src_to_dst_row": -ones(int32, 4)}),
    ("finalize: int32 ids", "finalize", {"export_for_source_row": ones(int64, 2, 2)}),
    ("groups: int64, one for each expert", "grouped", {"group_list": sizes(1, 3, dtype=int32)}),
    ("groups: at most 1024", "float grouped", {
        "weight": [ones(float16, 1025, 64, 1)], "group_list": ones(int64, 1025),
    }),
    ("groups: more than one count", "float grouped", {"weight": [ones(float16, 1, 64, 32)], "group_list": sizes(4)}),
    ("groups: no size is negative", "grouped", {"group_list": sizes(5, 4), "group_list_type": 0}),
    ("groups: cover all rows", "grouped", {"group_list": sizes(1, 2)}),
    ("grouped: one output, grouped by rows", "grouped", {"group_type": 2}),
    ("grouped: a matrix by a stack", "grouped", {"weight": [ones(int8, 64, 32)]}),
    ("grouped: x is not transposed", "grouped", {"x": [ones(int8, 64, 4).T]}),
    *(
        ("grouped: the types are a row of the chip's table", *case)
        for case in (
            ("grouped", {"output_dtype": bfloat16}),
            ("grouped", {"bias": [ones(float32, 2, 32)]}),
            ("grouped", {}, "310p"),
            ("int4 grouped", {"bias": None}),
            ("float grouped", {"weight": [ones(int8, 2, 64, 32)], "antiquant_scale": [ones(float16, 2, 32)]}),
        )
    ),
    ("grouped: int4 by int4 is NZ", "int4 grouped", {"x": [ones(int32, 4, 8)], "bias": None}),
    ("grouped: only integer products are NZ", "float grouped", lambda: {"weight": [nz(ones(float16, 2, 64, 32))]}),
    ("grouped: inner axes agree", "grouped", {"x": [ones(int8, 4, 32)]}),
    ("grouped: last axes are below 65536", "int4 grouped", {
        "x": [ones(int8, 4, 1)], "weight": [ones(int32, 2, 1, 8192)],
    }),
    ("grouped: the 310P's outputs are in multiples of 16", "float grouped", {
        "weight": [ones(float16, 2, 64, 8)],
    }, "310p"),
    ("grouped: token scales are [M]", "grouped", {"per_token_scale": [ones(float32, 4, 1)]}),
    ("grouped: scales are [E, N], or [E, whole groups, N] for int4 weights", "grouped", {
        "scale": [ones(float32, 2, 2, 32)],
    }),
    ("grouped: scales are [E, N], or [E, whole groups, N] for int4 weights", "int4 grouped", {
        "scale": [ones(int64, 2, 3, 32)],
    }),
    ("grouped: the assist term is [E, N]", "int4 grouped", {"bias": [ones(float32, 2, 32, 16)]}),
    ("grouped: int8 by int4 reads the list as counts", "int4 grouped", {
        "group_list": sizes(1, 4), "group_list_type": 0,
    }),
    ("grouped: int8 by int4 has at most 18432 inputs", "int4 grouped", {
        "x": [ones(int8, 4, 18688)], "weight": [ones(int32, 2, 18688, 4)],
    }),
    ("grouped mx: FP4 by wider types has antiquant scales", "mixed grouped", {"weight_dtype": None}),
    ("grouped mx: exponents are named, and the output has 16 bits", "mx grouped", {"scale_dtype": None}),
    ("grouped mx: x_dtype names only FP4", "mixed grouped", {"x_dtype": FP8}),
    ("grouped mx: A5", "mx grouped", {}, "a3"),
    ("grouped mx: the types", "mx grouped", {"weight": [ones(int8, 2, 128, 64).mT]}),
    ("grouped mx: inner axes agree", "mx grouped", {"x": [ones(FP8, 4, 32)]}),
    ("grouped mx: FP4 by wider types is NZ in multiples of 64, transposed only for FP8", "mixed grouped", {
        "weight": [ones(uint8, 2, 128, 32).mT],
    }),
    ("grouped mx: the scales' shapes", "mx grouped", {"per_token_scale": [ones(uint8, 4, 2)]}),
    ("grouped mx: scales lie as the weight does", "mx grouped", {
        "x": [ones(FP8, 4, 128)], "weight": [ones(FP8, 2, 128, 128).mT], "scale": [ones(uint8, 2, 2, 128, 2)],
        "per_token_scale": [ones(uint8, 4, 2, 2)],
    }),
    ("grouped_dequant: the 310P", "grouped_dequant", {}, "a2"),
    ("grouped_dequant: the types", "grouped_dequant", {"weight_scale": ones(float16, 2, 32)}),
    ("grouped_dequant: [M, K] by [E, N, K], with scales [E, N]", "grouped_dequant", {
        "quantized_weight": ones(int8, 2, 64, 32),
    }),
    ("grouped_dequant: N and K are multiples of 16", "grouped_dequant", {
        "x": ones(float16, 4, 8), "quantized_weight": ones(int8, 2, 32, 8),
    }),
    ("fused mx: MX out, and exponents are named", "mx fused", {"quant_dtype": FP4}),
    ("fused mx: N is a multiple of 128", "mx fused", {
        "weight": [ones(FP8, 2, 64, 64).mT], "weight_scale": [ones(uint8, 2, 1, 64, 2)],
    }),
    ("fused: the chip has it", "fused", {}, "310p"),
    ("fused: the types", "fused", {"weight_scale": [ones(int64, 2, 32)]}),
    ("fused: token scales are float32 [M]", "fused", {"x_scale": ones(float16, 4)}),
    ("fused: int8 weights are NZ, but ND on the A5", "fused", {"weight": [ones(int8, 2, 64, 32)]}),
    ("fused: int8 weights are NZ, but ND on the A5", "fused", {}, "a5"),
    ("fused: inner axes agree", "fused", {"x": ones(int8, 4, 32)}),
    ("fused: N is at most 10240", "fused", lambda: {"weight": [nz(ones(int8, 2, 64, 10272))]}),
    ("fused: K is below 65536, or 20000 for int4", "fused", {
        "x": ones(int8, 4, 20000), "weight": [ones(int32, 2, 20000, 4)], "weight_scale": [ones(int64, 2, 32)],
    }),
    ("fused: scales are [E, N]", "fused", {"weight_scale": [ones(float32, 2, 1, 32)]}),
    ("fused: int4 alone has an assist term, float32 [E, N]", "fused", {"weight_assist_matrix": [ones(float32, 2, 32)]}),
    ("swiglu: on the 310P, no bfloat16, and rows of whole 64 bytes", "swiglu", {}, "310p"),
    ("swiglu: contiguous floats, not empty", "swiglu", {"self": ones(float16, 8, 4).T}),
    ("swiglu: an even last axis", "swiglu", {"self": ones(float16, 4, 7)}),
    ("swiglu_quant: not on the 310P", "swiglu_quant", {}, "310p"),
    ("swiglu_quant: a 16-bit matrix, unless it has scales", "swiglu_quant", {"x": ones(int32, 4, 8)}),
    ("swiglu_quant: an even last axis", "swiglu_quant", {"x": ones(float16, 4, 7)}),
    ("swiglu_quant: dynamic, unless it has scales", "swiglu_quant", {"quant_mode": 0}),
]  # fmt: skip


def call(form, **changes):
    name, arguments = calls()[form]
    operator, arguments = getattr(npu, name).default, arguments | changes
    return operator(*[arguments.pop("self")] if "self" in arguments else (), **arguments)


def start(chip, arch):
    chip(arch).config.allow_internal_format = True


def test_every_rule_has_a_case():
    files = (Path(__file__).with_name(name).read_text() for name in ("operators.py", "emulator.py"))
    nodes = [node for text in files for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)]
    assert {node.args[0].value for node in nodes if getattr(node.func, "attr", "") == "require"} == {
        c[0] for c in CASES
    }


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_a_call_that_breaks_a_rule_is_refused(chip, case):
    rule, form, changes, *arch = case
    start(chip, "a5" if form.startswith(("mx", "mixed", "block")) else "310p" if form == "grouped_dequant" else "a2")
    call(form)
    if arch:
        start(chip, *arch)
    with pytest.raises(Violation) as raised:
        call(form, **changes() if callable(changes) else changes)
    assert str(raised.value) == rule


def test_an_argument_that_is_not_emulated_is_not_ignored(chip):
    start(chip, "a2")
    with pytest.raises(NotImplementedError, match="smooth_scales"):
        call("dynamic_quant", smooth_scales=ones(float16, 12))


def test_a_result_unlike_the_meta_functions_is_caught(chip, monkeypatch):
    start(chip, "a2")
    monkeypatch.setitem(OPERATORS, "npu_swiglu", (lambda npu, a: a.self.clone(), ()))
    with pytest.raises(AssertionError, match="its meta function"):
        call("swiglu")


def test_casts_need_the_internal_format_and_hide_the_values_on_an_a5(chip):
    device, codes = chip("a5"), torch.arange(64, dtype=int8).view(2, 32)
    assert not device.tiled_as(nz(codes))
    device.config.allow_internal_format = True
    assert not torch.equal(nz(codes)[0], codes[0])
    assert torch.equal(npu.npu_format_cast(nz(codes), 2), codes)


def test_the_formulas_on_numbers_worked_by_hand(chip):
    start(chip, "a2")

    def half(*values):
        return torch.tensor([values], dtype=float16)

    assert npu.npu_quantize(half(1.25, 0.75, 100), half(2)[0], half(1)[0], torch.qint8, -1, False).tolist() == [
        [4, 2, 127]
    ]
    codes, scale = npu.npu_dynamic_quant(half(14, -2, 5, 0, 0, 0, 0, -14), dst_type=torch.quint4x2)
    assert (codes.item() & 0xFFFFFFFF, scale.item()) == (0x900002F7, 2)
    assert npu.npu_trans_quant_param(torch.tensor([1 + 2**-10 + 2**-11])).item() == 1 << 46 | 0x3F802000
    y = call("weight_quant", antiquant_scale=ones(float16, 32) / 2, antiquant_offset=ones(float16, 32) * 2)
    assert y.unique().item() == 64 * (1 + 2) / 2
    assert call("matmul", scale=ones(float32, 32) / 2, bias=ones(int32, 32) * 6).unique().item() == (64 + 6) / 2
    y = call("matmul", scale=ones(float32, 32) / 2, bias=ones(float32, 32) * 6, output_dtype=bfloat16)
    assert y.unique().item() == 64 / 2 + 6
    one = ones(float32, 2, 1, 32).view(int32).long()  # by int4 weights, each input is 8 short without the assist term
    assert call("int4 grouped", scale=[one], bias=[ones(float32, 2, 32) * 0])[0][0, 0] == 64 * (1 - 8)
    assert call("int4 grouped", scale=[one], bias=[ones(float32, 2, 32) * 8 * 64])[0][0, 0] == 64
    x, ids = half(10, 20, 30).T.contiguous(), torch.tensor([[1, 0], [0, 2], [2, 1]], dtype=int32)
    rows, places, counts, _ = call("routing", x=x, expert_idx=ids, expert_num=3, active_expert_range=[0, 2])
    assert (rows[:4, 0].tolist(), places.tolist(), counts.tolist()) == ([10, 20, 10, 30], [2, 0, 1, -1, -1, 3], [2, 2])

    start(chip, "a5")
    codes, exponents = npu.npu_dynamic_mx_quant(half(14, -5, 0.5, 3), dst_type=FP4, round_mode="round")
    assert (codes.tolist(), exponents.tolist()) == ([[0xD7, 0x31]], [[[128, 0]]])
    codes, exponents = npu.npu_dynamic_mx_quant(half(1.9, 17 / 256, 19 / 256), dst_type=FP8)
    assert (codes.float().tolist(), exponents.tolist()) == ([[448, 16, 20]], [[[119, 0]]])
    assert call("mx grouped", scale=[ones(uint8, 2, 1, 128, 2) * 254])[0].unique().item() == 64 * 2.0 ** (127 - 126)
    codes, scales = npu.npu_dynamic_block_quant(torch.cat([half(896, 34)] * 64 + [half(7)], 1), dst_type=FP8)
    assert (codes[0, -3:].float().tolist(), scales.tolist()) == ([448, 16, 448], [[2, 1 / 64]])
    y = call("block matmul", scale=torch.tensor([[1.0, 2], [4, 8]]).T)
    assert (y[0, 127], y[0, 128]) == (128 * (1 + 2), 128 * (4 + 8))

    start(chip, "310p")
    y = call("grouped_dequant", weight_scale=torch.tensor([[1.0], [3]]).repeat(1, 32))
    assert y[:, 0].tolist() == [64, 192, 192, 192]
