"""The shipped settings compile for each generation, use its tensor cores, fit its shared memory and do not spill."""

from itertools import product

import pytest
import torch

from mixedq.backends.cuda import CudaBackend, launches, table
from mixedq.backends.cuda.blackwell import Microscaled
from mixedq.backends.cuda.linear import Step, TritonLinear
from mixedq.backends.samples import random_expert, random_weight
from mixedq.schemes import FLOAT, MoEScheme
from tests.cuda.compiler import compiling
from tests.cuda.layers import SCHEMES, W4A16

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}  # for one block
WARP_CORES = {"wide": "HMMA", "int8": "IMMA", "e4m3": "QMMA"}
CORES = {
    80: WARP_CORES,
    89: WARP_CORES,
    90: {"wide": "HGMMA", "int8": "IGMMA", "e4m3": "QGMMA"},
    100: {"wide": "UTCHMMA", "int8": ("UTCIMMA", "IMMA"), "e4m3": "UTCQMMA"},
    120: WARP_CORES,
}
ALL = SCHEMES | {"FLOAT": FLOAT, "g16-zeros": W4A16.with_weight(group=16, scale=FP32, zero=FP32)}


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def assert_sound(kernels, capability, form, dtype):
    assert kernels
    for kernel in kernels:
        assert kernel.shared <= SHARED_MEMORY[capability], f"{kernel} is too large"
        assert kernel.resources["STACK"] == kernel.resources["LOCAL"] == 0, f"{kernel} spills"
        assert "cvt.rz.f16" not in kernel.kernel.asm["ptx"], f"{kernel} rounds twice"
        if kernel.name == "gemm":
            loop, cores = (
                kernel.main_loop,
                "HMMA" if dtype == FP32 and form.dot == "wide" else CORES[capability][form.dot],
            )
            assert any(name.startswith(cores) for name in loop), f"{kernel} has no {cores}"
            assert any(name.startswith("LDGSTS") for name in loop), f"{kernel} prefetches nothing"
            if capability != 100 and form.family.startswith("w") and dtype != FP32 and not form.reround:
                assert not any(name.startswith("STS") and ".U8" not in name for name in loop), (
                    f"{kernel} decodes through shared memory"
                )
            if capability == 90 and form.family != "general" and cores != "HMMA":
                assert not [name for name in loop if name.startswith("LDG.")], f"{kernel} waits for memory"
                assert sum(name.startswith("WARPGROUP.DEPBAR") and name.endswith(" 0x0") for name in loop) <= 2, (
                    f"{kernel} serializes its MMAs"
                )


def compile_linear(capability, name, dtype, rows=slice(None), as_float=False, kernel=None, outputs=256, inputs=4096):
    weight, kernel = random_weight(ALL[name], outputs, inputs), kernel or TritonLinear()
    problem = CudaBackend(f"sm{capability}").create_weights(weight.scheme, outputs, inputs, dtype).problem
    tensors = {key: tensor.to("meta") for key, tensor in kernel.pack(problem, weight).items()}
    form = kernel.form(problem).on_floats() if as_float else kernel.form(problem)
    for tile in kernel.tiles(problem, form)[rows]:
        with compiling(capability) as kernels:
            step = Step(problem, form, tile, tensors, None, dtype)
            kernel.multiply(step, empty(tile.tokens, inputs, dtype=dtype), as_float)
        assert_sound(kernels, capability, form, dtype)


def compile_experts(capability, name, dtype, rows=slice(None)):
    expert = random_expert(MoEScheme(*[ALL[name]] * 3), 512, 256, bias=name == "W4A16_MXFP4")
    layer = CudaBackend(f"sm{capability}").create_moe_weights(expert.scheme, 16, 512, 256, dtype)
    kernel, problem = layer.kernel, layer.problem
    tensors = {key: empty(16, *t.shape, dtype=t.dtype) for key, t in kernel.pack(problem, expert).items()}
    tiles = table.launch_table(problem.target)[kernel.family(problem)]
    for tile, tokens in [(tiles[0], 1), *((tile, 2 * tile.tokens) for tile in tiles)][rows]:
        with compiling(capability) as kernels:
            routing = empty(tokens, 8, dtype=torch.int32), empty(tokens, 8, dtype=FP32)
            kernel.mix(problem, tile, empty(tokens, 512, dtype=dtype), *routing, tensors, False)
        assert_sound(kernels, capability, TritonLinear().form(problem.projections["up"]), dtype)


