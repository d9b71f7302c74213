"""A picture of each layer's loss and bits."""

from pathlib import Path
from typing import Any

from mixedq.errors import MixedQError
from mixedq.quantizer.evaluation import LayerLoss
from mixedq.reports import fold


def new_figure(path: Path) -> Any:
    """An empty figure, if one can be saved to `path`. Asking first spares the user a wasted evaluation."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise MixedQError("--plot needs Matplotlib: install mixedq with the extra [plot].") from error
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir() or path.is_dir():
        raise MixedQError(f"A plot cannot be saved as {path}. Name a .png, .svg or .pdf file in an existing folder.")
    return Figure(figsize=(12, 7), layout="constrained")


def draw(figure: Any, layers: list[LayerLoss], title: str, path: Path) -> None:
    loss_axes, error_axes, bits_axes = figure.subplots(3, sharex=True, height_ratios=(2, 1, 1))
    for kind in dict.fromkeys(fold(layer.name) for layer in layers):
        places = [place for place, layer in enumerate(layers) if fold(layer.name) == kind]
        for axes, value in ((loss_axes, "kl"), (error_axes, "error"), (bits_axes, "bits")):
            heights = [getattr(layers[place], value) for place in places]
            axes.bar(places, heights, width=1, label=kind.rpartition("*.")[2])
    loss_axes.set_ylabel("estimated KL, nats a token")
    loss_axes.set_title(title, parse_math=False)
    figure.legend(*loss_axes.get_legend_handles_labels(), loc="outside lower center", ncols=7)
    error_axes.set_ylabel("relative output error")
    bits_axes.set(ylabel="bits a weight", xlabel="quantized layer, from first to last", xlim=(-1, len(layers)))
    try:
        figure.savefig(path)
    except OSError as error:
        raise MixedQError(f"The plot cannot be saved as {path}: {error.strerror}.") from error
