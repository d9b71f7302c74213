"""What a recipe means for a diffusion model, and for the several models of a pipeline."""

import re
from collections.abc import Iterable, Mapping

from mixedq.recipe import Recipe
from mixedq.schemes import LinearScheme

_MAIN = re.compile(r"transformer|unet|text_encoder|controlnet|^(prior|decoder|mllm)$")
# A denoiser's embeddings and output head, by their top-level module.
_ENDS = re.compile(r"embed|^time_|^(img|txt|proj)_in$|^(norm|proj)_out|^final_layer$|^caption_projection$")


class ComponentRecipe(Recipe):
    """A recipe as one model sees it. Its rules match `component.layer`."""

    def __init__(self, recipe: Recipe, component: str = "", is_diffusers: bool = False) -> None:
        vars(self).update(vars(recipe))
        self.component, self.is_diffusers = component, is_diffusers

    @classmethod
    def of(cls, model: object, recipe: Recipe, component: str = "") -> "ComponentRecipe":
        """For a built model. A recipe that has a component keeps it."""
        return cls(recipe, getattr(recipe, "component", component), hasattr(model, "register_to_config"))

    def scheme_for(self, name: str, only_if_named: bool = False) -> LinearScheme | None:
        top = name.partition(".")[0]
        if self.is_diffusers and _ENDS.search(top) and not super().scheme_for(_joined(self.component, top), True):
            only_if_named = True
        return super().scheme_for(_joined(self.component, name), only_if_named)


def is_main(component: str) -> bool:
    """Whether this is a denoiser or a text encoder."""
    return bool(_MAIN.search(component))


def covers(recipe: Recipe, component: str) -> bool:
    """Denoisers and text encoders are quantized; a VAE or the like only by a rule that names it."""
    return is_main(component) or recipe.scheme_for(component, only_if_named=True) is not None


def check_components(recipe: Recipe, layers: Mapping[str, Iterable[str]]) -> None:
    recipe.check(_joined(component, name) for component, names in layers.items() for name in names)


def _joined(component: str, name: str) -> str:
    return f"{component}.{name}" if component else name
