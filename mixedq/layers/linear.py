"""The quantized linear layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mixedq.errors import MixedQError
from mixedq.layers.inputs import Calibration, Input
from mixedq.layers.module import QuantizedModule
from mixedq.layers.split import Margins, Split, split_linear
from mixedq.layers.view import FloatView
from mixedq.schemes import Rule, Weight


class QuantizedLinear(QuantizedModule):
    """One or more shards side by side. Neighbours that treat their input alike share a GEMM."""

    bias: Tensor | None  # float32, and whole on every rank
    fused_bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        split: Split = Split(),
    ) -> None:
        super().__init__(dtype, device)
        self.in_features, self.out_features, self.split = in_features, out_features, split
        self.margins: Margins | None = None
        self.calibration = Calibration([])
        self.register_buffer("bias", None)
        self.register_buffer("fused_bias", None, persistent=False)

    @classmethod
    def of(cls, *shards: Weight, dtype: torch.dtype = torch.float32, split: Split = Split()) -> "QuantizedLinear":
        """A layer on the device of the given weights."""
        inputs, outputs = len(split.share(shards[0].shape[1])), sum(shard.shape[0] for shard in shards)
        layer = cls(inputs, outputs, dtype, shards[0].codes.device, split)
        layer.load(shards)
        return layer

    def load(self, shards: Sequence[Weight]) -> None:
        """Take this rank's outputs of each shard, with all their inputs. A second load is in place."""
        self._load_bias(shards)
        runs: list[list[Weight]] = []
        for shard in (replace(shard, bias=None) for shard in shards if shard.shape[0]):
            if runs and runs[-1][0].joins(shard):
                runs[-1].append(shard)
            else:
                runs.append([shard])
        weights = [Weight.stack(run) for run in runs]
        if self.split.ranks > 1:
            if len(weights) > 1:
                raise MixedQError("Shards of different schemes cannot be split along their inputs.")
            weights[0], margins = split_linear(weights[0], self.split)
            self.margins = None if margins == Margins() else margins
        self.repack({f"part{index}": weight for index, weight in enumerate(weights) if weight.shape[0]})

    def fuse_bias(self) -> None:
        """Keep `fused_bias` for callers of `multiply` that never change the bias. A second call is in place."""
        parts, fused = self.parts, None
        if self.bias is not None and len(parts) == 1 and not (self.margins and self.margins.gathers):
            fused = parts[0].kernel.fuse_bias(parts[0].problem, self.bias, parts[0].tensors)
        self.fused_bias = fused if fused is None or self.fused_bias is None else self.fused_bias.copy_(fused)

    def forward(self, input: Input) -> Tensor:
        if isinstance(input, tuple) or input.dtype.itemsize == 1:
            return self.project_codes(input)
        return self.project(input)

    def project_codes(self, input: Input) -> Tensor:
        """Codes go straight to a kernel that takes them as they are, and else are expanded."""
        codes, scales = input if isinstance(input, tuple) else (input, None)
        plain = len(self._modules) == 1 and self.margins is None and not self.calibration.transforms
        if plain and (scales is None) == (self.calibration.rule is Rule.STATIC) and not self.uses_float_activations():
            part: Any = self._modules["part0"]
            if part.accepts(codes, scales):
                return part.multiply_codes(codes, scales, None if self.split.rank else self.bias, self.dtype)
        return self.project(self.calibration.expand(input)).to(self.dtype)

    def project(self, x: Tensor) -> Tensor:
        return self.multiply(x, None if self.split.rank else self._buffers["bias"], self.uses_float_activations())

    def multiply(self, x: Tensor, bias: Tensor | None = None, float_activations: bool = False) -> Tensor:
        """The product plus the caller's bias. Of a split layer's ranks, only the first is given one."""
        if self.margins is None:
            return self._side_by_side(x, bias, float_activations)
        if not self.margins.gathers:
            return self._side_by_side(pad(x, self.margins.inputs), bias, float_activations)
        assert self.split.gather is not None
        y = pad(self._side_by_side(self.split.gather(x), None, float_activations), self.margins.outputs)
        return y if bias is None else y + bias.to(y.dtype)

    @property
    def weight(self) -> Tensor:
        """A read-only float weight that gives the layer's result on float activations."""
        if torch.compiler.is_compiling():  # a graph drops this where the model reads only the type or the shape
            return self.multiply(torch.eye(self.in_features, dtype=self.dtype, device=self.device), None, True).T

        def compute() -> Tensor:
            matrix = torch.cat([weight.to_float()[0] for weight in self.unpack().values()])
            if self.margins and self.margins.gathers:
                raise MixedQError("A layer that gathers its input has no float weight on one rank.")
            start = self.margins.inputs[0] if self.margins else 0
            return matrix[:, start : start + self.in_features].contiguous()

        return FloatView(compute, (self.out_features, self.in_features), self.dtype, self.device)

    def unpack(self) -> dict[str, Weight]:
        return {f"part{i}": part.kernel.unpack(part.problem, part.tensors) for i, part in enumerate(self.parts)}

    def repack(self, weights: dict[str, Weight]) -> None:
        held = [(part.problem.scheme, (part.problem.outputs, part.problem.inputs)) for part in self.parts]
        if held != [(weight.scheme, weight.shape) for weight in weights.values()]:
            self._drop_parts()
            for label, weight in weights.items():
                self.add_module(label, self.backend.create_weights(weight.scheme, *weight.shape, self.dtype))
        for label, weight in weights.items():
            self.backend.process(getattr(self, label), weight)
        self.calibration = Calibration(list(weights.values()))

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def _side_by_side(self, x: Tensor, bias: Tensor | None, float_activations: bool) -> Tensor:
        parts: Any = self._modules
        if len(parts) == 1:
            return parts["part0"].forward(x, bias, float_activations)
        outputs, start = [x[..., :0]], 0
        keys, codes = [part.input_key for part in parts.values()], {}
        for part in parts.values():
            stop = start + part.problem.outputs
            own = None if bias is None else bias[start:stop]
            if part.input_key and keys.count(part.input_key) > 1 and not float_activations:
                if part.input_key not in codes:  # parts that could not be stacked may still round alike
                    codes[part.input_key] = part.quantize(x)
                outputs.append(part.multiply_codes(*codes[part.input_key], own, x.dtype))
            else:
                outputs.append(part.forward(x, own, float_activations))
            start = stop
        return torch.cat(outputs, -1)

    def _load_bias(self, shards: Sequence[Weight]) -> None:
        if all(shard.bias is None for shard in shards):
            self.bias = None
            return
        zeros = [shard.codes.new_zeros(shard.shape[0], dtype=torch.float32) for shard in shards]
        bias = torch.cat([z if s.bias is None else s.bias for s, z in zip(shards, zeros, strict=True)])
        self.bias = bias.to(self.device) if self.bias is None else self.bias.copy_(bias)
