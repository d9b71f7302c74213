"""`mixedq run`."""

import sys
from typing import Annotated

from typer import Argument, Option

from mixedq.cli.options import Device, Dtype, Model, RecipeText, Revision, TrustRemoteCode, progress_bar
from mixedq.errors import MixedQError, printable


def command(
    model: Model,
    prompt: Annotated[str, Argument(help="What to ask. '-' reads it from standard input.")],
    recipe: RecipeText = None,
    max_tokens: Annotated[int, Option(min=1, help="The most tokens to generate.")] = 256,
    temperature: Annotated[float, Option(min=0, help="0 is greedy; above that, tokens are sampled.")] = 0,
    chat: Annotated[bool, Option(help="Use the model's chat template, if it has one.")] = True,
    report: Annotated[bool, Option("--report", help="Print each layer's scheme and kernel first.")] = False,
    device: Device = None,
    dtype: Dtype = None,
    revision: Revision = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Answer a prompt, quantizing the model first if there is a recipe."""
    if not (prompt := sys.stdin.read() if prompt == "-" else prompt).strip():
        raise MixedQError("The prompt is empty. Give some text.")
    import mixedq
    from mixedq.engines.generation import generate, load_tokenizer
    from mixedq.reports import readable

    with progress_bar("Loading") as progress:
        loaded = mixedq.load(
            model, recipe, device, dtype, revision=revision, trust_remote_code=trust_remote_code, progress=progress
        )
        tokenizer = load_tokenizer(model, revision, trust_remote_code)
    if report:
        print(mixedq.report(loaded), file=sys.stderr)
    timing = generate(loaded, tokenizer, prompt, _show, max_tokens, temperature, chat)
    print(flush=True)
    weights = sum(tensor.nbytes for tensor in (*loaded.parameters(), *loaded.buffers()))
    print(f"{timing}; weights {readable(weights)}{_peak_memory(loaded.device.type)}", file=sys.stderr)


def _show(text: str) -> None:
    print(printable(text), end="", flush=True)


def _peak_memory(device_type: str) -> str:
    import torch

    from mixedq.reports import readable

    if device_type != "cpu":
        return f", peak device memory {readable(torch.accelerator.max_memory_allocated())}"
    if sys.platform == "win32":
        return ""
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return f", peak memory {readable(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit)}"
