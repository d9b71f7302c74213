"""One run of `mixedq quantize`: every check first, then block after block from the source to the output."""

import math
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path

import torch
from torch import Tensor

from mixedq.backends import backend_for, backend_for_target, best_device
from mixedq.config import HEAD, MixedQConfig
from mixedq.engines.generation import load_tokenizer
from mixedq.errors import MixedQError, RecipeError
from mixedq.layouts import ExpertsLayout
from mixedq.loader import Loader
from mixedq.names import stays_float
from mixedq.quantizer import budget
from mixedq.quantizer.calibration import Calibration, alike, round_layers
from mixedq.quantizer.gptq import FEWEST_TOKENS
from mixedq.quantizer.plan import Planner, as_recipe
from mixedq.quantizer.saving import Export, check_destination, publish, staging, untied
from mixedq.quantizer.source import Hollow, Projection, projections
from mixedq.quantizer.text import Text, context_length, require_language_model
from mixedq.quantizer.writers import CompressedTensorsWriter, writer_class
from mixedq.quantizer.writers.base import Form
from mixedq.recipe import Recipe
from mixedq.reports import readable
from mixedq.schemes import Weight

ProgressBar = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]
LEAST_TOKENS = 256
RECIPE_FILE = "mixedq_recipe.txt"
SPREAD = 16  # calibration windows are drawn from up to this many times as much text
_COMPANIONS = (
    "tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template*", "*.model",
    "*.tiktoken", "tekken.json", "generation_config.json", "*processor_config.json", "*.py", "LICENSE*", "NOTICE*",
)  # fmt: skip


