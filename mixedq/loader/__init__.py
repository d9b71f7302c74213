"""The one weight loader. A model claims layers, and then a stream of stored tensors fills them."""

from mixedq.loader.feeding import Loader, converted, pick_rows
from mixedq.loader.matching import Rename, Source, biased_norms, learn_names, misfit, misfits, renamed

__all__ = [
    "Loader", "Rename", "Source", "biased_norms", "converted", "learn_names", "misfit", "misfits", "pick_rows",
    "renamed",
]  # fmt: skip
