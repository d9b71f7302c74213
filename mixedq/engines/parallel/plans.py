"""Which of a model's layers are split over ranks, and how."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from mixedq.engines.parallel import Plan
from mixedq.errors import MixedQError
from mixedq.layers.parallel import ColumnParallel, ParallelLinear, RowParallel, Style
from mixedq.layouts import Layout, LinearLayout
from mixedq.names import FUSED, Patterns

STYLES: dict[str, Style | None] = {
    "replicate": None,
    "colwise": ColumnParallel(),
    "colwise_gather_output": ColumnParallel(gather_output=True),
    "packed_colwise": ColumnParallel(blocks=(1, 1)),
    "rowwise": RowParallel(),
    "rowwise_split_input": RowParallel(split_input=True),
}
STYLES |= {"colwise_rep": STYLES["colwise_gather_output"], "rowwise_rep": STYLES["rowwise_split_input"]}
_NEEDS_NO_SPLIT = re.compile(r"replicate|mla_kv_a_proj|embedding_|grouped_gemm|.*experts")


def skipped_layers(skip: Sequence[str], names: Iterable[str]) -> set[str]:
    return set(_matching([skip] if isinstance(skip, str) else skip, names, "the skip list"))


def _matching(patterns: Iterable[str], names: Iterable[str], subject: str) -> dict[str, str]:
    """The last pattern that matches each name. One that matches none is a typing mistake."""
    table = Patterns(((pattern, None) for pattern in patterns), floating=True)
    found = {name: table.matches(name) for name in names}
    for index in sorted(set(range(len(table.entries))).difference(*found.values()))[:1]:
        raise MixedQError(f"{table.entries[index][0]!r} in {subject} matches no linear layer. Check its name.")
    return {name: table.entries[indexes[-1]][0] for name, indexes in found.items() if indexes}


def choose_styles(
    model: nn.Module, layouts: Mapping[str, Layout], skipped: Container[str], plan: Plan | None, ranks: int
) -> dict[str, Style]:
    """A style for each linear layer that is split."""
    layers = {name: layout for name, layout in layouts.items() if isinstance(layout, LinearLayout)}
    if plan is None:
        return _own_styles(model, {name: layout for name, layout in layers.items() if name not in skipped}, ranks)
    for pattern, style in plan.items():
        if not (style is None or isinstance(style, Style) or (isinstance(style, str) and style in STYLES)):
            raise MixedQError(f"The plan gives {pattern!r} the unknown style {style!r}. Use {', '.join(STYLES)}.")
    chosen = {name: plan[pattern] for name, pattern in _matching(plan, layers, "the plan").items()}
    styles = {name: STYLES[style] if isinstance(style, str) else style for name, style in chosen.items()}
    return {name: style for name, style in styles.items() if style and name not in skipped}


def with_blocks(name: str, style: Style, shards: list[int]) -> Style:
    """A rank needs its own piece of each part of a fused layer, such as its heads of Q, of K and of V."""
    parts = FUSED.get(name.rpartition(".")[2])
    if style != ColumnParallel() or not (parts or shards[1:]):
        return style
    if shards[1:] or name.endswith(("gate_up_proj", "w13")):
        return ColumnParallel(blocks=tuple(shards) if shards[1:] else (1, 1))
    raise MixedQError(
        f"Layer {name} is fused. Give the proportions of its parts, as in ColumnParallel(blocks=(4, 1, 1))."
    )


def parallel_linear(name: str, layout: LinearLayout, style: Style, *arguments: Any) -> ParallelLinear:
    try:
        return ParallelLinear(layout.inputs, layout.outputs, style, *arguments)
    except MixedQError as error:
        raise MixedQError(f"Layer {name}: {error} Change its style, or skip it.") from None


def _own_styles(model: Any, layers: Mapping[str, LinearLayout], ranks: int) -> dict[str, Style]:
    """Follow the plan of Transformers or diffusers. Without one, each layer is split on its own and gathers."""
    tied = {name.removesuffix(".weight") for name in getattr(model, "all_tied_weights_keys", ())}
    layers = {name: layout for name, layout in layers.items() if name not in tied}
    plan = getattr(model, "_tp_plan", None) or {}
    entries = [(re.compile(re.escape(key).replace(r"\*", r"[^.]+")), style) for key, style in plan.items()]
    styles: dict[str, Style] = {}
    obstacles = []
    for name, part in (*model.named_modules(), *model.named_parameters()):
        entry = next((style for pattern, style in entries if pattern.fullmatch(name)), None)
        if entry is None or ".experts" in name or _NEEDS_NO_SPLIT.match(str(entry)):
            continue
        if name in layers and (style := _translate(entry, part)):
            styles[name] = style
        elif name not in tied:
            obstacles.append(name)
    if not styles:
        return {name: ColumnParallel(gather_output=True) for name, layout in layers.items() if layout.outputs >= ranks}
    obstacles += [name for name, style in styles.items() if _cuts_heads(model, name, layers[name], style, ranks)]
    units = _units(styles)
    blocked = {_unit_of(name, units) for name in obstacles} - {""}
    return {
        name: _self_contained(style) if name in obstacles or _unit_of(name, units) in blocked else style
        for name, style in styles.items()
    }


def _translate(entry: Any, layer: nn.Module) -> Style | None:
    entry = getattr(entry, "value", entry)  # diffusers wraps the entries of optional modules
    for kind, word in ((ColumnParallel, "Col"), (RowParallel, "Row")):
        if type(entry).__name__ == f"Packed{word}wiseParallel":
            return kind(blocks=tuple(entry.blocks or getattr(layer, f"_tp_packed_{word.lower()}_blocks")))
    return STYLES.get(str(entry))


def _cuts_heads(model: Any, name: str, layout: LinearLayout, style: Style, ranks: int) -> bool:
    parent = name.rpartition(".")[0]
    if not isinstance(style, ColumnParallel) or style.gather_output or not re.search("attn|attention", parent):
        return False
    config = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config  # type: ignore[union-attr]
    counts = [getattr(config, key, None) for key in ("num_attention_heads", "num_key_value_heads")]
    if head := getattr(model.get_submodule(parent), "head_dim", None):
        counts.append(layout.outputs // head)
    return any(isinstance(count, int) and count % ranks for count in counts)


def _units(styles: Mapping[str, Style]) -> set[str]:
    """The modules inside which split activations pass from column-parallel layers to row-parallel ones."""
    holders = [
        {outer for name, style in styles.items() if isinstance(style, kind) for outer in _outwards(name)}
        for kind in (ColumnParallel, RowParallel)
    ]
    return holders[0] & holders[1]


def _unit_of(name: str, units: set[str]) -> str:
    return next((outer for outer in _outwards(name) if outer in units), "")


def _outwards(name: str) -> Iterable[str]:
    while name := name.rpartition(".")[0]:
        yield name


def _self_contained(style: Style) -> Style:
    """The same split of the weights, with whole activations on both sides, which suits any model."""
    if isinstance(style, ColumnParallel):
        return ColumnParallel(gather_output=True)
    return replace(style, split_input=True, blocks=(1,))
