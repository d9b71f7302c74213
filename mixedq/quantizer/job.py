"""One run of `mixedq quantize`: every check first, then the choice of schemes, then the work."""

import math
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from mixedq.backends import backend_for, backend_for_target, best_device
from mixedq.config import MixedQConfig
from mixedq.engines.generation import load_tokenizer
from mixedq.engines.streaming import Progress
from mixedq.errors import MixedQError, RecipeError
from mixedq.layouts import ExpertsLayout
from mixedq.names import stays_float
from mixedq.quantizer import budget, sensitivity
from mixedq.quantizer.calibration import Calibration
from mixedq.quantizer.conversion import convert
from mixedq.quantizer.destination import COMPANIONS, RECIPE_FILE, check_destination, matching, publish, staging
from mixedq.quantizer.export import Export
from mixedq.quantizer.gptq import FEWEST_TOKENS
from mixedq.quantizer.plan import Planner, as_recipe
from mixedq.quantizer.source import Hollow, Projection, projections
from mixedq.quantizer.text import Text, context_length, require_language_model
from mixedq.quantizer.writers import CompressedTensorsWriter, writer_class
from mixedq.quantizer.writers.base import Form
from mixedq.recipe import Recipe
from mixedq.reports import readable

ProgressBar = Callable[[str], AbstractContextManager[Progress]]
LEAST_TOKENS = 256
SPREAD = 16  # calibration windows are drawn from up to this many times as much text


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
        _check_biases(hollow, planner)
        with staging(out, out.parent) as folder:
            for file in matching(config.checkpoint.folder.files, COMPANIONS):
                (folder / file).parent.mkdir(exist_ok=True)
                shutil.copyfile(config.checkpoint.folder.fetch(file), folder / file)
            forms = _followed(recipe, hollow, planner) if recipe else self._chosen(hollow, planner, windows, folder)
            self.say(rules := _assign(forms, hollow, planner, folder))
            (folder / RECIPE_FILE).write_text(rules + "\n", encoding="utf-8")
            export = Export(folder, planner.writer)
            calibration = None if windows is None else Calibration(hollow, windows)
            with self.progress("Calibrating" if calibration else "Rounding") as progress:
                convert(hollow, calibration, export, progress)
            MixedQConfig.from_pretrained(folder)  # what cannot be read back is not published
            publish(folder, out, self.overwrite)
        if calibration and (rare := calibration.rounded_experts):
            self.say(f"# {rare} experts saw under {FEWEST_TOKENS} tokens, and were only rounded.")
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
            shape = sensitivity.TOKENS // 512, context_length(hollow.model, 512)
            vocabulary = hollow.model.get_input_embeddings().num_embeddings
            sample = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0))
            require_language_model(hollow.model, sample, self.model)
        else:
            sample = windows[:: max(1, windows.numel() // sensitivity.TOKENS)]
        with self.progress("Measuring layers") as progress:
            losses = sensitivity.sensitivities(hollow, sample, choices, windows is not None, folder, progress)
        points = [
            [(budget.size(option, hollow.dtype), sum(losses[pair] for pair in option.items())) for option in each]
            for each in choices.values()
        ]
        chosen = (each[index] for each, index in zip(choices.values(), budget.choose(points, allowance), strict=True))
        inside = set(layers)
        rest = [layer for layer in hollow.projections if layer not in inside]
        forms = planner.follow(Recipe("FLOAT"), rest)
        return {layer: form for option in chosen for layer, form in option.items()} | forms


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
