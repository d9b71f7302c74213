"""From a recipe to the schemes that the format, and the target's kernels, really have."""

import re
from collections import defaultdict
from collections.abc import Iterator

from mixedq.backends import Backend
from mixedq.backends.packed import Packed
from mixedq.errors import RecipeError
from mixedq.layouts import ExpertsLayout
from mixedq.names import stays_float
from mixedq.quantizer.export import STOCK_EXPERTS, STOCK_LINEARS
from mixedq.quantizer.grid import needs_range
from mixedq.quantizer.source import Projection
from mixedq.quantizer.writers.base import Form, Inexpressible, Writer, require
from mixedq.recipe import Recipe, parse_scheme
from mixedq.reports import fold
from mixedq.schemes import E4M3, FLOAT, LinearScheme, MoEScheme, fit_rotation

_OTHER_GROUPS = ("g32", "g128", "g16", "channel")
_OTHER_MEMBERS = {"W8A8": ("W8A8_STATIC",), "W4A8": ("W4A8_AWQ",), "FP8": ("FP8_BLOCK", "FP8_STATIC")}
_UNPORTABLE = "stock Transformers would get the output wrong, because {}. Leave out --portable"
_SLOW_KERNELS = ("reference", "loop")


class Planner:
    def __init__(self, writer: Writer, target: Backend | None, portable: bool, calibrated: bool) -> None:
        self.writer, self.target, self.portable, self.calibrated = writer, target, portable, calibrated
        self._forms: dict[object, Form | str] = {}

    def form(self, text: str, layer: Projection) -> Form | str:
        """The best member of a scheme or a family that fits the layer, or else why none does."""
        key = text, layer.shape, repr(layer.layout)
        if key not in self._forms:
            reasons = []
            for member in _members(text):
                try:
                    self._forms[key] = self._fit(fit_rotation(member, layer.shape[1]), layer)
                    break
                except Inexpressible as reason:
                    reasons.append((bool(member.transform.hadamard), str(reason)))
            else:
                self._forms[key] = min(reasons, key=lambda reason: reason[0])[1]
        return self._forms[key]

    def follow(self, recipe: Recipe, layers: list[Projection]) -> dict[Projection, Form]:
        """Each layer's form. Those that the recipe leaves as they are stored have none."""
        texts = [rule.rpartition("=")[2] for rule in recipe.rules]
        # Where two rules mean one scheme, the one that spells more of it out decides what may be adapted.
        spelling = {parse_scheme(text, calibrated=True): text for text in sorted(texts, key=len)}
        forms = {}
        for layer in layers:
            scheme = recipe.scheme_for(layer.name, getattr(layer.layout, "is_head", False))
            if scheme is None:
                self._require_storable(layer)
            elif isinstance(form := self.form(spelling[scheme], layer), Form):
                forms[layer] = form
            else:
                raise RecipeError(f"Layer {layer.name} cannot be {spelling[scheme].strip()}: {form}.")
        return forms

    def obstacle(self, scheme: LinearScheme, layer: Projection) -> str | None:
        """Why loaders other than mixedq would get the layer wrong."""
        is_expert = isinstance(layer.layout, ExpertsLayout)
        if scheme.is_float:
            return STOCK_EXPERTS if is_expert and layer.name == layer.layer else None
        if obstacle := self.writer.obstacle(scheme, layer.shape):
            return obstacle
        if is_expert:  # Transformers converts only experts that the model's checkpoints store one by one
            return None if layer.name == layer.layer and _is_stock_expert(scheme) else STOCK_EXPERTS
        return STOCK_LINEARS if layer.layout.transposed else None

    def obstacles(self, schemes: dict[Projection, LinearScheme]) -> dict[str, None]:
        """The same for a whole model. Transformers takes all experts to have one scheme."""
        found = [self.obstacle(scheme, layer) for layer, scheme in schemes.items()]
        if len({scheme for layer, scheme in schemes.items() if isinstance(layer.layout, ExpertsLayout)}) > 1:
            found.append(STOCK_EXPERTS)
        obstacles = dict.fromkeys(filter(None, found))
        if self.portable and obstacles:
            raise RecipeError(f"This recipe cannot be followed: {_UNPORTABLE.format(next(iter(obstacles)))}.")
        return obstacles

    def _fit(self, scheme: LinearScheme, layer: Projection) -> Form:
        if scheme.is_float:
            require(not (self.portable and self.obstacle(scheme, layer)), _UNPORTABLE.format(STOCK_EXPERTS))
            return Form(FLOAT)
        try:
            form = self.writer.form(scheme, layer.shape)
        except Inexpressible as reason:
            raise Inexpressible(f"{self.writer.name} {reason}. Choose another scheme or --format") from None
        require(self.calibrated or not needs_range(scheme), "its input scales are static. Give --calibration")
        obstacle = self.portable and self.obstacle(form.scheme, layer)
        require(not obstacle, _UNPORTABLE.format(obstacle))
        if self.target and (packed := self._packed(self.target, form.scheme, layer)).kernel.name in _SLOW_KERNELS:
            reasons = "; ".join(f"{kernel}: {reason}" for kernel, reason in packed.choice.refusals.items())
            raise Inexpressible(f"{self.target.target} has no fast kernel for it ({reasons}). Choose another scheme")
        return form

    def _packed(self, target: Backend, scheme: LinearScheme, layer: Projection) -> Packed:
        if not isinstance(layout := layer.layout, ExpertsLayout):
            return target.create_weights(scheme, *layer.shape, self.writer.dtype)
        experts = MoEScheme(scheme if layout.gated else None, scheme, scheme)
        sizes = layout.experts, layout.hidden, layout.width
        return target.create_moe_weights(experts, *sizes, self.writer.dtype, layout.gating, bool(layout.bias))

    def _require_storable(self, layer: Projection) -> None:
        stored = layer.stored.scheme
        try:
            form = self._fit(stored, layer) if not needs_range(stored) else self.writer.form(stored, layer.shape)
            require(form.scheme.transform == stored.transform, f"{self.writer.name} has no place for its transform")
        except Inexpressible as reason:
            raise RecipeError(
                f"The recipe leaves {layer.name} as {stored.name}, but {reason}. A rule such as "
                f"'{layer.name.rpartition('.')[2]}=FLOAT' converts it."
            ) from None


