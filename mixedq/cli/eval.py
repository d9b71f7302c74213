"""`mixedq eval`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from mixedq.cli.options import Device, Json, Model, RecipeText, Revision, TrustRemoteCode, progress_bar
from mixedq.errors import MixedQError, printable

if TYPE_CHECKING:
    from mixedq.quantizer.evaluation import Evaluation


def command(
    model: Model,
    text: Annotated[Path, Option(help="Plain text, or JSON lines of text or chat messages.")],
    recipe: RecipeText = None,
    against: Annotated[str | None, Option(help="The float model. With --recipe, the default is MODEL.")] = None,
    tokens: Annotated[int, Option(min=2, help="How many tokens to score, from the start of the text.")] = 4096,
    window: Annotated[int, Option(min=2, help="How many tokens the model sees at once.")] = 512,
    layers: Annotated[int, Option(min=0, help="How many of the worst layers to list. 0 skips measuring them.")] = 10,
    plot: Annotated[Path | None, Option(help="Draw each layer's error and bits: a .png, .svg or .pdf.")] = None,
    as_json: Json = False,
    device: Device = None,
    dtype: Annotated[str | None, Option(help="The float type of both models. On a CPU, float32 unless told.")] = None,
    revision: Revision = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Measure perplexity, KL divergence from the float model and top-1 agreement."""
    import mixedq
    from mixedq.backends import backend_for, best_device
    from mixedq.engines.generation import load_tokenizer
    from mixedq.quantizer.evaluation import evaluate, layer_losses
    from mixedq.quantizer.plot import draw, new_figure
    from mixedq.quantizer.text import Text, context_length, require_language_model

    if plot and not (against or recipe):
        raise MixedQError("--plot compares layers with the float model's. Name that with --against.")
    figure = plot and new_figure(plot)
    mixedq.MixedQConfig.from_pretrained(model, recipe, revision)  # the cheap checks come first
    name, commit = (against, None) if against else (model, revision)
    is_quantized = mixedq.MixedQConfig.from_pretrained(name, revision=commit).is_quantized
    scored = Text(text, load_tokenizer(model, revision, trust_remote_code), tokens)
    dtype = dtype or ("float32" if backend_for(device or best_device()).name == "cpu" else None)

    def load(name: str, rules: str | None, commit: str | None) -> Any:
        with progress_bar("Loading") as progress:
            options: dict[str, Any] = {"revision": commit, "trust_remote_code": trust_remote_code, "progress": progress}
            return mixedq.load(name, rules, device, dtype, **options)

    loaded = load(model, recipe, revision)
    windows = scored.windows(tokens, context_length(loaded, window))
    require_language_model(loaded, windows, model)
    reference = None
    if against or recipe:
        reference = load(name, "FLOAT" if is_quantized else None, commit)
        require_language_model(reference, windows, name)
    with progress_bar("Scoring") as progress:
        result = evaluate(loaded, windows, reference, progress)
    kernels = sorted({layer.kernel for layer in mixedq.report(loaded)})
    if reference and (layers or plot):
        with progress_bar("Measuring layers") as progress:
            result.layers = layer_losses(loaded, reference, windows, against is not None, progress)
        if not result.layers and set(kernels) - {"float"}:
            result.notes.append("Layers cannot be compared one by one: their weights are rotated, or another model's.")
    if not reference and set(kernels) - {"float"}:
        result.notes.append("For the KL divergence and the layers that lose most, name the float model with --against.")
    if as_json:
        print(json.dumps({**asdict(result), "kernels": kernels}, indent=2))
    else:
        print(printable("\n".join(_lines(result, kernels, layers))))
    if plot:
        if not result.layers:
            raise MixedQError(f"There is no quantized layer to compare with the float model's, so {plot} is not drawn.")
        draw(figure, result.layers, f"{model}: KL {result.kl:.4f}", plot)


def _lines(result: "Evaluation", kernels: list[str], shown: int) -> Iterator[str]:
    yield f"tokens           {result.tokens}"
    yield f"kernels          {', '.join(kernels)}"
    against = f" (float: {result.float_perplexity:.2f})" if result.float_perplexity else ""
    yield f"perplexity       {result.perplexity:.2f}{against}"
    if result.kl is not None:
        spread = f" +- {result.kl_standard_error:.4f}" if result.kl_standard_error else ""
        yield f"KL divergence    {result.kl:.4f}{spread} nats a token"
        yield f"top-1 agreement  {result.top1_agreement:.1%}"
    if worst := sorted(result.layers, key=lambda layer: -layer.kl)[:shown]:
        names, schemes = max(len(layer.name) for layer in worst), max(6, *(len(layer.scheme) for layer in worst))
        yield f"\n{'loses most':{names}}  {'scheme':{schemes}}   bits   error  estimated KL"
        for layer in worst:
            numbers = f"{layer.bits:5.2f}  {layer.error:6.1%}  {layer.kl:12.2e}"
            yield f"{layer.name:{names}}  {layer.scheme:{schemes}}  {numbers}"
    yield from result.notes
