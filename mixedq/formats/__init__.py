"""Checkpoint formats. Each translates a vendor's description and tensors into canonical weights."""

from typing import Any

from mixedq.errors import CheckpointError
from mixedq.formats.base import Format, Unquantized
from mixedq.formats.folder import Folder
from mixedq.formats.modelslim import ModelSlim

FORMATS: list[type[Format]] = [ModelSlim]


def detect_format(folder: Folder, config: dict[str, Any]) -> Format:
    """Recognise a checkpoint by its content."""
    for kind in FORMATS:
        try:
            if found := kind.detect(folder, config):
                return found
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{folder.location} has a malformed {kind.name} description ({error!r}). Export it again."
            ) from error
    method = (config.get("quantization_config") or {}).get("quant_method", "mixedq")
    if method != "mixedq":
        raise CheckpointError(
            f"{folder.name('config.json')} is quantized by the method {method!r}, which mixedq does not read. "
            f"It reads {', '.join(kind.name for kind in FORMATS)}; or start from the float model, with a recipe."
        )
    return Unquantized()
