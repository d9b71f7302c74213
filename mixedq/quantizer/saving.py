"""Writing a checkpoint, so that it appears whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from mixedq.engines.modules import find_layers
from mixedq.errors import MixedQError
from mixedq.layers import QuantizedEmbedding, QuantizedExperts, QuantizedLinear
from mixedq.quantizer.writers import CompressedTensorsWriter
from mixedq.quantizer.writers.base import Inexpressible, Writer, named
from mixedq.schemes import Weight

SHARD_BYTES = 2**30
STOCK_EXPERTS = "it stores experts in a way that they misread"
STOCK_LINEARS = "it has layers that they do not quantize"


class Export:
    """Collects tensors into shards. No more than one shard is in memory."""

    def __init__(self, folder: Path, writer: Writer, stem: str | None = None) -> None:
        self.folder, self.writer, self.stem = folder, writer, stem or writer.stem
        self.floats: list[str] = []  # the matrices that stay float
        self.nbytes = 0
        self._shards: list[list[str]] = []
        self._held: dict[str, Tensor] = {}
        self._held_bytes = 0

    def add_layer(self, name: str, weight: Weight) -> None:
        if weight.scheme.is_float:
            for full_name, tensor in named(name, {"weight": weight.codes, "bias": weight.bias}).items():
                self.add_float(full_name, tensor.to(weight.codes.dtype))
            return
        try:
            self.writer.form(weight.scheme, weight.shape)
            tensors = self.writer.encode(name, weight)
        except Inexpressible as error:
            raise MixedQError(
                f"Layer {name} cannot be saved: {self.writer.name} {error}. Give it another scheme."
            ) from None
        if obstacle := self.writer.obstacle(weight.scheme, weight.shape):
            self.writer.obstacles[obstacle] = None
        self._add(tensors)

    def add_float(self, name: str, tensor: Tensor) -> None:
        if name.endswith(".weight") and tensor.dim() == 2:
            self.floats.append(name.removesuffix(".weight"))
        elif tensor.dim() == 3 and ".experts." in name:
            self.floats.append(name.rpartition(".experts.")[0] + ".experts")
        self._add({name: tensor})

    def finish(self, config: dict[str, Any]) -> None:
        self._flush()
        count, places = len(self._shards), dict[str, str]()
        is_numbered = count > 1 or self.writer.always_numbered
        for number, names in enumerate(self._shards, 1):
            file = f"{self.stem}-{number:05}-of-{count:05}.safetensors" if is_numbered else f"{self.stem}.safetensors"
            (self.folder / str(number)).rename(self.folder / file)
            places |= dict.fromkeys(names, file)
        files = self.writer.describe(list(places), list(dict.fromkeys(self.floats))) if self.writer.layers else {}
        described = {"quantization_config": files["config.json"]} if "config.json" in files else {}
        files["config.json"] = _without_quantization(config) | described
        if is_numbered and self.writer.has_index:
            files[f"{self.stem}.safetensors.index.json"] = {
                "metadata": {"total_size": self.nbytes},
                "weight_map": places,
            }
        for name, content in files.items():
            (self.folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        for file in set(places.values()):  # safetensors makes its files private
            shutil.copymode(self.folder / "config.json", self.folder / file)

    def _add(self, tensors: dict[str, Tensor]) -> None:
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._held_bytes + size > SHARD_BYTES:
            self._flush()
        for name, tensor in tensors.items():
            self._held[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).contiguous()
        self._held_bytes, self.nbytes = self._held_bytes + size, self.nbytes + size

    def _flush(self) -> None:
        if self._held:
            self._shards.append(list(self._held))
            save_file(self._held, self.folder / str(len(self._shards)), {"format": "pt"})
            self._held, self._held_bytes = {}, 0


def check_destination(out: Path, overwrite: bool, option: str = "--overwrite") -> None:
    if out.exists() and not out.is_dir():
        raise MixedQError(f"{out} is a file. Name a new folder.")
    if out.exists() and any(out.iterdir()):
        if not overwrite:
            raise MixedQError(f"{out} exists and is not empty. Name a new folder, or replace it with {option}.")
        if not ((out / "config.json").is_file() and any(out.glob("*.safetensors"))):
            raise MixedQError(f"{out} is not a model's folder, so it is not replaced. Name another folder.")


@contextmanager
def staging(out: Path) -> Iterator[Path]:
    """A folder beside `out`, on the same file system, which is gone afterwards whatever happens."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=f".{out.name[:64]}.", suffix=".partial", dir=out.parent) as temporary:
            (folder := Path(temporary, "new")).mkdir()
            yield folder
    except (OSError, SafetensorError) as error:
        raise MixedQError(f"{out} could not be written, and is left as it was: {error}.") from error


