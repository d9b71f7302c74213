"""Stand-ins for the vendors' GEMMs. Each enforces its documented rules, and computes from the arguments alone.

torch's calls are also replayed on fake CUDA tensors, where torch's own checks of layout apply.
"""

import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.nn.functional import ScalingType, SwizzleType
from torch.utils._pytree import tree_map_only

HALVES = (torch.float16, torch.bfloat16)
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
_scaled_mm, _scaled_mm_v2 = torch._scaled_mm, functional.scaled_mm


def on_fake_cuda(function, *arguments, **options):
    def fake(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")

    with FakeTensorMode():
        arguments, options = tree_map_only(torch.Tensor, fake, (arguments, options))
        return function(*arguments, **options)


def values(rows):
    """[R, K] of any operand type; the first FP4 value of a byte is in its low half."""
    if rows.dtype not in (torch.uint8, torch.float4_e2m1fn_x2):
        return rows.double()
    pairs = rows.view(torch.uint8).long()
    return FP4[torch.stack([pairs % 16, pairs // 16], -1).flatten(1)]


def block_scaled(rows, scales, block):
    matrix = values(rows)
    r, c = torch.arange(len(matrix))[:, None], torch.arange(matrix.shape[1])[None, :] // block
    quads = -(-matrix.shape[1] // block // 4)
    assert scales.is_contiguous() and scales.numel() == -(-len(matrix) // 128) * quads * 512
    assert not scales.float().isnan().any(), "the padding is read too"
    return (
        matrix * scales.double().flatten()[(r // 128 * quads + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4]
    )


def finish(y, bias, dtype):
    assert dtype in HALVES
    assert bias is None or (bias.dtype == dtype and bias.shape == y.shape[1:] and bias.is_contiguous())
    assert bias is None or bias.data_ptr() % 16 == 0
    return (y if bias is None else y + bias).to(dtype)


def check_operands(a, b):
    assert a.is_contiguous() and b.T.is_contiguous() and a.dtype == b.dtype
    assert b.shape[0] % 16 == 0 and b.shape[1] % 16 == 0 and a.data_ptr() % 16 == 0 and b.data_ptr() % 16 == 0


def row_scaled(a, b, scale_a, scale_b):
    check_operands(a, b)
    assert all(scale.dtype == torch.float32 and scale.is_contiguous() for scale in (scale_a, scale_b))
    assert scale_a.numel() in (1, len(a)) and scale_b.numel() in (1, b.shape[1])
    return a.double() @ b.double() * scale_a.view(-1, 1) * scale_b.view(1, -1)


class Vendors:
    def __init__(self, capability):
        self.capability, self.calls = capability, []

    def torch_scaled_mm(self, a, b, scale_a, scale_b, bias=None, out_dtype=None, use_fast_accum=False):
        per_tensor = scale_a.dim() == scale_b.dim() == 0
        self.calls.append("tensor" if per_tensor else "rows")
        on_fake_cuda(_scaled_mm, a, b, scale_a, scale_b, bias=bias, out_dtype=out_dtype, use_fast_accum=use_fast_accum)
        assert self.capability >= 89 and a.dtype == torch.float8_e4m3fn
        assert per_tensor or (scale_a.shape, scale_b.shape) == ((len(a), 1), (1, b.shape[1]))
        return finish(row_scaled(a, b, scale_a, scale_b), bias, out_dtype)

    def scaled_mm(self, a, b, left, recipe, right, recipe_b, order=None, order_b=None, bias=None, output_dtype=None):
        check_operands(a, b)
        shown = a, b, left, recipe, right, recipe_b, order, order_b, bias, output_dtype
        if recipe == ScalingType.BlockWise1x128:
            self.calls.append("blocks")
            on_fake_cuda(_scaled_mm_v2, *shown)
            assert self.capability == 90 and recipe_b == ScalingType.BlockWise128x128 and len(a) % 4 == 0
            right = right[: left.shape[1]].repeat_interleave(128, 0).repeat_interleave(128, 1)
            return finish((a.double() * left.repeat_interleave(128, 1)) @ (b.double() * right), bias, output_dtype)
        assert (
            self.capability >= 100 and (recipe, order) == (recipe_b, order_b) and order[0] == SwizzleType.SWIZZLE_32_4_4
        )
        if recipe == [ScalingType.BlockWise1x16, ScalingType.TensorWise]:
            kind, block, alpha = "nvfp4", 16, left[1] * right[1]
        else:
            kind, block, alpha = "mxfp8" if a.dtype == torch.float8_e4m3fn else "mxfp4", 32, 1
        self.calls.append(kind)
        if kind == "mxfp4":  # torch's shape-only twin counts MXFP4's scales by bytes, unlike its CUDA code
            assert self.capability < 110 and a.dtype == torch.float4_e2m1fn_x2
            assert bias is None and output_dtype == torch.bfloat16
            shown = a.new_empty(len(a), 2 * a.shape[1]), b.new_empty(b.shape[1], 2 * len(b)).T, *shown[2:]
        on_fake_cuda(_scaled_mm_v2, *shown)
        return finish(
            block_scaled(a, left[0], block) @ block_scaled(b.T, right[0], block).T * alpha, bias, output_dtype
        )

    def cutlass_scaled_mm(self, a, b, scale_a, scale_b, out_dtype, bias=None):
        self.calls.append("cutlass")
        assert self.capability <= 90 and a.dtype == torch.int8
        return finish(row_scaled(a, b, scale_a, scale_b), bias, out_dtype)

    def cutlass_scaled_mm_azp(self, a, b, scale_a, scale_b, out_dtype, azp_adj, azp=None, bias=None):
        self.calls.append("cutlass_azp")
        assert azp_adj.dtype == azp.dtype == torch.int32 and azp.numel() == len(a) and azp_adj.numel() == b.shape[1]
        correction = (azp.view(-1, 1) * azp_adj).double() * scale_a.view(-1, 1) * scale_b.view(1, -1)
        return finish(row_scaled(a, b, scale_a, scale_b) - correction, bias, out_dtype)

    def int8_scaled_mm(self, mat_a, mat_b, scales_a, scales_b, out_dtype, bias=None):
        self.calls.append("sgl")
        assert mat_a.dtype == torch.int8 and (scales_a.numel(), scales_b.numel()) == (len(mat_a), mat_b.shape[1])
        return finish(row_scaled(mat_a, mat_b, scales_a, scales_b), bias, out_dtype)

    def cutlass_scaled_fp4_mm(self, a, b, block_scale_a, block_scale_b, alpha, out_dtype, bias=None):
        self.calls.append("cutlass_fp4")
        assert all(
            scales.dtype == torch.float8_e4m3fn and scales.dim() == 2 for scales in (block_scale_a, block_scale_b)
        )
        return self._fp4(a, b, block_scale_a, block_scale_b, alpha, out_dtype)

    def nvfp4_gemm(self, act_fp4, weight, act_sf, weight_scale, alpha, output_dtype):
        self.calls.append("trtllm")
        assert act_sf.dtype == weight_scale.dtype == torch.uint8
        scales = (table.view(torch.float8_e4m3fn) for table in (act_sf, weight_scale))
        return self._fp4(act_fp4, weight, *scales, alpha, output_dtype)

    def _fp4(self, a, b, scale_a, scale_b, alpha, dtype):
        check_operands(a, b.T)
        assert self.capability >= 100 and a.dtype == torch.uint8 and len(b) % 32 == 0
        assert alpha.dtype == torch.float32 and alpha.numel() == 1
        return finish(block_scaled(a, scale_a, 16) @ block_scaled(b, scale_b, 16).T * alpha, None, dtype)

    def marlin_gemm(
        self, a, c, b_q_weight, b_bias, b_scales, global_scale, b_zeros, workspace, b_q_type, size_m, size_n, size_k,
        use_atomic_add=False, use_fp32_reduce=False, is_zp_float=False,
    ):  # fmt: skip
        """A word holds what one thread gives two MMAs: outputs n and n + 8, at inputs k, k + 1, k + 8 and k + 9."""
        self.calls.append("marlin")
        assert b_q_type == "uint4b8" and a.shape == (size_m, size_k) and a.is_contiguous() and b_scales.dtype == a.dtype
        assert (
            b_q_weight.shape == (size_k // 16, size_n * 2) and b_q_weight.is_contiguous() and b_scales.is_contiguous()
        )
        assert size_n % 64 == 0 and workspace.dtype == torch.int32 and len(workspace) >= 148 and not workspace.any()
        k, n = torch.arange(size_k)[:, None], torch.arange(size_n)[None, :]
        words = b_q_weight[k // 16, n // 64 * 128 + (n % 8 * 4 + k % 8 // 2) * 4 + n % 64 // 16]
        codes = words >> 4 * (k % 2 * 4 + n % 16 // 8 * 2 + k % 16 // 8) & 15
        scales = b_scales[k // (size_k // len(b_scales)), n // 64 * 64 + n % 8 * 8 + n % 64 // 8]
        return finish(a.double() @ ((codes - 8) * scales.double()), b_bias, a.dtype)


@contextmanager
def standing_in(capability, packages=()):
    """Yields the list of the calls made. Only the named packages count as installed."""
    vendors = Vendors(capability)
    types = SimpleNamespace(scalar_types=SimpleNamespace(uint4b8="uint4b8"))
    modules = {"vllm._custom_ops": vendors, "vllm.scalar_type": types, "sgl_kernel": vendors, "tensorrt_llm": vendors}
    from mixedq.backends.cuda import libraries

    with ExitStack() as stack:
        stack.enter_context(patch.object(torch, "_scaled_mm", vendors.torch_scaled_mm))
        stack.enter_context(patch.object(functional, "scaled_mm", vendors.scaled_mm))
        stack.enter_context(patch.object(torch.ops, "trtllm", vendors, create=True))
        stack.enter_context(patch.object(libraries, "find_spec", lambda name: name in ("torch", *packages)))
        stack.callback(libraries.missing.cache_clear)
        libraries.missing.cache_clear()
        for name, module in modules.items():
            if name.partition(".")[0] in packages:
                sys.modules[name] = module
                stack.callback(sys.modules.pop, name)
        yield vendors.calls
