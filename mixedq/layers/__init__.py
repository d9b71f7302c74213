"""The modules that stand in for a model's own, in every engine."""

from mixedq.layers.embedding import QuantizedEmbedding
from mixedq.layers.experts import QuantizedExperts
from mixedq.layers.linear import QuantizedLinear
from mixedq.layers.module import QuantizedModule
from mixedq.layers.norm import add_norm_bias
from mixedq.layers.parallel import ColumnParallel, ParallelLinear, RowParallel
from mixedq.layers.split import Split

__all__ = [
    "ColumnParallel", "ParallelLinear", "QuantizedEmbedding", "QuantizedExperts", "QuantizedLinear", "QuantizedModule",
    "RowParallel", "Split", "add_norm_bias",
]  # fmt: skip
