"""The one config class: a checkpoint, a recipe, and so a scheme for every layer."""

import os
import re
from collections.abc import Iterator
from itertools import islice

from mixedq.backends.memo import digest
from mixedq.errors import CheckpointError, RecipeError
from mixedq.formats.base import Unquantized
from mixedq.formats.checkpoint import Checkpoint
from mixedq.formats.folder import Folder
from mixedq.names import Resolver, normal
from mixedq.recipe import Recipe
from mixedq.schemes import LinearScheme

HEAD = "lm_head"
_SHOWN_PROBLEMS = 3
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|tok_embeddings|embeddings|shared)$")


class MixedQConfig:
    """Plain picklable data, the same in every engine and on every device."""

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe | None = None) -> None:
        self.checkpoint, self.recipe = checkpoint, recipe
        self.names = Resolver(checkpoint.layers, checkpoint.format.fused())

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        recipe: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        subfolder: str | None = None,
        cache_dir: str | None = None,
    ) -> "MixedQConfig":
        """Read and check a model's descriptions and headers. No weight is read or downloaded."""
        parsed = None if recipe is None else Recipe(recipe)
        config = cls(Checkpoint(Folder.open(model, revision, token, subfolder, cache_dir)), parsed)
        if problems := list(islice(dict.fromkeys(config.checkpoint.problems()), _SHOWN_PROBLEMS)):
            raise CheckpointError("\n".join(problems))
        if parsed:
            parsed.check(config.linear_names())
        return config

    @property
    def is_quantized(self) -> bool:
        """Whether the stored checkpoint is."""
        return not isinstance(self.checkpoint.format, Unquantized)

    @property
    def tied_embedding(self) -> str | None:
        """The stored embedding that is also the output head, if no head is stored."""
        config = self.checkpoint.config
        tied = config.get("tie_word_embeddings", (config.get("text_config") or {}).get("tie_word_embeddings", True))
        if not tied or self.names.find(HEAD):
            return None
        tables = (
            name for name in self.checkpoint.layers if _EMBEDDING.search(name) and self.checkpoint.is_matrix(name)
        )
        return min(tables, key=lambda name: len(normal(name)), default=None)

    def require_work(self, how: str) -> None:
        """A float checkpoint without a recipe is a mistake. `how` says how the caller takes a recipe."""
        if not self.is_quantized and self.recipe is None:
            raise RecipeError(f"{self.checkpoint.folder.location} is not quantized, and no recipe is given. {how}")

    def wanted(self, name: str, only_if_named: bool = False) -> LinearScheme | None:
        """The scheme that the recipe converts a layer to, or None if it stays as it is stored."""
        return self.recipe.scheme_for(name, only_if_named) if self.recipe else None

    def linear_names(self) -> Iterator[str]:
        """What recipes match: stored matrices, each projection of each stacked expert, and a tied head."""
        for layer in filter(self.checkpoint.is_matrix, self.checkpoint.layers):
            yield from self.projections(layer)
        if self.tied_embedding:
            yield HEAD

    def projections(self, layer: str) -> list[str]:
        """A stored layer itself or, for a stack, the names that its experts' projections would have."""
        if not (experts := self.checkpoint.stored(layer).experts):
            return [layer]
        roles = normal(layer).rpartition(".")[2].removesuffix("_proj").split("_")
        return [stacked_name(layer, index, role) for index in range(experts) for role in roles]

    def digest(self) -> str:
        """Differs whenever the layers' schemes or shapes could; for compilation caches."""
        return digest(str(self.recipe), self.checkpoint.format, list(self.checkpoint.infos.items()))


def stacked_name(layer: str, index: int, role: str) -> str:
    """The name that an expert's projection would have if the stack `layer` were stored one by one."""
    return f"{layer.rpartition('.')[0].removesuffix('.experts')}.experts.{index}.{role}_proj"