# A scheme for each family of the table; then those that add other kinds of weight and of rounding.
FAMILIES = ["static-zero", "FP8_BLOCK", "w4a8-channel", "NVFP4", "MXFP8"]
DENSE = [(capability, name) for capability in (90, 80, 100, 89) for name in (*FAMILIES, "FP8_STATIC", "awq", "g20")]
DENSE += [(90, name) for name in ("range", "rotated", "W8A16", "W4A8_AWQ", "W4A4_DYNAMIC", "g16-zeros", "mx-down")]
GROUP_SUMS = [(80, "w4a8-g128"), (89, "W4A8_DYNAMIC"), (89, "W4A4_DYNAMIC"), (90, "w4a8-g128"), (90, "w8a8-g256")]
DENSE += [*GROUP_SUMS, (89, "W4A8_AWQ")]
FIRST, LAST, LARGEST = slice(1), slice(-1, None), slice(-2, None)
SPREAD = [
    (80, "W4A16", FIRST), (80, "FP8_STATIC", LARGEST), (80, "W8A8_DYNAMIC", LAST), (89, "FP8_BLOCK", LAST),
    (90, "W4A16", FIRST), (90, "NVFP4", LARGEST), (90, "FP8_DYNAMIC", FIRST), (90, "FP8_BLOCK", FIRST),
    (90, "rotated", LAST), (90, "w4a8-channel", FIRST), (100, "FP8_DYNAMIC", FIRST), (100, "W4A16_MXFP4", LARGEST),
    (120, "FP8_DYNAMIC", LAST), (89, "W4A4_DYNAMIC", LAST), (90, "w4a8-g128", LAST),
]  # fmt: skip


@pytest.mark.parametrize(("capability", "name", "rows"), SPREAD, ids=str)
def test_a_spread_of_dense_layers(capability, name, rows):
    compile_linear(capability, name, BF16, rows)


@pytest.mark.parametrize(
    ("capability", "name", "rows"), [(80, "W4A16", FIRST), (90, "FP8_DYNAMIC", LAST), (100, "FP8_BLOCK", LAST)], ids=str
)
def test_a_spread_of_experts(capability, name, rows):
    compile_experts(capability, name, BF16, rows)


@pytest.mark.parametrize(
    "name", ["NVFP4", *(pytest.param(name, marks=pytest.mark.full) for name in ("MXFP4", "MXFP8"))]
)
def test_triton_s_part_in_blackwell_s_gemms(name):
    weight, kernel = random_weight(ALL[name], 256, 4096), Microscaled()
    problem = CudaBackend("sm100").create_weights(weight.scheme, 256, 4096, BF16).problem
    form = kernel.form(problem)
    with compiling(100) as kernels:
        launches.quantize(
            problem, empty(3, 4096, dtype=BF16), kernel.pack(problem, weight), form.dot, scale_layout="swizzled"
        )
    assert_sound(kernels, 100, form, BF16)
    compile_linear(100, name, BF16, FIRST, as_float=True, kernel=kernel)


def test_ragged_shapes_do_not_spill_in_the_largest_tile():
    compile_linear(90, "W4A16", FP16, slice(-2, -1), outputs=37, inputs=200)


@pytest.mark.full
@pytest.mark.parametrize(("capability", "name"), DENSE)
def test_every_dense_layer(capability, name):
    compile_linear(capability, name, BF16)


@pytest.mark.full
@pytest.mark.parametrize(("capability", "name"), [*product((90, 80, 100, 89), (*FAMILIES, "FLOAT")), *GROUP_SUMS[:4]])
def test_every_family_of_experts(capability, name):
    compile_experts(capability, name, BF16)


@pytest.mark.full
@pytest.mark.parametrize(("capability", "name"), [(80, "W8A8_STATIC"), (90, "awq"), (100, "NVFP4")])
def test_other_types_modes_and_shapes(capability, name):
    compile_linear(capability, name, FP16, outputs=37, inputs=200)
    compile_linear(capability, name, BF16, FIRST, outputs=1, inputs=1)
    compile_linear(capability, name, FP32, as_float=True)
    compile_linear(capability, name, BF16, as_float=True)
    compile_experts(capability, name, FP32, LAST)
