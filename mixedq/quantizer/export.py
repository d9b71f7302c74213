"""The shards and descriptions of a checkpoint."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from mixedq.engines.descriptions import without_descriptions
from mixedq.errors import MixedQError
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

    def finish(self, config: dict[str, Any], **extra: Any) -> None:
        """`extra` joins the `quantization_config`."""
        self._flush()
        count, places = len(self._shards), dict[str, str]()
        is_numbered = count > 1 or self.writer.always_numbered
        for number, names in enumerate(self._shards, 1):
            file = f"{self.stem}-{number:05}-of-{count:05}.safetensors" if is_numbered else f"{self.stem}.safetensors"
            (self.folder / str(number)).rename(self.folder / file)
            places |= dict.fromkeys(names, file)
        files = self.writer.describe(list(places), list(dict.fromkeys(self.floats))) if self.writer.layers else {}
        described = {"quantization_config": files["config.json"] | extra} if "config.json" in files else {}
        files["config.json"] = without_descriptions(config) | described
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


def untied(config: dict[str, Any]) -> dict[str, Any]:
    """The config of a model whose head no longer equals its embedding."""
    inner = {"text_config": untied(config["text_config"])} if config.get("text_config") else {}
    return config | inner | {"tie_word_embeddings": False}
