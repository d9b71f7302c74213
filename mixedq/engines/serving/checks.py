"""Whether a checkpoint and an engine's model belong together."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from mixedq.config import MixedQConfig
from mixedq.engines.serving.floats import block_of
from mixedq.errors import CheckpointError, MixedQError
from mixedq.formats.checkpoint import Checkpoint
from mixedq.loader import Loader, biased_norms, misfit, misfits
from mixedq.names import Patterns, normal, stays_float

# Stored tensors that a model may leave unread: buffers that it computes, heads that it ties or does without,
# draft layers, other ranks' experts.
_OPTIONAL = re.compile(
    r"rotary|inv_freq|position_ids|masked_bias|attn\.bias|attention\.bias|lm_head|pooler|indexer|mtp|experts\.\d"
)
_EXCUSE = "If the model is meant to do so, list such tensors under 'unchecked' in the quantization_config override."


@dataclass(frozen=True)
class Setting:
    """What a session must know of the engine and of its model's role."""

    engine: str
    version: str
    tested: tuple[str, ...]  # releases, as major.minor
    logger: logging.Logger
    dtype: torch.dtype
    is_first_rank: bool = True
    is_stage: bool = False  # of a pipeline
    is_draft: bool = False
    is_dummy: bool = False
    feeds_draft: bool = False  # a draft model takes this one's hidden states
    has_fp8_cache: bool = False
    refuses_surplus: bool = False  # the engine does so itself, except for biases
    unchecked: Sequence[str] = ()  # tensors that the user allows to be missing or surplus
    hub: Mapping[str, Any] = field(default_factory=dict, repr=False)  # `token` and `cache_dir`


class Audit:
    """Knows which of the checkpoint's blocks this model has: a pipeline stage or a draft has only some."""

    def __init__(self, config: MixedQConfig, setting: Setting) -> None:
        self.config, self.setting = config, setting
        self._blocks: dict[str, set[int]] = {}
        self._unchecked = Patterns(((pattern, None) for pattern in setting.unchecked), floating=True)
        folder = config.checkpoint.folder
        if self.setting.feeds_draft and folder.has("optional/quarot.safetensors"):
            raise MixedQError(
                f"{folder.location} is rotated by QuaRot, so a draft model would get hidden states that it cannot "
                "read. Serve it without that draft, or with n-gram drafting."
            )

    def built(self, name: str) -> None:
        """The engine builds a layer of this name."""
        for layer in filter(None, self.config.names.shards(name).values()):
            if block := block_of(layer):
                self._blocks.setdefault(block[0], set()).add(block[1])

    def attach(self, model: nn.Module) -> None:
        for name, _ in () if self.setting.is_draft else model.named_parameters():
            self.built(name.rpartition(".")[0])

    def is_here(self, name: str) -> bool:
        """False for a tensor in a block that this model leaves to another."""
        block = block_of(name)
        return block is None or block[1] in self._blocks.get(block[0], block[1:])

    def biased_norms(self, model: nn.Module) -> dict[str, nn.Module]:
        """The norms that gain a bias, by that tensor's stored name."""
        return {stored: model.get_submodule(name) for stored, name in biased_norms(self.config, model).items()}

    def require_match(self, unwritten: list[str], reads: dict[str, bool]) -> None:
        """Raise for the model's parameters that are not stored, and for stored tensors that it has no place for."""
        elsewhere = (name for name in self.config.checkpoint.infos if not self.is_here(name))
        loaded = {block_of(name) for name, is_read in reads.items() if is_read} - {None}
        unread = (name for name, is_read in reads.items() if not is_read)
        surplus = [name for name in unread if self._is_surplus(name, block_of(name) in loaded)]
        surplus += filter(self._is_past_the_end, elsewhere)
        if problems := misfits(filter(self._is_missing, unwritten), surplus):
            raise misfit(self.config.checkpoint, *problems, otherwise=_EXCUSE)

    def require_same_layers(self, other: Checkpoint) -> None:
        """A reload must fit the layers that are built."""
        own = self.config.checkpoint
        for name in sorted(own.infos.keys() | other.infos.keys()):
            layer = name.rpartition(".")[0]
            kinds = [
                name in c.infos and (c.infos[name].shape, layer in c.layers and c.entry(layer)) for c in (own, other)
            ]
            if kinds[0] != kinds[1]:
                raise CheckpointError(
                    f"{other.folder.location} differs from {own.folder.location} in more than values, first at "
                    f"{name}. Restart the engine on it."
                )

    def notes(self, loader: Loader) -> Iterator[str]:
        """What the checkpoint or the recipe asks for and the engine does not do."""
        checkpoint = self.config.checkpoint
        if checkpoint.cache_tensors and not self.setting.has_fp8_cache:
            yield "the checkpoint has KV-cache scales, but the cache is not FP8 and does not use them"
        if self.setting.has_fp8_cache and not checkpoint.cache_tensors:
            yield "the KV cache is FP8, but the checkpoint has no scales for it, so they are 1.0"
        for layer in filter(self.is_here, loader.left_float()):
            yield f"{layer} stays float: the engine's model needs it so"

    def _is_missing(self, name: str) -> bool:
        layer, _, part = name.rpartition(".")
        is_stored = part in self.config.checkpoint.layers.get(self.config.names.find(layer) or "", ())
        is_shared = stays_float(layer) and (
            self.setting.is_draft or bool(self.config.tied_embedding and "head" in name)
        )
        return not (is_stored or is_shared or name in self._unchecked)

    def _is_surplus(self, name: str, is_in_loaded_block: bool) -> bool:
        if self.setting.is_draft or name in self._unchecked or _OPTIONAL.search(name):
            return False
        if self.setting.refuses_surplus and not name.endswith(".bias"):
            return False
        has_towers = any(key in self.config.checkpoint.config for key in ("vision_config", "audio_config"))
        return is_in_loaded_block or not (has_towers or self.setting.is_stage)

    def _is_past_the_end(self, name: str) -> bool:
        """A decoder layer that neither another stage nor a draft would take."""
        fields, block = self.config.checkpoint.config, block_of(normal(name))
        fields = fields.get("text_config") or fields
        layers = fields.get("num_hidden_layers", 2**31) + (fields.get("num_nextn_predict_layers") or 0)
        return block is not None and block[0] == "layers." and block[1] >= layers and name not in self._unchecked


def cache_scales(config: MixedQConfig, scales: dict[str, Tensor], attention: str) -> dict[str, Tensor]:
    """An attention layer's FP8 scales as `k_scale`, `v_scale`..., however the checkpoint spells them."""
    block = block_of(normal(attention))
    found = {name.rpartition(".")[2]: scale for name, scale in scales.items() if block_of(normal(name)) == block}
    if (both := found.pop("kv_scale", None)) is not None:
        found |= {"k_scale": both, "v_scale": both}
    for role in ("k_scale", "v_scale"):
        if role not in found or found[role].numel() != 1 or found[role] <= 0:
            raise CheckpointError(
                f"{config.checkpoint.folder.location}: layer {attention} has no single, positive {role} for an FP8 "
                "KV cache. Serve it without --kv-cache-dtype, or export it with per-tensor cache scales."
            )
    return {role: scale.float().reshape(()) for role, scale in found.items() if scale.numel() == 1}
