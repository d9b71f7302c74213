"""What both engines need on Ascend, where they sort the tokens by expert and combine the results themselves."""

import torch
from torch import Tensor

from mixedq.backends.ascend.expand import expand_input
from mixedq.backends.ascend.experts import ExpertsRunner
from mixedq.backends.ascend.grouped import Groups
from mixedq.backends.ascend.inputs import Codes
from mixedq.layers import QuantizedExperts


def dispatched_codes(experts: QuantizedExperts) -> Codes | None:
    """What the dispatcher should round the rows to, int8 or MXFP8: that is fused into it, and halves its traffic."""
    runner = _runner(experts)
    return None if runner is None or experts.uses_float_activations() else runner.dispatched_codes


def run_dispatched(
    experts: QuantizedExperts, rows: Tensor, scales: Tensor | None, sizes: Tensor, cumulative: bool = False
) -> Tensor:
    """Each row through its expert, with no routing weight. `sizes` counts the rows of this rank's experts."""
    if not len(rows):
        return rows.new_empty(rows.shape, dtype=experts.dtype)
    if scales is not None and not _are_codes(rows, scales, dispatched_codes(experts)):
        rows, scales = expand_input(rows, scales).to(experts.dtype), None
    groups = Groups(sizes, len(rows), cumulative)
    if (runner := _runner(experts)) is None:
        return experts(rows, groups.owners[:, None], rows.new_ones(len(rows), 1, dtype=torch.float32))
    y = runner.dispatched(rows, scales, groups, experts.parts[0].tensors, experts.uses_float_activations())
    return y.to(experts.dtype)


def _are_codes(rows: Tensor, scales: Tensor, codes: Codes | None) -> bool:
    """An engine's own options can override the type that it was asked for."""
    return rows.dtype == torch.int8 if codes is Codes.INT8 else codes is Codes.MXFP8 and scales.itemsize == 1


def _runner(experts: QuantizedExperts) -> ExpertsRunner | None:
    """None unless one grouped kernel holds all the experts."""
    runner = experts.parts[0].runner if experts.slots is None else None
    return runner if isinstance(runner, ExpertsRunner) else None
