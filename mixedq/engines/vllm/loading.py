"""The two places where mixedq steps into vLLM's model loader."""

import time
from collections.abc import Callable
from functools import cache
from itertools import chain
from typing import Any

import vllm
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.model_executor.model_loader import DefaultModelLoader, base_loader
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

from mixedq.config import MixedQConfig
from mixedq.engines.serving import NAME, hook
from mixedq.engines.serving.checks import Setting
from mixedq.engines.serving.session import Session, building, open_config

TESTED = ("0.36", "0.23")  # the second is the one that vllm-ascend runs on
_SEPARATE_DRAFTS = ("ngram", "ngram_gpu", "suffix", "draft_model")  # they take only tokens from the target


@cache
def install() -> None:
    hook(base_loader, "initialize_model", _initialize_model)
    hook(DefaultModelLoader, "get_all_weights", _get_all_weights)


def open_model(model_config: Any, **hub: Any) -> MixedQConfig:
    recipe = model_config.hf_config.quantization_config.get("recipe")
    return open_config(_located(model_config), recipe, model_config.revision, **hub)


def _located(model_config: Any) -> str:
    """With VLLM_USE_MODELSCOPE, a model's id is not the Hugging Face hub's."""
    return maybe_download_from_modelscope(model_config.model, model_config.revision) or model_config.model


def _initialize_model(original: Callable[..., Any], vllm_config: Any, **options: Any) -> Any:
    model_config = options.get("model_config") or vllm_config.model_config
    session = _session(vllm_config, model_config) if model_config.quantization == NAME else None
    with building(session):
        model = original(vllm_config=vllm_config, **options)
    if session:
        session.attach(model)
        # Graphs are cached by the model's config, and depend on the kernels that loading settles on.
        key = "mixedq_draft_digest" if session.setting.is_draft else "mixedq_digest"
        session.on_loaded = lambda: setattr(vllm_config.model_config.hf_config, key, session.digest())
    return model


def _session(vllm_config: Any, model_config: Any) -> Session:
    settings, speculation = model_config.hf_config.quantization_config, vllm_config.speculative_config
    is_draft = model_config.runner_type == "draft"
    hub = {"token": vllm_config.model_config.hf_token, "cache_dir": vllm_config.load_config.download_dir}
    if not is_draft and getattr(vllm_config.quant_config, "location", None) == model_config.model:
        config = vllm_config.quant_config.mixedq
        config.checkpoint.folder.token = hub["token"]  # which it lost when it was pickled
    else:
        config = open_model(model_config, **hub)
    setting = Setting(
        "vLLM",
        vllm.__version__,
        TESTED,
        init_logger("vllm.mixedq"),
        model_config.dtype,
        is_first_rank=get_tensor_model_parallel_rank() == 0,
        is_stage=get_pp_group().world_size > 1,
        is_draft=is_draft,
        is_dummy=vllm_config.load_config.load_format == "dummy",
        feeds_draft=speculation is not None and speculation.method not in _SEPARATE_DRAFTS,
        has_fp8_cache=vllm_config.cache_config.cache_dtype in ("fp8", "fp8_e4m3", "fp8_e5m2"),
        refuses_surplus=True,
        unchecked=settings.get("unchecked", ()),
        hub=hub,
    )
    return Session(config, setting)


def _get_all_weights(original: Callable[..., Any], loader: Any, model_config: Any, model: Any) -> Any:
    if session := getattr(model, "mixedq_session", None):
        loader.counter_before_loading_weights = time.perf_counter()
        secondary = chain.from_iterable(map(loader._get_weights_iterator, getattr(model, "secondary_weights", ())))
        return session.stream(_located(model_config), model_config.revision, secondary)
    return original(loader, model_config, model)
