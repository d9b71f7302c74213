"""The instruction sets that kernels are generated for."""

from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class Isa:
    """A tile of `rows` tokens by `vectors` registers of outputs fills the register file."""

    name: str
    features: tuple[str, ...]  # as LLVM spells them
    lanes: int  # 32-bit lanes in a register
    vectors: int
    fallback: str | None  # the next best set that every such processor has
    byte_dot: str | None = None  # adds four byte products to each lane
    lookup: str | None = None  # picks bytes from a table of 16
    bfloat16_dot: str | None = None
    rows: int = 6

    @property
    def panel(self) -> int:
        """The outputs that one tile computes."""
        return self.lanes * self.vectors

    @property
    def signed_dot(self) -> bool:
        """Arm multiplies signed bytes by signed ones, and x86 unsigned by signed."""
        return self.name == "neon_dot"

    @property
    def is_portable(self) -> bool:
        return not self.features


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
_DOT_512, _LOOKUP_512, _LOOKUP_256 = "x86.avx512.vpdpbusd.512", "x86.avx512.pshuf.b.512", "x86.avx2.pshuf.b"
_BFLOAT16_512 = "x86.avx512bf16.dpbf16ps.512"

_BEST_FIRST = (
    Isa("avx512", (*_AVX512, "avx512bf16"), 16, 4, "avx2", _DOT_512, _LOOKUP_512, _BFLOAT16_512),
    Isa("avx512_vnni", _AVX512, 16, 4, "avx2", _DOT_512, _LOOKUP_512),
    Isa("avx_vnni", (*_AVX2, "avxvnni"), 8, 2, "avx2", "x86.avx512.vpdpbusd.256", _LOOKUP_256),
    Isa("avx2", _AVX2, 8, 2, "portable", lookup=_LOOKUP_256),
    Isa("neon_dot", ("dotprod",), 4, 4, "portable", "aarch64.neon.sdot.v4i32.v16i8", "aarch64.neon.tbl1.v16i8"),
    Isa("portable", (), 4, 2, None),
)
ISAS = {isa.name: isa for isa in _BEST_FIRST}


def host_features() -> str:
    """What Numba compiles for. LLVM ends the process on any other instruction, so none is ever just tried."""
    from numba.core import codegen, config

    return codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


@cache
def host_isas() -> list[Isa]:
    present = set(host_features().split(","))
    return [isa for isa in _BEST_FIRST if all(f"+{feature}" in present for feature in isa.features)]
