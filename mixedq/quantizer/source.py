"""A model whose linear layers stay on disk until their block is opened."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from mixedq.config import HEAD, MixedQConfig, stacked_name
from mixedq.engines.transformers import assemble
from mixedq.layouts import ExpertsLayout, Layout, LinearLayout
from mixedq.loader import Loader, Source
from mixedq.quantizer.grid import as_multiplied
from mixedq.schemes import FLOAT, Gating, LinearScheme, Weight, mix

Stored = dict[str, dict[str, Tensor]]  # the tensors that are read so far, by layer and part


class Projection(nn.Module):
    """A linear layer, or one of an expert's. It computes in float until it is settled."""

    matrix: Tensor  # float32, while open
    bias: Tensor | None

    def __init__(self, config: MixedQConfig, source: Source, shape: tuple[int, int], layout: Layout) -> None:
        super().__init__()
        self.name = self.layer = source.layer  # in the output, and in the source
        self.shape, self.layout, self.read = shape, layout, partial(_read, config, source)
        self.stored = config.checkpoint.stored(source.layer)
        self.scheme: LinearScheme | None = None  # None leaves it as it is stored
        self.shared_rows = 1
        self.result: Weight | None = None

    @property
    def is_pending(self) -> bool:
        return self.result is None and self.scheme is not None and not self.scheme.is_float

    @property
    def weight(self) -> Tensor:
        """Some models look at a weight's type and device."""
        return self.matrix

    def open(self, tensors: Stored, device: torch.device) -> None:
        weight = self.read(tensors).to(device)
        matrix, bias = weight.to_float()  # they are rescaled in place, and may be views of a stack
        self.matrix, self.bias = matrix.clone(), None if bias is None else bias.clone()
        self.result = weight if self.scheme is None and not self.stored.scheme.is_float else None

    def settle(self, weight: Weight) -> None:
        self.result = replace(weight, bias=self.bias)
        self.matrix = weight.dequantize() if weight.scheme.activation else weight.to_float()[0]

    def close(self) -> Weight:
        weight = self.result or Weight(FLOAT, self.matrix, bias=self.bias)
        self.result = self.bias = None
        del self.matrix
        return weight

    def forward(self, input: Tensor) -> Tensor:
        if self.result and self.scheme and self.scheme.activation:
            input = as_multiplied(self.result, input)
        return linear(input, self.matrix, self.bias)


class Expert(nn.ModuleDict):
    def __init__(self, projections: dict[str, Projection], gating: Gating) -> None:
        super().__init__(projections)
        self.gating = gating

    def inner(self, x: Tensor) -> Tensor:
        """The down projection's input."""
        return self.gating(self["gate"](x) if "gate" in self else None, self["up"](x))

    def forward(self, x: Tensor) -> Tensor:
        return self["down"](self.inner(x))


class Experts(nn.ModuleList):
    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return mix(x, ids, weights, lambda index, tokens: self[index](tokens))


class _Claimer(Loader):
    """Claims every linear layer and reads none."""

    def linear(self, name: str, layout: LinearLayout, module: Any = None) -> Any:
        layer = self.config.names.find(name)
        if layout.is_head:  # it stays in memory, as it may be tied to the embedding
            return None
        transposed = layout.transposed and not (layer and self.checkpoint.entry(layer))
        source = Source(layer, None, transposed=transposed) if layer else None
        return self._projection(name, source, (layout.outputs, layout.inputs), layout)

    def experts(self, name: str, layout: ExpertsLayout) -> Any:
        experts = Experts()
        for index in range(layout.experts):
            projections = {}
            for role, source in self.expert_sources(name, index, layout).items():
                part = self._projection(f"{name}.{index}.{role}_proj", source, layout.shapes[role], layout)
                if source and source.expert is not None:
                    part.name = stacked_name(source.layer, index, role)
                elif source and source.rows:
                    part.name = f"{source.layer.rpartition('.')[0]}.{role}_proj"
                projections[role] = part
            experts.append(Expert(projections, layout.gating))
        return experts

    def _projection(self, name: str, source: Source | None, shape: tuple[int, int], layout: Layout) -> Projection:
        return Projection(self.config, self.reserve(name, source, shape, layout.bias), shape, layout)


def _read(config: MixedQConfig, source: Source, tensors: Stored) -> Weight:
    checkpoint, parts = config.checkpoint, config.checkpoint.layers[source.layer]
    if source.layer not in tensors:
        found = dict(checkpoint.read(parts.values()))
        tensors[source.layer] = {part: found[name] for part, name in parts.items()}
    return source.decode(checkpoint, tensors[source.layer])


class Hollow:
    """Embeddings, norms, routers and the head are in memory, in float32. The rest comes a block at a time."""

    def __init__(self, config: MixedQConfig, device: torch.device, trust_remote_code: bool = False) -> None:
        self.config, self.device = config, device
        self.model = assemble(config, device, torch.float32, trust_remote_code, loader_class=_Claimer)
        self.names = {module: name for name, module in self.model.named_modules()}  # the model's own
        self.projections = projections(self.model)
        self.changed: set[nn.Module] = set()  # norms and routers that took part in a rescaling
        stacks = (m for m in self.model.get_decoder().modules() if type(m) is nn.ModuleList)
        self.blocks: list[nn.Module] = list(max(stacks, key=lambda stack: len(projections(stack)), default=()))
        if head := config.names.find(HEAD) or config.tied_embedding:
            shape = config.checkpoint.stored(head).shape
            self.projections.append(
                Projection(config, Source(head, None), shape, LinearLayout(*shape, True, is_head=True))
            )
            self.projections[-1].name = config.names.find(HEAD) or HEAD

    @cached_property
    def dtype(self) -> torch.dtype:
        """The type that the source's float tensors have."""
        infos = (info for info in self.config.checkpoint.infos.values() if len(info.shape) == 2)
        floats = [info for info in infos if info.dtype in (torch.float32, torch.bfloat16, torch.float16)]
        return max(floats, key=lambda info: info.nbytes).dtype if floats else torch.bfloat16

    @contextmanager
    def opened(self, parts: list[Projection]) -> Iterator[dict[Projection, Weight]]:
        """Read some layers. Afterwards, the dictionary has their weights."""
        tensors: Stored = {}
        for part in parts:
            part.open(tensors, self.device)
        del tensors
        results: dict[Projection, Weight] = {}
        yield results
        results.update((part, part.close()) for part in parts)


def projections(module: nn.Module) -> list[Projection]:
    return [part for part in module.modules() if isinstance(part, Projection)]
