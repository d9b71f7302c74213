"""Rewriting the launch table on a GPU: each row moves to its quickest neighbour for as long as one is quicker."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic

import torch
from torch import Tensor

from mixedq.backends.base import Backend
from mixedq.backends.cuda import table
from mixedq.backends.cuda.experts import TritonExperts
from mixedq.backends.cuda.linear import Step, TritonLinear, fitted
from mixedq.backends.cuda.table import Tile
from mixedq.backends.diagnostics.layers import random_layer, weight_copies
from mixedq.backends.kernel import Tensors
from mixedq.backends.packed import Packed
from mixedq.backends.proof import TOLERANCE
from mixedq.backends.samples import random_inputs, random_routing
from mixedq.backends.timing import compile_ahead, seconds_per_call
from mixedq.errors import MixedQError
from mixedq.schemes import LinearScheme, MoEScheme, linear_scheme

SIZE, EXPERTS, HIDDEN, WIDTH, TOP = 8192, 128, 2048, 768, 8
_GAIN = 0.97  # less than this is noise
_DTYPE = torch.bfloat16
_ROUTINGS = 8

# Each family is timed on its first scheme. The others need the most shared memory, and must run too.
_SCHEMES = (
    linear_scheme("FP8_DYNAMIC"),
    linear_scheme("W8A8_DYNAMIC"),
    linear_scheme("W4A16").with_weight(group=128),
    linear_scheme("W4A16").with_weight(group=16, scale=torch.float32, zero=torch.float32),
    linear_scheme("W4A16_NVFP4"),
    linear_scheme("FP8_BLOCK"),
    linear_scheme("W4A8_DYNAMIC").with_weight(group=128),
    linear_scheme("W4A4_DYNAMIC"),
    linear_scheme("W4A8_DYNAMIC").with_weight(group=0, scale=torch.float32),
    linear_scheme("W4A8_AWQ"),
    linear_scheme("W8A16"),
    linear_scheme("W8A16").with_weight(group=16, zero=torch.float32),
)


def tune(backend: Backend, seconds: float, progress: Callable[[int, int], None]) -> Path:
    """All rows take one step before any takes a second, and the file is written after each gain."""
    end, file, rows = monotonic() + seconds, table.tuned_file(backend.target), dict(table.launch_table(backend.target))
    families: dict[str, list[Packed]] = {}
    for scheme in _SCHEMES:
        for layer in _empty_layers(backend, scheme):
            families.setdefault(layer.kernel.family(layer.problem), []).append(layer)
    if not families:
        raise MixedQError(f"Triton runs no layer on {backend.target}, so there is nothing to tune.")
    table.write(file, rows)
    waiting = [(family, index) for family in families for index in range(len(rows[family]))]
    for done, (family, index) in enumerate(waiting):
        progress(done, len(waiting))
        if monotonic() > end:
            break
        tiles = rows[family]
        tokens = tiles[index + 1].tokens - 1 if tiles[index + 1 :] else 4 * tiles[index].tokens
        layers = [layer if layer.tensors else random_layer(backend, layer) for layer in families[family]]
        if (best := _quickest(layers, family, tiles[index], tokens, end)) != tiles[index]:
            rows[family] = [*tiles[:index], best, *tiles[index + 1 :]]
            table.write(file, rows)
            waiting.append((family, index))
    table.launch_table.cache_clear()
    return file


def _empty_layers(backend: Backend, scheme: LinearScheme) -> list[Packed]:
    layers = (
        backend.create_weights(scheme, SIZE, SIZE, _DTYPE),
        backend.create_moe_weights(MoEScheme(scheme, scheme, scheme), EXPERTS, HIDDEN, WIDTH, _DTYPE),
    )
    return [layer for layer in layers if isinstance(layer.kernel, TritonLinear | TritonExperts)]


def _quickest(layers: list[Packed], family: str, current: Tile, tokens: int, end: float) -> Tile:
    runs, copies = [_runner(layer, tokens) for layer in layers], weight_copies(layers[0])
    turns = [(copies[turn % len(copies)], turn % _ROUTINGS) for turn in range(max(len(copies), _ROUTINGS))]

    def time(tile: Tile) -> float:
        return seconds_per_call([partial(runs[0], tile, *turn) for turn in turns], layers[0].device, 0.02)

    def agrees(tile: Tile) -> bool:
        pairs = (
            [run(t, layer.tensors, 0).float() for t in (tile, current)] for run, layer in zip(runs, layers, strict=True)
        )
        return all((got - want).norm() <= TOLERANCE * want.norm() for got, want in pairs)

    neighbours, device = list(_neighbours(family, current)), layers[0].device
    compile_ahead((partial(runs[0], tile, *turns[0]) for tile in neighbours), device, end - monotonic())
    best, least = current, time(current)
    for tile in neighbours:
        with suppress(Exception):  # it does not compile, or does not fit
            if monotonic() < end and (taken := time(tile)) < _GAIN * least and agrees(tile):
                best, least = tile, taken
    return best


def _runner(layer: Packed, tokens: int) -> Callable[[Tile, Tensors, int], Tensor]:
    kernel, problem, device = layer.kernel, layer.problem, layer.device
    if isinstance(kernel, TritonLinear):
        x, form = random_inputs(tokens, SIZE, _DTYPE, device=device), kernel.form(problem)
        return lambda tile, tensors, _: kernel.multiply(
            Step(problem, form, fitted(tile, SIZE), tensors, None, _DTYPE), x
        )
    x = random_inputs(max(tokens * EXPERTS // TOP, 1), HIDDEN, _DTYPE, device=device)
    routings = [random_routing(len(x), EXPERTS, TOP, seed, device) for seed in range(_ROUTINGS)]
    return lambda tile, tensors, turn: kernel.mix(problem, tile, x, *routings[turn], tensors, False)


def _neighbours(family: str, tile: Tile) -> Iterator[Tile]:
    changes: list[dict] = [{"stages": tile.stages + step} for step in (1, -1)]
    for factor in (2, 0.5):
        changes += [{name: int(getattr(tile, name) * factor)} for name in ("programs", "m", "k", "n")]
        changes.append({"n": int(tile.n * factor), "warps": int(tile.warps * factor)})
    if not family.startswith("experts"):
        changes.append({"library": not tile.library})
    tiles = dict.fromkeys(tile._replace(**change) for change in changes)
    return (other for other in tiles if other != tile and not table.fault(family, other))
