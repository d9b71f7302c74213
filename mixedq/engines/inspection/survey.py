"""What Transformers' model of a checkpoint expects, found on the meta device."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion

from mixedq.config import MixedQConfig
from mixedq.engines.modules import find_layers
from mixedq.engines.transformers import find_class, renaming, skeleton_of
from mixedq.errors import MixedQError
from mixedq.layouts import ExpertsLayout, LinearLayout
from mixedq.loader import Loader, biased_norms, learn_names, misfit, misfits

Tensors = dict[str, torch.Tensor]
Rename = Callable[[Tensors], Tensors]


class Survey:
    """Raises a MixedQError if Transformers cannot build the model. It never runs a checkpoint's own code."""

    def __init__(self, config: MixedQConfig) -> None:
        model_class, model_config = find_class(config.checkpoint, False)
        try:
            self.model = skeleton_of(model_class, model_config)
        except Exception as error:  # each model validates in its own way
            raise MixedQError(f"Transformers cannot build {model_class.__name__}: {error}") from error
        self.config, self.layers = config, list(find_layers(self.model))
        self.experts = next((layout for *_, layout in self.layers if isinstance(layout, ExpertsLayout)), None)

    def shapes(self) -> dict[str, tuple[int, int]]:
        """Outputs and inputs by the layers' likely stored names, with experts one by one.

        Transformers' way back to stored names can rename too much, such as a language model's `layers` along with
        its vision tower's. The model's own names stand in where the description, or that word, fits them better.
        """

        def fit(rename: Rename) -> tuple[int, int]:
            names = [name.removesuffix(".weight") for name in rename(self._matrices())]
            describe = self.config.checkpoint.format.describe
            return sum(describe(name) is None for name in names), any("layers." in name for name in names)

        namings: list[Rename] = [partial(revert_weight_conversion, self.model), dict]
        return self._shapes(max(namings, key=fit))

    def _matrices(self) -> Tensors:
        linear = ((name, layout) for name, _, layout in self.layers if isinstance(layout, LinearLayout))
        return {f"{name}.weight": torch.empty(layout.outputs, layout.inputs, device="meta") for name, layout in linear}

    def _shapes(self, rename: Rename) -> dict[str, tuple[int, int]]:
        stacks = defaultdict[ExpertsLayout, Tensors](dict)
        for name, layer, layout in self.layers:
            if isinstance(layout, ExpertsLayout):
                stacks[layout][f"{name}.down_proj"] = layer.down_proj.data[:1]
        stored = rename(self._matrices())
        shapes = {name.removesuffix(".weight"): (matrix.shape[0], matrix.shape[1]) for name, matrix in stored.items()}
        for layout, samples in stacks.items():
            for name in rename(samples):
                parent = re.sub(r"(\.experts\..*|\.\w+\.weight)$", "", name)
                leaves = {"gate": "w1", "up": "w3", "down": "w2"} if ".w2." in name else {}
                for index, (role, shape) in product(range(layout.experts), layout.shapes.items()):
                    shapes[f"{parent}.experts.{index}.{leaves.get(role, role + '_proj')}"] = shape
        return shapes

    def transposed(self) -> Iterator[str]:
        """The layers whose float weights are stored as [K, N]."""
        return (name for name, _, layout in self.layers if isinstance(layout, LinearLayout) and layout.transposed)

    def problems(self) -> Iterator[str]:
        """Where the stored tensors do not fit the model: the loader's own checks, and then the float tensors."""
        learn_names(self.config, renaming(self.model))
        loader, claimed = Loader(self.config, torch.float32, "meta"), set()
        failed = False
        for name, _, layout in self.layers:
            try:
                claim = (
                    loader.linear(name, layout) if isinstance(layout, LinearLayout) else loader.experts(name, layout)
                )
            except MixedQError as error:
                failed = True
                yield str(error)
            else:
                claimed.update([name] if claim is not None else [])
        if not failed:
            yield from (str(misfit(loader.checkpoint, problem)) for problem in self._float_problems(loader, claimed))

    def _float_problems(self, loader: Loader, claimed: set[str]) -> list[str]:
        model, state = self.model, self.model.state_dict()
        steps = get_model_conversion_mapping(model)
        tables = [[step for step in steps if isinstance(step, kind)] for kind in (WeightRenaming, WeightConverter)]
        spare = _any_of(r"rotary_emb\.inv_freq", r"position_ids$", *model._keys_to_ignore_on_load_unexpected or ())
        found, surplus, shapes, added = set(), [], [], biased_norms(self.config, model)
        for name, shape in self._floats(loader):
            key, converter = rename_source_key(name, *tables, model.base_model_prefix, state)
            key = name if key not in state and name in state else key
            found.add(key)
            if converter:  # it changes the shape, and may fill several parameters
                step = next(step for step in tables[1] if converter in step.source_patterns)
                found.update(key.replace(step.target_patterns[0], target) for target in step.target_patterns)
            elif key in state:
                shapes.append((name, state[key].shape if shape is None else shape, state[key].shape))
            elif not spare.search(key) and name not in added:
                surplus.append(name)
        for pair in getattr(model, "all_tied_weights_keys", {}).items():
            found.update(pair if found.intersection(pair) else ())
        optional = _any_of(*model._keys_to_ignore_on_load_missing or ())
        missing = (key for key in state.keys() - found if key.rpartition(".")[0] not in claimed)
        return misfits((key for key in missing if not optional.search(key)), surplus, shapes)

    def _floats(self, loader: Loader) -> Iterator[tuple[str, tuple[int, ...] | None]]:
        """What the loader would pass on to the model."""
        checkpoint = self.config.checkpoint
        for layer, parts in checkpoint.layers.items():
            taken = ("weight", "bias") if loader.claimed(layer) else ()
            if not checkpoint.entry(layer):
                yield from ((name, checkpoint.infos[name].shape) for part, name in parts.items() if part not in taken)
            elif not taken:
                yield (layer if checkpoint.stored(layer).experts else f"{layer}.weight"), None
                yield from [(parts["bias"], None)] if "bias" in parts else []


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(f"({pattern})" for pattern in patterns) or "(?!)")