@dataclass
class Job:
    """The fields are the command's arguments."""

    model: str
    out: Path
    recipe: str | None = None
    bits: float | None = None
    choices: str | None = None
    calibration: Path | None = None
    tokens: int = 16384
    window: int = 512
    format: str = CompressedTensorsWriter.name
    target: str | None = None
    portable: bool = False
    overwrite: bool = False
    device: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    progress: ProgressBar = lambda title: nullcontext(lambda done, total: None)
    say: Callable[[str], None] = lambda text: None

    @torch.no_grad()
    def run(self) -> None:
        """What is said along the way is a recipe, with all else as its comments."""
        out, kind = self.out.expanduser().resolve(), writer_class(self.format)
        self._check_arguments(kind is CompressedTensorsWriter)
        check_destination(out, self.overwrite)
        target = backend_for_target(self.target) if self.target else None
        recipe = None if self.recipe is None else Recipe(self.recipe, calibrated=True)
        config = MixedQConfig.from_pretrained(self.model, revision=self.revision)
        if config.checkpoint.folder.path.resolve().is_relative_to(out):
            raise MixedQError(f"{self.out} holds the model that is being read. Name another folder.")
        if recipe:
            recipe.check(config.linear_names())
        text = windows = None
        if self.calibration:
            tokenizer = load_tokenizer(self.model, self.revision, self.trust_remote_code)
            text = Text(self.calibration, tokenizer, SPREAD * self.tokens, LEAST_TOKENS)
        device = backend_for(self.device or best_device()).device
        assert device is not None
        hollow = Hollow(config, device, self.trust_remote_code)
        if text:
            windows = text.windows(self.tokens, context_length(hollow.model, self.window))
            require_language_model(hollow.model, windows, self.model)
        planner = Planner(kind(hollow.dtype), target, self.portable, windows is not None)
        with staging(out) as folder:
            _check_biases(hollow, planner)
            forms = _followed(recipe, hollow, planner) if recipe else self._chosen(hollow, planner, windows, folder)
            self.say(rules := _assign(forms, hollow, planner, folder))
            (folder / RECIPE_FILE).write_text(rules + "\n", encoding="utf-8")
            export = Export(folder, planner.writer)
            self._convert(hollow, windows, export)
            for file in sorted(config.checkpoint.folder.files):
                if any(fnmatch(file, pattern) for pattern in _COMPANIONS):
                    shutil.copyfile(config.checkpoint.folder.fetch(file), folder / file)
            MixedQConfig.from_pretrained(folder)  # what cannot be read back is not published
            publish(folder, out, self.overwrite)
        if config.checkpoint.cache_tensors:
            self.say("# The source's KV-cache scales are left out.")
        self.say(f"# Saved {readable(export.nbytes)} as {kind.name} in {self.out}.".replace("\n", " "))
        self.say("# It runs through mixedq: in vLLM and SGLang with --quantization mixedq, and with mixedq.load.")
        self.say(f"# {export.writer.runs_elsewhere()}")

    def _check_arguments(self, is_default_format: bool) -> None:
        if (self.recipe is None) == (self.bits is None):
            raise MixedQError("Give either --recipe, such as W4A16, or a budget such as --bits 5.")
        if self.choices is not None and self.bits is None:
            raise MixedQError("--choices lists the schemes that --bits chooses from. Give --bits, or leave it out.")
        if self.portable and not is_default_format:
            raise MixedQError(f"Stock Transformers cannot read {self.format}. Leave out --portable or --format.")
        if self.tokens < LEAST_TOKENS:
            raise MixedQError(
                f"{self.tokens} tokens are too few to calibrate on. Give --tokens {LEAST_TOKENS} or more."
            )

    def _chosen(self, hollow: Hollow, planner: Planner, windows: Tensor | None, folder: Path) -> dict[Projection, Form]:
        assert self.bits is not None
        if not (
            layers := [part for block in hollow.blocks for part in projections(block) if not stays_float(part.name)]
        ):
            raise MixedQError(f"{self.model} has no blocks of linear layers to choose schemes for. Give a recipe.")
        ladder = [(text,) for text in self.choices.split(",")] if self.choices is not None else budget.LADDER
        choices = budget.options(layers, planner, ladder)
        allowance = budget.allowance(self.bits, choices, hollow.dtype)
        if windows is None:
            self.say("# Without --calibration, sensitivity is measured on random tokens.")
            shape = budget.TOKENS // 512, context_length(hollow.model, 512)
            vocabulary = hollow.model.get_input_embeddings().num_embeddings
            sample = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0))
            require_language_model(hollow.model, sample, self.model)
        else:
            sample = windows[:: max(1, windows.numel() // budget.TOKENS)]
        with self.progress("Measuring layers") as progress:
            losses = budget.sensitivities(hollow, sample, choices, windows is not None, folder, progress)
        points = [
            [(budget.size(option, hollow.dtype), sum(losses[pair] for pair in option.items())) for option in each]
            for each in choices.values()
        ]
        chosen = (each[index] for each, index in zip(choices.values(), budget.choose(points, allowance), strict=True))
        inside = set(layers)
        rest = [layer for layer in hollow.projections if layer not in inside]
        forms = planner.follow(Recipe("FLOAT"), rest)
        return {layer: form for option in chosen for layer, form in option.items()} | forms

    def _convert(self, hollow: Hollow, windows: Tensor | None, export: Export) -> None:
        calibration = None if windows is None else Calibration(hollow, windows)
        groups = [projections(block) for block in hollow.blocks]
        inside = {layer for group in groups for layer in group}
        last = max(
            (index for index, group in enumerate(groups) if any(layer.is_pending for layer in group)), default=-1
        )
        groups += [[layer] for layer in hollow.projections if layer not in inside and _is_rewritten(layer)]
        written = set[str]()
        with self.progress("Calibrating" if calibration else "Rounding") as progress:
            done, total = 0, sum(math.prod(layer.shape) for group in groups for layer in group)
            for index, group in enumerate(groups):
                with hollow.opened(group) as results:
                    if calibration and index <= last:
                        calibration.fit_block(index)
                    for layers in _siblings(group):
                        round_layers(layers)
                # A stack of experts is one stored tensor: if any of it changes, all of it is written anew.
                stored = {layer.layer for layer in group if _is_rewritten(layer) or layer in hollow.changed}
                for layer in (layer for layer in group if layer.layer in stored):
                    export.add_layer(layer.name, _as_stored(results.pop(layer), layer, hollow))
                    written.add(HEAD if layer.name == HEAD else layer.layer)  # a tied head's source is the embedding
                progress(done := done + sum(math.prod(layer.shape) for layer in group), total)
        if calibration and calibration.rounded_experts:
            self.say(
                f"# {calibration.rounded_experts} experts saw under {FEWEST_TOKENS} tokens, and were only rounded."
            )
        _export_rest(hollow, written, export)


def _followed(recipe: Recipe, hollow: Hollow, planner: Planner) -> dict[Projection, Form]:
    for name in set(hollow.config.linear_names()) - {layer.name for layer in hollow.projections}:
        if (scheme := recipe.scheme_for(name, only_if_named=True)) and not scheme.is_float and stays_float(name):
            raise RecipeError(f"{name} is no linear layer, and is saved only as floats. Leave it out of the recipe.")
    return planner.follow(recipe, hollow.projections)


def _check_biases(hollow: Hollow, planner: Planner) -> None:
    for layer in hollow.projections:
        if layer.stored.has_bias and not layer.layout.bias and not planner.writer.adds_biases:
            raise MixedQError(
                f"Layer {layer.name} has a bias from shifted smoothing, for which {planner.writer.name} has no place. "
                "Use --format modelslim, or start from the float model."
            )


def _assign(forms: dict[Projection, Form], hollow: Hollow, planner: Planner, folder: Path) -> str:
    """Give each layer its scheme, check that the result is worth saving and has room, and return it as a recipe."""
    schemes = {layer: forms[layer].scheme if layer in forms else layer.stored.scheme for layer in hollow.projections}
    if all(scheme.is_float for scheme in schemes.values()) and not hollow.config.is_quantized:
        raise RecipeError("Every layer would stay float. Give a scheme such as W4A16, or fewer bits.")
    for layer, form in forms.items():
        layer.scheme = form.scheme.with_weight(scale=form.scale) if form.scale else form.scheme
        layer.shared_rows = form.shared_rows
    planner.writer.obstacles |= planner.obstacles(schemes)
    dense = (layer for layer in schemes if layer in hollow.names and not isinstance(layer.layout, ExpertsLayout))
    planner.writer.aliases |= {layer.name: hollow.names[layer] for layer in dense}
    sizes = {layer: scheme.nbytes(*layer.shape, hollow.dtype) for layer, scheme in schemes.items()}
    if (needed := sum(sizes.values())) > (free := shutil.disk_usage(folder).free):
        raise MixedQError(f"The output needs {readable(needed)}, and the disk has {readable(free)} free. Make room.")
    blocks = {layer for block in hollow.blocks for layer in projections(block)} or set(schemes)
    counted = [layer for layer in blocks if not stays_float(layer.name)]
    bits = 8 * sum(map(sizes.__getitem__, counted)) / max(1, sum(math.prod(layer.shape) for layer in counted))
    listed = {
        layer.name: scheme for layer, scheme in schemes.items() if not (scheme.is_float and stays_float(layer.name))
    }
    return f"# {bits:.3f} bits a weight in the blocks' linear layers, scales counted\n{as_recipe(listed)}"


def _is_rewritten(layer: Projection) -> bool:
    return not (layer.stored.scheme.is_float and (layer.scheme is None or layer.scheme.is_float))


def _siblings(layers: list[Projection]) -> Iterator[list[Projection]]:
    """What is still pending, in the sets that engines fuse."""
    units = defaultdict(list)
    for layer in layers:
        units[budget.fused_name(layer.name)].append(layer)
    return (each for unit in units.values() for each in alike(unit))


def _as_stored(weight: Weight, layer: Projection, hollow: Hollow) -> Weight:
    """A float layer gets back its type, which for a router may be wider than the model's, and its orientation."""
    if not weight.scheme.is_float:
        return weight
    checkpoint, matrix = hollow.config.checkpoint, weight.codes
    is_float = not checkpoint.entry(layer.layer)
    dtype = checkpoint.infos[checkpoint.layers[layer.layer]["weight"]].dtype if is_float else hollow.dtype
    is_transposed = layer.layout.transposed and not isinstance(layer.layout, ExpertsLayout)
    return replace(weight, codes=(matrix.T if is_transposed else matrix).to(dtype))


def _export_rest(hollow: Hollow, written: set[str], export: Export) -> None:
    """All other tensors go across as they are, but for the norms and routers that took up a rescaling."""
    config, checkpoint = hollow.config, hollow.config.checkpoint
    changed: dict[str, Tensor] = {}
    for module in (module for module in hollow.changed if not isinstance(module, Projection)):
        if not (layer := config.names.find(hollow.names[module])):
            raise MixedQError(
                f"{hollow.names[module]} has no stored tensor of its own. Quantize without --calibration."
            )
        own = {part: tensor for part in ("weight", "bias") if (tensor := getattr(module, part, None)) is not None}
        changed |= {checkpoint.layers[layer][part]: tensor for part, tensor in own.items()}
    names = {name for layer, parts in checkpoint.layers.items() if layer not in written for name in parts.values()}
    loader, tied = Loader(config, hollow.dtype, "cpu"), None if HEAD in written else config.tied_embedding
    for name, tensor in loader.feed(checkpoint.read(names)):
        export.add_float(name, changed[name].to(tensor.dtype) if name in changed else tensor)
        if tied and name == f"{tied}.weight" and export.writer.stores_tied_head:
            export.add_float(f"{HEAD}.weight", tensor)
    export.floats += [HEAD] if tied else []
    export.finish(untied(checkpoint.config) if HEAD in export.writer.layers else checkpoint.config)
