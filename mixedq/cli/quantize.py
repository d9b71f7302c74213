"""`mixedq quantize`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mixedq.cli.options import Device, Model, RecipeText, Revision, TrustRemoteCode, progress_bar
from mixedq.errors import printable


def command(
    model: Model,
    out: Annotated[Path, Argument(help="The folder to create.")],
    recipe: RecipeText = None,
    bits: Annotated[
        float | None, Option(help="Choose the schemes that lose least within this average, scales counted.")
    ] = None,
    choices: Annotated[str | None, Option(help="The schemes that --bits chooses from, such as W4A4,W8A8.")] = None,
    calibration: Annotated[
        Path | None,
        Option(help="Plain text, or JSON lines of text or chat messages. Without it, weights are only rounded."),
    ] = None,
    tokens: Annotated[int, Option(help="How many tokens to calibrate on.")] = 16384,
    window: Annotated[int, Option(min=16, help="How many tokens the model sees at once.")] = 512,
    format: Annotated[str, Option(help="compressed-tensors, modelslim or modelopt.")] = "compressed-tensors",
    target: Annotated[
        str | None, Option(help="Use only schemes with fast kernels on cpu, cuda:sm90, ascend:a2...")
    ] = None,
    portable: Annotated[
        bool, Option("--portable", help="Use only what stock Transformers runs: no rotations.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model that is already in OUT.")] = False,
    device: Device = None,
    revision: Revision = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Calibrate a model, choose each layer's precision, and save it. The recipe goes to standard output."""
    arguments = dict(locals())
    from mixedq.quantizer.job import Job

    # Ending by an exception removes the unfinished folder, as Ctrl-C does.
    for name in {"SIGTERM", "SIGHUP"} & vars(signal).keys():
        if signal.getsignal(number := getattr(signal, name)) is signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    Job(**arguments, progress=progress_bar, say=lambda text: print(printable(text), flush=True)).run()
