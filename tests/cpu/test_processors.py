"""Kernels for processors other than this one, and the threads that run them."""

import multiprocessing
import os
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from inspect import signature

import pytest
import torch
from llvmlite import binding, ir

from mixedq.backends.cpu import emit
from mixedq.backends.cpu.design import choose
from mixedq.backends.cpu.isa import ISAS, host_isas
from mixedq.backends.cpu.kernels import VectorLinear
from mixedq.backends.cpu.layout import Layout, Panels
from mixedq.backends.cpu.multiply import multiply
from mixedq.backends.cpu.prepare import prepare
from mixedq.backends.kernel import LinearProblem, Target
from mixedq.backends.samples import random_inputs, random_weight
from mixedq.layers import QuantizedLinear
from mixedq.recipe import parse_scheme
from tests.exported import relative_error

CHECK = """
import torch, mixedq
from mixedq.backends.samples import random_inputs, random_weight
from mixedq.layers import QuantizedLinear
from mixedq.recipe import parse_scheme
for name in ("W8A8", "MXFP4"):
    weight, x = random_weight(parse_scheme(name), 40, 192), random_inputs(7, 192, torch.float16)
    layer = QuantizedLinear.of(weight)
    torch.testing.assert_close(layer(x), weight.linear(x).half())
    print(mixedq.report(layer).layers[0].kernel)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize(
    ("cpu", "features", "kernel"), [("haswell", "+avx2,+fma,+f16c", "avx2"), ("x86-64", "", "portable")]
)
def test_older_processors_get_only_their_own_instructions(cpu, features, kernel):
    if ISAS[kernel] not in host_isas():
        pytest.skip(f"this processor has no {kernel}")
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    done = subprocess.run([sys.executable, "-c", CHECK], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == [kernel, kernel], done.stderr


def arm_assembly(generator, design):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    module, count = ir.Module(), len(signature(generator).parameters) - 2
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [emit.I64] * count), "kernel")
    code = emit.Code(ir.IRBuilder(function.append_basic_block()))
    generator(code, design, *(emit.Value(code, argument) for argument in function.args))
    code.builder.ret_void()
    machine = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine("neoverse-n1", opt=3)
    parsed = binding.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_assembly(parsed)


@pytest.mark.parametrize("name", ["W8A8", "W4A8", "MXFP4"])
def test_arm_kernels_compile_to_dot_products_that_stay_in_registers(name):
    design = choose(Layout(Panels(ISAS["neon_dot"], parse_scheme(name)), 64, 256), torch.float32, False)[0]
    assert "fdiv" in arm_assembly(prepare, design)
    loops = re.split(r"\n\.LBB", arm_assembly(multiply, design))
    largest = max(loops, key=lambda block: block.count("sdot"))
    assert largest.count("sdot") >= 24 * design.unroll // 4
    assert len(re.findall(r"st[rp]\s+q.*\[sp", largest)) <= 2


@pytest.mark.parametrize("name", ["W8A8", "W4A8", "W8A16", "NVFP4"])
def test_arm_kernels_are_right_with_their_two_instructions_spelled_out(name, monkeypatch):
    native_call = emit.Code.call

    def call(code, intrinsic, result, *arguments):
        if "sdot" in intrinsic:
            total, left, right = arguments
            products = left.to(emit.I32) * right.to(emit.I32)
            return sum((products.pick(range(start, 16, 4)) for start in range(4)), total)
        if "tbl1" in intrinsic:
            table, index = arguments
            picked = index
            for entry in range(16):
                picked = table.pick([entry] * 16).where(index.equals(entry), picked)
            return picked
        return native_call(code, intrinsic, result, *arguments)

    monkeypatch.setattr(emit.Code, "call", call)
    kernel = VectorLinear(replace(ISAS["neon_dot"], features=("spelled out",) if host_isas()[1:] else ()))
    weight, x = random_weight(parse_scheme(name), 37, 192), random_inputs(8, 192, torch.float32)
    problem = LinearProblem(weight.scheme, 37, 192, torch.float32, Target("cpu", "neon_dot"))
    got = kernel.bind(problem)(x, None, kernel.pack(problem, weight), False)
    assert relative_error(got, weight.linear(x)) < 1e-5


@pytest.fixture
def threaded():
    """A layer large enough to be shared among threads, an input, and one thread's result."""
    before = torch.get_num_threads()
    layer, x = (
        QuantizedLinear.of(random_weight(parse_scheme("W8A8"), 1000, 1024)),
        random_inputs(20, 1024, torch.float32),
    )
    torch.set_num_threads(1)
    want = layer(x)
    torch.set_num_threads(3)
    yield layer, x, want
    torch.set_num_threads(before)


def test_callers_on_several_threads_get_the_single_threaded_result(threaded):
    layer, x, want = threaded
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(lambda rows: layer(x[:rows]), range(1, 21)))
    assert all(torch.equal(result, want[: len(result)]) for result in results)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_does_not_wait_for_its_parents_threads(threaded):
    layer, x, want = threaded
    layer(x)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(int((layer(x).numpy() != want.numpy()).any()))
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
