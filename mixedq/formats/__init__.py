"""Checkpoint formats. Each translates a vendor's description and tensors into canonical weights."""

from typing import Any

from mixedq.errors import CheckpointError, ForeignFormatError, MixedQError
from mixedq.formats.awq import Awq
from mixedq.formats.base import Format, Unquantized, described
from mixedq.formats.compressed_tensors import CompressedTensors
from mixedq.formats.folder import Folder
from mixedq.formats.fp8 import Fp8
from mixedq.formats.gpt_oss import GptOss
from mixedq.formats.gptq import Gptq
from mixedq.formats.modelopt import ModelOpt
from mixedq.formats.modelslim import ModelSlim

FORMATS: list[type[Format]] = [ModelSlim, CompressedTensors, ModelOpt, Fp8, GptOss, Gptq, Awq]
_OUR_KEYS = {"recipe", "runtime"}  # an override may hold nothing else


def detect_format(folder: Folder, config: dict[str, Any]) -> Format:
    """Recognise a checkpoint by its content."""
    for key in ("quantization_config", "compression_config", "text_config"):
        if not isinstance(config.get(key) or {}, dict):
            raise CheckpointError(f"{folder.name('config.json')} is malformed: {key} must be an object. Repair it.")
    for kind in FORMATS:
        try:
            if found := kind.detect(folder, config):
                return found
        except CheckpointError:
            raise
        except (AttributeError, LookupError, MixedQError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"{folder.location} has a malformed {kind.name} description ({error!r}). Export it again."
            ) from error
    fields = described(config)
    if fields.keys() - _OUR_KEYS and fields.get("quant_method") != "mixedq":
        method = fields.get("quant_method") or f"unnamed, with {', '.join(list(fields)[:5])}"
        raise ForeignFormatError(
            f"{folder.name('config.json')} is quantized by the method {method!r}, which mixedq does not read. "
            f"It reads {', '.join(kind.name for kind in FORMATS)}; or start from the float model, with a recipe."
        )
    return Unquantized()
