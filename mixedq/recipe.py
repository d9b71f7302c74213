"""Recipes: which scheme each layer is quantized to."""

import json
import os
import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

import torch

from mixedq.errors import MixedQError, RecipeError
from mixedq.names import Patterns, stays_float
from mixedq.schemes import E4M3, LinearScheme, Rule, registry

LARGEST_FILE = 2**24
FAMILIES = {"W8A8": "W8A8_DYNAMIC", "W4A8": "W4A8_DYNAMIC", "W4A4": "W4A4_DYNAMIC", "FP8": "FP8_DYNAMIC"}
_ROTATION = 64
_LARGEST_GROUP = 1024  # kernels pad rows to whole groups
_EXAMPLE = "W4A8,*.down_proj=W8A8,lm_head=FLOAT"


class Recipe:
    """A scheme, rules such as `W4A8,*.down_proj=W8A8` of which the last match wins, or a file of them.

    Only a caller that has `calibrated` inputs gets the schemes with static scales.
    """

    def __init__(self, source: str | os.PathLike[str], calibrated: bool = False) -> None:
        text, self._origin = _read(source)
        lines = (line.partition("#")[0] for line in text.splitlines())
        rules = [rule.strip() for line in lines for rule in re.split(r",(?![^{]*})", line) if rule.strip()]
        if not rules:
            raise RecipeError(f"{self._origin} is empty. Name a scheme, or give rules such as {_EXAMPLE!r}.")
        self.rules, self.text = rules, ",".join(rules)
        try:
            self._rules = Patterns((_parse_rule(rule, calibrated) for rule in rules), floating=True)
        except MixedQError as error:
            raise RecipeError(f"{self._origin}: {error}") from None

    def __str__(self) -> str:
        return self.text

    def scheme_for(self, name: str, only_if_named: bool = False) -> LinearScheme | None:
        """The layer's scheme, or None if it is left as it is."""
        rules = [self._rules.entries[index] for index in self._rules.matches(name)]
        if only_if_named or stays_float(name):
            rules = [rule for rule in rules if rule[1].is_float or _names(rule[0], name)]
        return rules[-1][1] if rules else None

    def check(self, layers: Iterable[str]) -> None:
        """A rule that matches no layer is a typing mistake."""
        layers, unused = list(layers), set(range(len(self._rules.entries)))
        for layer in layers:
            unused.difference_update(self._rules.matches(layer))
            if not unused:
                return
        pattern = self._rules.entries[min(unused)][0]
        leaves = sorted({layer.rpartition(".")[2] for layer in layers})
        guess = "".join(f" Did you mean {leaf}?" for leaf in get_close_matches(pattern.split(".")[-1], leaves, 1))
        known = f"The layers' names end in {', '.join(leaves[:20])}" if layers else "There is no linear layer"
        raise RecipeError(f"{self._origin}: the rule for {pattern!r} matches no layer.{guess} {known}.")


def parse_scheme(text: str, calibrated: bool = False) -> LinearScheme:
    """A family or a registry key, with options after colons: `W4A16:g128`, `W8A8:plain`, `W4A4:channel`."""
    name, *options = (word.strip() for word in text.split(":"))
    rows = {key.upper(): row for key, row in registry().items()}
    if (scheme := rows.get(FAMILIES.get(name.upper(), name.upper()))) is None:
        known = [*FAMILIES, *(key for key, row in rows.items() if calibrated or not _needs_calibration(row))]
        guess = "".join(f" Did you mean {close}?" for close in get_close_matches(name.upper(), known, 1))
        raise RecipeError(f"{name!r} is not a scheme.{guess} The schemes are {', '.join(known)}.")
    if not calibrated and scheme.activation and scheme.activation.rule is Rule.TWO_LEVEL:
        scheme = scheme.with_activation(rule=Rule.AMAX)  # float32 block scales need no calibrated range
    if not calibrated and _needs_calibration(scheme):
        raise RecipeError(
            f"{name} needs calibrated input scales. Use a dynamic scheme, such as W8A8 or FP8, "
            "or calibrate with `mixedq quantize`."
        )
    if scheme.weight and scheme.weight.number.is_integer and not scheme.transform.hadamard:
        scheme = scheme.with_transform(hadamard=_ROTATION)
    for option in options:
        scheme = _with_option(scheme, option.lower())
    return scheme


def _needs_calibration(scheme: LinearScheme) -> bool:
    return scheme.activation is not None and scheme.activation.rule in (Rule.STATIC, Rule.CLIPPED)


def _with_option(scheme: LinearScheme, option: str) -> LinearScheme:
    if option == "plain":
        return scheme.with_transform(hadamard=0)
    if not (grouping := re.fullmatch(r"channel|g([1-9][0-9]{0,5})", option)):
        raise RecipeError(f"{option!r} is not an option. The options are plain, channel and g32, g64, g128...")
    if scheme.weight is None or not (scheme.weight.number.is_integer or scheme.weight.number == E4M3):
        raise RecipeError(f"{scheme.name} has no groups to choose. Leave out ':{option}'.")
    if (group := int(grouping[1] or 0)) % 16 or group > _LARGEST_GROUP or scheme.weight.scale.itemsize == 1:
        raise RecipeError(
            f"{scheme.name} cannot take ':{option}'. Groups are multiples of 16 to {_LARGEST_GROUP}, and fixed in MX."
        )
    scheme = scheme.with_weight(group=group, scale=scheme.weight.scale if group else torch.float32)
    return scheme.with_activation(group=group) if scheme.activation and scheme.activation.group else scheme


def _parse_rule(rule: str, calibrated: bool) -> tuple[str, LinearScheme]:
    pattern, equals, scheme = rule.rpartition("=")
    if equals and not pattern.strip():
        raise RecipeError(f"the rule {rule!r} names no layer. Write rules as in {_EXAMPLE!r}.")
    if "=" in pattern and not pattern.startswith("re:"):
        raise RecipeError(f"{rule!r} has two rules in one. Separate them with commas, as in {_EXAMPLE!r}.")
    return pattern.strip() or "*", parse_scheme(scheme, calibrated)


def _names(pattern: str, layer: str) -> bool:
    """Whether a pattern that matches a layer spells out its last word, and did not just cover it."""
    words = re.findall(r"\w+", pattern)
    return layer.removesuffix(".layer").rpartition(".")[2] in words


def _read(source: str | os.PathLike[str]) -> tuple[str, str]:
    if not isinstance(source, str | os.PathLike):
        raise RecipeError(f"A recipe is text such as {_EXAMPLE!r}, or a file's path; not {source!r}.")
    path = Path(source).expanduser() if str(source).startswith("~/") else Path(source)
    is_rules = isinstance(source, str) and (source.upper() in {*FAMILIES, *registry()} or "\n" in source)
    if is_rules or not os.path.isfile(path):  # noqa: PTH113 (a long recipe is no error here)
        if isinstance(source, str) and (is_rules or "=" in source or not re.search(r"[/\\.]", source)):
            return source, "The recipe"
        raise RecipeError(f"The recipe file {source} does not exist.")
    if path.stat().st_size > LARGEST_FILE:
        raise RecipeError(f"{path} is too large for a recipe: the limit is {LARGEST_FILE >> 20} MiB.")
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)), f"The recipe {path}"
    except (OSError, UnicodeError) as error:
        raise RecipeError(f"The recipe {path} cannot be read as text: {error}.") from error
