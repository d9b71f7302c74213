"""`mixedq run`."""

import os
import sys
from contextlib import nullcontext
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
    import mixedq
    from mixedq.engines.generation import generate, load_tokenizer
    from mixedq.engines.parallel import launched_ranks
    from mixedq.reports import readable

    with launched_ranks(device) as (rank, parallel, place):
        if parallel and prompt == "-":
            raise MixedQError("Several ranks cannot share standard input. Give the prompt as an argument.")
        if not (prompt := _text(prompt)).strip():
            raise MixedQError("The prompt is empty. Give some text.")
        with nullcontext() if rank else progress_bar("Loading") as progress:
            loaded = mixedq.load(
                model,
                recipe,
                place,
                dtype,
                revision=revision,
                trust_remote_code=trust_remote_code,
                parallel=parallel,
                progress=progress,
            )
            if not (hasattr(loaded, "can_generate") and loaded.can_generate()):
                raise MixedQError(f"A {type(loaded).__name__} does not generate text. Open it with mixedq.load.")
            tokenizer = load_tokenizer(model, revision, trust_remote_code)
        if report and not rank:
            print(mixedq.report(loaded), file=sys.stderr)
        timing = generate(loaded, tokenizer, prompt, None if rank else _show, max_tokens, temperature, chat)
    if not rank:
        print(flush=True)
        weights = sum(tensor.nbytes for tensor in (*loaded.parameters(), *loaded.buffers()))
        print(f"{timing}; weights {readable(weights)}{_peak_memory(loaded.device.type)}", file=sys.stderr)


def _text(prompt: str) -> str:
    data = sys.stdin.buffer.read() if prompt == "-" else os.fsencode(prompt)
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeError as error:
        raise MixedQError(f"The prompt cannot be read as text: {error}. Save it as UTF-8.") from error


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
