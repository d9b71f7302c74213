"""Compiling what a layer launches, for a GPU that is not there, and reading the machine code."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from types import SimpleNamespace
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import jit


@cache
def _read(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        folder = {"PATH": tool.rpartition("/")[0]}  # where it finds nvdisasm
        return subprocess.check_output([tool, option, file.name], text=True, env=folder, stderr=subprocess.DEVNULL)


@dataclass
class Compiled:
    kernel: object

    def __str__(self):
        shapes = (str(value) for value in self.kernel.src.constants.values() if hasattr(value, "stages"))
        return " ".join([self.name, *shapes])

    @property
    def name(self):
        return self.kernel.name

    @property
    def shared(self):
        return self.kernel.metadata.shared

    @cached_property
    def resources(self):
        return {name: int(value) for name, value in re.findall(r"([A-Z]+):(\d+)", _read(self.kernel, "-res-usage"))}

    @cached_property
    def code(self):
        """Each instruction's address and text, without its predicate."""
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?(.*?)\s*;", _read(self.kernel, "-sass"))
        return [(int(address, 16), text) for address, text in lines]

    @property
    def main_loop(self):
        """The instructions of the shortest loop that multiplies."""
        jumps = [(int(m[1], 16), end) for end, text in self.code if (m := re.match(r"BRA.* 0x([0-9a-f]+)", text))]
        loops = [[text for at, text in self.code if start <= at <= end] for start, end in jumps]
        return min((loop for loop in loops if any("MMA" in name for name in loop)), key=len)


@contextmanager
def compiling(capability):
    """Launches compile instead of running, with the specializations that real arguments give. Yields the kernels."""
    device = SimpleNamespace(
        get_current_device=lambda: f"sm{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    kernels, run = [], jit.JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernels.append(Compiled(run(self, *arguments, warmup=True, **options)))

    with (
        patch.object(jit, "driver", SimpleNamespace(active=device)),
        patch.object(jit.JITFunction, "run", compile_only),
    ):
        yield kernels
