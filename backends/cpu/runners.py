"""Calling the compiled code on tensors."""

import ctypes
import os
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mixedq.backends.cpu import drivers, jobs
from mixedq.backends.cpu.design import NOTE_BYTES, Design, choose
from mixedq.backends.cpu.floats import DTYPES
from mixedq.backends.cpu.layout import LINE, Layout
from mixedq.backends.cpu.mixing import activate, combine
from mixedq.backends.cpu.multiply import BATCH, multiply
from mixedq.backends.cpu.native import compiled, generated
from mixedq.backends.cpu.plan import PLAN
from mixedq.backends.cpu.prepare import BLOCK, prepare
from mixedq.backends.kernel import LinearRunner, MoEProblem, MoERunner, Tensors, round_up
from mixedq.errors import MixedQError

Plans = Callable[[int, bool, int], int]  # a plan's address, by input type, float activations and token count
_CHUNK_BYTES = 2**17  # with the next chunk and the tokens, this stays in a second-level cache
_DTYPE_INDEX = {dtype: index for index, dtype in enumerate(DTYPES)}
_RECORDS: list[np.ndarray] = []  # compiled code holds their addresses


@cache
def linear_runner(layout: Layout) -> LinearRunner:
    run, pool = driver(drivers.linear).ctypes, thread_pool()
    inputs, outputs = layout.inputs, layout.outputs
    plans = linear_plans(layout)

    def runner(x: Tensor, bias: Tensor | None, tensors: Tensors, float_activations: bool) -> Tensor:
        if (dtype := _DTYPE_INDEX.get(x.dtype)) is None:
            return runner(x.float(), bias, tensors, float_activations).to(x.dtype)
        bias_address = bias_dtype = 0
        if bias is not None:
            if bias.shape != (outputs,) or not bias.is_cpu:
                raise ValueError(
                    f"The layer takes a bias [{outputs}] on the CPU, not {list(bias.shape)} on {bias.device}."
                )
            bias = (bias if bias.dtype in _DTYPE_INDEX else bias.float()).contiguous()
            bias_address, bias_dtype = bias.data_ptr(), _DTYPE_INDEX[bias.dtype]
        tokens, out = x.numel() // inputs, x.new_empty((*x.shape[:-1], outputs))
        plan, weight = plans(dtype, float_activations, tokens), address_of(tensors["panels"])
        threads = torch.get_num_threads()
        if not run(pool, threads, plan, weight, x.data_ptr(), dtype, tokens, bias_address, bias_dtype, out.data_ptr()):
            raise MemoryError(f"No memory is left to multiply {tokens} tokens.")
        return out

    return runner


def moe_runner(problem: MoEProblem, layouts: dict[str, Layout]) -> MoERunner:
    """`layouts` has `up` and `down`, and `gate` unless there is none or `up` holds it too."""
    run, pool, plans = driver(drivers.experts).ctypes, thread_pool(), experts_plans(problem, layouts)
    step = drivers.most_routed(problem.experts)

    def runner(x: Tensor, ids: Tensor, weights: Tensor, tensors: Tensors, float_activations: bool) -> Tensor:
        if (dtype := _DTYPE_INDEX.get(x.dtype)) is None:
            return runner(x.float(), ids, weights, tensors, float_activations).to(x.dtype)
        (tokens, choices), out = ids.shape, torch.empty_like(x)
        ids, weights = ids.to("cpu", torch.int64), weights.to("cpu", torch.float32)
        layer, stacks = plans(dtype, float_activations, tokens * choices), stack_addresses(tensors)
        for first in range(0, tokens, step):
            offset, routes = first * problem.hidden * x.itemsize, first * choices
            inputs = x.data_ptr() + offset, dtype, min(step, tokens - first)
            routing = ids.data_ptr() + 8 * routes, weights.data_ptr() + 4 * routes, choices
            if not run(pool, torch.get_num_threads(), layer, *stacks, *inputs, *routing, out.data_ptr() + offset):
                raise MemoryError(f"No memory is left to route {tokens} tokens.")
        return out

    return runner


