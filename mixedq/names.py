"""The one place that knows how layer names differ between checkpoints, models and engines."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from fnmatch import translate
from functools import lru_cache
from typing import Generic, TypeVar

from mixedq.errors import MixedQError

Value = TypeVar("Value")

Fused = Mapping[str, Sequence[str]]  # the last word of a fused layer's name: those of its parts

FUSED: Fused = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
    "to_qkv": ("to_q", "to_k", "to_v"),
    "add_kv_proj": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "w13": ("w1", "w3"),
}
_RENAMED: Fused = {"qkv_proj": ("qkv",), "qkv": FUSED["qkv_proj"], "proj": ("out_proj",)}  # in vision towers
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
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|shared_head\.head)$|^(head|output)$")
_ROUTER = re.compile(r"(^|\.)(gate|router|router\.layer|gate\.wg|shared_expert_gate)$")
_EMBEDDING = re.compile(r"(^|\.)(embed|embed_tokens\w*|\w*embeddings?|wte|wpe|shared|relative_attention_bias)$")
_WILDCARD = re.compile(r"[*?\[]")


@lru_cache(2**18)
def normal(name: str) -> str:
    """The spelling that a layer's names in all checkpoints and engines have in common."""
    return _SYNONYM.sub(lambda match: _SYNONYMS[match[0]], _WRAPPERS.sub("", name))


def stays_float(name: str) -> bool:
    """Whether this is a router, an embedding or an output head, which a recipe must name to quantize."""
    return bool(_HEAD.search(name)) or is_router(name) or is_embedding(name)


def is_router(name: str) -> bool:
    return bool(_ROUTER.search(name))


def is_embedding(name: str) -> bool:
    return bool(_EMBEDDING.search(name))


def is_expert(name: str) -> bool:
    """Whether this is a projection of a routed expert, or a stack of them."""
    return ".experts." in f".{normal(name)}"


def tower_of(name: str, towers: Container[str]) -> str:
    return next((word for word in name.split(".") if word != "model" and word in towers), "model")


def expression(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise MixedQError(f"{pattern!r} is not a regular expression: {error}.") from error


class Patterns(Generic[Value]):
    """Module names, wildcards and `re:` patterns. If `nested`, an entry also matches all layers inside its module.

    Names are compared by whole components: `mlp.gate` is not `mlp.gate_proj`. Entries start at the start of a
    name, unless `floating`. They are filed under their leading components, so a long table costs no scan.
    """

    def __init__(self, entries: Iterable[tuple[str, Value]], floating: bool = False, nested: bool = True) -> None:
        self.entries, self._nested = list(entries), nested
        self._regular: list[tuple[re.Pattern[str], int]] = []
        self._anchored: dict[str, list[tuple[re.Pattern[str] | None, int]]] = {}
        self._floating: dict[str, list[tuple[re.Pattern[str] | None, int]]] = {}
        for index, (pattern, _) in enumerate(self.entries):
            self._add(index, pattern, floating)

    def __repr__(self) -> str:
        return repr(self.entries)

    def __contains__(self, name: str) -> bool:
        return bool(self.matches(name))

    def matches(self, name: str) -> list[int]:
        """The positions of the entries that match, in order."""
        found = {index for regex, index in self._regular if regex.match(name)}
        for text in {name, normal(name)} if self._anchored or self._floating else ():
            found.update(self._from_start(text, self._anchored))
            while text and self._floating:
                found.update(self._from_start(text, self._floating))
                text = text.partition(".")[2]
        return sorted(found)

    def nearest(self, name: str) -> tuple[str, Value] | None:
        """The most specific entry that matches: the longest name, or else the first `re:` pattern."""
        found = (self.entries[index] for index in self.matches(name))
        return max(found, key=lambda entry: 0 if entry[0].startswith("re:") else len(entry[0]), default=None)

    def _from_start(self, name: str, table: dict[str, list[tuple[re.Pattern[str] | None, int]]]) -> Iterator[int]:
        key = name
        while True:
            for glob, index in table.get(key, ()):
                if glob.match(name) if glob else (self._nested or key == name):
                    yield index
            if not key:
                return
            key = key.rpartition(".")[0]

    def _add(self, index: int, pattern: str, floating: bool) -> None:
        if pattern.startswith("re:"):
            self._regular.append((expression(pattern[3:]), index))
            return
        spellings = {pattern: floating}
        wrapped, plain = _WRAPPERS.match(pattern), normal(pattern)
        if plain and not (wrapped and _WILDCARD.match(plain)):  # `model.*` must not widen to `*`
            spellings[plain] = floating and not wrapped
        for text, floats in spellings.items():
            key, glob = text, None
            if wildcard := _WILDCARD.search(text):
                key = text[: wildcard.start()].rpartition(".")[0]
                glob = re.compile("|".join(translate(text + tail) for tail in ("", ".*")[: 1 + self._nested]))
            if text:
                (self._floating if floats and text[0] != "*" else self._anchored).setdefault(key, []).append(
                    (glob, index)
                )


class Resolver:
    """Finds the stored layers behind a model's or an engine's name for a layer."""

    def __init__(self, stored: Iterable[str], towers: Mapping[str, Fused] | None = None) -> None:
        """`towers` is the checkpoint's own table of fused names for `model`, `visual` or `vision_model`."""
        self._towers = towers or {}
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

    def shards(self, name: str, fused: Fused | None = None) -> dict[str, str | None]:
        """The layer itself if it is stored whole, or else its parts; each with its stored name or None."""
        parent, dot, leaf = name.rpartition(".")
        tables = self._towers.get(tower_of(name, self._towers), {}), fused or {}, FUSED, _RENAMED
        options = [[name], *([parent + dot + part for part in table.get(leaf, ())] for table in tables)]
        parts = next((parts for parts in options if any(map(self.find, parts))), None)
        return {part: self.find(part) for part in parts or next(filter(None, options[1:4]), [name])}

    def _index(self, names: Mapping[str, str]) -> None:
        for name, stored in names.items():
            if self._normal.setdefault(normal(name), stored) != stored:
                self._normal[normal(name)] = None  # ambiguous, so only the exact name finds it
