"""Noticing any change to a layer whose addresses and settings compiled code holds.

This runs for each layer and token on cold caches, so it touches few objects and loops only in C.
"""

from itertools import chain
from operator import attrgetter, is_not
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from mixedq.backends.packed import Packed
from mixedq.layers import QuantizedModule

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_OF_QUANTIZED = ("float_activations", "calibration", "members")  # loading weights replaces one of the last two


class Watch:
    def __init__(self, layer: Any) -> None:
        self.inner = [module for module in layer.modules() if module is not layer and not isinstance(module, Packed)]
        pairs = [(vars(module), name) for module in self.inner for name in (*_HOOKS, "forward")]
        self.hooks = [torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks]
        self.hooks += [table[name] for table, name in pairs if name in _HOOKS]
        pairs += [(vars(module), name) for module in self.inner for name in _settings(module)]
        pairs.append((vars(getattr(layer.self_attn, "config", self)), "_attn_implementation_internal"))
        self.classes = list({type(module) for module in (layer, *self.inner)})
        self.tables, self.names = zip(*pairs, strict=True)
        tables = (table for m in layer.modules() for table in (m._modules, m._parameters, m._buffers) if table)
        self.contents, self.tensors = [table.values() for table in tables], [*layer.parameters(), *layer.buffers()]
        self.objects, self.state = list(self._objects()), self._state(layer)

    def is_stale(self, layer: Any) -> bool:
        return self._state(layer) != self.state or any(map(is_not, self._objects(), self.objects))

    def is_hooked(self) -> bool:
        return any(self.hooks) and not all(_is_idle(hook) for table in self.hooks for hook in table.values())

    def _objects(self) -> chain[object]:
        """Quantizing a layer again replaces its whole dictionary. The last item marks the end."""
        settings, methods = map(dict.get, self.tables, self.names), map(attrgetter("forward"), self.classes)
        return chain(map(vars, self.inner), settings, methods, *self.contents, [self.inner])

    def _state(self, layer: Any) -> list[object]:
        return [layer.training, vars(layer).get("residual_multiplier"), *map(Tensor.data_ptr, self.tensors)]


def _settings(module: nn.Module) -> list[str]:
    if isinstance(module, QuantizedModule):
        return [name for name in _OF_QUANTIZED if name in vars(module)]
    return [name for name in vars(module) if not name.startswith("_")]


def _is_idle(hook: Any) -> bool:
    """Transformers leaves its recorders of outputs on a model for good. Hidden states are taken outside a layer."""
    if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
        return False
    return all("hidden_states" in key for key in hook.__globals__["_active_collector"].get() or ())
