"""What both engines need on Ascend, where they sort the tokens by expert and combine the results themselves."""

import torch
from torch import Tensor

from mixedq.backends.ascend.experts import ExpertsRunner
from mixedq.backends.ascend.grouped import Groups
from mixedq.layers import QuantizedExperts


def takes_int8(experts: QuantizedExperts) -> bool:
    """Whether the dispatcher should quantize the rows: that is fused into it, and halves its traffic."""
    runner = _runner(experts)
    return runner is not None and runner.takes_int8 and not experts.uses_float_activations()


def run_dispatched(
    experts: QuantizedExperts, rows: Tensor, scales: Tensor | None, sizes: Tensor, cumulative: bool = False
) -> Tensor:
    """Each row through its expert, with no routing weight. `sizes` counts the rows of this rank's experts."""
    if scales is not None and not takes_int8(experts):
        rows, scales = (rows * scales[:, None]).to(experts.dtype), None
    groups = Groups(sizes, len(rows), cumulative)
    if (runner := _runner(experts)) is None:
        return experts(rows, groups.owners[:, None], rows.new_ones(len(rows), 1, dtype=torch.float32))
    y = runner.dispatched(rows, scales, groups, experts.parts[0].tensors, experts.uses_float_activations())
    return y.to(experts.dtype)


def _runner(experts: QuantizedExperts) -> ExpertsRunner | None:
    """None unless one grouped kernel holds all the experts."""
    runner = experts.parts[0].runner if experts.slots is None else None
    return runner if isinstance(runner, ExpertsRunner) else None
