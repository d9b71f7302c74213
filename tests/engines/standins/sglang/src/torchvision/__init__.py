"""Import stand-in for torchvision, which SGLang imports even for text-only models."""

import enum
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from sglang_cpu_standins.placeholders import module_getattr

__version__ = "0.29.2+standin"

InterpolationMode = enum.Enum("InterpolationMode", "NEAREST NEAREST_EXACT BILINEAR BICUBIC BOX HAMMING LANCZOS")

_SUBMODULES = (  # parents come before their children
    "io",
    "ops",
    "ops.boxes",
    "transforms",
    "transforms.functional",
    "transforms.v2",
    "transforms.v2.functional",
    "transforms.v2.functional._geometry",
)


def _add_submodule(name: str) -> None:
    module = module_from_spec(ModuleSpec(name, loader=None, is_package=True))
    vars(module).update(InterpolationMode=InterpolationMode, __getattr__=module_getattr(name))
    sys.modules[name] = module
    parent, _, leaf = name.rpartition(".")
    setattr(sys.modules[parent], leaf, module)


for _name in _SUBMODULES:
    _add_submodule(f"{__name__}.{_name}")

# SGLang calls this one while it is being imported.
vars(sys.modules[f"{__name__}.transforms.v2.functional._geometry"]).update(
    _do_native_uint8_resize_on_cpu=lambda interpolation: False
)
