"""Hiding a checkpoint's description from a library, which would apply its own quantizer or refuse the format."""

from typing import Any

_KEYS = ("quantization_config", "compression_config")


def without_descriptions(fields: dict[str, Any]) -> dict[str, Any]:
    """A copy of a config.json's fields."""
    kept = {key: value for key, value in fields.items() if key not in _KEYS}
    return {key: without_descriptions(value) if isinstance(value, dict) else value for key, value in kept.items()}


def drop_descriptions(config: Any) -> None:
    """The same for one of Transformers' config objects, in place."""
    for part in (
        config,
        *(getattr(config, name, None) for name in ("text_config", *getattr(config, "sub_configs", ()))),
    ):
        for key in _KEYS:
            getattr(part, "__dict__", {}).pop(key, None)
