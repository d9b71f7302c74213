"""`save_pretrained` for a model that is in memory."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from mixedq.engines.diffusion.policy import stored_policy
from mixedq.engines.modules import find_layers
from mixedq.errors import MixedQError
from mixedq.layers import QuantizedEmbedding, QuantizedExperts, QuantizedLinear
from mixedq.quantizer.destination import WEIGHT_FILES, matching, merge, names_in, staging
from mixedq.quantizer.export import STOCK_EXPERTS, STOCK_LINEARS, Export, untied
from mixedq.quantizer.writers import CompressedTensorsWriter


def save_model(model: Any, directory: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Save a Transformers or diffusers model that mixedq quantized, as compressed-tensors.

    Other files in the folder, such as a tokenizer's, stay. Another model's weights are replaced only on request.
    """
    out, is_transformers = Path(directory).expanduser().resolve(), hasattr(model.config, "to_diff_dict")
    stem = "model" if is_transformers else "diffusion_pytorch_model"
    if (stale := matching(names_in(out), WEIGHT_FILES)) and not overwrite:
        raise MixedQError(f"{out} already holds a model. Name a new folder, or pass overwrite=True.")
    with staging(out, out if out.exists() else out.parent) as folder:
        export = Export(folder, CompressedTensorsWriter(model.dtype), stem)
        floats = _export_layers(model, export)
        config = json.loads(model.config.to_json_string() if is_transformers else model.to_json_string())
        if is_transformers:
            floats = _for_transformers(model, floats, export)
            config |= {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
            head = model.get_output_embeddings()
            config = untied(config) if isinstance(head, QuantizedLinear) else config
            if model.can_generate():
                model.generation_config.to_json_file(folder / "generation_config.json")
        else:
            export.writer.obstacles[STOCK_LINEARS] = None
        for name, tensor in floats.items():
            export.add_float(name, tensor)
        export.finish(config, **stored_policy(model))
        merge(folder, out, stale)


def _export_layers(model: Any, export: Export) -> dict[str, Tensor]:
    """Export what is quantized, and return the other tensors."""
    replaced: set[str] = set()
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedEmbedding):
            raise MixedQError(f"The embedding {name} is quantized, which no format holds. Leave it out of the recipe.")
        if isinstance(layer, QuantizedLinear):
            first, *others = layer.unpack().values()
            if others or layer.split.ranks > 1:
                raise MixedQError(f"Layer {name} is in several parts, and cannot be saved. Use `mixedq quantize`.")
            export.add_layer(name, replace(first, bias=layer.bias))
        elif isinstance(layer, QuantizedExperts):
            export.writer.obstacles[STOCK_EXPERTS] = None
            for label, weight in layer.unpack().items():
                export.add_layer(f"{name}.{label}_proj", weight)
        else:
            continue
        replaced.update(layer.state_dict(prefix=f"{name}."))
    floats = {name: tensor for name, tensor in model.state_dict().items() if name not in replaced}
    for name, origin in getattr(model, "all_tied_weights_keys", {}).items():
        if name in floats and origin in floats and floats[name].data_ptr() == floats[origin].data_ptr():
            del floats[name]
            export.floats.append(name.removesuffix(".weight"))
    return floats


def _for_transformers(model: Any, floats: dict[str, Tensor], export: Export) -> dict[str, Tensor]:
    """Check the model against its float self, and give the floats the names that they have in checkpoints."""
    from transformers.core_model_loading import revert_weight_conversion

    from mixedq.engines.transformers import skeleton_of

    skeleton = skeleton_of(type(model), model.config)
    biases = {name for name in model.state_dict() if name.endswith(".bias") and ".experts." not in name}
    if added := biases - skeleton.state_dict().keys():
        raise MixedQError(
            f"The model cannot be saved: {min(added)} comes from shifted smoothing, which the format lacks."
        )
    if any(layout.transposed for _, _, layout in find_layers(skeleton)):
        export.writer.obstacles[STOCK_LINEARS] = None
    return revert_weight_conversion(model, floats)