def in_parallel(
    generator: Callable[..., None], description: object, items: int, cost: int, work_bytes: int, *arguments: int
) -> None:
    """Call a generated function on each item."""
    function, block = generated(generator, description), (ctypes.c_int64 * 5)(*arguments)
    sizes = items, cost, work_bytes
    if not driver(jobs.once).ctypes(thread_pool(), torch.get_num_threads(), function, *sizes, ctypes.addressof(block)):
        raise MemoryError("No memory is left for a kernel's threads.")


def address_of(weight: Tensor) -> int:
    if not weight.is_cpu:
        raise MixedQError(f"A layer's packed weights were moved to {weight.device}. Move whole layers, with .to().")
    return weight.data_ptr()


def stack_addresses(tensors: Tensors) -> list[int]:
    return [address_of(tensors[role]) if role in tensors else 0 for role in ("gate", "up", "down")]


@cache
def linear_plans(layout: Layout) -> Plans:
    """A plan's functions are compiled when it is first asked for."""
    designs = cache(lambda dtype, float_activations: choose(layout, DTYPES[dtype], float_activations))

    @lru_cache(256)
    def plan(dtype: int, float_activations: bool, tokens: int) -> int:
        few, many, limit = designs(dtype, float_activations)
        return _plan(layout, few if tokens <= limit else many)

    return plan


def experts_plans(problem: MoEProblem, layouts: dict[str, Layout]) -> Plans:
    """The same for experts, by the number of routed pairs."""
    plans = [linear_plans(layouts.get(role, layouts["up"])) for role in ("gate", "up", "down")]
    isa, sizes = layouts["up"].panels.isa, (problem.experts, problem.hidden, problem.width)

    @lru_cache(256)
    def plan(dtype: int, float_activations: bool, pairs: int) -> int:
        chosen = (choice(dtype, float_activations, pairs // problem.experts) for choice in plans)
        gating = generated(activate, (isa, problem.gating, problem.scheme.gate is not None))
        return _record(*chosen, *sizes, gating, generated(combine, isa))

    return plan


@cache
def _plan(layout: Layout, design: Design) -> int:
    width, padded = layout.panels.isa.panel, layout.span * layout.spans
    row_bytes = (
        round_up(padded * design.dot.itemsize + layout.spans * NOTE_BYTES + 8, LINE) | LINE
    )  # odd lines: rows share no cache set
    expanded_bytes = layout.span * width * design.dot.itemsize * design.expands
    chunks = -(-layout.spans * (expanded_bytes or layout.record_bytes) // _CHUNK_BYTES)
    chunk = -(-layout.spans // chunks)
    fields = {
        "inputs": layout.inputs,
        "outputs": layout.outputs,
        "span": layout.span,
        "spans": layout.spans,
        "panels": layout.count,
        "panel_bytes": layout.panel_bytes,
        "head_bytes": layout.head_bytes,
        "chunk": chunk,
        "row_bytes": row_bytes,
        "token_bytes": row_bytes * design.rows_per_token,
        "work_bytes": round_up(max(8 * (padded + 2 * BLOCK), 4 * BATCH * width + chunk * expanded_bytes), LINE),
        "prepare": generated(prepare, design),
        "multiply": generated(multiply, design),
    }
    return _record(*(fields[name] for name in PLAN.names or ()))


@cache
def thread_pool() -> int:
    """torch's own OpenMP threads do the work. A second pool would spin against them."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    entry = ctypes.cast(parallel, ctypes.c_void_p).value if parallel else 0
    address = _record(entry or 0, driver(jobs.worker).address)
    if hasattr(os, "register_at_fork"):  # a child would wait for ever on threads that the fork left behind
        os.register_at_fork(after_in_child=partial(ctypes.memset, address, 0, 8))
    return address


@cache
def driver(function: Callable[..., int]) -> Any:
    return compiled(function, function.__code__.co_argcount)


@cache
def _record(*values: int) -> int:
    _RECORDS.append(record := np.array(values, np.int64))
    return record.ctypes.data
