"""What loading a checkpoint would give, from its descriptions and headers alone."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from mixedq.backends import Backend
from mixedq.config import HEAD, MixedQConfig
from mixedq.errors import CheckpointError, MixedQError
from mixedq.formats.checkpoint import Checkpoint, StoredLayer
from mixedq.formats.folder import Folder
from mixedq.layers.split import Split, split_expert, split_linear
from mixedq.names import Resolver, is_embedding, is_router, normal, stays_float
from mixedq.recipe import Recipe
from mixedq.reports import LayerReport, Report
from mixedq.schemes import FLOAT, Expert, Gating, LinearScheme, Weight, fit_rotation

if TYPE_CHECKING:
    from mixedq.engines.inspection.survey import Survey

# How the engines split a layer, by its name. All others are split along their outputs.
_ALONG_INPUTS = re.compile(
    r"(^|\.)((o|c|out|down)_proj|(attn|attention)\.(proj|dense)|dense_4h_to_h|to_out|wo|\w*fc2)$"
)
_WHOLE = re.compile(r"(^|\.)(q_a_proj|kv_a_proj_with_mqa)$")
_KEY_OR_VALUE = re.compile(r"(^|\.)[kv]_proj$")
_EXPERT = re.compile(r"(.*experts)\.(\d+)\.(gate|up|gate_up|down)_proj")
_TOWER = re.compile(r"vision|visual|audio|projector")
_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".npy")
_NOMINAL = 4096  # the width for which a kernel is chosen when a layer's shape is not known


@dataclass
class Inspection:
    format: str | None = None
    report: Report = field(default_factory=lambda: Report([]))
    problems: list[str] = field(default_factory=list)


def inspect_checkpoint(folder: Folder, recipe: Recipe | None, backend: Backend, ranks: int = 1) -> Inspection:
    """Each layer's scheme, kernel and bytes on the first of `ranks`, and all that would stop a load."""
    try:
        checkpoint = Checkpoint(folder)
    except CheckpointError as error:
        problems = str(error).splitlines()
        try:
            checkpoint = Checkpoint(folder, with_headers=False)
        except CheckpointError:
            return Inspection(problems=problems)
    else:
        has_weights = any(file.endswith(_WEIGHT_FILES) for file in folder.files)
        if not (has_weights or checkpoint.config or checkpoint.format.lists_layers):
            raise MixedQError(f"{folder.location} holds no model: it has neither config.json nor weights.")
        problems = list(checkpoint.problems()) if has_weights else []
    planner = _Planner(MixedQConfig(checkpoint, recipe), backend, ranks, problems)
    rows = planner.rows(planner.stored_layers() if checkpoint.infos else planner.described_layers())
    return Inspection(checkpoint.format.name, Report(rows, planner.notes), list(dict.fromkeys(problems)))


