"""Fitting block by block. A layer is given the quantized model's inputs, and aims at the float model's outputs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mixedq.errors import MixedQError
from mixedq.quantizer.gptq import FEWEST_TOKENS, Moments, fit
from mixedq.quantizer.grid import as_multiplied, blank_weight, needs_range, round_float, with_range
from mixedq.quantizer.smoothing import smooth
from mixedq.quantizer.source import Experts, Hollow, Projection, projections
from mixedq.quantizer.streams import Runner, arguments_of, copied, first, returning, watching
from mixedq.quantizer.structure import Stage, trace
from mixedq.schemes import Weight

PROBE_TOKENS = 16


@dataclass
class Sample:
    """Some tokens at one layer, as [tokens, ...]."""

    x: Tensor  # what the quantized model gives it
    ideal: Tensor  # what the float model does
    importance: Tensor | None = None
    drift: Tensor | None = None  # the residual stream's error, which the layer's output can undo


class Calibration:
    def __init__(self, hollow: Hollow, windows: Tensor) -> None:
        self.hollow, self.runner = hollow, Runner(hollow, windows)
        self.ideal: list[Any] = [None] * len(self.runner.batches)  # the last block's outputs in the float model
        self.actual = list(self.ideal)  # and in the quantized one
        self.probe_ids, self.probe_output = self.runner.batches[0][:1, :PROBE_TOKENS], None
        self.rounded_experts = 0

    def fit_block(self, index: int) -> None:
        """Settle the layers of a block that is open. Blocks come in order."""
        runner, block = self.runner, self.hollow.blocks[index]
        probe = runner.enter(index, self.probe_ids, self.probe_output)
        stages, self.probe_output = trace(block, probe), probe(fast=False)
        ideal_calls, calls = (
            [runner.enter(index, ids, before) for ids, before in zip(runner.batches, stream, strict=True)]
            for stream in (self.ideal, self.actual)
        )
        config = self.hollow.model.config.get_text_config()
        head = getattr(config, "head_dim", None) or config.hidden_size // getattr(config, "num_attention_heads", 1)
        self.hollow.changed |= smooth(stages, probe, ideal_calls, head, self.hollow.dtype)
        inputs, importances = self._run_float(stages, ideal_calls)
        replays = [_Replay(block, call) for call in calls]
        for stage in stages:
            if any(part.is_pending for layer in stage.layers for part in projections(layer)):
                self._fit_stage(stage, replays, inputs, importances)
        self.actual = [replay.finish() for replay in replays]

    def _run_float(
        self, stages: list[Stage], calls: list[Callable[..., Any]]
    ) -> tuple[dict[nn.Module, list[Tensor]], list[Tensor]]:
        """Advance the float model. Return what it gives each stage, and how much each token's error counts."""
        streams = {stage.stream for stage in stages if stage.stream}
        inputs: dict[nn.Module, list[Tensor]] = defaultdict(list)
        seen: dict[nn.Module, Tensor] = {}
        importances = []

        def keep(module: nn.Module, args: tuple[Any, ...], _: Any) -> None:
            seen.setdefault(
                module, args[0].flatten(0, -2).to(torch.float32 if module in streams else self.runner.dtype)
            )

        with watching([*streams, *(stage.layers[0] for stage in stages)], keep):
            for place, call in enumerate(calls):
                self.ideal[place] = call()
                if not (output := first(self.ideal[place]).flatten(0, -2)).isfinite().all():
                    raise MixedQError("The float model gives NaN or infinite values on the calibration text.")
                # The next norm divides each token by its size, and with it the token's error.
                sizes = torch.stack([each.norm(dim=1) for each in (output, *map(seen.get, streams))]).amax(0)  # type: ignore[union-attr]
                importances.append(1 / sizes.clamp_min(1e-6)[:, None])
                for module in list(seen):
                    inputs[module].append(seen.pop(module))
        return inputs, importances

    def _fit_stage(
        self, stage: Stage, replays: list["_Replay"], inputs: dict[nn.Module, list[Tensor]], importances: list[Tensor]
    ) -> None:
        samples, routing = [], []
        for place, (replay, ideal) in enumerate(zip(replays, inputs.pop(stage.layers[0]), strict=True)):
            (x, *rest), stream = replay.until(stage)
            samples.append(Sample(x.flatten(0, -2).to(self.runner.dtype), ideal))
            routing.append(rest)
            if stage.stream or isinstance(stage.layers[0], Experts):
                samples[-1].importance = importances[place]
            if stage.stream and stream is not None:
                samples[-1].drift = (inputs[stage.stream][place] - stream.flatten(0, -2)) / stage.gain
        if isinstance(stage.layers[0], Experts):
            self._fit_experts(stage.layers[0], samples, *(torch.cat(each) for each in zip(*routing, strict=True)))
        else:
            for layers in alike(stage.layers):
                self._fit(layers, _blank(layers[0], (sample.x for sample in samples)), samples)

    def _fit_experts(self, experts: Any, samples: list[Sample], ids: Tensor, shares: Tensor) -> None:
        """Each expert sees its own tokens, by their share. A static scale covers all, so that rare experts get one."""
        x, ideal, importance = (
            torch.cat([vars(each)[name] for each in samples]) for name in ("x", "ideal", "importance")
        )
        places = [(ids == index).nonzero(as_tuple=True) for index in range(len(experts))]
        blanks: dict[object, Weight] = {}

        def inner(expert: Any, tokens: Tensor) -> Tensor:
            with self.runner.fast():
                return expert.inner(tokens)

        for expert, (tokens, choices) in zip(experts, places, strict=True):
            for role, layer in expert.items():
                if layer.is_pending and (key := (role == "down", layer.scheme)) not in blanks:
                    inners = (inner(each, x[own]) for each, (own, _) in zip(experts, places, strict=True) if len(own))
                    blanks[key] = _blank(layer, inners if role == "down" else [x])
            self.rounded_experts += len(tokens) < FEWEST_TOKENS and any(layer.is_pending for layer in expert.values())
            weights = shares[tokens, choices, None].float() * importance[tokens]
            given, wanted = Sample(x[tokens], ideal[tokens], weights), inner(expert, ideal[tokens])
            for layers in alike(layer for role, layer in expert.items() if role != "down"):
                self._fit(layers, blanks[False, layers[0].scheme], [given])
            if (down := expert["down"]).is_pending:
                self._fit([down], blanks[True, down.scheme], [Sample(inner(expert, given.x), wanted, weights)])

    def _fit(self, layers: list[Projection], blank: Weight, samples: list[Sample]) -> None:
        matrix, dtype = blank.transform(torch.cat([layer.matrix for layer in layers])), self.runner.dtype
        moments, narrow = Moments(matrix.shape[1], dtype, matrix.device), matrix.T.to(dtype)
        # The error is summed on the narrower side of the layer.
        at_output = matrix.shape[0] < matrix.shape[1] or samples[0].drift is not None
        for sample in samples:
            with self.runner.fast():
                x = as_multiplied(blank, sample.x)
                error = blank.transform(sample.ideal) - x
            if at_output:
                error = error.to(dtype) @ narrow + (0 if sample.drift is None else sample.drift)
            moments.add(x, error, sample.importance)
        if not at_output:
            moments.halves = [half.to(dtype).matmul(narrow).float() for half in moments.halves]
        _settle(layers, fit(matrix, blank, moments, layers[0].shared_rows))


