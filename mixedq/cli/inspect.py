"""`mixedq inspect`."""

import json
from collections import Counter
from typing import Annotated

from typer import Exit, Option

from mixedq.cli.options import Json, Model, RecipeText, Revision
from mixedq.engines.diffusion import INDEX
from mixedq.errors import printable

_SHOWN_PROBLEMS = 20


def command(
    model: Model,
    recipe: RecipeText = None,
    target: Annotated[str | None, Option(help="cpu, cuda:sm90, ascend:a2... The default is this machine.")] = None,
    tp: Annotated[int, Option(min=1, help="The tensor-parallel size. Bytes are those of the first rank.")] = 1,
    as_json: Json = False,
    revision: Revision = None,
    subfolder: Annotated[str | None, Option(help="The folder inside the model, such as a pipeline's part.")] = None,
) -> None:
    """Show each layer's scheme, kernel and size, and what would stop a load. No weight is read or downloaded."""
    from mixedq.backends import backend_for, backend_for_target, best_device
    from mixedq.engines.inspection import inspect_checkpoint
    from mixedq.formats.folder import Folder
    from mixedq.recipe import Recipe
    from mixedq.reports import fold

    backend = backend_for_target(target) if target else backend_for(best_device())
    rules = None if recipe is None else Recipe(recipe)
    folder = Folder.open(model, revision, subfolder=subfolder)
    if folder.has(INDEX):  # a diffusion pipeline: its denoiser
        part = "unet" if "unet" in folder.json(INDEX) else "transformer"
        folder = Folder.open(model, revision, subfolder=f"{subfolder}/{part}" if subfolder else part)
    found = inspect_checkpoint(folder, rules, backend, tp)
    if as_json:
        layers = [vars(layer) for layer in found.report]
        print(
            json.dumps(
                {"format": found.format, "layers": layers, "problems": found.problems, "notes": found.report.notes}
            )
        )
    else:
        print(f"format {found.format or 'unknown'}, target {backend.target}, TP {tp}")
        if found.report.layers:
            print(found.report)
        kinds = {fold(problem): problem for problem in reversed(found.problems)}
        counts = Counter(map(fold, found.problems))
        for kind, count in list(counts.items())[:_SHOWN_PROBLEMS]:
            print(f"problem: {printable(kinds[kind])}" + (f" (and {count - 1} like it)" if count > 1 else ""))
        if len(counts) > _SHOWN_PROBLEMS:
            print(f"and {len(counts) - _SHOWN_PROBLEMS} more kinds of problem, which --json lists")
        if not counts:
            print("no problem found")
    if found.problems:
        raise Exit(1)
