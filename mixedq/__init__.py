"""Any quantized checkpoint, on any hardware, in either engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mixedq.engines.collector import rare_collections
from mixedq.errors import CheckpointError, MixedQError, RecipeError

if TYPE_CHECKING:
    from mixedq.config import MixedQConfig
    from mixedq.engines.diffusion.schedule import StepSchedule
    from mixedq.engines.loading import load
    from mixedq.engines.parallel.splitting import parallelize
    from mixedq.engines.pretrained import register
    from mixedq.engines.quantizing import quantize
    from mixedq.engines.streaming import load_into
    from mixedq.layers import ColumnParallel, RowParallel
    from mixedq.reports import report
    from mixedq.schemes import LinearScheme, MoEScheme, register_scheme

# Imported on first use: engines load this package in every process, and `mixedq --help` needs no torch.
_HOMES = {
    "ColumnParallel": "layers",
    "LinearScheme": "schemes",
    "MixedQConfig": "config",
    "MoEScheme": "schemes",
    "RowParallel": "layers",
    "StepSchedule": "engines.diffusion.schedule",
    "load": "engines.loading",
    "load_into": "engines.streaming",
    "parallelize": "engines.parallel.splitting",
    "quantize": "engines.quantizing",
    "register": "engines.pretrained",
    "register_scheme": "schemes",
    "report": "reports",
}
__all__ = [
    "CheckpointError", "ColumnParallel", "LinearScheme", "MixedQConfig", "MixedQError", "MoEScheme", "RecipeError",
    "RowParallel", "StepSchedule", "load", "load_into", "parallelize", "quantize", "register", "register_scheme",
    "report",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mixedq' has no attribute {name!r}")
    with rare_collections():
        return getattr(import_module(f"mixedq.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
