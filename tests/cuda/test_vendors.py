"""Each vendor's GEMM is called where it should be, with arguments that obey its rules and give the right values."""

import ast
import inspect
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from mixedq.backends.samples import as_exported, random_inputs, random_weight
from tests.cuda.layers import LIMITS, SCHEMES, assert_same_weight, linear, linear_error
from tests.cuda.vendors import Vendors, _scaled_mm, on_fake_cuda

VLLM = Path(__file__).parents[2] / ".venvs/vllm"
TORCH_MX, OURS = "scaled_mm_mx", "triton"
CASES = [  # scheme, with coarse scales, GPU, package, kernel disabled, kernel, call
    ("FP8_STATIC", True, "sm90", "", "", "scaled_mm", "tensor"),
    ("FP8_STATIC", False, "sm89", "", "", "scaled_mm", "rows"),
    ("FP8_DYNAMIC", False, "sm100", "", "", "scaled_mm", "rows"),
    ("W4A8_AWQ", True, "sm90", "", "", "scaled_mm", "tensor"),
    ("FP8_BLOCK", True, "sm90", "", "", "scaled_mm_blocks", "blocks"),
    ("FP8_BLOCK", False, "sm90", "", "", "scaled_mm_blocks", None),
    ("NVFP4", True, "sm100", "", "", TORCH_MX, "nvfp4"),
    ("NVFP4", False, "sm120", "", "", TORCH_MX, "nvfp4"),
    ("MXFP8", False, "sm100", "", "", TORCH_MX, "mxfp8"),
    ("mx-down", False, "sm100", "", "", TORCH_MX, "mxfp4"),
    ("NVFP4", False, "sm100", "vllm", TORCH_MX, "cutlass_fp4", "cutlass_fp4"),
    ("NVFP4", True, "sm100", "tensorrt_llm", TORCH_MX, "trtllm_fp4", "trtllm"),
    ("W8A8_DYNAMIC", False, "sm90", "vllm", "", "cutlass", "cutlass"),
    ("static-zero", False, "sm80", "vllm", "", "cutlass", "cutlass_azp"),
    ("W8A8_STATIC", False, "sm80", "sgl_kernel", "", "sgl_cutlass", "sgl"),
]


@pytest.mark.parametrize(("name", "coarse", "arch", "package", "disabled", "kernel", "call"), CASES)
def test_calls(emulate, monkeypatch, name, coarse, arch, package, disabled, kernel, call):
    monkeypatch.setenv("MIXEDQ_DISABLE_KERNELS", disabled)
    backend, weight = emulate(arch, [package]), random_weight(SCHEMES[name], 256, 328, bias=True)
    weight, dtype = as_exported(weight) if coarse else weight, torch.float16 if arch == "sm89" else torch.bfloat16
    layer = linear(backend, weight, dtype)
    assert layer.kernel.name == kernel
    assert linear_error(layer, weight, 7) < LIMITS[dtype]
    assert backend.calls == ([call] if call else [])
    assert linear_error(layer, weight, 1, as_float=True) < LIMITS[dtype]
    assert_same_weight(layer.kernel.unpack(layer.problem, layer.tensors), replace(weight, bias=None))


@pytest.mark.parametrize(("arch", "name"), [("sm90", "FP8_DYNAMIC"), ("sm100", "MXFP8")])
def test_a_slice_of_a_fused_layer_s_bias(emulate, arch, name):
    backend, weight = emulate(arch), random_weight(SCHEMES[name], 32, 128, bias=True)
    weight = replace(weight, bias=torch.cat([torch.ones(1), weight.bias]).bfloat16()[1:])
    assert linear_error(linear(backend, weight), weight, 7) < LIMITS[torch.bfloat16] and backend.calls


@pytest.mark.parametrize("tokens", [7, 8])
def test_block_codes_from_elsewhere(emulate, tokens):
    backend = emulate("sm90")
    layer, x = (
        linear(backend, as_exported(random_weight(SCHEMES["FP8_BLOCK"], 128, 256))),
        random_inputs(tokens, 256, torch.bfloat16),
    )
    got = layer.multiply_codes(*layer.quantize(x), None, x.dtype)
    assert len(backend.calls) == (tokens % 4 == 0)
    torch.testing.assert_close(got, layer(x))


def test_negative_block_scales_leave_blackwell_s_gemm(emulate):
    backend, weight = emulate("sm100"), random_weight(SCHEMES["NVFP4"], 32, 128)
    weight = replace(weight, scales=(-weight.scales.float()).to(weight.scales.dtype))
    layer = backend.create_weights(weight.scheme, 32, 128, torch.bfloat16)
    backend.process(layer, weight)
    assert layer.kernel.name == OURS and linear_error(layer, weight, 1) < LIMITS[torch.bfloat16]


def marlin_layer(emulate, monkeypatch, group):
    monkeypatch.setenv("MIXEDQ_DISABLE_KERNELS", OURS)
    weight = random_weight(SCHEMES["W4A16"].with_weight(group=group), 192, 256, bias=True)
    return linear(emulate("sm80", ["vllm"], proves=True), weight), weight


@pytest.mark.parametrize("group", [32, 128])
def test_marlin(emulate, monkeypatch, group):
    layer, weight = marlin_layer(emulate, monkeypatch, group)
    assert layer.kernel.name == "marlin" and linear_error(layer, weight, 3) < LIMITS[torch.bfloat16]
    assert_same_weight(layer.kernel.unpack(layer.problem, layer.tensors), replace(weight, bias=None))


def test_fake_cuda_tensors_notice_a_wrong_layout():
    a, one = torch.zeros(32, 32).to(torch.float8_e4m3fn), torch.ones(())
    with pytest.raises(RuntimeError, match="col_major"):
        on_fake_cuda(_scaled_mm, a, a, one, one, out_dtype=torch.bfloat16)


needs_vllm = pytest.mark.skipif(not VLLM.exists(), reason="needs the environment of the engine tests")


@needs_vllm
@pytest.mark.parametrize("name", ["cutlass_scaled_mm", "cutlass_scaled_mm_azp", "cutlass_scaled_fp4_mm", "marlin_gemm"])
def test_the_stand_ins_have_vllm_s_parameters(name):
    (source,) = VLLM.glob("lib/*/site-packages/vllm/_custom_ops.py")
    (function,) = (node for node in ast.parse(source.read_text()).body if getattr(node, "name", "") == name)
    assert [arg.arg for arg in function.args.args] == list(inspect.signature(getattr(Vendors(90), name)).parameters)


@needs_vllm
@pytest.mark.full
def test_marlin_s_layout_is_vllm_s_own(emulate, monkeypatch, tmp_path):
    layer, weight = marlin_layer(emulate, monkeypatch, 64)
    torch.save(
        (weight.codes.T + 8, weight.scales.T, layer.tensors["codes"], layer.tensors["scales"]), tmp_path / "both"
    )
    script = """if True:
        import sys, torch
        from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_test as tools
        codes, scales, our_codes, our_scales = torch.load(sys.argv[1])
        assert torch.equal(tools.marlin_weights(codes, 256, 192, 4, tools.get_weight_perm(4)), our_codes)
        assert torch.equal(marlin_utils.marlin_permute_scales(scales, 256, 192, 64), our_scales)
    """
    subprocess.run([VLLM / "bin/python", "-c", script, tmp_path / "both"], check=True)
