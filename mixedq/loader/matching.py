"""Which stored layers are behind a model's, and whether they fit it. Headers tell; no weight is read."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from mixedq.config import HEAD, MixedQConfig, stacked_name
from mixedq.errors import CheckpointError
from mixedq.formats.checkpoint import Checkpoint
from mixedq.layouts import ExpertsLayout, LinearLayout
from mixedq.schemes import LinearScheme, Weight

_REMEDY = "Check that config.json belongs to these weights, and download or export them again."
_SHOWN_PROBLEMS = 5

Rename = Callable[[str], str | None]  # from a stored tensor's name to the model's; None leaves it


@dataclass(frozen=True)
class Source:
    """Where one of a module's weights is stored, and what becomes of it."""

    layer: str
    wanted: LinearScheme | None  # by the recipe
    expert: int | None = None  # in a stack
    rows: slice | None = None  # in a stored `gate_up_proj`
    transposed: bool = False

    def decode(self, checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> Weight:
        """The weight as it is stored, from its layer's tensors by part."""
        weight = checkpoint.decode(self.layer, tensors, self.expert, self.transposed)
        return weight.rows(self.rows) if self.rows else weight


class Matcher:
    def __init__(self, config: MixedQConfig) -> None:
        self.config, self.checkpoint = config, config.checkpoint

    def quantizes(self, name: str, layout: LinearLayout) -> bool:
        """Whether the layer needs one of mixedq's modules. This needs no sizes."""
        return any(self._needs_module(source, layout) for source in self._shards(name, layout).values() if source)

    def is_quantized(self, source: Source) -> bool:
        return bool(self.checkpoint.entry(source.layer)) or (source.wanted is not None and not source.wanted.is_float)

    def check_floats(self, name: str, layout: LinearLayout) -> None:
        """Engines do not notice when one shard of a fused float layer is missing."""
        self._all_or_none(self._shards(name, layout))

    def linear_sources(self, name: str, layout: LinearLayout) -> list[Source]:
        """The layer's shards, checked."""
        shards = self._shards(name, layout)
        outputs = sum(self.check(*shard, (None, layout.inputs), layout.bias) for shard in shards.items())
        if outputs > layout.outputs or (outputs < layout.outputs and not layout.padded):
            raise self._mismatch(name, f"has {outputs} outputs where the model has {layout.outputs}")
        return [source for source in shards.values() if source]

    def quantized_experts(self, name: str, layout: ExpertsLayout) -> list[list[Source]]:
        """Each expert's projections, checked; or none if all of them stay float."""
        experts = [self.expert_sources(name, index, layout) for index in range(layout.experts)]
        named = {f"{name}.{i}.{role}_proj": source for i, own in enumerate(experts) for role, source in own.items()}
        self._all_or_none(named)
        if not any(self.is_quantized(source) for source in named.values() if source):
            return []
        for projection, shape in zip(named.items(), [*layout.shapes.values()] * layout.experts, strict=True):
            self.check(*projection, shape, layout.bias)
        return [[source for source in own.values() if source] for own in experts]

    def expert_sources(self, name: str, index: int, layout: ExpertsLayout) -> dict[str, Source | None]:
        find, sources = self.config.names.find, dict[str, Source | None]()
        for role in layout.shapes:
            own, stack = find(f"{name}.{index}.{role}_proj"), find(f"{name}.{role}_proj")
            rows = None
            if not (own or stack) and role != "down":
                own, stack = find(f"{name}.{index}.gate_up_proj"), find(f"{name}.gate_up_proj")
                rows = layout.rows_of(role)
            if own:
                sources[role] = Source(own, self.config.wanted(own), rows=rows)
            elif stack:
                wanted = self.config.wanted(stacked_name(stack, index, role))
                sources[role] = Source(stack, wanted, index, rows, self._is_transposed(name, layout))
            else:
                sources[role] = None
        return sources

    def check(self, name: str, source: Source | None, shape: tuple[int | None, int], bias: bool | None) -> int:
        """Compare a stored layer with the model's, and return its outputs."""
        if source is None:
            raise self._mismatch(name, "has no tensor weight")
        stored = self.checkpoint.stored(source.layer)
        outputs, inputs = reversed(stored.shape) if source.transposed else stored.shape
        outputs //= 2 if source.rows else 1
        if (outputs, inputs) != (shape[0] or outputs, shape[1]):
            wanted = f"{shape[0] or outputs} x {shape[1]}"
            raise self._mismatch(source.layer, f"is {outputs} x {inputs} where the model has {wanted}")
        if source.expert is not None and source.expert >= stored.experts:
            raise self._mismatch(source.layer, f"has only {stored.experts} experts")
        if bias and not stored.has_bias:
            raise self._mismatch(source.layer, "has no tensor bias")
        if stored.has_bias and bias is False and not self.checkpoint.format.adds_biases:
            raise self._mismatch(source.layer, "has a surplus tensor bias")
        return outputs

    def _shards(self, name: str, layout: LinearLayout) -> dict[str, Source | None]:
        shards = self.config.names.shards(name, layout.fused)
        wanted = {shard: self.config.wanted(layer or shard, layout.is_head) for shard, layer in shards.items()}
        if layout.is_head and not any(shards.values()):
            shards = {name: self.config.names.find(HEAD) or self.config.tied_embedding}
            wanted = {name: self.config.wanted(HEAD)}
        return {
            shard: Source(layer, wanted[shard], transposed=layout.transposed and not self.checkpoint.entry(layer))
            if layer
            else None
            for shard, layer in shards.items()
        }

    def _needs_module(self, source: Source, layout: LinearLayout) -> bool:
        if not self.checkpoint.is_matrix(source.layer):  # engines hold Mamba's convolution in a linear layer
            return False
        gains_bias = self.checkpoint.format.adds_biases and layout.bias is False
        return self.is_quantized(source) or (gains_bias and "bias" in self.checkpoint.layers[source.layer])

    def _all_or_none(self, sources: dict[str, Source | None]) -> None:
        for name, source in sources.items() if any(sources.values()) else ():
            if source is None or self.checkpoint.layers[source.layer].keys() == {"bias"}:
                raise self._mismatch(name, "has no tensor weight")

    def _is_transposed(self, name: str, layout: ExpertsLayout) -> bool:
        for stack, outputs in (("down", layout.hidden), ("gate_up", 2 * layout.width)):
            if layer := self.config.names.find(f"{name}.{stack}_proj"):
                rows, columns = self.checkpoint.stored(layer).shape
                if rows != columns:
                    return rows != outputs
        return layout.transposed

    def _mismatch(self, layer: str, problem: str) -> CheckpointError:
        return misfit(self.checkpoint, f"layer {layer} {problem}")


def misfit(checkpoint: Checkpoint, *problems: str, otherwise: str = "") -> CheckpointError:
    """The error for a checkpoint that is not the model's. `otherwise` is a further remedy."""
    listed = "; ".join(problems[:_SHOWN_PROBLEMS])
    return CheckpointError(f"{checkpoint.folder.location}: {listed}. {_REMEDY} {otherwise}".rstrip())


def misfits(
    missing: Iterable[str], surplus: Iterable[str], shapes: Iterable[tuple[str, Sequence[int], Sequence[int]]] = ()
) -> list[str]:
    """What is wrong with a model's float tensors, in words. `shapes` are (name, stored shape, the model's shape)."""
    return [
        *(f"the tensor {name} is missing" for name in sorted(missing)),
        *(f"the tensor {name} is surplus: the model has no place for it" for name in sorted(surplus)),
        *(f"{name} is {list(got)} where the model has {list(want)}" for name, got, want in shapes if got != want),
    ]


def renamed(names: Iterable[str], rename: Rename) -> dict[str, str]:
    """{The model's name: the stored name}, for the tensors that are renamed one to one."""
    new_names = {name: rename(name) or name for name in names}
    counts = Counter(new_names.values())
    return {new: old for old, new in new_names.items() if new != old and counts[new] == 1}


def learn_names(config: MixedQConfig, rename: Rename) -> None:
    """Have a model's own names for its layers find the stored ones."""
    weights = renamed((f"{layer}.weight" for layer in config.checkpoint.layers), rename)
    config.names.alias({new.removesuffix(".weight"): old.removesuffix(".weight") for new, old in weights.items()})


def biased_norms(config: MixedQConfig, model: nn.Module) -> dict[str, str]:
    """The norms that gain a bias from the checkpoint, as {that tensor's stored name: the norm's name}."""
    checkpoint = config.checkpoint
    return {
        stored: name
        for name, module in (model.named_modules() if checkpoint.format.adds_biases else ())
        if "Norm" in type(module).__name__ and getattr(module, "bias", None) is None
        if (stored := checkpoint.layers.get(config.names.find(name) or "", {}).get("bias"))
    }
