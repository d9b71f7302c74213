"""What quantized numbers mean, in plain torch. Everything else is checked against this package."""

from mixedq.schemes.activations import quantize_activations, round_activations
from mixedq.schemes.experts import Expert, Gating, mix
from mixedq.schemes.numbers import E2M1, E4M3, INT4, INT8, Number
from mixedq.schemes.packing import pack_nibbles, unpack_bits
from mixedq.schemes.registry import FLOAT, linear_scheme, moe_scheme, register_scheme, registry
from mixedq.schemes.rounding import fit_rotation, quantize_weight
from mixedq.schemes.scheme import ActivationSpec, LinearScheme, MoEScheme, Rule, Transform, WeightSpec
from mixedq.schemes.weight import Weight

__all__ = [
    "E2M1", "E4M3", "FLOAT", "INT4", "INT8", "ActivationSpec", "Expert", "Gating", "LinearScheme",
    "MoEScheme", "Number", "Rule", "Transform", "Weight", "WeightSpec", "fit_rotation", "linear_scheme",
    "mix", "moe_scheme", "pack_nibbles", "quantize_activations", "quantize_weight", "register_scheme",
    "registry", "round_activations", "unpack_bits",
]  # fmt: skip