def _is_stock_expert(scheme: LinearScheme) -> bool:
    """Transformers expands packed symmetric integers and FP8 by channel, and knows no other tensors."""
    spec = scheme.weight
    assert spec is not None
    is_packed = spec.number.is_integer and (spec.number.bits == 4 or not scheme.activation)
    return (is_packed or (spec.number == E4M3 and not spec.group)) and not spec.zero and not needs_range(scheme)


def _members(text: str) -> Iterator[LinearScheme]:
    """What a recipe's word may stand for, best first. What it spells out is not changed."""
    name, *options = (word.strip() for word in text.split(":"))
    yield from _rotated_then_plain(scheme := parse_scheme(text, calibrated=True))
    if {option.lower() for option in options} - {"plain"}:
        return
    if scheme.weight and scheme.weight.number.is_integer and scheme.weight.group and not scheme.weight.reround:
        for group in _OTHER_GROUPS:
            yield from _rotated_then_plain(parse_scheme(f"{text}:{group}"))
    for member in _OTHER_MEMBERS.get(name.upper(), ()):
        yield from _rotated_then_plain(parse_scheme(":".join([member, *options]), calibrated=True))


def _rotated_then_plain(scheme: LinearScheme) -> list[LinearScheme]:
    return list(dict.fromkeys([scheme, scheme.with_transform(hadamard=0)]))


def spell(scheme: LinearScheme) -> str:
    """The recipe's words for a scheme."""
    usual, spec = parse_scheme(scheme.name, calibrated=True), scheme.weight
    words = [scheme.name]
    if spec and usual.weight and (spec.group != usual.weight.group):
        words.append(f"g{spec.group}" if spec.group else "channel")
    if usual.transform.hadamard and not (scheme.transform.hadamard or scheme.transform.kronecker):
        words.append("plain")
    return ":".join(words)


def as_recipe(schemes: dict[str, LinearScheme]) -> str:
    """Rules that give these layers these schemes: the commonest scheme, and then the exceptions."""
    words = {name: spell(scheme) for name, scheme in schemes.items()}
    usual = max(dict.fromkeys(words.values()), key=list(words.values()).count)
    lines = [usual]
    # Experts that are alike share a rule, and so do the blocks.
    for wider in (fold, lambda name: re.sub(r"(?<=\.experts\.)\d+", "*", name), str):
        kinds: dict[str, dict[str, str]] = defaultdict(dict)
        for name, word in words.items():
            kinds[wider(name)][name] = word
        for pattern, members in kinds.items():
            if len(found := set(members.values())) == 1:
                lines += [
                    f"{pattern}={word}" for word in found if word != usual or (stays_float(pattern) and word != "FLOAT")
                ]
                for name in members:
                    del words[name]
    return "\n".join(lines)
