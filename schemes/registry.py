"""The table of schemes. A new scheme is one row."""

from difflib import get_close_matches
from functools import cache
from importlib.metadata import entry_points

import torch

from mixedq.errors import MixedQError
from mixedq.schemes.numbers import E2M1, E4M3, INT4, INT8
from mixedq.schemes.scheme import ActivationSpec, LinearScheme, MoEScheme, Rule, WeightSpec

FLOAT = LinearScheme("FLOAT")

_INT4 = WeightSpec(INT4, 64, torch.bfloat16)
_NVFP4 = WeightSpec(E2M1, 16, torch.float8_e4m3fn)
_MXFP4 = WeightSpec(E2M1, 32, torch.float8_e8m0fnu)
_MXFP8_INPUT = ActivationSpec(E4M3, Rule.POWER_UP, 32)
_STATIC_FP8_INPUT = ActivationSpec(E4M3, Rule.STATIC)

_ROWS = (
    FLOAT,
    LinearScheme("W8A8_STATIC", WeightSpec(INT8), ActivationSpec(INT8, Rule.STATIC)),
    LinearScheme("W8A8_DYNAMIC", WeightSpec(INT8), ActivationSpec(INT8)),
    LinearScheme("W8A16", WeightSpec(INT8)),
    LinearScheme("W4A16", _INT4),
    LinearScheme("W4A8_DYNAMIC", _INT4, ActivationSpec(INT8)),
    LinearScheme("W4A4_DYNAMIC", _INT4, ActivationSpec(INT4, group=64)),
    LinearScheme("W4A8_AWQ", WeightSpec(INT4, 128, reround=E4M3), _STATIC_FP8_INPUT),
    LinearScheme("FP8_STATIC", WeightSpec(E4M3), _STATIC_FP8_INPUT),
    LinearScheme("FP8_DYNAMIC", WeightSpec(E4M3), ActivationSpec(E4M3)),
    LinearScheme("FP8_BLOCK", WeightSpec(E4M3, 128), ActivationSpec(E4M3, group=128)),
    LinearScheme("W8A16_FP8", WeightSpec(E4M3)),
    LinearScheme("NVFP4", _NVFP4, ActivationSpec(E2M1, Rule.TWO_LEVEL, 16)),
    LinearScheme("W4A16_NVFP4", _NVFP4),
    LinearScheme("W4A8_NVFP4_FP8", _NVFP4, _STATIC_FP8_INPUT),
    LinearScheme("MXFP8", WeightSpec(E4M3, 32, torch.float8_e8m0fnu), _MXFP8_INPUT),
    LinearScheme("MXFP4", _MXFP4, ActivationSpec(E2M1, Rule.POWER_UP, 32)),
    LinearScheme("W4A16_MXFP4", _MXFP4),
    LinearScheme("W4A8_MXFP", _MXFP4, _MXFP8_INPUT),
    LinearScheme("W4A8_MXFP4_FP8", _MXFP4, _STATIC_FP8_INPUT),
)


@cache
def registry() -> dict[str, LinearScheme]:
    """Every scheme by name, with those that other packages offer as `mixedq.schemes` entry points."""
    rows = (*_ROWS, *(entry.load() for entry in entry_points(group="mixedq.schemes")))
    return {row.name: row for row in rows}


def register_scheme(scheme: LinearScheme) -> LinearScheme:
    """Add a row in this process."""
    if registry().setdefault(scheme.name, scheme) != scheme:
        raise MixedQError(f"Another scheme is already called {scheme.name}. Choose a new name.")
    return scheme


def linear_scheme(name: str) -> LinearScheme:
    if name in registry():
        return registry()[name]
    guess = "".join(f" Did you mean {close}?" for close in get_close_matches(name, registry(), 1))
    raise MixedQError(f"Unknown scheme {name!r}.{guess} The schemes are {', '.join(registry())}.")


def moe_scheme(name: str) -> MoEScheme:
    """Gated experts with one scheme throughout."""
    return MoEScheme(*[linear_scheme(name)] * 3)