class _Planner:
    def __init__(self, config: MixedQConfig, backend: Backend, ranks: int, problems: list[str]) -> None:
        self.config, self.checkpoint, self.backend = config, config.checkpoint, backend
        self.split, self.problems, self.gating = Split(0, ranks), problems, Gating()
        self.notes: list[str] = []
        text = self.checkpoint.config.get("text_config")
        self.fields: dict[str, Any] = self.checkpoint.config | (text if isinstance(text, dict) else {})
        named = getattr(torch, str(self.fields.get("dtype") or self.fields.get("torch_dtype")), None)
        self.dtype = backend.default_dtype() or (named if isinstance(named, torch.dtype) else torch.bfloat16)
        self._linear, self._expert = cache(self._plan_linear), cache(self._plan_expert)
        if self.checkpoint.format.cache or self.checkpoint.cache_tensors:
            self.notes.append("the checkpoint has KV-cache scales; without an engine that uses them it stays float")
        if isinstance(heads := self.fields.get("num_attention_heads"), int) and heads % ranks:
            problems.append(
                f"Engines cannot split {heads} attention heads among {ranks} ranks. Use a divisor of {heads}."
            )

    def stored_layers(self) -> dict[str, StoredLayer]:
        layers = {}
        for name in self.checkpoint.layers:
            try:
                if self.checkpoint.is_matrix(name):
                    layers[name] = self.checkpoint.stored(name)
            except CheckpointError as error:
                self.problems.append(str(error))
        is_sound = not self.problems
        if is_sound and self.config.recipe:
            self.config.recipe.check(self.config.linear_names())
        if survey := self._survey("so the tensors were not compared with it"):
            self.problems += survey.problems() if is_sound else ()
            for stored in filter(None, map(self.config.names.find, survey.transposed())):
                if stored in layers and not self.checkpoint.entry(stored):
                    layers[stored] = replace(layers[stored], shape=layers[stored].shape[::-1])
        if is_sound and (table := self.config.tied_embedding) and self.config.wanted(HEAD):
            layers[HEAD] = replace(layers[table], scheme=FLOAT)
        hidden = self.fields.get("hidden_size")
        return {name: part for name, layer in layers.items() for name, part in self._unstacked(name, layer, hidden)}

    def described_layers(self) -> dict[str, StoredLayer]:
        """Without headers: the layers that the description lists, or else those of the model in config.json."""
        self.notes.append(
            "no weights were checked: this is what the JSON files say, and the tensors have the last word"
        )
        described = self.checkpoint.format
        try:
            if not described.lists_layers and (survey := self._survey("so only the description's rules are shown")):
                shapes = survey.shapes()
                if self.config.recipe:
                    self.config.recipe.check([*shapes, *(["embed_tokens"] if shapes else [])])
                floats = self._floats_in_index()
                return {name: StoredLayer(self._guess(name, floats), shape, False) for name, shape in shapes.items()}
            self.notes.append("a row named * stands for all other linear layers but routers and the head")
            self.notes.append(f"shapes are not known; kernels are those for {_NOMINAL} inputs and outputs")
            rules = described.rules()
        except CheckpointError as error:
            self.problems.append(str(error))
            return {}
        return {name: StoredLayer(entry.scheme if entry else FLOAT, (0, 0), False) for name, entry in rules.items()}

    def rows(self, layers: dict[str, StoredLayer]) -> list[LayerReport]:
        rows = []
        experts: dict[tuple[str, int], dict[str, tuple[str, StoredLayer]]] = defaultdict(dict)
        converted = cache(_converted)
        for name, layer in layers.items():
            layer = converted(layer, self.config.wanted(name))
            if expert := _EXPERT.fullmatch(normal(name)):
                experts[expert[1], int(expert[2])][expert[3]] = name, layer
            elif is_embedding(name) and not layer.scheme.is_float:
                rows.append(self._embedding(name, layer))
            elif name.endswith("experts") and not layer.shape[0]:  # a description's one entry for all of them
                rows.append(replace(self._expert(layer, layer, layer, 0)["up"], name=name))
            else:
                rows.append(replace(self._linear(layer, *self._cut(name, layer)), name=name))
        for (_, index), parts in experts.items():
            own = {role: layer for role, (_, layer) in parts.items()}
            if not own.keys() >= {"up", "down"}:
                rows += [replace(self._linear(layer, False, 1), name=name) for name, layer in parts.values()]
                continue
            planned = self._expert(own.get("gate"), own["up"], own["down"], index % self.split.ranks)
            rows += [replace(planned[role], name=name) for role, (name, _) in parts.items() if role in planned]
        return sorted(rows, key=lambda row: _natural(row.name))

    def _survey(self, consequence: str) -> "Survey | None":
        if "model_type" not in self.checkpoint.config or not find_spec("transformers"):
            return None
        from mixedq.engines.inspection.survey import Survey

        try:
            survey = Survey(self.config)
        except MixedQError as error:
            self.notes.append(f"Transformers could not build the model, {consequence}. {error}")
            return None
        self.gating = survey.experts.gating if survey.experts else self.gating
        return survey

    def _floats_in_index(self) -> Resolver:
        """An index that came without its shards still shows which layers have no scales."""
        folder = self.checkpoint.folder
        indexes = sorted(file for file in folder.files if file.endswith(".safetensors.index.json"))
        listed = folder.json(indexes[0]).get("weight_map") if indexes else None
        layers = self.checkpoint.format.group(listed if isinstance(listed, dict) else ())
        return Resolver(layer for layer, parts in layers.items() if parts.keys() <= {"weight", "bias"})

    def _guess(self, name: str, floats: Resolver) -> LinearScheme:
        """Exporters leave heads and routers float without saying so, and so all outside a described `text_config`."""
        entry = self.checkpoint.format.describe(name)
        outside = "quantization_config" not in self.checkpoint.config and "quantization_config" in self.fields
        if not entry or floats.find(name) or stays_float(name) or (outside and _TOWER.search(name)):
            return FLOAT
        return entry.scheme

    def _unstacked(self, name: str, layer: StoredLayer, hidden: object) -> Iterator[tuple[str, StoredLayer]]:
        if not layer.experts:
            yield name, layer
            return
        is_down = normal(name).endswith("down_proj")
        outputs, inputs = layer.shape
        if layer.transposed or (outputs != inputs and layer.shape[is_down] == hidden):
            outputs, inputs = inputs, outputs
        outputs //= 2 if normal(name).endswith("gate_up_proj") else 1
        part = replace(layer, shape=(outputs, inputs), experts=0)
        yield from ((projection, part) for projection in self.config.projections(name))

    def _cut(self, name: str, layer: StoredLayer) -> tuple[bool, int]:
        """Whether the ranks share out the inputs or the outputs, and into how many parts."""
        ranks, heads = self.split.ranks, self.fields.get("num_key_value_heads")
        if ranks == 1 or is_router(name) or _WHOLE.search(name):
            return False, 1
        if _KEY_OR_VALUE.search(name) and isinstance(heads, int) and 0 < heads < ranks:
            ranks = heads
        along_inputs = bool(_ALONG_INPUTS.search(normal(name)))
        if (width := layer.shape[along_inputs]) % ranks and not stays_float(name):  # engines pad the vocabulary
            side = "inputs" if along_inputs else "outputs"
            self.problems.append(f"layer {name} has {width} {side}, which {ranks} ranks cannot share. Use a divisor.")
        return along_inputs, ranks

    def _embedding(self, name: str, layer: StoredLayer) -> LayerReport:
        """Only a recipe keeps a table compressed."""
        if self.config.wanted(name):
            row = self._linear(layer, *self._cut(name, layer))
            return LayerReport(name, row.scheme, "lookup", row.bytes, row.detail)
        row = self._linear(replace(layer, scheme=FLOAT), *self._cut(name, layer))
        return replace(row, name=name, notes=(f"dequantized from {layer.scheme.name}",))

    def _plan_linear(self, layer: StoredLayer, along_inputs: bool, ranks: int) -> LayerReport:
        weight, notes = _hollow(layer), []
        if along_inputs:
            weight, margins = split_linear(weight, self.split)
            notes = ["its transform spans the input, which is gathered from all ranks"] * margins.gathers
        else:
            weight = weight.rows(slice(-(-weight.shape[0] // ranks)))
        packed = self.backend.create_weights(layer.scheme, *weight.shape, self.dtype)
        return LayerReport.of("", packed, self._bytes(layer, weight), notes)

    def _plan_expert(
        self, gate: StoredLayer | None, up: StoredLayer, down: StoredLayer, index: int
    ) -> dict[str, LayerReport]:
        whole = Expert(_hollow(gate) if gate else None, _hollow(up), _hollow(down))
        own = whole if self.split.ranks == 1 else split_expert(whole, index, self.split)
        expert, count = own or whole, next((self.fields[key] for key in _COUNTS if self.fields.get(key)), 8)
        packed = self.backend.create_moe_weights(
            expert.scheme, count, *expert.down.shape, self.dtype, self.gating, down.has_bias
        )
        rows = {}
        for role, weight in expert.projections.items():
            row = LayerReport.of("", packed, self._bytes(down, weight) if own else 0)
            is_float = all(scheme.is_float for scheme in expert.scheme.projections.values())
            row = LayerReport("", "FLOAT", "float", row.bytes) if is_float else row
            rows[role] = replace(row, scheme=weight.scheme.name, detail=weight.scheme.detail)
        return rows

    def _bytes(self, layer: StoredLayer, weight: Weight) -> int | None:
        return weight.scheme.nbytes(*weight.shape, self.dtype) if layer.shape[0] else None


def _converted(layer: StoredLayer, wanted: LinearScheme | None) -> StoredLayer:
    return layer if wanted is None else replace(layer, scheme=fit_rotation(wanted, layer.shape[1] or _NOMINAL))


def _hollow(layer: StoredLayer) -> Weight:
    """A weight that has a shape and takes no memory."""
    return Weight(layer.scheme, torch.zeros(()).expand(*(size or _NOMINAL for size in layer.shape)))


def _natural(name: str) -> list[str]:
    return [part.zfill(9) if part.isdecimal() else part for part in name.split(".")]