class _Replay:
    """Runs a block on one batch as far as each stage in turn, and computes no settled part twice."""

    def __init__(self, block: nn.Module, call: Callable[..., Any]) -> None:
        self.call, self.outputs = call, dict[nn.Module, Any]()
        layers = [layer for child in block.children() for layer in child.children() if isinstance(layer, Projection)]
        self.parts = [*(child for child in block.children() if projections(child)), *layers]

    def until(self, stage: Stage) -> tuple[tuple[Any, ...], Tensor | None]:
        """The stage's arguments, and the residual stream that it adds to."""
        streams: list[Tensor] = []
        with (
            self._remembering(),
            watching([stage.stream] if stage.stream else [], lambda _, args, y: streams.append(args[0])),
        ):
            args, kwargs = arguments_of(stage.layers[0], self.call)
        return (*args, *kwargs.values()), streams[-1] if streams else None

    def finish(self) -> Any:
        with self._remembering():
            output = self.call()
        self.outputs.clear()
        return output

    def _remembering(self) -> ExitStack:
        def keep(module: nn.Module, _: Any, output: Any) -> None:
            if not any(part.is_pending for part in projections(module)):
                for child in module.children():
                    self.outputs.pop(child, None)
                self.outputs[module] = copied(output)

        stack = ExitStack()
        stack.enter_context(watching([part for part in self.parts if part not in self.outputs], keep))
        for module, output in self.outputs.items():
            stack.enter_context(returning(module, copied(output)))
        return stack


def alike(layers: Iterable[Projection]) -> Iterator[list[Projection]]:
    """Pending layers that read one input, in sets that are quantized as one matrix and so share their global scales."""
    sets: dict[object, list[Projection]] = defaultdict(list)
    for layer in layers:
        if layer.is_pending:
            sets[layer.scheme, layer.shape[1], layer if layer.shared_rows > 1 else None].append(layer)
    return iter(sets.values())


def round_layers(layers: list[Projection]) -> None:
    """Settle layers that `alike` put together, without data."""
    matrix = torch.cat([layer.matrix for layer in layers])
    _settle(layers, round_float(matrix, _blank(layers[0], ()), layers[0].shared_rows))


def _blank(layer: Projection, inputs: Iterable[Tensor]) -> Weight:
    assert layer.scheme is not None
    blank = blank_weight(layer.scheme, layer.shape[1], layer.matrix.device)
    if not needs_range(layer.scheme):
        return blank
    if not (ranges := [torch.stack(blank.transform(x).aminmax()) for x in inputs]):
        raise MixedQError(
            f"Layer {layer.name} sees no calibration text, which {layer.scheme.name} needs. Leave it FLOAT."
        )
    return with_range(blank, *torch.cat(ranges).aminmax())


def _settle(layers: list[Projection], weight: Weight) -> None:
    start = 0
    for layer in layers:
        layer.settle(weight.rows(slice(start, start := start + layer.shape[0])))
