"""The quantized embedding table."""

from copy import copy

import torch
from torch import Tensor

from mixedq.layers.view import FloatView
from mixedq.schemes import Weight
from mixedq.schemes.weight import PER_OUTPUT


class QuantizedEmbedding(torch.nn.Module):
    """Keeps the rows compressed, and expands those that are looked up."""

    def __init__(self, weight: Weight, dtype: torch.dtype) -> None:
        super().__init__()
        self.scheme, (self.num_embeddings, self.embedding_dim) = weight.scheme, weight.shape
        self.embed_scale: Tensor | float | None = None
        self.types = {name: tensor.dtype for name, tensor in weight.compress().items()}
        for name, tensor in weight.compress().items():  # as bytes, which casts leave alone
            self.register_buffer(name, tensor[..., None].view(torch.uint8))
        self.register_buffer("like", weight.codes.new_empty(0, dtype=dtype), persistent=False)

    def sharing(self, embed_scale: Tensor | float | None) -> "QuantizedEmbedding":
        """Another layer on the same table, which multiplies its rows by `embed_scale` if there is one."""
        layer = copy(self)
        torch.nn.Module.__init__(layer)
        for name, tensor in self.named_buffers():
            layer.register_buffer(name, tensor, persistent=name != "like")
        if isinstance(embed_scale, Tensor):
            del layer.embed_scale
            layer.register_buffer("embed_scale", embed_scale, persistent=False)
        else:
            layer.embed_scale = embed_scale
        return layer

    def forward(self, input: Tensor) -> Tensor:
        rows, scale = self._rows(input), self.embed_scale
        return rows if scale is None else rows * (scale.to(rows.dtype) if isinstance(scale, Tensor) else scale)

    def _rows(self, input: Tensor) -> Tensor:
        tensors = {}
        for name, dtype in self.types.items():
            stored = self.get_buffer(name)
            tensors[name] = (stored.index_select(0, input.flatten()) if name in PER_OUTPUT else stored).view(dtype)[
                ..., 0
            ]
        like = self.get_buffer("like")
        if not input.numel():
            return like.new_empty(*input.shape, self.embedding_dim)
        rows = Weight.expand(self.scheme, self.embedding_dim, tensors).to_float()[0]
        return rows.to(like.dtype).reshape(*input.shape, self.embedding_dim)

    @property
    def weight(self) -> Tensor:
        like, shape = self.get_buffer("like"), (self.num_embeddings, self.embedding_dim)
        return FloatView(lambda: self._rows(torch.arange(shape[0], device=like.device)), shape, like.dtype, like.device)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.scheme.name}"
