"""The one place that knows how layer names differ between checkpoints, models and engines."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import translate
from functools import lru_cache
from typing import Generic, TypeVar

from mixedq.errors import MixedQError

Value = TypeVar("Value")

FUSED: dict[str, Sequence[str]] = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
    "to_qkv": ("to_q", "to_k", "to_v"),
    "add_kv_proj": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "w13": ("w1", "w3"),
}
_WRAPPERS = re.compile(r"^((language_)?model(\.|$))+")
_SYNONYMS = {
    "block_sparse_moe.input_linear": "mlp.experts.gate_up_proj",
    "block_sparse_moe.output_linear": "mlp.experts.down_proj",
    "block_sparse_moe": "mlp",
    "feed_forward": "mlp",
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
    "to_out.0": "to_out",
}
_SYNONYM = re.compile(rf"(?<![^.])({'|'.join(map(re.escape, _SYNONYMS))})(?![^.])")
_STAYS_FLOAT = re.compile(
    r"(^|\.)(lm_head|embed_out|shared_head\.head|gate|router|router\.layer|gate\.wg|shared_expert_gate"
    r"|embed_tokens\w*|\w*embeddings?|wte|wpe|shared|relative_attention_bias)$|^(head|output)$"
)


@lru_cache(2**16)
def normal(name: str) -> str:
    """The spelling that a layer's names in all checkpoints and engines have in common."""
    return _SYNONYM.sub(lambda match: _SYNONYMS[match[0]], _WRAPPERS.sub("", name))


def stays_float(name: str) -> bool:
    """Whether this is a router, an embedding or an output head, which a recipe must name to quantize."""
    return bool(_STAYS_FLOAT.search(name))


class Patterns(Generic[Value]):
    """Module names, wildcards and `re:` patterns. An entry also matches all layers inside its module.

    Names are compared by whole components: `mlp.gate` is not `mlp.gate_proj`. Entries start at the start
    of a name, unless `floating`. Plain names are looked up, so a long table of them costs no scan.
    """

    def __init__(self, entries: Iterable[tuple[str, Value]], floating: bool = False) -> None:
        self.entries = list(entries)
        self._anchored: dict[str, list[int]] = defaultdict(list)
        self._floating: dict[str, list[int]] = defaultdict(list)
        self._expressions: list[tuple[re.Pattern[str], bool, int]] = []
        for index, (pattern, _) in enumerate(self.entries):
            self._add(index, pattern, floating)

    def __contains__(self, name: str) -> bool:
        return bool(self.matches(name))

    def matches(self, name: str) -> list[int]:
        """The positions of the entries that match, in order."""
        found = {index for regex, plain, index in self._expressions if regex.match(normal(name) if plain else name)}
        for parts in (name.split("."), normal(name).split(".")):
            for stop in range(1, len(parts) + 1):
                found.update(self._anchored.get(".".join(parts[:stop]), ()))
                for start in range(stop if self._floating else 0):
                    found.update(self._floating.get(".".join(parts[start:stop]), ()))
        return sorted(found)

    def nearest(self, name: str) -> Value | None:
        """The value of the most specific entry that matches."""
        found = [self.entries[index] for index in self.matches(name)]
        return max(found, key=lambda entry: len(entry[0]))[1] if found else None

    def _add(self, index: int, pattern: str, floating: bool) -> None:
        if pattern.startswith("re:"):
            try:
                self._expressions.append((re.compile(pattern[3:]), False, index))
            except re.error as error:
                raise MixedQError(f"{pattern!r} is not a regular expression: {error}.") from error
            return
        spellings = [(pattern, False, floating)]
        wrapped, plain = _WRAPPERS.match(pattern), normal(pattern)
        if plain and not (wrapped and plain[0] in "*?["):  # `model.*` must not widen to `*`
            spellings.append((plain, True, floating and not wrapped))
        for text, is_plain, floats in spellings:
            if any(wildcard in text for wildcard in "*?["):
                globs = (f"{before}{text}{after}" for before in ("", "*.")[: 1 + floats] for after in ("", ".*"))
                self._expressions.append((re.compile("|".join(map(translate, globs))), is_plain, index))
            else:
                (self._floating if floats else self._anchored)[text].append(index)


class Resolver:
    """Finds the stored layers behind a model's or an engine's name for a layer."""

    def __init__(self, stored: Iterable[str]) -> None:
        self._exact = {name: name for name in stored}
        self._normal: dict[str, str | None] = {}
        self._index(self._exact)

    def alias(self, renamed: Mapping[str, str]) -> None:
        """Learn a model's own renames, as {its name: the stored name}."""
        renamed = {name: stored for name, stored in renamed.items() if name != stored}
        self._exact.update(renamed)
        self._index(renamed)

    def find(self, name: str) -> str | None:
        return self._exact.get(name) or self._normal.get(normal(name))

    def shards(self, name: str, fused: Mapping[str, Sequence[str]] | None = None) -> dict[str, str | None]:
        """The layer itself if it is stored whole, or else its parts; each with its stored name or None."""
        parent, dot, leaf = name.rpartition(".")
        parts = (fused or {}).get(leaf) or FUSED.get(leaf)
        if self.find(name) or not parts:
            return {name: self.find(name)}
        return {parent + dot + part: self.find(parent + dot + part) for part in parts}

    def _index(self, names: Mapping[str, str]) -> None:
        for name, stored in names.items():
            if self._normal.setdefault(normal(name), stored) != stored:
                self._normal[normal(name)] = None  # ambiguous, so only the exact name finds it
