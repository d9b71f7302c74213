"""What the vLLM and SGLang plugins share. Engines import this file in every process, so it imports little."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any

from mixedq.engines.descriptions import drop_descriptions
from mixedq.errors import MixedQError, RecipeError

NAME = "mixedq"
_KEYS = ("quant_method", "recipe", "unchecked", "packed_modules_mapping", "hf_config")  # SGLang adds the last two


def hook(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Call `around(original, ...)` in place of one of an engine's functions."""
    if not callable(original := getattr(owner, name, None)):
        raise MixedQError(
            f"mixedq does not fit this engine release: {owner.__name__} has no {name}. "
            "Upgrade mixedq, or install a release that its docs list as tested."
        )
    setattr(owner, name, wraps(original)(lambda *arguments, **options: around(original, *arguments, **options)))


def take_over(quantization: str | None, hf_config: Any) -> None:
    """If the user chose mixedq, leave only its settings in the model's config."""
    given = getattr(hf_config, "quantization_config", None)
    given = given if isinstance(given, dict) else {}
    if (quantization or given.get("quant_method") or "").lower() != NAME:
        return
    is_ours = given.get("quant_method") == NAME or ("quant_method" not in given and "recipe" in given)
    settings = {"recipe": os.environ.get("MIXEDQ_RECIPE") or None, **(given if is_ours else {}), "quant_method": NAME}
    if unknown := settings.keys() - _KEYS:
        raise RecipeError(f"quantization_config has the unknown key {min(unknown)!r}. Use 'recipe' or 'unchecked'.")
    unchecked = settings.get("unchecked", [])
    if not isinstance(unchecked, list) or not all(isinstance(pattern, str) for pattern in unchecked):
        raise RecipeError(f"'unchecked' in quantization_config is a list of tensor names, not {unchecked!r}.")
    if settings["recipe"] is not None:
        from mixedq.recipe import Recipe

        settings["recipe"] = str(Recipe(settings["recipe"]))  # as rules: workers on other hosts lack the file
    drop_descriptions(hf_config)
    hf_config.quantization_config = settings
