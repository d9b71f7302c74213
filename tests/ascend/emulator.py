"""An Ascend chip on a CPU: `operators.py` under the real schemas, checked against the real meta functions.

While `emulate` is active, CPU tensors stand for the NPU's, and mixedq gives them the Ascend backend.
"""

import runpy
import sys
import weakref
from contextlib import contextmanager
from functools import cache, partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mixedq import backends
from tests.ascend.operators import FP4, OPERATORS

WHEELS = Path(__file__).parents[2] / ".venvs" / "ascend"
TORCH_NPU = WHEELS / "torch_npu-2.13.0" / "torch_npu"
SOC_VERSIONS = {"a2": 220, "a3": 250, "a5": 260, "310p": 200, "910a": 100}
TYPE_NUMBERS = {
    "uint8": 260, "int4": 285, "hifloat8": 290, "float8_e5m2": 291, "float8_e4m3fn": 292, "float8_e8m0fnu": 293,
    "float4_e2m1fn_x2": 296, "float4_e1m2fn_x2": 297,
}  # fmt: skip
WITHOUT_META = ("npu_format_cast", "npu_convert_weight_to_int4pack")
REFUSED_BY_META = {"grouped mx: x_dtype names only FP4", "mx matmul: the bias"}  # rules that the engines break
_active = []


class Violation(Exception):
    """A call that the device would refuse, or answer wrongly."""


class Device:
    def __init__(self, chip):
        self.chip, self.config = chip, SimpleNamespace(allow_internal_format=False)
        self.tolerated = set()  # rules that an engine's own code is known to break
        self.broken = set()  # those of them that it did
        self._tiled = weakref.WeakKeyDictionary()

    def require(self, rule, holds):
        if not holds:
            if rule not in self.tolerated:
                raise Violation(rule)
            self.broken.add(rule)

    def tile(self, tensor):
        """Mark the memory as NZ. Torch cannot read that on an A5, so there its bits are flipped too."""
        self._tiled[tensor.untyped_storage()] = tensor.dtype
        return self._flip(tensor)

    def tiled_as(self, tensor):
        return self._tiled.get(tensor.untyped_storage())

    def read(self, tensor):
        if not self.tiled_as(tensor):
            return tensor
        self.require("NZ tensors are passed whole", tensor.nbytes == tensor.untyped_storage().nbytes())
        return self._flip(tensor.clone())

    def _flip(self, tensor):
        if self.chip == "a5":
            torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).bitwise_not_()
        return tensor


def _run(name, *args, **kwargs):
    operator, (function, emulated) = getattr(torch.ops.npu, name).default, OPERATORS[name]
    values = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
    for argument in operator._schema.arguments:
        if argument.has_default_value():
            value, default = values.setdefault(argument.name, argument.default_value), argument.default_value
            if argument.name not in emulated and (isinstance(value, torch.Tensor) or value != default):
                raise NotImplementedError(f"{name}: {argument.name} is not emulated")
    result = function(_active[-1], SimpleNamespace(**tree_map_only(torch.Tensor, torch.Tensor.detach, values)))
    if name not in WITHOUT_META and not REFUSED_BY_META & _active[-1].broken:
        args, kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
        ours, theirs = ([(t.shape, t.dtype) for t in tree_leaves(out)] for out in (result, operator(*args, **kwargs)))
        if name == "npu_grouped_matmul_swiglu_quant_v2" and values["quant_dtype"] == FP4:
            ours[0] = (
                torch.Size([len(result[0]), 2 * result[0].shape[1]]),
                ours[0][1],
            )  # the meta counts codes, not bytes
        assert ours == theirs, f"{name} returns {ours}, and its meta function {theirs}"
    return result


def _on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


@cache
def define_operators():
    """The wheel is only read. What is returned must stay alive, or the operators go."""
    table = (TORCH_NPU / "csrc/aten/npu_native_functions_by_codegen.yaml").read_text()
    library = torch.library.Library("npu", "FRAGMENT")
    for entry in yaml.load(table, yaml.CSafeLoader)["custom"]:
        library.define(entry["func"])
    stub = mock.MagicMock(**TYPE_NUMBERS)
    stub.ops_error.return_value, stub.get_cann_version.return_value = "", "9.0.0"
    stub.get_soc_version = _soc_version
    names = ("", ".utils", ".utils._error_code", ".npu", ".npu.utils", ".npu._backends")
    with _modules({f"torch_npu{name}": stub for name in names}):
        metas = runpy.run_path(str(TORCH_NPU / "op_plugin/meta/_meta_registrations.py"))
    metas["m_aten"]._destroy()  # its replacements for torch's own meta functions would outlive the emulator
    for name in OPERATORS:
        library.impl(name, partial(_run, name), "CPU")
    return library, metas


def _soc_version():
    return SOC_VERSIONS[_active[-1].chip] if _active else SOC_VERSIONS["a2"]


@contextmanager
def _modules(modules):
    """Unlike `mock.patch.dict`, this keeps whatever else is imported meanwhile."""
    before = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(before)


@contextmanager
def emulate(chip):
    define_operators()
    device, module = Device(chip), ModuleType("torch_npu")
    module.__spec__, module.__version__ = ModuleSpec("torch_npu", None), "2.13.0"
    module.npu = SimpleNamespace(
        config=device.config,
        is_available=lambda: False,  # there is no device type `npu`
        get_soc_version=_soc_version,
        get_device_name=lambda device: f"emulated {chip}",
        utils=SimpleNamespace(get_cann_version=lambda: "9.0.0"),
    )
    vars(module).update(TYPE_NUMBERS, __getattr__=partial(getattr, torch.ops.npu))
    _active.append(device)
    backends._backend_for.cache_clear()
    try:
        with _modules({"torch_npu": module}), mock.patch.dict(backends._BACKENDS, cpu=backends._BACKENDS["npu"]):
            yield device
    finally:
        _active.pop()
        backends._backend_for.cache_clear()


class Trace(TorchDispatchMode):
    """The operators that would launch on the device, the vendor's and torch's."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        inputs, outputs = ([t for t in tree_leaves(side) if torch.is_tensor(t)] for side in ((args, kwargs), result))
        memory = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        is_view = outputs and all(tensor.untyped_storage().data_ptr() in memory for tensor in outputs)
        if operator._schema.is_mutable or not is_view:
            self.calls.append((operator._opname, [(t.dtype, list(t.shape), self._layout(t)) for t in inputs]))
        return result

    @property
    def names(self):
        return [name for name, _ in self.calls]

    @staticmethod
    def _layout(tensor):
        return ("NZ" if _active[-1].tiled_as(tensor) else "ND") + ("" if tensor.is_contiguous() else " transposed")
