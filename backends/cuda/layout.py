"""Canonical weights to and from the layout that the kernels read.

Codes are [N, K], padded with zeros. Scales and zero points are [groups, N], so that a tile's are contiguous.

A tensor core wants each of four neighbouring threads to hold short runs of a row in turn: two values at a time of a
16-bit type, four of an 8-bit one. So codes that must be decoded are shuffled within each 64 bytes, until all that one
thread needs is 16 consecutive bytes, and a shift and a mask leave a whole run in place.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mixedq.backends.cuda.forms import PANEL, ROWS, Form, has_zero_point
from mixedq.backends.kernel import LinearProblem, Tensors, round_up
from mixedq.schemes import Weight, pack_nibbles, unpack_bits

INPUT_SIDE = ("input_scale", "input_zero", "smooth", "permutation")  # as the kernel `quantize` takes them


def pack(problem: LinearProblem, form: Form, weight: Weight) -> Tensors:
    outputs, inputs = round_up(problem.outputs, ROWS), round_up(problem.inputs, PANEL)
    given = weight.tensors
    tensors = {name: given[name].contiguous() for name in INPUT_SIDE if name in given}
    codes = _padded(weight.codes.to(problem.dtype) if form.number == "float" else weight.codes, outputs, inputs)
    if form.dot == "int8" and problem.scheme.activation and has_zero_point(problem.scheme.activation):
        tensors["sums"] = codes.sum(1, dtype=torch.int32)
    codes = _shuffle(codes, form) if form.run else codes
    codes = pack_nibbles(codes) if form.bits == 4 else codes
    tensors["codes"] = codes.view(torch.int32) if form.in_words else codes
    groups = -(-inputs // form.group) if form.group else 1
    for name in ("scales", "zeros"):
        if name in given:
            table = _padded(given[name], outputs, groups)
            tensors[name] = swizzle(table) if form.swizzled else table.T.contiguous()
    for name in ("row_scales", "bias"):
        if name in given:
            tensors[name] = pad(given[name], (0, outputs - problem.outputs))
    return tensors


def unpack(problem: LinearProblem, form: Form, tensors: Tensors) -> Weight:
    outputs, inputs, codes = problem.outputs, problem.inputs, tensors["codes"]
    kept = {name: tensors[name] for name in INPUT_SIDE if name in tensors}
    kept |= {name: tensors[name][:outputs] for name in ("row_scales", "bias") if name in tensors}
    if spec := problem.scheme.weight:
        codes = unpack_bits(codes, form.bits, signed=spec.number.is_integer)
        codes = (_unshuffle(codes, form) if form.run else codes).view(spec.number.dtype)
        for name, dtype in (("scales", spec.scale), ("zeros", spec.zero)):
            if dtype:
                table = unswizzle(tensors[name]) if form.swizzled else tensors[name].T
                kept[name] = table[:outputs, : spec.groups(inputs)].contiguous().view(dtype)
    return Weight(problem.scheme, codes[:outputs, :inputs], **kept)


def swizzle(scales: Tensor) -> Tensor:
    """One-byte scales [R, C] in tiles of 128 rows and 4 columns, as Blackwell's GEMMs read them."""
    rows, columns = round_up(scales.shape[0], 128), round_up(scales.shape[1], 4)
    tiles = _padded(scales, rows, columns).view(-1, 4, 32, columns // 4, 4)
    return tiles.transpose(1, 3).reshape(rows, columns)


def unswizzle(scales: Tensor) -> Tensor:
    return scales.view(-1, scales.shape[1] // 4, 32, 4, 4).transpose(1, 3).reshape(scales.shape)


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """8-bit floats become bytes, since neither torch nor older GPUs can do much with them."""
    matrix = matrix.view(torch.uint8) if matrix.is_floating_point() and matrix.itemsize == 1 else matrix
    return pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0])).contiguous()


def _shuffle(codes: Tensor, form: Form) -> Tensor:
    """From (word, turn, thread, run, code) to (thread, word, code, turn, run)."""
    return codes.view(-1, 4, _turns(form), 4, form.hold, form.run).permute(0, 3, 1, 5, 2, 4).reshape(codes.shape)


def _unshuffle(codes: Tensor, form: Form) -> Tensor:
    return codes.view(-1, 4, 4, form.run, _turns(form), form.hold).permute(0, 2, 4, 1, 5, 3).reshape(codes.shape)


def _turns(form: Form) -> int:
    return 32 // form.bits // form.run // form.hold
