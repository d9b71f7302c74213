"""SGLang plugin that lets MLA models (DeepSeek) use the `torch_native` attention backend."""


def register() -> None:
    """Always choose absorbed MLA: `torch_native` cannot run the expanded form used for prefill."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    handlers.AttentionBackendRegistry.register("torch_native", lambda attention, batch: handlers.AttnForwardMethod.MLA)
