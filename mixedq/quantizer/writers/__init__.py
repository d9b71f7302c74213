"""The formats that mixedq writes. Each is read back by the format of the same name in `mixedq.formats`."""

from mixedq.errors import MixedQError
from mixedq.quantizer.writers.base import Writer
from mixedq.quantizer.writers.compressed_tensors import CompressedTensorsWriter
from mixedq.quantizer.writers.modelopt import ModelOptWriter
from mixedq.quantizer.writers.modelslim import ModelSlimWriter

WRITERS = {kind.name: kind for kind in (CompressedTensorsWriter, ModelSlimWriter, ModelOptWriter)}


def writer_class(name: str) -> type[Writer]:
    if (kind := WRITERS.get(name.lower().replace("_", "-"))) is None:
        raise MixedQError(f"mixedq does not write the format {name!r}. It writes {', '.join(WRITERS)}.")
    return kind
