"""The places where mixedq steps into SGLang's model loader."""

import logging
from collections.abc import Callable
from copy import copy
from functools import cache
from importlib.metadata import version
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.model_loader import loader as model_loader
from sglang.srt.runtime_context import get_model, get_parallel, get_spec

from mixedq.config import HEAD
from mixedq.engines.serving import NAME, hook
from mixedq.engines.serving.checks import Setting
from mixedq.engines.serving.session import Session, building, open_config
from mixedq.errors import MixedQError
from mixedq.layouts import LinearLayout
from mixedq.loader import learn_names

TESTED = ("1.0",)
HOW = (
    "Set MIXEDQ_RECIPE, for example to W8A8, or give a 'recipe' under quantization_config in "
    "--json-model-override-args."
)
_SEPARATE_DRAFTS = (None, "NGRAM", "STANDALONE")  # they take only tokens from the target
_WIDTHS = ("intermediate_size", "intermediate_size_mlp", "moe_intermediate_size", "shared_expert_intermediate_size")
_PADDED = {f"original_{size}": size for size in ("num_attention_heads", *_WIDTHS)} | {
    "original_total_num_kv_heads": "num_key_value_heads"
}
_SESSIONS: WeakKeyDictionary[Any, Session] = WeakKeyDictionary()  # by the model's config


@cache
def install() -> None:
    hook(model_loader, "_initialize_model", _initialize_model)
    hook(model_loader, "get_model_architecture", _get_model_architecture)
    hook(model_loader.DefaultModelLoader, "_get_all_weights", _get_all_weights)
    hook(model_loader.DefaultModelLoader, "_get_weights_iterator", _get_weights_iterator)


def _initialize_model(
    original: Callable[..., Any], model_config: Any, load_config: Any, quant_config: Any = None
) -> Any:
    session = _session(model_config, load_config, quant_config) if model_config.quantization == NAME else None
    with building(session):
        model = original(model_config, load_config, quant_config)
        if session:
            _untie_head(session, model, quant_config)
    if session:
        _offer_caches(session, model, quant_config)
        session.attach(model)
        _SESSIONS[model_config] = session
    return model


def _session(model_config: Any, load_config: Any, quant_config: Any) -> Session:
    settings, is_draft = model_config.hf_config.quantization_config, model_config.is_draft_model
    hub = {"cache_dir": load_config.download_dir}
    config = open_config(model_config.model_path, settings.get("recipe"), model_config.revision, **hub)
    if not is_draft:
        config.require_work(HOW)
    _unpad(model_config)
    setting = Setting(
        "SGLang",
        version("sglang"),
        TESTED,
        logging.getLogger("sglang.mixedq"),
        model_config.dtype,
        is_first_rank=get_parallel().tp_rank == 0,
        is_stage=get_parallel().pp_size > 1,
        is_draft=is_draft,
        is_dummy=load_config.load_format == "dummy",
        feeds_draft=get_spec().speculative_algorithm not in _SEPARATE_DRAFTS,
        has_fp8_cache=get_model().kv_cache_dtype.startswith("fp8"),
        unchecked=settings.get("unchecked", ()),
        hub=hub,
    )
    session = Session(config, setting)
    if is_draft and getattr(model_config.hf_text_config, "num_nextn_predict_layers", 0):
        stored = f"model.layers.{model_config.hf_text_config.num_hidden_layers}."
        learn_names(config, lambda name: name.replace(stored, "model.decoder."))
    elif quant_config.mapper:
        learn_names(config, quant_config.mapper._map_name)
    return session


def _unpad(model_config: Any) -> None:
    """On a CPU, SGLang pads heads and widths for its own kernels. mixedq's take the stored sizes, as on a GPU."""
    text, ranks = model_config.hf_text_config, get_parallel().tp_size
    for original, size in _PADDED.items():
        if (stored := getattr(text, original, None)) is None or stored == getattr(text, size, stored):
            continue
        if stored % ranks and (size != "num_key_value_heads" or ranks % stored):
            raise MixedQError(f"The model's {size} of {stored} cannot be split over {ranks} ranks. Change --tp-size.")
        for config in (model_config, model_config.hf_config, text):
            if hasattr(config, size):
                setattr(config, size, stored)


def _untie_head(session: Session, model: Any, quant_config: Any) -> None:
    """A tied head is the embedding itself, and is never offered for quantizing."""
    if not session.quantizes(HEAD, LinearLayout(0, 0, None, is_head=True)):
        return
    for module in list(model.modules()):
        table: Any = getattr(module, HEAD, None)
        if type(table) is VocabParallelEmbedding:
            sizes = table.org_vocab_size, table.embedding_dim
            options = {"enable_tp": table.enable_tp, "use_attn_tp_group": table.use_attn_tp_group}
            setattr(module, HEAD, ParallelLMHead(*sizes, quant_config=quant_config, prefix=HEAD, **options))


def _offer_caches(session: Session, model: Any, quant_config: Any) -> None:
    """Many models never offer their attention layers to the config."""
    for name, layer in model.named_modules() if session.setting.has_fp8_cache else ():
        if isinstance(layer, RadixAttention):
            layer.quant_method, session.caches[name] = BaseKVCacheMethod(quant_config), layer
            layer.quant_method.create_weights(layer)


def _get_model_architecture(original: Callable[..., Any], model_config: Any) -> Any:
    """For a method that it does not know, SGLang would swap Mixtral for a variant without fused experts."""
    if model_config.quantization == NAME:
        model_config = copy(model_config)
        model_config.quantization = None
    return original(model_config)


def _get_all_weights(original: Callable[..., Any], loader: Any, model_config: Any, model: Any) -> Any:
    if session := getattr(model, "mixedq_session", None):
        secondary = chain.from_iterable(map(loader._get_weights_iterator, getattr(model, "secondary_weights", ())))
        return session.stream(model_config.model_path, model_config.revision, secondary)
    return original(loader, model_config, model)


def _get_weights_iterator(original: Callable[..., Any], loader: Any, source: Any, **options: Any) -> Any:
    """An update from disk comes this way."""
    if source.model_config is not None and (session := _SESSIONS.get(source.model_config)):
        return session.stream(source.model_or_path, source.revision)
    return original(loader, source, **options)