def publish(folder: Path, out: Path, overwrite: bool) -> None:
    """Put a staged folder in the place of `out`."""
    _sync(folder)
    check_destination(out, overwrite)  # it may have appeared meanwhile
    old = folder.with_name("old")
    try:
        if out.exists():
            out.rename(old)
        folder.rename(out)
    finally:
        if old.exists() and not out.exists():
            old.rename(out)


def save_model(model: Any, directory: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Save a Transformers or diffusers model that mixedq quantized, as compressed-tensors.

    Other files in the folder, such as a tokenizer's, stay. Another model's weights are replaced only on request.
    """
    out, is_transformers = Path(directory).expanduser().resolve(), hasattr(model.config, "to_diff_dict")
    stem = "model" if is_transformers else "diffusion_pytorch_model"
    if out.exists() and not out.is_dir():
        raise MixedQError(f"{out} is a file. Name a folder.")
    stale = [*out.glob("*.safetensors"), *out.glob("*.safetensors.index.json"), *out.glob("*quant*.json")]
    if stale and not overwrite:
        raise MixedQError(f"{out} already holds a model. Name a new folder, or pass overwrite=True.")
    with staging(out) as folder:
        export = Export(folder, CompressedTensorsWriter(model.dtype), stem)
        _export_model(model, export, is_transformers)
        config = json.loads(model.config.to_json_string() if is_transformers else model.to_json_string())
        if is_transformers:
            config |= {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
            head = model.get_output_embeddings()
            config = untied(config) if isinstance(head, QuantizedLinear) else config
            if model.can_generate():
                model.generation_config.to_json_file(folder / "generation_config.json")
        export.finish(config)
        _sync(folder)
        if not out.exists():
            folder.rename(out)
            return
        new = sorted(folder.iterdir(), key=lambda file: file.name == "config.json")
        (out / "config.json").unlink(missing_ok=True)  # nothing loads the folder while it is half old and half new
        for file in stale:
            file.unlink()
        for file in new:
            file.replace(out / file.name)


def untied(config: dict[str, Any]) -> dict[str, Any]:
    """The config of a model whose head no longer equals its embedding."""
    inner = {"text_config": untied(config["text_config"])} if config.get("text_config") else {}
    return config | inner | {"tie_word_embeddings": False}


def _export_model(model: Any, export: Export, is_transformers: bool) -> None:
    replaced, biases = (
        set[str](),
        {name for name in model.state_dict() if name.endswith(".bias") and ".experts." not in name},
    )
    if is_transformers and (added := biases - _skeleton(model).state_dict().keys()):
        raise MixedQError(
            f"The model cannot be saved: {min(added)} comes from shifted smoothing, which the format lacks."
        )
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
    if not is_transformers or any(layout.transposed for _, _, layout in find_layers(_skeleton(model))):
        export.writer.obstacles[STOCK_LINEARS] = None
    floats = {name: tensor for name, tensor in model.state_dict().items() if name not in replaced}
    for name, origin in getattr(model, "all_tied_weights_keys", {}).items():
        if name in floats and origin in floats and floats[name].data_ptr() == floats[origin].data_ptr():
            del floats[name]
            export.floats.append(name.removesuffix(".weight"))
    if is_transformers:  # engines know tensors by their names in checkpoints
        from transformers.core_model_loading import revert_weight_conversion

        floats = revert_weight_conversion(model, floats)
    for name, tensor in floats.items():
        export.add_float(name, tensor)


def _skeleton(model: Any) -> Any:
    from mixedq.engines.transformers import undescribed

    with torch.device("meta"):
        return type(model)._from_config(undescribed(model.config))


def _without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in ("quantization_config", "compression_config")}
    return {key: _without_quantization(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _sync(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
